"""Graphs as a model file states them: names and attributes, with no types or shapes worked out yet."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np

from opdock.errors import BackendError, Error, ModelError
from opdock.ir.graph import Value, constant
from opdock.ir.mapped import MappedFile
from opdock.ir.operator import RunsOnHost, ValueNeeded, as_tuple, find_operator
from opdock.ir.spec import TensorSpec

MAX_UNROLLED_NODES = 512

# Definitions meet unchecked attributes, so Python's own complaints are the model's fault too.
_BLAMED = (Error, ArithmeticError, AttributeError, LookupError, MemoryError, TypeError, ValueError)


@dataclass(eq=False, repr=False)
class ValueList(Value):
    """A sequence whose length planning knows. Only structural operators take one."""

    items: tuple[Value, ...] = ()

    @classmethod
    def of(cls, items: Sequence[Value]) -> ValueList:
        return cls(np.dtype(object), (), items=tuple(items))

    @staticmethod
    def opened(value: Value | None) -> Value | list[Value] | None:
        return list(value.items) if isinstance(value, ValueList) else value


@dataclass(frozen=True)
class SourceNode:
    """An empty name is an omitted input or output.

    An attribute may be a `SourceGraph`. That reads nothing from outside: the node's last `captured` inputs are passed
    on as the last inputs of each of its graphs.
    """

    op: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: Mapping[str, Any] = field(default_factory=dict)
    name: str = ""
    captured: int = 0

    @property
    def label(self) -> str:
        return self.name or next(filter(None, self.outputs), self.op)

    @property
    def graphs(self) -> dict[str, SourceGraph]:
        return {name: value for name, value in self.attributes.items() if isinstance(value, SourceGraph)}

    def keywords(self, function: Callable[..., Any]) -> dict[str, Any]:
        """The attributes, and `output_count` for a function that asks for it."""
        return {**self.attributes, **({"output_count": len(self.outputs)} if _counts_outputs(function) else {})}

    def apply(self, values: Mapping[str, Value]) -> dict[str, Value]:
        """Builds this node on named values, and returns its named outputs."""
        with self.blamed():
            operator = find_operator(self.op)
            inputs = [values[name] if name else None for name in self.inputs]
            keywords = self.keywords(operator.build)
            if operator.structural:
                own = len(inputs) - self.captured
                keywords |= {name: _Inlined(graph, inputs[own:]) for name, graph in self.graphs.items()}
                del inputs[own:]
            elif any(value is not None and value.dtype.kind == "O" for value in inputs):
                if operator.on_host is None:
                    raise ModelError("it takes numeric tensors, not sequences or strings")
                raise RunsOnHost
            return self.named(operator(*inputs, **keywords))

    def named(self, result: Any) -> dict[str, Any]:
        results = as_tuple(result)
        if any(self.outputs[len(results) :]):
            raise ModelError(f"it has {len(results)} outputs, not {len(self.outputs)}")
        return {name: value for name, value in zip(self.outputs, results, strict=False) if name}

    def blamed(self) -> _Blame:
        """A context that names this node in errors."""
        return _Blame(self)


@dataclass(slots=True)
class _Blame:
    node: SourceNode

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        if isinstance(error, _BLAMED):
            kind = kind if isinstance(error, Error) else BackendError if isinstance(error, MemoryError) else ModelError
            raise kind(f"node {self.node.label!r} ({self.node.op}): {error}") from error


@cache
def _counts_outputs(function: Callable[..., Any]) -> bool:
    return "output_count" in inspect.signature(function).parameters


@dataclass(frozen=True, eq=False)
class SourceGraph:
    """Nodes come producers first.

    `overridable` lists the constants that a caller may feed instead, and `files` those that constants are mapped from.
    """

    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    nodes: tuple[SourceNode, ...]
    constants: Mapping[str, Value] = field(default_factory=dict)
    overridable: tuple[TensorSpec, ...] = ()
    metadata: Mapping[str, str] = field(default_factory=dict)
    files: tuple[MappedFile, ...] = ()

    def inline(self, inputs: Sequence[Value]) -> tuple[Value, ...]:
        """Builds this graph as part of the one being built."""
        values = {**self.constants, **{spec.name: value for spec, value in zip(self.inputs, inputs, strict=True)}}
        for node in self.nodes:
            values |= node.apply(values)
        return tuple(values[spec.name] for spec in self.outputs)

    def names_read(self) -> Iterator[str]:
        yield from (name for node in self.nodes for name in node.inputs if name)
        yield from (spec.name for spec in self.outputs)

    def check_files(self) -> None:
        for file in self.files:
            file.check()


@dataclass
class Subgraph:
    """A graph attribute as its operator sees it: a function from a list of inputs to a list of outputs."""

    graph: SourceGraph
    captured: Sequence[Any]

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        return self.graph.outputs

    def expect(self, calls: int | None) -> None:
        """Says how often it is about to be called, if that is known. Planning may leave so many calls to the host."""

    def __call__(self, inputs: Sequence[Any]) -> list[Any]:
        if len(inputs) + len(self.captured) != len(self.graph.inputs):
            raise ModelError(f"its graph has {len(self.graph.inputs) - len(self.captured)} inputs, not {len(inputs)}")
        return self.evaluate([*inputs, *self.captured])

    def evaluate(self, inputs: list[Any]) -> list[Any]:
        raise NotImplementedError


class _Inlined(Subgraph):
    def expect(self, calls: int | None) -> None:
        nodes = self.graph.nodes
        if calls is None or calls * (len(nodes) + 1) > MAX_UNROLLED_NODES or any(node.graphs for node in nodes):
            raise RunsOnHost

    def evaluate(self, inputs: list[Any]) -> list[Any]:
        if any(item is None for item in inputs):
            raise RunsOnHost
        try:
            return list(map(ValueList.opened, self.graph.inline(list(map(as_value, inputs)))))
        except ValueNeeded:  # the graph then gets a runner of its own, which can split its plan
            raise RunsOnHost from None


def untyped(names: Sequence[str]) -> tuple[TensorSpec, ...]:
    """Specs that anything fits."""
    return tuple(TensorSpec(np.dtype(object), None, name) for name in names)


def as_value(item: Any) -> Value:
    if isinstance(item, list):
        return ValueList.of(item)
    return item if isinstance(item, Value) else constant(item)
