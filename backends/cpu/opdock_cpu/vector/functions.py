"""Elementary functions on vectors, each within a few units in the last place."""

import math
import operator
from collections.abc import Sequence

import numpy as np

from opdock.plugin import DType
from opdock.ir.dtypes import FLOAT32, FLOAT64, INT32, INT64
from opdock_cpu.vector.code import Lanes, Variable

# ln 2 and pi in pieces whose leading ones have so few bits that their products with whole numbers are exact.
_LN2 = {FLOAT32: (0.693145751953125, 1.4286068203094173e-06), FLOAT64: (0.6931471803691238, 1.9082149292705877e-10)}
_PI = (3.1415926534682512, 1.2154201013012384e-10)
_LARGEST_REDUCED_ANGLE = 1e6

# Minimax fits of x * P(x^2) / Q(x^2), as (the point where float32 reaches 1, P, Q), lowest power first.
_ERF = (
    3.84,
    (1.1283791, 0.18558206, 0.050999913, 0.0034224587, 0.00022913213),
    (1.0, 0.49780044, 0.11113472, 0.014099626, 0.0010208492, 2.351166e-05, -1.1740719e-07),
)
_TANH = (
    8.7,
    (1.0, 0.13400468, 0.0035187465, 2.0993872e-05, 1.3897687e-08),
    (1.0, 0.46733788, 0.025964903, 0.0003323652, 7.9965497e-07),
)


def by_c_library(name: str, x: Lanes, *others: Lanes) -> Lanes:
    """One lane at a time."""
    code, result = x.code, Variable(x)
    with code.loop(0, x.count or 1) as index:
        scalars = [argument.lane(index).value for argument in (x, *others)]
        scalar = code.call(name + "f" * (x.dtype == FLOAT32), scalars[0].type, scalars)
        result.value = result.value.with_lane(index, Lanes(code, scalar, x.dtype))
    return result.value


def _polynomial(x: Lanes, coefficients: Sequence[float]) -> Lanes:
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total.multiply_add(x, coefficient)
    return total


def _bits_type(dtype: DType) -> DType:
    return INT32 if dtype == FLOAT32 else INT64


def _nearest_whole(x: Lanes, factor: float) -> tuple[Lanes, Lanes]:
    """`x * factor` rounded, as a float and as an integer. Adding a large number pushes the fraction out."""
    shifter = x.like(1.5 * 2.0 ** np.finfo(x.dtype).nmant)
    shifted = x.multiply_add(factor, shifter)
    return shifted - shifter, shifted.viewed(_bits_type(x.dtype)) - shifter.viewed(_bits_type(x.dtype))


def _reduced(x: Lanes, multiple: Lanes, pieces: Sequence[float]) -> Lanes:
    for piece in pieces:
        x = multiple.multiply_add(-piece, x)
    return x


def _power_of_two(exponent: Lanes, dtype: DType) -> Lanes:
    limits = np.finfo(dtype)
    return ((exponent + (limits.maxexp - 1)) << limits.nmant).viewed(dtype)


def exp(x: Lanes, terms: int | None = None) -> Lanes:
    limits = np.finfo(x.dtype)
    x = x.at_least((limits.minexp - limits.nmant - 2) * math.log(2)).at_most((limits.maxexp + 1) * math.log(2))
    whole, exponent = _nearest_whole(x, 1 / math.log(2))
    series = [1 / math.factorial(n) for n in range(terms or (8 if x.dtype == FLOAT32 else 14))]
    fraction = _polynomial(_reduced(x, whole, _LN2[x.dtype]), series)
    half = exponent >> 1  # in two steps, to reach the subnormal numbers and infinity
    return fraction * _power_of_two(half, x.dtype) * _power_of_two(exponent - half, x.dtype)


def exp_of_negative(x: Lanes) -> Lanes:
    """For attention: `x` is at most 0, and results too small for a normal number are 0."""
    if x.dtype != FLOAT32:
        return exp(x)
    whole, exponent = _nearest_whole(x, 1 / math.log(2))
    fraction = _polynomial(_reduced(x, whole, _LN2[x.dtype]), [1 / math.factorial(n) for n in range(7)])
    return (x < -87).select(0, fraction * _power_of_two(exponent, x.dtype))


