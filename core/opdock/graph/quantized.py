"""The QDQ format: operators between dequantising and quantising run on the integers themselves."""

from opdock.definitions.pooling import max_pool
from opdock.definitions.primitives import cast
from opdock.definitions.quantization import BYTES, conv_integer, dequantize_linear, matmul_integer
from opdock.definitions.views import VIEWS, along_axis, permutation, transpose, with_shape
from opdock.ir import dims
from opdock.ir.dtypes import FLOAT32
from opdock.ir.graph import Node, Value
from opdock.ir.operator import find_operator

_DEEPEST_EXACT_SUM = (2**31 - 1) // (255 * 255)


def _dequantized(value: Value) -> tuple[Value, ...] | None:
    """The bytes, scale and zero point behind a value, seen through views."""
    if node := value.made_by("DequantizeLinear"):
        return node.inputs if node.inputs[0].dtype in BYTES else None
    if not (view := value.made_by(*VIEWS)) or not (found := _dequantized(view.inputs[0])):
        return None
    x, scale, zero = found
    if scale.rank == zero.rank == 0:
        return find_operator(view.op)(x, **view.attributes), scale, zero
    if view.op == "Reindex" and (order := permutation(view)):
        whole = (with_shape(part, *[1] * (x.rank - part.rank), *part.shape) for part in found)
        return tuple(transpose(part, perm=order) for part in whole)
    return None


def _varies_only_along(parameter: Value, axis: int) -> bool:
    """The axis counts from the end."""
    return parameter.size == 1 or (parameter.rank >= -axis and parameter.size == parameter.shape[axis])


def integer_product(node: Node) -> Value | None:
    if node.op not in ("MatMul", "Conv") or node.output.dtype != FLOAT32:
        return None
    left, right = map(_dequantized, node.inputs)
    if not left or not right:
        return None
    (x, x_scale, x_zero), (w, *parameters) = left, right
    is_conv = node.op == "Conv"
    depth = dims.product(w.shape[1:]) if is_conv else w.shape[-2]
    if not isinstance(depth, int) or depth > _DEEPEST_EXACT_SUM or x_scale.rank or x_zero.rank:
        return None
    if not all(_varies_only_along(part, -w.rank if is_conv else -1) for part in parameters):
        return None
    w_scale, w_zero = (with_shape(part) if part.size == 1 else with_shape(part, part.size) for part in parameters)
    if is_conv:
        total = conv_integer(x, w, x_zero, w_zero, **node.attributes)
        return cast(total, to=FLOAT32) * (x_scale * along_axis(w_scale, 1, total.rank))
    return cast(matmul_integer(x, w, x_zero, w_zero), to=FLOAT32) * (x_scale * w_scale)


def _is_plain_scale(scale: Value) -> bool:
    """Positive, and far enough inside float32's range that dequantising loses nothing."""
    return scale.dtype == FLOAT32 and scale.rank == 0 and scale.scalar is not None and 1e-30 < scale.scalar < 1e30


def integer_pool(node: Node) -> Value | None:
    """Dequantising keeps the order of its inputs. A window that is all padding would tell the difference."""
    if node.op != "MaxPool" or not (found := _dequantized(node.inputs[0])):
        return None
    (x, scale, zero), given = found, node.attributes
    overlaps = all(
        isinstance(amount, int) and amount < size and gap == 1
        for amount, size, gap in zip(given["pads"], given["kernel_shape"] * 2, given["dilations"] * 2, strict=True)
    )
    if not (overlaps and _is_plain_scale(scale) and zero.rank == 0):
        return None
    return dequantize_linear(max_pool(x, **given), scale, zero)


def round_trip(node: Node) -> Value | None:
    """Quantising what was just dequantised in the same way."""
    if node.op != "QuantizeLinear" or not (found := _dequantized(node.inputs[0])):
        return None
    x, scale, zero = found
    return x if (scale.key, zero.key) == tuple(v.key for v in node.inputs[1:]) and _is_plain_scale(scale) else None


def constant_weights(node: Node) -> Value | None:
    """Weights that no integer product took are dequantised once, not in every run."""
    if node.op != "DequantizeLinear" or any(value.constant is None for value in node.inputs):
        return None
    assert dequantize_linear.decompose is not None
    folded: Value = dequantize_linear.decompose(*node.inputs, **node.attributes)
    return folded
