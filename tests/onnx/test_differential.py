"""Random graphs: optimised, against each node's definition, against ONNX Runtime.

OPDOCK_BACKEND chooses the backend. For a long run, set OPDOCK_SEEDS to a range such as 0:10000.
"""

import os

import numpy as np
import pytest

import opdock
from opdock.ir.graph import constant
from opdock.ir.operator import Builder

from .nets import F32, assert_same
from .random_graphs import RandomGraph

SEEDS = range(*map(int, os.environ.get("OPDOCK_SEEDS", "0:60").split(":")))


def by_definitions(source, feeds):
    with Builder(folds_everything=True).building():
        return [value.constant for value in source.inline([constant(feeds[spec.name]) for spec in source.inputs])]


@pytest.mark.parametrize("seed", SEEDS)
def test_random_graph(seed):
    graph = RandomGraph(seed)
    model = opdock.load(graph.model)
    for sample, feeds in enumerate(graph.feeds):
        largest = max(np.abs(term.samples[sample]).max() for term in graph.terms if term.dtype == F32)
        for results in by_definitions(model.source, feeds), model.run(feeds).values():
            for term, result in zip(graph.outputs, results, strict=True):
                rtol, atol = (0, 0) if term.exact else (1e-4, 2e-5 * max(largest, 1))
                assert_same(result, term.samples[sample], rtol, atol)
