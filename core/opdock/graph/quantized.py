"""Recognises products of dequantised tensors (the QDQ format), so that they run on the integers themselves."""

from opdock.definitions.primitives import cast
from opdock.definitions.quantization import BYTES, conv_integer, matmul_integer
from opdock.definitions.views import along_axis, with_shape
from opdock.ir import dims
from opdock.ir.dtypes import FLOAT32
from opdock.ir.graph import Node, Value

_DEEPEST_EXACT_SUM = (2**31 - 1) // (255 * 255)


def integer_product(node: Node) -> Value | None:
    if node.op not in ("MatMul", "Conv") or node.output.dtype != FLOAT32:
        return None
    left, right = (value.made_by("DequantizeLinear") for value in node.inputs)
    if not left or not right:
        return None
    (x, x_scale, x_zero), (w, w_scale, w_zero) = left.inputs, right.inputs
    is_conv = node.op == "Conv"
    depth = dims.product(w.shape[1:]) if is_conv else w.shape[-2]
    per_output = (w.shape[0], *[1] * (w.rank - 1)) if is_conv else w.shape[-1:]
    if x.dtype not in BYTES or w.dtype not in BYTES or not isinstance(depth, int) or depth > _DEEPEST_EXACT_SUM:
        return None
    if x_scale.rank or x_zero.rank or not {w_scale.shape, w_zero.shape} <= {(), per_output}:
        return None
    if is_conv:
        total = conv_integer(x, w, x_zero, with_shape(w_zero, w_zero.size), **node.attributes)
        return cast(total, to=FLOAT32) * (x_scale * along_axis(w_scale, 1, total.rank))
    return cast(matmul_integer(x, w, x_zero, w_zero), to=FLOAT32) * (x_scale * w_scale)
