"""Replaces each node that the chosen backends refuse by simpler ones, and says where every node runs."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

from opdock.definitions.views import VIEWS
from opdock.graph.rewrite import rewrite
from opdock.ir.graph import Graph, Node, Value, ancestors
from opdock.ir.operator import Builder, as_tuple, find_operator

# The core computes these on the host when it binds sizes, as it does all shape arithmetic.
SUPPLIED = frozenset({"Iota"})


class Judge(Protocol):
    """A backend under the user's options."""

    @property
    def runs_definitions(self) -> bool: ...

    def refusal(self, node: Node) -> str | None: ...


@dataclass
class Decomposed:
    graph: Graph
    # For each node, the judges that can run it, in the user's order. An empty list is an error for the caller to word.
    candidates: dict[Node, list[int]] = field(default_factory=dict)


def decompose(graph: Graph, judges: Sequence[Judge]) -> Decomposed:
    """A node goes to the first backend that takes it whole, in parts, or by its NumPy definition."""

    def split_if_refused(node: Node) -> tuple[Value, ...] | None:
        for judge in judges:
            if node.op in SUPPLIED or judge.refusal(node) is None:
                return None
            if takes_in_parts(judge, node):
                break
            if _by_definition(judge, node):
                return None
        return _parts(node)

    while (simpler := rewrite(graph, split_if_refused)) is not graph:
        graph = simpler
    nodes = [node for node in graph.nodes if node.op not in SUPPLIED]
    return Decomposed(graph, {node: [n for n, judge in enumerate(judges) if _runs(judge, node)] for node in nodes})


def takes(judge: Judge, node: Node) -> bool:
    """Whether the backend could run the node on its own."""
    with Builder().building():
        return judge.runs_definitions or judge.refusal(node) is None or takes_in_parts(judge, node)


def takes_in_parts(judge: Judge, node: Node) -> bool:
    outputs = _parts(node)
    return outputs is not None and all(
        part.op in SUPPLIED or judge.refusal(part) is None or takes_in_parts(judge, part)
        for part in ancestors(outputs, stop=_with_viewed(node.inputs))
    )


def _parts(node: Node) -> tuple[Value, ...] | None:
    definition = find_operator(node.op).decompose
    outputs = None if definition is None else definition(*node.inputs, **node.attributes)
    return None if outputs is None else as_tuple(outputs)


def _by_definition(judge: Judge, node: Node) -> bool:
    return judge.runs_definitions and find_operator(node.op).compute is not None


def _runs(judge: Judge, node: Node) -> bool:
    return judge.refusal(node) is None or _by_definition(judge, node)


def _with_viewed(values: Sequence[Value]) -> list[Value]:
    """A view of a view reads the first one's input, so parts may reach behind their node's inputs."""
    viewed = [view.inputs[0] for value in values if (view := value.made_by(*VIEWS))]
    return [*values, *(_with_viewed(viewed) if viewed else [])]
