"""The reference: a model's nodes one at a time, by their NumPy definitions, with no pass and no backend's kernel."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from opdock.ir.graph import constant
from opdock.ir.source import SourceGraph, SourceNode
from opdock.ir.spec import TensorSpec
from opdock.plugin.backend import Backend, KernelTable, Options
from opdock.runtime.runner import Runner
from opdock.runtime.signature import is_tensor
from opdock.runtime.target import Target


class _Definitions(Backend):
    runs_definitions = True


_DEFINITIONS = _Definitions("reference", None)


def evaluate(node: SourceNode, values: Mapping[str, Any]) -> dict[str, Any]:
    """The node's outputs by name. Its tensors become constants, so that planning folds it."""
    given = {name: values[name] for name in node.inputs if name}
    constants = {name: constant(np.asarray(item)) for name, item in given.items() if is_tensor(item)}
    others = [name for name in given if name not in constants]
    made = [name for name in node.outputs if name]
    graph = SourceGraph(_untyped(others), _untyped(made), (node,), constants)
    runner = Runner(graph, [Target(_DEFINITIONS, Options(KernelTable(())))])
    return dict(zip(made, runner.run([given[name] for name in others]), strict=True))


def _untyped(names: Collection[str]) -> tuple[TensorSpec, ...]:
    return tuple(TensorSpec(np.dtype(object), None, name) for name in names)
