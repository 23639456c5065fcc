"""The cheapest choice for each vertex of a graph, where choices cost something alone and in pairs.

This is dynamic programming by variable elimination. On a chain it is Viterbi's algorithm, and it stays exact and quick
with the branches and residual connections that networks have.
"""

import heapq
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from opdock.ir.dtypes import Array

MAX_TABLE = 1 << 18


@dataclass(frozen=True, eq=False)
class _Table:
    """A cost for each combination of choices, with an axis for each vertex, in rising order."""

    vertices: tuple[int, ...]
    costs: Array

    def over(self, vertices: Sequence[int]) -> Array:
        return np.expand_dims(self.costs, [axis for axis, vertex in enumerate(vertices) if vertex not in self.vertices])

    def given(self, vertex: int, choice: int) -> "_Table":
        axis = self.vertices.index(vertex)
        return _Table(self.vertices[:axis] + self.vertices[axis + 1 :], np.asarray(self.costs.take(choice, axis)))


def cheapest(alone: Sequence[Array], pairs: Mapping[tuple[int, int], Array]) -> list[int]:
    """`alone[v][i]` is the cost of choice i at v, and `pairs[v, w][i, j]` is added if w also has choice j.

    A vertex so entangled that its table would pass `MAX_TABLE` entries takes the choice that is cheapest alone.
    """
    tables: list[dict[_Table, None]] = [{} for _ in alone]

    def add(table: _Table) -> None:
        for vertex in table.vertices:
            tables[vertex][table] = None

    def scope(vertex: int) -> list[int]:
        return sorted({other for table in tables[vertex] for other in table.vertices})

    def entries(vertex: int) -> int:
        """A vertex with one choice goes first, and ties nothing together."""
        return 0 if len(alone[vertex]) == 1 else math.prod(len(alone[other]) for other in scope(vertex))

    for vertex, costs in enumerate(alone):
        add(_Table((vertex,), costs))
    for (first, second), costs in pairs.items():
        add(_Table((first, second), costs) if first < second else _Table((second, first), costs.T))

    best: dict[int, _Table] = {}  # a vertex's choice, for each choice of its neighbours that remained
    queue = sorted((entries(vertex), vertex) for vertex in range(len(alone)))
    while queue:
        size, vertex = heapq.heappop(queue)
        if vertex in best or size != entries(vertex):
            continue
        vertices, touching = scope(vertex), list(tables[vertex])
        neighbours = tuple(other for other in vertices if other != vertex)
        for table in touching:
            for other in table.vertices:
                del tables[other][table]
        if 0 < size <= MAX_TABLE:
            total, axis = np.asarray(sum(table.over(vertices) for table in touching)), vertices.index(vertex)
            best[vertex] = _Table(neighbours, total.argmin(axis))
            add(_Table(neighbours, total.min(axis)))
        else:
            best[vertex] = _Table((), np.asarray(alone[vertex].argmin()))
            for table in touching:
                add(table.given(vertex, int(best[vertex].costs)))
        for other in neighbours:
            heapq.heappush(queue, (entries(other), other))

    choices = [0] * len(alone)
    for vertex, table in reversed(best.items()):
        choices[vertex] = int(table.costs[tuple(choices[other] for other in table.vertices)])
    return choices
