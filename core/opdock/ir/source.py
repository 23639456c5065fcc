"""Graphs as a model file states them: names and attributes, with no types or shapes worked out yet."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from opdock.errors import Error, ModelError
from opdock.ir.graph import Value
from opdock.ir.operator import as_tuple, find_operator
from opdock.ir.spec import TensorSpec


@dataclass(frozen=True)
class SourceNode:
    """An empty name is an omitted input or output. An attribute may be a `SourceGraph`, which captures nothing."""

    op: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: Mapping[str, Any] = field(default_factory=dict)
    name: str = ""

    @property
    def label(self) -> str:
        return self.name or next(filter(None, self.outputs), self.op)

    def keywords(self, function: Callable[..., Any]) -> dict[str, Any]:
        """The attributes, and `output_count` for a function that asks for it."""
        return {**self.attributes, **({"output_count": len(self.outputs)} if _counts_outputs(function) else {})}

    def apply(self, values: Mapping[str, Value]) -> dict[str, Value]:
        """Builds this node on named values, and returns its named outputs."""
        with self.blamed():
            operator = find_operator(self.op)
            inputs = [values[name] if name else None for name in self.inputs]
            return self.named(operator(*inputs, **self.keywords(operator.build)))

    def named(self, result: Any) -> dict[str, Any]:
        results = as_tuple(result)
        if any(self.outputs[len(results) :]):
            raise ModelError(f"it has {len(results)} outputs, not {len(self.outputs)}")
        return {name: value for name, value in zip(self.outputs, results, strict=False) if name}

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Names this node in errors. Definitions meet unchecked attributes, so Python's complaints count too."""
        try:
            yield
        except (Error, ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
            kind = type(error) if isinstance(error, Error) else ModelError
            raise kind(f"node {self.label!r} ({self.op}): {error}") from error


@cache
def _counts_outputs(function: Callable[..., Any]) -> bool:
    return "output_count" in inspect.signature(function).parameters


@dataclass(frozen=True, eq=False)
class SourceGraph:
    """Nodes come producers first. `overridable` lists the constants that a caller may feed instead."""

    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    nodes: tuple[SourceNode, ...]
    constants: Mapping[str, Value] = field(default_factory=dict)
    overridable: tuple[TensorSpec, ...] = ()

    def inline(self, inputs: Sequence[Value]) -> tuple[Value, ...]:
        """Builds this graph as part of the one being built."""
        values = {**self.constants, **{spec.name: value for spec, value in zip(self.inputs, inputs, strict=True)}}
        for node in self.nodes:
            values |= node.apply(values)
        return tuple(values[spec.name] for spec in self.outputs)
