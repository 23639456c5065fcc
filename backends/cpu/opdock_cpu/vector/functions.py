"""Elementary functions on vectors, each within a few units in the last place."""

import math
from collections.abc import Sequence

import numpy as np
from llvmlite import ir

from opdock.ir.dtypes import FLOAT32, FLOAT64, INT32, INT64
from opdock.plugin import DType
from opdock_cpu.vector.code import Lanes, Variable

# ln 2 and pi in pieces whose leading ones have so few bits that their products with whole numbers are exact.
_LN2 = {FLOAT32: (0.693145751953125, 1.4286068203094173e-06), FLOAT64: (0.6931471803691238, 1.9082149292705877e-10)}
_PI = (3.1415926534682512, 1.2154201013012384e-10)
_LARGEST_REDUCED_ANGLE = 1e6

# Minimax fits of exp within ln(2) / 2 of zero, by degree. They are off by 3e-6, 1e-7 and 2e-9.
_EXP = {
    4: (1.0, 0.99996644, 0.5000305, 0.16788158, 0.0415129),
    5: (1.0, 0.9999997, 0.4999914, 0.16667648, 0.04189926, 0.008290068),
    6: (1.0, 1.0, 0.49999994, 0.16666429, 0.041668016, 0.008374388, 0.0013843384),
}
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


def _scale_avx512(x: Lanes, whole: Lanes) -> Lanes:
    assert x.count
    lanes = x.code.machine.lanes(x.dtype)
    if x.count > lanes:
        low, high = (_scale_avx512(x.shuffled(half), whole.shuffled(half)) for half in np.split(np.arange(x.count), 2))
        return low.shuffled(range(x.count), high)
    x_all, whole_all = (part.shuffled(np.arange(lanes) % x.count).value for part in (x, whole))
    name = f"llvm.x86.avx512.mask.scalef.{'ps' if x.dtype == FLOAT32 else 'pd'}.512"
    every_lane, current_rounding = ir.IntType(lanes)(-1), ir.IntType(32)(4)
    scaled = x.code.call(name, x_all.type, [x_all, whole_all, x_all, every_lane, current_rounding])
    return Lanes(x.code, scaled, x.dtype).shuffled(range(x.count))


def _times_power_of_two(x: Lanes, whole: Lanes, exponent: Lanes) -> Lanes:
    """`whole` is the exponent as a float."""
    if x.code.machine.vector_bytes == 64:
        return _scale_avx512(x, whole)
    limits, half = np.finfo(x.dtype), exponent >> 1  # in two steps, to reach the subnormal numbers and infinity
    for part in (half, exponent - half):
        x *= ((part + (limits.maxexp - 1)) << limits.nmant).viewed(x.dtype)
    return x


def exp(x: Lanes, terms: int = 14) -> Lanes:
    """`terms` is for float64."""
    limits = np.finfo(x.dtype)
    x = x.at_least((limits.minexp - limits.nmant - 2) * math.log(2)).at_most((limits.maxexp + 1) * math.log(2))
    whole, exponent = _nearest_whole(x, 1 / math.log(2))
    series = _EXP[6] if x.dtype == FLOAT32 else [1 / math.factorial(n) for n in range(terms)]
    return _times_power_of_two(_polynomial(_reduced(x, whole, _LN2[x.dtype]), series), whole, exponent)


def attention_weight(x: Lanes, degree: int) -> Lanes:
    """`exp` of a float32 that is at most 0. Its error grows with `-x`, as the weight ceases to matter.

    Subnormal weights become zero, since some processors take a hundred times as long to multiply them.
    """
    whole, exponent = _nearest_whole(x, 1 / math.log(2))
    fraction = _polynomial(_reduced(x, whole, [math.log(2)]), _EXP[degree])
    return (x < -87).select(0, _times_power_of_two(fraction, whole, exponent))


def _log_of_normal(x: Lanes, dtype: DType, terms: int, bias: int = 0) -> Lanes:
    """That of `x / 2 ** bias`, computed in `dtype`."""
    mantissa_bits, integer = np.finfo(x.dtype).nmant, _bits_type(x.dtype)
    exponent = (x.viewed(integer) - x.like(math.sqrt(0.5)).viewed(integer)) >> mantissa_bits
    fraction = (x.viewed(integer) - (exponent << mantissa_bits)).viewed(x.dtype).converted(dtype)
    whole = (exponent - bias).converted(INT32).converted(dtype)
    ratio = (fraction - 1) / (fraction + 1)  # log(fraction) is 2 * atanh(ratio)
    series = _polynomial(ratio * ratio, [2 / (2 * n + 1) for n in range(terms)])
    return whole.multiply_add(math.log(2), series * ratio)


def log(x: Lanes) -> Lanes:
    limits, terms = np.finfo(x.dtype), 5 if x.dtype == FLOAT32 else 11
    result = Variable(_log_of_normal(x, x.dtype, terms))
    unusual = ~((x > float(limits.smallest_normal)) & (x < math.inf))
    with x.code.when(unusual.any(), likely=False):
        subnormal = _log_of_normal(x * 2.0**limits.nmant, x.dtype, terms, bias=limits.nmant)
        special = x.equals(0).select(-math.inf, (x < 0).select(math.nan, (x < 1).select(subnormal, x)))
        result.value = unusual.select(special, result.value)
    return result.value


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
    with usual.code.when(unusual.any(), likely=False):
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
    logarithm = _log_of_normal(size, FLOAT64, terms=6) * y.converted(FLOAT64)
    result = Variable(exp(logarithm, terms=8).converted(FLOAT32))
    with x.code.when((x < 0).any()):
        is_whole, is_even = (part.intrinsic("floor").equals(part) for part in (y, y * 0.5))
        signed = is_whole.select(is_even.select(result.value, -result.value), math.nan)
        result.value = (x < 0).select(signed, result.value)
    usual = (size > float(np.finfo(FLOAT32).smallest_normal)) & (size < math.inf) & (y.intrinsic("fabs") < math.inf)
    zero = x.viewed(INT32).equals(0) & (y > 0)
    return _unless(~(usual | zero), zero.select(0, result.value), "pow", x, y)
