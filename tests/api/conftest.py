"""Most tests run twice: on cpu, and on a device whose memory is its own and whose queue works as late as it may."""

import threading
import time

import pytest

from opdock.plugin import Backend, Buffer, Launch, Mark, Program, Queue
from opdock.plugin.discovery import registry


class DeviceBuffer(Buffer):
    def __init__(self, hidden):
        self.hidden, self.nbytes = hidden, hidden.nbytes

    def part(self, offset, nbytes):
        return DeviceBuffer(self.hidden.part(offset, nbytes))

    def read(self, into):
        self.hidden.read(into)

    def write(self, data):
        self.hidden.write(data)


class DeviceLaunch(Launch):
    def __init__(self, launch, can_fail):
        self.launch, self.can_fail, self.workspace_size = launch, can_fail, launch.workspace_size

    def run(self, buffers, workspace):
        assert workspace.nbytes >= self.workspace_size
        self.launch.run([buffer.hidden for buffer in buffers], workspace.hidden)

    def trace(self, buffers, workspace, *, capture=False):
        raise NotImplementedError


class DeviceProgram(Program):
    def __init__(self, program):
        self.program, self.steps, self.constant_bytes = program, program.steps, program.constant_bytes

    def bind(self, sizes):
        return DeviceLaunch(self.program.bind(sizes), any(step.op == "Gather" for step in self.steps))


class LazyMark(Mark):
    def __init__(self, queue):
        self.queue, self.position = queue, len(queue.submitted)

    def reached(self):
        return self.queue.done >= self.position

    def wait(self):
        self.queue.catch_up(self.position)
        return time.perf_counter()


class LazyQueue(Queue):
    def __init__(self):
        self.submitted, self.done = [], 0

    def submit(self, launch, buffers, workspace):
        self.submitted.append((launch, buffers, workspace))
        if launch.can_fail:
            self.catch_up(len(self.submitted))

    def catch_up(self, position):
        while self.done < position:
            (launch, buffers, workspace), self.submitted[self.done] = self.submitted[self.done], None
            self.done += 1
            launch.run(buffers, workspace)

    def mark(self):
        return LazyMark(self)


class Device(Backend):
    """It borrows the cpu backend's kernels."""

    host_memory, runs_definitions = False, True

    def open(self, device):
        self.cpu, self.compiled = registry().open("cpu"), []

    def allocate(self, nbytes):
        buffer = self.cpu.allocate(nbytes)
        buffer.bytes[:] = 0xFF
        return DeviceBuffer(buffer)

    def queue(self):
        return LazyQueue()

    def refusal(self, node, options):
        return self.cpu.refusal(node, options)

    def compile(self, graph, options):
        self.compiled.append(DeviceProgram(self.cpu.compile(graph, options)))
        return self.compiled[-1]


@pytest.fixture
def device():
    return Device("cpu", "remote")


@pytest.fixture(params=["cpu", "device"])
def backend(request, device):
    return device if request.param == "device" else "cpu"


@pytest.fixture
def hold():
    """`hold(stream)` stops the stream until the event that it returns is set."""
    gates = []

    def stop(stream):
        gates.append(threading.Event())
        stream.callback(gates[-1].wait, 60)
        return gates[-1]

    yield stop
    for gate in gates:
        gate.set()
