"""Runs a source graph on any inputs, making a plan only when none of those made so far fits.

A plan covers what can be typed before running. Where a shape depends on data, it ends, the nodes in question run on
the host, and a further runner takes over the rest.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Hashable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from opdock.errors import Error, InputError, ModelError, UnsupportedError
from opdock.graph.trace import InputsNeeded, Trace, trace
from opdock.ir.dims import Assumptions, Undecidable
from opdock.ir.graph import Graph
from opdock.ir.operator import find_operator
from opdock.ir.source import SourceGraph, SourceNode
from opdock.ir.spec import TensorSpec
from opdock.plugin.buffer import Buffer, HostBuffer
from opdock.runtime.pipeline import BoundPipeline, Pipeline
from opdock.runtime.signature import Generaliser, Signature, is_tensor
from opdock.runtime.target import Target, suggest_cpu

MAX_PLANS = 32
MAX_BINDINGS = 256


class Plan:
    def __init__(
        self, source: SourceGraph, signature: Signature, assumptions: Assumptions, targets: Sequence[Target]
    ) -> None:
        self.source, self.signature, self.assumptions = source, signature, assumptions
        names = [spec.name for spec in source.inputs]
        with assumptions.recording():
            traced = trace(source, dict(zip(names, signature.values, strict=True)))
            later = [name for node in traced.on_host + traced.deferred for name in node.inputs if name]
            wanted = [*later, *(spec.name for spec in source.outputs)]
            self.is_whole = not (traced.on_host or traced.deferred) and traced.values.keys() >= set(wanted)
            self.on_host = [_HostNode(node, targets) for node in traced.on_host]
            self.rest = Runner(_remainder(source, traced), targets) if traced.deferred else None
            self.constants: dict[str, Any] = {}
            if not self.is_whole:
                values = {name: traced.values[name] for name in wanted if name in traced.values and name not in names}
                self.constants = {name: value.constant for name, value in values.items() if value.constant is not None}
                wanted = [name for name in values if name not in self.constants]
            fed = {n: value for n, value in enumerate(signature.values) if value is not None and value.known is None}
            self.fed, self.computed = tuple(fed), wanted
            self.pipeline = Pipeline(Graph(tuple(fed.values()), tuple(traced.values[name] for name in wanted)), targets)

    def run(self, bound: BoundPipeline, inputs: Sequence[Any]) -> list[Any]:
        """The pipeline's outputs, as new arrays."""
        results = [np.empty(spec.shape, spec.dtype) for spec in bound.outputs]
        buffers: list[Buffer] = [HostBuffer(inputs[position]) for position in self.fed]
        buffers += map(HostBuffer, results)
        if bound.direct is not None and bound.direct.backend.host_memory:
            bound.direct.run(buffers)
        else:
            bound.run(buffers)
        return results


def _remainder(source: SourceGraph, traced: Trace) -> SourceGraph:
    made = {name for node in traced.deferred for name in node.outputs}
    read = dict.fromkeys(name for node in traced.deferred for name in node.inputs if name and name not in made)
    known = {name: traced.values[name] for name in read if name in traced.values}
    constants = {name: value for name, value in known.items() if value.constant is not None}
    inputs = [
        TensorSpec(
            known[name].dtype, [size if isinstance(size, int) else str(size) for size in known[name].shape], name
        )
        if name in known
        else TensorSpec(np.dtype(object), None, name)
        for name in read
        if name not in constants
    ]
    outputs = tuple(spec for spec in source.outputs if spec.name in made)
    return SourceGraph(tuple(inputs), outputs, tuple(traced.deferred), constants)


class _HostNode:
    """A node that runs between two plans."""

    def __init__(self, node: SourceNode, targets: Sequence[Target]) -> None:
        self.node = node
        with node.blamed():
            operator = find_operator(node.op)
            if operator.on_host is None:
                raise UnsupportedError("it takes numeric tensors only")
            if not operator.structural and not any(target.runs_definitions for target in targets):
                raise UnsupportedError(
                    f"its output's shape depends on data, so it runs on the host. {suggest_cpu(targets)}"
                )
        self.function = operator.on_host
        self.keywords = {
            name: Runner(value, targets).run if isinstance(value, SourceGraph) else value
            for name, value in node.keywords(self.function).items()
        }

    def run(self, values: dict[str, Any]) -> None:
        with self.node.blamed(), np.errstate(all="ignore"):
            inputs = [values[name] if name else None for name in self.node.inputs]
            values |= self.node.named(self.function(*inputs, **self.keywords))


