"""MatMul and Conv, as one tiled product.

A row of the left side is a line of `depth` elements for each tap of its window: MatMul has one tap, and a convolution
reads its input's channels in place. Lines in the padding point at zeros. A `Tile` says how many accumulators each
work-item has, and whether its work-group shares the operands through local memory.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from string import Template

import numpy as np

from opdock.plugin import Dim, Expression, Step, View, dims, dtypes
from opdock_opencl.kernels.base import OpenClKernel, node_of, results
from opdock_opencl.kernels.packing import Matrices, declare_panels, load_panel
from opdock_opencl.kernels.windows import OverWindows, channels_last, window_fragments, window_of
from opdock_opencl.source import Context, Dispatch, Pointer, Source
from opdock_opencl.spelling import scalar_name

_PRODUCT = """
    const int tile = get_group_id(0), item = GROUP > 1 ? get_local_id(0) : 0;
    const int first_row = tile % row_tiles * HEIGHT;
    const int panel = tile / row_tiles % panels, batch = tile / row_tiles / panels;
    const int own_row = item / GROUP_COLUMNS * ROWS, own_vector = item % GROUP_COLUMNS;
    $declarations
    $locate_batch
    $locate_windows
    #undef HELD_ROW
    b += (batch * panels + panel) * panel_size;
    $Vector totals[ROWS][VECTORS];
    #pragma unroll
    for (int n = 0; n < ROWS * VECTORS; n++) totals[n / VECTORS][n % VECTORS] = 0;
    $each_tap {
        global const $Element *line[HELD];
        #pragma unroll
        for (int r = 0; r < HELD; r++) line[r] = $line;
        $accumulate
        b += depth * PANEL;
    }
    // A copy that can be indexed keeps `totals` in registers, and the epilogue from being compiled for each of them.
    $Vector finished[ROWS][VECTORS];
    #pragma unroll
    for (int n = 0; n < ROWS * VECTORS; n++) finished[n / VECTORS][n % VECTORS] = totals[n / VECTORS][n % VECTORS];
    #pragma unroll 1
    for (int r = 0; r < min((int)ROWS, rows - first_row - own_row); r++) {
        const int row = batch * rows + first_row + own_row + r;
        $locate_results
        #pragma unroll 1
        for (int v = 0; v < VECTORS; v++) {
            const int column = panel * PANEL + (v * GROUP_COLUMNS + own_vector) * WIDTH, count = columns - column;
            if (count <= 0) break;
            const $Vector result = finished[r][v] $scaled;
            $store_result
        }
    }"""

_OUTER_PRODUCT = """
    $Vector right[VECTORS];
    #pragma unroll
    for (int v = 0; v < VECTORS; v++) right[v] = $right;
    #pragma unroll
    for (int r = 0; r < ROWS; r++) {
        const $Vector left = $left;
        #pragma unroll
        for (int v = 0; v < VECTORS; v++) totals[r][v] = $multiply_add;
    }"""

_DIRECT = "for (long k = 0; k < depth; k++) { $outer_product }"
_DIRECT_DECLARATIONS = "#define HELD_ROW(r) (first_row + own_row + r)"

_STAGED = """
    for (int base = 0; base < depth; base += STAGED) {
        const int staged = min((int)STAGED, depth - base), k = base + item % STAGED;
        #pragma unroll
        for (int r = 0; r < HELD; r++)
            left_tile[item % STAGED][HELD_INDEX(r)] = k < depth ? ($element).s0 : 0;
        for (int n = item; n < staged * (PANEL / WIDTH); n += GROUP) right_tile[n] = $vector;
        barrier(CLK_LOCAL_MEM_FENCE);
        for (int k = 0; k < staged; k++) { $outer_product }
        barrier(CLK_LOCAL_MEM_FENCE);
    }"""
# The spare column puts the elements that neighbouring work-items stage into different banks.
_STAGED_DECLARATIONS = """
    local $Scalar left_tile[STAGED][HEIGHT + 1];
    local $Vector right_tile[STAGED * PANEL / WIDTH];
    #undef HELD_INDEX
    #define HELD_INDEX(r) (item / STAGED + r * (GROUP / STAGED))
    #define HELD_ROW(r) (first_row + HELD_INDEX(r))"""

_LOCATE_LINES = """
    int start[HELD];
    #pragma unroll
    for (int r = 0; r < HELD; r++) {
        const int row = min(HELD_ROW(r), rows - 1);
        $locate
        start[r] = a_row;
    }"""


# Below this many elements on its larger side, a product takes less time than its launch, whatever its tile.
_WORTH_A_BUILD = 1 << 14


