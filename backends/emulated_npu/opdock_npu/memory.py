"""Device memory. The host reaches it only by copies, and it runs out where the profile says."""

import gc
import threading
import weakref

from opdock.plugin import Array, BackendError, Buffer, HostBuffer


class DeviceBuffer(Buffer):
    __slots__ = ("_storage", "_whole")

    def __init__(self, storage: HostBuffer, whole: "DeviceBuffer | None" = None) -> None:
        self._storage, self._whole, self.nbytes = storage, whole, storage.nbytes

    @property
    def address(self) -> int:
        """For the simulator."""
        return self._storage.address

    def part(self, offset: int, nbytes: int) -> "DeviceBuffer":
        return DeviceBuffer(self._storage.part(offset, nbytes), self._whole or self)

    def read(self, into: Array) -> None:
        self._storage.read(into)

    def write(self, data: Array) -> None:
        self._storage.write(data)


class DeviceMemory:
    def __init__(self, capacity: int) -> None:
        self.capacity, self.used = capacity, 0
        self._lock = threading.RLock()  # a finaliser may run while its own thread allocates

    def allocate(self, nbytes: int) -> DeviceBuffer:
        with self._lock:
            if self.used + nbytes > self.capacity:
                gc.collect()  # a dropped model may linger in a reference cycle
            if self.used + nbytes > self.capacity:
                raise BackendError(
                    f"the NPU has no room for {nbytes:,} more bytes: "
                    f"{self.used:,} are in use, and its profile's memory.bytes is {self.capacity:,}"
                )
            buffer = DeviceBuffer(HostBuffer.allocate(nbytes))
            self.used += nbytes
        weakref.finalize(buffer, self._release, nbytes).atexit = False
        return buffer

    def _release(self, nbytes: int) -> None:
        with self._lock:
            self.used -= nbytes
