"""Attention whose scores never leave the chip. The softmax is kept up to date as blocks of keys go by."""

from __future__ import annotations

import math

import numpy as np

from opdock_npu.compiler.assembler import Assembler, Core, slot_bytes
from opdock_npu.compiler.layer import Layer
from opdock_npu.compiler.products import MatrixUnit
from opdock_npu.compiler.tiles import Box, Tile, boxes, ceil_divide, even_part, real, spans
from opdock_npu.isa import Function, Space, Type
from opdock_npu.profile import Profile

_HALF, _FLOAT = Type.FLOAT16, Type.FLOAT32
_LARGEST_SIDE = 256
_STATISTICS = 4


def attention(assembler: Assembler, layer: Layer) -> None:
    q, k, _ = layer.inputs[:3]
    *batch, queries, width = layer.output.shape
    profile, block = assembler.profile, assembler.profile.matrix.float16
    longest = max(k.shape[-2], q.shape[-1], width)
    side = next(side for side in range(_LARGEST_SIDE, 0, -8) if _fits(profile, min(side, block.rows), side))
    side = min(even_part(longest, side, block.columns), side)
    tallest = next(rows for rows in range(_LARGEST_SIDE, 0, -1) if _fits(profile, rows, side))
    spread = max(ceil_divide(queries, ceil_divide(2 * profile.cores, math.prod(batch))), block.rows)
    rows = even_part(queries, min(tallest, spread), block.rows)
    for core, share in assembler.share(boxes(layer.output.shape, (*[1] * len(batch), rows, side))):
        worker = _Worker(core, layer, rows, side)
        for box in share:
            worker.compute(box)


def _fits(profile: Profile, rows: int, side: int) -> bool:
    """Whether there is room for so many queries, with keys, depth and width taken `side` at a time."""
    buffers, slots = profile.buffers, profile.slots
    left, right = slots * slot_bytes(_HALF, rows * side), slots * slot_bytes(_HALF, side * side)
    wide = slots * slot_bytes(_FLOAT, rows * side)
    return (
        left <= buffers.left
        and right <= buffers.right
        and wide <= buffers.accumulator
        and 2 * left + right <= buffers.staging
        and 3 * wide + _STATISTICS * slot_bytes(_FLOAT, rows) <= buffers.vector
    )


class _Worker:
    def __init__(self, core: Core, layer: Layer, rows: int, side: int) -> None:
        self.core, self.layer, self.side = core, layer, side
        self.q, k, self.v, *masks = layer.inputs
        self.k = k.arranged([*range(k.rank - 2), k.rank - 1, k.rank - 2])
        self.masks = [mask.broadcast((*layer.output.shape[:-1], k.shape[-2])) for mask in masks]
        self.queries, self.weights = (core.pool(Space.STAGING, _HALF, rows * side) for _ in range(2))
        block = side * min(side, max(k.shape[-1], self.v.shape[-1]))
        kept = core.room(Space.STAGING) // slot_bytes(_HALF, block) if core.profile.control.double_buffering else 1
        self.blocks = core.pool(Space.STAGING, _HALF, block, kept)
        self.matrix = MatrixUnit(core, (_HALF, _HALF), rows, side, side)
        self.scores, self.biases, self.sums = (core.pool(Space.VECTOR, _FLOAT, rows * side) for _ in range(3))
        self.statistics = core.pool(Space.VECTOR, _FLOAT, rows, _STATISTICS)

    def compute(self, box: Box) -> None:
        core, batch, (rows, columns) = self.core, box[:-2], box[-2:]
        peak, earlier, total, factor = (self.statistics.take((len(rows), 1)) for _ in range(_STATISTICS))
        # The peak starts finite, so that a block of keys that are all masked with minus infinity weighs nothing.
        core.map(Function.MOVE, peak, real(float(np.finfo(np.float32).min)))
        core.map(Function.MOVE, total, real(0))
        result = self.sums.take((len(rows), len(columns)))
        for keys in spans(self.k.shape[-1], self.side):
            scores = self._scores(batch, rows, keys)
            core.map(Function.MOVE, earlier, peak)
            core.fold(Function.MAX, peak, scores)
            core.map(Function.EXP, scores, core.map(Function.SUB, scores, scores, peak))
            weights = core.copy(self.weights.take(scores.shape), scores)
            core.map(Function.EXP, factor, core.map(Function.SUB, factor, earlier, peak))
            core.fold(Function.ADD, core.map(Function.MUL, total, total, factor), scores)
            values = core.load(self.blocks, self.v, (*batch, keys, columns))
            self.matrix.multiply(product := self.matrix.accumulators.take(result.shape), weights, values, first=True)
            if keys.start:
                core.map(Function.MUL_ADD, result, result, factor, product)
            else:
                core.map(Function.MOVE, result, product)
        core.map(Function.MUL, result, result, core.map(Function.DIV, factor, real(1), total))
        if self.layer.attributes["nan_as_zero"]:
            is_sound = core.map(Function.LESS, factor._replace(type=Type.INT32), real(0), total)
            core.map(Function.SELECT, result, is_sound, result, real(0))
        core.write(self.layer.output, box, result.viewed((*[1] * len(batch), *result.shape)))

    def _scores(self, batch: Box, rows: range, keys: range) -> Tile:
        core, shape = self.core, (len(rows), len(keys))
        product = self.matrix.accumulators.take(shape)
        for depth in spans(self.q.shape[-1], self.side):
            left = core.load(self.queries, self.q, (*batch, rows, depth))
            right = core.load(self.blocks, self.k, (*batch, depth, keys))
            self.matrix.multiply(product, left, right, first=not depth.start)
        biases = [core.load(self.biases, mask, mask.distinct((*batch, rows, keys))) for mask in self.masks]
        function = Function.MUL_ADD if biases else Function.MUL
        return core.map(function, self.scores.take(shape), product, real(self.layer.attributes["scale"]), *biases)
