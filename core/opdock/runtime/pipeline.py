"""A typed graph compiled for the user's backends: its regions, and the copies between them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from opdock.errors import UnsupportedError
from opdock.graph.decompose import SUPPLIED, Decomposed, decompose
from opdock.graph.partition import partition
from opdock.graph.patterns import recognise
from opdock.ir.dims import Sizes
from opdock.ir.dtypes import Array
from opdock.ir.graph import Graph, Value
from opdock.ir.operator import find_operator
from opdock.ir.spec import TensorSpec
from opdock.plugin.backend import Backend
from opdock.plugin.buffer import Buffer, HostBuffer
from opdock.plugin.program import Launch, Program, StepTrace
from opdock.runtime.target import Target, explain_refusal


@dataclass(frozen=True)
class Section:
    """A compiled region. Its arguments are indices into the pipeline's tensors."""

    backend: Backend
    program: Program
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


@dataclass(frozen=True)
class Refusal:
    backend: str
    op: str
    sources: tuple[str, ...]
    reason: str


def place(graph: Graph, targets: Sequence[Target]) -> Decomposed:
    """The graph in operators that the backends take, or an `UnsupportedError`. It compiles nothing."""
    placed = decompose(recognise(graph), targets)
    for node, candidates in placed.candidates.items():
        if not candidates:
            raise UnsupportedError(explain_refusal(node, targets))
    return placed


class Pipeline:
    def __init__(self, graph: Graph, targets: Sequence[Target]) -> None:
        placed = place(graph, targets)
        self.refusals: list[Refusal] = []
        for node, candidates in placed.candidates.items():
            for target in targets[: candidates[0] + 1]:
                if reason := target.refusal(node):
                    self.refusals.append(Refusal(str(target.backend), node.op, node.sources, reason))
            pinned = [n for n in candidates if targets[n].options.kernels.pin(node)]
            candidates[:] = dict.fromkeys(pinned + candidates)
        index = {value: position for position, value in enumerate(graph.inputs)}

        def numbered(values: Sequence[Value]) -> tuple[int, ...]:
            return tuple(index.setdefault(value, len(index)) for value in values)

        self.sections = []
        for region in partition(placed.graph, placed.candidates):
            target = targets[region.backend]
            program = target.backend.compile(region.graph, target.options)
            self.sections.append(
                Section(target.backend, program, numbered(region.graph.inputs), numbered(region.graph.outputs))
            )
        self.input_count, self.outputs = len(graph.inputs), numbered(placed.graph.outputs)
        self.tensors = [value.spec for value in index]
        self.supplied = {position: supply for value, position in index.items() if (supply := _supplier(value))}

    def bind(self, sizes: Sizes) -> BoundPipeline:
        return BoundPipeline(self, sizes)


def _supplier(value: Value) -> Callable[[Sizes], Array] | None:
    """How the host makes a value that depends on sizes alone."""
    dtype, known = value.dtype, value.known
    if known is not None and value.constant is not None:
        return lambda _: known
    if known is not None:
        return lambda sizes: np.array([sizes[size] for size in known.flat], dtype).reshape(known.shape)
    if node := value.made_by(*SUPPLIED):
        operator, attributes = find_operator(node.op), dict(node.attributes)
        return lambda sizes: operator.evaluate([], sizes.resolve(attributes))[0]
    return None


_KEPT_WORKSPACE = 1 << 16
_SPARE_WORKSPACES: dict[Backend, list[Buffer]] = {}


def spare_workspaces(backend: Backend) -> list[Buffer]:
    """Workspaces that no run is using. Take one with `borrow`, and append it again afterwards."""
    return _SPARE_WORKSPACES.setdefault(backend, [])


