"""Running sums and products."""

from collections.abc import Callable
from typing import Any

import numpy as np

from opdock.definitions.checks import checked_axis, common_dtype, single
from opdock.definitions.movement import shifted
from opdock.definitions.pointwise import widen
from opdock.definitions.primitives import add, cast, mul
from opdock.definitions.views import flip
from opdock.ir.dtypes import HALVES, NUMBERS, Array
from opdock.ir.graph import Value
from opdock.ir.operator import Operator, define, emit


def _scan(name: str, combine: Callable[[Value, Value], Value], function: np.ufunc, neutral: int) -> Operator[Value]:
    @define(name, "x, axis! -> y")
    def scan(x: Value, *, axis: int, exclusive: int = 0, reverse: int = 0) -> Value:
        """A node has only `axis`: it is inclusive, runs forward, and is not on 16-bit floats."""
        dtype, axis = common_dtype(x, among=NUMBERS), checked_axis(single(axis, "axis"), x.rank)
        if dtype in HALVES:
            return cast(scan(widen(x), axis=axis, exclusive=exclusive, reverse=reverse), to=dtype)
        if reverse:
            return flip(scan(flip(x, axis), axis=axis, exclusive=exclusive), axis)
        y = x if x.shape[axis] in (0, 1) else emit([x], dtype, x.shape, axis=axis)
        return shifted(y, axis, 1, neutral) if exclusive else y

    @scan.computes
    def _(x: Array, *, axis: int) -> Any:
        return function.accumulate(x, axis, x.dtype)

    @scan.decomposes
    def _(x: Value, *, axis: int) -> Value:
        """Each pass doubles the span that every element covers, so one plan serves a doubling of the length."""
        covered = 1
        while covered < x.shape[axis]:
            x, covered = combine(shifted(x, axis, covered, neutral), x), 2 * covered
        return x

    return scan


cum_sum = _scan("CumSum", add, np.add, 0)
cum_prod = _scan("CumProd", mul, np.multiply, 1)
