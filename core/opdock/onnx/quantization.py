"""Reads the quantisation of a model's inputs and outputs off the nodes beside them."""

from collections.abc import Iterator
from dataclasses import replace

from opdock.ir.dtypes import FLOATS
from opdock.ir.source import SourceGraph, SourceNode
from opdock.ir.spec import Quantization, TensorSpec


def with_quantization(graph: SourceGraph) -> SourceGraph:
    """A tensor that two nodes read with different parameters has none."""
    names = {spec.name for spec in graph.inputs + graph.outputs}
    found: dict[str, set[Quantization | None]] = {}
    for node in graph.nodes:
        for name, *parameters in _quantized(node):
            if name in names:
                found.setdefault(name, set()).add(_parameters(graph, node, *parameters))

    def described(spec: TensorSpec) -> TensorSpec:
        choices = found.get(spec.name, set())
        return replace(spec, quantization=next(iter(choices))) if len(choices) == 1 else spec

    return replace(graph, inputs=tuple(map(described, graph.inputs)), outputs=tuple(map(described, graph.outputs)))


def _quantized(node: SourceNode) -> Iterator[tuple[str, ...]]:
    """Each quantised tensor that the node reads or writes, with its scale and perhaps its zero point."""
    if node.op == "DequantizeLinear":
        yield node.inputs
    elif node.op == "QuantizeLinear":
        yield node.outputs[:1] + node.inputs[1:]
    elif node.op in ("QLinearMatMul", "QLinearConv"):
        yield from (node.inputs[:3], node.inputs[3:6], node.outputs[:1] + node.inputs[6:8])


def _parameters(graph: SourceGraph, node: SourceNode, *names: str) -> Quantization | None:
    known = (graph.constants[name].constant for name in names if name in graph.constants)
    arrays = [array for array in known if array is not None]
    if len(arrays) < len(names) or arrays[0].dtype not in FLOATS or node.attributes.get("block_size"):
        return None
    scale, *zero = arrays
    scales = tuple(map(float, scale.flat))
    zeros = tuple(map(int, zero[0].flat)) if zero and "int" in zero[0].dtype.name else (0,) * len(scales)
    if len(scales) == len(zeros) == 1:
        return Quantization(scales[0], zeros[0])
    return Quantization(scales, zeros, node.attributes.get("axis", 1)) if node.op.endswith("Linear") else None
