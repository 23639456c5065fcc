"""`precision="fast"`: float32 as int16.

Each row of activations and each column of weights is scaled to a fixed Euclidean norm and rounded. By Cauchy-Schwarz
their dot product is at most the product of the norms, which fits in int32, so no sum can overflow.
"""

import math
from collections.abc import Iterator

import numpy as np

from opdock.definitions.creation import full
from opdock.definitions.primitives import abs_, cast, maximum, round_
from opdock.definitions.reductions import reduce_max
from opdock.definitions.views import along_axis, move_axis
from opdock.ir.dtypes import FLOAT32, FLOAT64, INT16
from opdock.plugin import Array, Node, Order, Step, Value, View, constant
from opdock_cpu.kernels.base import Work
from opdock_cpu.kernels.maps import Cut, mapped
from opdock_cpu.kernels.rows import RowKernel, innermost
from opdock_cpu.native.machine import host
from opdock_cpu.vector.rows import ROW_NORM, scale_rows

COLUMN_NORM = 65_400  # times `ROW_NORM`, with what rounding adds to each, this is just under 2 ** 31
DEEPEST = 8192  # the error grows as 1e-5 times the root of the depth
UNEVEN = 8
FEW_CHANNELS = 16


def int16_refusal() -> str | None:
    return None if host().has_quick_int16 else "16-bit products are no faster on this processor"


class ScaleRows(RowKernel):
    op = "ScaleRows"

    def quantize(self, x: Value, gains: Value) -> tuple[Value, ...]:
        """The rows in steps, and the size of a step in each."""
        return self.claim([x, gains], (INT16, x.shape), (FLOAT32, (*x.shape[:-1], 1)), quantizes=True)

    def steps(self, x: Value, gains: Value) -> Value:
        return self.claim([x, gains], (FLOAT32, (*x.shape[:-1], 1)), quantizes=False)[0]

    def reads(self, node: Node, index: int, view: View) -> Order | None:
        return None if index else super().reads(node, index, view)

    def work(self, step: Step, threads: int) -> Iterator[Work]:
        (x, gains), (*quantized, steps) = step.inputs, step.outputs
        views = [view.transposed(innermost(x, -1)) for view in (steps, x, gains.broadcast(x.shape), *quantized)]
        code = scale_rows(bool(quantized), gains.strides[0] != 0)
        yield mapped(code, views, threads, Cut.ROWS, cost=2, columns=x.shape[-1])


SCALE_ROWS = ScaleRows()


def quantize_image(x: Value, gains: Value, reach: float) -> tuple[Value, Value]:
    """Windows overlap, so an image has one step. A window's norm is at most `reach` times its largest pixel's."""
    channels, others = int(x.shape[1]), range(1, x.rank)
    gained = x if gains.constant is None or (gains.constant == 1).all() else x * along_axis(gains, 1, x.rank)
    if channels < FEW_CHANNELS:
        step = reduce_max(abs_(gained), axes=others) * (reach * math.sqrt(channels) / ROW_NORM)
    else:
        step = reduce_max(SCALE_ROWS.steps(move_axis(x, 1, -1), gains), axes=others) * reach
    step = maximum(step, float(np.finfo(FLOAT32).tiny))
    return cast(round_(gained * (1 / step)), to=INT16), step


class WeightQuantizer:
    """For weights of `[..., features, columns]`.

    A row's error is relative to its norm, so a huge feature that meets tiny weights would drown the others. Where the
    features' weights differ much in size, `gains` moves that size over to the activations.
    """

    def __init__(self, weights: Array) -> None:
        features = weights.shape[-2]
        with np.errstate(all="ignore"):
            squares = np.einsum("...kn,...kn->...k", weights, weights).reshape(-1, features).sum(0, FLOAT64)
            norms = np.sqrt(squares)
            gains = np.minimum(norms / np.median(norms[norms > 0]) if norms.any() else norms, 1e6)
            is_even = (
                not np.isfinite(norms).all() or not norms.any() or 1 / UNEVEN < gains.min() <= gains.max() < UNEVEN
            )
        # Even ones are a constant that products of one input have in common, so they share its quantised rows.
        self.gains = full((features,), 1, FLOAT32) if is_even else constant(np.maximum(gains, 1e-6), FLOAT32)
        self._losses = None if is_even else 1 / np.maximum(gains, 1e-6).astype(FLOAT32)[:, None]
        self.steps: list[Array] = []

    def evened(self, block: Array) -> Array:
        return np.ascontiguousarray(block if self._losses is None else block * self._losses)

    def quantized(self, matrices: Array) -> Array:
        """The next few columns of `[matrices, depth, columns]`, each in steps of its own."""
        with np.errstate(all="ignore"):
            largest = np.maximum(matrices.max(1), -matrices.min(1)).clip(np.finfo(FLOAT32).tiny)
            unit = matrices * (1 / largest)[:, None]  # its squares can neither vanish nor overflow
            scale = np.minimum(COLUMN_NORM / np.sqrt(np.einsum("mkn,mkn->mn", unit, unit)), np.iinfo(INT16).max)
            self.steps.append(largest / scale)
            unit *= scale[:, None]
            return np.asarray(np.rint(unit, out=unit), INT16)
