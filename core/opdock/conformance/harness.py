"""Stands between the core and the backend under test, turns fallback off, and watches every byte of each launch."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from opdock.ir.dims import Sizes
from opdock.ir.dtypes import UINT8, Array
from opdock.ir.graph import Graph, Node
from opdock.ir.spec import TensorSpec
from opdock.plugin.backend import Backend, Options
from opdock.plugin.buffer import ALIGNMENT, Buffer, HostBuffer
from opdock.plugin.host import DEFINITION, HOST_COPY
from opdock.plugin.program import Launch, Program, StepTrace

GUARD = 4 * ALIGNMENT
# All ones is NaN in every float type. Each launch runs with both, so that an unwritten byte cannot be right twice.
POISONS = (0xFF, 0x3C)


class Declined(Exception):  # noqa: N818 - an outcome, not a failure
    """The backend does not claim the case."""


class Violation(Exception):  # noqa: N818 - reads as what it is
    """The backend claimed the case, and got it wrong."""


def expect(condition: object, complaint: str) -> None:
    if not condition:
        raise Violation(complaint)


@dataclass(frozen=True)
class Run:
    """A launch of the tested backend, with the bytes that it read and wrote."""

    backend: Backend
    program: Program
    launch: Launch
    inputs: list[Array]
    outputs: list[Array]


class Watched(Backend):
    """To the core, a backend on host memory. With `misaligned`, buffers start one element past an aligned address."""

    def __init__(self, tested: Backend, *, misaligned: bool = False) -> None:
        super().__init__(tested.name, None)
        self.tested, self.misaligned = tested, misaligned
        self.runs: list[Run] = []
        self.passed_over: set[str] = set()  # kernels that take a node too, and that tuning may choose

    def refusal(self, node: Node, options: Options) -> str | None:
        return self.tested.refusal(node, options)

    def compile(self, graph: Graph, options: Options) -> Program:
        for node in graph.nodes:
            takers = [kernel for kernel in options.kernels.offered(node) if kernel.refusal(node) is None]
            rivals = [kernel for kernel in takers if kernel.lossy == (options.precision == "fast")]
            self.passed_over |= {kernel.name for kernel in rivals if kernel is not options.select(node)}
        specs = [value.spec for value in (*graph.inputs, *graph.outputs)]
        input_count, program = len(graph.inputs), self.tested.compile(graph, options)
        for step in program.steps:
            if step.kernel == DEFINITION:
                raise Declined(f"it runs {step.op} by the NumPy definition")
        if program.steps and all(step.kernel == HOST_COPY.name for step in program.steps):
            raise Declined("the core's host copy does all the work")
        return _WatchedProgram(self, program, specs, input_count)


class _WatchedProgram(Program):
    def __init__(self, backend: Watched, program: Program, specs: Sequence[TensorSpec], input_count: int) -> None:
        self.backend, self.program, self.specs, self.input_count = backend, program, specs, input_count
        self.steps = program.steps

    def bind(self, sizes: Sizes) -> Launch:
        return _WatchedLaunch(self, self.program.bind(sizes))


class _Guarded:
    """A buffer of the tested backend, with poison on both sides."""

    def __init__(self, backend: Backend, label: str, contents: Array, poison: int, skew: int = 0) -> None:
        self.label, self.inside = label, slice(GUARD + skew, GUARD + skew + contents.size)
        self.before = np.full(self.inside.stop + GUARD, poison, UINT8)
        self.before[self.inside] = contents
        self.whole = backend.allocate(self.before.size)
        self.whole.write(self.before.copy())
        self.buffer = self.whole.part(self.inside.start, contents.size)

    def contents(self) -> Array:
        """What it holds now, once the guards are found intact."""
        self.whole.read(now := np.empty_like(self.before))
        changed = now != self.before
        expect(not changed[: self.inside.start].any(), f"it wrote before the start of {self.label}")
        expect(not changed[self.inside.stop :].any(), f"it wrote past the end of {self.label}")
        return now[self.inside]


class _WatchedLaunch(Launch):
    def __init__(self, program: _WatchedProgram, launch: Launch) -> None:
        self.program, self.launch = program, launch

    def run(self, buffers: Sequence[Buffer], workspace: Buffer) -> None:
        count = self.program.input_count
        hosted = [buffer.bytes for buffer in buffers if isinstance(buffer, HostBuffer)]
        first, second = (self._run_poisoned(hosted, poison) for poison in POISONS)
        for index, (one, other) in enumerate(zip(first, second, strict=True)):
            itemsize = self.program.specs[count + index].dtype.itemsize
            untouched = np.flatnonzero(((one == POISONS[0]) & (other == POISONS[1])).reshape(-1, itemsize).all(1))
            expect(not untouched.size, f"it left {untouched.size} elements of output {index} unwritten")
            expect(
                np.array_equal(one, other),
                f"output {index} differs between two runs on the same inputs: it reads memory that is not its own, "
                "or its work races",
            )
            hosted[count + index][:] = one
        for index in self.program.program.in_place:
            if hosted[index].size == first[0].size:
                (result,) = self._run_poisoned(hosted, POISONS[0], overwritten=index)
                expect(
                    np.array_equal(result, first[0]), f"it goes wrong in place of input {index}, though it allows that"
                )
        watched = self.program.backend
        watched.runs.append(Run(watched.tested, self.program.program, self.launch, hosted[:count], first))

    def _run_poisoned(self, hosted: Sequence[Array], poison: int, overwritten: int | None = None) -> list[Array]:
        watched, count = self.program.backend, self.program.input_count
        guarded = [
            _Guarded(
                watched.tested,
                f"input {index}" if index < count else f"output {index - count}",
                contents if index < count else np.full_like(contents, poison),
                poison,
                spec.dtype.itemsize * watched.misaligned,
            )
            for index, (contents, spec) in enumerate(zip(hosted, self.program.specs, strict=True))
        ]
        workspace = _Guarded(
            watched.tested, "the workspace", np.full(self.launch.workspace_size, poison, UINT8), poison
        )
        if overwritten is not None:
            guarded[count] = guarded[overwritten]
        self.launch.run([item.buffer for item in guarded], workspace.buffer)
        workspace.contents()
        for item, contents in zip(guarded[:count], hosted, strict=False):
            expect(item is guarded[count] or np.array_equal(item.contents(), contents), f"it changed {item.label}")
        return [item.contents() for item in guarded[count:]]

    def trace(self, buffers: Sequence[Buffer], workspace: Buffer, *, capture: bool = False) -> list[StepTrace]:
        self.run(buffers, workspace)
        return []
