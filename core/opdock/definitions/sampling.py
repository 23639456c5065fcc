"""Operators that read an image between its pixels, at places that the data decides."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from opdock.definitions.checks import common_dtype, evaluated, one_of, require
from opdock.definitions.convolution import checked_convolution, with_bias
from opdock.definitions.creation import iota
from opdock.definitions.movement import INDEX_TYPES, check_indices, coordinates, gather, pad, reflected
from opdock.definitions.pointwise import clip, mod, sum_, widen
from opdock.definitions.primitives import cast, floor, maximum, minimum, mul, round_, where
from opdock.definitions.reductions import reduce_max, reduce_mean
from opdock.definitions.views import along_axis, conform, move_axis, select, transpose, with_shape
from opdock.ir import dims
from opdock.ir.dims import Dim
from opdock.ir.dtypes import FLOATS, INT64, NUMBERS, Array, widened
from opdock.ir.graph import Value, constant
from opdock.ir.operator import define, emit

# Along one axis: the whole positions that a sample reads, each with its weight.
_Taps: TypeAlias = list[tuple[Value, Value | None]]

_CUBIC = -0.75
MOST_SAMPLED_AXES = 5
MOST_REGION_SAMPLES = 4096  # along one axis of one bin


def _taps(position: Value, mode: str) -> _Taps:
    if mode == "nearest":
        return [(round_(position), None)]
    low = floor(position)
    past = position - low
    if mode == "linear":
        return [(low, 1 - past), (low + 1, past)]
    near = [((_CUBIC + 2) * gap - (_CUBIC + 3)) * gap * gap + 1 for gap in (past, 1 - past)]
    far = [gap * _CUBIC * (1 - gap) * (1 - gap) for gap in (past, 1 - past)]
    return [(low - 1, far[0]), (low, near[0]), (low + 1, near[1]), (low + 2, far[1])]


def _weighted_pixels(x: Value, images: Value, axes: Sequence[_Taps]) -> Iterator[Value]:
    """For each corner around the samples, its weighted pixels, with the channels last. Outside the image lie zeros."""
    require(len(axes) <= MOST_SAMPLED_AXES, f"it samples along at most {MOST_SAMPLED_AXES} axes, not {len(axes)}")
    border = (0, *[1] * len(axes), 0)
    framed = pad(move_axis(x, 1, -1), pads=border * 2)
    rows = with_shape(framed, dims.product(framed.shape[:-1]), x.shape[1])
    for corner in itertools.product(*axes):
        flat = images
        for (position, _), size in zip(corner, x.shape[2:], strict=True):
            flat = flat * (size + 2) + (clip(cast(position, to=INT64), -1, size) + 1)
        weights = [with_shape(weight, *weight.shape, 1) for _, weight in corner if weight is not None]
        yield functools.reduce(mul, [*weights, gather(rows, flat)])


def _reflected(position: Value, size: Dim, align_corners: int) -> Value:
    """About the centres of the outermost pixels, or else about their outer edges."""
    whole = cast(position, to=INT64)
    if align_corners:
        return reflected(whole, size)
    whole = mod(whole, 2 * size)
    return minimum(whole, -whole + (2 * size - 1))


@define("GridSample", "X, grid -> Y")
def grid_sample(
    x: Value, grid: Value, *, mode: str = "linear", padding_mode: str = "zeros", align_corners: int = 0
) -> Value:
    one_of("mode", mode, "linear", "nearest", "cubic")
    one_of("padding_mode", padding_mode, "zeros", "border", "reflection")
    require(x.rank == grid.rank > 2, f"the input {x} and the grid {grid} must have one rank, of 3 or more")
    dtype = widened(common_dtype(grid, among=FLOATS))
    grid = cast(conform(grid, (x.shape[0], *grid.shape[1:-1], x.rank - 2)), to=dtype)
    pixels = x if mode == "nearest" else widen(x) if x.dtype in FLOATS else cast(x, to=dtype)
    axes = []
    for axis, size in enumerate(x.shape[2:]):
        share = select(grid, grid.rank - 1, x.rank - 3 - axis) + 1
        position = share * 0.5 * (size - 1) if align_corners else (share * size - 1) * 0.5
        taps = _taps(position if mode == "nearest" else cast(position, to=pixels.dtype), mode)
        if padding_mode == "border":
            taps = [(clip(tap, 0, size - 1), weight) for tap, weight in taps]
        elif padding_mode == "reflection":
            taps = [(_reflected(tap, size, align_corners), weight) for tap, weight in taps]
        axes.append(taps)
    images = along_axis(iota(length=x.shape[0]), 0, x.rank - 1)
    return cast(move_axis(sum_(*_weighted_pixels(pixels, images, axes)), -1, 1), to=x.dtype)


@define("DeformConv", "X, W, offset, B?, mask? -> Y")
def deform_conv(
    x: Value,
    w: Value,
    offsets: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    *,
    group: int = 1,
    offset_group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
    dilations: Sequence[int] | None = None,
    pads: Sequence[Dim] | None = None,
) -> Value:
    dtype = common_dtype(x, w, offsets, among=FLOATS)
    x, window, shape = checked_convolution(x, w, group, kernel_shape, strides=strides, dilations=dilations, pads=pads)
    require(offset_group > 0 and not x.shape[1] % offset_group, f"{x} does not divide into {offset_group} groups")
    (batch, _, *places), rank, taps = shape, window.rank, dims.product(window.kernel_shape)
    images = batch * offset_group
    offsets = conform(widen(offsets), (batch, offset_group * taps * rank, *places))
    offsets = with_shape(offsets, images, *window.kernel_shape, rank, *places)
    image, *ramps = coordinates((images, *window.kernel_shape, *places), 1 + 2 * rank)
    axes = []
    for axis in range(rank):
        regular = ramps[axis] * window.dilations[axis] + ramps[rank + axis] * window.strides[axis] - window.pads[axis]
        axes.append(_taps(cast(regular, to=offsets.dtype) + select(offsets, 1 + rank, axis), "linear"))
    samples = sum_(
        *_weighted_pixels(with_shape(widen(x), images, x.shape[1] // offset_group, *x.shape[2:]), image, axes)
    )
    if mask is not None:
        samples *= with_shape(widen(conform(mask, (batch, offset_group * taps, *places))), *samples.shape[:-1], 1)
    depth = dims.product(w.shape[1:])
    columns = with_shape(move_axis(samples, -1, 1), batch, group, depth, dims.product(places))
    y = with_shape(with_shape(widen(w), group, w.shape[0] // group, depth) @ columns, *shape)
    return with_bias(cast(y, to=dtype), bias)


@define("RoiAlign", "X, rois, batch_indices -> Y")
def roi_align(
    x: Value,
    regions: Value,
    images: Value,
    *,
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
    coordinate_transformation_mode: str = "half_pixel",
) -> Value:
    """It decomposes only with a `sampling_ratio`. Without one, each region's size decides its number of samples."""
    one_of("mode", mode, "avg", "max")
    one_of("coordinate_transformation_mode", coordinate_transformation_mode, "half_pixel", "output_half_pixel")
    require(x.rank == 4 and images.rank == 1, f"it takes images and a vector of their indices, not {x} and {images}")
    require(0 <= sampling_ratio <= MOST_REGION_SAMPLES, f"sampling_ratio must be from 0 to {MOST_REGION_SAMPLES}")
    common_dtype(images, among=INDEX_TYPES)
    return emit(
        [x, conform(regions, (images.size, 4)), images],
        common_dtype(x, regions, among=FLOATS),
        (images.size, x.shape[1], output_height, output_width),
        mode=mode,
        output_height=output_height,
        output_width=output_width,
        sampling_ratio=sampling_ratio,
        spatial_scale=float(spatial_scale),
        coordinate_transformation_mode=coordinate_transformation_mode,
    )


