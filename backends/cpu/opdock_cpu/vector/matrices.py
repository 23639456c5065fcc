"""The calling convention of most generated code: rows, columns, parameters, and some strided matrices."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, TypeAlias, TypeVar

import numpy as np

from opdock.ir.dtypes import BOOL, INT64, widened
from opdock.plugin import DType, Expression
from opdock_cpu.vector.code import Code, Lanes, Number
from opdock_cpu.vector.primitives import spell

# How a matrix lies along its columns. Code is specialised on this, and on no size. A number is a stride so short that
# whole vectors are moved and shuffled.
Access: TypeAlias = Literal["contiguous", "broadcast", "strided"] | int
Record = TypeVar("Record", bound=NamedTuple)


def read_record(kind: type[Record], address: Lanes) -> Record:
    return kind._make(address.code.load(address, 8 * index, INT64) for index in range(len(kind._fields)))


@dataclass(frozen=True)
class Span:
    """The columns in one vector. At the end of a row, only the first `active` exist."""

    start: Lanes
    count: int
    active: Lanes | None = None

    @property
    def mask(self) -> Lanes | None:
        return self.active and self.start.code.first_lanes(self.active, self.count)

    def or_else(self, lanes: Lanes, filler: Number) -> Lanes:
        return lanes if (mask := self.mask) is None else mask.select(lanes, filler)


def spans(columns: Lanes, lanes: int, unroll: int = 1, first: Number = 0) -> Iterator[Span]:
    """The body of a `for` over this becomes two loops: over `unroll` whole vectors, then over masked single ones."""
    code, wide = columns.code, lanes * unroll
    whole = columns & -wide
    with code.loop(first, whole, wide) as start:
        yield Span(start, wide)
    with code.loop(whole, columns, lanes) as start:
        yield Span(start, lanes, columns - start)


@dataclass(frozen=True)
class Matrix:
    address: Lanes
    row_stride: Lanes
    column_stride: Lanes
    dtype: DType
    access: Access = "contiguous"

    @classmethod
    def take(cls, code: Code, dtype: DType, access: Access = "contiguous") -> Matrix:
        """The next one among the function's arguments."""
        address, row_stride, column_stride = code.arguments(3)
        return cls(address, row_stride, column_stride, dtype, access)

    def shifted(self, offset: Number) -> Matrix:
        return replace(self, address=self.address + offset)

    def prefetch(self, row: Number, span: Span) -> None:
        start = self.address + self.row_stride * row + span.start * self.dtype.itemsize
        for offset in range(0, span.count * self.dtype.itemsize, 64):
            start.code.prefetch(start, offset, level=1)

    def _every_few(self, span: Span, stride: int) -> tuple[Lanes, Lanes]:
        """Where the span starts, and a mask over all that lies from there to its end."""
        code, count = self.address.code, span.count * stride
        mask = code.constant(np.arange(count) % stride == 0, BOOL, count)
        if span.active is not None:
            mask &= code.first_lanes(span.active * stride, count)
        return span.start * (stride * self.dtype.itemsize), mask

    def load(self, row: Number, span: Span) -> Lanes:
        code, start = self.address.code, self.address + self.row_stride * row
        if self.access == "contiguous":
            return code.load(start, span.start * self.dtype.itemsize, self.dtype, span.count, span.mask)
        if isinstance(self.access, int):
            offset, mask = self._every_few(span, self.access)
            return code.load(start, offset, self.dtype, mask.count, mask).shuffled(
                range(mask.count or 0)[:: self.access]
            )
        lanes = code.load(start, 0, self.dtype).spread(span.count)
        for lane in range(span.count if self.access == "strided" else 0):
            column = span.start + (lane if span.active is None else (span.active - 1).at_most(lane))
            lanes = lanes.with_lane(lane, code.load(start, column * self.column_stride, self.dtype))
        return lanes

    def store(self, row: Number, span: Span, lanes: Lanes) -> None:
        code, start = self.address.code, self.address + self.row_stride * row
        if self.access == "contiguous":
            code.store(start, span.start * self.dtype.itemsize, lanes, span.mask)
        elif isinstance(self.access, int):
            offset, mask = self._every_few(span, self.access)
            code.store(start, offset, lanes.shuffled(np.arange(span.count).repeat(self.access)), mask)
        elif span.active is None:
            for lane in range(span.count):
                code.store(start, (span.start + lane) * self.column_stride, lanes.lane(lane))
        else:
            with code.loop(0, span.active.at_most(span.count)) as index:
                code.store(start, (span.start + index) * self.column_stride, lanes.lane(index))


@dataclass(frozen=True)
class Epilogue:
    """An expression, and how its output and then each operand in memory lie."""

    expression: Expression
    accesses: tuple[Access, ...]

    @property
    def is_strided(self) -> bool:
        return not {"contiguous", "broadcast"}.issuperset(self.accesses)

    def lanes(self, code: Code) -> int:
        widest = max((widened(term.dtype) for term in self.expression.terms), key=lambda dtype: dtype.itemsize)
        return min(code.machine.lanes(widest), 16 if self.is_strided else 64)

    def unroll(self, most: int) -> int:
        """Several vectors at once hide the latency of a long expression."""
        return 1 if self.is_strided else most


class Writer:
    """Applies an epilogue to results in registers, and stores them. It takes the function's first matrices."""

    def __init__(self, code: Code, epilogue: Epilogue) -> None:
        self.code, self.expression = code, epilogue.expression
        inputs = [term.dtype for term in self.expression.terms if term.op == "input"]
        self.output, *self.operands = (
            Matrix.take(code, dtype, access)
            for dtype, access in zip([self.expression.dtype, *inputs], epilogue.accesses, strict=False)
        )

    def write(self, row: Number, span: Span, *results: Lanes) -> None:
        inputs = [*(operand.load(row, span) for operand in self.operands), *results]
        self.output.store(row, span, spell(self.code, self.expression, inputs, span.count))
