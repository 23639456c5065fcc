"""DLPack by way of NumPy, which owns the capsules and their deleters. NumPy lacks bfloat16, so it goes as uint16."""

from __future__ import annotations

import ctypes
from dataclasses import dataclass
from typing import Any

import numpy as np

from opdock.errors import InputError
from opdock.ir.dtypes import BFLOAT16, UINT16, Array

HOST, OTHER_DEVICE = 1, 12  # kDLCPU and kDLExtDev
_UNSIGNED, _BRAIN_FLOAT = 1, 4  # kDLUInt and kDLBfloat
_VERSION = (1, 0)

_is_named = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_char_p)(("PyCapsule_IsValid", ctypes.pythonapi))
_address_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class SharingError(InputError, BufferError, ValueError):
    """Memory cannot be shared. DLPack's consumers expect a BufferError for that, and NumPy's a ValueError."""


class _TensorHead(ctypes.Structure):
    """`DLTensor`, as far as its type."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
    )


class _VersionedHead(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("context", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _TensorHead),
    )


def _head(capsule: Any) -> Any:
    if _is_named(capsule, b"dltensor"):
        return _TensorHead.from_address(_address_in(capsule, b"dltensor"))
    if not _is_named(capsule, b"dltensor_versioned"):
        raise BufferError("it has no __dlpack__, and is not a DLPack capsule that has yet to be consumed")
    versioned = _VersionedHead.from_address(_address_in(capsule, b"dltensor_versioned"))
    if versioned.version[0] != _VERSION[0]:
        raise BufferError(f"its DLPack version is {versioned.version[0]}, not {_VERSION[0]}")
    return versioned.tensor


def export(array: Array, **request: Any) -> Any:
    try:
        capsule = (array.view(UINT16) if array.dtype == BFLOAT16 else array).__dlpack__(**request)
    except (BufferError, RuntimeError, ValueError) as error:
        raise SharingError(f"the tensor cannot be exported: {error}") from error
    if array.dtype == BFLOAT16:
        _head(capsule).code = _BRAIN_FLOAT
    return capsule


@dataclass
class _Offer:
    capsule: Any

    def __dlpack__(self, **_: Any) -> Any:
        return self.capsule


def _capsule_of(producer: Any) -> Any:
    if not hasattr(producer, "__dlpack__"):
        return producer
    elsewhere = {} if producer.__dlpack_device__()[0] == HOST else {"dl_device": (HOST, 0)}
    try:
        return producer.__dlpack__(max_version=_VERSION, **elsewhere)
    except TypeError:  # the protocol's way to meet a producer from before its versions
        return producer.__dlpack__()


def consume(producer: Any) -> Array:
    """An array on the producer's memory, or on its copy of that in host memory."""
    try:
        head = _head(capsule := _capsule_of(producer))
        if (head.code, head.bits) != (_BRAIN_FLOAT, 16):
            return np.from_dlpack(_Offer(capsule))
        head.code = _UNSIGNED
        try:
            array = np.from_dlpack(_Offer(capsule))
        finally:
            head.code = _BRAIN_FLOAT
        return array.view(BFLOAT16)
    except (BufferError, RuntimeError, ValueError) as error:
        raise SharingError(f"a {type(producer).__name__} cannot be imported through DLPack: {error}") from error
