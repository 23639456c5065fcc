"""A step as the kernels see it, and the epilogue with which each of them ends."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from opdock.plugin import Sizes
from opdock_npu.compiler.assembler import Core
from opdock_npu.compiler.formats import Format, Tensor
from opdock_npu.compiler.formulas import Formula
from opdock_npu.compiler.tiles import Box, Tile, box_within, boxes, extents, shifted
from opdock_npu.isa import ALIGNMENT, Space, Type

CUT = 32  # tiles are cut at multiples of this along their last axis, so that they hold whole blocks of any type


@dataclass(frozen=True)
class Layer:
    """The formula reads `operands`, which have the output's shape, and then the kernel's result."""

    op: str
    attributes: Mapping[str, Any]
    inputs: tuple[Tensor, ...]
    operands: tuple[Tensor, ...]
    formula: Formula
    output: Tensor
    format: Format | None
    constants: Mapping[int, Tile]  # the inputs that are one known number throughout

    def bound(self, sizes: Sizes) -> Layer:
        return replace(
            self,
            attributes=sizes.resolve(self.attributes),
            inputs=tuple(tensor.bound(sizes) for tensor in self.inputs),
            operands=tuple(tensor.bound(sizes) for tensor in self.operands),
            output=self.output.bound(sizes),
        )

    def arranged(self, order: Sequence[int]) -> Layer:
        """With the axes of the output in the order that the kernel's tiles have."""
        operands = tuple(tensor.arranged(order) for tensor in self.operands)
        return replace(self, operands=operands, output=self.output.arranged(order))

    def strip(self, room: int, slots: int) -> int:
        """How many elements the epilogue takes at a time, if it has this many bytes of the vector buffer."""
        registers = slots * (len(self.operands) + bool(self.formula.operations)) + self.formula.registers
        return room // max(registers, 1) // ALIGNMENT * ALIGNMENT // 4


class Epilogue:
    """Applies a layer's formula to finished tiles and stores them. It takes what is left of the vector buffer."""

    def __init__(self, core: Core, layer: Layer) -> None:
        self.core, self.layer = core, layer
        self.strip = layer.strip(core.room(Space.VECTOR), core.profile.slots)
        self.operands = [core.pool(Space.VECTOR, tensor.type.lane, self.strip) for tensor in layer.operands]
        self.registers = [core.pool(Space.VECTOR, Type.INT32, self.strip, 1) for _ in range(layer.formula.registers)]
        self.results = core.pool(Space.VECTOR, Type.INT32, self.strip)

    def finish(self, box: Box, result: Tile | None = None) -> None:
        core, layer, operations = self.core, self.layer, self.layer.formula.operations
        if result and not operations:
            core.write(layer.output, box, result)
            return
        for part in boxes(extents(box), box_within(extents(box), self.strip, CUT)):
            strip, shape = shifted(part, (span.start for span in box)), extents(part)
            tiles = [
                core.load(pool, tensor, tensor.distinct(strip) if operations else strip)
                for pool, tensor in zip(self.operands, layer.operands, strict=True)
            ]
            tiles += [result.part(part)] if result else []
            for operation in operations:
                pool = self.results if operation is operations[-1] else self.registers[operation.register]
                sources = [tiles[source] if isinstance(source, int) else source for source in operation.sources]
                tiles.append(core.map(operation.function, pool.take(shape)._replace(type=operation.type), *sources))
            core.write(layer.output, strip, tiles[-1 if operations else 0])
