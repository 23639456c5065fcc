"""Turns what a caller feeds into what a runner takes. A conversion that would lose information is an error."""

from typing import Any

import numpy as np

from opdock.errors import InputError
from opdock.ir.dtypes import BOOL, FLOAT64, INTEGERS, Array, DType
from opdock.ir.spec import TensorSpec, format_shape
from opdock.runtime.dlpack import consume

_OBJECT = np.dtype(object)


def converted(spec: TensorSpec, given: Any) -> Any:
    """A C-contiguous, aligned array of the spec's type and shape. A sequence is a list, and an empty optional None."""
    if type(given) is not np.ndarray or given.dtype is not spec.dtype:
        try:
            if spec.dtype == _OBJECT and spec.shape is None:
                return _untyped(given)
            given = _as_type(given, spec.dtype)
        except (ArithmeticError, BufferError, InputError, RuntimeError, TypeError, ValueError) as error:
            raise InputError(f"the input {spec.name!r} must be {spec}, but {error}") from error
    if given.shape != spec.shape and spec.shape is not None and not _fits(given.shape, spec.shape):
        raise InputError(
            f"the input {spec.name!r} must have the shape {format_shape(spec.shape)}, not {list(given.shape)}"
        )
    return dense(given)


def dense(array: Array) -> Array:
    flags = array.flags
    return array if flags.c_contiguous and flags.aligned else np.array(array, order="C")


def _fits(shape: tuple[int, ...], declared: tuple[Any, ...]) -> bool:
    if len(shape) != len(declared):
        return False
    for size, wanted in zip(shape, declared):  # noqa: B905, SIM110 - this is on every call's path
        if size != wanted and type(wanted) is int:
            return False
    return True


def _as_array(given: Any) -> Array:
    if isinstance(given, np.ma.MaskedArray) and given.mask.any():
        raise InputError("it has masked elements; fill them first")
    if hasattr(given, "__dlpack__") and not isinstance(given, np.ndarray):
        try:
            return consume(given)
        except InputError:  # DLPack lacks some types that NumPy's protocol has
            if not hasattr(given, "__array__"):
                raise
    try:
        array = np.asarray(given)
    except ValueError as error:
        raise InputError("its rows differ in length") from error
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def _untyped(given: Any) -> Any:
    """For an input that is declared as a sequence, a map or an optional, or not at all."""
    if given is None or isinstance(given, dict):
        return given
    if isinstance(given, list | tuple) and not (given and all(isinstance(item, str | bytes) for item in given)):
        return [_untyped(item) for item in given]
    array = _as_array(given)
    return _as_strings(array) if array.dtype.kind in "OUST" else dense(array)


def _as_strings(array: Array) -> Array:
    items = [item.decode() if isinstance(item, bytes) else item for item in array.ravel().tolist()]
    if not all(isinstance(item, str) for item in items):
        raise InputError("it holds something other than strings or numbers of one type")
    return np.array(items, _OBJECT).reshape(array.shape)


def _as_type(given: Any, dtype: DType) -> Array:
    array = _as_array(given)
    if dtype == _OBJECT:
        return _as_strings(array)
    if array.dtype.kind in "OUSTMm" or array.dtype.names or (array.dtype.kind == "c" and dtype.kind != "c"):
        raise InputError(f"it is {type(given).__name__ if array.dtype == _OBJECT else array.dtype}")
    # Python's numbers have no type of their own, so their values decide. So do those of integers, which are indices.
    written = type(given) in (list, tuple, int, float, bool)
    if written or np.can_cast(array.dtype, dtype) or {array.dtype, dtype} <= INTEGERS | {BOOL}:
        with np.errstate(all="ignore"):
            result = array.astype(dtype, copy=False)
            if array.dtype == dtype or _is_exact(result, array):
                return result
        # A float may round as a literal would, but not overflow.
        rounds = written and array.dtype == FLOAT64 and "float" in dtype.name
        if rounds and np.array_equal(np.isfinite(result), np.isfinite(array)):
            return result
    name = f"np.{dtype}" if dtype.isbuiltin == 1 else f"ml_dtypes.{dtype}"
    raise InputError(f"it is {array.dtype}, which would lose information; if that is fine, use .astype({name})")


def _is_exact(result: Array, original: Array) -> bool:
    """Converting back shows rounding. Comparing signs shows an integer that wrapped around and back."""
    back = result.astype(original.dtype)
    same = (back == original) | ((back != back) & (original != original))
    signed = BOOL not in (result.dtype, original.dtype) and result.dtype.kind != "c"
    return bool(same.all()) and not (signed and ((result < 0) != (original < 0)).any())
