"""MatMul and Conv on the register tile, in any of its formats."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from opdock.definitions.movement import pad
from opdock.definitions.views import move_axis, transpose, with_shape
from opdock.plugin import (
    Allocation,
    Array,
    Dim,
    DType,
    Expression,
    HostBuffer,
    Node,
    Options,
    Order,
    Step,
    Value,
    View,
    dense_strides,
    dims,
    dtypes,
)
from opdock_cpu.kernels.base import NativeKernel, Work, derive_pair, evenly
from opdock_cpu.kernels.maps import access_of, bits_of, byte_stride, epilogue_of, space_of, written
from opdock_cpu.kernels.packing import Panels, pack, panel_width, tiler
from opdock_cpu.kernels.pointwise import copy
from opdock_cpu.kernels.windows import channels_last, corners, tap_offsets, unpadded, window_of, window_refusal
from opdock_cpu.native.machine import host
from opdock_cpu.native.nests import nest_address
from opdock_cpu.records import Product
from opdock_cpu.vector.matrices import Epilogue
from opdock_cpu.vector.pointwise import pointwise, transposing_copy
from opdock_cpu.vector.tile import Format

# A block of a panel, and the next one that is being prefetched, should leave most of the second-level cache free.
BLOCK_WORDS = 512
COPIED_BLOCK_WORDS = 128  # a block that a task packs for itself stays in the first level
SMALL_WEIGHTS = 70_000  # bytes that cost little to read again for each few rows
CACHED_WEIGHTS = 2_000_000  # bytes in a layer of a model that probably fits in the last-level cache
SMALLEST_TASK = 3_000  # in steps of one row along the depth of one panel
# That meet one block of weights: enough to hide its loading, and few enough to stay in cache.
FEWEST_ROWS, MOST_ROWS = 30, 264


def _block(matrices: int, rows: int, columns: int, depth: int, width: int, threads: int, packs: int) -> tuple[int, int]:
    """The rows and columns of a task.

    Threads share out the rows if they can. Each then reads all the weights, which can be prefetched, but from layer to
    layer its activations stay in its own cache. Fetching them from another core's costs much more.
    """
    panels, tile_rows, wanted = -(-columns // width), host().tile_rows, -(-threads // matrices)
    group = 4 * tile_rows
    if not packs and rows >= 4 * group * wanted and depth * 4 * columns <= SMALL_WEIGHTS:
        return evenly(rows, group * -(-SMALLEST_TASK // (group * depth * panels)), tile_rows), columns
    sharers = min(wanted, max(rows * depth * panels // SMALLEST_TASK, 1))
    fewest = tile_rows if panels < wanted else FEWEST_ROWS // (1 + (depth * 4 * columns < CACHED_WEIGHTS))
    down = min(sharers, max(rows // fewest, 1))
    down *= -(-rows // (down * MOST_ROWS))
    panels_per_task = -(-SMALLEST_TASK // (depth * max(rows // down, tile_rows)))
    return -(-rows // down), evenly(panels, panels_per_task) * width


def first_weights(panels: Array, row_tasks: Dim, columns: Dim, per_task: Dim, threads: int) -> list[Dim]:
    """The address of the panel with which each thread starts."""
    across = dims.ceil_divide(columns, per_task)
    firsts = (worker * (row_tasks * across) // threads % across for worker in range(threads))
    return [HostBuffer(panels).address + first * (per_task // panels.shape[-2]) * panels.strides[1] for first in firsts]


def _copier(source: View) -> int:
    """Code that copies a block of a matrix into a panel."""
    dtype = bits_of(source.dtype)
    if source.strides[-2] == 1 and not source.is_contiguous_along(-1):
        return transposing_copy(dtype)
    return pointwise(Epilogue(Expression.identity(dtype), ("contiguous", access_of(source))))


class ProductKernel(NativeKernel):
    """Its own nodes have the left side, the right side as the model has it, and perhaps that side in words."""

    fuses = writes_anywhere = True

    def __init__(self, op: str) -> None:
        self.op, self.convolves = op, "Conv" in op

    def refusal(self, node: Node) -> str | None:
        return super().refusal(node) or (window_refusal(node) if self.convolves else None)

    def as_matrices(self, node: Node, w: Array) -> Array:
        """Constant weights as `[matrices, ..., columns]`, without a copy."""
        if not self.convolves:
            return w.reshape(-1, *w.shape[-2:])
        return np.moveaxis(w.reshape(node.attributes["group"], -1, *w.shape[1:]), (1, 2), (-1, -2))

    def taps(self, node: Node) -> int:
        """Pixels side by side in a window are one tap, where their channels follow on in memory."""
        if not self.convolves:
            return 1
        window = window_of(node)
        return math.prod(window.kernel_shape[: window.rank - _joins_pixels(node)])

    def packed(
        self, node: Node, w: Value, form: Format, options: Options, convert: Callable[[Array], Array] = np.asarray
    ) -> Panels:
        assert w.constant is not None
        matrices, taps = self.as_matrices(node, w.constant), self.taps(node)
        return pack(matrices, form, options, lambda block: convert(block).reshape(taps, -1, block.shape[-1]))

    def key(self, node: Node, w: Value) -> tuple[object, ...]:
        """Of the packed weights, which do not depend on the input's sizes."""
        return self.name, self.op, w.key, node.attributes.get("group"), self.taps(node)

    def multiply(self, node: Node, x: Value, w: Value, form: Format, options: Options, filler: int = 0) -> Value:
        """The node's product, of these two in place of its own inputs."""
        if w.constant is None:
            return self.multiply_by(node, x, self._in_words(node, w, form), form, filler)
        panels = options.prepare(self.key(node, w), lambda: self.packed(node, w, form, options))
        return self.multiply_by(node, x, panels, form, filler)

    def multiply_by(self, node: Node, x: Value, right: Value | Panels, form: Format, filler: int = 0) -> Value:
        panels, words = (right, []) if isinstance(right, Panels) else (None, [right])
        geometry = {}
        if self.convolves:
            x = (window := window_of(node)).padded(x, filler)
            geometry = {"group": node.attributes["group"], **unpadded(window)}
        result = form.total, node.output.shape
        return self.claim([x, node.inputs[1], *words], result, form=form, panels=panels, **geometry)[0]

    def _in_words(self, node: Node, w: Value, form: Format) -> Value:
        """Weights that are known only when running, as `[*matrices, words, columns, per_word]`."""
        if self.convolves:
            group, taps = node.attributes["group"], self.taps(node)
            w = transpose(
                with_shape(w, group, w.shape[0] // group, *w.shape[1:]), perm=(0, *range(3, w.rank + 1), 2, 1)
            )
            w = with_shape(w, group, taps, dims.product(w.shape[1:-1]) // taps, w.shape[-1])
        if form.per_word > 1:
            w = pad(w, pads=(0, -w.shape[-2] % form.per_word), axes=[-2])
        batch = w.shape[: -3 if self.convolves else -2]
        words = dims.product(w.shape[len(batch) : -2]) * (w.shape[-2] // form.per_word)
        return move_axis(with_shape(w, *batch, words, form.per_word, w.shape[-1]), -2, -1)

    def _order(self, left: View) -> Order:
        return channels_last(left.rank) if self.convolves else tuple(range(left.rank))

    def reads(self, node: Node, index: int, view: View) -> Order | None:
        form = node.attributes["form"]
        if index > 0:
            return None if index == 1 or form.per_word == 1 else super().reads(node, index, view)
        order = self._order(view)
        fits = view.is_contiguous_along(order[-1])
        if self.convolves and _joins_pixels(node) and node.attributes["kernel_shape"][-1] > 1:
            fits &= view.strides[-1] == view.shape[1]
        return None if fits else order

    def writes(self, node: Node, inputs: Sequence[View]) -> Order | None:
        return channels_last(node.output.rank) if self.convolves else None

    def work(self, step: Step, threads: int) -> Iterator[Work]:
        assert step.node is not None
        node, left, w = step.node, *step.inputs[:2]
        form, panels = node.attributes["form"], node.attributes["panels"]
        if w.shape[1 if self.convolves else -2] % form.per_word != 0 and not left.allocation.in_arena:
            # A last word that is not full is read whole, and the rest meets zeros. Only the arena has room for that.
            given, left = left, View.allocate(left.dtype, left.shape, self._order(left))
            yield copy(left, given, threads=threads)._replace(temporaries=(left,))
        batch: Sequence[Dim]
        if self.convolves:
            window, group = window_of(node), node.attributes["group"]
            taps, batch = tap_offsets(left, window, window.rank - 1 if _joins_pixels(node) else None), (group,)
            outputs = [_by_group(view, group) for view in written(step, channels_last(left.rank))]
            left = _by_group(corners(left, window, node.output.shape[2:]), group)
            depth = dims.product(w.shape[1:]) // len(taps)
        else:
            outputs, taps, depth = written(step), [0], w.shape[-2]
            batch = () if all(size == 1 for size in w.shape[:-2]) else node.output.shape[:-2]
            left = left.broadcast((*node.output.shape[:-1], depth))
        rows, columns = dims.product(outputs[0].shape[len(batch) : -1]), outputs[0].shape[-1]
        depth, matrices = dims.ceil_divide(depth, form.per_word), dims.product(batch)
        if panels is None:
            right, width, most = _as_words(step.inputs[2], form.total), panel_width(form, columns), COPIED_BLOCK_WORDS
        else:
            right, width, most = _view_of(panels, batch if self.convolves else w.shape[:-2]), panels.width, BLOCK_WORDS
        right = right.broadcast((*(batch or right.shape[:-2]), *right.shape[-2:]))
        interleaved = matrices if self.convolves else 1
        down, across = derive_pair(
            _block, matrices // interleaved, rows, columns, depth * len(taps), width, threads, panels is None
        )
        record = Product(
            tiler=tiler(form, width),
            left=space_of(left),
            right=space_of(right.narrowed(right.rank - 2, 0, 1)),
            right_step=byte_stride(right, -2),
            pack=0 if panels else _copier(right),
            epilogue=pointwise(with_result(epilogue_of(step.epilogue, outputs))),
            outputs=space_of(*outputs),
            interleaved=interleaved,
            rows=rows,
            columns=columns,
            rows_per_task=down,
            columns_per_task=across,
            taps=taps,
            tap_count=len(taps),
            taps_per_block=dims.derive(evenly, len(taps), most // depth),
            depth=depth,
            depth_per_block=dims.derive(evenly, depth, most),
            following=0,
        )
        row_tasks, step_bytes = dims.ceil_divide(rows, down), width * form.total.itemsize
        firsts = panels and first_weights(panels.array, matrices // interleaved * row_tasks, columns, across, threads)
        yield Work(
            nest_address("product", "multiply"),
            record,
            matrices * row_tasks * dims.ceil_divide(columns, across),
            scratch=down * (8 + step_bytes) + 64 + (0 if panels else most * step_bytes),
            first_weights=firsts,
        )


def with_result(epilogue: Epilogue) -> Epilogue:
    """A tile's sums reach the epilogue as its last operand, from the first-level cache."""
    return replace(epilogue, accesses=(*epilogue.accesses, "contiguous"))


def _joins_pixels(node: Node) -> bool:
    return bool(node.attributes["group"] == 1 and node.attributes["dilations"][-1] == 1)


def _by_group(view: View, group: int) -> View:
    """From `[..., channels]` to `[group, ..., channels in a group]`."""
    each = view.shape[-1] // group
    return replace(view, shape=(group, *view.shape[:-1], each), strides=(each * view.strides[-1], *view.strides))


def _as_words(view: View, word: DType) -> View:
    per_word = word.itemsize // view.dtype.itemsize
    strides = tuple(stride // per_word for stride in view.strides[:-1])
    return View(view.allocation, word, view.shape[:-1], strides, view.offset // per_word)


def _view_of(panels: Panels, batch: Sequence[Dim]) -> View:
    """Where each matrix starts."""
    shape = (*batch, 1, panels.array[0].size)
    allocation = Allocation(panels.array.nbytes, constant=panels.array, key=panels)
    return View(allocation, panels.array.dtype, shape, dense_strides(shape))


class Tiled(ProductKernel):
    """In the model's own type."""

    dtypes = dtypes.NUMBERS

    def lower(self, node: Node, options: Options) -> Value:
        (x, w), form = node.inputs, Format.plain(node.output.dtype)
        if not self.convolves and w.shape[-1] == 1 and x.shape[-2] != 1:  # vectors run along the columns
            turned = (move_axis(w, -1, -2) @ move_axis(x, -1, -2)).made_by(self.op)
            assert turned is not None
            return move_axis(self.lower(turned, options), -1, -2)
        return self.multiply(node, x, w, form, options)