def _bins(regions: Value, attributes: dict[str, Any]) -> tuple[Value, Value]:
    """Where each region starts and how large its bins are, both as `[regions, (x, y)]`."""
    centered = attributes["coordinate_transformation_mode"] == "half_pixel"
    corners = with_shape(widen(regions), regions.shape[0], 2, 2) * attributes["spatial_scale"] - 0.5 * centered
    start, extent = select(corners, 1, 0), select(corners, 1, 1) - select(corners, 1, 0)
    counts = constant([attributes["output_width"], attributes["output_height"]], start.dtype)
    return start, (extent if centered else maximum(extent, 1)) / counts


@roi_align.decomposes
def _(x: Value, regions: Value, images: Value, *, sampling_ratio: int, **attributes: Any) -> Value | None:
    """The samples lie along `[regions, rows, columns, down, across]`."""
    if not sampling_ratio:
        return None
    starts, bins = _bins(regions, attributes)
    ramps = coordinates((attributes["output_height"], attributes["output_width"], sampling_ratio, sampling_ratio), 4)
    axes = []
    for axis, size in enumerate(x.shape[2:]):
        start, step = (along_axis(select(part, 1, 1 - axis), 0, 5) for part in (starts, bins))
        index, sample = (cast(ramp, to=start.dtype) for ramp in ramps[axis::2])
        position = start + index * step + (sample + 0.5) * step / sampling_ratio
        axes.append(_taps(where((position < -1) | (position > size), -2, clip(position, 0, size - 1)), "linear"))
    corners = _weighted_pixels(widen(x), along_axis(gather(iota(length=x.shape[0]), images), 0, 5), axes)
    if attributes["mode"] == "avg":
        y = reduce_mean(sum_(*corners), axes=(3, 4), keepdims=0)
    else:
        y = reduce_max(maximum(*corners), axes=(3, 4), keepdims=0)
    return cast(transpose(y, perm=(0, 3, 1, 2)), to=x.dtype)


