"""Streams and events. Work on one stream runs in order, while the thread that enqueued it carries on."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Self

from opdock.errors import InputError
from opdock.runtime.call import CAPTURING, Invocation
from opdock.runtime.capture import Capture
from opdock.runtime.layout import Place, find_place
from opdock.runtime.storage import ORDER
from opdock.runtime.target import BackendChoice
from opdock.runtime.tensor import Tensor
from opdock.runtime.worker import Use, Work, Worker


class Event:
    """A point in a stream. Recording it again moves it, and leaves earlier waits as they were."""

    def __init__(self) -> None:
        self.work: Work | None = None
        self.place: Place | None = None

    def record(self, stream: Stream) -> Self:
        stream.record(self)
        return self

    def recorded(self) -> Work:
        if self.work is None:
            raise InputError("the event has not been recorded")
        return self.work

    def query(self) -> bool:
        """Whether the work before it is over, be it done, failed or skipped. It does not wait."""
        return self.recorded().finished.is_set()

    def synchronize(self, timeout: float | None = None) -> None:
        """Waits for the work before it, and raises if that failed."""
        work = self.recorded()
        work.wait(timeout)
        if work.failure is not None:
            work.failure.throw()

    def elapsed_time(self, end: Event) -> float:
        """The seconds from this event to `end`, by the device's clock. It waits for both."""
        self.synchronize()
        end.synchronize()
        if self.place and end.place and self.place.home is not end.place.home:
            raise InputError(f"the events are on {self.place.home} and {end.place.home}, which have different clocks")
        return end.recorded().time - self.recorded().time


class Stream:
    """Work also waits for what other streams were told, earlier, to do with the same storage."""

    def __init__(self, backend: BackendChoice = None) -> None:
        self.place = find_place(backend)
        self._worker = Worker(self.place.home)
        self._capture: Capture | None = None

    @property
    def backend(self) -> str:
        return self.place.name

    def __repr__(self) -> str:
        return f"<Stream on {self.backend}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        if kind is None:
            self.synchronize()

    def submit(self, invocation: Invocation, workspace: Tensor | None) -> None:
        """For executors and operators."""
        call = invocation.call
        if call.place.home is not self.place.home:
            raise InputError(f"{call.label} is on {call.place.home}, and the stream is on {self.place.home}")
        if self._capture is not None:
            self._capture.record(invocation)
            return
        read = [tensor.storage for tensor in invocation.inputs]
        written = [tensor.storage for tensor in invocation.outputs] + ([] if workspace is None else [workspace.storage])
        with ORDER:
            after = [use for storage in read if storage.pending for use in storage.hazards(writing=False)]
            after += [use for storage in written if storage.pending for use in storage.hazards(writing=True)]
            work = self._worker.enqueue(call.label, partial(invocation.perform, workspace, self._worker), after)
            for storage in read:
                storage.note(Use(work, "reads"))
            for storage in written:
                storage.note(Use(work, "creates" if invocation.creates else "writes"))

    def _enqueue(self, label: str, action: Callable[[], object], *after: Use) -> Work:
        self._check_not_capturing(label)
        with ORDER:
            return self._worker.enqueue(label, action, after)

    def _check_not_capturing(self, what: str) -> None:
        if self._capture is not None:
            raise InputError(f"the stream is capturing, which takes operators only, not {what}")

    def record(self, event: Event | None = None) -> Event:
        """An event that is reached once all the work enqueued so far is done."""
        event = Event() if event is None else _checked(event)
        event.work, event.place = self._enqueue("an event", _nothing), self.place
        return event

    def wait(self, event: Event) -> None:
        """Holds back later work until the event is reached. If the work before that fails, so does this stream."""
        self._enqueue("a wait", _nothing, Use(_checked(event).recorded(), "writes"))

    def callback(self, function: Callable[..., object], *arguments: object) -> None:
        """Calls `function` on the stream's thread, after earlier work is done and before later work starts."""
        if not callable(function):
            raise InputError(f"a callback must be callable, not {function!r}")
        label = f"the callback {getattr(function, '__name__', function)}"
        self._enqueue(label, partial(_call_back, self._worker, function, arguments))

    def query(self) -> bool:
        """Whether all the work enqueued so far is over. It does not wait."""
        return self._worker.last is None or self._worker.last.finished.is_set()

    def synchronize(self, timeout: float | None = None) -> None:
        """Waits for all the work enqueued so far. It raises the first failure, after which the stream works again."""
        self._check_not_capturing("a synchronisation")
        if (last := self._worker.last) is None:
            return
        last.wait(timeout)
        if last.failure is not None and not last.failure.reported:
            last.failure.reported = True
            last.failure.throw()

    @contextmanager
    def capture(self) -> Iterator[Capture]:
        """Records operators instead of running them: those on this stream, and this thread's that name no stream."""
        self._check_not_capturing("another capture")
        self._capture = capture = Capture()
        token = CAPTURING.set(self)
        try:
            yield capture
        finally:
            CAPTURING.reset(token)
            self._capture = None
            capture.close()
        capture.finish()


def _checked(event: Event) -> Event:
    if not isinstance(event, Event):
        raise InputError(f"expected an opdock.Event, not {event!r}")
    return event


def _nothing() -> None:
    pass


def _call_back(worker: Worker, function: Callable[..., object], arguments: tuple[object, ...]) -> None:
    worker.drain()
    function(*arguments)
