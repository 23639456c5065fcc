"""Expressions and copies."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from opdock.plugin import POINTWISE, Dim, Expression, Node, Order, Step, View, dims
from opdock_opencl.kernels.base import OpenClKernel, as_bits, node_of, results, spread, vector_axis_last
from opdock_opencl.source import Context, Dispatch, Source

_BAND = 4  # vectors
_SPAN = """
    const int row = banded ? task % fastest : task / fastest, first = (banded ? task / fastest : task % fastest) * span;
    const int last = min(first + span, columns);"""
_POINTWISE = """
    $locate_results
    for (int column = first; column < last; column += WIDTH) {
        const int count = last - column;
        $store_result
    }"""


def over_spans(source: Source, body: str, views: Sequence[View], **fragments: str) -> Dispatch:
    """Runs `body` for every `row` of the views, on spans of its columns from `first` up to `last`.

    Where a view lies transposed, tasks go down a narrow band of columns, so that its cache lines are used up.
    """
    rows, columns, span = dims.product(views[0].shape[:-1]), views[0].shape[-1], source.context.tiling.span
    banded = span > _BAND and any(abs(dims.typical(view.strides[-1])) >= source.width for view in views)
    span = (_BAND if banded else span) * source.width
    spans = dims.ceil_divide(columns, span)
    source.sizes(columns=columns, span=span, banded=int(banded), fastest=rows if banded else spans)
    return spread(source, _SPAN + body, rows * spans, **fragments)


def evaluate(expression: Expression, views: Sequence[View], context: Context) -> Dispatch:
    """`views` has the output, and then the operands."""
    source, views = Source("copy" if expression.is_identity else "pointwise", context), vector_axis_last(views)
    return over_spans(source, _POINTWISE, views, **source.epilogue(expression, views))


def copy(target: View, origin: View, context: Context) -> Dispatch:
    target, origin = as_bits(target), as_bits(origin)
    return evaluate(Expression.identity(target.dtype), [target, origin], context)


class Pointwise(OpenClKernel):
    op = POINTWISE

    def dispatches(self, step: Step, context: Context) -> Iterator[Dispatch]:
        assert step.epilogue is not None
        if step.epilogue.is_identity:
            yield copy(step.outputs[0], step.operands[0], context)
        else:
            yield evaluate(step.epilogue, results(step), context)


class Concat(OpenClKernel):
    op, takes = "Concat", None

    def writes(self, node: Node, inputs: Sequence[View]) -> Order | None:
        return max(inputs, key=lambda view: dims.typical(view.allocation.nbytes)).order

    def dispatches(self, step: Step, context: Context) -> Iterator[Dispatch]:
        axis = node_of(step).attributes["axis"]
        start: Dim = 0
        for part in step.inputs:
            yield copy(step.outputs[0].narrowed(axis, start, part.shape[axis]), part, context)
            start += part.shape[axis]
