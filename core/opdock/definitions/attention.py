"""The attention that backends see. ONNX's Attention and exporters' spellings both come down to it."""

from opdock.definitions.checks import broadcast_shape, common_dtype, require
from opdock.definitions.normalization import softmax
from opdock.definitions.pointwise import is_nan, widen
from opdock.definitions.primitives import cast, where
from opdock.definitions.views import broadcast_to, conform, move_axis
from opdock.ir.dtypes import FLOATS
from opdock.ir.graph import Value
from opdock.ir.operator import define, emit


@define("DotProductAttention", "Q, K, V, mask? -> Y")
def dot_product_attention(
    q: Value, k: Value, v: Value, mask: Value | None = None, *, scale: float, nan_as_zero: bool = False
) -> Value:
    """`softmax(scale * q @ k.T + mask) @ v`.

    A node has `[*batch, queries, depth]`, `[*batch, keys, depth]`, `[*batch, keys, width]` and perhaps a mask that
    broadcasts to `[*batch, queries, keys]`. With `nan_as_zero`, a query whose weights are NaN, as when every key is
    masked with minus infinity, has weights of zero.
    """
    masks = [] if mask is None else [mask]
    dtype = common_dtype(q, k, v, *masks, among=FLOATS)
    require(min(q.rank, k.rank, v.rank) >= 2, "Q, K and V must have at least two axes")
    batch = broadcast_shape(*(part.shape[:-2] for part in (q, k, v, *masks)))
    (queries, depth), keys, width = q.shape[-2:], k.shape[-2], v.shape[-1]
    inputs = [
        broadcast_to(conform(part, (*part.shape[:-2], *matrix)), (*batch, *matrix))
        for part, matrix in ((q, (queries, depth)), (k, (keys, depth)), (v, (keys, width)))
    ]
    inputs += [conform(part, (*batch, queries, keys), broadcasting=True) for part in masks]
    return emit(inputs, dtype, (*batch, queries, width), scale=float(scale), nan_as_zero=nan_as_zero)


@dot_product_attention.decomposes
def _(q: Value, k: Value, v: Value, mask: Value | None = None, *, scale: float, nan_as_zero: bool) -> Value:
    scores = (widen(q) @ move_axis(widen(k), -1, -2)) * scale
    weights = softmax(scores if mask is None else scores + widen(mask))
    return cast((where(is_nan(weights), 0, weights) if nan_as_zero else weights) @ widen(v), to=q.dtype)
