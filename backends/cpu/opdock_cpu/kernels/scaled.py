"""Float32 products on int16, for `precision="fast"`."""

import math

import numpy as np

from opdock.definitions.primitives import cast
from opdock.definitions.views import along_axis, move_axis, narrow
from opdock.ir.dtypes import FLOAT32, HALVES
from opdock.plugin import Array, Node, Options, Value, constant, dims
from opdock_cpu.kernels.packing import Panels
from opdock_cpu.kernels.products import ProductKernel
from opdock_cpu.kernels.quantizing import DEEPEST, SCALE_ROWS, WeightQuantizer, int16_refusal, quantize_image
from opdock_cpu.kernels.windows import window_of
from opdock_cpu.vector.tile import PAIRS


class ScaledInt16(ProductKernel):
    lossy = True
    dtypes = (FLOAT32, *HALVES)

    def refusal(self, node: Node) -> str | None:
        w = node.inputs[1]
        if w.constant is None or (node.attributes["group"] != 1 if self.convolves else w.rank != 2):
            return "it takes one constant matrix of weights"
        if self.convolves and self._depth(node) > DEEPEST:
            return f"it takes windows of up to {DEEPEST:,} elements"
        return int16_refusal() or super().refusal(node)

    def _depth(self, node: Node) -> int:
        shape = node.inputs[1].shape
        return int(dims.product(shape[1:]) if self.convolves else shape[0])

    def suits(self, node: Node) -> bool:
        """Scaling a row has to be paid for by the products that it takes part in."""
        w, depth = node.inputs[1], self._depth(node)
        features, columns = (w.shape[1], w.shape[0]) if self.convolves else w.shape
        return bool(depth >= 24 and depth * columns >= 48 * max(features, 48))

    def lower(self, node: Node, options: Options) -> Value:
        (x, w), depth = node.inputs, self._depth(node)
        if depth > DEEPEST:
            halves = [(0, depth // 2), (depth // 2, depth - depth // 2)]
            parts = [narrow(x, x.rank - 1, *half) @ narrow(w, 0, *half) for half in halves]
            first, second = (self.lower(part.node, options) for part in parts if part.node)
            return first + second
        panels = options.prepare(self.key(node, w), lambda: self._scaled_panels(node, options))
        gains, column_steps = panels.extras["gains"], panels.extras["steps"]
        if not self.convolves:
            x, steps = SCALE_ROWS.quantize(x, gains)
        elif (taps := math.prod(node.attributes["kernel_shape"])) > 1:
            x, steps = quantize_image(x, gains, math.sqrt(taps))
        else:
            node, pixels = _pixelwise(node)
            x, steps = (move_axis(part, -1, 1) for part in SCALE_ROWS.quantize(move_axis(pixels, 1, -1), gains))
        total = cast(self.multiply_by(node, x, panels, PAIRS), to=FLOAT32)
        return total * (along_axis(column_steps, 1, x.rank) if self.convolves else column_steps) * steps

    def _scaled_panels(self, node: Node, options: Options) -> Panels:
        assert node.inputs[1].constant is not None
        quantizer = WeightQuantizer(self.as_matrices(node, node.inputs[1].constant))

        def quantize(block: Array) -> Array:
            return quantizer.quantized(quantizer.evened(block).reshape(1, -1, block.shape[-1]))

        panels = self.packed(node, node.inputs[1], PAIRS, options, quantize)
        panels.extras.update(gains=quantizer.gains, steps=constant(np.hstack(quantizer.steps)[0]))
        return panels


def _pixelwise(node: Node) -> tuple[Node, Value]:
    """A convolution with windows of one pixel, less its strides and padding, and the pixels that it then reads."""
    window = window_of(node)
    x = window.padded(node.inputs[0])
    for axis, stride in enumerate(window.strides, 2):
        x = narrow(x, axis, 0, node.output.shape[axis], stride)
    plain = {**node.attributes, "strides": (1,) * window.rank, "pads": (0,) * 2 * window.rank}
    return Node(node.op, node.inputs, plain, (), node.outputs), x
