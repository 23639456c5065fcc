"""ONNX Runtime's attention operators. Heads are `[batch, heads, tokens, depth]` throughout."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from opdock.definitions.attention import attention, grouped_attention, merge_heads, rotary_embedding, split_heads
from opdock.definitions.checks import replaced, require
from opdock.definitions.creation import full, iota
from opdock.definitions.microsoft.layers import biased
from opdock.definitions.microsoft.quantized import matmul_integer_to_float
from opdock.definitions.movement import concat, coordinates, gather, gather_points, pad
from opdock.definitions.normalization import rms_normalization
from opdock.definitions.pointwise import not_
from opdock.definitions.primitives import cast, equal, maximum, minimum, where
from opdock.definitions.views import (
    along_axis,
    conform,
    move_axis,
    narrow,
    split,
    squeeze,
    unsqueeze,
    with_shape,
)
from opdock.errors import UnsupportedError
from opdock.ir import dims
from opdock.ir.dims import Dim, Shape
from opdock.ir.dtypes import FLOAT16, INT64, DType
from opdock.ir.graph import Value
from opdock.ir.operator import define

_FILTERED = -10000.0


def _refuse(**features: object) -> None:
    for name, given in features.items():
        if given:
            raise UnsupportedError(f"opdock does not support its {name}")


def _parts(x: Value, axis: int, count: int) -> list[Value]:
    return [squeeze(part, axes=[axis]) for part in split(x, split=(1,) * count, axis=axis)]


def _padding(mask: Value, shape: Shape, filler: float, dtype: DType) -> Value:
    """What to add to scores of `shape`, from a mask of ones or from each row's end and perhaps its start."""
    batch, _, queries, keys = shape
    if mask.rank == 1:
        count = 1 if dims.assume_equal(mask.size, batch) else 2
        bounds = _parts(with_shape(cast(mask, to=INT64), count, batch, 1), 0, count)
        hidden = not_(iota(length=keys) < bounds[0])
        hidden = hidden | (iota(length=keys) < bounds[1]) if bounds[1:] else hidden
    else:
        require(mask.rank in (2, 3), f"the mask {mask} has neither one, two nor three axes")
        hidden = mask < 1
    hidden = with_shape(hidden, hidden.shape[0], 1, queries if hidden.rank == 3 else 1, hidden.shape[-1])
    filler = max(filler, float(np.finfo(dtype).min)) if dtype == FLOAT16 else filler  # such models keep float32's
    return where(conform(hidden, shape, broadcasting=True), full((), filler, dtype), 0)


def _attend(
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None,
    bias: Value | None,
    *,
    unidirectional: int = 0,
    scale: float = 0.0,
    mask_filter_value: float = _FILTERED,
) -> Value:
    shape = (*q.shape[:3], k.shape[2])
    if mask is not None:
        padding = _padding(mask, shape, mask_filter_value, q.dtype)
        bias = padding if bias is None else padding + bias
    if unidirectional:
        queries, keys = coordinates(shape[2:], 2)
        bias = where(queries + (shape[3] - shape[2]) < keys, -math.inf, full((), 0, q.dtype) if bias is None else bias)
    return merge_heads(grouped_attention(q, k, v, bias, scale=scale or int(q.shape[3]) ** -0.5))


