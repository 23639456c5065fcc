"""The primitives: the only pointwise mathematics that a backend has to spell.

Floats follow IEEE 754 and round to nearest, ties to even. The 16-bit floats compute in float32 and round each result.
Integers wrap around. Anything further is stated with the primitive.
"""

import functools
import math
import operator
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from opdock.definitions.checks import broadcast_shape, common_dtype, require
from opdock.definitions.conversion import narrow_cast
from opdock.definitions.views import broadcast_to, conform
from opdock.ir import dims
from opdock.ir.dims import Dim
from opdock.ir.dtypes import (
    BOOL,
    FLOAT32,
    FLOAT64,
    FLOATS,
    HALVES,
    INT64,
    INTEGERS,
    NARROW,
    NUMBERS,
    STANDARD,
    Array,
    DType,
    widened,
)
from opdock.ir.graph import Value
from opdock.ir.operator import Operator, define, emit

PRIMITIVES: set[str] = {"Cast", "Max", "Min", "Pow", "Where"}


def emit_pointwise(operands: Collection[Value], dtype: DType, /, **attributes: Any) -> Value:
    """A node whose inputs broadcast: each of their sizes is 1 or is spelled as the output's is."""
    shape = broadcast_shape(*(operand.shape for operand in operands))
    return emit([conform(operand, shape, broadcasting=True) for operand in operands], dtype, shape, **attributes)


