"""A region as one table of commands. A run is one native call, broken only by kernels written in Python."""

from __future__ import annotations

import ctypes
import itertools
import struct
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

from opdock.plugin import (
    Arena,
    Buffer,
    Error,
    HostBuffer,
    HostCall,
    HostMemory,
    Launch,
    Options,
    Program,
    Sizes,
    Step,
    StepInfo,
    StepTrace,
    UnsupportedError,
    blame,
    index_error,
    overwritable,
    trace_steps,
)
from opdock_cpu.kernels.base import NativeKernel, Work, thread_count
from opdock_cpu.native.nests import nest_address
from opdock_cpu.native.threads import WORKERS
from opdock_cpu.records import Fault, Product, Segment, Winograd
from opdock_cpu.table import Table

ALIGNMENT = 64
MAX_BUFFERS = 30_000  # their numbers must fit in the top bits of an address


@cache
def _run_commands() -> Callable[[int, bytes], int]:
    prototype = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_char_p)
    return prototype(nest_address("pool", "run_commands", "int64(int64, int64)"))


def _with_following(works: list[Work]) -> list[Work]:
    """Tells each product where the next one's weights start, so that it can prefetch them."""
    following: Any = 0
    linked = []
    for work in reversed(works):
        takes = isinstance(work.record, Product | Winograd)
        linked.append(work._replace(record=work.record._replace(following=following)) if takes else work)
        following = work.first_weights or following
    return linked[::-1]


class NativeProgram(Program):
    def __init__(self, steps: Sequence[Step], buffer_count: int, options: Options) -> None:
        if buffer_count > MAX_BUFFERS:
            raise UnsupportedError(f"{buffer_count:,} inputs and outputs are over the limit of {MAX_BUFFERS:,}")
        self.steps = [StepInfo.of(step) for step in steps]
        self.outputs = [step.outputs for step in steps]
        self.in_place = overwritable(steps)
        self.threads = thread_count(options)
        self.pack_frame = struct.Struct(f"{2 + buffer_count}Q").pack
        by_step = [list(step.kernel.work(step, self.threads)) if _is_native(step) else [] for step in steps]  # type: ignore[attr-defined]
        self.calls = {index: HostCall.of(step) for index, step in enumerate(steps) if not _is_native(step)}
        self.first_commands = [0, *itertools.accumulate(map(len, by_step))]
        uses = (
            [*step.allocations, *(view.allocation for work in works for view in work.temporaries)]
            for step, works in zip(steps, by_step, strict=True)
        )
        self.arena = Arena(uses, ALIGNMENT, centered=True)
        works = _with_following([work for works in by_step for work in works])
        self.scratch_needs = {0, *(work.scratch for work in works)}
        self.task_counts = {1, *(work.tasks for work in works)}
        commands = [word for work in works for word in (work.nest, work.record, work.tasks, work.rounds)]
        self.table = Table(commands, self.arena.slot_of, options.prepare("cpu constants", dict))
        self.constant_bytes = sum(array.nbytes for array in self.table.arrays.values())

    def bind(self, sizes: Sizes) -> Launch:
        return _NativeLaunch(self, sizes)


def _is_native(step: Step) -> bool:
    return isinstance(step.kernel, NativeKernel)


class _NativeLaunch(Launch):
    """The workspace has the `Fault`, then the arena, then each thread's scratch."""

    def __init__(self, program: NativeProgram, sizes: Sizes) -> None:
        self.program, self.sizes = program, sizes
        self.offsets = [ALIGNMENT + offset for offset in program.arena.offsets(sizes)]
        self.table = program.table.bind(sizes, self.offsets)
        self.threads = min(program.threads, max(map(sizes.__getitem__, program.task_counts)))
        scratch = max(map(sizes.__getitem__, program.scratch_needs))
        self.scratch_bytes = scratch + -scratch % ALIGNMENT + ALIGNMENT
        self.workspace_size = self.offsets[-1] + self.threads * self.scratch_bytes
        self._whole = self._segment(0, len(program.steps))
        self._address, self._native = ctypes.addressof(self._whole), _run_commands()

    def _segment(self, first_step: int, stop_step: int) -> ctypes.Array[ctypes.c_int64]:
        first, stop = (self.program.first_commands[step] for step in (first_step, stop_step))
        words = Segment(
            WORKERS.address, self.table.address, first, stop, self.threads, self.offsets[-1], self.scratch_bytes
        )
        return (ctypes.c_int64 * len(words))(*words)

    def _frame(self, buffers: Sequence[Any], workspace: Any) -> bytes:
        if self.threads > WORKERS.size:
            WORKERS.grow(self.threads)
        return self.program.pack_frame(0, workspace.address, *[buffer.address for buffer in buffers])

    def run(self, buffers: Sequence[Buffer], workspace: Buffer) -> None:
        frame = self._frame(buffers, workspace)
        if self.program.calls:
            self._run_steps(0, len(self.program.steps), frame, self._memory(buffers, workspace))
        elif (faulted := self._native(self._address, frame)) >= 0:
            raise self._fault(faulted, workspace)

    def bound(self, buffers: Sequence[Buffer], workspace: Buffer) -> Callable[[], object]:
        if self.program.calls or self.threads > 1:  # a forked child has to start its workers again
            return partial(self.run, buffers, workspace)
        native = partial(self._native, self._address, self._frame(buffers, workspace))

        def rerun(_kept_alive: object = buffers) -> None:
            if (faulted := native()) >= 0:
                raise self._fault(faulted, workspace)

        return rerun

    def trace(self, buffers: Sequence[Buffer], workspace: Buffer, *, capture: bool = False) -> list[StepTrace]:
        frame, memory = self._frame(buffers, workspace), self._memory(buffers, workspace)
        return trace_steps(self.program.outputs, lambda n: self._run_steps(n, n + 1, frame, memory), memory, capture)

    def _memory(self, buffers: Sequence[Buffer], workspace: Buffer) -> HostMemory:
        return HostMemory(buffers, workspace, self.program.arena, self.offsets, self.sizes)

    def _run_steps(self, first: int, stop: int, frame: bytes, memory: HostMemory) -> None:
        for pause in [*(index for index in self.program.calls if first <= index < stop), stop]:
            if pause > first:
                segment = self._segment(first, pause)
                if (faulted := self._native(ctypes.addressof(segment), frame)) >= 0:
                    raise self._fault(faulted, memory.workspace)
            if pause < stop:
                self.program.calls[pause](memory)
            first = pause + 1

    def _fault(self, command: int, workspace: Buffer) -> Error:
        assert isinstance(workspace, HostBuffer)
        fault = Fault(*struct.unpack_from(f"{len(Fault._fields)}q", workspace.bytes.data))
        step = self.program.steps[sum(first <= command for first in self.program.first_commands) - 1]
        return blame(index_error(fault.culprit, fault.size), step.op, step.sources)
