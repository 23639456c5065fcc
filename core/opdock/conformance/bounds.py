"""Intervals that hold every result that a correct backend may give."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any

import numpy as np

from opdock.ir.dtypes import FLOAT32, FLOAT64, FLOATS, HALVES, Array, DType


@dataclass(frozen=True)
class Bounds:
    """Floats are held as float64. Both ends NaN means NaN; ends of minus and plus infinity allow anything."""

    low: Array
    high: Array

    @classmethod
    def exactly(cls, contents: Any) -> Bounds:
        array = np.asarray(contents)
        array = array.astype(FLOAT64) if array.dtype in FLOATS else array
        return cls(array, array)

    @classmethod
    def spanning(cls, samples: Iterable[Any]) -> Bounds:
        """Where only some of the samples are NaN, anything goes."""
        arrays = [np.asarray(sample) for sample in samples]
        if len(arrays) == 1:
            return cls.exactly(arrays[0])
        spanned = cls(np.asarray(reduce(np.minimum, arrays)), np.asarray(reduce(np.maximum, arrays)))
        return spanned.freed(np.isnan(spanned.low) & ~np.isnan(reduce(np.fmin, arrays)))

    @cached_property
    def is_exact(self) -> bool:
        return self.low is self.high or np.array_equal(self.low, self.high, equal_nan=self.low.dtype == FLOAT64)

    @property
    def is_free(self) -> Any:
        return (self.low == -np.inf) & (self.high == np.inf)

    @property
    def middle(self) -> Array:
        return self.low if self.is_exact else np.asarray(self.low / 2 + self.high / 2)

    @property
    def magnitude(self) -> Array:
        return np.asarray(np.maximum(np.abs(self.low), np.abs(self.high)))

    def samples(self) -> list[Array]:
        """The ends, and both sides of zero: a primitive's extremes over a narrow interval lie at one of these."""
        if self.is_exact:
            return [self.low]
        straddles = (self.low < 0) & (self.high > 0)
        zeros = (0.0, -0.0) if self.low.dtype == FLOAT64 and straddles.any() else ()
        return [self.low, self.high, *(np.where(straddles, zero, self.low) for zero in zeros)]

    def freed(self, where: Any) -> Bounds:
        if self.low.dtype != FLOAT64 or not np.any(where):
            return self
        return Bounds(np.where(where, -np.inf, self.low), np.where(where, np.inf, self.high))

    def widened(self, relative: Any = 0.0, absolute: Any = 0.0) -> Bounds:
        def moved(end: Array, direction: int) -> Array:
            distance = relative * np.abs(end) + absolute
            return np.where(np.isfinite(end) & (distance > 0), end + direction * distance, end)

        return Bounds(moved(self.low, -1), moved(self.high, 1)).freed(np.isnan(absolute) & np.isfinite(self.low))

    def stored_as(self, dtype: DType) -> Bounds:
        """A fused kernel may round an intermediate result to its type, or keep more of it."""
        ends = [self.low] if self.is_exact else [self.low, self.high]
        ends += [rounded(end, dtype) for end in ends]
        if dtype in HALVES:
            ends += [rounded(rounded(end, FLOAT32), dtype) for end in ends[:2]]
        else:  # devices may flush subnormal numbers
            ends += [np.where(np.abs(end) < np.finfo(dtype).tiny, end * 0, end) for end in ends[:2]]
        return Bounds.spanning(ends)

    def excludes(self, result: Array) -> Array:
        """Which elements of a finished output are wrong."""
        if result.dtype == np.bool_:  # a byte of 2 would pass for true
            return (result.view(np.uint8) < self.low) | (result.view(np.uint8) > self.high)
        if result.dtype not in FLOATS:
            return (result < self.low) | (result > self.high)
        wide = result.astype(FLOAT64)
        inside = (rounded(self.low, result.dtype) <= wide) & (wide <= rounded(self.high, result.dtype))
        return np.asarray(~(inside | (np.isnan(wide) & (np.isnan(self.low) | self.is_free))))


def rounded(array: Array, dtype: DType) -> Array:
    return array.astype(dtype).astype(FLOAT64)
