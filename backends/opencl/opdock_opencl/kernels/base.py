"""What the kernels have in common."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

from opdock.plugin import Dim, DType, Kernel, Node, Order, Step, View, dims, dtypes, merge_axes
from opdock_opencl.source import Context, Dispatch, Source
from opdock_opencl.spelling import bits_of


class OpenClKernel(Kernel, ABC):
    """Writes OpenCL C for a step. Unless it says otherwise, it reads any strides."""

    takes: Collection[DType] | None = dtypes.STANDARD  # None if it only moves bits

    def refusal(self, node: Node) -> str | None:
        for value in (*node.inputs, *node.outputs):
            if self.takes is not None and value.dtype not in self.takes:
                return f"its {self.name} kernel does not take {value.dtype}"
        return None

    def reads(self, node: Node, index: int, view: View) -> Order | None:
        return None

    @abstractmethod
    def dispatches(self, step: Step, context: Context) -> Iterable[Dispatch]:
        """What to run, in order. A `View.allocate` that they share is scratch memory for the step."""


class Combining(OpenClKernel):
    """Serves several operators, which differ in the primitive that combines their elements."""

    def __init__(self, op: str, primitive: str) -> None:
        self.op, self.primitive = op, primitive

    def neutral(self, source: Source, dtype: DType) -> str:
        lowest, highest = dtypes.extremes(dtype)
        return source.literal({"Add": 0, "Mul": 1, "Max": lowest, "Min": highest}[self.primitive], dtype)


def node_of(step: Step) -> Node:
    assert step.node is not None
    return step.node


def results(step: Step) -> list[View]:
    """The views that an epilogue walks: the output, and then the operands."""
    return [step.outputs[0], *step.operands]


def as_bits(view: View) -> View:
    return replace(view, dtype=bits_of(view.dtype))


def vector_axis_last(views: Sequence[View], axes: Iterable[int] | None = None) -> list[View]:
    """Views of one shape, cut down to `axes`, in the first one's memory order and with as few axes as can be.

    The last axis is the innermost, unless that is too short to fill a vector and a longer one is at hand.
    """
    order = [axis for axis in views[0].order if axes is None or axis in axes]
    arranged = [view.transposed(order) for view in views]
    loops = merge_axes(arranged[0].shape, [view.strides for view in arranged]) or [(1, (1,) * len(views))]
    longest = max(reversed(loops), key=lambda loop: dims.typical(loop[0]))
    if dims.typical(loops[-1][0]) < 4:
        loops.append(loops.pop(loops.index(longest)))
    shape = tuple(size for size, _ in loops)
    return [replace(view, shape=shape, strides=tuple(steps[n] for _, steps in loops)) for n, view in enumerate(views)]


def spread(source: Source, body: str, tasks: Dim, team: bool = False, /, **fragments: str) -> Dispatch:
    """Runs `body` for each `task`: on one work-item, or with `team` on a work-group, whose items are its `member`s."""
    group = source.context.tiling.group
    source.constants(TEAM=group if team else 1)
    source.sizes(tasks=tasks)
    if team and group > 1:
        return source.dispatch(
            f"const int task = get_group_id(0), member = get_local_id(0);{body}", tasks, group, **fragments
        )
    start = "const int task = get_global_id(0), member = 0; if (task >= tasks) return;"
    return source.dispatch(start + body, dims.ceil_divide(tasks, group), group, **fragments)


def needs_team(context: Context, vectors: Dim) -> bool:
    """Whether a task of so many vectors is worth a work-group."""
    return context.tiling.group > 1 and dims.typical(vectors) >= 8


def across_team(source: Source, dtype: DType, primitive: str, variable: str, team: bool) -> str:
    """Leaves the combination of all members' `variable` in each one's. Use it at the top level of the body."""
    if not team:
        return ""
    vectors, shared = source.vectors(dtype), f"shared_{variable}"
    return f"""
    local {vectors.name} {shared}[TEAM];
    {shared}[member] = {variable};
    for (int distance = TEAM / 2; distance > 0; distance /= 2) {{
        barrier(CLK_LOCAL_MEM_FENCE);
        if (member < distance)
            {shared}[member] = {vectors.primitive(primitive, f"{shared}[member]", f"{shared}[member + distance]")};
    }}
    barrier(CLK_LOCAL_MEM_FENCE);
    {variable} = {shared}[0];"""
