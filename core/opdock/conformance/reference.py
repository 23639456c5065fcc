"""The reference: the operators' NumPy definitions in float64, with every allowed error carried along as an interval.

No backend and no graph pass takes part in it.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from opdock.conformance import tolerances
from opdock.conformance.bounds import Bounds
from opdock.definitions.pointwise import widen
from opdock.definitions.primitives import PRIMITIVES
from opdock.definitions.views import move_axis
from opdock.ir.dtypes import FLOAT16, FLOAT32, FLOAT64, FLOATS, HALVES, Array, DType, widened
from opdock.ir.graph import Graph, Node, Value
from opdock.ir.operator import Builder, as_tuple, find_operator
from opdock.ir.source import SourceGraph
from opdock.plugin.backend import Precision


def typed_graph(source: SourceGraph, inputs: Sequence[Array]) -> Graph:
    values = tuple(Value(array.dtype, array.shape) for array in inputs)
    with Builder().building():
        return Graph(values, source.inline(values))


def allowed_results(graph: Graph, inputs: Sequence[Array], precision: Precision) -> list[Bounds]:
    reference = _Reference(fast=precision == "fast", coarse=FLOAT16 if precision == "fast" else None)
    with np.errstate(all="ignore"):
        return reference.run(graph, [reference.stored(Bounds.exactly(array), array.dtype) for array in inputs])


@dataclass(frozen=True)
class _Reference:
    fast: bool
    coarse: DType | None  # the type in which a backend may hold float32 values
    in_formula: bool = False

    def run(self, graph: Graph, inputs: Sequence[Bounds]) -> list[Bounds]:
        held = dict(zip(graph.inputs, inputs, strict=True))

        def bounds_of(value: Value) -> Bounds:
            return held.get(value) or self.stored(Bounds.exactly(value.constant), value.dtype)

        for node in graph.nodes:
            results = self.evaluate(node, list(map(bounds_of, node.inputs)))
            for value, result in zip(node.outputs, results, strict=True):
                held[value] = self.stored(result, value.dtype)
        return list(map(bounds_of, graph.outputs))

    def stored(self, bounds: Bounds, dtype: DType) -> Bounds:
        if dtype not in FLOATS:
            return bounds
        bounds = bounds.stored_as(dtype)
        if self.coarse is None or dtype != FLOAT32:
            return bounds
        coarser, largest = bounds.stored_as(self.coarse), float(np.finfo(FLOAT16).max)
        saturated = np.where(np.isfinite(bounds.low), np.clip(bounds.low, -largest, largest), bounds.low)
        return Bounds.spanning([coarser.low, coarser.high, saturated])

    def relative_error(self, epsilons: float, dtype: DType) -> float:
        return tolerances.relative_error(epsilons, self.coarse if self.coarse and dtype == FLOAT32 else dtype)

    def evaluate(self, node: Node, inputs: list[Bounds]) -> list[Bounds]:
        is_float = node.output.dtype in FLOATS
        if node.op in PRIMITIVES or node.op in tolerances.FUNCTIONS:
            return [self.pointwise(node, inputs)]
        reads_floats = any(value.dtype in FLOATS for value in node.inputs)
        if node.op in tolerances.SELECTIONS or not (reads_floats or (is_float and node.inputs)):
            return _at_both_ends(node, inputs)
        if node.op in tolerances.SUMS:
            return [self.summed(node, inputs)]
        if node.op in tolerances.PRODUCTS:
            error = self.relative_error(_length(node), node.output.dtype)
            return [_at_both_ends(node, inputs)[0].widened(error + _relative_width(inputs[0]) * _length(node))]
        if node.op == "DotProductAttention":
            return [self.attended(node, inputs)]
        if parts := decomposition(node):
            inner = replace(self, in_formula=is_float, coarse=None if node.op in tolerances.ROWWISE else self.coarse)
            return inner.run(parts, [bounds for bounds, v in zip(inputs, node.inputs, strict=True) if v.known is None])
        return [
            result.widened(absolute=self.relative_error(tolerances.OTHERS, value.dtype) * _largest(result))
            if value.dtype in FLOATS
            else result
            for value, result in zip(node.outputs, _at_both_ends(node, inputs), strict=True)
        ]

    def pointwise(self, node: Node, inputs: list[Bounds]) -> Bounds:
        distinct = dict(zip(node.inputs, inputs, strict=True))
        corners = itertools.product(*(bounds.samples() for bounds in distinct.values()))
        points = (dict(zip(distinct, corner, strict=True)) for corner in corners)
        result = Bounds.spanning(_defined(node, [point[value] for value in node.inputs])[0] for point in points)
        dtype = node.output.dtype
        if node.op == "Equal" and len(distinct) == 2:
            return Bounds(result.low, (inputs[0].low <= inputs[1].high) & (inputs[1].low <= inputs[0].high))
        if dtype not in FLOATS or node.op == "Where":
            return result
        for bounds in inputs:
            result = result.freed(bounds.is_free)
        if node.op == "Remainder":  # it jumps wherever the quotient passes a whole number
            quotients = Bounds.spanning(np.trunc(a / b) for a in inputs[0].samples() for b in inputs[1].samples())
            return result.freed(quotients.low < quotients.high)
        if node.op == "Cast" and self.in_formula and dtype in HALVES:
            return result.widened(np.where(result.low == result.high, 0, tolerances.epsilon(dtype)))
        error = self.relative_error(self.epsilons(node), dtype)
        if node.op in tolerances.PERIODIC:
            width = np.nan_to_num(inputs[0].high - inputs[0].low)
            return result.widened(error, tolerances.epsilon(widened(dtype)) + np.minimum(width, 2) ** 2)
        if node.op in ("Add", "Sub") and result.is_exact and np.array_equal(result.low, np.rint(result.low)):
            return result  # formulas count indices in floats
        return result.widened(error) if error else result

    def epsilons(self, node: Node) -> int:
        if node.op in tolerances.ARITHMETIC and self.in_formula:
            return tolerances.FORMULA_STEP
        if node.op == "Mul" and node.output.dtype == FLOAT64:
            return 1  # float64 cannot hold the unrounded product that a fused multiply-add keeps
        return tolerances.FUNCTIONS.get(node.op, 0)

    def summed(self, node: Node, inputs: list[Bounds]) -> Bounds:
        middles, length = [bounds.middle for bounds in inputs], _length(node)
        (central,) = _defined(node, [np.abs(middle) for middle in middles])
        (total,) = _defined(node, [bounds.magnitude for bounds in inputs])
        error = total - central + tolerances.summation_error(length, node.output.dtype) * total
        result = Bounds.exactly(_defined(node, middles)[0])
        if self.fast and len(inputs) == 2:
            error += tolerances.FAST_PRODUCTS * np.sqrt(_defined(node, [middle**2 for middle in middles])[0])
            error += tolerances.FAST_SCALING * math.sqrt(length) * math.prod(map(_largest, inputs))
            # One scale may serve a whole row of a matrix, or a whole image.
            shared = tuple(range(1, total.ndim)) if node.op == "Conv" else -1
            result = result.freed(~np.isfinite(total).all(shared, keepdims=True) & ~np.isnan(result.low))
        overflowed = [np.isinf(bounds.magnitude) & (bounds.low != bounds.high) for bounds in inputs]
        return result.widened(absolute=error).freed(any(map(np.any, overflowed)) and ~np.isfinite(total))

    def attended(self, node: Node, inputs: list[Bounds]) -> Bounds:
        """Intervals would add up every weight's worst case. The weights err independently, so their squares add."""
        dtype, (q, k, _, *masks) = node.output.dtype, (Value(value.dtype, value.shape) for value in node.inputs)
        with Builder().building():
            scaled = widen(q) @ move_axis(widen(k), -1, -2) * node.attributes["scale"]
            graph = Graph((q, k, *masks), (sum(map(widen, masks), scaled),))
        # A matrix unit takes the weights in the inputs' own type.
        inner = replace(self, in_formula=True, coarse=dtype if dtype in HALVES else self.coarse)
        (scores,), v = inner.run(graph, inputs[:2] + inputs[3:]), inputs[2]
        weights = np.nan_to_num(find_operator("Softmax").evaluate([scores.middle], {})[0])
        drift = np.expm1(scores.high / 2 - scores.low / 2) + inner.relative_error(tolerances.OTHERS, widened(dtype))
        squares = np.where(weights > 0, weights * (drift + self.fast * tolerances.FAST_PRODUCTS / 3), 0) ** 2
        (exact,), length = _defined(node, [bounds.middle for bounds in inputs]), weights.shape[-1]
        error = 3 * np.sqrt(squares @ v.magnitude**2 + squares.sum(-1, keepdims=True) * exact**2)
        error += weights @ ((v.high - v.low) / 2 + tolerances.summation_error(length, dtype) * v.magnitude)
        return Bounds.exactly(exact).widened(absolute=error)


