"""Operators that move elements into a new tensor: joining, padding and looking up."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from opdock.definitions.checks import broadcast_shape, checked_axes, checked_axis, common_dtype, replaced, require
from opdock.definitions.creation import full, iota
from opdock.definitions.pointwise import clip, mod
from opdock.definitions.primitives import abs_, cast
from opdock.definitions.views import conform, narrow, with_shape
from opdock.errors import InputError
from opdock.ir import dims
from opdock.ir.dims import Dim, Shape, assume_at_most
from opdock.ir.dtypes import INT32, INT64, Array
from opdock.ir.graph import Value
from opdock.ir.operator import define, emit

INDEX_TYPES = (INT32, INT64)


@define("Concat", "inputs* -> concat_result")
def concat(first: Value, *others: Value, axis: int) -> Value:
    dtype, axis = common_dtype(first, *others), checked_axis(axis, first.rank)
    require(all(other.rank == first.rank for other in others), "the inputs differ in rank")
    parts = [conform(part, replaced(first.shape, axis, part.shape[axis])) for part in (first, *others)]
    parts = [part for part in parts if part.shape[axis] != 0] or [first]
    if len(parts) == 1:
        return parts[0]
    return emit(parts, dtype, replaced(first.shape, axis, sum(part.shape[axis] for part in parts)), axis=axis)


@concat.computes
@concat.computes_sizes
def _(*parts: Array, axis: int) -> Array:
    return np.concatenate(parts, axis)


@define("Pad", "data, pads!, constant_value?!, axes?! -> output")
def pad(
    x: Value, *, pads: Shape, constant_value: Any = 0, axes: Sequence[int] | None = None, mode: str = "constant"
) -> Value:
    """Nodes add a constant, by amounts that are not negative: those before each axis, then those after."""
    axes = checked_axes(range(x.rank) if axes is None else axes, x.rank)
    require(len(pads) == 2 * len(axes), f"{len(pads)} pads do not fit {len(axes)} axes")
    require(mode in ("constant", "edge", "reflect", "wrap"), f"the mode {mode!r} is unknown")
    before: list[Dim] = [0] * x.rank
    after: list[Dim] = [0] * x.rank
    for axis, low, high in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        before[axis], after[axis] = (amount if assume_at_most(0, amount) else 0 for amount in (low, high))
        x = narrow(x, axis, before[axis] - low, x.shape[axis] + (low - before[axis]) + (high - after[axis]))
        if mode != "constant" and (before[axis], after[axis]) != (0, 0):
            x = gather(x, _mirrored_indices(x.shape[axis], before[axis], after[axis], mode), axis=axis)
    if mode != "constant" or all(amount == 0 for amount in before + after):
        return x
    filler = np.ravel(constant_value)[0].item() if np.size(constant_value) else 0
    shape = tuple(low + size + high for low, size, high in zip(before, x.shape, after, strict=True))
    if 0 in x.shape:
        return full(shape, filler, x.dtype)
    return emit([x], x.dtype, shape, pads=(*before, *after), constant_value=filler)


def _mirrored_indices(size: Dim, before: Dim, after: Dim, mode: str) -> Value:
    positions = iota(length=before + size + after) - before
    if mode == "edge":
        return clip(positions, 0, size - 1)
    if mode == "wrap":
        return mod(positions, size)
    return abs_(mod(positions + (size - 1), dims.maximum(2 * size - 2, 1)) - (size - 1))


@pad.computes
def _(x: Array, *, pads: tuple[int, ...], constant_value: Any) -> Array:
    padded = np.full(np.add(pads[: x.ndim], pads[x.ndim :]) + x.shape, constant_value, x.dtype)
    padded[tuple(slice(low, low + size) for low, size in zip(pads, x.shape, strict=False))] = x
    return padded


@pad.decomposes
def _(x: Value, *, pads: Shape, constant_value: Any) -> Value:
    for axis in range(x.rank):
        low, high = (full(replaced(x.shape, axis, amount), constant_value, x.dtype) for amount in pads[axis :: x.rank])
        x = concat(low, x, high, axis=axis)
    return x


def check_indices(indices: Array, size: int) -> None:
    """Raises the error that every backend owes for an index outside `-size <= index < size`."""
    outside = indices[(indices < -size) | (indices >= size)]
    if outside.size:
        raise index_error(outside.flat[0], size)


def index_error(index: int, size: int) -> InputError:
    return InputError(f"the index {index} is out of range for an axis of size {size}")


@define("Gather", "data, indices -> output")
def gather(x: Value, indices: Value, *, axis: int = 0) -> Value:
    """Negative indices count from the end. One out of range is an error, whenever it shows."""
    common_dtype(indices, among=INDEX_TYPES)
    axis = checked_axis(axis, x.rank)
    size, shape = x.shape[axis], replaced(x.shape, axis, *indices.shape)
    if indices.known is not None and indices.size == 1:
        index = indices.known.item()
        position = index if assume_at_most(0, index) else index + size
        if not (assume_at_most(0, position) and assume_at_most(position + 1, size)):
            raise index_error(index, int(size))
        return with_shape(narrow(x, axis, position, 1), *shape)
    return emit([x, indices], x.dtype, shape, axis=axis)


@gather.computes
def _gathered(x: Array, indices: Array, *, axis: int) -> Any:
    check_indices(indices, x.shape[axis])
    return np.take(x, indices, axis)


@gather.computes_sizes
def _(x: Array, indices: Array, *, axis: int) -> Any:
    return _gathered(x, indices.astype(INT64), axis=axis) if dims.is_static(indices.flat) else None


def gather_points(x: Value, indices: Sequence[Value]) -> Value:
    """`x[indices[0], indices[1], ...]` as NumPy reads it. Looking each index up in a ramp checks its range."""
    shape = broadcast_shape(*(index.shape for index in indices))
    flat: Value = full(shape, 0, INT64)
    for size, index in zip(x.shape, indices, strict=False):
        flat = flat * size + gather(iota(length=size), cast(index, to=INT64))
    return gather(with_shape(x, dims.product(x.shape[: len(indices)]), *x.shape[len(indices) :]), flat)


def coordinates(shape: Shape, rank: int) -> list[Value]:
    """For each axis of `shape`, its indices, shaped to broadcast over a tensor of `rank`."""
    return [with_shape(iota(length=size), size, *[1] * (rank - axis - 1)) for axis, size in enumerate(shape)]


@define("GatherElements", "data, indices -> output")
def gather_elements(x: Value, indices: Value, *, axis: int = 0) -> Value:
    common_dtype(indices, among=INDEX_TYPES)
    require(indices.rank == x.rank, "data and indices differ in rank")
    points = coordinates(indices.shape, indices.rank)
    points[checked_axis(axis, x.rank)] = indices
    return gather_points(x, points)


@define("GatherND", "data, indices -> output")
def gather_nd(x: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    common_dtype(indices, among=INDEX_TYPES)
    require(0 <= batch_dims < indices.rank, f"batch_dims {batch_dims} does not fit indices of rank {indices.rank}")
    *outer, depth = indices.shape
    require(1 <= depth <= x.rank - batch_dims, f"{depth} coordinates do not fit {x}")
    columns = [with_shape(narrow(indices, len(outer), column, 1), *outer) for column in range(depth)]
    return gather_points(x, coordinates(x.shape[:batch_dims], len(outer)) + columns)
