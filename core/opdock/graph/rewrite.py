"""Rebuilding a graph under a rule. Values never change, so a rule cannot disturb a value's other readers."""

from collections.abc import Callable
from typing import TypeAlias

from opdock.ir.graph import Graph, Node, Value, ancestors
from opdock.ir.operator import Builder, as_tuple, find_operator

Rule: TypeAlias = Callable[[Node], Value | tuple[Value, ...] | None]


def rewrite(graph: Graph, *rules: Rule) -> Graph:
    """Offers each node, its inputs already rewritten, to the rules. The first that answers replaces it."""
    current: dict[Value, Value] = {}
    with Builder().building() as builder:
        for node in graph.nodes:
            builder.sources = node.sources
            inputs = tuple(current.get(value, value) for value in node.inputs)
            outputs = node.outputs
            if inputs != node.inputs:
                outputs = as_tuple(find_operator(node.op)(*inputs, **node.attributes))
            latest = outputs[0].node
            if latest is not None and outputs[0] not in inputs:
                outputs = _apply(rules, latest, builder) or outputs
            for old, new in zip(node.outputs, outputs, strict=True):
                if old is not new:
                    current[old], new.name = new, new.name or old.name
    if not current:
        return graph
    return Graph(graph.inputs, tuple(current.get(value, value) for value in graph.outputs))


def _apply(rules: tuple[Rule, ...], node: Node, builder: Builder) -> tuple[Value, ...] | None:
    for rule in rules:
        builder.created.clear()
        if (replacement := rule(node)) is not None:
            if builder.created:
                read = {value for new in builder.created for value in new.inputs}
                earlier = [value.node.serial for value in read if value.node and value.node.serial < node.serial]
                absorbed = ancestors(node.outputs, stop=read, since=min(earlier, default=0))
                sources = tuple(dict.fromkeys(name for old in absorbed for name in old.sources))
                for new in builder.created:
                    new.sources = sources
            return as_tuple(replacement)
    return None
