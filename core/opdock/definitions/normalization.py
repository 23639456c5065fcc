"""Softmax and normalisation. Backends see Softmax, LogSoftmax and Normalize, all along the last axis."""

from collections.abc import Sequence

from opdock.definitions.checks import checked_axis, common_dtype, require
from opdock.definitions.pointwise import log1p, rsqrt, widen
from opdock.definitions.pooling import lp_norm, sum_pool
from opdock.definitions.primitives import cast, equal, exp, pow_, sqrt, where
from opdock.definitions.reductions import reduce_max, reduce_mean, reduce_sum
from opdock.definitions.views import along_axis, conform, move_axis, with_shape
from opdock.ir import dims
from opdock.ir.dtypes import FLOAT32, FLOATS
from opdock.ir.graph import Value
from opdock.ir.operator import define, emit


@define("Softmax", "input -> output")
def softmax(x: Value, *, axis: int = -1) -> Value:
    rows = move_axis(x, checked_axis(axis, x.rank), -1)
    return move_axis(emit([rows], common_dtype(x, among=FLOATS), rows.shape), -1, axis)


@softmax.decomposes
def _(x: Value) -> Value:
    powers = exp(widen(x) - reduce_max(widen(x), axes=-1))
    return cast(powers / reduce_sum(powers, axes=-1), to=x.dtype)


@define("LogSoftmax", "input -> output")
def log_softmax(x: Value, *, axis: int = -1) -> Value:
    rows = move_axis(x, checked_axis(axis, x.rank), -1)
    return move_axis(emit([rows], common_dtype(x, among=FLOATS), rows.shape), -1, axis)


@log_softmax.decomposes
def _(x: Value) -> Value:
    """The largest element's own 1 stays out of the sum, where it would swallow the rest of a confident row."""
    shifted = widen(x) - reduce_max(widen(x), axes=-1)
    largest = equal(shifted, 0)
    ties = reduce_sum(cast(largest, to=shifted.dtype), axes=-1) - 1
    return cast(shifted - log1p(reduce_sum(where(largest, 0, exp(shifted)), axes=-1) + ties), to=x.dtype)


@define("Normalize", "X -> Y")
def normalize(x: Value, *, epsilon: float, centered: bool) -> Value:
    """Each row, less its mean if `centered`, over the root of its mean square plus `epsilon`."""
    return emit([x], common_dtype(x, among=FLOATS), x.shape, epsilon=float(epsilon), centered=centered)


@normalize.decomposes
def _(x: Value, *, epsilon: float, centered: bool) -> Value:
    spread = widen(x) - reduce_mean(widen(x), axes=-1) if centered else widen(x)
    return cast(spread / sqrt(reduce_mean(spread * spread, axes=-1) + epsilon), to=x.dtype)


def _normalize_from(x: Value, axis: int, epsilon: float, *, centered: bool = True) -> Value:
    rows = with_shape(widen(x), *x.shape[:axis], dims.product(x.shape[axis:]))
    return with_shape(normalize(rows, epsilon=epsilon, centered=centered), *x.shape)


def _affine(y: Value, gain: Value, bias: Value | None) -> Value:
    y = y * cast(conform(gain, y.shape, broadcasting=True), to=y.dtype)
    return y if bias is None else y + cast(conform(bias, y.shape, broadcasting=True), to=y.dtype)


def _per_channel(x: Value, vector: Value) -> Value:
    return along_axis(conform(vector, x.shape[1:2] or (1,)), 1, max(x.rank, 2))


@define("LayerNormalization", "X, Scale, B? -> Y, Mean?, InvStdDev?")
def layer_normalization(
    x: Value,
    gain: Value,
    bias: Value | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    output_count: int = 1,
) -> Value | tuple[Value, ...]:
    axis = checked_axis(axis, x.rank)
    y = cast(_affine(_normalize_from(x, axis, epsilon), gain, bias), to=x.dtype)
    if output_count == 1:
        return y
    mean, variance = _moments(widen(x), range(axis, x.rank))
    return y, cast(mean, to=FLOAT32), cast(rsqrt(variance + epsilon), to=FLOAT32)


