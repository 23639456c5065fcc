"""Softmax and normalisation, which take statistics of each row and then rescale it."""

from collections.abc import Callable, Iterator

from opdock_npu.compiler.assembler import Assembler, Core, Pool
from opdock_npu.compiler.elements import fair_share, tile_limit
from opdock_npu.compiler.folds import identity
from opdock_npu.compiler.formats import Tensor
from opdock_npu.compiler.layer import CUT, Epilogue, Layer
from opdock_npu.compiler.tiles import Box, Tile, box_within, boxes, extents, real, spans
from opdock_npu.isa import Function, Space, Type

_STATISTICS = 2


class Rows:
    """Some rows of a tensor. If they are too long to stay in the buffer, each pass reads and transforms them anew."""

    def __init__(self, core: Core, x: Tensor, chunks: list[Box], tiles: Pool, statistics: Pool) -> None:
        self.core, self.x, self.chunks, self.tiles, self.statistics = core, x, chunks, tiles, statistics
        self._transforms: list[tuple[Function, tuple[Tile, ...]]] = []
        self._resident = self._read(chunks[0]) if len(chunks) == 1 else None

    def _read(self, box: Box) -> Tile:
        return self.core.read(self.x, box, self.tiles.take(extents(box)))

    def apply(self, function: Function, *operands: Tile) -> None:
        self._transforms.append((function, operands))

    def __iter__(self) -> Iterator[tuple[Box, Tile]]:
        for box in self.chunks:
            tile = self._resident or self._read(box)
            for function, operands in self._transforms:
                self.core.map(function, tile, tile, *operands)
            if self._resident:
                self._transforms.clear()
            yield box, tile

    def fold(self, function: Function, power: int = 1) -> Tile:
        result = self.statistics.take((*extents(self.chunks[0][:-1]), 1))
        self.core.map(Function.MOVE, result, identity(function, Type.FLOAT32))
        for _, tile in self:
            self.core.fold(function, result, *[tile] * power)
        return result


def softmax(assembler: Assembler, layer: Layer) -> None:
    def transform(core: Core, rows: Rows) -> None:
        rows.apply(Function.SUB, rows.fold(Function.MAX))
        rows.apply(Function.EXP)
        total = rows.fold(Function.ADD)
        rows.apply(Function.MUL, core.map(Function.DIV, total, real(1), total))

    _by_rows(assembler, layer, transform)


def normalize(assembler: Assembler, layer: Layer) -> None:
    def transform(core: Core, rows: Rows) -> None:
        length = real(layer.output.shape[-1])
        if layer.attributes["centered"]:
            total = rows.fold(Function.ADD)
            rows.apply(Function.SUB, core.map(Function.DIV, total, total, length))
        scale = rows.fold(Function.ADD, power=2)
        core.map(Function.DIV, scale, scale, length)
        core.map(Function.ADD, scale, scale, real(layer.attributes["epsilon"]))
        core.map(Function.SQRT, scale, scale)
        rows.apply(Function.MUL, core.map(Function.DIV, scale, real(1), scale))

    _by_rows(assembler, layer, transform)


def _by_rows(assembler: Assembler, layer: Layer, transform: Callable[[Core, Rows], None]) -> None:
    profile, (x,), length = assembler.profile, layer.inputs, layer.output.shape[-1]
    limit = tile_limit(profile, 1) * length // (length + _STATISTICS) - 2 * CUT
    sides = box_within(x.shape, min(limit, max(fair_share(profile, x.shape), length)), CUT)
    for core, share in assembler.share(boxes(x.shape[:-1], sides[:-1])):
        tiles = core.pool(Space.VECTOR, Type.FLOAT32, limit)
        statistics = core.pool(Space.VECTOR, Type.FLOAT32, max(limit // length, 1), _STATISTICS)
        epilogue = Epilogue(core, layer)
        for outer in share:
            rows = Rows(core, x, [(*outer, span) for span in spans(length, sides[-1])], tiles, statistics)
            transform(core, rows)
            for box, tile in rows:
                epilogue.finish(box, tile)
