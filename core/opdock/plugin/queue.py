"""The device's side of a stream. A backend with command queues of its own subclasses both classes.

The core gives each stream one queue and one worker thread, and only that thread calls the queue and its marks. The
core also keeps buffers alive, orders streams among themselves, runs callbacks, and skips work after a failure.
"""

from __future__ import annotations

import time
from collections.abc import Sequence

from opdock.plugin.buffer import Buffer
from opdock.plugin.program import Launch


class Mark:
    """A point in a queue. This one is reached as it is made."""

    def __init__(self) -> None:
        self._made = time.perf_counter()

    def reached(self) -> bool:
        """Whether all that was submitted before it has finished. It does not wait."""
        return True

    def wait(self) -> float:
        """Returns once it is reached, with the time of that in seconds, on a clock that the device's queues share."""
        return self._made


class Queue:
    """Runs launches in the order of their submission. This one runs each to its end on the worker thread."""

    def submit(self, launch: Launch, buffers: Sequence[Buffer], workspace: Buffer) -> None:
        """As `launch.run`, but it may return early. The next launch may be given the same workspace.

        Later work must not start after a failure, so wait for a launch that can fail on its data, and raise here.
        """
        launch.run(buffers, workspace)

    def mark(self) -> Mark:
        return Mark()