def in_float32(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a NumPy definition so that it computes 16-bit floats in float32."""

    def compute(*arrays: Array, **attributes: Any) -> Any:
        return function(*(x.astype(FLOAT32) if x.dtype in HALVES else x for x in arrays), **attributes)

    return compute


def _on_sizes(function: Callable[..., Any]) -> Callable[..., Array | None]:
    def compute(*arrays: Array) -> Array | None:
        result = np.array(np.frompyfunc(function, len(arrays), 1)(*arrays), object)
        return None if any(item is None for item in result.flat) else result

    return compute


def _primitive(
    name: str,
    signature: str,
    among: Collection[DType],
    compute: Callable[..., Any],
    on_sizes: Callable[..., Any] | None = None,
    result: DType | None = None,
) -> Operator[Value]:
    arity = signature.count(",") + 1

    @define(name, signature)
    def primitive(*operands: Value) -> Value:
        require(len(operands) == arity, f"{name} takes {arity} inputs, not {len(operands)}")
        dtype = common_dtype(*operands, among=among)
        return emit_pointwise(operands, dtype if result is None else result)

    PRIMITIVES.add(name)
    primitive.computes(in_float32(compute))
    if on_sizes is not None:
        primitive.computes_sizes(_on_sizes(on_sizes))
    return primitive


def _divide(a: Array, b: Array) -> Any:
    """Integers truncate toward zero. Dividing one by zero gives zero, and the lowest by -1 wraps around."""
    return (a - np.fmod(a, b)) // b if a.dtype in INTEGERS else a / b


def _naturals(function: Callable[[Dim, Dim], Dim]) -> Callable[[Dim, Dim], Dim | None]:
    return lambda a, b: function(a, b) if dims.assume_at_most(0, a) and dims.assume_at_most(1, b) else None


def _sizes_less(a: Dim, b: Dim) -> bool | None:
    return True if dims.lower_bound(b - a) > 0 else False if dims.lower_bound(a - b) >= 0 else None


def _sizes_equal(a: Dim, b: Dim) -> bool | None:
    return True if a == b else False if _sizes_less(a, b) or _sizes_less(b, a) else None


def _erf(x: Array) -> Array:
    return np.asarray(np.frompyfunc(math.erf, 1, 1)(x), x.dtype)


_BITS = INTEGERS | {BOOL}

add = _primitive("Add", "A, B -> C", NUMBERS, np.add, operator.add)
sub = _primitive("Sub", "A, B -> C", NUMBERS, np.subtract, operator.sub)
mul = _primitive("Mul", "A, B -> C", NUMBERS, np.multiply, operator.mul)
div = _primitive("Div", "A, B -> C", NUMBERS, _divide, _naturals(operator.floordiv))
# The remainder of Div, as C's fmod. An integer's by zero is zero.
remainder = _primitive("Remainder", "A, B -> C", NUMBERS, np.fmod, _naturals(operator.mod))
neg = _primitive("Neg", "X -> Y", NUMBERS, np.negative, operator.neg)
abs_ = _primitive("Abs", "X -> Y", NUMBERS, np.abs, lambda size: dims.maximum(size, -size))
floor = _primitive("Floor", "X -> Y", FLOATS, np.floor)
round_ = _primitive("Round", "X -> Y", FLOATS, np.rint)
sqrt = _primitive("Sqrt", "X -> Y", FLOATS, np.sqrt)
exp = _primitive("Exp", "input -> output", FLOATS, np.exp)
log = _primitive("Log", "input -> output", FLOATS, np.log)
sin = _primitive("Sin", "input -> output", FLOATS, np.sin)
cos = _primitive("Cos", "input -> output", FLOATS, np.cos)
atan = _primitive("Atan", "input -> output", FLOATS, np.arctan)
tanh = _primitive("Tanh", "input -> output", FLOATS, np.tanh)
erf = _primitive("Erf", "input -> output", FLOATS, _erf)
# Both are false if either side is NaN.
equal = _primitive("Equal", "A, B -> C", STANDARD, np.equal, _sizes_equal, result=BOOL)
less = _primitive("Less", "A, B -> C", NUMBERS, np.less, _sizes_less, result=BOOL)
bitwise_and = _primitive("BitwiseAnd", "A, B -> C", _BITS, np.bitwise_and)
bitwise_or = _primitive("BitwiseOr", "A, B -> C", _BITS, np.bitwise_or)
bitwise_xor = _primitive("BitwiseXor", "A, B -> C", _BITS, np.bitwise_xor)
# A negative count, or one of the type's width or more, shifts every bit out. Signed types shift their sign in.
shift_left = _primitive("ShiftLeft", "X, Y -> Z", INTEGERS, np.left_shift)
shift_right = _primitive("ShiftRight", "X, Y -> Z", INTEGERS, np.right_shift)


def _extremum(name: str, compute: Callable[..., Any], on_sizes: Callable[[Dim, Dim], Dim]) -> Operator[Value]:
    """A NaN on either side gives NaN. Nodes have exactly two inputs."""

    @define(name, f"data_0* -> {name.lower()}")
    def extremum(first: Value, *others: Value) -> Value:
        if len(others) != 1:
            return functools.reduce(extremum, others, first)
        return emit_pointwise([first, *others], common_dtype(first, *others, among=STANDARD))

    extremum.computes(in_float32(compute))
    extremum.computes_sizes(_on_sizes(on_sizes))
    return extremum


maximum = _extremum("Max", np.maximum, dims.maximum)
minimum = _extremum("Min", np.minimum, dims.minimum)


@define("Pow", "X, Y -> Z")
def pow_(x: Value, y: Value) -> Value:
    """As C's pow. Nodes are on floats of one type."""
    common_dtype(x, among=NUMBERS)
    if y.scalar in (1, 2, 3) and y.rank <= x.rank:
        base = cast(x, to=widened(x.dtype)) if y.scalar == 3 else x
        return cast(functools.reduce(mul, [base] * int(y.scalar)), to=x.dtype)
    if x.dtype in INTEGERS and y.dtype in INTEGERS:
        return _integer_power(x, y)
    if y.dtype in INTEGERS and y.scalar is not None and abs(y.scalar) < 2**24:  # spares a pass through float64
        y = cast(y, to=widened(x.dtype))
    if x.dtype != y.dtype:
        wide = FLOAT32 if {x.dtype, y.dtype} <= HALVES | {FLOAT32} else FLOAT64
        return cast(pow_(cast(x, to=wide), cast(y, to=wide)), to=x.dtype)
    return emit_pointwise([x, y], common_dtype(x, y, among=FLOATS))


pow_.computes(in_float32(np.power))


def _integer_power(x: Value, y: Value) -> Value:
    """By squaring, which is exact. Past an exponent of 63, only the bases 0, 1 and -1 do not overflow."""
    y = cast(y, to=INT64)
    exponent = where((y < 0) | (y > 63), (y & 1) + 62, y)
    result, square = x * 0 + 1, x
    for bit in range(6):
        result, square = where(equal(exponent & (1 << bit), 0), result, result * square), square * square
    return where((y < 0) & (abs_(x) > 1), 0, result)


@define("Where", "condition, X, Y -> output")
def where(condition: Value, x: Value, y: Value) -> Value:
    common_dtype(condition, among=[BOOL])
    dtype = common_dtype(x, y)
    if condition.constant is not None and (condition.constant.all() or not condition.constant.any()):
        return broadcast_to(x if condition.constant.all() else y, broadcast_shape(condition.shape, x.shape, y.shape))
    return emit_pointwise([condition, x, y], dtype)


where.computes(np.where)
where.computes_sizes(lambda condition, x, y: np.where(condition.astype(bool), x, y))


@define("Cast", "input -> output")
def cast(x: Value, *, to: DType, saturate: int = 1, round_mode: str = "up") -> Value:
    """Floats truncate to integers and saturate, with NaN as 0. Integers wrap. Anything but zero is true."""
    to = np.dtype(to)
    if x.dtype == to:
        return x
    if x.dtype in NARROW or to in NARROW:
        return narrow_cast(x, to=to, saturate=bool(saturate), round_mode=round_mode)
    require({x.dtype, to} <= STANDARD, f"{x.dtype} cannot be cast to {to}")
    return emit([x], to, x.shape, to=to)


@cast.computes
@in_float32
def _(x: Array, *, to: DType) -> Array:
    if x.dtype not in FLOATS or to not in INTEGERS:
        return x.astype(to)
    limits, wide = np.iinfo(to), np.nan_to_num(x.astype(FLOAT64))
    too_high = wide >= float(limits.max)
    return np.where(too_high, to.type(limits.max), np.where(too_high, 0, np.maximum(wide, limits.min)).astype(to))


@cast.computes_sizes
def _(x: Array, *, to: DType) -> Array | None:
    fits = to != BOOL and (to == INT64 or all(dims.assume_at_most(size, np.iinfo(to).max) for size in x.flat))
    return x if fits else None
