"""The thread behind a stream, and the record of each piece of work that was given to it."""

from __future__ import annotations

import itertools
import math
import os
import threading
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from opdock.errors import BackendError, Error, InputError, StreamTimeoutError
from opdock.plugin.backend import Backend
from opdock.plugin.buffer import Buffer
from opdock.plugin.program import Launch
from opdock.plugin.queue import Mark

_SERIALS = itertools.count()


class _ThisThread(threading.local):
    serial: float = math.inf  # of the work that it is doing, if it is a worker


_this_thread = _ThisThread()


@dataclass
class Failure:
    """A stream skips its work from a failure until a synchronisation has reported it."""

    error: Error
    reported: bool = False

    def throw(self) -> None:
        raise type(self.error)(str(self.error)) from self.error.__cause__


class Work:
    """`failure` is its own, or the earlier one for which it was skipped."""

    def __init__(self, label: str, stream: int | None = None) -> None:
        self.label, self.stream, self.serial, self.process = label, stream, next(_SERIALS), os.getpid()
        self.finished = threading.Event()
        self.failure: Failure | None = None
        self.time = math.nan
        self.held: list[object] = []  # what must stay alive until the device is done

    @property
    def is_ahead(self) -> bool:
        """Whether it was enqueued after the callback that is asking, so that it may be waiting for that callback."""
        return self.serial >= _this_thread.serial

    def wait(self, timeout: float | None = None) -> None:
        if self.finished.is_set():
            return
        if self.process != os.getpid():
            raise BackendError(f"{self.label} was unfinished when this process forked: synchronize before forking")
        if self.is_ahead:
            raise InputError("a callback cannot wait for its own stream, or for work that was enqueued after it")
        if not self.finished.wait(None if timeout is None else min(timeout, threading.TIMEOUT_MAX)):
            raise StreamTimeoutError(f"{self.label} has not finished after {timeout} seconds")


class Use(NamedTuple):
    """What a piece of work does with some memory. It creates the outputs that were allocated for it."""

    work: Work
    kind: Literal["reads", "writes", "creates"]

    @property
    def is_spent(self) -> bool:
        """Whether there is nothing left to wait for, or to report."""
        return self.work.finished.is_set() and (self.kind == "reads" or self.work.failure is None)

    def check(self) -> None:
        """Raises if the memory lacks what the work should have put there, and the user may not know."""
        failure = self.work.failure
        if failure and (self.kind == "creates" or (self.kind == "writes" and not failure.reported)):
            failure.throw()


class Worker:
    """Feeds one queue in order. It polls the queue's marks while it has more to do, and waits for them when idle."""

    def __init__(self, backend: Backend) -> None:
        from concurrent.futures import ThreadPoolExecutor

        self.backend, self._queue = backend, backend.queue()
        self.serial, self.process = next(_SERIALS), os.getpid()
        self.last: Work | None = None
        self._thread = ThreadPoolExecutor(1, "opdock-stream")
        self._failure: Failure | None = None
        self._on_device: deque[tuple[Work, Mark]] = deque()
        self._workspace: Buffer | None = None

    def enqueue(self, label: str, action: Callable[[], object], after: Sequence[Use] = ()) -> Work:
        """The action runs once the work in `after` is done. It and what it returns live until the device is done."""
        if self.process != os.getpid():
            raise BackendError("a stream does not survive a fork: make a new one in this process")
        work = Work(label, self.serial)
        work.held.append(action)
        earlier, self.last = self.last, work
        try:
            self._thread.submit(self._perform, work, after)
        except RuntimeError as error:
            self.last = earlier
            raise BackendError(f"the stream's thread cannot take {label}: {error}") from error
        return work

    def submit(self, launch: Launch, buffers: Sequence[Buffer], workspace: Buffer) -> None:
        self._queue.submit(launch, buffers, workspace)

    def workspace(self, nbytes: int) -> Buffer:
        """Launches on one queue never overlap, so they share one."""
        if self._workspace is None or self._workspace.nbytes < nbytes:
            self._workspace = self.backend.allocate(nbytes)
        return self._workspace

    def _perform(self, work: Work, after: Sequence[Use]) -> None:
        _this_thread.serial = work.serial
        if self._failure is not None and self._failure.reported:
            self._failure = None
        mark = Mark()
        try:
            self._await_others(after)
            if self._failure is None:
                work.held.append(work.held[0]())  # type: ignore[operator]
                mark = self._queue.mark()
        except BaseException as error:
            self._fail(work, error)
        work.failure = self._failure
        self._on_device.append((work, mark))
        self._settle(wait=work is self.last)

    def _await_others(self, uses: Sequence[Use]) -> None:
        """Skipped work waits too, because whoever waits for it counts on all that came before it."""
        for use in uses:
            if use.work.stream != self.serial and not use.work.finished.is_set():
                self._settle(wait=True)  # the other stream may be waiting for something of ours
                use.work.wait()
        for use in uses:
            use.check()

    def drain(self) -> None:
        """For actions on the host: waits for the device, and raises what failed there."""
        self._settle(wait=True)
        if self._failure is not None:
            self._failure.throw()
        self._queue.mark().wait()  # for what this action itself has submitted

    def _settle(self, *, wait: bool) -> None:
        while self._on_device:
            work, mark = self._on_device[0]
            try:
                if not (wait or mark.reached()):
                    return
                work.time = mark.wait()
            except Exception as error:
                self._fail(work, error)
                for later, _ in self._on_device:
                    later.failure = self._failure
            self._on_device.popleft()
            work.held.clear()
            work.finished.set()

    def _fail(self, work: Work, error: BaseException) -> None:
        if self._failure is not None:
            return
        if not isinstance(error, Error):
            named: Error = BackendError(f"{work.label} raised {type(error).__name__}: {error}")
        else:
            named = type(error)(str(error) if work.label in str(error) else f"{work.label}: {error}")
        named.__cause__ = error
        self._failure = Failure(named)
