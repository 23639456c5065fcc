"""A region as a list of kernel launches, replayed with their arguments already set."""

from __future__ import annotations

import itertools
import struct
import threading
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import cast

import numpy as np
import pyopencl as cl

from opdock.plugin import (
    Allocation,
    Arena,
    Array,
    Buffer,
    Launch,
    Options,
    Program,
    Sizes,
    Step,
    StepInfo,
    StepTrace,
    UnsupportedError,
    View,
    blame,
    dtypes,
    index_error,
    overwritable,
)
from opdock_opencl.device import Device, DeviceBuffer, driver_calls
from opdock_opencl.kernels.base import OpenClKernel
from opdock_opencl.source import Context, Dispatch, link
from opdock_opencl.tiling import Tiling

# Kernels index with 32 bits, which GPUs do much faster than 64. The margin is for rounding up to whole tiles.
MAX_ELEMENTS = 2**31 - 2**20
_NO_FAULT = np.zeros(1, np.int64)
_SERIALS = itertools.count()


class OpenClProgram(Program):
    def __init__(self, device: Device, tiling: Tiling, steps: Sequence[Step], options: Options) -> None:
        self.device, self.steps = device, [StepInfo.of(step) for step in steps]
        self.in_place = overwritable(steps)
        self.outputs = [step.outputs for step in steps]
        fault = View.allocate(dtypes.INT64, (4,))
        context = Context(tiling, options, device.upload, fault, 0)
        self.dispatches = [
            (number, dispatch)
            for number, step in enumerate(steps)
            for dispatch in cast(OpenClKernel, step.kernel).dispatches(step, replace(context, step_number=number))
        ]
        uses = [[view.allocation for view in step.outputs] for step in steps]
        for number, dispatch in self.dispatches:
            uses[number] += [pointer.place for pointer in dispatch.pointers if isinstance(pointer.place, Allocation)]
        self.fault = fault if any(fault.allocation in step for step in uses) else None
        throughout = [fault.allocation] if self.fault else []
        self.arena = Arena([throughout, *uses, throughout], alignment=128)
        places = {pointer.place for _, dispatch in self.dispatches for pointer in dispatch.pointers}
        self.constant_bytes = sum(place.nbytes for place in places if isinstance(place, Buffer))
        self.kernels = device.kernels(dispatch.code for _, dispatch in self.dispatches)
        # A kernel object holds its arguments. These say for which launch and which memories they were last set.
        self.lock = threading.Lock()
        self.last_launch = -1
        self.last_memories: list[tuple[int, int]] = []

    def bind(self, sizes: Sizes) -> OpenClLaunch:
        return OpenClLaunch(self, sizes)


@dataclass(frozen=True)
class _Call:
    """A dispatch at fixed sizes. Each place is a constant or the number of one of a run's memories, with an offset."""

    kernel: cl.Kernel
    places: list[tuple[DeviceBuffer | int, int]]
    memories: frozenset[int]
    numbers: bytes
    items: tuple[int]
    group: tuple[int]

    def set_arguments(self, memories: Sequence[DeviceBuffer]) -> None:
        offsets = []
        for position, (place, offset) in enumerate(self.places):
            buffer = memories[place] if isinstance(place, int) else place
            self.kernel.set_arg(position, buffer.memory)
            offsets.append(buffer.offset + offset)
        self.kernel.set_arg(len(offsets), struct.pack(f"{len(offsets)}Q", *offsets) + self.numbers)


