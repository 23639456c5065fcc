"""Expressions and copies."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from opdock.plugin import POINTWISE, Dim, Expression, Node, Order, Shape, Step, View, dims
from opdock_opencl.kernels.base import OpenClKernel, as_bits, node_of, results, spread, vector_axis_last
from opdock_opencl.source import Context, Dispatch, Source

_POINTWISE = """
    $locate_results
    for (int column = first; column < last; column += WIDTH) {
        const int count = last - column;
        $store_result
    }"""


def over_spans(source: Source, body: str, shape: Shape, **fragments: str) -> Dispatch:
    """Runs `body` for every `row`, on spans of its columns from `first` up to `last`."""
    span = source.context.tiling.span * source.width
    spans = dims.ceil_divide(shape[-1], span)
    source.constants(SPAN=span)
    source.sizes(columns=shape[-1], spans=spans)
    start = "\nconst int row = task / spans, first = task % spans * SPAN, last = min(first + SPAN, columns);"
    return spread(source, start + body, dims.product(shape[:-1]) * spans, **fragments)


def evaluate(expression: Expression, views: Sequence[View], context: Context) -> Dispatch:
    """`views` has the output, and then the operands."""
    source, views = Source("copy" if expression.is_identity else "pointwise", context), vector_axis_last(views)
    return over_spans(source, _POINTWISE, views[0].shape, **source.epilogue(expression, views))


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
