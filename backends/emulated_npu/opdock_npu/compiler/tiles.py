"""Boxes of indices, and the strided tiles that instructions take as operands."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

from opdock_npu.isa import DTYPES, SIZES, Space, Type, check_length

if TYPE_CHECKING:
    from opdock_npu.compiler.assembler import Slot

Ints: TypeAlias = tuple[int, ...]
Box: TypeAlias = tuple[range, ...]


class Tile(NamedTuple):
    """The address is in bytes and the strides in elements. Axes of size 1, and missing leading ones, broadcast."""

    space: int
    type: Type
    address: int
    shape: Ints = ()
    strides: Ints = ()
    slot: Slot | None = None

    def part(self, box: Box) -> Tile:
        skipped = sum(span.start * stride for span, stride in zip(box, self.strides, strict=True))
        address = self.address + skipped * SIZES[self.type]
        return Tile(self.space, self.type, address, extents(box), self.strides, self.slot)

    def narrowed(self, axis: int, start: int, stop: int) -> Tile:
        return self.part(tuple(range(start, stop) if n == axis else range(size) for n, size in enumerate(self.shape)))

    def viewed(self, shape: Ints, strides: Ints | None = None) -> Tile:
        """The same bytes under another shape, which is dense unless it has strides."""
        return Tile(self.space, self.type, self.address, shape, strides or row_major(shape), self.slot)


def immediate(number: Any, kind: Type) -> Tile:
    bits = np.array(number, DTYPES[kind]).tobytes().ljust(4, b"\0")
    return Tile(Space.IMMEDIATE, kind, int.from_bytes(bits, "little", signed=True))


def real(number: float) -> Tile:
    return immediate(number, Type.FLOAT32)


@lru_cache(maxsize=1024)
def row_major(shape: Ints) -> Ints:
    return tuple(itertools.accumulate(shape[:0:-1], int.__mul__, initial=1))[::-1] if shape else ()


def extents(box: Box) -> Ints:
    return tuple(map(len, box))


def ceil_divide(size: int, divisor: int) -> int:
    return -(-size // divisor)


def even_part(size: int, limit: int, multiple: int = 1) -> int:
    """The length that cuts `size` evenly into the fewest parts within `limit`. If it can be, it is a `multiple`."""
    if size <= limit:
        return size
    multiple = multiple if multiple <= limit else 1
    parts = ceil_divide(size, limit - limit % multiple)
    return ceil_divide(size, parts * multiple) * multiple


def box_within(shape: Ints, limit: int, multiple: int = 1) -> Ints:
    """The extents of a box of at most `limit` elements. Inner axes fill first, the last in steps of `multiple`."""
    sides: list[int] = []
    for size in reversed(shape):
        sides.append(even_part(size, max(limit, 1), 1 if sides else multiple))
        limit = limit // size
    return tuple(reversed(sides))


def spans(size: int, side: int) -> list[range]:
    return [range(start, min(start + side, size)) for start in range(0, size, side)]


def boxes(shape: Ints, sides: Ints) -> list[Box]:
    check_length(count_boxes(shape, sides))
    return list(itertools.product(*map(spans, shape, sides)))


def count_boxes(shape: Ints, sides: Ints) -> int:
    return math.prod(map(ceil_divide, shape, sides))


def shifted(box: Box, starts: Iterable[int]) -> Box:
    return tuple(range(span.start + start, span.stop + start) for span, start in zip(box, starts, strict=True))


def permuted(items: Sequence[Any], order: Iterable[int]) -> tuple[Any, ...]:
    return tuple(items[axis] for axis in order)
