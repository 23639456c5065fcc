"""Cuts a graph into regions that each run on one backend, with few switches between them."""

import heapq
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from opdock.definitions.views import VIEWS
from opdock.ir.graph import Graph, Node


@dataclass(frozen=True)
class Region:
    backend: int
    graph: Graph


def partition(graph: Graph, candidates: Mapping[Node, list[int]]) -> list[Region]:
    """Regions in running order. Their outputs are distinct, and each is made by one of their nodes."""
    home = _choose(graph, candidates)
    waiting = {node: len({value for value in node.inputs if value.node in home}) for node in home}
    ready: defaultdict[int, list[tuple[int, Node]]] = defaultdict(list)
    for node in home:
        if not waiting[node]:
            ready[home[node]].append((node.serial, node))
    regions = []
    while any(ready.values()):
        # The least preferred backend goes first: what it prepares then reaches the preferred one in one switch.
        backend, members = max(index for index, nodes in ready.items() if nodes), []
        while ready[backend]:
            members.append(heapq.heappop(ready[backend])[1])
            for reader in (reader for value in members[-1].outputs for reader in graph.readers[value] if reader):
                waiting[reader] -= 1
                if not waiting[reader]:
                    heapq.heappush(ready[home[reader]], (reader.serial, reader))
        regions.append(Region(backend, _subgraph(graph, members)))
    return regions


def _choose(graph: Graph, candidates: Mapping[Node, list[int]]) -> dict[Node, int]:
    """The first choice, except that a view is no reason to move data: it stays with its producer or its reader."""
    home = {node: choices[0] for node, choices in candidates.items()}
    for node in reversed(home):
        if node.op in VIEWS:
            readers = [home[reader] for reader in graph.readers[node.output] if reader]
            producer = node.inputs[0].node
            neighbours = readers or ([home[producer]] if producer in home else [])
            home[node] = next((index for index in candidates[node] if index in neighbours), home[node])
    return home


def _subgraph(graph: Graph, members: list[Node]) -> Graph:
    inside = set(members)
    inputs = [value for node in members for value in node.inputs if value.node not in inside and value.constant is None]
    outputs = [value for node in members for value in node.outputs if not inside.issuperset(graph.readers[value])]
    return Graph(tuple(dict.fromkeys(inputs)), tuple(outputs))