class OpenClLaunch(Launch):
    """A run's memories are the arena's chunks, of which the workspace is the first, and then the caller's buffers."""

    def __init__(self, program: OpenClProgram, sizes: Sizes) -> None:
        self.program, self.device, self.sizes, self._serial = program, program.device, sizes, next(_SERIALS)
        self._chunks, self._slots = [0], []
        for start, end in itertools.pairwise(program.arena.offsets(sizes)):
            # The core may allocate a workspace a quarter larger than it is asked to.
            if self._chunks[-1] + end - start > self.device.largest_buffer * 3 // 4:
                self._chunks.append(0)
            self._slots.append((len(self._chunks) - 1, self._chunks[-1]))
            self._chunks[-1] += end - start
        self.workspace_size = self._chunks[0]
        self._calls_by_step: list[list[_Call]] = [[] for _ in program.steps]
        for (step, dispatch), kernel in zip(program.dispatches, program.kernels, strict=True):
            self._calls_by_step[step].append(self._call(step, dispatch, kernel))
        self._calls = list(itertools.chain.from_iterable(self._calls_by_step))

    def _place(self, allocation: Allocation, offset: int) -> tuple[int, int]:
        if allocation.argument is not None:
            return len(self._chunks) + allocation.argument, offset
        chunk, start = self._slots[self.program.arena.slot_of[allocation]]
        return chunk, start + offset

    def _call(self, step: int, dispatch: Dispatch, kernel: cl.Kernel) -> _Call:
        sizes, numbers = self.sizes, self.sizes.shape(dispatch.sizes)
        largest = max(*(sizes[pointer.elements] for pointer in dispatch.pointers), *map(abs, numbers))
        if largest > MAX_ELEMENTS:
            info = self.program.steps[step]
            complaint = f'opencl indexes up to {MAX_ELEMENTS:,} elements, not {largest:,}. Use backend="cpu"'
            raise blame(UnsupportedError(complaint), info.op, info.sources)
        places: list[tuple[DeviceBuffer | int, int]] = [
            self._place(pointer.place, sizes[pointer.offset])
            if isinstance(pointer.place, Allocation)
            else (cast(DeviceBuffer, pointer.place), sizes[pointer.offset])
            for pointer in dispatch.pointers
        ]
        packed = struct.pack(f"{len(dispatch.literals)}Q{len(numbers)}i0Q", *dispatch.literals, *numbers)
        memories = frozenset(place for place, _ in places if isinstance(place, int))
        items = sizes[dispatch.groups] * dispatch.group
        return _Call(kernel, places, memories, packed, (items,), (dispatch.group,))

    def _memories(self, buffers: Sequence[Buffer], workspace: Buffer) -> list[DeviceBuffer]:
        return cast(list[DeviceBuffer], [workspace, *map(self.device.allocate, self._chunks[1:]), *buffers])

    def _part(self, view: View, memories: Sequence[DeviceBuffer]) -> DeviceBuffer:
        memory, offset = self._place(view.allocation, 0)
        return memories[memory].part(offset, self.sizes[view.allocation.nbytes])

    def _enqueue(
        self, queue: cl.CommandQueue, memories: Sequence[DeviceBuffer], calls: Sequence[_Call]
    ) -> list[cl.Event]:
        program, current = self.program, [(memory.serial, memory.offset) for memory in memories]
        with program.lock:
            earlier = program.last_memories if program.last_launch == self._serial else []
            changed = {
                number for number, pair in enumerate(itertools.zip_longest(current, earlier)) if pair[0] != pair[1]
            }
            program.last_launch = -1
            for call in self._calls if changed else ():
                if not changed.isdisjoint(call.memories):
                    call.set_arguments(memories)
            program.last_launch, program.last_memories = self._serial, current
            return [cl.enqueue_nd_range_kernel(queue, call.kernel, call.items, call.group) for call in calls]

    def _clear_fault(self, queue: cl.CommandQueue, memories: Sequence[DeviceBuffer]) -> None:
        if self.program.fault:
            part = self._part(self.program.fault, memories)
            cl.enqueue_fill_buffer(queue, part.memory, _NO_FAULT, part.offset, part.nbytes)

    def _finish(self, queue: cl.CommandQueue, memories: Sequence[DeviceBuffer], last: cl.Event) -> None:
        if self.program.fault is None:
            last.wait()
            return
        part, report = self._part(self.program.fault, memories), np.empty(4, np.int64)
        cl.enqueue_copy(queue, report, part.memory, src_offset=part.offset)
        failed, step, index, size = report.tolist()
        if failed:
            raise blame(index_error(index, size), self.program.steps[step].op, self.program.steps[step].sources)

    def submit(self, queue: cl.CommandQueue, buffers: Sequence[Buffer], workspace: Buffer, *, wait: bool) -> None:
        """It waits in any case if it can fail on its data, or holds chunks that go back to the pool."""
        with driver_calls():
            memories = self._memories(buffers, workspace)
            try:
                self._clear_fault(queue, memories)
                events = self._enqueue(queue, memories, self._calls)
            except BaseException:
                queue.finish()  # the caller is about to release what the kernels so far are using
                raise
            if wait or self.program.fault or len(self._chunks) > 1:
                self._finish(queue, memories, events[-1])
            else:
                queue.flush()

    def listing(self) -> str:
        codes = {dispatch.code.name: dispatch.code for _, dispatch in self.program.dispatches}
        return link(codes.values(), self.device.has_float64)

    def run(self, buffers: Sequence[Buffer], workspace: Buffer) -> None:
        self.submit(self.device.queue, buffers, workspace, wait=True)

    def trace(self, buffers: Sequence[Buffer], workspace: Buffer, *, capture: bool = False) -> list[StepTrace]:
        with driver_calls(), self.device.timed_queue() as queue:
            memories, captured = self._memories(buffers, workspace), []
            events: list[list[cl.Event]] = []
            self._clear_fault(queue, memories)
            for calls, outputs in zip(self._calls_by_step, self.program.outputs, strict=True):
                events.append(self._enqueue(queue, memories, calls) or [cl.enqueue_marker(queue)])
                if capture:
                    queue.finish()
                captured.append(tuple(self._read(view, memories) for view in outputs if capture))
            self._finish(queue, memories, events[-1][-1])
            spans = np.array([(own[0].profile.start, own[-1].profile.end) for own in events])
        seconds = ((spans - spans[0, 0]) / 1e9).tolist()
        return [StepTrace(start, end - start, kept) for (start, end), kept in zip(seconds, captured, strict=True)]

    def _read(self, view: View, memories: Sequence[DeviceBuffer]) -> Array:
        part, itemsize = self._part(view, memories), view.dtype.itemsize
        part.read(contents := np.empty(part.nbytes, np.uint8))
        strides = [stride * itemsize for stride in self.sizes.shape(view.strides)]
        return np.ndarray(
            self.sizes.shape(view.shape), view.dtype, contents, self.sizes[view.offset] * itemsize, strides
        )
