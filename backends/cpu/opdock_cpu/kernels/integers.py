"""Products of bytes, with exact sums."""

import math

import numpy as np

from opdock.definitions.primitives import cast
from opdock.definitions.views import along_axis
from opdock.plugin import Array, DType, Node, Options, Value, constant
from opdock.ir.dtypes import FLOAT32, INT8, INT16, INT32, UINT8
from opdock_cpu.kernels.packing import Panels
from opdock_cpu.kernels.products import ProductKernel
from opdock_cpu.kernels.windows import Depthwise, is_depthwise, window_of
from opdock_cpu.native.machine import host
from opdock_cpu.vector.tile import PAIRS, QUADS, Format


def _centered(x: Value, zero: Value, dtype: DType) -> Value:
    return cast(x, to=dtype) - cast(zero, to=dtype)


class _IntegerKernel(ProductKernel):
    dtypes = (INT8, UINT8, INT32)

    def centered_panels(self, node: Node, form: Format, options: Options) -> Panels:
        """Constant weights less their zero point. The extra `sums` has the total of each column."""
        w, zero = node.inputs[1], node.inputs[3]

        def prepare() -> Panels:
            centered = _centered_weights(node)
            stand_in = Node(node.op, (node.inputs[0], constant(centered)), node.attributes, ())
            panels = self.packed(stand_in, form, options)
            if self.convolves:
                panels.extras["sums"] = constant(centered.sum(tuple(range(1, w.rank)), INT32))
            else:
                panels.extras["sums"] = constant(centered.sum(-2, INT32, keepdims=True))
            return panels

        return options.prepare((*self.key(node), zero.key), prepare)


def _has_constant_weights(node: Node) -> bool:
    return node.inputs[1].constant is not None and node.inputs[3].constant is not None


def _centered_weights(node: Node) -> Array:
    w, zero = node.inputs[1].constant, node.inputs[3].constant
    assert w is not None
    assert zero is not None
    return np.subtract(w, zero, dtype=INT16) if zero.any() else w


class TiledInt8(_IntegerKernel):
    """Multiplies the bytes as they are, and then takes off what the input's zero point added."""

    def refusal(self, node: Node) -> str | None:
        if not host().has_vnni:
            return "this processor has no VNNI"
        if not _has_constant_weights(node):
            return "its weights must be constant"
        if self.convolves and node.inputs[2].scalar is None and any(amount != 0 for amount in node.attributes["pads"]):
            return "it pads with the input's zero point, which must be constant"
        if (w := _centered_weights(node)).dtype != INT8 and (w.min() < -128 or w.max() > 127):
            return "its weights, less their zero point, must fit in int8"
        return super().refusal(node)

    def lower(self, node: Node, options: Options) -> Value:
        x, _, zero, _ = node.inputs
        if x.dtype == INT8:
            x, zero = (cast(part, to=UINT8) ^ 128 for part in (x, zero))
        panels = self.centered_panels(node, QUADS, options)
        total, sums = self.multiply(node, x, panels, QUADS, zero.scalar), panels.extras["sums"]
        if zero.scalar == 0:
            return total
        return total - cast(zero, to=INT32) * (along_axis(sums, 1, total.rank) if self.convolves else sums)


class TiledInt16(_IntegerKernel):
    """Takes the zero points off first, which needs 16 bits."""

    def lower(self, node: Node, options: Options) -> Value:
        x, w, x_zero, w_zero = node.inputs
        right = (
            self.centered_panels(node, PAIRS, options) if _has_constant_weights(node) else _centered(w, w_zero, INT16)
        )
        return self.multiply(node, _centered(x, x_zero, INT16), right, PAIRS)


class DepthwiseInteger(Depthwise):
    """float32 holds these short sums exactly."""

    op = "ConvInteger"
    dtypes = (INT8, UINT8, INT32)

    def refusal(self, node: Node) -> str | None:
        is_exact = math.prod(node.attributes["kernel_shape"]) * 255 * 255 < 2**24
        return None if is_depthwise(node) and is_exact else "it takes small windows and one channel in each group"

    def lower(self, node: Node, options: Options) -> Value:
        x, w, x_zero, w_zero = node.inputs
        return cast(
            self.convolve(_centered(x, x_zero, FLOAT32), _centered(w, w_zero, FLOAT32), window_of(node)), to=INT32
        )
