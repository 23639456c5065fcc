"""Matrix products."""

from typing import Any

import numpy as np

from opdock.definitions.checks import broadcast_shape, common_dtype, require
from opdock.definitions.creation import full
from opdock.definitions.primitives import cast, in_float32
from opdock.definitions.views import conform, move_axis, transpose, with_shape
from opdock.ir.dims import Shape, assume_equal
from opdock.ir.dtypes import FLOAT64, FLOATS, HALVES, INT64, NUMBERS, Array, widened
from opdock.ir.graph import Value
from opdock.ir.operator import define, emit


def as_matrices(a: Value, b: Value) -> tuple[Value, Value, Shape, Shape]:
    """Both with at least two axes and agreeing sizes; then their product's shape, with and without added axes."""
    require(a.rank and b.rank, "a matrix product takes no scalars")
    rows, columns = a.shape[-2:-1], b.shape[-1:] if b.rank > 1 else ()
    complaint = f"{a} and {b} do not agree in their inner dimension"
    a, b = a if rows else with_shape(a, 1, *a.shape), b if columns else with_shape(b, *b.shape, 1)
    require(assume_equal(a.shape[-1], b.shape[-2]), complaint)
    depth = b.shape[-2] if isinstance(b.shape[-2], int) else a.shape[-1]
    batch = broadcast_shape(a.shape[:-2], b.shape[:-2])
    a = conform(a, (*batch, a.shape[-2], depth), broadcasting=True)
    b = conform(b, (*batch, depth, b.shape[-1]), broadcasting=True)
    return a, b, (*batch, a.shape[-2], b.shape[-1]), (*batch, *rows, *columns)


@define("MatMul", "A, B -> Y")
def matmul(a: Value, b: Value) -> Value:
    """In a node both inputs have at least two axes, and the axes before those broadcast."""
    dtype = common_dtype(a, b, among=NUMBERS)
    a, b, shape, declared = as_matrices(a, b)
    return with_shape(full(shape, 0, dtype) if a.shape[-1] == 0 else emit([a, b], dtype, shape), *declared)


@matmul.computes
@in_float32
def _(a: Array, b: Array) -> Any:
    return np.matmul(a, b)


@matmul.decomposes
def _(a: Value, b: Value) -> Value | None:
    wide = widened(a.dtype)
    return cast(cast(a, to=wide) @ cast(b, to=wide), to=a.dtype) if a.dtype in HALVES else None


@define("Gemm", "A, B, C? -> Y")
def gemm(
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,  # noqa: N803 - ONNX's name
    transB: int = 0,  # noqa: N803
) -> Value:
    require(b.rank == 2, f"B must be a matrix, not {b}")
    y = _scaled((move_axis(a, -1, -2) if transA and a.rank > 1 else a) @ (transpose(b) if transB else b), alpha)
    return y if c is None or beta == 0 else y + _scaled(conform(c, y.shape, broadcasting=True), beta)


def _scaled(x: Value, factor: float) -> Value:
    if factor == 1:
        return x
    if x.dtype in FLOATS:
        return x * factor
    return cast(cast(x, to=INT64 if float(factor).is_integer() else FLOAT64) * factor, to=x.dtype)


@define("Det", "X -> Y")
def det(x: Value) -> Value:
    require(x.rank > 1 and assume_equal(*x.shape[-2:]), f"{x} is not a square matrix")
    dtype = common_dtype(x, among=FLOATS)
    return full(x.shape[:-2], 1, dtype) if 0 in x.shape else emit([x], dtype, x.shape[:-2])


det.computes(in_float32(np.linalg.det))
