"""Products of bytes, with exact sums."""

import math

from opdock.definitions.creation import full
from opdock.definitions.primitives import cast
from opdock.definitions.quantization import matmul_integer
from opdock.definitions.reductions import reduce_sum
from opdock.definitions.views import along_axis
from opdock.ir.dtypes import FLOAT32, INT8, INT16, INT32, UINT8
from opdock.plugin import DType, Node, Options, Value
from opdock_cpu.kernels.products import ProductKernel
from opdock_cpu.kernels.windows import Depthwise, is_depthwise, window_of
from opdock_cpu.native.machine import host
from opdock_cpu.vector.tile import PAIRS, QUADS


def _centered(x: Value, zero: Value, dtype: DType) -> Value:
    return cast(x, to=dtype) - cast(zero, to=dtype)


def _shifted(x: Value, zero: Value, dtype: DType) -> tuple[Value, Value]:
    """The same real numbers in bytes of the other signedness, with an int32 zero point."""
    if x.dtype != dtype:
        x, zero = (cast(cast(part, to=UINT8) ^ 128, to=dtype) for part in (x, zero))
    return x, cast(zero, to=INT32)


def _is_zero(x: Value) -> bool:
    return x.constant is not None and not x.constant.any()


class TiledInt8(ProductKernel):
    """Multiplies the bytes as they are, and then takes off what the zero points added."""

    dtypes = (INT8, UINT8, INT32)

    def refusal(self, node: Node) -> str | None:
        _, w, x_zero, w_zero = node.inputs
        if not host().has_vnni:
            return "this processor has no VNNI"
        if self.convolves and x_zero.scalar is None and any(amount != 0 for amount in node.attributes["pads"]):
            return "it pads with the input's zero point, which must be constant"
        if self.convolves and (w_zero.constant is None or (w_zero.constant != (128 if w.dtype == UINT8 else 0)).any()):
            return "the weights' zero point must be a constant in the middle of their range"
        return super().refusal(node)

    def lower(self, node: Node, options: Options) -> Value:
        x, w, x_zero, w_zero = node.inputs
        (x, x_zero), (w, w_zero) = _shifted(x, x_zero, UINT8), _shifted(w, w_zero, INT8)
        total = self.multiply(node, x, w, QUADS, options, x_zero.scalar)
        ones = full((1, w.shape[-2]), 1, UINT8)
        if not _is_zero(x_zero):
            if self.convolves or w.constant is not None:
                sums = reduce_sum(cast(w, to=INT32), axes=range(1, w.rank) if self.convolves else -2)
            else:
                sums = self._product(ones, w, options)
            total -= x_zero * (along_axis(sums, 1, total.rank) if self.convolves else sums)
        if not _is_zero(w_zero):
            row_sums, depth = (self._product(left, full((w.shape[-2], 1), 1, INT8), options) for left in (x, ones))
            total -= w_zero * (row_sums - x_zero * depth)
        return total

    def _product(self, x: Value, w: Value, options: Options) -> Value:
        """With ones, this sums bytes without first widening them in memory."""
        product = matmul_integer(x, w)
        return self.multiply(node, x, w, QUADS, options) if (node := product.made_by(self.op)) else product


class TiledInt16(ProductKernel):
    """Takes the zero points off first, which needs 16 bits."""

    dtypes = (INT8, UINT8, INT32)

    def lower(self, node: Node, options: Options) -> Value:
        x, w = (_centered(node.inputs[side], node.inputs[side + 2], INT16) for side in range(2))
        return self.multiply(node, x, w, PAIRS, options)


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
