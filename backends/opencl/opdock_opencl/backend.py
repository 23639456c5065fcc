"""The backend, and streams as OpenCL command queues."""

from __future__ import annotations

from collections.abc import Sequence

import pyopencl as cl

from opdock.plugin import (
    VIEWS,
    Backend,
    BackendError,
    Buffer,
    Graph,
    Launch,
    Mark,
    Node,
    Options,
    Program,
    Queue,
    dtypes,
)
from opdock_opencl.device import Device, driver_calls, find_devices, open_device
from opdock_opencl.kernels import COPY
from opdock_opencl.kernels.base import OpenClKernel
from opdock_opencl.program import OpenClLaunch, OpenClProgram


class OpenClBackend(Backend):
    host_memory = False

    @classmethod
    def devices(cls) -> Sequence[str]:
        opened = [_opened_or_why_not(handle) for handle in find_devices()]
        if not any(isinstance(device, Device) for device in opened):
            raise BackendError(str(opened[0]))
        return [device.description if isinstance(device, Device) else f"unusable: {device}" for device in opened]

    def open(self, device: str | None) -> None:
        """Without a number, the first device that works."""
        handles = find_devices()
        if device is not None:
            if not (device.isdecimal() and int(device) < len(handles)):
                listed = ", ".join(f"{self.name}:{n} ({handle.name.strip()})" for n, handle in enumerate(handles))
                raise BackendError(f"there is no OpenCL device {device!r}; there are: {listed}")
            handles = [handles[int(device)]]
        problems = []
        for opened in map(_opened_or_why_not, handles):
            if isinstance(opened, Device):
                self.device = opened
                return
            problems.append(opened)
        raise problems[0]

    def allocate(self, nbytes: int) -> Buffer:
        return self.device.allocate(nbytes)

    def queue(self) -> Queue:
        return _Queue(self.device)

    def refusal(self, node: Node, options: Options) -> str | None:
        for dtype in (value.dtype for value in (*node.inputs, *node.outputs)):
            if dtype == dtypes.FLOAT64 and not self.device.has_float64:
                return f"{self.device.name} has no float64 (cast the model to float32 to run it there)"
            if dtype.itemsize not in (1, 2, 4, 8) or dtype.kind in "OSU":
                return f"it has no {dtype}"
        selected = None if node.op in VIEWS else options.select(node)
        if selected is None or isinstance(selected, OpenClKernel):
            return None
        return selected if isinstance(selected, str) else f"the kernel {selected.name} is not an OpenClKernel"

    def compile(self, graph: Graph, options: Options) -> Program:
        return OpenClProgram(self.device, self.device.tiling, self.schedule(graph, options, COPY), options)


def _opened_or_why_not(handle: cl.Device) -> Device | BackendError:
    try:
        return open_device(handle)
    except BackendError as error:
        return error


class _Queue(Queue):
    def __init__(self, device: Device) -> None:
        self._commands = device.timed_queue()

    def submit(self, launch: Launch, buffers: Sequence[Buffer], workspace: Buffer) -> None:
        assert isinstance(launch, OpenClLaunch)
        launch.submit(self._commands, buffers, workspace, wait=False)

    def mark(self) -> Mark:
        return _Mark(self._commands)


class _Mark(Mark):
    def __init__(self, commands: cl.CommandQueue) -> None:
        with driver_calls():
            self._event = cl.enqueue_marker(commands)
            commands.flush()

    def reached(self) -> bool:
        with driver_calls():
            return self._event.command_execution_status <= cl.command_execution_status.COMPLETE  # failures are below

    def wait(self) -> float:
        with driver_calls():
            self._event.wait()
            return self._event.profile.end / 1e9
