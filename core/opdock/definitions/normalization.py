"""Softmax and normalisation. Backends see Softmax and Normalize, both along the last axis."""

from opdock.definitions.checks import checked_axis, common_dtype, require
from opdock.definitions.pointwise import rsqrt, widen
from opdock.definitions.primitives import cast, exp, log, sqrt
from opdock.definitions.reductions import reduce_max, reduce_mean, reduce_sum
from opdock.definitions.views import along_axis, conform, move_axis, with_shape
from opdock.ir import dims
from opdock.ir.dtypes import FLOATS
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
    shifted = widen(x) - reduce_max(widen(x), axes=axis)
    return cast(shifted - log(reduce_sum(exp(shifted), axes=axis)), to=x.dtype)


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
    mean = reduce_mean(widen(x), axes=range(axis, x.rank))
    spread = widen(x) - mean
    return y, mean, rsqrt(reduce_mean(spread * spread, axes=range(axis, x.rank)) + epsilon)


@define("RMSNormalization", "X, scale -> Y")
def rms_normalization(x: Value, gain: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1) -> Value:
    y = _normalize_from(x, checked_axis(axis, x.rank), epsilon, centered=False)
    return cast(_affine(y, gain, None), to=gain.dtype)


@define("InstanceNormalization", "input, scale, B -> output")
def instance_normalization(x: Value, gain: Value, bias: Value, *, epsilon: float = 1e-5) -> Value:
    require(x.rank > 2, f"{x} has no spatial axes after its batch and channels")
    return cast(_affine(_normalize_from(x, 2, epsilon), _per_channel(x, gain), _per_channel(x, bias)), to=x.dtype)


@define("BatchNormalization", "X, scale, B, input_mean, input_var -> Y")
def batch_normalization(
    x: Value, gain: Value, bias: Value, mean: Value, variance: Value, *, epsilon: float = 1e-5, momentum: float = 0.9
) -> Value:
    wide = widen(x)
    gain, bias, mean, variance = (cast(_per_channel(x, part), to=wide.dtype) for part in (gain, bias, mean, variance))
    return cast(_affine(wide - mean, gain / sqrt(variance + epsilon), bias), to=x.dtype)
