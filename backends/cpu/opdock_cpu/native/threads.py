"""The process's one pool of worker threads. They run only native code, and Python does not know of them."""

import ctypes
import mmap
import os
import threading
from typing import NamedTuple

from opdock_cpu.native.nests import nest_address
from opdock_cpu.records import Word

MAX_THREADS = 256

# The pool's memory: its `Services`, then these, each far enough from the others not to share a cache line.
TAKEN, JOB, DONE, SEATS = 128, 256, 384, 512
# Each thread's seat. The first belongs to whichever caller has taken the pool.
RANGE, ASLEEP, LOCK, POOL, SEAT_BYTES = 0, 8, 16, 24, 128


class Services(NamedTuple):
    """C functions that need no interpreter lock."""

    yield_core: Word
    acquire_lock: Word
    release_lock: Word


class Job(NamedTuple):
    command: Word
    frame: Word
    scratch: Word
    scratch_bytes: Word
    threads: Word
    round: Word


def _python_function(name: str, *arguments: type) -> "ctypes._CFunctionType":
    return ctypes.PYFUNCTYPE(ctypes.c_size_t, *arguments)((name, ctypes.pythonapi))


class Pool:
    def __init__(self) -> None:
        self._bytes = SEATS + MAX_THREADS * SEAT_BYTES
        # Never freed: workers may still be spinning on it while the interpreter shuts down.
        block = _python_function("PyMem_RawMalloc", ctypes.c_size_t)(self._bytes + mmap.PAGESIZE)
        self.address: int = block + -block % mmap.PAGESIZE
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self.size, self._lock = 1, threading.Lock()
        ctypes.memset(self.address, 0, self._bytes)
        python = ctypes.pythonapi
        services = Services(ctypes.CDLL(None).sched_yield, python.PyThread_acquire_lock, python.PyThread_release_lock)
        for index, function in enumerate(services):
            self._write(8 * index, ctypes.cast(function, ctypes.c_void_p).value or 0)

    def _write(self, offset: int, word: int) -> None:
        ctypes.c_size_t.from_address(self.address + offset).value = word

    def grow(self, size: int) -> None:
        """If the system grants no more threads, the others take over their work."""
        serve = nest_address("pool", "serve")
        with self._lock:
            for seat in range(SEATS + self.size * SEAT_BYTES, SEATS + size * SEAT_BYTES, SEAT_BYTES):
                lock = _python_function("PyThread_allocate_lock")()
                _python_function("PyThread_acquire_lock", ctypes.c_size_t, ctypes.c_int)(lock, 1)
                self._write(seat + LOCK, lock)
                self._write(seat + POOL, self.address)
                start = _python_function("PyThread_start_new_thread", ctypes.c_size_t, ctypes.c_size_t)
                start(serve, self.address + seat)
            self.size = max(self.size, size)


WORKERS = Pool()
