"""The operators that ONNX lacks. Each is spelled in others, so every backend has it and fuses it."""

from collections.abc import Sequence

import numpy as np

from opdock.definitions.checks import checked_axes, common_dtype, require
from opdock.definitions.pointwise import clip, not_, widen
from opdock.definitions.primitives import cast, equal, remainder, round_, where
from opdock.definitions.views import broadcast_to, narrow
from opdock.ir.dims import Shape, assume_at_most, assume_equal
from opdock.ir.dtypes import FLOAT64, FLOATS, INTEGERS, NUMBERS, UNSIGNED, extremes
from opdock.ir.graph import Value, constant
from opdock.ir.operator import define


@define("SquaredDiff", "A, B -> C")
def squared_diff(a: Value, b: Value) -> Value:
    dtype = common_dtype(a, b, among=NUMBERS)
    difference = widen(a) - widen(b)
    return cast(difference * difference, to=dtype)


@define("SaturatingMul", "A, B -> C")
def saturating_mul(a: Value, b: Value) -> Value:
    dtype = common_dtype(a, b, among=NUMBERS)
    if dtype in FLOATS:
        return a * b
    lowest, highest = (constant(limit, dtype) for limit in extremes(dtype))
    if dtype.itemsize < 8:
        wide = np.dtype(f"{dtype.kind}{max(4, 2 * dtype.itemsize)}")
        exact = cast(a, to=wide) * cast(b, to=wide)
        return cast(clip(exact, cast(lowest, to=wide), cast(highest, to=wide)), to=dtype)
    wrapped = a * b
    fits = equal(a, 0) | equal(wrapped / a, b)
    if dtype in UNSIGNED:
        return where(fits, wrapped, highest)
    fits &= not_(equal(a, -1) & equal(b, lowest))  # the division wraps around too
    return where(fits, wrapped, where((a < 0) ^ (b < 0), lowest, highest))


@define("ComplexMul", "A, B -> C")
def complex_mul(a: Value, b: Value) -> Value:
    dtype = common_dtype(a, b, among=FLOATS)
    pairs = all(x.rank and assume_equal(x.shape[-1], 2) for x in (a, b))
    require(pairs, f"the last axes of {a} and {b} must have the size 2: the real part, then the imaginary")
    swapped, real, imaginary = narrow(a, a.rank - 1, 1, 2, -1), narrow(b, b.rank - 1, 0, 1), narrow(b, b.rank - 1, 1, 1)
    signs = widen(constant([-1, 1], dtype))
    return cast(widen(a) * widen(real) + widen(swapped) * widen(imaginary) * signs, to=dtype)


@define("AddMulAdd", "A, B, scale, bias -> Y, sum?")
def add_mul_add(a: Value, b: Value, scale: Value, bias: Value, *, output_count: int = 1) -> tuple[Value, ...]:
    dtype = common_dtype(a, b, scale, bias, among=NUMBERS)
    total = widen(a) + widen(b)
    return (cast(total * widen(scale) + widen(bias), to=dtype), cast(total, to=dtype))[:output_count]


@define("NotEqual", "A, B -> C")
def not_equal(a: Value, b: Value) -> Value:
    return not_(equal(a, b))


@define("TrueDiv", "A, B -> C")
def true_div(a: Value, b: Value) -> Value:
    """Python's `/`, for which integers become float64."""
    return cast(a, to=FLOAT64) / cast(b, to=FLOAT64) if common_dtype(a, b) in INTEGERS else a / b


@define("FloorDiv", "A, B -> C")
def floor_div(a: Value, b: Value) -> Value:
    """Python's `//`."""
    dtype = common_dtype(a, b, among=NUMBERS)
    a, b = widen(a), widen(b)
    rest = remainder(a, b)
    truncated = where(equal(b, 0), a / b, round_((a - rest) / b)) if dtype in FLOATS else a / b
    return cast(truncated - cast(((rest < 0) & (b > 0)) | ((rest > 0) & (b < 0)), to=a.dtype), to=dtype)


@define("Crop", "data, offsets!, sizes!, axes?! -> output")
def crop(x: Value, *, offsets: Shape, sizes: Shape, axes: Sequence[int] | None = None) -> Value:
    axes = checked_axes(range(-len(sizes), 0) if axes is None else axes, x.rank)
    require(len(offsets) == len(sizes) == len(axes), "offsets, sizes and axes differ in length")
    for axis, offset, size in zip(axes, offsets, sizes, strict=True):
        inside = assume_at_most(0, offset) and assume_at_most(0, size) and assume_at_most(offset + size, x.shape[axis])
        require(inside, f"{size} elements from {offset} do not lie within axis {axis} of {x}")
        x = narrow(x, axis, offset, size)
    return x


@define("Fill", "value, shape! -> output")
def fill(value: Value, *, shape: Shape) -> Value:
    return broadcast_to(value, shape)


@define("Copy", "input -> output")
def copy(x: Value) -> Value:
    return x
