"""Expressions and copies, on operands with any strides."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from opdock.plugin import POINTWISE, Expression, Step, View, dims, dtypes, merge_axes
from opdock_cpu.kernels.base import NativeKernel, Work
from opdock_cpu.kernels.maps import Cut, as_bits, epilogue_of, mapped, written
from opdock_cpu.vector.pointwise import pointwise, repeating_copy, transposing_copy

SHORT_ROW = 6  # below this, picking elements out one by one beats a mostly empty vector
_COSTLY = dict.fromkeys(("Exp", "Log", "Sin", "Cos", "Tanh", "Erf"), 12) | {"Pow": 60, "Atan": 200, "Remainder": 100}


class Pointwise(NativeKernel):
    op = POINTWISE
    dtypes = dtypes.STANDARD
    computes = False  # the primitives round 16-bit floats themselves
    writes_anywhere = True

    def work(self, step: Step, threads: int) -> Iterator[Work]:
        assert step.epilogue is not None
        views = written(step)
        yield copy(*views, threads=threads) if step.epilogue.is_identity else evaluate(step.epilogue, views, threads)


def _as_matrices(views: Sequence[View]) -> list[View]:
    """The fewest axes. The last is the output's innermost, and the one before is that of any strided operand."""
    ordered = [view.transposed(views[0].order) for view in views]
    loops = merge_axes(ordered[0].shape, [view.strides for view in ordered]) or [(1, (1,) * len(views))]
    if len(loops) > 1 and dims.typical(loops[-1][0]) < min(SHORT_ROW, dims.typical(loops[-2][0])):
        loops.append(loops.pop(-2))
    strided = [index for index, step in enumerate(loops[-1][1]) if step not in (0, 1)]
    for loop in [loop for loop in loops[:-1] if strided and loop[1][strided[0]] == 1][:1]:
        loops.remove(loop)
        loops.insert(-1, loop)
    shape = tuple(size for size, _ in loops)
    return [replace(view, shape=shape, strides=tuple(steps[n] for _, steps in loops)) for n, view in enumerate(views)]


def evaluate(expression: Expression, views: Sequence[View], threads: int) -> Work:
    views = _as_matrices(views)
    epilogue = epilogue_of(expression, views)
    cost = 1 + sum(_COSTLY.get(term.op, 1) for term in expression.terms if term.arguments) // 6
    cut = Cut.SQUARES if epilogue.is_strided else Cut.ANYWHERE
    return mapped(pointwise(epilogue), views, threads, cut, cost)


def copy(target: View, source: View, *, threads: int) -> Work:
    target, source = views = _as_matrices([as_bits(target), as_bits(source)])
    times = source.shape[-2] if source.rank > 1 else 0
    if times in range(2, SHORT_ROW) and (target.strides[-2:], source.strides[-2:]) == ((1, times), (0, 1)):
        views = [view.transposed([*range(view.rank - 2), -1]) for view in views]
        return mapped(repeating_copy(source.dtype, int(times)), views, threads, Cut.ANYWHERE, times)
    turns = source.rank > 1 and target.strides[-1] == source.strides[-2] == 1 and source.strides[-1] not in (0, 1)
    if turns and dims.typical(source.shape[-2]) >= SHORT_ROW:
        return mapped(transposing_copy(source.dtype), views, threads, Cut.SQUARES)
    return evaluate(Expression.identity(source.dtype), views, threads)