def _product(
    source: Source,
    a: View,
    b: Matrices,
    views: Sequence[View],
    epilogue: Expression | None,
    windows: dict[str, str] | None = None,
) -> Iterator[Dispatch]:
    """`a` and the epilogue's `views` have the batch axes of `b`, then those of their rows, then one more."""
    rank, vectors = b.batch_rank, source.vectors(a.dtype)
    rows = dims.product(views[0].shape[rank:-1])
    tile = source.context.tiling.tile
    if dims.typical(b.batches * b.depth * dims.maximum(rows, b.columns)) >= _WORTH_A_BUILD:
        tile = tile.fitted(rows, b.columns, source.width)
    panel, row_tiles = tile.panel(source.width), dims.ceil_divide(rows, tile.height)
    panels, staged = dims.ceil_divide(b.columns, panel), tile.staged_depth
    stored = yield from declare_panels(source, b, panel)
    source.tensor("a", a)
    source.constants(ROWS=tile.rows, VECTORS=tile.vectors, GROUP=tile.group, GROUP_COLUMNS=tile.group_columns)
    source.constants(HEIGHT=tile.height, PANEL=panel, STAGED=staged)
    source.constants(HELD=tile.height * staged // tile.group if staged else tile.rows)
    source.sizes(rows=rows, columns=b.columns, depth=a.shape[-1], a_step=a.strides[-1])
    source.sizes(row_tiles=row_tiles, panels=panels, panel_size=b.depth * panel)
    if windows:
        line = f"{windows['inside']} ? a + a_batch + {windows['tap_offset']} : zeros"
    else:
        locate = source.locate("row", a.shape[rank:-1], {"a": a.strides[rank:-1]}, least=1)
        windows = {"locate_windows": Template(_LOCATE_LINES).substitute(locate=locate), "each_tap": ""}
        line = "a + a_batch + start[r]"
    words = {
        "Vector": vectors.name,
        "Scalar": vectors.scalar,
        "multiply_add": vectors.multiply_add("left", "right[v]", "totals[r][v]"),
        "element": vectors.element("line[r][k * a_step]"),
        "vector": load_panel(vectors, stored, "b + base * PANEL + n * WIDTH"),
    }
    if staged:
        words["left"] = "left_tile[k][own_row + r]"
        words["right"] = "right_tile[k * (PANEL / WIDTH) + v * GROUP_COLUMNS + own_vector]"
    else:
        words["left"] = words["element"]
        words["right"] = load_panel(vectors, stored, "b + k * PANEL + (v * GROUP_COLUMNS + own_vector) * WIDTH")
    words["outer_product"] = Template(_OUTER_PRODUCT).substitute(words)
    scale = vectors.load("scales + batch * panels * PANEL + column", "1", "WIDTH")
    yield source.dispatch(
        _PRODUCT,
        b.batches * panels * row_tiles,
        tile.group,
        Vector=vectors.name,
        Element=scalar_name(a.dtype),
        declarations=Template(_STAGED_DECLARATIONS if staged else _DIRECT_DECLARATIONS).substitute(words),
        locate_batch=source.locate("batch", a.shape[:rank], {"a": a.strides[:rank]}),
        line=line,
        accumulate=Template(_STAGED if staged else _DIRECT).substitute(words),
        scaled="" if stored == a.dtype else f"* {scale}",
        **windows,
        **source.epilogue(epilogue, views),
    )


class MatMul(OpenClKernel):
    """Batch axes along which the right side does not change are further rows."""

    op = "MatMul"
    fuses = writes_anywhere = True

    def dispatches(self, step: Step, context: Context) -> Iterator[Dispatch]:
        outer = step.outputs[0].shape[:-2]
        a, b = (view.broadcast((*outer, *view.shape[-2:])) for view in step.inputs)
        batch, matrix = [axis for axis in range(len(outer)) if b.strides[axis] != 0], [len(outer), len(outer) + 1]
        order = [*batch, *(axis for axis in range(len(outer)) if axis not in batch), *matrix]
        views, right = [view.transposed(order) for view in results(step)], b.transposed([*batch, *matrix])
        return _product(
            Source("matmul", context), a.transposed(order), Matrices(right, len(batch)), views, step.epilogue
        )


class Conv(OverWindows):
    """Each group is one product of a batch."""

    op, takes = "Conv", dtypes.FLOATS

    def dispatches(self, step: Step, context: Context) -> Iterator[Dispatch]:
        (x, weights), node, source = step.inputs, node_of(step), Source("conv", context)
        group, window, order = node.attributes["group"], window_of(node), channels_last(x.rank)
        a, *views = (_by_group(view.transposed(order), group) for view in (x, *results(step)))
        b = Matrices(_by_group(weights.transposed([*order[1:], 0]), group), 1)
        if set(window.kernel_shape) == {1} and all(amount == 0 for amount in window.pads):
            steps = (stride * skip for stride, skip in zip(a.strides[2:-1], window.strides, strict=True))
            a = replace(a, shape=(*views[0].shape[:-1], a.shape[-1]), strides=(*a.strides[:2], *steps, a.strides[-1]))
            return _product(Source("matmul", context), a, b, views, step.epilogue)
        depth = int(a.shape[-1])
        zeros = context.constant(("zeros", depth), lambda: np.zeros(depth, dtypes.UINT64))
        source.pointer("zeros", Pointer(zeros, 0, depth), x.dtype)
        windows = window_fragments(source, x, window, step.outputs[0].shape[2:])
        return _product(source, a, b, views, step.epilogue, windows)


def _by_group(view: View, groups: int) -> View:
    """The last axis split into groups, which become the first axis."""
    each: Dim = view.shape[-1] // groups
    return replace(view, shape=(groups, *view.shape[:-1], each), strides=(view.strides[-1] * each, *view.strides))
