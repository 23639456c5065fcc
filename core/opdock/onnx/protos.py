"""Walks over ONNX's messages that need no names or types worked out."""

from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from typing import TypeAlias

import onnx

from opdock.errors import ModelError
from opdock.onnx.schemas import plain_domain

MAX_NESTING = 32  # of subgraphs and function calls together
MAX_NODES = 1_000_000  # with every function call written out

FunctionKey: TypeAlias = tuple[str, str, str]

_GRAPH = onnx.AttributeProto.GRAPH


def function_key(item: onnx.NodeProto | onnx.FunctionProto) -> FunctionKey:
    return plain_domain(item.domain), item.op_type if isinstance(item, onnx.NodeProto) else item.name, item.overload


def _subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.type == _GRAPH]


def check_nesting(depth: int) -> None:
    if depth > MAX_NESTING:
        raise ModelError(f"subgraphs and function calls are nested more than {MAX_NESTING} deep, which is the limit")


def check_node_count(count: int) -> None:
    if count > MAX_NODES:
        raise ModelError(f"with its functions written out, the model is over the limit of {MAX_NODES:,} nodes")


def check_expansion(nodes: Iterable[onnx.NodeProto], functions: Mapping[FunctionKey, onnx.FunctionProto]) -> None:
    """A few functions that each call the next twice would take for ever to write out, so they are counted first."""
    sizes: dict[FunctionKey, int] = {}

    def count(body: Iterable[onnx.NodeProto], depth: int) -> int:
        check_nesting(depth)
        total = 0
        for node in body:
            if (key := function_key(node)) in functions and key not in sizes:
                sizes[key] = count(functions[key].node, depth + 1)
            total += 1 + sizes.get(key, 0) + sum(count(graph.node, depth + 1) for graph in _subgraphs(node))
        return total

    check_node_count(count(nodes, 0))


def reads(node: onnx.NodeProto, depth: int = 0) -> Sequence[str]:
    """Its inputs, and what its subgraphs read from outside."""
    check_nesting(depth)
    names = list(node.input)
    for graph in _subgraphs(node):
        own = {item.name for item in (*graph.input, *graph.initializer)}
        own |= {sparse.values.name for sparse in graph.sparse_initializer}
        own |= {name for inner in graph.node for name in inner.output}
        read = [*(name for inner in graph.node for name in reads(inner, depth + 1)), *(o.name for o in graph.output)]
        names += [name for name in read if name not in own]
    return names


def in_order(nodes: Iterable[onnx.NodeProto], defined: Container[str]) -> Iterator[onnx.NodeProto]:
    """Producers first, which files do not always keep to. The caller adds each node's outputs to `defined`."""
    waiting: defaultdict[str, list[tuple[onnx.NodeProto, Iterator[str]]]] = defaultdict(list)
    for listed in nodes:
        pending = [(listed, iter(reads(listed)))]
        while pending:
            node, names = item = pending.pop()
            if missing := next((name for name in names if name and name not in defined), None):
                waiting[missing].append(item)
                continue
            yield node
            if waiting:
                pending += [woken for name in node.output for woken in waiting.pop(name, ())]
    if waiting:
        made = {name for items in waiting.values() for node, _ in items for name in node.output}
        name = next((name for name in waiting if name not in made), next(iter(waiting)))
        node = waiting[name][0][0]
        cause = "depends on itself" if name in made else "nothing defines"
        raise ModelError(f"node {node.name or ', '.join(map(str, node.output))!r} reads {name!r}, which {cause}")