def borrow(spares: list[Buffer], backend: Backend, nbytes: int) -> Buffer:
    try:
        workspace = spares.pop()
    except IndexError:
        return backend.allocate(nbytes)
    return workspace if workspace.nbytes >= nbytes else backend.allocate(max(nbytes, workspace.nbytes * 5 // 4))


def memory_of(backend: Backend) -> Backend | None:
    return None if backend.host_memory else backend


class BoundPipeline:
    """A pipeline at fixed sizes. Buffers are dense and row-major; `None` as a memory stands for the host's."""

    def __init__(self, pipeline: Pipeline, sizes: Sizes) -> None:
        self.pipeline, self.sizes = pipeline, sizes
        self.launches = [section.program.bind(sizes) for section in pipeline.sections]
        self.outputs = [self.spec(index) for index in pipeline.outputs]
        self._supplied: dict[tuple[int, Backend | None], Buffer] = {
            (index, None): HostBuffer(np.asarray(supply(sizes), order="C"))
            for index, supply in pipeline.supplied.items()
        }
        # Most pipelines are one launch that writes each output once. They skip the bookkeeping of `run`.
        self.direct: DirectLaunch | None = None
        self.in_place: set[int] = set()  # the inputs that the direct launch may overwrite
        if len(self.launches) == 1 and sorted(pipeline.outputs) == sorted(pipeline.sections[0].outputs):
            section = pipeline.sections[0]
            extras = [self._fetch(self._supplied, index, section.backend) for index in pipeline.supplied]
            given = [*range(pipeline.input_count), *pipeline.outputs, *pipeline.supplied]
            order = [given.index(index) for index in (*section.inputs, *section.outputs)]
            plain = order == list(range(len(given))) and not extras
            self.direct = DirectLaunch(section.backend, self.launches[0], None if plain else order, extras)
            self.in_place = {order[argument] for argument in section.program.in_place}

    def spec(self, index: int) -> TensorSpec:
        spec = self.pipeline.tensors[index]
        return TensorSpec(spec.dtype, self.sizes.shape(spec.shape), spec.name)

    @cached_property
    def _nbytes(self) -> dict[int, int]:
        return {index: self.spec(index).nbytes for section in self.pipeline.sections for index in section.outputs}

    def _fetch(self, held: dict[tuple[int, Backend | None], Buffer], index: int, backend: Backend) -> Buffer:
        key = index, memory_of(backend)
        if key not in held:
            source = next(buffer for (other, _), buffer in held.items() if other == index)
            held[key] = backend.allocate(source.nbytes)
            source.copy_to(held[key])
        return held[key]

    def run(
        self,
        buffers: Sequence[Buffer],
        memories: Sequence[Backend | None] | None = None,
        traces: list[list[StepTrace]] | None = None,
        *,
        capture: bool = False,
        workspaces: Mapping[Backend, Buffer] | None = None,
    ) -> None:
        """`buffers` has the inputs and then the outputs, each in its memory. `traces` gains a list for each section."""
        pipeline, count = self.pipeline, self.pipeline.input_count
        memories = [None] * len(buffers) if memories is None else memories
        held = self._supplied | {(index, memories[index]): buffers[index] for index in range(count)}
        wanted = list(zip(pipeline.outputs, memories[count:], buffers[count:], strict=True))
        destinations = {(index, memory): buffer for index, memory, buffer in wanted}
        for section, launch in zip(pipeline.sections, self.launches, strict=True):
            backend = section.backend
            spares = [workspaces[backend]] if workspaces and backend in workspaces else spare_workspaces(backend)
            arguments = [self._fetch(held, index, backend) for index in section.inputs]
            for index in section.outputs:
                key = index, memory_of(backend)
                held[key] = destinations[key] if key in destinations else backend.allocate(self._nbytes[index])
                arguments.append(held[key])
            workspace = borrow(spares, backend, launch.workspace_size)
            if traces is None:
                launch.run(arguments, workspace)
            else:
                traces.append(launch.trace(arguments, workspace, capture=capture))
            spares.append(workspace)
        for index, memory, buffer in wanted:
            if held.get((index, memory)) is not buffer and buffer.nbytes:
                next(source for (other, _), source in held.items() if other == index).copy_to(buffer)


class DirectLaunch:
    """The only launch of a pipeline, on buffers that are already in its backend's memory."""

    __slots__ = ("backend", "extras", "launch", "order", "spares")

    def __init__(self, backend: Backend, launch: Launch, order: list[int] | None, extras: list[Buffer]) -> None:
        self.backend, self.launch, self.order, self.extras = backend, launch, order, extras
        self.spares = spare_workspaces(backend)

    def arguments(self, buffers: list[Buffer]) -> list[Buffer]:
        """From the pipeline's inputs and outputs to the launch's."""
        if self.order is None:
            return buffers
        given = buffers + self.extras
        return [given[position] for position in self.order]

    def bound(self, buffers: list[Buffer]) -> Callable[[], object]:
        """`run` on these buffers. A small workspace is worth keeping, so that no address has to be worked out again."""
        if self.launch.workspace_size > _KEPT_WORKSPACE:
            return partial(self.run, buffers)
        idle = [self.launch.bound(self.arguments(buffers), self.backend.allocate(self.launch.workspace_size))]

        def rerun() -> None:
            try:
                launch = idle.pop()
            except IndexError:  # another thread is running it
                self.run(buffers)
                return
            try:
                launch()
            finally:
                idle.append(launch)

        return rerun

    def run(self, buffers: list[Buffer]) -> None:
        if self.order is not None:
            buffers = self.arguments(buffers)
        workspace = borrow(self.spares, self.backend, self.launch.workspace_size)
        self.launch.run(buffers, workspace)
        self.spares.append(workspace)