def _self_attention(
    projected: Value,
    mask: Value | None,
    past: Value | None,
    bias: Value | None,
    *,
    num_heads: int,
    qkv_hidden_sizes: Sequence[int] = (),
    do_rotary: int = 0,
    rotary_embedding_dim: int = 0,
    past_present_share_buffer: int = 0,
    **options: Any,
) -> tuple[Value, ...]:
    _refuse(do_rotary=do_rotary, past_present_share_buffer=past_present_share_buffer)
    parts = split(projected, split=tuple(qkv_hidden_sizes) or (projected.shape[-1] // 3,) * 3, axis=2)
    q, k, v = (split_heads(part, num_heads) for part in parts)
    if past is not None:
        k, v = (concat(old, new, axis=2) for old, new in zip(_parts(past, 0, 2), (k, v), strict=True))
    y = _attend(q, k, v, mask, bias, **options)
    return (y, concat(unsqueeze(k, axes=0), unsqueeze(v, axes=0), axis=0)) if k.shape == v.shape else (y,)


@define("com.microsoft.Attention", "input, weights, bias?, mask_index?, past?, attention_bias? -> output, present?")
def projected_attention(
    x: Value,
    weights: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    past: Value | None = None,
    attention_bias: Value | None = None,
    **options: Any,
) -> tuple[Value, ...]:
    return _self_attention(biased(x @ weights, bias), mask, past, attention_bias, **options)


@define(
    "com.microsoft.QAttention",
    "input, weight, bias, input_scale, weight_scale, mask_index?, input_zero_point?, weight_zero_point?, past?"
    " -> output, present?",
)
def quantized_attention(
    x: Value,
    weights: Value,
    bias: Value,
    x_scale: Value,
    weight_scale: Value,
    mask: Value | None = None,
    x_zero: Value | None = None,
    weight_zero: Value | None = None,
    past: Value | None = None,
    **options: Any,
) -> tuple[Value, ...]:
    projected = matmul_integer_to_float(x, weights, x_scale, weight_scale, x_zero, weight_zero, bias)
    return _self_attention(projected, mask, past, None, **options)


@define(
    "com.microsoft.MultiHeadAttention",
    "query, key?, value?, bias?, key_padding_mask?, attention_bias?, past_key?, past_value?"
    " -> output, present_key?, present_value?",
)
def multi_head_attention(
    q: Value,
    k: Value | None = None,
    v: Value | None = None,
    bias: Value | None = None,
    mask: Value | None = None,
    attention_bias: Value | None = None,
    past_k: Value | None = None,
    past_v: Value | None = None,
    *,
    num_heads: int,
    **options: Any,
) -> tuple[Value, Value, Value]:
    def unpacked(x: Value, count: int) -> list[Value]:
        return [merge_heads(move_axis(part, 1, 2)) for part in _parts(x, 3, count)]

    parts = unpacked(q, 3) if k is None else [q, *unpacked(k, 2)] if v is None else [q, k, v]
    if bias is not None:  # keys and values that come as heads already have theirs
        width = parts[0].shape[2]
        biases = split(bias, split=(width, width, bias.size - 2 * width))
        parts = [biased(part, own) if part.rank == 3 else part for part, own in zip(parts, biases, strict=True)]
    q, keys, values = (split_heads(part, num_heads) if part.rank == 3 else part for part in parts)
    require((past_k is None) == (past_v is None), "past_key and past_value go together")
    if past_k is not None and past_v is not None:
        keys, values = concat(past_k, keys, axis=2), concat(past_v, values, axis=2)
    return _attend(q, keys, values, mask, attention_bias, **options), keys, values


def _rotated(x: Value, positions: Value, cos: Value, sin: Value, interleaved: int, width: int = 0) -> Value:
    width = width or 2 * int(cos.shape[1])
    return rotary_embedding(x, cos, sin, positions, interleaved=interleaved, rotary_embedding_dim=width)


@define("com.microsoft.RotaryEmbedding", "input, position_ids, cos_cache, sin_cache -> output")
def rotary_embedding_at(
    x: Value,
    positions: Value,
    cos: Value,
    sin: Value,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
    is_packed_batching: int = 0,
) -> Value:
    _refuse(scale=scale != 1, is_packed_batching=is_packed_batching)
    heads = x if x.rank == 4 else split_heads(x, num_heads or x.shape[2] // (2 * cos.shape[1]))
    if positions.rank < 2:  # that of the first token
        positions = with_shape(positions) + iota(length=heads.shape[2])
    y = _rotated(heads, positions, cos, sin, interleaved, rotary_embedding_dim)
    return y if x.rank == 4 else merge_heads(y)


def _written(past: Value | None, new: Value, start: Value, capacity: Dim) -> Value:
    """A cache whose rows are the past's up to `start`, then the new ones, then zeros. Each sample has its own start."""
    (batch, heads, count, _), held = new.shape, 0 if past is None else past.shape[2]
    rows = concat(*([] if past is None else [past]), new, full(replaced(new.shape, 2, 1), 0, new.dtype), axis=2)
    place, start = iota(length=capacity), along_axis(start, 0, 3)
    index = where(place < start, place, where(place < start + count, place - start + held, held + count))
    return gather_points(rows, [*coordinates((batch, heads), 3), index])


@define(
    "com.microsoft.GroupQueryAttention",
    "query, key?, value?, past_key?, past_value?, seqlens_k, total_sequence_length!, cos_cache?, sin_cache?,"
    " position_ids?, attention_bias?, head_sink?, k_scale?, v_scale?, q_norm_weight?, k_norm_weight?"
    " -> output, present_key?, present_value?",
)
def group_query_attention(
    q: Value,
    k: Value | None,
    v: Value | None,
    past_k: Value | None,
    past_v: Value | None,
    last: Value,
    cos: Value | None = None,
    sin: Value | None = None,
    positions: Value | None = None,
    bias: Value | None = None,
    sinks: Value | None = None,
    k_scale: Value | None = None,
    v_scale: Value | None = None,
    q_gain: Value | None = None,
    k_gain: Value | None = None,
    *,
    total_sequence_length: Dim | tuple[Dim],
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0.0,
    softcap: float = 0.0,
    causal: int = 1,
    local_window_size: int = -1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    smooth_softmax: int = 0,
    qk_norm_epsilon: float = 1e-6,
    qk_output: int = 0,
) -> tuple[Value, Value, Value]:
    """`last` is the position of each sample's last token. A prompt with no past may be padded on the right."""
    _refuse(qk_output=qk_output, k_scale=k_scale, v_scale=v_scale)
    if k is None or v is None:
        q, k, v = split(
            split_heads(q, num_heads + 2 * kv_num_heads), split=(num_heads, kv_num_heads, kv_num_heads), axis=1
        )
    else:
        q, k, v = split_heads(q, num_heads), split_heads(k, kv_num_heads), split_heads(v, kv_num_heads)
    (total,) = total_sequence_length if isinstance(total_sequence_length, tuple) else (total_sequence_length,)
    (batch, _, count, depth), held = q.shape, 0 if past_k is None else past_k.shape[2]
    require(dims.assume_at_most(total, held + count), f"total_sequence_length {total} is more than {held} + {count}")
    last = gather(iota(length=total), with_shape(last, batch, 1))  # the lookup checks its range
    start = maximum(last + (1 - count), 0)
    places = start + iota(length=count)
    if q_gain is not None and k_gain is not None:
        q, k = (rms_normalization(*pair, epsilon=qk_norm_epsilon) for pair in ((q, q_gain), (k, k_gain)))
    if do_rotary:
        require(cos and sin, "do_rotary needs cos_cache and sin_cache")
        q, k = (_rotated(part, positions or places, cos, sin, rotary_interleaved) for part in (q, k))  # type: ignore[arg-type]
    present = [_written(past, new, start, dims.maximum(total, held)) for past, new in ((past_k, k), (past_v, v))]
    k, v = (narrow(cache, 2, 0, total) for cache in present)
    keys, newest = (
        iota(length=total),
        with_shape(minimum(places, last) if causal else last, batch, 1, count if causal else 1, 1),
    )
    hidden = newest < keys
    if local_window_size > 0:
        hidden |= keys < newest + (1 - local_window_size)
    mask = where(hidden, -math.inf, full((), 0, q.dtype) if bias is None else bias)
    if sinks is not None or smooth_softmax > 0:  # a sink is one more key, whose value is zero
        sinks = full((), 0, q.dtype) if sinks is None else along_axis(sinks, 1, 4)
        k, v = (pad(part, pads=(0, 1), axes=[2]) for part in (k, v))
        mask = where(equal(iota(length=total + 1), total), sinks, pad(mask, pads=(0, 1), axes=[3]))
    scale = scale or int(depth) ** -0.5
    y = (
        attention(q, k, v, mask, scale=scale, softcap=softcap)
        if softcap
        else grouped_attention(q, k, v, mask, scale=scale)
    )
    assert isinstance(y, Value)
    return merge_heads(y), present[0], present[1]
