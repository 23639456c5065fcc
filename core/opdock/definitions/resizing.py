"""Resize, one axis at a time. The host tabulates which inputs each output reads, so all backends break ties alike."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from opdock.definitions.checks import checked_axes, checked_axis, common_dtype, one_of, replaced, require
from opdock.definitions.creation import full, table
from opdock.definitions.movement import gather
from opdock.definitions.pointwise import clip, sum_
from opdock.definitions.primitives import cast, round_, where
from opdock.definitions.reductions import reduce_sum
from opdock.definitions.views import along_axis, broadcast_to, conform, select, with_shape
from opdock.ir import dims
from opdock.ir.dims import Dim, Shape
from opdock.ir.dtypes import BOOL, FLOAT32, FLOAT64, FLOATS, INT32, NUMBERS, Array, DType
from opdock.ir.graph import Value
from opdock.ir.operator import define, emit

_CENTERED = ("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel")
_CROPPING = "tf_crop_and_resize"
_MOST_UNROLLED_TAPS = 4
LONGEST_AXIS = 1 << 30  # the tables hold int32
_ROUNDINGS: dict[str, Callable[[Array], Any]] = {
    "round_prefer_floor": lambda position: np.ceil(position - 0.5),
    "round_prefer_ceil": lambda position: np.floor(position + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


class Sampling(NamedTuple):
    """How one axis is resized. A `scale` of 0 stands for exactly `length / size`."""

    size: Any  # a `Dim` while planning, and an int in a table's function
    length: Any
    scale: float
    transformation: str
    start: float
    end: float

    def positions(self) -> Any:
        """Where each output lies in the input."""
        size, length, scale, transformation, start, end = self
        outputs = np.arange(length, dtype=FLOAT64)

        def unscaled(position: Array) -> Array:
            # Rounding the quotient as the scale was rounded makes 1 / float32(1 / 3) a whole 3.
            return (position / scale).astype(FLOAT32).astype(FLOAT64) if scale else position * size / length

        if transformation == _CROPPING and length == 1:
            return outputs + (start + end) / 2 * (size - 1)
        if transformation in (_CROPPING, "align_corners"):
            return outputs * (end - start) * (size - 1) / max(length - 1, 1) + start * (size - 1)
        if transformation == "asymmetric" or (transformation == "pytorch_half_pixel" and length == 1):
            return unscaled(outputs)
        if transformation == "tf_half_pixel_for_nn":
            return unscaled(outputs + 0.5)
        margin = (size - unscaled(np.array(length))) / 2 if transformation == "half_pixel_symmetric" else 0
        return unscaled(outputs + 0.5) - 0.5 + margin

    def taps(self, count: int) -> Array:
        """`[count, length]`: the inputs nearest to each output, which may lie outside the tensor."""
        taps: Array = np.floor(self.positions()) + np.arange(1 - count // 2, 1 + count // 2)[:, None]
        return taps


@table("NearestIndices")
def _nearest_indices(sampling: tuple[Any, ...], rounding: str) -> Array:
    return np.asarray(_ROUNDINGS[rounding](Sampling(*sampling).positions()))


@table("TapIndices")
def _tap_indices(sampling: tuple[Any, ...], count: int) -> Array:
    return Sampling(*sampling).taps(count)


@table("TapWeights")
def _tap_weights(sampling: tuple[Any, ...], count: int, cubic: float | None, antialias: int, inside: int) -> Array:
    axis = Sampling(*sampling)
    taps = axis.taps(count)
    distance = np.abs(taps - axis.positions()) * (min(axis.scale or axis.length / axis.size, 1) if antialias else 1)
    if cubic is None:
        weights = np.maximum(1 - distance, 0)
    else:
        near = ((cubic + 2) * distance - cubic - 3) * distance**2 + 1
        weights = np.where(distance < 1, near, cubic * (distance - 1) * np.minimum(distance - 2, 0) ** 2)
    if inside:
        weights *= (taps >= 0) & (taps < axis.size)
    return np.asarray(weights / weights.sum(0))


@table("Extrapolated")
def _extrapolated(sampling: tuple[Any, ...]) -> Array:
    axis = Sampling(*sampling)
    return np.asarray((axis.positions() < 0) | (axis.positions() > axis.size - 1))


@define("Resize", "X, roi?!, scales?!, sizes?! -> Y")
def resize(
    x: Value,
    *,
    roi: Sequence[float] = (),
    scales: Sequence[float] = (),
    sizes: Shape = (),
    mode: str = "nearest",
    axes: Sequence[int] | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    keep_aspect_ratio_policy: str = "stretch",
    cubic_coeff_a: float = -0.75,
    antialias: int = 0,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
) -> Value:
    transformation, axes = coordinate_transformation_mode, checked_axes(axes or range(x.rank), x.rank)
    one_of("mode", mode, "nearest", "linear", "cubic")
    one_of("nearest_mode", nearest_mode, *_ROUNDINGS)
    known = (*_CENTERED, "asymmetric", "align_corners", "tf_half_pixel_for_nn", _CROPPING)
    one_of("coordinate_transformation_mode", transformation, *known)
    roi = roi if transformation == _CROPPING and len(roi) else [0.0] * len(axes) + [1.0] * len(axes)
    require(len(roi) == 2 * len(axes), f"roi must have {2 * len(axes)} numbers, not {len(roi)}")
    targets = _targets([x.shape[axis] for axis in axes], scales, sizes, keep_aspect_ratio_policy)
    samplings = {
        axis: Sampling(x.shape[axis], length, scale, transformation, float(roi[n]), float(roi[len(axes) + n]))
        for n, (axis, (length, scale)) in enumerate(zip(axes, targets, strict=True))
    }
    shape = tuple(samplings[axis].length if axis in axes else size for axis, size in enumerate(x.shape))
    if 0 in shape:
        return full(shape, 0, x.dtype)
    require(0 not in x.shape, f"{x} has no elements to resize")
    require(all(dims.assume_at_most(x.shape[axis], LONGEST_AXIS) for axis in axes), f"{x} has too long an axis")
    samplings = {axis: sampling for axis, sampling in samplings.items() if not _is_identity(sampling)}
    # Shrinking goes from the outermost axis in and growing the other way, so single elements are picked the least.
    growing = [axis for axis, to in samplings.items() if dims.typical(to.length) > dims.typical(to.size)]
    order = sorted(samplings, key=lambda axis: (1, -axis) if axis in growing else (0, axis))
    if mode == "nearest":
        y = _nearest(x, {axis: samplings[axis] for axis in order}, nearest_mode)
    else:
        y = cast(x, to=_interpolation_dtype(common_dtype(x, among=NUMBERS)))
        for axis in order:
            cubic = float(cubic_coeff_a) if mode == "cubic" else None
            y = _interpolate(y, axis, samplings[axis], cubic, antialias, exclude_outside)
        y = cast(y if x.dtype in FLOATS else round_(y), to=x.dtype)
    for axis in order if transformation == _CROPPING else ():
        outside = _extrapolated(BOOL, shape[axis : axis + 1], tuple(samplings[axis]))
        y = where(along_axis(outside, axis, x.rank), cast(full((), extrapolation_value, FLOAT32), to=y.dtype), y)
    return y


def _targets(shape: list[Dim], scales: Sequence[float], sizes: Shape, policy: str) -> list[tuple[Dim, float]]:
    """The new length and the scale of each axis."""
    one_of("keep_aspect_ratio_policy", policy, "stretch", "not_larger", "not_smaller")
    require(sorted([len(scales), len(sizes)]) == [0, len(shape)], f"give either {len(shape)} scales or as many sizes")
    if len(scales):
        require(all(0 < scale < math.inf for scale in scales), f"the scales {list(scales)} must be positive")
        return [(_scaled(size, float(scale)), float(scale)) for size, scale in zip(shape, scales, strict=True)]
    if policy == "stretch":
        return [(length, 0) for length in sizes]
    ratios = [int(length) / int(size) for length, size in zip(sizes, shape, strict=True)]
    scale = min(ratios) if policy == "not_larger" else max(ratios)
    return [(int(int(size) * scale + 0.5), scale) for size in shape]


def _scaled(size: Dim, scale: float) -> Dim:
    if scale.is_integer():
        return size * int(scale)
    return dims.derive(scaled_length, size, *scale.as_integer_ratio())


def scaled_length(size: int, numerator: int, denominator: int) -> int:
    """In float32, as the scale is: 10 elements at a scale of 0.7 become 7."""
    return int(np.float32(size * numerator / denominator))


def _is_identity(axis: Sampling) -> bool:
    shifts = axis.transformation == "tf_half_pixel_for_nn" or (axis.start, axis.end) != (0, 1)
    return bool(axis.length == axis.size and axis.scale in (0, 1) and not shifts)


def _repeats(axis: Sampling, rounding: str) -> int | None:
    """The factor, if the nearest neighbours are just each input that many times over."""
    factor = axis.length // axis.size
    if not isinstance(factor, int) or factor * axis.size != axis.length or axis.scale not in (0, factor):
        return None
    repeats = axis.transformation in _CENTERED and rounding.startswith("round")
    repeats |= axis.transformation in ("asymmetric", "tf_half_pixel_for_nn") and rounding == "floor"
    repeats |= axis.transformation == "asymmetric" and rounding == "round_prefer_floor" and factor == 2
    return factor if repeats else None


def _nearest(x: Value, samplings: dict[int, Sampling], rounding: str) -> Value:
    factors = [1] * x.rank
    for axis, sampling in samplings.items():
        if factor := _repeats(sampling, rounding):
            factors[axis] = factor
        else:
            x = resample(x, _nearest_indices(INT32, (1, sampling.length), tuple(sampling), rounding), axis=axis)
    if max(factors, default=1) == 1:
        return x
    pairs = list(zip(x.shape, factors, strict=True))
    spaced = with_shape(x, *(size for length in x.shape for size in (length, 1)))
    copies = broadcast_to(spaced, tuple(size for pair in pairs for size in pair))
    return with_shape(copies, *(size * factor for size, factor in pairs))


def _interpolation_dtype(dtype: DType) -> DType:
    return FLOAT64 if dtype.itemsize == 8 or (dtype.itemsize == 4 and dtype not in FLOATS) else FLOAT32


def _interpolate(x: Value, axis: int, sampling: Sampling, cubic: float | None, antialias: int, inside: int) -> Value:
    radius: Dim = 1 if cubic is None else 2
    if antialias:
        numerator, denominator = sampling.scale.as_integer_ratio() if sampling.scale else sampling[1::-1]
        radius = dims.maximum(dims.ceil_divide(radius * denominator, numerator), radius)
    count, length = 2 * radius, sampling.length
    indices = _tap_indices(INT32, (count, length), tuple(sampling), count)
    weights = _tap_weights(x.dtype, (count, length), tuple(sampling), count, cubic, antialias, inside)
    return resample(x, indices, weights, axis=axis)


@define("Resample", "X, indices, weights? -> Y")
def resample(x: Value, indices: Value, weights: Value | None = None, *, axis: int) -> Value:
    """Along one axis, `y[n]` is the sum over `tap` of `weights[tap, n] * x[indices[tap, n]]`.

    The indices are int32, and are clamped into the axis. Without weights there is one tap, which is copied.
    """
    common_dtype(indices, among=[INT32])
    (taps, length), axis = indices.shape, checked_axis(axis, x.rank)
    require(0 not in (*x.shape, taps) and (weights is not None or taps == 1), f"{indices} does not fit {x}")
    factors = [] if weights is None else [conform(weights, indices.shape)]
    dtype = common_dtype(x, *factors, among=[FLOAT32, FLOAT64] if factors else None)
    return emit([x, indices, *factors], dtype, replaced(x.shape, axis, length), axis=axis)


@resample.decomposes
def _(x: Value, indices: Value, weights: Value | None = None, *, axis: int) -> Value:
    count, indices = indices.shape[0], clip(indices, 0, x.shape[axis] - 1)
    if weights is None:
        return gather(x, select(indices, 0, 0), axis=axis)
    taps, weights = gather(x, indices, axis=axis), with_shape(weights, *weights.shape, *[1] * (x.rank - axis - 1))
    if isinstance(count, int) and count <= _MOST_UNROLLED_TAPS:
        return sum_(*(select(taps, axis, tap) * select(weights, 0, tap) for tap in range(count)))
    return reduce_sum(taps * weights, axes=axis, keepdims=0)
