"""Memory, as the core sees it: a range of bytes that a backend owns."""

from __future__ import annotations

import ctypes
from abc import ABC, abstractmethod

import numpy as np

from opdock.errors import BackendError
from opdock.ir.dtypes import UINT8, Array

ALIGNMENT = 64
_DATA_FIELD = object.__basicsize__  # NumPy's ABI puts an array's data pointer right after the object header
_pointer_at = ctypes.c_size_t.from_address


class Buffer(ABC):
    """A backend with memory of its own subclasses this. The memory is freed with the last buffer that shares it."""

    __slots__ = ("__weakref__", "nbytes")
    nbytes: int

    @abstractmethod
    def part(self, offset: int, nbytes: int) -> Buffer:
        """Some of the same memory. The offset is a multiple of the element size, and no more than that."""

    @abstractmethod
    def read(self, into: Array) -> None:
        """Fills a contiguous uint8 array from the start of this buffer, and returns when it is done."""

    @abstractmethod
    def write(self, data: Array) -> None:
        """Copies a contiguous uint8 array to the start of this buffer, and returns when it is done."""

    def copy_to(self, target: Buffer) -> None:
        """Copies all of this buffer to the start of any other. Override it to copy within a device."""
        if isinstance(target, HostBuffer):
            self.read(target.bytes[: self.nbytes])
        else:
            self.read(staged := np.empty(self.nbytes, UINT8))
            target.write(staged)


class HostBuffer(Buffer):
    """The memory of a C-contiguous NumPy array."""

    __slots__ = ("address", "array")

    def __init__(self, array: Array) -> None:
        self.array, self.nbytes = array, array.nbytes
        self.address = _pointer_at(id(array) + _DATA_FIELD).value  # five times as quick as `array.ctypes.data`

    @classmethod
    def allocate(cls, nbytes: int) -> HostBuffer:
        try:
            whole = cls(np.empty(nbytes + ALIGNMENT, UINT8))
        except MemoryError as error:
            raise BackendError(f"the host has no room for {nbytes:,} more bytes") from error
        return whole.part(-whole.address % ALIGNMENT, nbytes)

    @property
    def bytes(self) -> Array:
        return as_bytes(self.array)

    def part(self, offset: int, nbytes: int) -> HostBuffer:
        return HostBuffer(self.bytes[offset : offset + nbytes])

    def read(self, into: Array) -> None:
        into[:] = self.bytes[: into.size]

    def write(self, data: Array) -> None:
        self.bytes[: data.size] = data

    def copy_to(self, target: Buffer) -> None:
        target.write(self.bytes)


def as_bytes(array: Array) -> Array:
    """An array's elements in row-major order, as uint8. It is a view if the array is contiguous."""
    return np.ascontiguousarray(array).reshape(-1).view(UINT8)
