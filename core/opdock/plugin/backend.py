"""The backend: a table of kernels on host memory, until a subclass says otherwise."""

from __future__ import annotations

import copy
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias, TypeVar

from opdock.definitions.primitives import PRIMITIVES
from opdock.definitions.views import VIEWS
from opdock.errors import BackendError
from opdock.graph.kernel import POINTWISE, Kernel
from opdock.graph.layout import Step, schedule
from opdock.ir.graph import Graph, Node
from opdock.plugin.buffer import Buffer, HostBuffer
from opdock.plugin.host import HOST_COPY, HostProgram, definition_kernel
from opdock.plugin.program import Program
from opdock.plugin.queue import Queue

Precision: TypeAlias = Literal["exact", "fast"]
Prepared = TypeVar("Prepared")


class KernelTable:
    """One backend's kernels, best first."""

    def __init__(self, kernels: Iterable[Kernel]) -> None:
        self.by_op: dict[str, list[Kernel]] = {}
        self.pins: Mapping[str, str] = {}  # from tuning: for a source node's label, the kernel to try first
        for kernel in kernels:
            self.by_op.setdefault(kernel.op, []).append(kernel)

    def pinned(self, pins: Mapping[str, str]) -> KernelTable:
        table = copy.copy(self)
        table.pins = pins
        return table

    def pin(self, node: Node) -> str | None:
        return next((self.pins[label] for label in node.sources if label in self.pins), None)

    def offered(self, node: Node) -> list[Kernel]:
        return self.by_op.get(node.op, []) + (self.by_op.get(POINTWISE, []) if node.op in PRIMITIVES else [])


@dataclass(frozen=True, eq=False)
class Options:
    """What the user chose for one model or executor, and the weights that one backend has prepared for it."""

    kernels: KernelTable
    precision: Precision = "exact"
    threads: int | None = None
    prepared: dict[Hashable, Any] = field(default_factory=dict)
    # What the backend compiled, under keys of its own, kept in `.opdock` files. Never host machine code or a pickle.
    saved: dict[str, bytes] = field(default_factory=dict)

    def select(self, node: Node) -> Kernel | str:
        """Of the kernels that take the node: the pinned one, the first that suits it, or the first. Else a refusal."""
        refusal, pin, takers = f"it has no kernel for {node.op}", self.kernels.pin(node), []
        for kernel in self.kernels.offered(node):
            if kernel.lossy and self.precision == "exact":
                continue
            if (reason := kernel.refusal(node)) is not None:
                refusal = reason
            elif kernel.name == pin or (pin is None and kernel.suits(node)):
                return kernel
            else:
                takers.append(kernel)
        return min(takers, key=lambda kernel: not kernel.suits(node)) if takers else refusal

    def prepare(self, key: Hashable, make: Callable[[], Prepared]) -> Prepared:
        """Packs or uploads a constant once for all of a model's plans. Build `key` from `Value.key`."""
        if key not in self.prepared:
            self.prepared[key] = make()
        result: Prepared = self.prepared[key]
        return result


class Backend:
    """One opened device. Override `allocate` for its own memory, `queue` for streams, `compile` for whole regions."""

    host_memory = True  # whether its buffers are `HostBuffer`s
    runs_definitions = False  # whether NumPy definitions may stand in for the kernels it lacks

    def __init__(self, name: str, device: str | None) -> None:
        """`device` is what the user wrote after the colon. Raise a `BackendError` if it cannot be opened."""
        self.name, self.address = name, f"{name}:{device}" if device else name
        self.open(device)

    @classmethod
    def devices(cls) -> Sequence[str]:
        """A line about each device. Raise a `BackendError` that says why, if there is none."""
        return ["host memory"]

    def open(self, device: str | None) -> None:
        if device not in (None, "0"):
            raise BackendError(f"the backend {self.name} has one device, so write {self.name!r}, not {device!r} too")

    def __str__(self) -> str:
        return self.address

    def allocate(self, nbytes: int) -> Buffer:
        return HostBuffer.allocate(nbytes)

    def queue(self) -> Queue:
        """A new queue, for one stream."""
        return Queue()

    def refusal(self, node: Node, options: Options) -> str | None:
        """Why it cannot run this node, in words, or None if it can. The core decomposes what is refused."""
        selected = None if node.op in VIEWS else options.select(node)
        return selected if isinstance(selected, str) else None

    def compile(self, graph: Graph, options: Options) -> Program:
        """Compiles a region of nodes that it took. No input or output is empty or constant."""
        return HostProgram(self.schedule(graph, options, HOST_COPY))

    def schedule(self, graph: Graph, options: Options, copier: Kernel) -> list[Step]:
        """The region as fused steps with strides, by the core's passes and this backend's kernels."""
        return schedule(graph, {node: self.kernel_for(node, options) for node in graph.nodes}, copier)

    def kernel_for(self, node: Node, options: Options) -> Kernel | None:
        """The kernel for a node that it took, or None for a view."""
        selected = None if node.op in VIEWS else options.select(node)
        return definition_kernel(node.op) if isinstance(selected, str) else selected
