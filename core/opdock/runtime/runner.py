"""Runs a source graph on any inputs, making a plan only when none of those made so far fits.

A plan covers what can be typed before running. Where a shape depends on data, it ends, the nodes in question run on
the host, and a further runner takes over the rest.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeAlias

import numpy as np

from opdock.errors import BackendError, Error, InputError, ModelError
from opdock.graph.trace import InputsNeeded, Trace, trace
from opdock.ir.dims import Assumptions, Undecidable
from opdock.ir.dtypes import Array
from opdock.ir.graph import Graph, Value
from opdock.ir.mapped import MappedFile
from opdock.ir.source import SourceGraph, ValueList
from opdock.ir.spec import TensorSpec
from opdock.plugin.buffer import Buffer, HostBuffer
from opdock.runtime.feeds import dense
from opdock.runtime.host_nodes import HostNode
from opdock.runtime.pipeline import BoundPipeline, Pipeline
from opdock.runtime.signature import Generaliser, History, Signature, handed_on, is_tensor
from opdock.runtime.target import Target

MAX_PLANS = 32
MAX_BINDINGS = 256

# Of what is read after a pipeline: its position in the pipeline's outputs, an input's name, a constant, or a sequence.
_Origin: TypeAlias = "int | str | Array | list[_Origin]"


class Plan:
    def __init__(self, runner: Runner, signature: Signature, assumptions: Assumptions) -> None:
        source, targets = runner.source, runner.targets
        self.source, self.signature, self.assumptions = source, signature, assumptions
        given = dict(zip((spec.name for spec in source.inputs), signature.values, strict=True))
        fed = {n: value for n, value in enumerate(signature.values) if value is not None and value.known is None}
        self.fed = tuple(fed)
        with assumptions.recording():
            traced = trace(source, given)
            self.on_host = [
                HostNode(node, traced.values, targets, lambda graph: Runner(graph, targets, runner).evaluate)
                for node in traced.on_host
            ]
            self.rest = Runner(_remainder(source, traced), targets, runner) if traced.deferred else None
            if self.rest:
                runner.history.foresee(self.rest.source.inputs, traced)
            later = [name for node in traced.on_host + traced.deferred for name in node.inputs if name]
            wanted = [*later, *(spec.name for spec in source.outputs)]
            results = [traced.values[name] for name in wanted if name in traced.values]
            # A part need not copy an output that is an input, a constant or another output.
            usable = {value for value in results if value.node} if runner.is_part else list(filter(is_tensor, results))
            self.is_whole = not (self.on_host or self.rest) and len(usable) == len(wanted)
            self._delivered: dict[str, _Origin] = {}
            if not self.is_whole:
                names = {value: source.inputs[position].name for position, value in fed.items()}
                positions: dict[Value, int] = {}
                made = (name for name in wanted if name in traced.values and name not in given)
                self._delivered = {name: _origin(traced.values[name], names, positions) for name in made}
                results = list(positions)
            self.pipeline = Pipeline(Graph(tuple(fed.values()), tuple(results)), targets)

    def run(self, bound: BoundPipeline, inputs: Sequence[Any]) -> list[Any]:
        """The pipeline's outputs, as new arrays."""
        try:
            results = [np.empty(spec.shape, spec.dtype) for spec in bound.outputs]
        except MemoryError as error:
            raise BackendError(f"the host has no room for the outputs: {error}") from error
        buffers: list[Buffer] = [HostBuffer(inputs[position]) for position in self.fed]
        buffers += map(HostBuffer, results)
        if bound.direct is not None and bound.direct.backend.host_memory:
            bound.direct.run(buffers)
        elif results:
            bound.run(buffers)
        return results

    def finish(self, results: Sequence[Any], values: dict[str, Any]) -> None:
        """Adds the pipeline's results to the named values, and then those of the nodes on the host."""
        for name, origin in self._delivered.items():
            values[name] = _fetched(origin, results, values)
        for node in self.on_host:
            node.run(values)


def _origin(value: Value, names: Mapping[Value, str], positions: dict[Value, int]) -> _Origin:
    if isinstance(value, ValueList):
        return [_origin(item, names, positions) for item in value.items]
    if value.constant is not None:
        return value.constant.view()  # which does not own its memory, so a caller gets a copy
    return names[value] if value in names else positions.setdefault(value, len(positions))


def _fetched(origin: _Origin, results: Sequence[Any], values: Mapping[str, Any]) -> Any:
    if isinstance(origin, int):
        return results[origin]
    if isinstance(origin, list):
        return [_fetched(item, results, values) for item in origin]
    return values[origin] if isinstance(origin, str) else origin