@define("RMSNormalization", "X, scale -> Y")
def rms_normalization(x: Value, gain: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1) -> Value:
    y = _normalize_from(x, checked_axis(axis, x.rank), epsilon, centered=False)
    return cast(_affine(y, gain, None), to=gain.dtype)


@define("InstanceNormalization", "input, scale, B -> output")
def instance_normalization(x: Value, gain: Value, bias: Value, *, epsilon: float = 1e-5) -> Value:
    require(x.rank > 2, f"{x} has no spatial axes after its batch and channels")
    return cast(_affine(_normalize_from(x, 2, epsilon), _per_channel(x, gain), _per_channel(x, bias)), to=x.dtype)


@define("GroupNormalization", "X, scale, bias -> Y")
def group_normalization(
    x: Value, gain: Value, bias: Value, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Value:
    require(x.rank > 1 and num_groups > 0 and not x.shape[1] % num_groups, f"{x} has no {num_groups} equal groups")
    groups = with_shape(x, x.shape[0], num_groups, x.shape[1] // num_groups, *x.shape[2:])
    y = with_shape(_normalize_from(groups, 2, epsilon), *x.shape)
    return cast(_affine(y, _per_channel(x, gain), _per_channel(x, bias)), to=x.dtype)


def _moments(x: Value, axes: Sequence[int]) -> tuple[Value, Value]:
    """The mean and the variance. The second pass keeps a large mean from cancelling the spread."""
    mean = reduce_mean(x, axes=axes)
    return mean, reduce_mean((x - mean) * (x - mean), axes=axes)


@define("BatchNormalization", "X, scale, B, input_mean, input_var -> Y, running_mean?, running_var?")
def batch_normalization(
    x: Value,
    gain: Value,
    bias: Value,
    mean: Value,
    variance: Value,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
) -> Value | tuple[Value, ...]:
    wide, stored = widen(x), (mean, variance)
    gain, bias, mean, variance = (cast(_per_channel(x, part), to=wide.dtype) for part in (gain, bias, *stored))
    if training_mode:
        mean, variance = _moments(wide, [0, *range(2, x.rank)])
    y = cast(_affine(wide - mean, gain / sqrt(variance + epsilon), bias), to=x.dtype)
    if not training_mode:
        return y
    running = (
        cast(cast(old, to=wide.dtype) * momentum + with_shape(new, *old.shape) * (1 - momentum), to=old.dtype)
        for old, new in zip(stored, (mean, variance), strict=True)
    )
    return y, *running


@define("MeanVarianceNormalization", "X -> Y")
def mean_variance_normalization(x: Value, *, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9) -> Value:
    mean, variance = _moments(widen(x), axes)
    return cast((widen(x) - mean) / (sqrt(variance) + epsilon), to=common_dtype(x, among=FLOATS))


@define("LpNormalization", "input -> output")
def lp_normalization(x: Value, *, axis: int = -1, p: int = 2) -> Value:
    norm = lp_norm(x, p, lambda powers: reduce_sum(powers, axes=axis))
    return cast(where(equal(norm, 0), 0, widen(x) / norm), to=x.dtype)


@define("LRN", "X -> Y")
def lrn(x: Value, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0) -> Value:
    require(x.rank > 1 and size > 0, f"it takes a tensor with channels and a positive size, not {x} and {size}")
    dtype, x = common_dtype(x, among=FLOATS), widen(x)
    squares = with_shape(x * x, x.shape[0], 1, x.shape[1], dims.product(x.shape[2:]))
    pads = ((size - 1) // 2, 0, size // 2, 0)
    total = with_shape(sum_pool(squares, kernel_shape=(size, 1), strides=(1, 1), dilations=(1, 1), pads=pads), *x.shape)
    return cast(x / pow_(total * (alpha / size) + bias, beta), to=dtype)
