"""The memory that views share, and the unfinished work that uses it."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from opdock.errors import InputError
from opdock.plugin.buffer import Buffer, HostBuffer
from opdock.runtime.worker import Failure, Use, Work

if TYPE_CHECKING:
    from opdock.runtime.layout import Layout

# Held while work is enqueued, so that every stream and every storage sees it in one order.
ORDER = threading.RLock()
# The storages that an unfinished capture uses, and whether it writes them.
CAPTURED: weakref.WeakKeyDictionary[Storage, bool] = weakref.WeakKeyDictionary()
UNWRITTEN = "a capture writes the tensor, which has no contents until that is replayed"


class Storage:
    """A buffer with its own format and dimensions. It is freed with the last tensor, array or work that uses it."""

    __slots__ = ("__weakref__", "buffer", "layout", "pending", "readonly")

    def __init__(self, buffer: Buffer, layout: Layout, readonly: bool = False) -> None:
        self.buffer, self.layout, self.readonly = buffer, layout, readonly
        self.pending: tuple[Use, ...] = ()

    @property
    def format(self) -> str:
        return self.layout.format

    @property
    def shape(self) -> tuple[int, ...]:
        return self.layout.storage_shape

    @property
    def nbytes(self) -> int:
        return self.buffer.nbytes

    def hazards(self, *, writing: bool) -> list[Use]:
        """What a reader or a writer has to wait for. A writer does not mind that an earlier one failed."""
        if writing:
            return [Use(use.work, "reads") for use in self.pending]
        return [use for use in self.pending if use.kind != "reads"]

    def wait(self, *, writing: bool = False) -> None:
        """Returns when the host may read this memory, or write it."""
        hazards = [use for use in self.hazards(writing=writing) if not use.work.is_ahead]
        for use in hazards:
            use.work.wait()
            use.check()
        done = {use.work for use in hazards} | {use.work for use in self.pending if use.is_spent}
        with ORDER:
            self.pending = tuple(use for use in self.pending if use.work not in done)

    def note(self, use: Use) -> None:
        """A write waited for all earlier uses, and a read follows its own stream's, so those can be forgotten."""
        if use.kind != "reads":
            self.pending = (use,)
            return
        stream = use.work.stream
        kept = [old for old in self.pending if not old.is_spent and (old.kind != "reads" or old.work.stream != stream)]
        self.pending = (*kept, use)

    def mark_unwritten(self, reason: str) -> None:
        """Makes reading an error until something is written here."""
        never = Work(reason)
        never.failure = Failure(InputError(reason))
        never.finished.set()
        self.pending = (Use(never, "creates"),)


@dataclass(eq=False)
class _Foreign:
    """The base of every array on some foreign memory."""

    __array_interface__: dict[str, Any]
    owner: object


def foreign_buffer(address: int, nbytes: int, owner: object, deleter: Callable[[], object] | None) -> HostBuffer:
    """Host memory that `owner` keeps alive. `deleter` is called once, when nothing refers to the memory any more."""
    base = _Foreign({"version": 3, "typestr": "|u1", "shape": (nbytes,), "data": (address, False)}, owner)
    if deleter is not None:
        weakref.finalize(base, deleter).atexit = False  # at exit, something may still be using it
    return HostBuffer(np.asarray(base))
