"""Pointwise operators that are formulas over the primitives."""

import functools
import math
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from opdock.definitions.checks import common_dtype, one_of, require
from opdock.definitions.primitives import (
    abs_,
    add,
    cast,
    emit_pointwise,
    equal,
    erf,
    exp,
    floor,
    log,
    maximum,
    minimum,
    remainder,
    shift_left,
    shift_right,
    sqrt,
    where,
)
from opdock.definitions.views import conform
from opdock.ir.dtypes import BOOL, FLOATS, INTEGERS, NARROW_FLOATS, NUMBERS, UNSIGNED, DType, widened
from opdock.ir.graph import Value, constant
from opdock.ir.operator import Operator, define


def widen(x: Value) -> Value:
    return cast(x, to=widened(x.dtype))


def formula(
    name: str, signature: str = "X -> Y", among: Collection[DType] = FLOATS
) -> Callable[[Callable[..., Value]], Operator[Value]]:
    """Defines an operator that a backend may claim by name, and that otherwise becomes its formula.

    The formula sees 16-bit floats as float32, so that its result is rounded once.
    """

    def register(function: Callable[..., Value]) -> Operator[Value]:
        defaults = function.__kwdefaults__ or {}

        @define(name, signature)
        @functools.wraps(function)
        def operator(*operands: Value, **attributes: Any) -> Value:
            require(len(operands) == len(operator.inputs), f"{name} takes {len(operator.inputs)} inputs")
            return emit_pointwise(operands, common_dtype(*operands, among=among), **defaults | attributes)

        @operator.decomposes
        def _(*operands: Value, **attributes: Any) -> Value:
            return cast(function(*map(widen, operands), **attributes), to=operands[0].dtype)

        return operator

    return register


@formula("Relu", among=NUMBERS)
def relu(x: Value) -> Value:
    return maximum(x, 0)


@formula("LeakyRelu")
def leaky_relu(x: Value, *, alpha: float = 0.01) -> Value:
    return where(x < 0, x * alpha, x)


@formula("PRelu", "X, slope -> Y", among=NUMBERS)
def prelu(x: Value, slope: Value) -> Value:
    return where(x < 0, x * slope, x)


@formula("Sigmoid")
def sigmoid(x: Value) -> Value:
    return 1 / (1 + exp(-x))


@formula("Swish")
def swish(x: Value, *, alpha: float = 1.0) -> Value:
    return x / (1 + exp(x * -alpha))


