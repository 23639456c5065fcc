"""Operators that move elements into a new tensor: joining, padding and looking up."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from opdock.definitions.checks import checked_axes, checked_axis, common_dtype, one_of, replaced, require, single
from opdock.definitions.creation import full, iota
from opdock.definitions.pointwise import mod
from opdock.definitions.primitives import abs_, cast, equal, where
from opdock.definitions.views import along_axis, conform, narrow, select, with_shape
from opdock.errors import InputError
from opdock.ir import dims
from opdock.ir.dims import Dim, Shape, assume_at_most
from opdock.ir.dtypes import INT32, INT64, Array, DType
from opdock.ir.graph import Value, constant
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


def stack(parts: Sequence[Value], axis: int) -> Value:
    """Joins tensors along a new axis."""
    return concat(*(with_shape(part, *part.shape[:axis], 1, *part.shape[axis:]) for part in parts), axis=axis)


@define("Pad", "data, pads!, constant_value?!, axes?! -> output")
def pad(
    x: Value, *, pads: Shape, constant_value: Any = 0, axes: Sequence[int] | None = None, mode: str = "constant"
) -> Value:
    """Nodes add a constant, by amounts that are not negative: those before each axis, then those after."""
    axes = checked_axes(range(x.rank) if axes is None else axes, x.rank)
    require(len(pads) == 2 * len(axes), f"{len(pads)} pads do not fit {len(axes)} axes")
    one_of("mode", mode, "constant", "edge", "reflect", "wrap")
    before: list[Dim] = [0] * x.rank
    after: list[Dim] = [0] * x.rank
    for axis, low, high in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        before[axis], after[axis] = (amount if assume_at_most(0, amount) else 0 for amount in (low, high))
        left = x.shape[axis] + (low - before[axis]) + (high - after[axis])
        if mode == "constant" and not assume_at_most(0, left):  # one end cuts into what the other adds
            before[axis], after[axis] = x.shape[axis] + low + high, 0
            x = narrow(x, axis, 0, 0)
        else:
            x = narrow(x, axis, before[axis] - low, left)
        if mode != "constant" and (before[axis], after[axis]) != (0, 0):
            x = _extended(x, axis, before[axis], after[axis], mode)
    if mode != "constant" or all(amount == 0 for amount in before + after):
        return x
    filler = np.ravel(constant_value)[0].item() if np.size(constant_value) else 0
    shape = tuple(low + size + high for low, size, high in zip(before, x.shape, after, strict=True))
    if 0 in x.shape:
        return full(shape, filler, x.dtype)
    return emit([x], x.dtype, shape, pads=(*before, *after), constant_value=filler)


def shifted(x: Value, axis: int, distance: int, filler: Any) -> Value:
    """`x` moved up along an axis, with `filler` in the places that it leaves."""
    return x if x.shape[axis] == 0 else pad(x, pads=(distance, -distance), constant_value=filler, axes=[axis])


def _extended(x: Value, axis: int, before: Dim, after: Dim, mode: str) -> Value:
    """The margins are views of `x`, unless they go round it more than once."""
    size = x.shape[axis]
    require(size != 0, f"axis {axis} of {x} has no elements to repeat")
    if mode != "edge" and not all(assume_at_most(amount + 1, size) for amount in (before, after)):
        positions = iota(length=before + size + after) - before
        return gather(x, mod(positions, size) if mode == "wrap" else reflected(positions, size), axis=axis)
    first, second, step = {"edge": (0, size - 1, 0), "wrap": (size - before, 0, 1), "reflect": (before, size - 2, -1)}[
        mode
    ]

    def margin(start: Dim, amount: Dim) -> list[Value]:
        return [narrow(x, axis, start, amount, step)] if assume_at_most(1, amount) else []

    return concat(*margin(first, before), x, *margin(second, after), axis=axis)


def reflected(positions: Value, size: Dim) -> Value:
    """Indices folded back into an axis, with its first and last elements as mirrors."""
    return abs_(mod(positions + (size - 1), dims.maximum(2 * size - 2, 1)) - (size - 1))


@pad.computes
def _(x: Array, *, pads: tuple[int, ...], constant_value: Any) -> Array:
    padded = np.full(np.add(pads[: x.ndim], pads[x.ndim :]) + x.shape, constant_value, x.dtype)
    padded[tuple(slice(low, low + size) for low, size in zip(pads, x.shape, strict=False))] = x
    return padded


@pad.decomposes
def _(x: Value, *, pads: Shape, constant_value: Any) -> Value:
    def margin(axis: int, amount: Dim) -> list[Value]:
        """No empty one is made, since an empty tensor would tie the plan to the sizes of its other axes."""
        return [full(replaced(x.shape, axis, amount), constant_value, x.dtype)] if assume_at_most(1, amount) else []

    for axis in range(x.rank):
        x = concat(*margin(axis, pads[axis]), x, *margin(axis, pads[x.rank + axis]), axis=axis)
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


def flat_index(shape: Shape, indices: Sequence[Value]) -> Value:
    """Indices along the first axes of `shape`, as one along those axes flattened. It is for its reader to check."""
    if len(indices) == 1:
        return indices[0]
    # An index past its own axis could still land inside the flattened ones. Looking it up in a ramp checks it.
    checked = [gather(iota(length=size), index) for size, index in zip(shape, indices, strict=False)]
    flat = checked[0]
    for size, index in zip(shape[1:], checked[1:], strict=False):
        flat = flat * size + index
    return flat


def gather_points(x: Value, indices: Sequence[Value]) -> Value:
    """`x[indices[0], indices[1], ...]` as NumPy reads it."""
    rows = with_shape(x, dims.product(x.shape[: len(indices)]), *x.shape[len(indices) :])
    return gather(rows, flat_index(x.shape, indices))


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


def index_columns(indices: Value, most: int) -> list[Value]:
    """The coordinates that lie along the last axis, as a tensor each."""
    common_dtype(indices, among=INDEX_TYPES)
    require(indices.rank and 1 <= indices.shape[-1] <= most, f"the indices {indices} must have 1 to {most} coordinates")
    return [select(indices, indices.rank - 1, column) for column in range(indices.shape[-1])]


@define("GatherND", "data, indices -> output")
def gather_nd(x: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    require(0 <= batch_dims < indices.rank, f"batch_dims {batch_dims} does not fit indices of rank {indices.rank}")
    columns = index_columns(conform(indices, (*x.shape[:batch_dims], *indices.shape[batch_dims:])), x.rank - batch_dims)
    return gather_points(x, coordinates(x.shape[:batch_dims], indices.rank - 1) + columns)


@define("ReverseSequence", "input, sequence_lens -> Y")
def reverse_sequence(x: Value, lengths: Value, *, batch_axis: int = 1, time_axis: int = 0) -> Value:
    require(x.rank > 1 and {batch_axis, time_axis} == {0, 1}, "batch_axis and time_axis must be the first two axes")
    common_dtype(lengths, among=INDEX_TYPES)
    points = coordinates(x.shape[:2], 2)
    ends, times = along_axis(cast(conform(lengths, (x.shape[batch_axis],)), to=INT64), batch_axis, 2), points[time_axis]
    points[time_axis] = where(times < ends, ends - 1 - times, times)
    return gather_points(x, points)


@define("Trilu", "input, k? -> output")
def trilu(x: Value, k: Value | None = None, *, upper: int = 1) -> Value:
    require(x.rank >= 2, f"{x} is not a matrix")
    rows, columns = coordinates(x.shape[-2:], 2)
    diagonal = constant(0, INT64) if k is None else cast(with_shape(k), to=INT64)
    return where(columns - rows < diagonal if upper else columns - rows > diagonal, full((), 0, x.dtype), x)


@define("EyeLike", "input -> output")
def eye_like(x: Value, *, dtype: DType | None = None, k: int = 0) -> Value:
    require(x.rank == 2, f"{x} is not a matrix")
    rows, columns = coordinates(x.shape, 2)
    return cast(equal(columns - rows, k), to=x.dtype if dtype is None else dtype)


@define("OneHot", "indices, depth!, values -> output")
def one_hot(indices: Value, values: Value, *, depth: Any, axis: int = -1) -> Value:
    depth, axis = single(depth, "depth"), checked_axis(axis, indices.rank + 1)
    depth = int(depth) if isinstance(depth, float) else depth
    indices = with_shape(cast(indices, to=INT64), *indices.shape[:axis], 1, *indices.shape[axis:])
    hot = equal(where(indices < 0, indices + depth, indices), along_axis(iota(length=depth), axis, indices.rank))
    values = with_shape(values, 2)
    return where(hot, select(values, 0, 1), select(values, 0, 0))