def decomposition(node: Node) -> Graph | None:
    """The node in simpler operators. The graph's inputs stand for those of the node that are not constant."""
    if (definition := find_operator(node.op).decompose) is None:
        return None
    inputs = [Value(value.dtype, value.shape) if value.known is None else value for value in node.inputs]
    with Builder().building():
        outputs = definition(*inputs, **node.attributes)
    return None if outputs is None else Graph(tuple(v for v in inputs if v.known is None), as_tuple(outputs))


def _defined(node: Node, arrays: Sequence[Array]) -> list[Array]:
    """The node's outputs by its definition, with float64 for every float."""

    def wide(item: Any) -> Any:
        return FLOAT64 if isinstance(item, np.dtype) and item in FLOATS else item

    results = find_operator(node.op).evaluate(arrays, {name: wide(item) for name, item in node.attributes.items()})
    return [
        np.asarray(result, wide(value.dtype)).reshape(tuple(map(int, value.shape)))
        for result, value in zip(results, node.outputs, strict=True)
    ]


def _at_both_ends(node: Node, inputs: Sequence[Bounds]) -> list[Bounds]:
    ends = [_defined(node, [bounds.low for bounds in inputs])]
    if not all(bounds.is_exact for bounds in inputs):
        ends.append(_defined(node, [bounds.high for bounds in inputs]))
    return [Bounds.spanning(results) for results in zip(*ends, strict=True)]


def _length(node: Node) -> int:
    """How many terms each result has."""
    x, last = node.inputs[0], node.inputs[-1]
    if node.op == "MatMul":
        return int(x.shape[-1])
    if node.op == "Conv":
        return int(last.size) // int(node.output.shape[1])
    if node.op == "SumPool":
        return int(math.prod(node.attributes["kernel_shape"]))
    return int(max(x.shape)) if node.op.startswith("Cum") else int(x.size) // int(node.output.size)


def _largest(bounds: Bounds) -> float:
    return float(np.max(bounds.magnitude, initial=0, where=np.isfinite(bounds.magnitude)))


def _relative_width(bounds: Bounds) -> float:
    return _largest(Bounds.exactly((bounds.high - bounds.low) / bounds.magnitude))