def _remainder(source: SourceGraph, traced: Trace) -> SourceGraph:
    made = {name for node in traced.deferred for name in node.outputs}
    read = dict.fromkeys(name for node in traced.deferred for name in node.inputs if name and name not in made)
    known = {name: traced.values[name] for name in read if name in traced.values}
    constants = {name: value for name, value in known.items() if value.constant is not None}
    inputs = [handed_on(name, known) for name in read if name not in constants]
    outputs = tuple(spec for spec in source.outputs if spec.name in made)
    return SourceGraph(tuple(inputs), outputs, tuple(traced.deferred), constants)


Launcher: TypeAlias = Callable[[Plan, BoundPipeline, Sequence[Any]], list[Any]]


class Runner:
    def __init__(self, source: SourceGraph, targets: Sequence[Target], parent: Runner | None = None) -> None:
        """With a `parent`, it runs a part of that runner's graph: a subgraph, or what is left after a plan."""
        self.source, self.targets, self.is_part = source, targets, parent is not None
        self.plans: deque[Plan] = deque(maxlen=MAX_PLANS)
        self._files: Sequence[MappedFile] = parent._files if parent else source.files
        self.history: History = parent.history if parent else History()
        self._generaliser = Generaliser(source.inputs, self.history)
        self._needed: set[str] = set()  # inputs whose contents decide a shape
        self._bindings: dict[Hashable, tuple[Plan, BoundPipeline]] = {}
        self._lock = threading.RLock()

    def prepare(self) -> None:
        """Plans for the declared inputs, unless that has to wait for real ones."""
        if signature := self._generaliser.declared():
            symbolic = any(not isinstance(size, int) for spec in self.source.inputs for size in spec.shape or ())
            # With symbols, an error may only be that of a hopeful assumption.
            with suppress(Undecidable, InputsNeeded, *([ModelError] if symbolic else [])):
                self.plans.appendleft(Plan(self, signature, Assumptions()))
        self._release_files()

    def _release_files(self) -> None:
        """Backends now hold the weights in their own form."""
        for file in self._files:
            file.release()

    def bind(self, inputs: Sequence[Any]) -> tuple[Plan, BoundPipeline]:
        """The plan that serves these inputs, at their sizes. Tensors need only be `Shaped`."""
        key = self._key(inputs)
        if (found := self._bindings.get(key)) is None:
            with self._lock:
                try:
                    found = self._bind_anew(inputs)
                except MemoryError as error:
                    raise BackendError(f"the host has no room to plan for these inputs: {error}") from error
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
        self._release_files()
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
                return Plan(self, signature, Assumptions(signature.bind(inputs)))
            except InputsNeeded as needed:
                self._needed |= needed.names

    def run(self, inputs: Sequence[Any], launch: Launcher = Plan.run) -> list[Any]:
        """Tensors are NumPy arrays in native byte order. Outputs share memory with nothing.

        `launch` runs each pipeline, except those of subgraphs.
        """
        self.source.check_files()
        inputs = list(map(_contiguous, inputs))
        plan, bound = self.bind(inputs)
        if plan.is_whole:
            return launch(plan, bound, inputs)
        taken = {id(item) for item in _leaves(inputs)}
        return [_owned(item, taken) for item in self._run_in_parts(plan, bound, inputs, launch)]

    def evaluate(self, inputs: Sequence[Any]) -> list[Any]:
        """As `run`, but an output may be an input, a constant or another output."""
        inputs = list(map(_contiguous, inputs))
        plan, bound = self.bind(inputs)
        return plan.run(bound, inputs) if plan.is_whole else self._run_in_parts(plan, bound, inputs, Plan.run)

    def _run_in_parts(self, plan: Plan, bound: BoundPipeline, inputs: Sequence[Any], launch: Launcher) -> list[Any]:
        values = {spec.name: item for spec, item in zip(self.source.inputs, inputs, strict=True)}
        while True:
            results = launch(plan, bound, inputs)
            if plan.is_whole:
                values |= zip((spec.name for spec in plan.source.outputs), results, strict=True)
            plan.finish(results, values)
            if plan.rest is None:
                return [values[spec.name] for spec in self.source.outputs]
            inputs = [_contiguous(values[spec.name]) for spec in plan.rest.source.inputs]
            plan, bound = plan.rest.bind(inputs)


def _contiguous(item: Any) -> Any:
    return dense(item) if type(item) is np.ndarray else np.array(item) if isinstance(item, np.generic) else item


def _leaves(item: Any) -> list[Any]:
    return [leaf for part in item for leaf in _leaves(part)] if isinstance(item, list) else [item]


def _owned(item: Any, taken: set[int]) -> Any:
    """`taken` has the identities of the arrays that the caller already has."""
    if isinstance(item, list):
        return [_owned(part, taken) for part in item]
    if not isinstance(item, np.ndarray | np.generic):
        return item
    if id(item) in taken or not (item.flags.owndata and item.flags.writeable and item.flags.c_contiguous):
        return np.array(item, order="C")
    taken.add(id(item))
    return item
