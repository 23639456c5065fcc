"""The attention that backends see. ONNX's Attention and exporters' spellings both come down to it."""

import math

from opdock.definitions.checks import broadcast_shape, common_dtype, one_of, replaced, require
from opdock.definitions.creation import full
from opdock.definitions.movement import concat, coordinates, gather, pad
from opdock.definitions.normalization import softmax
from opdock.definitions.pointwise import is_nan, widen
from opdock.definitions.primitives import cast, equal, tanh, where
from opdock.definitions.reductions import reduce_max
from opdock.definitions.views import along_axis, broadcast_to, conform, flip, move_axis, narrow, unsqueeze, with_shape
from opdock.ir import dims
from opdock.ir.dims import Dim, Shape
from opdock.ir.dtypes import BOOL, FLOAT32, FLOAT64, FLOATS, INT64, DType
from opdock.ir.graph import Value, constant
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


def split_heads(x: Value, heads: Dim) -> Value:
    """From `[batch, tokens, heads * depth]` to `[batch, heads, tokens, depth]`."""
    return move_axis(with_shape(x, *x.shape[:2], heads, x.shape[2] // heads), 2, 1)


def merge_heads(x: Value) -> Value:
    return with_shape(move_axis(x, 1, 2), x.shape[0], x.shape[2], x.shape[1] * x.shape[3])


def grouped_attention(q: Value, k: Value, v: Value, mask: Value | None, *, scale: float) -> Value:
    """On `[batch, heads, tokens, depth]`, where groups of query heads share a head of K and V without copying it."""
    if dims.assume_equal(q.shape[1], k.shape[1]):
        return dot_product_attention(q, k, v, mask, scale=scale)
    parts = [None if part is None else _in_groups(part, k.shape[1]) for part in (q, k, v, mask)]
    return with_shape(dot_product_attention(*parts, scale=scale), *q.shape[:3], v.shape[3])


def _in_groups(x: Value, groups: Dim) -> Value:
    shape = (*[1] * (4 - x.rank), *x.shape)
    return with_shape(x, *replaced(shape, 1, *((1, 1) if shape[1] == 1 else (groups, shape[1] // groups))))


@define(
    "Attention",
    "Q, K, V, attn_mask?, past_key?, past_value?, nonpad_kv_seqlen?"
    " -> Y, present_key?, present_value?, qk_matmul_output?",
)
def attention(
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None = None,
    past_k: Value | None = None,
    past_v: Value | None = None,
    lengths: Value | None = None,
    *,
    is_causal: int = 0,
    scale: float | None = None,
    q_num_heads: int | None = None,
    kv_num_heads: int | None = None,
    softcap: float = 0.0,
    softmax_precision: DType | None = None,
    qk_matmul_output_mode: int = 0,
    left_window_size: int = -1,
    right_window_size: int = -1,
    output_count: int = 1,
) -> Value | tuple[Value, ...]:
    require(q.rank == k.rank == v.rank in (3, 4), f"Q, K and V must all have 3 or 4 axes, but are {q}, {k} and {v}")
    require((past_k is None) == (past_v is None), "past_key and past_value go together")
    one_of("qk_matmul_output_mode", qk_matmul_output_mode, 0, 1, 2, 3)
    dtype, merged, new_keys = common_dtype(q, k, among=FLOATS), q.rank == 3, k.shape[-2]
    if merged:
        require(q_num_heads and kv_num_heads, "inputs with three axes need q_num_heads and kv_num_heads")
        q, k, v = split_heads(q, q_num_heads or 1), split_heads(k, kv_num_heads or 1), split_heads(v, kv_num_heads or 1)
    if past_k is not None and past_v is not None:
        k, v = concat(past_k, k, axis=2), concat(past_v, v, axis=2)
    present, shape = (k, v), (*q.shape[:3], k.shape[2])
    scale = int(q.shape[3]) ** -0.5 if scale is None else scale
    stated = {dtype, v.dtype, softmax_precision}
    if FLOAT64 in stated or v.dtype != dtype:
        q, k, v = (cast(part, to=FLOAT64 if FLOAT64 in stated else FLOAT32) for part in (q, k, v))
    reach = left_window_size, 0 if is_causal else right_window_size
    bias = _bias(mask, _visible(shape, k.shape[2] - new_keys, lengths, *reach), shape, q.dtype)
    # A query that sees no key gives zeros. The mask alone says so, and a NaN in the inputs still shows.
    can_blind = mask is not None or lengths is not None or left_window_size >= 0
    blind = equal(reduce_max(bias, axes=-1), -math.inf) if bias is not None and can_blind else full((), False, BOOL)
    stages = _stages(q, k, bias, blind, scale, softcap) if softcap or output_count == 4 else []
    if softcap:
        y = with_shape(_in_groups(stages[3], k.shape[1]) @ _in_groups(widen(v), k.shape[1]), *shape[:3], v.shape[3])
    else:
        y = grouped_attention(q, k, v, bias, scale=scale)
    y = cast(where(blind, 0, y), to=dtype)
    y = merge_heads(y) if merged else y
    if output_count == 1:
        return y
    return y, *present, *([cast(stages[qk_matmul_output_mode], to=dtype)] if stages else [])


def _visible(shape: Shape, past: Dim, lengths: Value | None, left: int, right: int) -> list[Value]:
    """The conditions under which a query sees a key. A negative reach to either side is no limit."""
    (queries, keys), conditions = coordinates(shape[2:], 2), []
    if lengths is None:
        queries += past
    else:
        lengths = along_axis(cast(conform(lengths, shape[:1]), to=INT64), 0, 4)
        queries += lengths - shape[2]
        conditions.append(keys < lengths)
    if left >= 0:
        conditions.append(queries - keys - 1 < left)
    if right >= 0:
        conditions.append(keys - queries - 1 < right)
    return conditions


def _bias(mask: Value | None, conditions: list[Value], shape: Shape, dtype: DType) -> Value | None:
    """What to add to the scores. Keys past the end of the mask are hidden."""
    bias = None
    if mask is not None:
        bias = where(mask, full((), 0, dtype), -math.inf) if mask.dtype == BOOL else cast(mask, to=dtype)
        if bias.rank and not dims.assume_equal(bias.shape[-1], shape[3]):
            require(dims.assume_at_most(bias.shape[-1], shape[3]), f"the mask {mask} covers more than {shape[3]} keys")
            bias = pad(bias, pads=(0, shape[3] - bias.shape[-1]), constant_value=-math.inf, axes=[-1])
        bias = conform(with_shape(bias, *[1] * (2 - bias.rank), *bias.shape), shape, broadcasting=True)
    for condition in conditions:
        bias = where(condition, full((), 0, dtype) if bias is None else bias, -math.inf)
    return bias


def _stages(q: Value, k: Value, bias: Value | None, blind: Value, scale: float, softcap: float) -> list[Value]:
    """The scores: scaled, capped, masked, and as weights."""
    products = _in_groups(widen(q), k.shape[1]) @ move_axis(_in_groups(widen(k), k.shape[1]), -1, -2)
    scaled = with_shape(products, *q.shape[:3], k.shape[2]) * scale
    capped = tanh(scaled / softcap) * softcap if softcap else scaled
    masked = capped if bias is None else capped + widen(bias)
    return [scaled, capped, masked, where(blind, 0, softmax(masked))]


@define("RotaryEmbedding", "X, cos_cache, sin_cache, position_ids? -> Y")
def rotary_embedding(
    x: Value,
    cosines: Value,
    sines: Value,
    positions: Value | None = None,
    *,
    interleaved: int = 0,
    rotary_embedding_dim: int = 0,
    num_heads: int = 0,
) -> Value:
    require(x.rank == 4 or (x.rank == 3 and num_heads > 0), f"{x} must have four axes, or three and num_heads")
    heads = x if x.rank == 4 else split_heads(x, num_heads)
    (batch, _, tokens, depth), dtype = heads.shape, common_dtype(x, cosines, sines, among=FLOATS)
    half = (rotary_embedding_dim or depth) // 2

    def per_token(cache: Value) -> Value:
        cache = conform(
            cache if positions is None else gather(cache, positions), (batch, tokens, half), broadcasting=True
        )
        return with_shape(widen(cache), *cache.shape[:-2], 1, *cache.shape[-2:])

    # The two members of each pair lie along one axis, so that a flipped view holds every element's partner.
    axis, cosines, sines = 4 if interleaved else 3, per_token(cosines), per_token(sines)
    pairs = with_shape(narrow(heads, 3, 0, 2 * half), *heads.shape[:3], *((half, 2) if interleaved else (2, half)))
    cosines, sines = (unsqueeze(angle, axes=axis - 5) for angle in (cosines, sines))
    signs = along_axis(constant([-1, 1], sines.dtype), axis, 5)
    turned = cast(widen(pairs) * cosines + widen(flip(pairs, axis)) * (sines * signs), to=dtype)
    y = with_shape(turned, *heads.shape[:3], 2 * half)
    if not dims.assume_equal(depth, 2 * half):
        y = concat(y, narrow(heads, 3, 2 * half, depth - 2 * half), axis=3)
    return y if x.rank == 4 else merge_heads(y)
