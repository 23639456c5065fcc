"""Computes only the slices that are read. A classifier that reads one token spares the others its last layer."""

from typing import NamedTuple

from opdock.definitions.views import narrow, permutation, reindex, transpose, with_shape
from opdock.graph.transposes import is_pointwise
from opdock.ir import dims
from opdock.ir.dims import Dim, Shape
from opdock.ir.graph import Graph, Node, Value
from opdock.ir.operator import Builder, as_tuple, find_operator


class Slice(NamedTuple):
    """Its axis counts from the end, as broadcasting does."""

    axis: int
    start: Dim
    length: Dim

    def of(self, shape: Shape) -> Shape:
        return (*shape[: self.axis], self.length, *shape[len(shape) + self.axis + 1 :])


def _taken_by(view: Node) -> Slice | None:
    """The one position along an axis to which a view keeps."""
    source, walked = view.inputs[0].shape, {axis for axis, step in view.attributes["walks"] if step != 0}
    fixed = [axis for axis, size in enumerate(source) if size != 1 and axis not in walked]
    return Slice(fixed[0] - len(source), view.attributes["starts"][fixed[0]], 1) if fixed else None


def _needs(node: Node, part: Slice) -> list[Slice | None] | None:
    """What a part of the output needs of each input, if the operator works on each such part alone."""
    x, shape = node.inputs[0], node.output.shape

    def if_it_varies(value: Value) -> Slice | None:
        return part if value.rank >= -part.axis and value.shape[part.axis] != 1 else None

    if is_pointwise(node) or (node.op in ("Softmax", "Normalize") and part.axis != -1):
        return list(map(if_it_varies, node.inputs))
    if node.op in ("MatMul", "DotProductAttention") and part.axis == -2:
        return [part, *[None] * len(node.inputs[1:3]), *map(if_it_varies, node.inputs[3:])]
    if node.op == "Reindex" and (order := permutation(node)):
        return [part._replace(axis=order[part.axis] - x.rank)]
    if node.op == "Reshape":
        wanted = shape[part.axis], dims.product(shape[part.axis :])
        axes = [axis for axis in range(-x.rank, 0) if (x.shape[axis], dims.product(x.shape[axis:])) == wanted]
        return [part._replace(axis=axes[0])] if axes else None
    return None


def narrowed(graph: Graph) -> Graph:
    asked: dict[Value, set[Slice | None]] = {value: {None} for value in graph.outputs}
    parts: dict[Value, Slice] = {}
    needs: dict[Node, list[Slice | None]] = {}
    for node in reversed(graph.nodes):
        part, *others = asked.get(node.output) or {None}
        if part and not others and len(node.outputs) == 1 and node.inputs and (found := _needs(node, part)):
            parts[node.output], needs[node] = part, found
        elif node.op == "Reindex":
            needs[node] = [_taken_by(node)]
        for value, need in zip(node.inputs, needs.get(node) or [None] * len(node.inputs), strict=True):
            asked.setdefault(value, set()).add(need)
    if not any(value.made_by("MatMul") for value in parts):
        return graph
    current: dict[Value, Value] = {}
    with Builder().building() as builder:
        for node in graph.nodes:
            builder.sources = node.sources
            inputs = [current.get(value, value) for value in node.inputs]
            for old, new in zip(node.outputs, as_tuple(_rebuilt(node, inputs, parts, needs)), strict=True):
                current[old], new.name = new, new.name or ("" if old in parts else old.name)
    return Graph(graph.inputs, tuple(current.get(value, value) for value in graph.outputs))


def _rebuilt(
    node: Node, inputs: list[Value], parts: dict[Value, Slice], needs: dict[Node, list[Slice | None]]
) -> object:
    if part := parts.get(node.output):
        for index, (old, need) in enumerate(zip(node.inputs, needs[node], strict=True)):
            if need and old not in parts:
                inputs[index] = narrow(inputs[index], old.rank + need.axis, need.start, need.length)
        if node.op == "Reshape":
            return with_shape(inputs[0], *part.of(node.output.shape))
        if node.op == "Reindex":
            return transpose(inputs[0], perm=permutation(node))
    elif node.op == "Reindex" and (part := parts.get(node.inputs[0])):
        starts = list(node.attributes["starts"])
        starts[part.axis] = 0
        return reindex(inputs[0], **{**node.attributes, "starts": tuple(starts)})
    return find_operator(node.op)(*inputs, **node.attributes)
