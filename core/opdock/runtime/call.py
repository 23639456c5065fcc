"""A source graph run on tensors. Single operators, executors, captures and bound models all come through here."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from opdock.errors import InputError, UnsupportedError
from opdock.ir.dtypes import Array, DType
from opdock.ir.source import SourceGraph, SourceNode
from opdock.ir.spec import TensorSpec
from opdock.plugin.buffer import ALIGNMENT, Buffer, HostBuffer
from opdock.runtime.creation import wrap
from opdock.runtime.layout import Layout, Place, dense_layout
from opdock.runtime.overlap import needing_staging, position, spans_meet
from opdock.runtime.pipeline import memory_of
from opdock.runtime.runner import Runner
from opdock.runtime.storage import Storage
from opdock.runtime.target import Target
from opdock.runtime.tensor import Tensor
from opdock.runtime.worker import Worker

if TYPE_CHECKING:
    from opdock.runtime.stream import Stream

# The stream that is capturing in this thread. It takes the operators that name no stream, such as `a + b`.
CAPTURING: ContextVar[Stream | None] = ContextVar("capturing", default=None)

_SMALL = 4096  # bytes of an output for which alignment saves less than it costs
_VARIANTS = 16


class DataDependentError(UnsupportedError):
    """A shape depends on contents, so there is no one launch to enqueue or to rerun."""


@dataclass(frozen=True)
class Unseen:
    """An input as planning sees it."""

    dtype: DType
    shape: tuple[int, ...]
    name: str

    def __array__(self, *_: Any, **__: Any) -> Array:
        raise DataDependentError(f"the contents of {self.name!r} decide a shape, so plan with it among the constants")


def _view_nodes(layout: Layout, span: str, name: str) -> Iterator[SourceNode]:
    walks = tuple((0, stride) for stride in layout.strides)
    walked, padded = (f"{name}/walked", f"{name}/padded") if layout.blocked else (name, name)
    yield SourceNode("Reindex", (span,), (walked,), {"shape": layout.walk, "walks": walks, "starts": (layout.start,)})
    if layout.blocked:
        yield SourceNode("Reshape", (walked,), (padded,), {"shape": layout.padded})
        yield SourceNode("Slice", (padded,), (name,), {"starts": (0,) * len(layout.shape), "ends": layout.shape})


def _runner_with_views(source: SourceGraph, targets: Sequence[Target], *views: Layout | None) -> Runner:
    """Launches take dense buffers, so a strided input enters as its flat span and an index map, which gets fused."""
    inputs, nodes = list(source.inputs), list[SourceNode]()
    for index, (spec, layout) in enumerate(zip(source.inputs, views, strict=True)):
        if layout is not None:
            inputs[index] = replace(layout.flat, name=f"{spec.name}/span")
            nodes += _view_nodes(layout, inputs[index].name, spec.name)
    return Runner(replace(source, inputs=tuple(inputs), nodes=(*nodes, *source.nodes)), targets)


class Computation:
    """A source graph and its backends, for tensors of any layout."""

    def __init__(self, label: str, runner: Runner, place: Place) -> None:
        self.label, self.runner, self.place = label, runner, place
        self._with_views = lru_cache(_VARIANTS)(partial(_runner_with_views, runner.source, runner.targets))

    def call(self, layouts: Sequence[Layout]) -> Call:
        views = [None if layout.dense else layout for layout in layouts]
        return Call(self.label, self._with_views(*views) if any(views) else self.runner, self.place, layouts)


class Call:
    """A computation compiled and bound for inputs of certain layouts. `layouts` are those of its outputs."""

    def __init__(self, label: str, runner: Runner, place: Place, inputs: Sequence[Layout]) -> None:
        names = [spec.name for spec in runner.source.inputs]
        unseen = [Unseen(layout.dtype, layout.flat.shape, name) for layout, name in zip(inputs, names, strict=True)]
        plan, bound = runner.bind(unseen)
        if not plan.is_whole:
            raise DataDependentError(f"{label} needs data to tell its outputs' shapes, so it runs only by Model.run")
        self.label, self.place, self.bound, self.fed, self.targets = label, place, bound, plan.fed, runner.targets
        self.source: SourceGraph | None = runner.source
        self.layouts = [dense_layout(place, spec.dtype, spec.shape) for spec in bound.outputs]
        pairs = zip(bound.pipeline.sections, bound.launches, strict=True)
        needed = max((launch.workspace_size for section, launch in pairs if section.backend is place.home), default=0)
        self.workspace_size = needed and needed + ALIGNMENT - 1
        self.in_place = {self.fed[index] for index in bound.in_place if index < len(self.fed)}
        at_home = bound.direct is not None and memory_of(bound.direct.backend) is place.memory
        self._short_cut = bound.direct if at_home and len(self.fed) == len(inputs) and len(self.layouts) == 1 else None
        self._small = place.memory is None and sum(layout.nbytes for layout in self.layouts) <= _SMALL

    def run(self, inputs: Sequence[Tensor], stream: Stream | None) -> Any:
        """Runs into new tensors, and returns the one or a tuple of them. Inputs lie in the memory of its place."""
        direct = self._short_cut
        if direct is None or stream is not None or CAPTURING.get() is not None:
            outputs = tuple(map(Tensor.allocate, self.layouts))
            Invocation(self, inputs, outputs, creates=True).run(stream)
            return outputs if len(outputs) > 1 else outputs[0]
        buffers = []
        for tensor in inputs:
            if tensor.storage.pending:
                tensor.storage.wait()
            buffers.append(tensor.buffer)
        layout = self.layouts[0]
        if self._small:
            buffer: Buffer = HostBuffer(np.empty(layout.shape, layout.dtype))
        else:
            buffer = self.place.home.allocate(layout.nbytes)
        buffers.append(buffer)
        direct.run(buffers)
        return Tensor(Storage(buffer, layout), layout, buffer)


def check_tensor(what: str, given: object, spec: TensorSpec | Layout, place: Place | None) -> None:
    if not isinstance(given, Tensor):
        raise InputError(f"{what} must be a Tensor, not {type(given).__name__}")
    layout = given.layout
    if place is not None and layout.place.home is not place.home:
        raise InputError(f"{what} is on {layout.place.home}, not on {place.home}: move it with .to({place.name!r})")
    if layout.shape != spec.shape or layout.dtype != spec.dtype:
        raise InputError(f"{what} must be {TensorSpec(spec.dtype, spec.shape)}, not {given.spec}")


class Invocation:
    """A call with all of its tensors, which fit it. `creates` says that the outputs were allocated for it."""

    def __init__(self, call: Call, inputs: Sequence[Tensor], outputs: Sequence[Tensor], *, creates: bool = False):
        self.call, self.inputs, self.outputs, self.creates = call, inputs, outputs, creates
        tensors = [*map(inputs.__getitem__, call.fed), *outputs]
        self._buffers = [tensor.buffer for tensor in tensors]
        self._memories = [tensor.layout.place.memory for tensor in tensors]
        direct = call.bound.direct
        self._direct = direct if direct is not None and {memory_of(direct.backend)} == set(self._memories) else None
        self._staged = [] if creates else needing_staging(inputs, outputs, call.in_place if self._direct else ())

    def shortcut(self) -> Callable[[], object] | None:
        """The least that runs it, when nothing is pending on its tensors and there is no stream or workspace."""
        return None if self._direct is None or self._staged else self._direct.bound(self._buffers)

    def checked_workspace(self, given: Any, nbytes: int) -> Tensor:
        place = self.call.place
        workspace = given if isinstance(given, Tensor) else wrap(given, None, place.backends)
        check_tensor("the workspace", workspace, workspace.layout, place)
        if workspace.readonly or not workspace.is_contiguous:
            raise InputError("the workspace must be writable and contiguous")
        if workspace.nbytes < nbytes:
            raise InputError(f"the workspace has {workspace.nbytes:,} bytes, and {self.call.label} needs {nbytes:,}")
        if any(spans_meet(workspace, tensor) for tensor in (*self.inputs, *self.outputs)):
            raise InputError("the workspace overlaps an input or an output")
        return workspace

    def run(self, stream: Stream | None = None, workspace: Tensor | None = None) -> None:
        if stream is None and (capturing := CAPTURING.get()) and capturing.place.home is self.call.place.home:
            stream = capturing
        if stream is not None:
            if not hasattr(stream, "submit"):
                raise InputError(f"stream must be an opdock.Stream, not {stream!r}")
            stream.submit(self, workspace)
            return
        for tensor in self.inputs:
            if tensor.storage.pending:
                tensor.storage.wait()
        for tensor in self.outputs if workspace is None else (*self.outputs, workspace):
            if tensor.storage.pending:
                tensor.storage.wait(writing=True)
        self.perform(workspace)

    def perform(self, workspace: Tensor | None, worker: Worker | None = None) -> object:
        """The work itself, with nothing left to wait for. It returns what a queue may still be using."""
        call, direct, buffers = self.call, self._direct, self._buffers
        stand_ins = {}
        for index in self._staged:
            stand_ins[index] = Tensor.allocate(self.outputs[index].layout.compact)
            buffers = [*buffers]
            buffers[len(call.fed) + index] = stand_ins[index].buffer
        scratch = None
        if workspace is not None and 0 < call.workspace_size <= workspace.nbytes:
            scratch = workspace.buffer.part(-position(workspace)[1] % ALIGNMENT, call.workspace_size - ALIGNMENT + 1)
        if worker is not None and direct is not None and direct.backend is worker.backend:
            scratch = worker.workspace(direct.launch.workspace_size) if scratch is None else scratch
            worker.submit(direct.launch, direct.arguments(buffers), scratch)
        else:
            if worker is not None:
                worker.drain()
            if direct is not None and scratch is None:
                direct.run(buffers)
            else:
                call.bound.run(
                    buffers, self._memories, workspaces=None if scratch is None else {call.place.home: scratch}
                )
        if worker is not None and stand_ins:
            worker.drain()
        for index, stand_in in stand_ins.items():
            _copy(stand_in, self.outputs[index])
        return scratch


def _copy(dense: Tensor, target: Tensor) -> None:
    if target.layout.dense:
        dense.buffer.copy_to(target.buffer)
    else:
        target.poke(dense.peek())


class Rerun:
    """An invocation to run many times, at the least cost."""

    def __init__(self, invocation: Invocation, workspace_size: int) -> None:
        self.invocation, self.workspace_size = invocation, workspace_size
        self._shortcut = invocation.shortcut()
        self._storages = tuple({tensor.storage for tensor in (*invocation.inputs, *invocation.outputs)})

    def run(self, stream: Stream | None = None, workspace: Any = None) -> None:
        """Enqueues it on `stream`, or without one runs it to its end."""
        if stream is None and workspace is None and self._shortcut is not None and CAPTURING.get() is None:
            for storage in self._storages:
                if storage.pending:
                    break
            else:
                self._shortcut()
                return
        self._run_with_checks(stream, workspace)

    def _run_with_checks(self, stream: Stream | None, workspace: Any) -> None:
        if workspace is not None:
            workspace = self.invocation.checked_workspace(workspace, self.workspace_size)
        self.invocation.run(stream, workspace)
