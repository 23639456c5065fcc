"""Moves transposes past pointwise operators. These then fuse with what feeds them, and opposite transposes cancel."""

from opdock.definitions.primitives import PRIMITIVES
from opdock.definitions.views import permutation, transpose, with_shape
from opdock.ir.graph import Node, Value
from opdock.ir.operator import find_operator

_FORMULAS = frozenset(
    {"Relu", "LeakyRelu", "PRelu", "Sigmoid", "Swish", "HardSigmoid", "HardSwish", "Gelu", "Softplus", "Elu"}
)


def is_pointwise(node: Node) -> bool:
    return node.op in PRIMITIVES or node.op in _FORMULAS


def sink_transpose(node: Node) -> Value | None:
    if not is_pointwise(node):
        return None
    whole = [value for value in node.inputs if value.shape == node.output.shape]
    views = [view for value in whole if (view := value.made_by("Reindex")) and _may_fuse(view.inputs[0])]
    if not views or any(map(_may_fuse, whole)) or (order := permutation(views[0])) is None:
        return None
    back, rank = sorted(range(len(order)), key=order.__getitem__), len(order)
    inputs = [
        transpose(with_shape(value, *[1] * (rank - value.rank), *value.shape), perm=back) if value.rank else value
        for value in node.inputs
    ]
    return transpose(find_operator(node.op)(*inputs, **node.attributes), perm=order)


def _may_fuse(value: Value) -> bool:
    return value.node is not None and value.node.op not in ("Reshape", "Reindex")
