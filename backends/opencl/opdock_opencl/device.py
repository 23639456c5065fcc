"""Finding and opening devices, their memory, and the driver's failures in words."""

from __future__ import annotations

import itertools
import os
import threading
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
import pyopencl as cl
from pyopencl.tools import ImmediateAllocator, MemoryPool

from opdock.plugin import Array, BackendError, Buffer, as_bytes
from opdock_opencl import storage
from opdock_opencl.source import Code, link
from opdock_opencl.tiling import Tiling

_INSTALL = "Install your GPU's OpenCL driver, or PoCL to use the CPU (on Debian: apt-get install pocl-opencl-icd)"
_OUT_OF_MEMORY = (
    cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE,
    cl.status_code.OUT_OF_RESOURCES,
    cl.status_code.OUT_OF_HOST_MEMORY,
)
_USE_LESS = 'Use a smaller batch, release tensors and models that are no longer needed, or use backend="cpu"'
_PROBE = "kernel void probe(global int *answer) { *answer = 42; }"
_SERIALS = itertools.count()
_WORTH_CHECKING = 1 << 16  # bytes


@cache
def _first_process() -> int:
    return os.getpid()


@contextmanager
def driver_calls() -> Iterator[None]:
    """Surrounds every use of the driver. A forked child lacks the driver's threads, and would wait for them forever."""
    if _first_process() != os.getpid():
        raise BackendError(
            "OpenCL cannot be used after fork, because the parent process has already started the driver. "
            'Start workers with multiprocessing.get_context("spawn"), or use opencl only in the children'
        )
    try:
        yield
    except cl.Error as error:
        if error.code in _OUT_OF_MEMORY:
            raise BackendError(f"the OpenCL device is out of memory ({error}). {_USE_LESS}") from error
        raise BackendError(f"the OpenCL driver failed: {error}") from error


def find_devices() -> list[cl.Device]:
    """GPUs first, and among those the ones with memory of their own."""
    with driver_calls():
        found = [device for platform in _listed(cl.get_platforms) for device in _listed(platform.get_devices)]
        if not found:
            raise BackendError(f"no OpenCL driver with a device was found. {_INSTALL}")
        return sorted(found, key=lambda device: (not _is_gpu(device), device.host_unified_memory))


def _listed(query: Any) -> list[Any]:
    """Drivers report an empty list as an error."""
    try:
        return list(query())
    except cl.Error:
        return []


def _is_gpu(device: cl.Device) -> bool:
    return bool(device.type & cl.device_type.GPU)


@cache
def open_device(handle: cl.Device) -> Device:
    return Device(handle)


