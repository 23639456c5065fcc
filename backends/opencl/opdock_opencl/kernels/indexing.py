"""Kernels whose addresses depend on data. An index out of range is reported, and never followed."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from opdock.plugin import Dim, Node, Step, View, dims, dtypes
from opdock_opencl.kernels.base import OpenClKernel, as_bits, node_of, spread, vector_axis_last
from opdock_opencl.kernels.pointwise import copy, over_spans
from opdock_opencl.source import Context, Dispatch, Source

# The first work-item to find a bad index reports it.
_CHECK_INDEX = """
    if (index < -size || index >= size) {
        if (atomic_cmpxchg((volatile global int *)fault, 0, 1) == 0) {
            fault[1] = step; fault[2] = index; fault[3] = size;
        }
        return;
    }
    if (index < 0) index += size;"""

_GATHER = """
    $locate
    // Where a whole row has one index, it moves in vectors.
    for (int column = first; column < last; column += indices_stride ? 1 : WIDTH) {
        const int count = last - column;
        long index = indices[indices_row + column * indices_stride];
        $check_index
        global const $Element *x = data + index * x_step;
        if (indices_stride) out[out_row + column * out_stride] = x[x_row + column * x_stride];
        else $move
    }"""

# Each row belongs to one of the `owners`, which goes through all the updates in order.
_SCATTER = """
    const int owner = task / row_tasks, column = task % row_tasks * WIDTH, count = columns - column;
    for (int update = 0; update < updates; update++) {
        long index = indices[update * indices_stride];
        $check_index
        if ((int)index % owners != owner) continue;
        const int out_row = index * out_step, given_rows_row = update * given_rows_step;
        $store
    }"""
_OWNERS = 8
_SCATTER_PRIMITIVES = {"add": "Add", "mul": "Mul", "max": "Max", "min": "Min"}

# A merge sort that keeps the first `k` of each run. An element's place is found by a search in the neighbouring run.
_TOP_INDICES = """
    const int row = task;
    $locate
    global int *runs = scratch + (long)row * 2 * columns, *merged = runs + columns;
    for (int n = member; n < columns; n += TEAM) runs[n] = n;
    for (long length = 1; length < columns; length *= 2) {
        barrier(CLK_GLOBAL_MEM_FENCE);
        const int kept = min(length, (long)k), candidates = (columns + length - 1) / length * kept;
        for (int n = member; n < candidates; n += TEAM) {
            const long run = n / kept, rank = n % kept, other = (run ^ 1) * length;
            if (run * length + rank >= columns) continue;
            const int own = runs[run * length + rank];
            const $Scalar value = $own_value;
            int low = 0, high = clamp(columns - other, 0L, (long)kept);
            while (low < high) {
                const int middle = (low + high) / 2, rival = runs[other + middle];
                const $Scalar rival_value = $rival_value;
                const $Scalar lower = largest ? value : rival_value, upper = largest ? rival_value : value;
                const bool ahead = lower < upper || (upper != upper && lower == lower);
                const bool behind = upper < lower || (lower != lower && upper == upper);
                if (ahead || (!behind && rival < own)) low = middle + 1; else high = middle;
            }
            merged[(run & ~1) * length + rank + low] = own;
        }
        global int *swapped = runs; runs = merged; merged = swapped;
    }
    barrier(CLK_GLOBAL_MEM_FENCE);
    for (int n = member; n < k; n += TEAM) out[row * k + n] = runs[n];"""


def _checked(source: Source, indices: View, size: Dim) -> str:
    source.tensor("indices", indices)
    source.tensor("fault", source.context.fault, writes=True)
    source.sizes(size=size, step=source.context.step_number)
    return _CHECK_INDEX


class Gather(OpenClKernel):
    op, takes = "Gather", None

    def dispatches(self, step: Step, context: Context) -> Iterator[Dispatch]:
        source, axis = Source("gather", context), node_of(step).attributes["axis"]
        data, indices, out = as_bits(step.inputs[0]), step.inputs[1], as_bits(step.outputs[0])
        before, after = data.strides[:axis], data.strides[axis + 1 :]
        x = replace(data, shape=out.shape, strides=(*before, *[0] * indices.rank, *after))
        lookup = replace(indices, shape=out.shape, strides=(*[0] * len(before), *indices.strides, *[0] * len(after)))
        views = dict(zip(("out", "x", "indices"), vector_axis_last([out, x, lookup]), strict=True))
        source.tensor("data", data)
        source.tensor("out", out, writes=True)
        source.sizes(x_step=data.strides[axis])
        yield over_spans(
            source,
            _GATHER,
            list(views.values()),
            Element=source.vectors(data.dtype).scalar,
            locate=source.rows(views),
            check_index=_checked(source, indices, data.shape[axis]),
            move=source.store("out", out.dtype, source.load("x", x.dtype)),
        )


class ScatterRows(OpenClKernel):
    op = "ScatterRows"

    def refusal(self, node: Node) -> str | None:
        return None if node.attributes["reduction"] == "none" else super().refusal(node)

    def dispatches(self, step: Step, context: Context) -> Iterator[Dispatch]:
        source, (x, indices, updates), (out,) = Source("scatter", context), step.inputs, step.outputs
        yield copy(out, x, context)
        primitive = _SCATTER_PRIMITIVES.get(node_of(step).attributes["reduction"])
        if primitive is None:
            out, updates = as_bits(out), as_bits(updates)
        value, row_tasks = source.load("given_rows", out.dtype), dims.ceil_divide(out.shape[1], source.width)
        if primitive is not None:
            value = source.vectors(out.dtype).primitive(primitive, source.load("out", out.dtype), value)
        for name, view in {"out": out, "given_rows": updates}.items():
            source.tensor(name, view, writes=name == "out")
            source.sizes(**{f"{name}_step": view.strides[0], f"{name}_stride": view.strides[1]})
        owners = dims.minimum(out.shape[0], _OWNERS * context.tiling.group) if out.shape[0] != 0 else 1
        source.sizes(owners=owners, updates=updates.shape[0], indices_stride=indices.strides[0])
        source.sizes(columns=out.shape[1], row_tasks=row_tasks)
        check_index, store = _checked(source, indices, out.shape[0]), source.store("out", out.dtype, value)
        yield spread(source, _SCATTER, owners * row_tasks, check_index=check_index, store=store)


class TopIndices(OpenClKernel):
    """NaN counts as the largest number."""

    op = "TopIndices"

    def dispatches(self, step: Step, context: Context) -> Iterator[Dispatch]:
        source, (x,), (out,) = Source("top_indices", context), step.inputs, step.outputs
        vectors, rows = source.vectors(x.dtype), dims.product(x.shape[:-1])
        source.tensor("x", x)
        source.tensor("out", out, writes=True)
        source.tensor("scratch", View.allocate(dtypes.INT32, (2, *x.shape)), writes=True)
        source.sizes(columns=x.shape[-1], k=out.shape[-1], largest=int(node_of(step).attributes["largest"]))
        values = {f"{at}_value": f"({vectors.element(f'x[x_row + {at} * x_stride]')}).s0" for at in ("own", "rival")}
        yield spread(source, _TOP_INDICES, rows, True, Scalar=vectors.scalar, locate=source.rows({"x": x}), **values)