@formula("HardSigmoid")
def hard_sigmoid(x: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Value:
    return clip(x * alpha + beta, 0, 1)


@formula("HardSwish")
def hard_swish(x: Value) -> Value:
    return x * hard_sigmoid(x, alpha=1 / 6, beta=0.5)


@formula("Gelu")
def gelu(x: Value, *, approximate: str = "none") -> Value:
    one_of("approximate", approximate, "none", "tanh")
    if approximate == "tanh":
        slope = -2 * math.sqrt(2 / math.pi)  # (1 + tanh(u)) / 2 is sigmoid(2u)
        return x / (1 + exp(x * (x * x * (0.044715 * slope) + slope)))
    return x * (erf(x * math.sqrt(0.5)) * 0.5 + 0.5)


@formula("Log1p", "input -> output")
def log1p(x: Value) -> Value:
    rounded = x + 1  # the quotient below cancels the error of this rounding
    return where(equal(rounded, 1) | equal(x, math.inf), x, log(rounded) * (x / (rounded - 1)))


@formula("Expm1", "input -> output")
def expm1(x: Value) -> Value:
    rounded = exp(x)
    return where(equal(rounded, 1), x, where(abs_(x) < 1, (rounded - 1) * (x / log(rounded)), rounded - 1))


@formula("Softplus")
def softplus(x: Value) -> Value:
    return maximum(x, 0) + log1p(exp(-abs_(x)))


@formula("Elu")
def elu(x: Value, *, alpha: float = 1.0) -> Value:
    return where(x < 0, expm1(x) * alpha, x)


@formula("Reciprocal")
def reciprocal(x: Value) -> Value:
    return 1 / x


@formula("Rsqrt")
def rsqrt(x: Value) -> Value:
    return 1 / sqrt(x)


@formula("Ceil")
def ceil(x: Value) -> Value:
    return -floor(-x)


@formula("Sign", "input -> output", among=NUMBERS)
def sign(x: Value) -> Value:
    return where(x > 0, 1, x if x.dtype in UNSIGNED else where(x < 0, -1, x))


@define("Clip", "input, min?, max? -> output")
def clip(x: Value, lowest: Value | None = None, highest: Value | None = None) -> Value:
    if lowest is not None:
        x = maximum(x, conform(lowest, x.shape or lowest.shape, broadcasting=True))
    return x if highest is None else minimum(x, conform(highest, x.shape or highest.shape, broadcasting=True))


@define("Mod", "A, B -> C")
def mod(a: Value, b: Value, *, fmod: int = 0) -> Value:
    rest = remainder(a, b)
    if fmod or a.dtype in UNSIGNED:
        return rest
    if a.dtype in FLOATS:
        rest = where(equal(rest, 0), where(b < 0, -abs_(rest), abs_(rest)), rest)
    return where(((rest < 0) & (b > 0)) | ((rest > 0) & (b < 0)), rest + b, rest)


@define("Sum", "data_0* -> sum")
def sum_(first: Value, *others: Value) -> Value:
    common_dtype(first, *others)
    return cast(functools.reduce(add, map(widen, others), widen(first)), to=first.dtype)


@define("Mean", "data_0* -> mean")
def mean(*parts: Value) -> Value:
    dtype = common_dtype(*parts, among=FLOATS)
    return cast(sum_(*map(widen, parts)) / len(parts), to=dtype)


@define("CastLike", "input, target_type -> output")
def cast_like(x: Value, like: Value, *, saturate: int = 1, round_mode: str = "up") -> Value:
    return cast(x, to=like.dtype, saturate=saturate, round_mode=round_mode)


@define("Greater", "A, B -> C")
def greater(a: Value, b: Value) -> Value:
    return b < a


@define("LessOrEqual", "A, B -> C")
def less_or_equal(a: Value, b: Value) -> Value:
    return (a < b) | equal(a, b) if a.dtype in FLOATS else not_(b < a)


@define("GreaterOrEqual", "A, B -> C")
def greater_or_equal(a: Value, b: Value) -> Value:
    return less_or_equal(b, a)


@define("Not", "X -> Y")
def not_(x: Value) -> Value:
    return x ^ constant(True)


@define("And", "A, B -> C")
def and_(a: Value, b: Value) -> Value:
    common_dtype(a, among=[BOOL])
    return a & b


@define("Or", "A, B -> C")
def or_(a: Value, b: Value) -> Value:
    common_dtype(a, among=[BOOL])
    return a | b


@define("Xor", "A, B -> C")
def xor(a: Value, b: Value) -> Value:
    common_dtype(a, among=[BOOL])
    return a ^ b


@define("IsNaN", "X -> Y")
def is_nan(x: Value) -> Value:
    x = widen(x) if x.dtype in NARROW_FLOATS else x
    return not_(equal(x, x))


@define("IsInf", "X -> Y")
def is_inf(x: Value, *, detect_negative: int = 1, detect_positive: int = 1) -> Value:
    common_dtype(x, among=FLOATS | NARROW_FLOATS)
    if detect_negative and detect_positive:
        return equal(abs_(widen(x)), math.inf)
    return equal(widen(x), math.inf if detect_positive else -math.inf if detect_negative else math.nan)


@define("BitwiseNot", "X -> Y")
def bitwise_not(x: Value) -> Value:
    return x ^ constant(~np.zeros((), common_dtype(x, among=INTEGERS)))


@define("BitShift", "X, Y -> Z")
def bit_shift(x: Value, count: Value, *, direction: str) -> Value:
    one_of("direction", direction, "LEFT", "RIGHT")
    return shift_left(x, count) if direction == "LEFT" else shift_right(x, count)
