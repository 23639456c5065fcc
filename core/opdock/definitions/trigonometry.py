"""The circular and hyperbolic functions that are not primitives, spelled so that they neither cancel nor overflow."""

import math

from opdock.definitions.pointwise import expm1, formula, log1p
from opdock.definitions.primitives import abs_, atan, cos, exp, log, sin, sqrt, where
from opdock.ir.graph import Value

_SIGNATURE = "input -> output"
_HUGE = 2.0**28  # beyond it, 1 is lost beside a square even in float64


def _odd(x: Value, magnitude: Value) -> Value:
    return where(x < 0, -magnitude, magnitude)


def _half_exp(x: Value) -> Value:
    root = exp(x * 0.5)
    return root * 0.5 * root


@formula("Tan", _SIGNATURE)
def tan(x: Value) -> Value:
    return sin(x) / cos(x)


@formula("Asin", _SIGNATURE)
def asin(x: Value) -> Value:
    return atan(x / sqrt((1 - x) * (1 + x)))


@formula("Acos", _SIGNATURE)
def acos(x: Value) -> Value:
    return atan(sqrt((1 - x) / (1 + x))) * 2


@formula("Sinh", _SIGNATURE)
def sinh(x: Value) -> Value:
    growth = expm1(abs_(x))
    return _odd(x, where(abs_(x) < 20, (growth + growth / (growth + 1)) * 0.5, _half_exp(abs_(x))))


@formula("Cosh", _SIGNATURE)
def cosh(x: Value) -> Value:
    half = _half_exp(abs_(x))
    return half + 0.25 / half


@formula("Asinh", _SIGNATURE)
def asinh(x: Value) -> Value:
    size, square = abs_(x), x * x
    return _odd(x, where(size > _HUGE, log(size) + math.log(2), log1p(size + square / (sqrt(square + 1) + 1))))


@formula("Acosh", _SIGNATURE)
def acosh(x: Value) -> Value:
    return where(x > _HUGE, log(x) + math.log(2), log1p(x - 1 + sqrt(x - 1) * sqrt(x + 1)))


@formula("Atanh", _SIGNATURE)
def atanh(x: Value) -> Value:
    return _odd(x, log1p(abs_(x) * 2 / (1 - abs_(x))) * 0.5)
