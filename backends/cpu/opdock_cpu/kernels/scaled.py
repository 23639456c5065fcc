"""`precision="fast"`: float32 products on int16.

Each row of activations and each column of weights is scaled to a fixed Euclidean norm and rounded. By Cauchy-Schwarz
their dot product is at most the product of the norms, which fits in int32, so no sum can overflow.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from opdock.definitions.primitives import cast, maximum, round_
from opdock.definitions.reductions import reduce_max
from opdock.definitions.views import along_axis, move_axis, narrow
from opdock.plugin import Array, Node, Options, Order, Step, Value, View, constant, dims, dtypes
from opdock.ir.dtypes import FLOAT32, FLOAT64, INT16
from opdock_cpu.kernels.base import Work
from opdock_cpu.kernels.maps import Cut, mapped
from opdock_cpu.kernels.packing import Panels
from opdock_cpu.kernels.products import ProductKernel
from opdock_cpu.kernels.rows import RowKernel
from opdock_cpu.kernels.windows import window_of
from opdock_cpu.native.machine import host
from opdock_cpu.vector.rows import scale_rows
from opdock_cpu.vector.tile import PAIRS

COLUMN_NORM = 65_400  # times `ROW_NORM`, with what rounding adds to each, this is just under 2 ** 31
DEEPEST = 8192  # the error grows as 1e-5 times the root of the depth
UNEVEN = 8


class ScaleRows(RowKernel):
    op = "ScaleRows"

    def apply(self, x: Value, gains: Value, *, quantizes: bool) -> tuple[Value, ...]:
        """The size of one step in each row and, if asked, the rows in steps."""
        outputs = [(FLOAT32, (*x.shape[:-1], 1)), (INT16, x.shape)]
        return self.claim([x, gains], *outputs[: 1 + quantizes], quantizes=quantizes)

    def writes(self, node: Node, inputs: Sequence[View]) -> Order | None:
        return None

    def work(self, step: Step, threads: int) -> Iterator[Work]:
        (x, gains), (steps, *quantized) = step.inputs, step.outputs
        views = [steps, x, gains.broadcast(x.shape), *quantized]
        yield mapped(scale_rows(bool(quantized)), views, threads, Cut.ROWS, cost=2, columns=x.shape[-1])


_SCALE_ROWS = ScaleRows()


def feature_gains(norms: Array) -> Array:
    """Moves each feature's scale from its weights to its activations, if the features differ much.

    A row's error is relative to its norm, so a huge feature that meets tiny weights would drown the others.
    """
    typical = np.median(norms[norms > 0]) if norms.any() else 1
    gains = np.minimum(norms / typical, 1e6)
    is_even = gains.max() < UNEVEN and gains.min() > 1 / UNEVEN
    return np.ones(len(norms), FLOAT32) if is_even else gains.astype(FLOAT32)


class ScaledInt16(ProductKernel):
    lossy = True
    dtypes = (FLOAT32, *dtypes.HALVES)

    def refusal(self, node: Node) -> str | None:
        w = node.inputs[1]
        if w.constant is None or (node.attributes["group"] != 1 if self.convolves else w.rank != 2):
            return "it takes one constant matrix of weights"
        if not host().has_quick_int16:
            return "16-bit products are no faster on this processor"
        return f"it takes a depth of up to {DEEPEST:,}" if self._depth(node) > DEEPEST else super().refusal(node)

    def _depth(self, node: Node) -> int:
        shape = node.inputs[1].shape
        return int(dims.product(shape[1:]) if self.convolves else shape[0])

    def suits(self, node: Node) -> bool:
        """Scaling a row has to be paid for by the products that it takes part in."""
        w = node.inputs[1]
        features, columns = (w.shape[1], w.shape[0]) if self.convolves else w.shape
        return bool(features >= 16 and self._depth(node) >= 48 and self._depth(node) * columns >= 64 * features)

    def lower(self, node: Node, options: Options) -> Value:
        x, panels = node.inputs[0], options.prepare(self.key(node), lambda: self._scaled_panels(node, options))
        gains, column_steps = panels.extras["gains"], panels.extras["steps"]
        if self.convolves:
            node, x, steps = self._quantized_image(node, gains)
            column_steps = along_axis(column_steps, 1, x.rank)
        else:
            steps, x = _SCALE_ROWS.apply(x, gains, quantizes=True)
        return cast(self.multiply(node, x, panels, PAIRS), to=FLOAT32) * column_steps * steps

    def _quantized_image(self, node: Node, gains: Value) -> tuple[Node, Value, Value]:
        """Windows of one pixel have a step each. Larger ones overlap, so they share one for the image."""
        x, window = node.inputs[0], window_of(node)
        taps = math.prod(window.kernel_shape)
        if taps == 1:
            x = window.padded(x)
            for axis, stride in enumerate(window.strides, 2):
                x = narrow(x, axis, 0, node.output.shape[axis], stride)
            steps, rows = _SCALE_ROWS.apply(move_axis(x, 1, -1), gains, quantizes=True)
            plain = {**node.attributes, "strides": (1,) * window.rank, "pads": (0,) * 2 * window.rank}
            return Node(node.op, node.inputs, plain, (), node.outputs), move_axis(rows, -1, 1), move_axis(steps, -1, 1)
        (of_pixels,) = _SCALE_ROWS.apply(move_axis(x, 1, -1), gains, quantizes=False)
        step = maximum(reduce_max(of_pixels, axes=range(1, x.rank)) * math.sqrt(taps), float(np.finfo(FLOAT32).tiny))
        return node, cast(round_(x * along_axis(gains, 1, x.rank) * (1 / step)), to=INT16), step

    def _scaled_panels(self, node: Node, options: Options) -> Panels:
        assert node.inputs[1].constant is not None
        weights = self.as_matrices(node, node.inputs[1].constant)[0]
        features, columns = weights.shape[-2:]
        with np.errstate(all="ignore"):
            squares = np.einsum(weights, [..., 0, 1], weights, [..., 0, 1], [..., 0], dtype=FLOAT64)
            gains = feature_gains(np.nan_to_num(np.sqrt(squares.reshape(-1, features).sum(0)), nan=1, posinf=1))
            losses = np.where(gains > 0, 1 / gains.astype(FLOAT64), 0)[:, None]
            steps = np.empty(columns, FLOAT32)

            def quantize(block: Array, place: slice) -> Array:
                flat = (block * losses).reshape(-1, block.shape[-1])
                norms = np.sqrt(np.einsum("kn,kn->n", flat, flat))
                steps[place] = step = np.maximum(norms / COLUMN_NORM, np.abs(flat).max(0) / np.iinfo(INT16).max)
                return np.rint(flat * np.where(step > 0, 1 / step, 0))

            panels = self.packed(node, PAIRS, options, quantize)
        is_even = (gains == 1).all()
        panels.extras.update(gains=constant(gains), steps=constant(steps))
        if is_even:  # products of one input then share its quantised rows
            panels.extras["gains"].key = ("ones", features)
        return panels
