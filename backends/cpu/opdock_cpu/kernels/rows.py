"""Softmax, normalisation and reductions."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from opdock.plugin import Expression, Node, Order, Step, View, dims, dtypes, merge_axes
from opdock_cpu.kernels.base import NativeKernel, Work
from opdock_cpu.kernels.maps import Cut, access_of, as_bits, byte_stride, epilogue_of, mapped, written
from opdock_cpu.records import Taps
from opdock_cpu.vector.rows import log_softmax_rows, normalize_rows, reduce_rows, softmax_rows
from opdock_cpu.vector.windows import TapShape, combine_taps


def innermost(view: View, axis: int) -> Order:
    """The view's order of axes, with this one last."""
    return (*(other for other in view.order if other != axis % view.rank), axis % view.rank)


class RowKernel(NativeKernel):
    """It takes the rows of its input in the order in which they lie, and writes them in that order."""

    def reads(self, node: Node, index: int, view: View) -> Order | None:
        return None if view.is_contiguous_along(-1) else tuple(range(view.rank))

    def writes(self, node: Node, inputs: Sequence[View]) -> Order | None:
        return innermost(inputs[0], -1)


class Softmax(RowKernel):
    def __init__(self, op: str) -> None:
        self.op = op

    def work(self, step: Step, threads: int) -> Iterator[Work]:
        views = [view.transposed(innermost(step.inputs[0], -1)) for view in (*step.outputs, *step.inputs)]
        generate = softmax_rows if self.op == "Softmax" else log_softmax_rows
        yield mapped(generate(views[0].dtype), views, threads, Cut.ROWS, cost=4)


class Normalize(RowKernel):
    op = "Normalize"
    fuses = writes_anywhere = True

    def work(self, step: Step, threads: int) -> Iterator[Work]:
        assert step.node is not None
        (x,), given = step.inputs, step.node.attributes
        views = written(step, order := innermost(x, -1))
        code = normalize_rows(x.dtype, given["epsilon"], given["centered"], epilogue_of(step.epilogue, views))
        yield mapped(code, [*views, x.transposed(order)], threads, Cut.ROWS, cost=3)


class Reduce(NativeKernel):
    """One command for each run of reduced axes, innermost first. So long sums are sums of partial sums."""

    dtypes = dtypes.STANDARD
    MOST_MERGED = 1 << 14  # elements

    def __init__(self, combination: str) -> None:
        self.op, self.combination = f"Reduce{combination}", combination

    def reads(self, node: Node, index: int, view: View) -> Order | None:
        return None

    def writes(self, node: Node, inputs: Sequence[View]) -> Order | None:
        return inputs[0].order

    def work(self, step: Step, threads: int) -> Iterator[Work]:
        assert step.node is not None
        source, target = (
            as_bits(view) if view.dtype == dtypes.BOOL else view for view in (*step.inputs, *step.outputs)
        )
        axes = [axis for axis in source.order if axis in step.node.attributes["axes"]]
        while axes:
            run = [axes.pop()]
            while axes and self._merges(source, [axes[-1], *run]):
                run.insert(0, axes.pop())
            shape = tuple(1 if axis in run else size for axis, size in enumerate(source.shape))
            result = View.allocate(source.dtype, shape, source.order) if axes else target
            yield self._reduce(result, source, run, threads)._replace(temporaries=(result,))
            source = result

    def _merges(self, view: View, axes: list[int]) -> bool:
        part = view.transposed(axes)
        # Across rows, keeping the outer axis for later lets each thread start on the part that is in its own cache.
        is_short = dims.typical(dims.product(part.shape if part.strides[-1] == 1 else view.shape)) <= self.MOST_MERGED
        return is_short and len(merge_axes(part.shape, [part.strides])) == 1

    def _reduce(self, target: View, source: View, axes: list[int], threads: int) -> Work:
        length, last = dims.product(source.shape[axis] for axis in axes), axes[-1]
        kept = [axis for axis in source.order if axis not in axes and source.shape[axis] != 1]
        if source.strides[last] == 1:
            views = [view.transposed([*kept, last]) for view in (target, source)]
            return mapped(reduce_rows(self.combination, source.dtype), views, threads, Cut.ROWS, columns=length)
        views = [replace(view, shape=target.shape).transposed(kept or [last]) for view in (target, source)]
        epilogue = epilogue_of(Expression.identity(source.dtype), views[:1])
        code = combine_taps(self.combination, source.dtype, epilogue, access_of(views[1]), TapShape("spaced"))
        taps = Taps(length, byte_stride(source, last), byte_stride(views[1], -2) if len(kept) > 1 else 0)
        return mapped(code, views, threads, Cut.ANYWHERE, length, taps)
