"""The ways to make a tensor: on memory of its own, or on the caller's."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opdock.errors import InputError
from opdock.ir.dtypes import FLOAT32, FLOAT64, Array
from opdock.ir.spec import Quantization, TensorSpec
from opdock.plugin.buffer import HostBuffer
from opdock.runtime import dlpack
from opdock.runtime.attributes import as_array, as_dtype, as_int
from opdock.runtime.layout import (
    Layout,
    Place,
    checked_spec,
    dense_layout,
    find_place,
    formatted_layout,
    strided_layout,
)
from opdock.runtime.storage import Storage, foreign_buffer
from opdock.runtime.target import BackendChoice
from opdock.runtime.tensor import Tensor


def empty(
    spec: TensorSpec | Sequence[int] | int,
    dtype: Any = None,
    backend: BackendChoice = None,
    *,
    format: str = "ND",  # noqa: A002
) -> Tensor:
    """An unwritten tensor, from a spec, or from a shape and a dtype, which defaults to float32."""
    spec = checked_spec(spec, dtype)
    made = Tensor.allocate(formatted_layout(find_place(backend), spec.dtype, spec.shape, format))
    return made.described(spec.name, spec.quantization)


def zeros(
    spec: TensorSpec | Sequence[int] | int,
    dtype: Any = None,
    backend: BackendChoice = None,
    *,
    format: str = "ND",  # noqa: A002
) -> Tensor:
    made = empty(spec, dtype, backend, format=format)
    made.poke(np.broadcast_to(np.zeros((), made.dtype), made.shape))
    return made


def tensor(
    data: Any,
    dtype: Any = None,
    backend: BackendChoice = None,
    *,
    name: str = "",
    quantization: Quantization | None = None,
    format: str = "ND",  # noqa: A002
) -> Tensor:
    """A copy of an array, or of anything that NumPy reads. Python's floats become float32."""
    array = as_array(data, dtype)
    if dtype is None and array.dtype == FLOAT64 and not hasattr(data, "dtype") and _is_python_floats(data):
        array = as_array(array, FLOAT32)
    return Tensor.holding(array, find_place(backend), format).described(name, quantization)


def _is_python_floats(data: Any) -> bool:
    while isinstance(data, list | tuple):
        data = data[0] if data else 0.0
    return type(data) in (float, int, bool)


def wrap(
    memory: Any,
    spec: TensorSpec | None = None,
    backend: BackendChoice = "cpu",
    *,
    readonly: bool = False,
    deleter: Callable[[], object] | None = None,
) -> Tensor:
    """A tensor on the caller's host memory: an array, or with `spec` a contiguous buffer or an address.

    `deleter` is called once, when no tensor, exported array or unfinished work uses the memory any more.
    """
    place = find_place(backend)
    if place.memory is not None:
        raise dlpack.SharingError(f"{place.home} cannot use host memory: copy it there with opdock.tensor")
    spec = None if spec is None else checked_spec(spec)
    if isinstance(memory, int):
        if spec is None or as_int(memory, "an address") <= 0:
            raise InputError("an address must be positive, and needs a spec that says what lies there")
        layout, first, owner = dense_layout(place, spec.dtype, spec.shape), memory, None
    else:
        owner = _shared_array(memory, spec)
        layout, first = _layout_of(owner, place), HostBuffer(owner).address
        readonly = readonly or not owner.flags.writeable
    itemsize = layout.dtype.itemsize
    if first % itemsize:
        raise dlpack.SharingError(f"the memory is not aligned for {layout.dtype}: copy it with opdock.tensor")
    buffer = foreign_buffer(first - layout.start * itemsize, layout.span_bytes, owner, deleter)
    stored = layout if layout.dense else dense_layout(place, layout.dtype, (layout.span,))
    wrapped = Tensor(Storage(buffer, stored, readonly), layout, buffer, layout.start)
    return wrapped if spec is None else wrapped.described(spec.name, spec.quantization)


def _shared_array(memory: Any, spec: TensorSpec | None) -> Array:
    try:
        array = np.asarray(memoryview(memory) if isinstance(memory, bytes) else memory, copy=False)
        if spec is None or (spec.dtype, spec.shape) == (array.dtype, array.shape):
            return array
        return np.ndarray(spec.shape, spec.dtype, array.reshape(-1, copy=False).view(np.uint8))
    except (TypeError, ValueError) as error:
        raise dlpack.SharingError(f"this {type(memory).__name__} cannot be wrapped: {error}") from error


def _layout_of(array: Array, place: Place) -> Layout:
    if as_dtype(array.dtype) != array.dtype or any(stride % array.itemsize for stride in array.strides):
        raise dlpack.SharingError("the array is byte-swapped or has odd strides: copy it with opdock.tensor")
    if array.flags.c_contiguous:
        return dense_layout(place, array.dtype, array.shape)
    return strided_layout(place, array.dtype, array.shape, tuple(stride // array.itemsize for stride in array.strides))


def from_dlpack(producer: Any, backend: BackendChoice = "cpu", *, copy: bool | None = None) -> Tensor:
    """A tensor on another library's memory. It copies only where it must, never with `copy=False`, or on request."""
    if copy is False and hasattr(producer, "__dlpack_device__") and producer.__dlpack_device__()[0] != dlpack.HOST:
        raise dlpack.SharingError(f"this {type(producer).__name__} is not in host memory, so it needs a copy")
    array = dlpack.consume(producer)
    shareable = array.flags.aligned and find_place(backend).memory is None
    if copy or (copy is None and not shareable):
        return tensor(array, None, backend)
    return wrap(array, None, backend)
