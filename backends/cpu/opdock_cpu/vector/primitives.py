"""The core's primitives, spelled on vectors."""

import operator
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from llvmlite import ir

from opdock.ir.dtypes import BFLOAT16, BOOL, FLOAT16, FLOAT32, FLOAT64, HALVES, INT32, UINT16, UINT32
from opdock.plugin import DType, Expression, Term
from opdock_cpu.vector import functions
from opdock_cpu.vector.code import Code, Lanes, llvm_type


def maximum(a: Lanes, b: Lanes) -> Lanes:
    return b.is_nan().select(b, a.at_least(b))


def minimum(a: Lanes, b: Lanes) -> Lanes:
    return b.is_nan().select(b, a.at_most(b))


def _safe_divisor(b: Lanes) -> Lanes:
    """Dividing by zero traps, and so does dividing the lowest integer by -1."""
    return (b.equals(0) | b.equals(-1) if b.dtype.kind == "i" else b.equals(0)).select(1, b)


def _divide(a: Lanes, b: Lanes) -> Lanes:
    if a.dtype.kind == "f":
        return a / b
    divisor = _safe_divisor(b)
    return divisor.equals(b).select(a / divisor, a * b)


def _remainder(a: Lanes, b: Lanes) -> Lanes:
    return functions.by_c_library("fmod", a, b) if a.dtype.kind == "f" else a % _safe_divisor(b)


def _shifts_within(count: Lanes) -> Lanes:
    return count.viewed(np.dtype(f"u{count.dtype.itemsize}")) < 8 * count.dtype.itemsize


def _shift_right(x: Lanes, count: Lanes) -> Lanes:
    return _shifts_within(count).select(x >> count, (x >> (8 * x.dtype.itemsize - 1)) >> 1)


_SPELLINGS: dict[str, Callable[..., Lanes]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": _divide,
    "Remainder": _remainder,
    "Neg": operator.neg,
    "Abs": lambda x: x.intrinsic("fabs") if x.dtype.kind == "f" else (x < 0).select(-x, x),
    "Floor": lambda x: x.intrinsic("floor"),
    "Round": lambda x: x.intrinsic("rint"),
    "Sqrt": lambda x: x.intrinsic("sqrt"),
    "Exp": functions.exp,
    "Log": functions.log,
    "Sin": functions.sin,
    "Cos": functions.cos,
    "Atan": partial(functions.by_c_library, "atan"),
    "Tanh": functions.tanh,
    "Erf": functions.erf,
    "Pow": functions.power,
    "Equal": Lanes.equals,
    "Less": operator.lt,
    "BitwiseAnd": operator.and_,
    "BitwiseOr": operator.or_,
    "BitwiseXor": operator.xor,
    "ShiftLeft": lambda x, count: _shifts_within(count).select(x << count, 0),
    "ShiftRight": _shift_right,
    "Max": maximum,
    "Min": minimum,
}


def _half_type(x: Lanes) -> ir.Type:
    return ir.VectorType(ir.HalfType(), x.count)


def widened(x: Lanes) -> Lanes:
    """A 16-bit float as float32. Anything else as it is."""
    builder = x.code.builder
    if x.dtype == FLOAT16:
        wide = builder.fpext(builder.bitcast(x.value, _half_type(x)), llvm_type(FLOAT32, x.count))
        return Lanes(x.code, wide, FLOAT32)
    return (x.viewed(UINT16).converted(UINT32) << 16).viewed(FLOAT32) if x.dtype == BFLOAT16 else x


def _narrowed(x: Lanes, dtype: DType) -> Lanes:
    builder = x.code.builder
    if dtype == FLOAT16:
        half = builder.fptrunc(_rounded_to_odd(x).value if x.dtype == FLOAT64 else x.value, _half_type(x))
        return Lanes(x.code, builder.bitcast(half, llvm_type(dtype, x.count)), dtype)
    bits = x.converted(FLOAT32).viewed(UINT32)
    nearest_even = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return x.is_nan().select(0x7FC0, nearest_even).converted(UINT16).viewed(dtype)


def _rounded_to_odd(x: Lanes) -> Lanes:
    """As float32, such that rounding it further gives what rounding `x` would."""
    nearest = x.converted(FLOAT32)
    bits, back = nearest.viewed(INT32), nearest.converted(FLOAT64)
    truncated = (back.intrinsic("fabs") > x.intrinsic("fabs")).select(bits - 1, bits)
    return back.equals(x).select(bits, truncated | 1).viewed(FLOAT32)


def cast(x: Lanes, dtype: DType) -> Lanes:
    x = widened(x)
    if x.dtype == dtype:
        return x
    if dtype == BOOL:
        return ~x.equals(0)
    if dtype in HALVES:
        return _narrowed(x if x.dtype.kind == "f" else x.converted(FLOAT32), dtype)
    if x.dtype.kind != "f" or dtype.kind == "f":
        return x.converted(dtype)
    lowest, highest = int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
    bounded = (x > 0).select(x, 0) if dtype.kind == "u" else x.is_nan().select(0, x).at_least(lowest)
    if dtype.itemsize < INT32.itemsize:
        return bounded.at_most(highest).converted(INT32).converted(dtype)
    return (bounded < float(highest + 1)).select(bounded.converted(dtype), highest)


def spell(code: Code, expression: Expression, inputs: Sequence[Lanes], count: int) -> Lanes:
    def spelling(term: Term, arguments: list[Lanes], _: list[DType]) -> Lanes:
        if term.op == "literal":
            if term.dtype == BOOL:
                return code.constant(term.literal, BOOL, count)
            bits = np.frombuffer(term.leaf, f"i{term.dtype.itemsize}")
            return code.constant(bits[0], bits.dtype, count).viewed(term.dtype)
        if term.op == "Where":
            return arguments[0].select(*arguments[1:])
        return cast(arguments[0] if term.op == "Cast" else _SPELLINGS[term.op](*map(widened, arguments)), term.dtype)

    return expression.spell(inputs, spelling)
