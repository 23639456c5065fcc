"""Nodes that run on the host, between two plans."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from opdock.definitions.reference import REFERENCE
from opdock.errors import UnsupportedError
from opdock.ir.graph import Value
from opdock.ir.operator import find_operator
from opdock.ir.source import SourceGraph, SourceNode, Subgraph
from opdock.runtime.signature import handed_on
from opdock.runtime.target import Target, suggest_cpu

Run: TypeAlias = Callable[[Sequence[Any]], list[Any]]


@dataclass
class _Running(Subgraph):
    run: Run
    used: Sequence[int]

    def evaluate(self, inputs: list[Any]) -> list[Any]:
        return self.run([inputs[position] for position in self.used])


class HostNode:
    def __init__(
        self,
        node: SourceNode,
        values: Mapping[str, Value],
        targets: Sequence[Target],
        runner_of: Callable[[SourceGraph], Run],
    ) -> None:
        """`values` is what planning knows."""
        self.node = node
        with node.blamed():
            operator = find_operator(node.op)
            if operator.on_host is None:
                raise UnsupportedError("it takes numeric tensors only")
            if not operator.structural and not any(target.runs_definitions for target in targets):
                reason = (
                    f"only {REFERENCE} has {node.attributes['op']}" if node.op == REFERENCE else "it depends on data"
                )
                raise UnsupportedError(f"{reason}, so it runs on the host. {suggest_cpu(targets)}")
        self.kernel = REFERENCE if node.op == REFERENCE else "core" if operator.structural else "NumPy definition"
        self._function, self._keywords = operator.on_host, node.keywords(operator.on_host)
        self._own = len(node.inputs) - node.captured
        self._graphs: dict[str, tuple[SourceGraph, Run, list[int]]] = {}
        for name, graph in node.graphs.items():
            used, specialised = _specialised(graph, [values.get(name) for name in node.inputs[self._own :]])
            self._graphs[name] = graph, runner_of(specialised), used

    def run(self, values: dict[str, Any]) -> None:
        inputs = [values[name] if name else None for name in self.node.inputs]
        graphs = {
            name: _Running(graph, inputs[self._own :], run, used) for name, (graph, run, used) in self._graphs.items()
        }
        with self.node.blamed(), np.errstate(all="ignore"):
            values |= self.node.named(self._function(*inputs[: self._own], **self._keywords | graphs))


def _specialised(graph: SourceGraph, captured: Sequence[Value | None]) -> tuple[list[int], SourceGraph]:
    """Weights that a graph captures become its constants, to be prepared once. Also lists the inputs that are left."""
    own = len(graph.inputs) - len(captured)
    names = [spec.name for spec in graph.inputs[own:]]
    known = {name: value for name, value in zip(names, captured, strict=True) if value is not None}
    constants = {name: value for name, value in known.items() if value.constant is not None}
    specs = [*graph.inputs[:own], *(handed_on(name, known) for name in names)]
    read = set(graph.names_read()) - constants.keys()
    used = [position for position, spec in enumerate(specs) if spec.name in read]
    inputs = tuple(specs[position] for position in used)
    return used, replace(graph, inputs=inputs, constants={**graph.constants, **constants})
