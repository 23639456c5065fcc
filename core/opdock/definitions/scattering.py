"""Operators that write at given indices. Backends see ScatterRows."""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from opdock.definitions.checks import checked_axis, common_dtype, one_of, replaced, require
from opdock.definitions.creation import full, iota
from opdock.definitions.movement import (
    INDEX_TYPES,
    check_indices,
    coordinates,
    flat_index,
    gather,
    index_columns,
)
from opdock.definitions.pointwise import mod
from opdock.definitions.primitives import add, cast, div, equal, maximum, minimum, mul, remainder, where
from opdock.definitions.reductions import reduce_max, reduce_min, reduce_prod, reduce_sum
from opdock.definitions.views import along_axis, conform, move_axis, narrow, with_shape
from opdock.definitions.windows import Window
from opdock.ir import dims
from opdock.ir.dims import Dim, Shape
from opdock.ir.dtypes import BOOL, FLOATS, INT64, NUMBERS, STANDARD, UINT64, Array, extremes, widened
from opdock.ir.graph import Value
from opdock.ir.operator import define, emit

# Backends without a kernel compare every pair of positions, which is bearable only this far.
MOST_COMPARED_PAIRS = 1 << 22
_UFUNCS = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}


@define("ScatterRows", "data, indices, updates -> output")
def scatter_rows(x: Value, indices: Value, updates: Value, *, reduction: str = "none") -> Value:
    """`[rows, width]`, in which row `indices[n]` takes in row `n` of the updates, for each `n` in order.

    The indices are int64, and are checked as Gather's are. `reduction` is "none", which replaces the row, "add", "mul",
    "max" or "min".
    """
    one_of("reduction", reduction, "none", *_UFUNCS)
    if x.dtype == BOOL:
        reduction = {"add": "max", "mul": "min"}.get(reduction, reduction)
    inputs = [x, cast(indices, to=INT64), conform(updates, (indices.size, x.shape[1]))]
    return x if 0 in updates.shape else emit(inputs, common_dtype(x, updates), x.shape, reduction=reduction)


@scatter_rows.computes
def _(x: Array, indices: Array, updates: Array, *, reduction: str) -> Array:
    check_indices(indices, len(x))
    result = x.copy()
    if reduction == "none":
        result[indices] = updates
    else:
        _UFUNCS[reduction].at(result, indices, updates)
    return result


@scatter_rows.decomposes
def _(x: Value, indices: Value, updates: Value, *, reduction: str) -> Value | None:
    rows, count = x.shape[0], indices.size
    pairs = rows * (count if reduction == "none" else updates.size)
    if x.dtype not in STANDARD or not dims.assume_at_most(pairs, MOST_COMPARED_PAIRS):
        return None
    hits = equal(with_shape(iota(length=rows), rows, 1), gather(iota(length=rows), indices))
    if reduction == "none":
        latest = reduce_max(where(hits, iota(length=count), -1), axes=1)
        return where(latest < 0, x, gather(updates, with_shape(latest, rows)))
    combine, reduce, neutral = {
        "add": (add, reduce_sum, 0),
        "mul": (mul, reduce_prod, 1),
        "max": (maximum, reduce_max, extremes(x.dtype)[0]),
        "min": (minimum, reduce_min, extremes(x.dtype)[1]),
    }[reduction]
    taken = where(with_shape(hits, rows, count, 1), updates, full((), neutral, x.dtype))
    return combine(x, reduce(taken, axes=1, keepdims=0))


def scatter_points(x: Value, indices: Sequence[Value], updates: Value, reduction: str = "none") -> Value:
    """`x` after `x[indices[0], indices[1], ...] = updates`, as NumPy reads it."""
    flat, row = flat_index(x.shape, indices), x.shape[len(indices) :]
    updates = with_shape(conform(updates, (*flat.shape, *row)), flat.size, dims.product(row))
    rows = with_shape(x, dims.product(x.shape[: len(indices)]), dims.product(row))
    scatter = _scatter_mean if reduction == "mean" else functools.partial(scatter_rows, reduction=reduction)
    return with_shape(scatter(rows, with_shape(flat, flat.size), updates), *x.shape)


