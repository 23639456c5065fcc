"""Typed attribute values. Plain Python values are accepted wherever these are, and get the same checks."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, Self, get_type_hints

import numpy as np

from opdock.errors import InputError
from opdock.ir.dims import Dim, Shape
from opdock.ir.dtypes import BOOL, INT64, INTEGERS, Array, DType
from opdock.ir.operator import Operator

Number = bool | int | float
_INT64_LIMIT = 1 << 63


def as_dtype(given: Any, what: str = "a dtype") -> DType:
    try:
        dtype: DType = np.dtype(given)
    except (TypeError, ValueError) as error:
        raise InputError(f"{what} must be one of NumPy's or ml_dtypes' types, not {given!r}") from error
    if given is None or not (dtype.kind in "biuf" or dtype.type.__module__ == "ml_dtypes"):
        raise InputError(f"{what} must be a type of real numbers or bool, not {given}")
    return dtype.newbyteorder("=") if not dtype.isnative else dtype


def _number(given: Any, what: str) -> Number:
    if isinstance(given, Scalar):
        return given.value
    number = given.item() if isinstance(given, np.generic | np.ndarray) and not given.shape else given
    if not isinstance(number, int | float):
        raise InputError(f"{what} must be a number, not {given!r}")
    return number


def as_int(given: Any, what: str) -> int:
    number = _number(given, what)
    if isinstance(number, float) or not -_INT64_LIMIT <= number < _INT64_LIMIT:
        raise InputError(f"{what} must be an integer of at most 64 bits, not {given!r}")
    return int(number)


def as_float(given: Any, what: str) -> float:
    return float(Scalar(_number(given, what), np.float64).value)


def as_bool(given: Any, what: str) -> bool:
    number = _number(given, what)
    if isinstance(number, float) or number not in (0, 1):
        raise InputError(f"{what} must be true or false, not {given!r}")
    return bool(number)


@dataclass(frozen=True, init=False)
class Scalar:
    """A number with a type: by default bool, int64 or float64. A type may round it, not truncate or overflow."""

    value: Number
    dtype: DType

    def __init__(self, value: Any, dtype: Any = None) -> None:
        number = _number(value, "a scalar")
        if dtype is None:
            dtype = getattr(value, "dtype", INT64 if type(number) is int else type(number))
        dtype = as_dtype(dtype)
        complaint = InputError(f"the number {number!r} does not fit {dtype}")
        try:
            with np.errstate(all="ignore"):
                stored = np.array(number if dtype in INTEGERS else float(number), dtype).item()
        except (OverflowError, ValueError, TypeError) as error:
            raise complaint from error
        exact = dtype == BOOL or not isinstance(stored, float)
        if stored != number if exact else math.isfinite(stored) != math.isfinite(number):
            raise complaint
        object.__setattr__(self, "value", stored)
        object.__setattr__(self, "dtype", dtype)

    def __array__(self, dtype: DType | None = None, copy: bool | None = None) -> Array:
        return np.array(self.value, self.dtype if dtype is None else dtype)


OPERAND_TYPES = (int, float, Scalar, np.generic, np.ndarray, list, tuple)


def as_array(data: Any, dtype: Any = None) -> Array:
    """Numbers from anything that NumPy reads. As with a `Scalar`, `dtype` may round them and nothing more."""
    if isinstance(data, np.ndarray) and hasattr(data, "mask") and np.any(data.mask):
        raise InputError("the array has masked elements; fill them first")
    try:
        array = np.asarray(data)
    except (TypeError, ValueError) as error:
        raise InputError(f"a {type(data).__name__} like this is not an array of numbers: {error}") from error
    own = as_dtype(array.dtype, "a tensor's dtype")
    dtype = own if dtype is None else as_dtype(dtype)
    if dtype == array.dtype:
        return array
    with np.errstate(all="ignore"):
        converted = array.astype(dtype)
        rounds = isinstance(np.zeros((), dtype).item(), float)
        lost = np.isfinite(converted) != np.isfinite(array) if rounds else converted != array
    if lost.any():
        raise InputError(f"the number {array[lost].flat[0]} does not fit {dtype}")
    return converted


class _CheckedTuple(tuple[Any, ...]):
    _check: Callable[[Any, str], Any]

    def __new__(cls, values: Iterable[Any] = (), what: str | None = None) -> Self:
        what = what or cls.__name__
        if isinstance(values, str | bytes | set | Mapping) or not np.iterable(values):
            raise InputError(f"{what} must be a sequence, not {values!r}")
        return super().__new__(cls, [cls._check(value, f"each element of {what}") for value in values])


class IntArray(_CheckedTuple):
    """A tuple of integers that fit int64."""

    _check = staticmethod(as_int)


class FloatArray(_CheckedTuple):
    """A tuple of floats."""

    _check = staticmethod(as_float)


class BoolArray(_CheckedTuple):
    """A tuple of bools."""

    _check = staticmethod(as_bool)


class ScalarList(_CheckedTuple):
    """A tuple of `Scalar`s, each with a type of its own."""

    _check = staticmethod(lambda value, _: Scalar(value))


def as_mapping(given: Any, what: str) -> Mapping[Any, Any]:
    if not isinstance(given, Mapping | None):
        raise InputError(f"{what} must be a mapping, not a {type(given).__name__}")
    return given or {}


def _as_text(given: Any, what: str) -> str:
    if not isinstance(given, str):
        raise InputError(f"{what} must be a string, not {given!r}")
    return given


def _as_ints(given: Any, what: str) -> tuple[int, ...]:
    return tuple(IntArray(given, what))


def _as_floats(given: Any, what: str) -> tuple[float, ...]:
    return tuple(FloatArray(given, what))


def _as_copied_array(given: Any, what: str) -> Array:
    if not isinstance(given, OPERAND_TYPES):  # a tensor could change behind the plan's back
        raise InputError(f"{what} must be an array, not {given!r}")
    return np.array(given)


def _as_plain(given: Any, what: str) -> Any:
    if isinstance(given, list | tuple):
        return tuple(_as_plain(item, what) for item in given)
    return given.value if isinstance(given, Scalar) else given


_CHECKS: list[tuple[Any, Callable[[Any, str], Any]]] = [
    (int, as_int),
    (float, as_float),
    (bool, as_bool),
    (str, _as_text),
    (DType, as_dtype),
    (Sequence[int], _as_ints),
    (Sequence[Dim], _as_ints),
    (Shape, _as_ints),
    (Sequence[float], _as_floats),
    (Array, _as_copied_array),
]


@cache
def _checks_of(operator: Operator[Any]) -> dict[str, Callable[[Any, str], Any]]:
    hints = get_type_hints(operator.build).items()
    return {name: check for name, hint in hints for kind, check in _CHECKS if hint in (kind, kind | None)}


def checked_attributes(operator: Operator[Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """Plain values, checked against the annotations of the operator's definition. None stands for the default."""
    checks, parameters = _checks_of(operator), inspect.signature(operator.build).parameters.values()
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
    if not takes_any and (unknown := given.keys() - operator.attributes.keys() - {"output_count"}):
        known = ", ".join(name for name in operator.attributes if name != "output_count") or "none"
        raise InputError(f"{operator.name} has no attribute {min(unknown, key=str)!r}; it has {known}")
    return {
        name: checks.get(name, _as_plain)(value, f"{operator.name}'s {name}")
        for name, value in given.items()
        if value is not None
    }
