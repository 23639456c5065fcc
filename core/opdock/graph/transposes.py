"""Moves transposes past pointwise operators. These then fuse with what feeds them, and opposite transposes cancel."""

from opdock.definitions.primitives import PRIMITIVES
from opdock.definitions.views import VIEWS, permutation, transpose, with_shape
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
    # Of the inputs, only the one that was computed last can fuse with this node.
    whole = [value for value in node.inputs if value.shape == node.output.shape and _producer(value)]
    view = max(whole, key=_producer).made_by("Reindex") if whole else None
    if view is None or (order := permutation(view)) is None:
        return None
    back, rank = sorted(range(len(order)), key=order.__getitem__), len(order)
    inputs = [
        transpose(with_shape(value, *[1] * (rank - value.rank), *value.shape), perm=back) if value.rank else value
        for value in node.inputs
    ]
    return transpose(find_operator(node.op)(*inputs, **node.attributes), perm=order)


def _producer(value: Value) -> int:
    """The serial of the node that computes the value, or that which it transposes. 0 if there is none."""
    node = view.inputs[0].node if (view := value.made_by("Reindex")) else value.node
    return 0 if node is None or node.op in VIEWS else node.serial