def _scatter_mean(x: Value, indices: Value, updates: Value) -> Value:
    """Each term is divided before the terms are added, so that no sum overflows. Integers round down."""
    dtype, ones = common_dtype(x, updates, among=NUMBERS), full((indices.size, 1), 1, INT64)
    wide = widened(dtype) if dtype in FLOATS or dtype == UINT64 else INT64
    counts = cast(scatter_rows(full((x.shape[0], 1), 1, INT64), indices, ones, reduction="add"), to=wide)
    terms = [(cast(x, to=wide), counts), (cast(updates, to=wide), gather(counts, indices))]

    def total(share: Callable[[Value, Value], Value]) -> Value:
        return scatter_rows(share(*terms[0]), indices, share(*terms[1]), reduction="add")

    if dtype in FLOATS:
        return cast(total(div), to=dtype)
    return cast(total(lambda term, n: term / n - cast(remainder(term, n) < 0, to=wide)) + total(mod) / counts, to=dtype)


@define("ScatterElements", "data, indices, updates -> output")
def scatter_elements(x: Value, indices: Value, updates: Value, *, axis: int = 0, reduction: str = "none") -> Value:
    common_dtype(indices, among=INDEX_TYPES)
    require(indices.rank == x.rank, "data and indices differ in rank")
    points = coordinates(indices.shape, indices.rank)
    points[checked_axis(axis, x.rank)] = indices
    return scatter_points(x, points, updates, reduction)


@define("ScatterND", "data, indices, updates -> output")
def scatter_nd(x: Value, indices: Value, updates: Value, *, reduction: str = "none") -> Value:
    return scatter_points(x, index_columns(indices, x.rank), updates, reduction)


@define("TensorScatter", "past_cache, update, write_indices? -> present_cache")
def tensor_scatter(
    cache: Value, update: Value, starts: Value | None = None, *, axis: int = -2, mode: str = "linear"
) -> Value:
    one_of("mode", mode, "linear", "circular")
    axis = checked_axis(axis, cache.rank)
    require(axis > 0, "axis must not be the batch axis")
    update = conform(update, replaced(cache.shape, axis, update.shape[axis]))
    points = coordinates(update.shape[: axis + 1], axis + 1)
    if starts is not None:
        points[axis] += along_axis(cast(conform(starts, cache.shape[:1]), to=INT64), 0, axis + 1)
    if mode == "circular":
        points[axis] = mod(points[axis], cache.shape[axis])
    return scatter_points(cache, points, update)


@define("MaxUnpool", "X, I, output_shape?! -> output")
def max_unpool(
    x: Value,
    indices: Value,
    *,
    kernel_shape: Sequence[int],
    strides: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    output_shape: Shape = (),
) -> Value:
    common_dtype(indices, among=INDEX_TYPES)
    window = Window.over(x, kernel_shape, strides, pads=pads)
    spatial = [
        (size - 1) * step + extent - sum(window.pads[axis :: window.rank])
        for axis, (size, step, extent) in enumerate(zip(x.shape[2:], window.strides, window.extents, strict=True))
    ]
    shape = tuple(output_shape) or (*x.shape[:2], *spatial)
    require(len(shape) == x.rank, f"output_shape must have {x.rank} sizes, not {len(shape)}")
    return with_shape(scatter_points(full((dims.product(shape),), 0, x.dtype), [indices], x), *shape)


@define("Col2Im", "input, image_shape!, block_shape! -> output")
def col2im(
    x: Value,
    *,
    image_shape: Shape,
    block_shape: Shape,
    strides: Sequence[int] | None = None,
    dilations: Sequence[int] | None = None,
    pads: Sequence[Dim] | None = None,
) -> Value:
    require(x.rank == 3, f"the input must have three axes, not {x.rank}")
    pixels, planes = dims.product(image_shape), (x.shape[0], x.shape[1] // dims.product(block_shape))
    numbers = with_shape(iota(length=pixels), 1, 1, *image_shape)
    window = Window.over(numbers, block_shape, strides, dilations, pads)
    targets = window.unfold(numbers, pixels)  # the padding adds up in one row past the image
    blocks = conform(x, (planes[0], planes[1] * dims.product(block_shape), dims.product(targets.shape[: numbers.rank])))
    updates = move_axis(move_axis(with_shape(blocks, dims.product(planes), -1, blocks.shape[2]), 0, 2), 0, 1)
    image = full((pixels + 1, dims.product(planes)), 0, x.dtype)
    image = scatter_points(image, [with_shape(targets, *updates.shape[:2])], updates, "add")
    return with_shape(move_axis(narrow(image, 0, 0, pixels), 0, 1), *planes, *image_shape)
