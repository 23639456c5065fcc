"""Weights of 2, 4 or 8 bits, packed into bytes, with a scale for each block of them."""

from typing import Any

import numpy as np

from opdock.definitions.checks import checked_axis, common_dtype, one_of, replaced, require
from opdock.definitions.creation import full
from opdock.definitions.microsoft.layers import biased
from opdock.definitions.movement import gather
from opdock.definitions.pointwise import widen
from opdock.definitions.primitives import cast, shift_right
from opdock.definitions.quantization import dequantize_linear
from opdock.definitions.views import conform, narrow, transpose, with_shape
from opdock.errors import UnsupportedError
from opdock.ir import dims
from opdock.ir.dims import Dim
from opdock.ir.dtypes import FLOAT32, FLOATS, UINT8, Array
from opdock.ir.graph import Value, constant
from opdock.ir.operator import define, emit


def _unpacked(packed: Value, bits: int, count: Dim | None = None) -> Value:
    """The first `count` fields of each row of bytes. The lowest bits of a byte come first."""
    common_dtype(packed, among=[UINT8])
    one_of("bits", bits, 2, 4, 8)
    fields = packed
    if bits < 8:
        shifts = constant(np.arange(0, 8, bits, dtype=UINT8))
        fields = shift_right(with_shape(packed, *packed.shape, 1), shifts) & ((1 << bits) - 1)
    fields = with_shape(fields, *packed.shape[:-1], packed.shape[-1] * (8 // bits))
    return fields if count is None else narrow(fields, fields.rank - 1, 0, count)


@define("DequantizeBlocks", "packed, scales, zero_points -> weights")
def dequantize_blocks(packed: Value, scales: Value, zeros: Value, *, bits: int) -> Value:
    """A row of bytes for each block, with its scale and zero point. One fold, unlike its parts, keeps one array."""
    blocks = packed.shape[:-1]
    inputs = [packed, conform(scales, (*blocks, 1)), conform(zeros, (*blocks, 1))]
    return emit(inputs, common_dtype(scales, zeros, among=FLOATS), (*blocks, packed.shape[-1] * (8 // bits)), bits=bits)


@dequantize_blocks.computes
def _(packed: Array, scales: Array, zeros: Array, *, bits: int) -> Any:
    table = np.arange(256)[:, None] >> np.arange(0, 8, bits) & (1 << bits) - 1
    weights = np.take(table.astype(FLOAT32), packed, axis=0).reshape(*packed.shape[:-1], -1)
    weights -= zeros.astype(FLOAT32)
    weights *= scales.astype(FLOAT32)
    return weights


@dequantize_blocks.decomposes
def _(packed: Value, scales: Value, zeros: Value, *, bits: int) -> Value:
    steps = cast(_unpacked(packed, bits), to=widen(zeros).dtype) - widen(zeros)
    return cast(steps * widen(scales), to=scales.dtype)


@define("com.microsoft.MatMulNBits", "A, B, scales, zero_points?, g_idx?, bias? -> Y")
def matmul_nbits(
    a: Value,
    packed: Value,
    scales: Value,
    zeros: Value | None = None,
    groups: Value | None = None,
    bias: Value | None = None,
    *,
    K: int,  # noqa: N803 - ONNX Runtime's names
    N: int,  # noqa: N803
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
    weight_prepacked: int = 0,
) -> Value:
    """`accuracy_level` allows rounding the activations too, which only `precision="fast"` does here."""
    if weight_prepacked or groups is not None:
        raise UnsupportedError("opdock takes neither weights that are packed for CUDA, nor the deprecated g_idx")
    common_dtype(packed, among=[UINT8])
    one_of("bits", bits, 2, 4, 8)
    require(block_size > 0 and block_size % 8 == 0, f"block_size {block_size} is not a multiple of 8")
    if 0 in packed.shape:
        return biased(full((*a.shape[:-1], N), 0, a.dtype), bias)
    blocks = dims.ceil_divide(K, block_size)
    packed, scales = with_shape(packed, N, blocks, block_size * bits // 8), with_shape(scales, N, blocks, 1)
    if zeros is None:
        zeros = full((N, blocks), 1 << (bits - 1), scales.dtype)
    elif zeros.dtype == UINT8:
        zeros = _unpacked(with_shape(zeros, N, dims.ceil_divide(blocks * bits, 8)), bits, blocks)
    zeros = with_shape(cast(zeros, to=scales.dtype), N, blocks, 1)
    weights = with_shape(dequantize_blocks(packed, scales, zeros, bits=bits), N, blocks * block_size)
    return biased(a @ transpose(narrow(weights, 1, 0, K)), bias)


@define("com.microsoft.GatherBlockQuantized", "data, indices, scales, zero_points? -> output")
def gather_block_quantized(
    table: Value,
    indices: Value,
    scales: Value,
    zeros: Value | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Value:
    """Looks up first where it can, so that the table stays packed."""
    along, across = checked_axis(gather_axis, table.rank), checked_axis(quantize_axis, table.rank)
    is_packed = table.dtype == UINT8
    require(
        not is_packed or (along, across) == (0, table.rank - 1) != (0, 0), "packed blocks must lie along the last axis"
    )
    if along != across:
        scales = conform(scales, replaced(scales.shape, along, table.shape[along]))
        table, scales = gather(table, indices, axis=along), gather(scales, indices, axis=along)
        zeros = None if zeros is None else gather(zeros, indices, axis=along)
    if is_packed:
        table = _unpacked(table, bits)
        zeros = constant(1 << (bits - 1), UINT8) if zeros is None else _unpacked(zeros, bits, scales.shape[-1])
    axis = across + indices.rank - 1 if across > along else across
    y = dequantize_linear(table, scales, zeros, axis=axis, block_size=block_size or int(table.shape[axis]))
    return gather(y, indices, axis=along) if along == across else y
