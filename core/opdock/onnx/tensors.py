"""ONNX's tensors and types as arrays and specs."""

import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np
import onnx

from opdock.errors import ModelError
from opdock.ir.dtypes import BOOL, UINT8, Array, DType
from opdock.ir.operator import checked_shape
from opdock.ir.spec import TensorSpec

# From a tensor's `location` to all the bytes there.
ExternalData: TypeAlias = Callable[[str], Array]

MAX_SPARSE_BYTES = 1 << 32
# Types that files pack, and NumPy holds one to a byte.
_PACKED_BITS = {"INT2": 2, "UINT2": 2, "INT4": 4, "UINT4": 4, "FLOAT4E2M1": 4, "FLOAT6E2M3": 6, "FLOAT6E3M2": 6}
_BITS = {onnx.TensorProto.DataType.Value(name): bits for name, bits in _PACKED_BITS.items()}


def element_type(code: int) -> DType:
    try:
        return np.dtype(onnx.helper.tensor_dtype_to_np_dtype(code))
    except KeyError:
        raise ModelError(f"{code} is not one of ONNX's element types") from None


def read_spec(info: onnx.ValueInfoProto) -> TensorSpec:
    tensor = info.type.tensor_type
    # Some exporters write -1 for a size that varies.
    shape = [
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or None
        for dim in tensor.shape.dim
    ]
    dtype = element_type(tensor.elem_type) if tensor.elem_type else np.dtype(object)
    try:
        checked_shape(dtype, tuple(size if isinstance(size, int) else 1 for size in shape))
    except ModelError as error:
        raise ModelError(f"{info.name!r}: {error}") from error
    return TensorSpec(dtype, shape if tensor.HasField("shape") else None, info.name)


def read_tensor(tensor: onnx.TensorProto | onnx.SparseTensorProto, external: ExternalData | None = None) -> Array:
    """The tensor's elements. Where it can be, the array is a read-only view of the stored bytes."""
    try:
        return _dense(tensor, external) if isinstance(tensor, onnx.TensorProto) else _scattered(tensor, external)
    except (ModelError, LookupError, TypeError, ValueError) as error:
        name = tensor.name if isinstance(tensor, onnx.TensorProto) else tensor.values.name
        raise ModelError(f"the tensor {name!r}: {error}") from error


def _checked_dims(dtype: DType, dims: Sequence[int]) -> tuple[int, ...]:
    if any(size < 0 for size in dims):
        raise ModelError(f"it has the shape {list(dims)}")
    checked_shape(dtype, tuple(dims))
    return tuple(dims)


def _dense(tensor: onnx.TensorProto, external: ExternalData | None) -> Array:
    dtype = element_type(tensor.data_type)
    shape, bits = _checked_dims(dtype, tensor.dims), _BITS.get(tensor.data_type, 8 * dtype.itemsize)
    nbytes = -(-math.prod(shape) * bits // 8)
    if tensor.data_location == onnx.TensorProto.EXTERNAL:
        data = _stored(tensor, nbytes, external)
    elif tensor.HasField("raw_data"):
        data = np.frombuffer(tensor.raw_data, UINT8)
    else:
        return onnx.numpy_helper.to_array(tensor)
    if data.size != nbytes:
        raise ModelError(f"{dtype}{list(shape)} takes {nbytes:,} bytes, but it has {data.size:,}")
    if bits < 8:
        packed = onnx.TensorProto(data_type=tensor.data_type, dims=shape, raw_data=data.tobytes())
        return onnx.numpy_helper.to_array(packed)
    # Kernels take a bool to be 0 or 1.
    return (data != 0 if dtype == BOOL and data.max(initial=0) > 1 else data.view(dtype)).reshape(shape)


def _stored(tensor: onnx.TensorProto, nbytes: int, external: ExternalData | None) -> Array:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    if external is None or "location" not in entries:
        raise ModelError("its data is in another file, which is not at hand")
    data = external(entries["location"])
    offset, length = int(entries.get("offset") or 0), int(entries.get("length") or 0) or nbytes
    if min(offset, length) < 0 or offset + length > data.size:
        raise ModelError(f"{length:,} bytes from {offset:,} do not fit {entries['location']!r}, of {data.size:,} bytes")
    return data[offset : offset + length]


def _scattered(tensor: onnx.SparseTensorProto, external: ExternalData | None) -> Array:
    values, indices = _dense(tensor.values, external), _dense(tensor.indices, external)
    shape = _checked_dims(values.dtype, tensor.dims)
    if math.prod(shape) * values.itemsize > MAX_SPARSE_BYTES:
        raise ModelError(f"a sparse tensor of shape {list(shape)} is over the limit of {MAX_SPARSE_BYTES >> 30} GiB")
    dense = np.zeros(shape, values.dtype)
    dense.flat[np.ravel_multi_index(tuple(indices.T), shape) if indices.ndim == 2 else indices] = values
    return dense
