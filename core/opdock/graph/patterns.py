"""Recognises what exporters spell out in small operators."""

import math
from collections.abc import Iterator

from opdock.definitions.attention import dot_product_attention
from opdock.definitions.normalization import log_softmax, normalize
from opdock.definitions.pointwise import gelu
from opdock.definitions.views import move_axis, permutation, with_shape
from opdock.graph.narrowing import narrowed
from opdock.graph.quantized import constant_weights, integer_pool, integer_product, round_trip
from opdock.graph.rewrite import rewrite
from opdock.graph.transposes import sink_transpose
from opdock.ir.dtypes import FLOATS
from opdock.ir.graph import Graph, Node, Value


def recognise(graph: Graph) -> Graph:
    graph = rewrite(graph, _batched_transpose, _batched_product)
    graph = rewrite(graph, _normalization, _gelu, _log_softmax, _attention, integer_product, integer_pool, round_trip)
    return narrowed(rewrite(graph, constant_weights, sink_transpose))


def _either_order(value: Value, op: str) -> Iterator[tuple[Value, Value]]:
    if node := value.made_by(op):
        yield node.inputs[0], node.inputs[1]
        yield node.inputs[1], node.inputs[0]


def _unscaled(value: Value, most: int = 3) -> tuple[Value, float]:
    """`value` as another value times a constant, looking through a few factors."""
    if most == 0:
        return value, 1.0
    for other, factor in _either_order(value, "Mul"):
        if factor.scalar is not None and other.shape == value.shape:
            inner, scale = _unscaled(other, most - 1)
            return inner, scale * factor.scalar
    if (node := value.made_by("Div")) and node.inputs[1].scalar and node.inputs[0].shape == value.shape:
        inner, scale = _unscaled(node.inputs[0], most - 1)
        return inner, scale / node.inputs[1].scalar
    return value, 1.0


def _batched_transpose(node: Node) -> Value | None:
    """PyTorch flattens the batch axes to swap the last two, which would cost a copy."""
    if node.op != "Reshape" or not (swap := node.inputs[0].made_by("Reindex")) or permutation(swap) != (0, 2, 1):
        return None
    if not (flat := swap.inputs[0].made_by("Reshape")):
        return None
    x = flat.inputs[0]
    fits = x.shape[-2:] == flat.output.shape[-2:] and node.output.shape == (*x.shape[:-2], *x.shape[:-3:-1])
    return move_axis(x, -1, -2) if fits else None


def _batched_product(node: Node) -> Value | None:
    """Gemm takes matrices only. The Reshape after it would stand between the product and its epilogue."""
    if node.op != "Reshape" or node.output.shape[-1:] != node.inputs[0].shape[-1:]:
        return None
    biased = [pair for pair in _either_order(node.inputs[0], "Add") if pair[1].rank == 1]
    for total, bias in [(node.inputs[0], None), *biased]:
        product = total.made_by("MatMul")
        if product and total.rank == 2 and total.shape == node.inputs[0].shape:
            a, b = product.inputs
            y = with_shape(a, *node.output.shape[:-1], a.shape[-1]) @ b
            return y if bias is None else y + bias
    return None


def _row_mean_of(value: Value) -> Value | None:
    mean = value.made_by("ReduceMean")
    return mean.inputs[0] if mean and mean.attributes["axes"] == (value.rank - 1,) else None


def _normalization(node: Node) -> Value | None:
    """LayerNorm and RMSNorm, up to their gain and bias."""
    quotients = [(node.inputs[0], node.inputs[1])] if node.op == "Div" else []
    for x, factor in _either_order(node.output, "Mul"):
        inverse = factor.made_by("Reciprocal", "Div")
        if inverse and (inverse.op == "Reciprocal" or inverse.inputs[0].scalar == 1):
            quotients.append((x, inverse.inputs[-1]))
    for x, divisor in quotients:
        if not (root := divisor.made_by("Sqrt")) or x.shape != node.output.shape:
            continue
        for variance, epsilon in _either_order(root.inputs[0], "Add"):
            squares = _row_mean_of(variance)
            if epsilon.scalar is not None and squares is not None and (x, x) in _either_order(squares, "Mul"):
                difference = x.made_by("Sub")
                if difference and _row_mean_of(difference.inputs[1]) is difference.inputs[0]:
                    return normalize(difference.inputs[0], epsilon=epsilon.scalar, centered=True)
                return normalize(x, epsilon=epsilon.scalar, centered=False)
    return None


def _gelu(node: Node) -> Value | None:
    """`x * (1 + erf(x / sqrt(2))) / 2`, with the half anywhere."""
    if node.op not in ("Mul", "Div") or node.output.dtype not in FLOATS:
        return None
    product, outer = _unscaled(node.output)
    for left, right in _either_order(product, "Mul"):
        (x, left_scale), (total, right_scale) = _unscaled(left), _unscaled(right)
        for curve, one in _either_order(total, "Add"):
            if one.scalar == 1 and (erf := curve.made_by("Erf")) and outer * left_scale * right_scale == 0.5:
                argument, slope = _unscaled(erf.inputs[0])
                if argument is x and x.shape == node.output.shape and math.isclose(slope, 0.5**0.5, rel_tol=2e-7):
                    return gelu(x)
    return None


def _log_softmax(node: Node) -> Value | None:
    """`s - log(sum(exp(s)))`, where `s` is `x - max(x)`. Spelled so, it rounds small log-probabilities to zero."""
    if node.op != "Sub" or not (shift := node.inputs[0].made_by("Sub")) or not (log := node.inputs[1].made_by("Log")):
        return None
    total, top = log.inputs[0].made_by("ReduceSum"), shift.inputs[1].made_by("ReduceMax")
    if not (total and top and (powers := total.inputs[0].made_by("Exp"))) or powers.inputs[0] is not shift.output:
        return None
    axes = total.attributes["axes"]
    fits = top.inputs[0] is shift.inputs[0] and top.attributes["axes"] == axes and len(axes) == 1
    return log_softmax(shift.inputs[0], axis=axes[0]) if fits else None


def _without_nan_guard(weights: Value) -> Value:
    """Looks through `Where(IsNaN(w), 0, w)`."""
    if (guard := weights.made_by("Where")) and guard.inputs[1].scalar == 0:
        inner = guard.inputs[2]
        for same, true in _either_order(guard.inputs[0], "BitwiseXor"):
            if true.scalar is True and (inner, inner) in _either_order(same, "Equal") and inner.shape == weights.shape:
                return inner
    return weights


def _attention(node: Node) -> Value | None:
    if node.op != "MatMul":
        return None
    guarded, v = node.inputs
    weights = _without_nan_guard(guarded)
    if not (softmax := weights.made_by("Softmax")):
        return None
    for scaled, mask in [(softmax.inputs[0], None), *_either_order(softmax.inputs[0], "Add")]:
        scores, scale = _unscaled(scaled)
        if (product := scores.made_by("MatMul")) and scores.shape[-2:] == weights.shape[-2:]:
            (q, q_scale), (k, k_scale) = map(_unscaled, product.inputs)
            scale *= q_scale * k_scale
            return dot_product_attention(
                q, move_axis(k, -1, -2), v, mask, scale=scale, nan_as_zero=weights is not guarded
            )
    return None
