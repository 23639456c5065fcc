"""What the simulator needs and Numba lacks: raw pointers, float16, and a product that stays in registers."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic as _intrinsic

TILE_ROWS, TILE_COLUMNS = 8, 16

Jitted = TypeVar("Jitted", bound=Callable[..., Any])
intrinsic: Callable[[Callable[..., Any]], Callable[..., Any]] = _intrinsic
# Numba compiles a helper again for every literal or narrower integer that it is called with.
int64 = cast(Callable[[Any], int], np.int64)

_INT, _FLOAT = ir.IntType(32), ir.FloatType()
_SMALLEST_NORMAL_HALF, _HALF_OVERFLOW, _INFINITY = 0x38800000, 0x477FF000, 0x7F800000  # as float32 bits
_EXPONENT_SHIFT = (127 - 15) << 23


def jit(function: Jitted) -> Jitted:
    return cast(Jitted, numba.njit(function, cache=True, nogil=True, error_model="numpy"))


def helper(function: Jitted) -> Jitted:
    """Compiled only into its callers, which spares it a Python wrapper."""
    options = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return cast(Jitted, numba.njit(function, error_model="numpy", **options))


def inlined(function: Jitted) -> Jitted:
    """For a helper that calls helpers: Numba optimises a callee once more for each function above it."""
    return cast(Jitted, numba.njit(function, inline="always"))


@intrinsic
def pointer(typing: Any, address: Any, element: Any) -> Any:
    kind = types.CPointer(element.dtype)
    return kind(types.int64, element), lambda context, builder, _, arguments: builder.inttoptr(
        arguments[0], context.get_value_type(kind)
    )


# LLVM's own conversions of `half` call a runtime library on some processors, so these two work on the bits.
def _widen(builder: Any, half: Any) -> Any:
    bits = builder.zext(half, _INT)
    magnitude = builder.and_(bits, _INT(0x7FFF))
    shifted = builder.shl(magnitude, _INT(13))
    subnormal = builder.bitcast(builder.fmul(builder.sitofp(magnitude, _FLOAT), _FLOAT(2.0**-24)), _INT)
    wide = builder.add(shifted, _INT(_EXPONENT_SHIFT))
    wide = builder.select(builder.icmp_signed("<", magnitude, _INT(0x400)), subnormal, wide)
    wide = builder.select(builder.icmp_signed(">=", magnitude, _INT(0x7C00)), builder.or_(wide, _INT(_INFINITY)), wide)
    return builder.bitcast(builder.or_(wide, builder.shl(builder.xor(bits, magnitude), _INT(16))), _FLOAT)


def _narrow(builder: Any, number: Any) -> tuple[Any, Any]:
    """The nearest float16, with ties to even, and whether a finite number became infinite."""
    bits = builder.bitcast(number, _INT)
    magnitude = builder.and_(bits, _INT(0x7FFFFFFF))
    odd = builder.and_(builder.lshr(magnitude, _INT(13)), _INT(1))
    half = builder.lshr(builder.add(builder.add(magnitude, _INT(0xFFF - _EXPONENT_SHIFT)), odd), _INT(13))
    # The last place of 0.5 is worth the smallest float16, so this sum rounds a subnormal.
    subnormal = builder.bitcast(builder.fadd(builder.bitcast(magnitude, _FLOAT), _FLOAT(0.5)), _INT)
    is_subnormal = builder.icmp_signed("<", magnitude, _INT(_SMALLEST_NORMAL_HALF))
    half = builder.select(is_subnormal, builder.and_(subnormal, _INT(0x7FF)), half)
    too_large = builder.icmp_signed(">=", magnitude, _INT(_HALF_OVERFLOW))
    half = builder.select(too_large, _INT(0x7C00), half)
    half = builder.select(builder.icmp_signed(">", magnitude, _INT(_INFINITY)), _INT(0x7E00), half)
    half = builder.or_(half, builder.lshr(builder.xor(bits, magnitude), _INT(16)))
    finite = builder.icmp_signed("<", magnitude, _INT(_INFINITY))
    return builder.trunc(half, ir.IntType(16)), builder.and_(too_large, finite)


@intrinsic
def put(typing: Any, target: Any, index: Any, number: Any) -> Any:
    """`target[index] = number`, where uint16 stands for float16. True if that overflowed float16."""

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        address, offset, value = arguments
        overflowed = cgutils.false_bit
        if (number, target.dtype) == (types.uint16, types.float32):
            value = _widen(builder, value)
        elif (number, target.dtype) == (types.float32, types.uint16):
            value, overflowed = _narrow(builder, value)
        else:
            value = context.cast(builder, value, number, target.dtype)
        builder.store(value, builder.gep(address, [offset]), align=1)
        return overflowed

    return types.boolean(target, types.int64, number), generate


@intrinsic
def round_to_half(typing: Any, number: Any) -> Any:
    return types.float32(types.float32), lambda context, builder, _, arguments: _widen(
        builder, _narrow(builder, arguments[0])[0]
    )


@intrinsic
def multiply_tile(typing: Any, result: Any, left: Any, right: Any, depth: Any, pitch: Any) -> Any:
    """One float32 tile of a product, by addresses. Rows of `left` have `depth` elements and the others `pitch`."""

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        result, left, right = (builder.inttoptr(address, _FLOAT.as_pointer()) for address in arguments[:3])
        depth, pitch = arguments[3:]
        row_type = ir.VectorType(_FLOAT, TILE_COLUMNS)
        everywhere = ir.Constant(ir.VectorType(_INT, TILE_COLUMNS), None)
        signature = ir.FunctionType(row_type, [row_type] * 3)
        multiply_add = cgutils.get_or_insert_function(builder.module, signature, f"llvm.fmuladd.v{TILE_COLUMNS}f32")

        def row(matrix: Any, index: Any) -> Any:
            return builder.bitcast(builder.gep(matrix, [builder.mul(index, pitch)]), row_type.as_pointer())

        sums = [cgutils.alloca_once_value(builder, row_type(None)) for _ in range(TILE_ROWS)]
        with cgutils.for_range(builder, depth) as loop:
            weights = builder.load(row(right, loop.index), align=4)
            for index, total in enumerate(sums):
                position = builder.add(builder.mul(depth.type(index), depth), loop.index)
                factor = builder.insert_element(row_type(None), builder.load(builder.gep(left, [position])), _INT(0))
                factors = builder.shuffle_vector(factor, factor, everywhere)
                builder.store(builder.call(multiply_add, [factors, weights, builder.load(total)]), total)
        for index, total in enumerate(sums):
            builder.store(builder.load(total), row(result, depth.type(index)), align=4)
        return context.get_dummy_value()

    return types.none(*[types.int64] * 5), generate
