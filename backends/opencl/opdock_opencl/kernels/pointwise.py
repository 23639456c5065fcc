"""Expressions and copies."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

from opdock.plugin import POINTWISE, Expression, Node, Shape, Step, View, dims, dtypes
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
    op, writes_anywhere = POINTWISE, True

    def dispatches(self, step: Step, context: Context) -> Iterator[Dispatch]:
        assert step.epilogue is not None
        if step.epilogue.is_identity:
            yield copy(step.outputs[0], step.operands[0], context)
        else:
            yield evaluate(step.epilogue, results(step), context)


class BitCast(OpenClKernel):
    op, takes = "BitCast", None

    def refusal(self, node: Node) -> str | None:
        return "not every byte is a bool" if node.output.dtype == dtypes.BOOL else None

    def dispatches(self, step: Step, context: Context) -> Iterator[Dispatch]:
        yield copy(step.outputs[0], step.inputs[0], context)


class Concat(OpenClKernel):
    """Inputs that their kernels could write in place need no copy."""

    op, takes, writes_anywhere = "Concat", None, True

    def corners(self, node: Node) -> Sequence[Shape]:
        axis, rank = node.attributes["axis"], node.output.rank
        starts = itertools.accumulate((part.shape[axis] for part in node.inputs[:-1]), initial=0)
        return [tuple(start if other == axis else 0 for other in range(rank)) for start in starts]

    def dispatches(self, step: Step, context: Context) -> Iterator[Dispatch]:
        for part, corner in zip(step.inputs, self.corners(node_of(step)), strict=True):
            target = step.outputs[0].part(corner, part.shape)
            if (part.allocation, part.offset, part.strides) != (target.allocation, target.offset, target.strides):
                yield copy(target, part, context)
