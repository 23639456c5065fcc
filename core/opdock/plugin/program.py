"""What a backend makes of a region: a `Program` for all sizes, and from it a `Launch` for some."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

from opdock.graph.layout import Step
from opdock.ir import dims
from opdock.ir.dims import Dim, Sizes
from opdock.ir.dtypes import Array
from opdock.ir.graph import Node
from opdock.ir.spec import TensorSpec
from opdock.plugin.buffer import Buffer


@dataclass(frozen=True)
class StepInfo:
    """One step of a program, for people. Specs carry the model's tensor names, where those exist."""

    op: str
    kernel: str
    package: str
    sources: tuple[str, ...]
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    epilogue: str = ""
    layout: str = ""  # of the first output, unless it is row-major
    operations: Dim = 0
    nbytes: Dim = 0  # read and written

    @classmethod
    def of(cls, step: Step) -> StepInfo:
        output, reads = step.outputs[0], (*step.inputs, *step.operands)
        primitives = sum(bool(term.arguments) for term in step.epilogue.terms) if step.epilogue else 0
        touched = [
            dims.product(size for size, stride in zip(view.shape, view.strides, strict=True) if stride != 0)
            * view.dtype.itemsize
            for view in (*reads, *step.outputs)
        ]
        if step.node and step.node.op == "Gather":  # it reads only what it picks
            touched[0] = dims.product(output.shape) * reads[0].dtype.itemsize
        return cls(
            op=step.node.op if step.node else "Pointwise" if primitives else "Copy",
            kernel=step.kernel.name,
            package=step.kernel.package,
            sources=step.sources,
            inputs=tuple(view.spec for view in reads),
            outputs=tuple(view.spec for view in step.outputs),
            epilogue=str(step.epilogue) if primitives else "",
            layout="" if output.is_dense() else f"axes {''.join(map(str, output.order))}",
            operations=(count_operations(step.node) if step.node else 0) + primitives * dims.product(output.shape),
            nbytes=sum(touched),
        )


def count_operations(node: Node) -> Dim:
    """The arithmetic that the plain algorithm needs, with a multiply-add as two."""
    results = node.output.size
    if node.op.startswith(("Concat", "Gather", "Pad", "Scatter")):
        return 0
    if "MatMul" in node.op:
        return 2 * results * node.inputs[0].shape[-1]
    if "Conv" in node.op:
        return 2 * dims.product(node.inputs[1].shape[1:]) * (node.inputs[0].size if "Transpose" in node.op else results)
    if node.op == "DotProductAttention":
        return 2 * (results + node.inputs[0].size) * node.inputs[1].shape[-2]
    return node.inputs[0].size if node.inputs else results


def overwritable(steps: Sequence[Step]) -> frozenset[int]:
    """The inputs of a lone pointwise step that it reads just where it writes. It must write each element once."""
    if len(steps) != 1 or steps[0].node is not None:
        return frozenset()
    output, operands = steps[0].outputs[0], steps[0].operands
    elsewhere = {
        view.allocation.argument
        for view in operands
        if view.offset != 0 or not view.is_dense() or view.dtype.itemsize != output.dtype.itemsize
    }
    arguments = {view.allocation.argument for view in operands if output.is_dense()} - elsewhere
    return frozenset(argument for argument in arguments if argument is not None)


@dataclass(frozen=True)
class StepTrace:
    """What one step did in one run. Times are seconds from the start of the launch."""

    start: float
    seconds: float
    outputs: tuple[Array, ...] = ()
    counters: Mapping[str, float] = field(default_factory=dict)
    # What each of the device's units did: (unit, action, start, seconds), timed as `start` is.
    spans: Sequence[tuple[str, str, float, float]] = ()


class Launch(ABC):
    """A program at fixed sizes. It keeps no state between runs, so many threads may run it at once."""

    workspace_size = 0

    @abstractmethod
    def run(self, buffers: Sequence[Buffer], workspace: Buffer) -> None:
        """Returns when the outputs are written.

        `buffers` holds the region's inputs and then its outputs, each dense and row-major. No output overlaps another
        buffer, unless `Program.in_place` allows it. An index out of range raises an `opdock.Error` that names the node.
        """

    def bound(self, buffers: Sequence[Buffer], workspace: Buffer) -> Callable[[], object]:
        """`run` on these buffers, to call many times. Override it to work out their addresses only once."""
        return partial(self.run, buffers, workspace)

    @abstractmethod
    def trace(self, buffers: Sequence[Buffer], workspace: Buffer, *, capture: bool = False) -> list[StepTrace]:
        """Runs too, and reports on each of the program's steps: with `capture`, copies of its outputs as well."""

    def listing(self) -> str:
        """The device's instructions as text, if it has any to show."""
        return ""


class Program(ABC):
    """A compiled region. It should keep no `Node` or `Value`, which would keep unprepared weights alive."""

    steps: Sequence[StepInfo]
    # The inputs whose very buffer it can take as its output. `overwritable` finds them for a backend that uses steps.
    in_place: frozenset[int] = frozenset()
    constant_bytes = 0  # of the constants that it keeps, as it keeps them: packed, or on the device

    @abstractmethod
    def bind(self, sizes: Sizes) -> Launch:
        """This runs for every new input shape, so it should cost arithmetic only."""
