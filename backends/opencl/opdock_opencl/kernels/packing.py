"""The right side of a product, as panels: `[batch, panels, depth, panel]`, with zeros past the last column."""

from __future__ import annotations

from collections.abc import Generator
from dataclasses import dataclass

import numpy as np

from opdock.plugin import Array, Dim, DType, View, as_bytes, dims, dtypes
from opdock_opencl.kernels.base import as_bits, spread
from opdock_opencl.source import Context, Dispatch, Pointer, Source
from opdock_opencl.spelling import Vectors

_PACK = """
    const int row = task % rows, panel = task / rows, at = row % depth;
    $locate
    out += ((row / depth * panels + panel) * depth + at) * PANEL;
    for (int lane = 0; lane < PANEL; lane += WIDTH) {
        const int column = panel * PANEL + lane, count = columns - column;
        const $Vector value = count > 0 ? $load : ($Vector)(0);
        $store
    }"""


@dataclass(frozen=True)
class Matrices:
    """A view whose axes are `batch_rank` batch axes, those of the inner dimension, and one of columns."""

    view: View
    batch_rank: int

    @property
    def batches(self) -> Dim:
        return dims.product(self.view.shape[: self.batch_rank])

    @property
    def depth(self) -> Dim:
        return dims.product(self.view.shape[self.batch_rank : -1])

    @property
    def columns(self) -> Dim:
        return self.view.shape[-1]


def declare_panels(source: Source, matrices: Matrices, panel: int) -> Generator[Dispatch, None, DType]:
    """Declares the pointer `b` and returns its type. Constants are packed now, and others by the kernel it yields.

    With `precision="fast"`, float32 weights are float16, and `scales` is declared with a factor for each column.
    """
    view, context = matrices.view, source.context
    shape = (matrices.batches, dims.ceil_divide(matrices.columns, panel), matrices.depth, panel)
    if view.allocation.constant is None or not dims.is_static((*view.shape, *view.strides, view.offset)):
        packed = View.allocate(view.dtype, shape)
        yield _pack(matrices, as_bits(packed), context)
        source.tensor("b", packed)
        return view.dtype
    halved = context.options.precision == "fast" and view.dtype == dtypes.FLOAT32
    key = (view.allocation.key, view.shape, view.strides, view.offset, shape, halved)
    buffers = context.options.prepare(key, lambda: list(map(context.upload, _packed(matrices, panel, halved))))
    stored = dtypes.FLOAT16 if len(buffers) > 1 else view.dtype
    for name, dtype, buffer in zip(("b", "scales"), (stored, dtypes.FLOAT32), buffers, strict=False):
        source.pointer(name, Pointer(buffer, 0, dims.product(shape)), dtype)
    return stored


def load_panel(vectors: Vectors, stored: DType, address: str) -> str:
    """Halved weights are all finite and normal, so they widen by a shift. That beats PoCL's `vload_half`."""
    if stored == vectors.dtype:
        return vectors.load(address, "1", "WIDTH")
    width = vectors.width
    bits = f"as_uint{width}(convert_int{width}(as_short{width}(vload{width}(0, {address})))) << 13 & 0x8fffe000u"
    return f"(as_{vectors.name}({bits}) * 0x1p112f)"


def _packed(matrices: Matrices, panel: int, halved: bool) -> list[Array]:
    view, (batches, depth, columns) = matrices.view, map(int, (matrices.batches, matrices.depth, matrices.columns))
    assert view.allocation.constant is not None
    size, memory = view.dtype.itemsize, as_bytes(view.allocation.constant)
    strides = [int(stride) * size for stride in view.strides]
    weights = np.ndarray(tuple(map(int, view.shape)), view.dtype, memory, int(view.offset) * size, strides)
    weights = weights.reshape(batches, depth, columns)
    packed = np.zeros((batches, -(-columns // panel), depth, panel), view.dtype)
    for number, start in enumerate(range(0, columns, panel)):
        packed[:, number, :, : columns - start] = weights[:, :, start : start + panel]
    if not halved or not np.isfinite(packed).all():
        return [packed]
    # Each column's largest weight comes to just under 2**15, so that none overflows and few underflow.
    exponents = np.maximum(np.frexp(np.abs(packed).max(axis=2, keepdims=True))[1] - 15, -126)
    scaled = np.ldexp(packed, -exponents)
    scaled[np.abs(scaled) < np.finfo(np.float16).smallest_normal] = 0
    return [scaled.astype(dtypes.FLOAT16), np.ldexp(np.float32(1), exponents)]


def _pack(matrices: Matrices, packed: View, context: Context) -> Dispatch:
    source, view, (batches, panels, depth, panel) = Source("pack", context), as_bits(matrices.view), packed.shape
    vectors = source.vectors(view.dtype)
    source.tensor("b", view)
    source.tensor("out", packed, writes=True)
    source.constants(PANEL=int(panel))
    source.sizes(rows=batches * depth, depth=depth, panels=panels, columns=matrices.columns)
    return spread(
        source,
        _PACK,
        batches * panels * depth,
        Vector=vectors.name,
        locate=source.rows({"b": view}),
        load=source.load("b", view.dtype),
        store=vectors.store("value", "out + lane", "1", "WIDTH"),
    )