class Device:
    """A device that has built and run a kernel. Some drivers list devices on which they cannot."""

    def __init__(self, handle: cl.Device) -> None:
        self.handle, self.name = handle, handle.name.strip()
        self.description = f"{self.name} ({'GPU' if _is_gpu(handle) else 'CPU'}, {handle.version.strip()})"
        self.has_float64 = "cl_khr_fp64" in handle.extensions.split()
        self.largest_buffer, self.largest_group = handle.max_mem_alloc_size, handle.max_work_group_size
        self.folder = storage.folder_of(handle)
        self.tiling_file = self.folder / "tiling.json"
        self.tiling = self._chosen_tiling()
        self._programs: dict[str, cl.Program] = {}
        self._unpooled_bytes: dict[int, int] = {}
        self._building = threading.Lock()
        with driver_calls():
            self.context = cl.Context([handle])
            self.queue = cl.CommandQueue(self.context)
            self._pool = MemoryPool(ImmediateAllocator(self.queue))
            self._probe()

    def default_tiling(self, shape: str | None = None) -> Tiling:
        if shape == "gpu" or (shape is None and self.handle.type != cl.device_type.CPU):
            return Tiling.for_gpu(self.largest_group)
        return Tiling.for_cpu(self.handle.native_vector_width_float)

    def _chosen_tiling(self) -> Tiling:
        forced = os.environ.get("OPDOCK_OPENCL_TILING")
        if not forced:
            return Tiling.read(self.tiling_file, self.largest_group) or self.default_tiling()
        if forced not in ("cpu", "gpu"):
            raise BackendError(f"OPDOCK_OPENCL_TILING must be 'cpu' or 'gpu', not {forced!r}")
        return self.default_tiling(forced)

    def _probe(self) -> None:
        kernel, answer = cl.Kernel(self._compile(_PROBE), "probe"), self.upload(np.zeros(1, np.int32))
        kernel.set_arg(0, answer.memory)
        cl.enqueue_nd_range_kernel(self.queue, kernel, (1,), (1,))
        answer.read(received := np.empty(4, np.uint8))
        if received.view(np.int32)[0] != 42:
            raise BackendError(f"the OpenCL driver of {self.name} gives wrong results. {_INSTALL}")

    def _compile(self, text: str) -> cl.Program:
        options = ["-cl-std=CL1.2", "-w"]
        if self.handle.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT:
            options.append("-cl-fp32-correctly-rounded-divide-sqrt")
        try:
            return storage.build(self.context, text, options, self.folder)
        except cl.Error as error:
            advice = _INSTALL if text is _PROBE else 'Update the driver, or use backend="cpu"'
            raise BackendError(f"the OpenCL driver of {self.name} cannot compile. {advice}.\n{error}") from error

    def kernels(self, codes: Iterable[Code]) -> list[cl.Kernel]:
        """A kernel object of its own for each. New ones are built together, since every build has a fixed cost."""
        codes = list(codes)
        with driver_calls(), self._building:
            if missing := {code.name: code for code in codes if code.name not in self._programs}:
                self._programs |= dict.fromkeys(missing, self._compile(link(missing.values(), self.has_float64)))
            return [cl.Kernel(self._programs[code.name], code.name) for code in codes]

    def timed_queue(self) -> cl.CommandQueue:
        with driver_calls():
            return cl.CommandQueue(self.context, properties=cl.command_queue_properties.PROFILING_ENABLE)

    def allocate(self, nbytes: int, *, pooled: bool = True) -> DeviceBuffer:
        if nbytes > self.largest_buffer:
            raise BackendError(
                f"{self.name} is out of memory: a tensor needs {nbytes:,} bytes, "
                f"and one buffer holds at most {self.largest_buffer:,}. {_USE_LESS}"
            )
        with driver_calls():
            serial = next(_SERIALS)
            if nbytes >= _WORTH_CHECKING:
                self._make_room(nbytes)
            # The pool rounds sizes up, which could pass the device's limit.
            if pooled and nbytes <= self.largest_buffer // 2:
                return DeviceBuffer(self, self._pool.allocate(max(nbytes, 1)), serial, 0, nbytes)
            memory = _Unpooled(self.context, cl.mem_flags.READ_WRITE, max(nbytes, 1))
        self._unpooled_bytes[serial] = nbytes
        weakref.finalize(memory, self._unpooled_bytes.pop, serial)
        return DeviceBuffer(self, memory, serial, 0, nbytes)

    def _make_room(self, nbytes: int) -> None:
        """Drivers promise memory that they lack. On a CPU, touching that would get the process killed."""
        room = self.handle.global_mem_size - sum(list(self._unpooled_bytes.values()))
        if self._pool.managed_bytes + nbytes > room:
            self._pool.free_held()
        if self._pool.managed_bytes + nbytes > room:
            left = max(room - self._pool.managed_bytes, 0)
            raise BackendError(
                f"{self.name} is out of memory: {nbytes:,} bytes are needed and {left:,} are left. {_USE_LESS}"
            )

    def upload(self, array: Array) -> DeviceBuffer:
        """A constant. It goes back to the driver, not to the pool, when its model is released."""
        buffer = self.allocate(array.nbytes, pooled=False)
        buffer.write(as_bytes(array))
        return buffer


class _Unpooled(cl.Buffer):
    """Unlike its base, it takes weak references."""


class DeviceBuffer(Buffer):
    """Kernels take the memory and the offset apart, because OpenCL's sub-buffers must be aligned and cannot nest."""

    __slots__ = ("device", "memory", "offset", "serial")

    def __init__(self, device: Device, memory: Any, serial: int, offset: int, nbytes: int) -> None:
        self.device, self.memory, self.serial, self.offset, self.nbytes = device, memory, serial, offset, nbytes

    def part(self, offset: int, nbytes: int) -> DeviceBuffer:
        return DeviceBuffer(self.device, self.memory, self.serial, self.offset + offset, nbytes)

    def read(self, into: Array) -> None:
        with driver_calls():
            if into.size:
                cl.enqueue_copy(self.device.queue, into, self.memory, src_offset=self.offset)

    def write(self, data: Array) -> None:
        with driver_calls():
            if data.size:
                # A blocking write may return once the data is staged, and a stream's queue would not wait for it.
                cl.enqueue_copy(self.device.queue, self.memory, data, dst_offset=self.offset, is_blocking=False).wait()

    def copy_to(self, target: Buffer) -> None:
        if not (isinstance(target, DeviceBuffer) and target.device is self.device and self.nbytes):
            super().copy_to(target)
            return
        with driver_calls():
            queue, count = self.device.queue, self.nbytes
            cl.enqueue_copy(
                queue, target.memory, self.memory, src_offset=self.offset, dst_offset=target.offset, byte_count=count
            ).wait()
