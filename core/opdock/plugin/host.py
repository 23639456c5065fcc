"""Kernels written in Python on host memory, and the program that runs a list of them."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from opdock.errors import BackendError, Error
from opdock.graph.kernel import POINTWISE, Kernel
from opdock.graph.layout import Step
from opdock.graph.memory import Arena, Order, View
from opdock.ir.dims import Sizes
from opdock.ir.dtypes import Array
from opdock.ir.expression import Expression
from opdock.ir.graph import Node
from opdock.ir.operator import find_operator
from opdock.plugin.buffer import Buffer, HostBuffer, as_bytes
from opdock.plugin.program import Launch, Program, StepInfo, StepTrace

DEFINITION = "NumPy definition"  # the name of the kernels that stand in for those a backend lacks


class HostKernel(Kernel):
    """`function(*inputs, out, **attributes)` writes into `out`, which is a tuple if there are several outputs.

    Inputs are read-only NumPy arrays, contiguous unless `strided`. With `fuses`, the function also gets `epilogue`,
    to call on its result before storing that. A kernel for "Pointwise" gets `expression`.
    """

    def __init__(
        self,
        op: str,
        function: Callable[..., Any],
        *,
        dtypes: Collection[Any] | None = None,
        refusal: Callable[[Node], str | None] | None = None,
        strided: bool = False,
        fuses: bool = False,
        name: str | None = None,
    ) -> None:
        self.op, self.function, self.strided, self.fuses = op, function, strided, fuses
        self.dtypes = None if dtypes is None else frozenset(map(np.dtype, dtypes))
        self._refusal, self._name = refusal, name

    @property
    def name(self) -> str:
        return self._name or getattr(self.function, "__name__", self.op)

    def refusal(self, node: Node) -> str | None:
        for value in (*node.inputs, *node.outputs):
            if self.dtypes is not None and value.dtype not in self.dtypes:
                return f"its {self.op} kernel does not take {value.dtype}"
        return self._refusal(node) if self._refusal else None

    def reads(self, node: Node, index: int, view: View) -> Order | None:
        return None if self.strided else super().reads(node, index, view)


def definition_kernel(op: str) -> HostKernel:
    """The operator's NumPy definition, as a kernel."""

    def compute(*inputs: Array, out: Array | tuple[Array, ...], **attributes: Any) -> None:
        targets = out if isinstance(out, tuple) else (out,)
        for target, result in zip(targets, find_operator(op).evaluate(inputs, attributes), strict=True):
            target[...] = np.reshape(result, target.shape)

    return HostKernel(op, compute, strided=True, name=DEFINITION)


def _copy(source: Array, *, out: Array, expression: Expression) -> None:
    out[...] = source


HOST_COPY = HostKernel(POINTWISE, _copy, name="host copy")


@dataclass(frozen=True)
class HostMemory:
    """The memory of one run, as NumPy arrays."""

    buffers: Sequence[Buffer]
    workspace: Buffer
    arena: Arena
    offsets: Sequence[int]
    sizes: Sizes

    def array(self, view: View) -> Array:
        allocation, itemsize = view.allocation, view.dtype.itemsize
        offset = self.sizes[view.offset] * itemsize
        if allocation.constant is not None:
            memory = as_bytes(allocation.constant)
        else:
            buffer = self.workspace if allocation.argument is None else self.buffers[allocation.argument]
            assert isinstance(buffer, HostBuffer)
            memory = buffer.bytes
            offset += self.offsets[self.arena.slot_of[allocation]] if allocation.in_arena else 0
        strides = [self.sizes[stride] * itemsize for stride in view.strides]
        return np.ndarray(self.sizes.shape(view.shape), view.dtype, memory, offset, strides)


@dataclass(frozen=True)
class HostCall:
    """A step whose kernel is a `HostKernel`, less its node."""

    step: Step
    attributes: Mapping[str, Any]

    @classmethod
    def of(cls, step: Step) -> HostCall:
        for allocation in step.allocations:
            if allocation.constant is not None:
                allocation.constant = np.ascontiguousarray(allocation.constant)
        return cls(replace(step, node=None), dict(step.node.attributes) if step.node else {"expression": step.epilogue})

    def __call__(self, memory: HostMemory) -> None:
        step, kernel, epilogue = self.step, self.step.kernel, self.step.epilogue
        assert isinstance(kernel, HostKernel)
        inputs, operands, outputs = (
            list(map(memory.array, views)) for views in (step.inputs, step.operands, step.outputs)
        )
        for array in inputs + operands:
            array.flags.writeable = False
        keywords = memory.sizes.resolve(self.attributes)
        if kernel.op == POINTWISE:
            inputs = operands
        elif epilogue is not None:
            keywords["epilogue"] = lambda result: epilogue.evaluate(*operands, result)
        try:
            with np.errstate(all="ignore"):
                kernel.function(*inputs, out=outputs[0] if len(outputs) == 1 else tuple(outputs), **keywords)
        except Exception as error:
            raise blame(error, kernel.op, step.sources) from error


def blame(error: Exception, op: str, sources: Sequence[str]) -> Error:
    """The error of a failed step, naming its node."""
    where = f"node {sources[0]!r} ({op})" if sources else op
    if isinstance(error, Error):
        return type(error)(f"{where}: {error}")
    return BackendError(f"{where}: the kernel raised {type(error).__name__}: {error}")


class HostProgram(Program):
    def __init__(self, steps: Sequence[Step]) -> None:
        self.steps = [StepInfo.of(step) for step in steps]
        self.calls = [HostCall.of(step) for step in steps]
        self.arena = Arena(step.allocations for step in steps)
        allocations = {allocation for step in steps for allocation in step.allocations}
        self.constant_bytes = sum(item.constant.nbytes for item in allocations if item.constant is not None)

    def bind(self, sizes: Sizes) -> Launch:
        return _HostLaunch(self, sizes)


class _HostLaunch(Launch):
    def __init__(self, program: HostProgram, sizes: Sizes) -> None:
        self.program, self.sizes, self.offsets = program, sizes, program.arena.offsets(sizes)
        self.workspace_size = self.offsets[-1]

    def run(self, buffers: Sequence[Buffer], workspace: Buffer) -> None:
        self.trace(buffers, workspace)

    def trace(self, buffers: Sequence[Buffer], workspace: Buffer, *, capture: bool = False) -> list[StepTrace]:
        memory = HostMemory(buffers, workspace, self.program.arena, self.offsets, self.sizes)
        return trace_steps(
            [call.step.outputs for call in self.program.calls], lambda n: self.program.calls[n](memory), memory, capture
        )


def trace_steps(
    outputs: Sequence[Sequence[View]], run_step: Callable[[int], None], memory: HostMemory, capture: bool
) -> list[StepTrace]:
    traces, origin = [], time.perf_counter()
    for index, views in enumerate(outputs):
        start = time.perf_counter()
        run_step(index)
        seconds = time.perf_counter() - start
        traces.append(StepTrace(start - origin, seconds, tuple(memory.array(view).copy() for view in views if capture)))
    return traces
