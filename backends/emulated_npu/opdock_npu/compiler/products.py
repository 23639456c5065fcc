"""Convolutions and matrix products on the matrix unit. A matrix product is a convolution whose window is one row."""

from __future__ import annotations

import math
from collections.abc import Sequence

from opdock_npu.compiler.assembler import Assembler, Core, Pool
from opdock_npu.compiler.formats import Tensor
from opdock_npu.compiler.layer import Epilogue, Layer
from opdock_npu.compiler.tiles import Box, Tile, boxes, extents, immediate, spans
from opdock_npu.compiler.tiling import Problem, Tiling, choose_tiling
from opdock_npu.compiler.windows import Slide, Windows, patch_size, spatial_slides
from opdock_npu.isa import SIZES, Space, Type, check_length


class MatrixUnit:
    """Feeds staged tiles to the left and right buffers, and multiplies them into accumulators."""

    def __init__(self, core: Core, kinds: tuple[Type, Type], rows: int, depth: int, columns: int) -> None:
        self.core = core
        self.left = core.pool(Space.LEFT, kinds[0], rows * depth)
        self.right = core.pool(Space.RIGHT, kinds[1], depth * columns)
        self.accumulators = core.pool(Space.ACCUMULATOR, kinds[0].lane, rows * columns)

    def multiply(self, total: Tile, left: Tile, right: Tile, zeros: Sequence[Tile] = (), *, first: bool) -> None:
        """`left` is `[*rows, *taps]` and `right` is `[*taps, columns]`."""
        columns = right.shape[-1]
        depth = math.prod(right.shape) // columns
        left = self.core.copy(self.left.take(left.shape), left).viewed((math.prod(left.shape) // depth, depth))
        right = self.core.copy(self.right.take(right.shape), right).viewed((depth, columns))
        self.core.multiply(total, left, right, zeros, accumulates=not first)


def operand_type(tensor: Tensor) -> Type:
    return Type.FLOAT16 if tensor.type == Type.FLOAT32 else tensor.type


def padding_of(layer: Layer) -> Tile:
    """What a convolution reads outside its input: zero, or the input's zero point."""
    if len(layer.inputs) == 2:
        return immediate(0, Type.FLOAT16)
    zero = layer.inputs[2]
    return layer.constants.get(2) or Tile(zero.space, zero.type, zero.offset * SIZES[zero.type])


def convolution(assembler: Assembler, layer: Layer) -> None:
    x, w, *zeros = layer.inputs
    spatial, channels = range(2, x.rank), w.shape[1]
    order = (0, *spatial, 1)
    slides = [Slide(), *spatial_slides(layer.attributes), Slide(channels, channels)]
    windows = Windows(x.arranged(order), slides, padding_of(layer))
    rows = [None] * (x.rank - 1)
    if zeros:
        zeros = [zeros[0].arranged([*rows, None]), zeros[1].broadcast(w.shape).arranged([*rows, 0])]
    weights = w.arranged([*rows, None, *spatial, 1, 0])
    _product(assembler, layer.arranged(order), windows, weights, zeros, layer.attributes["group"])


def matrix_product(assembler: Assembler, layer: Layer) -> None:
    a, b, *zeros = layer.inputs
    *batch, rows, columns = layer.output.shape
    depth, rank = a.shape[-1], layer.output.rank
    windows = Windows(a.broadcast((*batch, rows, depth)), [Slide()] * (rank - 1) + [Slide(depth)], padding_of(layer))
    weights = b.broadcast((*batch, depth, columns)).arranged([*range(rank - 2), *[None] * rank, rank - 2, rank - 1])
    _product(assembler, layer, windows, weights, [zero.broadcast(layer.output.shape) for zero in zeros], 1)


def _product(
    assembler: Assembler, layer: Layer, windows: Windows, weights: Tensor, zeros: Sequence[Tensor], groups: int
) -> None:
    """`weights` is `[*rows, *taps, columns]`, and `zeros` are shaped as the output. All may broadcast over the rows."""
    *rows, columns = layer.output.shape
    varies = [any(tensor.strides[axis] for tensor in (weights, *zeros[1:])) for axis in range(len(rows))]
    shared = tuple(1 if differs else size for size, differs in zip(rows, varies, strict=True))
    problem = Problem(operand_type(windows.x), tuple(rows), shared, groups, columns // groups, tuple(windows.slides))
    tiling = choose_tiling(problem, assembler.profile)
    down = boxes(problem.rows, tiling.rows)
    across = [
        (group, range(group * problem.columns + span.start, group * problem.columns + span.stop))
        for group in range(groups)
        for span in spans(problem.columns, tiling.columns)
    ]
    check_length(len(down) * len(across))
    places = [(i, j) for i in range(len(down)) for j in range(len(across))]
    kept, passing = (0, 1) if tiling.keeps_left else (1, 0)
    places.sort(key=lambda place: (place[kept] // tiling.kept, place[passing]))
    for core, share in assembler.share(places):
        worker = _Worker(core, layer, windows, weights, zeros, tiling)
        for i, j in share:
            worker.compute(down[i], *across[j])


class _Worker:
    def __init__(
        self, core: Core, layer: Layer, windows: Windows, weights: Tensor, zeros: Sequence[Tensor], tiling: Tiling
    ) -> None:
        self.core, self.layer, self.windows, self.weights, self.tiling = core, layer, windows, weights, tiling
        height, kind = math.prod(tiling.rows), operand_type(windows.x)
        patch, panel = patch_size(windows.slides, (*tiling.rows, 1), tiling.staged), math.prod(tiling.staged)
        self.patches = core.pool(Space.STAGING, kind, patch, tiling.left_slots)
        self.panels = core.pool(Space.STAGING, operand_type(weights), panel * tiling.columns, tiling.right_slots)
        self.zeros: list[tuple[Tensor, Pool]] = [
            (zero, core.pool(Space.STAGING, zero.type, length))
            for zero, length in zip(zeros, (height, tiling.columns), strict=False)
        ]
        self.matrix = MatrixUnit(core, (kind, self.panels.type), height, math.prod(tiling.fed), tiling.columns)
        self.epilogue = Epilogue(core, layer)
        self.chunks = [(taps, boxes(extents(taps), tiling.fed)) for taps in boxes(windows.taps, tiling.staged)]

    def compute(self, rows: Box, group: int, columns: range) -> None:
        core, windows, one = self.core, self.windows, range(1)
        positions = (*rows, range(group, group + 1))
        everywhere = tuple(map(range, extents(positions)))
        batch = tuple(span if stride else one for span, stride in zip(rows, self.weights.strides, strict=False))
        zeros = [
            self.layer.constants.get(index) or core.load(pool, zero, box)
            for index, (zero, pool), box in zip(
                (2, 3), self.zeros, [(*rows, one), (*(span[:1] for span in rows), columns)], strict=False
            )
        ]
        total, first = self.matrix.accumulators.take((*extents(rows), len(columns))), True
        for taps, parts in self.chunks:
            patch = windows.unfold(windows.load(core, self.patches, positions, taps), extents(positions), extents(taps))
            panel = core.load(self.panels, self.weights, (*batch, *taps, columns))
            panel = panel.viewed((*extents(taps), len(columns)))
            for part in parts:
                left, right = patch.part((*everywhere, *part)), panel.part((*part, range(len(columns))))
                self.matrix.multiply(total, left, right, zeros, first=first)
                first = False
        self.epilogue.finish((*rows, columns), total)
