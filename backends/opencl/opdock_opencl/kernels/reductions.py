"""Reductions and running totals."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from opdock.plugin import Dim, Expression, Node, Order, Step, View, dims, dtypes
from opdock_opencl.kernels.base import Combining, across_team, needs_team, node_of, results, spread, vector_axis_last
from opdock_opencl.source import Context, Dispatch, Source

# The terms of a result are lines of `length` elements. Each block of a line is summed apart, for accuracy.
_REDUCE = """
    const int row = task / row_tasks % rows, column = task % row_tasks * KEPT_LANES;
    const int part = task / row_tasks / rows, count = min(columns - column, (int)KEPT_LANES);
    $locate_input
    $Vector result = $neutral;
    for (int block = part * share; block < min(part * share + share, blocks); block++) {
        const int line = block / line_blocks, first = block % line_blocks * (BLOCK * TEAM * SUMMED_LANES);
        const int last = min(first + BLOCK * TEAM * SUMMED_LANES, length);
        $locate_line
        $Vector partial = $neutral;
        for (int at = first + member * SUMMED_LANES; at < last; at += TEAM * SUMMED_LANES) {
            const $Vector value = $load;
            partial = $accumulate;
        }
        result = $collect;
    }
    $across_team
    $across_lanes
    if (member > 0) return;
    out += part * part_stride;
    $locate_results
    $store_result"""
_BLOCK = 128
_MOST_PARTS = 256

_SCAN = """
    const int row = task / row_tasks, column = task % row_tasks * WIDTH, count = columns - column;
    $locate
    $Vector total = $neutral;
    for (int at = 0; at < length; at++, x += x_step, out += out_step) {
        total = $accumulate;
        $store
    }"""


class Reduce(Combining):
    """Vectors run along the axis that is innermost in memory, whether that is reduced or kept."""

    fuses = True

    def writes(self, node: Node, inputs: Sequence[View]) -> Order | None:
        return inputs[0].order

    def dispatches(self, step: Step, context: Context) -> Iterator[Dispatch]:
        x, axes, shape = step.inputs[0], node_of(step).attributes["axes"], step.outputs[0].shape
        outputs, terms = dims.product(shape), dims.product(x.shape[axis] for axis in axes)
        if dims.typical(outputs) >= 64 or (isinstance(terms, int) and terms < 1 << 16):
            yield self._pass(x, axes, step.epilogue, results(step), context)
            return
        # So few results would leave most of the device idle, so each is first reduced in parts.
        parts = dims.minimum(dims.ceil_divide(terms, 1 << 14), _MOST_PARTS)
        partials = View.allocate(dtypes.widened(x.dtype), (parts, *shape))
        first = replace(partials, shape=shape, strides=partials.strides[1:])
        yield self._pass(x, axes, None, [first], context, parts)
        yield self._pass(
            partials, (0,), step.epilogue, [view.broadcast((1, *shape)) for view in results(step)], context
        )

    def _pass(
        self,
        x: View,
        axes: Sequence[int],
        epilogue: Expression | None,
        views: Sequence[View],
        context: Context,
        parts: Dim = 1,
    ) -> Dispatch:
        source, dtype = Source("reduce", context), dtypes.widened(x.dtype)
        vectors, neutral = source.vectors(dtype), self.neutral(source, dtype)
        (summed,) = vector_axis_last([x], axes)
        kept, *views = vector_axis_last([x, *views], [axis for axis in range(x.rank) if axis not in axes])
        columns, length, step = kept.shape[-1], summed.shape[-1], summed.strides[-1]
        along = columns == 1 or (step == 1 and dims.typical(length) >= 4)
        kept_lanes, summed_lanes = (1, source.width) if along else (source.width, 1)
        team = needs_team(context, length // summed_lanes)
        line_blocks = dims.ceil_divide(length, _BLOCK * summed_lanes * (context.tiling.group if team else 1))
        rows, blocks = dims.product(kept.shape[:-1]), dims.product(summed.shape[:-1]) * line_blocks
        row_tasks = dims.ceil_divide(columns, kept_lanes)
        source.tensor("x", x)
        source.constants(BLOCK=_BLOCK, KEPT_LANES=kept_lanes, SUMMED_LANES=summed_lanes)
        source.sizes(rows=rows, columns=columns, row_tasks=row_tasks, length=length, step=step)
        source.sizes(blocks=blocks, line_blocks=line_blocks, share=dims.ceil_divide(blocks, parts))
        source.sizes(part_stride=rows * columns)
        address, stored = "x + x_row + column * x_stride + x_line + at * step", source.vectors(x.dtype)
        load = stored.load(address, "step", "last - at") if along else stored.load(address, "x_stride", "count")
        return spread(
            source,
            _REDUCE,
            parts * rows * row_tasks,
            team,
            Vector=vectors.name,
            neutral=neutral,
            locate_input=source.rows({"x": kept}),
            locate_line=source.locate("line", summed.shape[:-1], {"x": summed.strides[:-1]}),
            load=vectors.first_lanes("last - at", load, neutral) if along else load,
            accumulate=vectors.primitive(self.primitive, "partial", "value"),
            collect=vectors.primitive(self.primitive, "result", "partial"),
            across_team=across_team(source, dtype, self.primitive, "result", team),
            across_lanes=vectors.across_lanes(self.primitive, "result") if along else "",
            **source.epilogue(epilogue, views),
        )


class Scan(Combining):
    """A work-item walks the axis in order, with a vector of neighbouring lines."""

    def writes(self, node: Node, inputs: Sequence[View]) -> Order | None:
        return inputs[0].order

    def dispatches(self, step: Step, context: Context) -> Iterator[Dispatch]:
        source, axis, (x,), (out,) = (
            Source("scan", context),
            node_of(step).attributes["axis"],
            step.inputs,
            step.outputs,
        )
        lines = vector_axis_last([out, x], [other for other in range(x.rank) if other != axis])
        vectors, row_tasks = source.vectors(x.dtype), dims.ceil_divide(lines[0].shape[-1], source.width)
        source.tensor("x", x)
        source.tensor("out", out, writes=True)
        source.sizes(length=x.shape[axis], x_step=x.strides[axis], out_step=out.strides[axis])
        source.sizes(columns=lines[0].shape[-1], row_tasks=row_tasks)
        yield spread(
            source,
            _SCAN,
            dims.product(lines[0].shape[:-1]) * row_tasks,
            Vector=vectors.name,
            neutral=self.neutral(source, x.dtype),
            locate=source.rows({"out": lines[0], "x": lines[1]}),
            accumulate=vectors.primitive(self.primitive, "total", source.load("x", x.dtype)),
            store=source.store("out", x.dtype, "total"),
        )
