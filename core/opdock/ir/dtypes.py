"""Element types. They are NumPy's own, with ml_dtypes for those that NumPy lacks."""

from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

DType: TypeAlias = np.dtype[Any]
Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]

BOOL: DType = np.dtype(np.bool_)
INT8: DType = np.dtype(np.int8)
INT16: DType = np.dtype(np.int16)
INT32: DType = np.dtype(np.int32)
INT64: DType = np.dtype(np.int64)
UINT8: DType = np.dtype(np.uint8)
UINT16: DType = np.dtype(np.uint16)
UINT32: DType = np.dtype(np.uint32)
UINT64: DType = np.dtype(np.uint64)
FLOAT16: DType = np.dtype(np.float16)
BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)

SIGNED = frozenset({INT8, INT16, INT32, INT64})
UNSIGNED = frozenset({UINT8, UINT16, UINT32, UINT64})
INTEGERS = SIGNED | UNSIGNED
HALVES = frozenset({FLOAT16, BFLOAT16})
FLOATS = HALVES | {FLOAT32, FLOAT64}
NUMBERS = INTEGERS | FLOATS
STANDARD = NUMBERS | {BOOL}

# Types that only store: they are cast before any arithmetic. In memory, each element takes a byte.
NARROW_INTEGERS = frozenset(map(np.dtype, ("int2", "uint2", "int4", "uint4")))
BYTE_FLOATS = frozenset(map(np.dtype, ("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz")))
EXPONENT: DType = np.dtype(ml_dtypes.float8_e8m0fnu)
NARROW_FLOATS = BYTE_FLOATS | {EXPONENT, *map(np.dtype, ("float4_e2m1fn", "float6_e2m3fn", "float6_e3m2fn"))}
NARROW = NARROW_INTEGERS | NARROW_FLOATS


def widened(dtype: DType) -> DType:
    """The type in which arithmetic on `dtype` is carried out."""
    return FLOAT32 if dtype in HALVES or dtype in NARROW_FLOATS else dtype


def extremes(dtype: DType) -> tuple[Any, Any]:
    """The lowest and the highest value, infinities included."""
    if dtype in INTEGERS or dtype in NARROW_INTEGERS:
        return limits(dtype).min, limits(dtype).max
    return (False, True) if dtype == BOOL else (-np.inf, np.inf)


def limits(dtype: DType) -> Any:
    """NumPy's `iinfo` or `finfo`, for any numeric type."""
    describe: Any = ml_dtypes.iinfo if dtype in INTEGERS or dtype in NARROW_INTEGERS else ml_dtypes.finfo
    return describe(dtype)


def bit_width(dtype: DType) -> int:
    return int(limits(dtype).bits) if dtype in NARROW else 8 * dtype.itemsize