@roi_align.computes
def _(x: Array, regions: Array, images: Array, *, sampling_ratio: int, **attributes: Any) -> Array:
    starts, bins = evaluated(lambda regions: _bins(regions, attributes), regions)
    counts = np.full(bins.shape, sampling_ratio) if sampling_ratio else np.ceil(bins)
    require((counts <= MOST_REGION_SAMPLES).all(), f"a region's bins span more than {MOST_REGION_SAMPLES} pixels")
    check_indices(images, len(x))
    y = np.zeros((len(regions), x.shape[1], attributes["output_height"], attributes["output_width"]), x.dtype)
    for region in np.flatnonzero((counts > 0).all(1)):
        (across, columns), (down, rows) = (
            _sample_weights(starts[region, n], bins[region, n], y.shape[3 - n], int(counts[region, n]), x.shape[3 - n])
            for n in range(2)
        )
        patch = x[images[region], :, rows, columns].astype(bins.dtype, copy=False)
        if attributes["mode"] == "avg":
            y[region] = down.sum(0).mean(1) @ patch @ across.sum(0).mean(1).T
        else:  # ONNX takes the largest of the weighted corners, and not of their sums
            y[region] = np.einsum("aish,chw,bjtw->cijabst", down, patch, across, optimize=True).max((3, 4, 5, 6))
    return y


def _sample_weights(start: Any, step: Any, bins: int, samples: int, size: int) -> tuple[Array, slice]:
    """`[corners, bins, samples, pixels]` along one axis, and which pixels those are."""
    index, sample = np.arange(bins, dtype=start.dtype)[:, None], np.arange(samples, dtype=start.dtype)
    position = start + index * step + (sample + 0.5) * step / samples
    inside, position = (position >= -1) & (position <= size), np.clip(position, 0, size - 1)
    low = np.floor(position)
    pixels = np.arange(int(low.min()), min(int(low.max()) + 2, size))
    weights = np.stack([low + 1 - position, position - low]) * inside
    return weights[..., None] * (np.stack([low, low + 1])[..., None] == pixels), slice(pixels[0], pixels[-1] + 1)


@define("MaxRoiPool", "X, rois -> Y")
def max_roi_pool(x: Value, regions: Value, *, pooled_shape: Sequence[int], spatial_scale: float = 1.0) -> Value:
    require(
        x.rank == 4 and len(pooled_shape) == regions.rank == 2, f"it takes images and regions, not {x} and {regions}"
    )
    inputs, shape = [x, conform(regions, (regions.shape[0], 5))], (regions.shape[0], x.shape[1], *pooled_shape)
    dtype = common_dtype(x, regions, among=NUMBERS)
    return emit(inputs, dtype, shape, pooled_shape=tuple(pooled_shape), spatial_scale=float(spatial_scale))


@max_roi_pool.computes
def _(x: Array, regions: Array, *, pooled_shape: tuple[int, int], spatial_scale: float) -> Array:
    def spans(first: float, last: float, count: int) -> list[slice]:
        start, end = (int(edge * spatial_scale + np.copysign(0.5, edge)) for edge in (first, last))
        size = max(end - start + 1, 1)
        edges = [(start + n * size // count, start + dims.ceil_divide((n + 1) * size, count)) for n in range(count)]
        return [slice(max(low, 0), max(high, 0)) for low, high in edges]

    check_indices(regions[:, 0].astype(INT64), len(x))
    y = np.zeros((len(regions), x.shape[1], *pooled_shape), x.dtype)
    for index, (image, left, top, right, bottom) in enumerate(regions.tolist()):
        down, across = spans(top, bottom, pooled_shape[0]), spans(left, right, pooled_shape[1])
        for row, column in np.ndindex(pooled_shape):
            if (patch := x[int(image), :, down[row], across[column]]).size:
                y[index, :, row, column] = patch.max((1, 2))
    return y