class Runner:
    def __init__(self, source: SourceGraph, targets: Sequence[Target]) -> None:
        self.source, self.targets = source, targets
        self.plans: deque[Plan] = deque(maxlen=MAX_PLANS)
        self._generaliser = Generaliser(source.inputs)
        self._needed: set[str] = set()  # inputs whose contents decide a shape
        self._bindings: dict[Hashable, tuple[Plan, BoundPipeline]] = {}
        self._lock = threading.RLock()

    def prepare(self) -> None:
        """Plans for the declared inputs, unless that has to wait for real ones."""
        if signature := self._generaliser.declared():
            symbolic = any(not isinstance(size, int) for spec in self.source.inputs for size in spec.shape or ())
            # With symbols, an error may only be that of a hopeful assumption.
            with suppress(Undecidable, InputsNeeded, *([ModelError] if symbolic else [])):
                self.plans.appendleft(Plan(self.source, signature, Assumptions(), self.targets))

    def bind(self, inputs: Sequence[Any]) -> tuple[Plan, BoundPipeline]:
        """The plan that serves these inputs, at their sizes. Tensors need only be `Shaped`."""
        key = self._key(inputs)
        if (found := self._bindings.get(key)) is None:
            with self._lock:
                found = self._bind_anew(inputs)
                if len(self._bindings) >= MAX_BINDINGS:
                    del self._bindings[next(iter(self._bindings))]
                self._bindings[self._key(inputs)] = found
        return found

    def _key(self, inputs: Sequence[Any]) -> Hashable:
        key: list[Hashable] = [(item.dtype, item.shape) if is_tensor(item) else None for item in inputs]
        if self._needed:
            pairs = zip(self.source.inputs, inputs, strict=True)
            key += [np.asarray(item).tobytes() for spec, item in pairs if spec.name in self._needed and is_tensor(item)]
        return tuple(key)

    def _bind_anew(self, inputs: Sequence[Any]) -> tuple[Plan, BoundPipeline]:
        for plan in self.plans:
            if (sizes := plan.signature.bind(inputs)) is not None and plan.assumptions.hold(sizes):
                return plan, plan.pipeline.bind(sizes)
        try:
            plan = self._plan(inputs, concrete=False)
        except (Error, Undecidable):
            plan = self._plan_concretely(inputs)
        self.plans.appendleft(plan)
        assert plan.assumptions.sizes is not None
        return plan, plan.pipeline.bind(plan.assumptions.sizes)

    def _plan_concretely(self, inputs: Sequence[Any]) -> Plan:
        """Plain numbers can always be planned, and give an error that speaks of the real shapes."""
        try:
            return self._plan(inputs, concrete=True)
        except ModelError as error:
            pairs = zip(self.source.inputs, inputs, strict=True)
            given = [f"{spec.name} {TensorSpec(item.dtype, item.shape)}" for spec, item in pairs if is_tensor(item)]
            raise InputError(f"{error} (given {', '.join(given[:6])}{', ...' if given[6:] else ''})") from error

    def _plan(self, inputs: Sequence[Any], *, concrete: bool) -> Plan:
        while True:
            signature = self._generaliser.observed(inputs, self._needed, concrete=concrete)
            try:
                return Plan(self.source, signature, Assumptions(signature.bind(inputs)), self.targets)
            except InputsNeeded as needed:
                self._needed |= needed.names

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        """Tensors are NumPy arrays in native byte order. Outputs share memory with nothing."""
        inputs = [_contiguous(item) for item in inputs]
        plan, bound = self.bind(inputs)
        if plan.is_whole:
            return plan.run(bound, inputs)
        values = {spec.name: item for spec, item in zip(self.source.inputs, inputs, strict=True)}
        while True:
            values |= plan.constants
            values |= zip(plan.computed, plan.run(bound, inputs), strict=True)
            for node in plan.on_host:
                node.run(values)
            if plan.rest is None:
                return [_owned(values[spec.name]) for spec in self.source.outputs]
            inputs = [_contiguous(values[spec.name]) for spec in plan.rest.source.inputs]
            plan, bound = plan.rest.bind(inputs)


def _contiguous(item: Any) -> Any:
    return np.require(item, requirements=["C", "A"]) if is_tensor(item) else item


def _owned(item: Any) -> Any:
    if isinstance(item, list):
        return [_owned(part) for part in item]
    return np.array(item, order="C") if isinstance(item, np.ndarray | np.generic) else item