def log(x: Lanes, terms: int | None = None) -> Lanes:
    limits, integer = np.finfo(x.dtype), _bits_type(x.dtype)
    tiny = x < float(limits.smallest_normal)
    bits = tiny.select(x * 2.0**limits.nmant, x).viewed(integer)
    exponent = (bits - x.like(math.sqrt(0.5)).viewed(integer)) >> limits.nmant
    fraction = (bits - (exponent << limits.nmant)).viewed(x.dtype)
    whole = tiny.select(exponent - limits.nmant, exponent).converted(INT32).converted(x.dtype)
    ratio = (fraction - 1) / (fraction + 1)  # log(fraction) is 2 * atanh(ratio)
    series = [2 / (2 * n + 1) for n in range(terms or (5 if x.dtype == FLOAT32 else 11))]
    high, low = _LN2[x.dtype]
    result = whole.multiply_add(high, _polynomial(ratio * ratio, series).multiply_add(ratio, whole * low))
    special = x.equals(0).select(-math.inf, (x < 0).select(math.nan, x))
    return ((x > 0) & (x < math.inf)).select(result, special)


def _saturating(x: Lanes, reach: float, above: Sequence[float], below: Sequence[float]) -> Lanes:
    square = x * x
    quotient = x * _polynomial(square, above) / _polynomial(square, below)
    return (square > reach**2).select(x, quotient).at_least(-1).at_most(1)


def erf(x: Lanes) -> Lanes:
    return _saturating(x, *_ERF) if x.dtype == FLOAT32 else by_c_library("erf", x)


def tanh(x: Lanes) -> Lanes:
    return _saturating(x, *_TANH) if x.dtype == FLOAT32 else by_c_library("tanh", x)


def _unless(unusual: Lanes, usual: Lanes, name: str, *arguments: Lanes) -> Lanes:
    result = Variable(usual)
    with usual.code.when(unusual.folded(operator.or_), likely=False):
        result.value = unusual.select(by_c_library(name, *arguments), usual)
    return result.value


def _wave(x: Lanes, name: str) -> Lanes:
    """Both come down to the sine within a quarter turn of zero. The angle is reduced in float64."""
    if x.dtype != FLOAT32:
        return by_c_library(name, x)
    wide, phase = x.converted(FLOAT64), 0.5 * (name == "cos")
    whole, turns = _nearest_whole(x + phase * math.pi if phase else x, 1 / math.pi)
    angle = _reduced(wide, whole.converted(FLOAT64) - phase, _PI).converted(FLOAT32)
    series = [(-1) ** n / math.factorial(2 * n + 1) for n in range(8)]
    sine = (angle * _polynomial(angle * angle, series)).at_least(-1).at_most(1)
    signed = (sine.viewed(INT32) ^ (turns << 31)).viewed(FLOAT32)
    return _unless(x.intrinsic("fabs") > _LARGEST_REDUCED_ANGLE, signed, name, x)


def sin(x: Lanes) -> Lanes:
    return _wave(x, "sin")


def cos(x: Lanes) -> Lanes:
    return _wave(x, "cos")


def power(x: Lanes, y: Lanes) -> Lanes:
    """Through float64, where the logarithm's error does not show. C's own rules settle the special cases."""
    if x.dtype != FLOAT32:
        return by_c_library("pow", x, y)
    size = x.intrinsic("fabs")
    result = exp(log(size.converted(FLOAT64), terms=6) * y.converted(FLOAT64), terms=8).converted(FLOAT32)
    is_whole, is_even = (part.intrinsic("floor").equals(part) for part in (y, y * 0.5))
    signed = (x < 0).select(is_whole.select(is_even.select(result, -result), math.nan), result)
    return _unless(~((size > 0) & (size < math.inf) & (y.intrinsic("fabs") < math.inf)), signed, "pow", x, y)
