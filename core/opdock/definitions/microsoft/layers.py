"""Layers that ONNX Runtime fuses. Here they come apart again, and the graph passes fuse them for each backend."""

from collections.abc import Sequence
from typing import Any

from opdock.definitions.checks import checked_axis, one_of, require
from opdock.definitions.convolution import conv
from opdock.definitions.creation import full, iota
from opdock.definitions.movement import gather
from opdock.definitions.normalization import layer_normalization, rms_normalization
from opdock.definitions.pointwise import clip, gelu, rsqrt, swish, widen
from opdock.definitions.primitives import cast, equal
from opdock.definitions.products import gemm
from opdock.definitions.reductions import reduce_mean, reduce_sum
from opdock.definitions.views import conform, move_axis, split
from opdock.ir.dtypes import INT32
from opdock.ir.graph import Value
from opdock.ir.operator import define, find_operator

_ACTIVATION_PARAMETERS = {
    "Relu": (),
    "Sigmoid": (),
    "Softplus": (),
    "Softsign": (),
    "Tanh": (),
    "Elu": ("alpha",),
    "LeakyRelu": ("alpha",),
    "HardSigmoid": ("alpha", "beta"),
}


def biased(x: Value, bias: Value | None) -> Value:
    return x if bias is None else x + conform(bias, x.shape, broadcasting=True)


@define("com.microsoft.Gelu", "X -> Y")
def exact_gelu(x: Value) -> Value:
    return gelu(x)


@define("com.microsoft.BiasGelu", "A, B -> C")
def bias_gelu(x: Value, bias: Value) -> Value:
    return gelu(biased(x, bias))


@define("com.microsoft.FastGelu", "X, bias? -> Y")
def fast_gelu(x: Value, bias: Value | None = None) -> Value:
    return gelu(biased(x, bias), approximate="tanh")


@define("com.microsoft.QuickGelu", "X -> Y")
def quick_gelu(x: Value, *, alpha: float = 1.702) -> Value:
    return swish(x, alpha=alpha)


@define("com.microsoft.BiasSplitGelu", "X, bias -> Y")
def bias_split_gelu(x: Value, bias: Value) -> Value:
    signal, gate = split(biased(x, bias), split=(x.shape[-1] // 2,) * 2, axis=-1)
    return signal * gelu(gate)


@define("com.microsoft.BiasAdd", "X, bias, skip -> Y")
def bias_add(x: Value, bias: Value, skip: Value) -> Value:
    return biased(biased(x, bias), skip)


@define("com.microsoft.SimplifiedLayerNormalization", "X, scale -> Y, inv_std_var?")
def simplified_layer_normalization(
    x: Value, gain: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> tuple[Value, Value]:
    squares = reduce_mean(widen(x) * widen(x), axes=range(checked_axis(axis, x.rank), x.rank))
    return rms_normalization(x, gain, axis=axis, epsilon=epsilon), rsqrt(squares + epsilon)


_SKIP_OUTPUTS = "output, mean?, inv_std_var?, input_skip_bias_sum?"


@define("com.microsoft.SkipLayerNormalization", f"input, skip, gamma, beta?, bias? -> {_SKIP_OUTPUTS}")
def skip_layer_normalization(
    x: Value, skip: Value, gain: Value, shift: Value | None = None, bias: Value | None = None, *, epsilon: float = 1e-12
) -> tuple[Value, ...]:
    total = biased(biased(x, bias), skip)
    results = layer_normalization(total, gain, shift, epsilon=epsilon, output_count=3)
    assert isinstance(results, tuple)
    return *results, total


@define("com.microsoft.SkipSimplifiedLayerNormalization", f"input, skip, gamma, bias? -> {_SKIP_OUTPUTS}")
def skip_simplified_layer_normalization(
    x: Value, skip: Value, gain: Value, bias: Value | None = None, *, epsilon: float = 1e-12
) -> tuple[Value, ...]:
    total = biased(biased(x, bias), skip)
    y, inverse = simplified_layer_normalization(total, gain, epsilon=epsilon)
    return y, full(inverse.shape, 0, inverse.dtype), inverse, total


@define(
    "com.microsoft.EmbedLayerNormalization",
    "input_ids, segment_ids?, word_embedding, position_embedding, segment_embedding?, gamma, beta, mask?, position_ids?"
    " -> output, mask_index?, embedding_sum?",
)
def embed_layer_normalization(
    tokens: Value,
    segments: Value | None,
    word_table: Value,
    position_table: Value,
    segment_table: Value | None,
    gain: Value,
    shift: Value,
    mask: Value | None = None,
    positions: Value | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 0,
) -> tuple[Any, ...]:
    batch, length = tokens.shape
    total = gather(word_table, tokens) + gather(position_table, iota(length=length) if positions is None else positions)
    if segments is not None and segment_table is not None:
        total += gather(segment_table, segments)
    lengths = (
        full((batch,), 0, INT32) if mask is None else reduce_sum(cast(equal(mask, 1), to=INT32), axes=1, keepdims=0)
    )
    return layer_normalization(total, gain, shift, epsilon=epsilon), lengths, total


@define("com.microsoft.FusedMatMul", "A, B -> Y")
def fused_matmul(
    a: Value,
    b: Value,
    *,
    alpha: float = 1.0,
    transA: int = 0,  # noqa: N803 - ONNX Runtime's names
    transB: int = 0,  # noqa: N803
    transBatchA: int = 0,  # noqa: N803
    transBatchB: int = 0,  # noqa: N803
) -> Value:
    def arranged(x: Value, rows_first: int, transposed: int) -> Value:
        x = move_axis(x, 0, -2) if rows_first else x
        return move_axis(x, -1, -2) if transposed and x.rank > 1 else x

    y = arranged(a, transBatchA, transA) @ arranged(b, transBatchB, transB)
    return y if alpha == 1 else y * alpha


def _activated(x: Value, activation: str, parameters: Sequence[float]) -> Value:
    if activation == "Clip":
        return clip(x, *parameters)
    one_of("activation", activation, "", *_ACTIVATION_PARAMETERS)
    if not activation:
        return x
    y: Value = find_operator(activation)(x, **dict(zip(_ACTIVATION_PARAMETERS[activation], parameters, strict=False)))
    return y


@define("com.microsoft.FusedConv", "X, W, B?, Z? -> Y")
def fused_conv(
    x: Value,
    w: Value,
    bias: Value | None = None,
    residual: Value | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **geometry: Any,
) -> Value:
    return _activated(biased(conv(x, w, bias, **geometry), residual), activation, activation_params)


@define("com.microsoft.FusedGemm", "A, B, C? -> Y")
def fused_gemm(
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    **product: Any,
) -> Value:
    require(activation_alpha is not None or activation_beta is None, "activation_beta needs activation_alpha")
    parameters = [item for item in (activation_alpha, activation_beta) if item is not None]
    return _activated(gemm(a, b, c, **product), activation, parameters)
