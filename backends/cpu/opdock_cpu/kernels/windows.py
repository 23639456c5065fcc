"""Pooling and depthwise convolution, and what all sliding windows share: channels last, and padding done beforehand."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import fields, replace
from typing import Any

from opdock.plugin import Dim, Node, Options, Order, Step, Value, View, Window, dims, dtypes
from opdock_cpu.kernels.base import NativeKernel, Work
from opdock_cpu.kernels.maps import Cut, access_of, byte_stride, epilogue_of, mapped, written
from opdock_cpu.records import Taps
from opdock_cpu.vector.rows import REDUCTIONS
from opdock_cpu.vector.windows import TapShape, combine_taps

MAX_TAPS = 1 << 16
LONGEST_UNROLLED_LINE = 9


def channels_last(rank: int) -> Order:
    return (0, *range(2, rank), 1)


def window_of(node: Node) -> Window:
    return Window(*(node.attributes[field.name] for field in fields(Window)))


def unpadded(window: Window) -> dict[str, Any]:
    return vars(replace(window, pads=(0,) * 2 * window.rank))


def tap_offsets(x: View, window: Window, without: int | None) -> list[Dim]:
    """Those of the window's elements from its corner, keeping to the start of one axis."""
    along = [
        [index * gap * byte_stride(x, 2 + axis) for index in range(size)]
        for axis, (size, gap) in enumerate(zip(window.kernel_shape, window.dilations, strict=True))
        if axis != without
    ]
    return list(map(sum, itertools.product(*along)))


def corners(x: View, window: Window, positions: Sequence[Dim]) -> View:
    """The first element of every window, as `[batch, *positions, channels]`."""
    strides = (stride * step for stride, step in zip(x.strides[2:], window.strides, strict=True))
    return replace(x, shape=(x.shape[0], *positions, x.shape[1]), strides=(x.strides[0], *strides, x.strides[1]))


def window_refusal(node: Node) -> str | None:
    taps = math.prod(node.attributes["kernel_shape"])
    return f"a window of {taps:,} elements is over its limit of {MAX_TAPS:,}" if taps > MAX_TAPS else None


def _by_lines(node: Node, x: View) -> bool:
    """Whether vectors should run along the lines of an image whose channels lie apart, to spare two transposes."""
    is_long = dims.typical(node.output.shape[-1]) >= 12 and node.attributes["strides"][-1] <= 2
    return is_long and x.strides[-1] == 1 and (x.shape[1] == 1 or x.strides[1] != 1)


class _WindowKernel(NativeKernel):
    fuses = writes_anywhere = True
    combination = "Sum"

    def refusal(self, node: Node) -> str | None:
        return super().refusal(node) or window_refusal(node)

    def reads(self, node: Node, index: int, view: View) -> Order | None:
        if index > 0:
            taps_first = (*range(2, view.rank), 1, 0)
            return None if view.is_dense(taps_first) else taps_first
        return None if view.is_contiguous_along(1) or _by_lines(node, view) else channels_last(view.rank)

    def writes(self, node: Node, inputs: Sequence[View]) -> Order | None:
        return None if _by_lines(node, inputs[0]) else channels_last(node.output.rank)

    def work(self, step: Step, threads: int) -> Iterator[Work]:
        assert step.node is not None
        (x, *weights), window = step.inputs, window_of(step.node)
        source = corners(x, window, step.node.output.shape[2:])
        reads = [source, *(replace(w, shape=x.shape[1:2], strides=(1,)).broadcast(source.shape) for w in weights)]
        views, along = written(step, channels_last(x.rank)), window.rank - 1
        if _by_lines(step.node, x):
            views, along = written(step), 0
            reads = [view.transposed((0, x.rank - 1, *range(1, x.rank - 1))) for view in reads]
        # Windows that neighbour along that axis share loads. Its weights must be the innermost or the outermost.
        is_unrolled = window.kernel_shape[along] <= LONGEST_UNROLLED_LINE
        line = (
            (window.kernel_shape[along], window.strides[along], window.dilations[along]) if is_unrolled else (1, 1, 1)
        )
        taps = tap_offsets(x, window, without=along if is_unrolled else None)
        shape = TapShape("listed", *line, weights=access_of(reads[-1]) if weights else None)
        code = combine_taps(self.combination, x.dtype, epilogue_of(step.epilogue, views), access_of(reads[0]), shape)
        per_pixel = x.shape[1] * x.dtype.itemsize
        weight_steps = (line[0] * per_pixel, per_pixel) if along else (per_pixel, len(taps) * per_pixel)
        parameters = Taps(len(taps), taps, byte_stride(x, 2 + along), *weight_steps)
        yield mapped(code, views + reads, threads, Cut.ROWS, 1 + len(taps) * shape.length // 3, parameters)


class Pool(_WindowKernel):
    dtypes = dtypes.NUMBERS

    def __init__(self, combination: str) -> None:
        self.op, self.combination = f"{combination}Pool", combination

    def lower(self, node: Node, options: Options) -> Value:
        (x,), window = node.inputs, window_of(node)
        padded = window.padded(x, REDUCTIONS[self.combination].neutral(x.dtype))
        return self.claim([padded], (x.dtype, node.output.shape), **unpadded(window))[0]


def is_depthwise(node: Node) -> bool:
    outputs, inputs = node.inputs[1].shape[:2]
    return inputs == 1 and outputs == node.attributes["group"] != 1


class Depthwise(_WindowKernel):
    op = "Conv"

    def refusal(self, node: Node) -> str | None:
        return super().refusal(node) or (None if is_depthwise(node) else "it takes one channel in each group")

    def lower(self, node: Node, options: Options) -> Value:
        return self.convolve(node.inputs[0], node.inputs[1], window_of(node))

    def convolve(self, x: Value, w: Value, window: Window) -> Value:
        shape = (*x.shape[:2], *window.positions(x.shape))
        return self.claim([window.padded(x), w], (x.dtype, shape), **unpadded(window))[0]
