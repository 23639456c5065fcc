"""Operators that only rearrange indices. Backends see two of them: Reshape and Reindex."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from opdock.definitions.checks import broadcast_shape, checked_axes, checked_axis, replaced, require
from opdock.errors import ModelError
from opdock.ir import dims
from opdock.ir.dims import Dim, Shape, assume_at_most, assume_equal
from opdock.ir.dtypes import Array
from opdock.ir.graph import Node, Value
from opdock.ir.operator import define, emit
from opdock.ir.spec import format_shape

# For each output axis: the input axis that it walks along, and how far each index moves. A step of 0 broadcasts.
Walks: TypeAlias = tuple[tuple[int, Dim], ...]

VIEWS = frozenset({"Reshape", "Reindex"})
BROADCAST = (0, 0)
MOST_PARTS = 1 << 16
_ENDLESS = 2**31 - 1  # exporters spell "to the end" with a number at least this large


@define("Reshape", "data, shape! -> reshaped")
def reshape(x: Value, *, shape: Shape, allowzero: int = 0) -> Value:
    require(allowzero or 0 not in shape[x.rank :], f"{format_shape(shape)} copies an axis that the input lacks")
    wanted = [
        x.shape[axis] if not allowzero and axis < x.rank and size != -1 and not assume_at_most(1, size) and not size
        else size
        for axis, size in enumerate(shape)
    ]  # fmt: skip
    complaint = f"{format_shape(x.shape)} cannot be reshaped to {format_shape(shape)}"
    if -1 in wanted:
        require(wanted.count(-1) == 1 and 0 not in wanted, complaint)
        wanted[wanted.index(-1)] = _quotient(x.shape, [size for size in wanted if size != -1])
    require(assume_equal(dims.product(wanted), x.size), complaint)
    if earlier := x.made_by("Reshape"):
        x = earlier.inputs[0]
    if tuple(wanted) == x.shape:
        return x
    return emit([x], x.dtype, tuple(wanted), shape=tuple(wanted), allowzero=1)


@reshape.computes
@reshape.computes_sizes
def _(x: Array, *, shape: tuple[int, ...], allowzero: int) -> Array:
    return x.reshape(shape)


def _quotient(dividend: Shape, divisor: list[Dim]) -> Dim:
    """Cancelling whole dimensions first keeps sums such as `past + new` out of the division."""
    left = []
    for size in dividend:
        if size in divisor:
            divisor.remove(size)
        else:
            left.append(size)
    return dims.product(left) // dims.product(divisor)


def with_shape(x: Value, *shape: Dim) -> Value:
    return reshape(x, shape=shape, allowzero=1)


@define("Reindex", "data -> output")
def reindex(x: Value, *, shape: Shape, walks: Walks, starts: Shape | None = None) -> Value:
    """An affine index map: transposes, slices, broadcasts and sliding windows. It never leaves its input."""
    starts = (0,) * x.rank if starts is None else starts
    walks = tuple(BROADCAST if size == 1 or walk[1] == 0 else walk for size, walk in zip(shape, walks, strict=True))
    if all(assume_at_most(1, size) for size in shape):
        _check_reach(x.shape, shape, walks, starts)
    if earlier := x.made_by("Reindex"):
        x, inner = earlier.inputs[0], earlier.attributes["walks"]
        origin = list(earlier.attributes["starts"])
        for (axis, step), start in zip(inner, starts, strict=True):
            if step != 0:
                origin[axis] += step * start
        composed = tuple(BROADCAST if step == 0 else (inner[axis][0], inner[axis][1] * step) for axis, step in walks)
        return reindex(x, shape=shape, walks=composed, starts=tuple(origin))
    long_axes = [(axis, 1) for axis, size in enumerate(x.shape) if size != 1]
    in_order = [walk for walk, size in zip(walks, shape, strict=True) if size != 1] == long_axes
    if in_order and [size for size in shape if size != 1] == [size for size in x.shape if size != 1]:
        return with_shape(x, *shape)
    return emit([x], x.dtype, shape, shape=shape, walks=walks, starts=starts)


def _check_reach(source: Shape, shape: Shape, walks: Walks, starts: Shape) -> None:
    first, last = list(starts), list(starts)
    for size, (axis, step) in zip(shape, walks, strict=True):
        if step != 0:
            (last if assume_at_most(0, step) else first)[axis] += step * (size - 1)
    if not all(assume_at_most(0, a) and assume_at_most(b + 1, n) for a, b, n in zip(first, last, source, strict=True)):
        raise ModelError(f"a view of shape {format_shape(shape)} reaches outside {format_shape(source)}")


@reindex.computes
def _reindexed(x: Array, *, shape: tuple[int, ...], walks: Any, starts: tuple[int, ...]) -> Array:
    corner: Any = (*(slice(start, None) for start in starts), ...)
    origin = x[corner]
    strides = [x.strides[axis] * step if step else 0 for axis, step in walks]
    # NumPy cannot describe ml_dtypes' types through the array interface, which as_strided uses.
    raw = np.lib.stride_tricks.as_strided(origin.view(f"V{x.itemsize}"), shape, strides, writeable=False)
    return raw.view(x.dtype)


@reindex.computes_sizes
def _(x: Array, **attributes: Any) -> Any:
    return x.ravel()[_reindexed(np.arange(x.size).reshape(x.shape), **attributes)]


def permutation(node: Node) -> tuple[int, ...] | None:
    """The axis order of a Reindex that only transposes."""
    source, result = node.inputs[0].shape, node.output.shape
    ones = iter(axis for axis, size in enumerate(source) if size == 1)
    walks = [(next(ones, -1), 1) if step == 0 else (axis, step) for axis, step in node.attributes["walks"]]
    order = tuple(axis for axis, _ in walks)
    whole = sorted(order) == list(range(len(source))) and result == tuple(source[axis] for axis in order)
    return order if whole and all(step == 1 for _, step in walks) else None


def _straight(rank: int) -> list[tuple[int, Dim]]:
    return [(axis, 1) for axis in range(rank)]


def conform(x: Value, shape: Shape, *, broadcasting: bool = False) -> Value:
    """`x`, whose shape must equal `shape`, with its sizes spelled the same. Broadcasting keeps the axes of size 1."""
    if x.shape == shape:
        return x
    complaint = f"the shape {format_shape(x.shape)} does not fit {format_shape(shape)}"
    require(x.rank <= len(shape) if broadcasting else x.rank == len(shape), complaint)
    spelled: list[Dim] = []
    for size, wanted in zip(x.shape, shape[len(shape) - x.rank :], strict=True):
        if not (broadcasting and size == 1) and assume_equal(size, wanted):
            spelled.append(wanted)
        else:
            require(broadcasting and assume_equal(size, 1), complaint)
            spelled.append(1)
    return x if tuple(spelled) == x.shape else reindex(x, shape=tuple(spelled), walks=tuple(_straight(x.rank)))


def broadcast_to(x: Value, shape: Shape) -> Value:
    x = conform(x, shape, broadcasting=True)
    walks = [BROADCAST if size == 1 else (axis, 1) for axis, size in enumerate(x.shape)]
    return reindex(x, shape=shape, walks=(*[BROADCAST] * (len(shape) - x.rank), *walks))


def narrow(x: Value, axis: int, start: Dim, length: Dim, step: Dim = 1) -> Value:
    walks = _straight(x.rank)
    walks[axis] = (axis, step)
    starts = replaced((0,) * x.rank, axis, start)
    return reindex(x, shape=replaced(x.shape, axis, length), walks=tuple(walks), starts=starts)


def select(x: Value, axis: int, index: Dim) -> Value:
    """One slice, without that axis."""
    return with_shape(narrow(x, axis, index, 1), *replaced(x.shape, axis))


def flip(x: Value, axis: int) -> Value:
    return narrow(x, axis, x.shape[axis] - 1, x.shape[axis], -1)


def move_axis(x: Value, source: int, target: int) -> Value:
    order = list(range(x.rank))
    order.insert(target % x.rank, order.pop(source))
    return transpose(x, perm=order)


def along_axis(x: Value, axis: int, rank: int) -> Value:
    """A vector, shaped to broadcast along one axis of a tensor of `rank`."""
    return with_shape(x, x.size, *[1] * (rank - axis - 1))


@define("Identity", "input -> output", structural=True)
def identity(x: Value) -> Value:
    return x


@identity.runs_on_host
def _(anything: Any) -> Any:
    return anything


@define("Transpose", "data -> transposed")
def transpose(x: Value, *, perm: Sequence[int] | None = None) -> Value:
    order = tuple(reversed(range(x.rank))) if perm is None else checked_axes(perm, x.rank)
    require(len(order) == x.rank, f"perm {list(order)} does not fit a tensor of rank {x.rank}")
    return reindex(x, shape=tuple(x.shape[axis] for axis in order), walks=tuple((axis, 1) for axis in order))


@define("Expand", "input, shape! -> output")
def expand(x: Value, *, shape: Shape) -> Value:
    return broadcast_to(x, broadcast_shape(x.shape, shape))


@define("Slice", "data, starts!, ends!, axes?!, steps?! -> output")
def slice_(
    x: Value, *, starts: Shape, ends: Shape, axes: Sequence[int] | None = None, steps: Sequence[int] | None = None
) -> Value:
    axes = checked_axes(range(len(starts)) if axes is None else axes, x.rank)
    steps = [1] * len(axes) if steps is None else [int(step) for step in steps]
    require(len(starts) == len(ends) == len(axes) == len(steps), "starts, ends, axes and steps differ in length")
    require(0 not in steps, "a step is 0")
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        size, backward = x.shape[axis], int(step < 0)
        if size != 0:
            first, stop = _clamp(start, size, 0, size - backward), _clamp(end, size, -backward, size - backward)
            span = first - stop if backward else stop - first
            if not assume_at_most(1, span):
                x = narrow(x, axis, first, 0)
            elif abs(step) >= _ENDLESS and assume_at_most(size, abs(step)):  # as a stride, it would overflow
                x = narrow(x, axis, first, 1)
            else:
                x = narrow(x, axis, first, dims.ceil_divide(span, abs(step)), step)
    return x


def _clamp(index: Dim, size: Dim, lowest: Dim, highest: Dim) -> Dim:
    if isinstance(index, int) and abs(index) >= _ENDLESS and assume_at_most(size + 1, abs(index)):
        return highest if index > 0 else lowest
    if not assume_at_most(0, index):
        return index + size if assume_at_most(lowest, index + size) else lowest
    return index if assume_at_most(index, highest) else highest


@define("Split", "input, split?! -> outputs*")
def split(
    x: Value, *, split: Shape | None = None, axis: int = 0, num_outputs: int | None = None, output_count: int = 1
) -> tuple[Value, ...]:
    axis = checked_axis(axis, x.rank)
    size = x.shape[axis]
    if not split:
        require(num_outputs is None or output_count in (1, num_outputs), "num_outputs differs from the outputs listed")
        count = num_outputs or output_count
        require(0 < count <= MOST_PARTS, f"a tensor splits into 1 to {MOST_PARTS} parts, not {count}")
        each = dims.ceil_divide(size, count)
        split = (*[each] * (count - 1), size - each * (count - 1))
    require(assume_equal(sum(split), size), f"the parts {format_shape(split)} do not add up to {size}")
    parts: list[Value] = []
    start: Dim = 0
    for length in split:
        parts.append(narrow(x, axis, start, length))
        start += length
    return tuple(parts)


@define("Squeeze", "data, axes?! -> squeezed")
def squeeze(x: Value, *, axes: Sequence[int] | None = None) -> Value:
    if axes is None or axes == ():
        axes = [axis for axis, size in enumerate(x.shape) if not size - 1]
    axes = checked_axes(axes, x.rank)
    require(all(assume_equal(x.shape[axis], 1) for axis in axes), f"cannot squeeze axes {list(axes)} of {x}")
    kept = [axis for axis in range(x.rank) if axis not in axes]
    return reindex(x, shape=tuple(x.shape[axis] for axis in kept), walks=tuple((axis, 1) for axis in kept))


@define("Unsqueeze", "data, axes! -> expanded")
def unsqueeze(x: Value, *, axes: Sequence[int] | int) -> Value:
    shape = list(x.shape)
    for axis in sorted(checked_axes(axes, x.rank + np.size(axes))):
        shape.insert(axis, 1)
    return with_shape(x, *shape)


@define("Flatten", "input -> output")
def flatten(x: Value, *, axis: int = 1) -> Value:
    axis = x.rank if axis == x.rank else checked_axis(axis, x.rank)
    return with_shape(x, dims.product(x.shape[:axis]), dims.product(x.shape[axis:]))


@define("Tile", "input, repeats! -> output")
def tile(x: Value, *, repeats: Shape) -> Value:
    require(len(repeats) == x.rank, f"{len(repeats)} repeats do not fit a tensor of rank {x.rank}")
    pairs = list(zip(repeats, x.shape, strict=True))
    walks = tuple(walk for axis in range(x.rank) for walk in (BROADCAST, (axis, 1)))
    copies = reindex(x, shape=tuple(size for pair in pairs for size in pair), walks=walks)
    return with_shape(copies, *(count * size for count, size in pairs))
