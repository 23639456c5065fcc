"""Sliding windows over tensors whose channels are innermost: pools and depthwise convolutions."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from opdock.plugin import DType, Node, Order, Shape, Step, View, Window, dims, dtypes
from opdock_opencl.kernels.base import Combining, OpenClKernel, node_of, results, spread
from opdock_opencl.source import Context, Dispatch, Source

# A work-item takes a vector of channels at `HELD` neighbouring positions, which share each tap's weights.
_WINDOW = """
    const int first_row = task / row_tasks * HELD, column = task % row_tasks * WIDTH, count = columns - column;
    #define HELD_ROW(r) (first_row + r)
    $locate_windows
    #undef HELD_ROW
    $Vector totals[HELD];
    #pragma unroll
    for (int r = 0; r < HELD; r++) totals[r] = $neutral;
    int tap = 0;
    $each_tap {
        const $Vector weight = $weight;
        #pragma unroll
        for (int r = 0; r < HELD; r++) {
            const $Vector value = $inside ? $load : $neutral;
            totals[r] = $accumulate;
        }
        tap++;
    }
    #pragma unroll 1
    for (int row = first_row; row < min(first_row + HELD, rows); row++) {
        const $Vector result = totals[row - first_row];
        $locate_results
        $store_result
    }"""
_HELD = 4


def channels_last(rank: int) -> Order:
    return (0, *range(2, rank), 1)


def window_of(node: Node) -> Window:
    return Window(**{name: value for name, value in node.attributes.items() if name != "group"})


def window_fragments(source: Source, x: View, window: Window, positions: Shape) -> dict[str, str]:
    """For a body that holds the windows at the output positions `HELD_ROW(r)`, out of `rows`.

    After `$locate_windows`, and within `$each_tap`, window `r` reads at `$tap_offset` if that is `$inside` the input.
    """
    axes = range(window.rank)
    for axis in axes:
        numbers = {
            "positions": positions[axis],
            "size": x.shape[2 + axis],
            "x_step": x.strides[2 + axis],
            "taps": window.kernel_shape[axis],
            "stride": window.strides[axis],
            "dilation": window.dilations[axis],
            "pad": window.pads[axis],
            "padded": x.shape[2 + axis] + sum(window.pads[axis :: window.rank]),  # for binding to check its range
        }
        source.sizes(**{f"{name}{axis}": number for name, number in numbers.items()})
    source.sizes(x_image=x.strides[0])
    origins = "".join(
        f"origin{axis}[r] = position % positions{axis} * stride{axis} - pad{axis}; position /= positions{axis};\n"
        for axis in reversed(axes)
    )
    coordinates = [f"(origin{axis}[r] + tap{axis} * dilation{axis})" for axis in axes]
    return {
        "locate_windows": f"""
            int start[HELD]{"".join(f", origin{axis}[HELD]" for axis in axes)};
            #pragma unroll
            for (int r = 0; r < HELD; r++) {{
                int position = min(HELD_ROW(r), rows - 1);
                {origins} start[r] = position * x_image;
            }}""",
        "each_tap": "\n".join(f"for (int tap{axis} = 0; tap{axis} < taps{axis}; tap{axis}++)" for axis in axes),
        "inside": f"({' & '.join(f'((uint){coordinates[axis]} < (uint)size{axis})' for axis in axes)})",
        "tap_offset": "start[r]" + "".join(f" + {coordinates[axis]} * x_step{axis}" for axis in axes),
    }


class OverWindows(OpenClKernel):
    fuses = writes_anywhere = True

    def reads(self, node: Node, index: int, view: View) -> Order | None:
        return None if index or view.is_contiguous_along(1) else channels_last(view.rank)

    def writes(self, node: Node, inputs: Sequence[View]) -> Order | None:
        return channels_last(node.output.rank)


def _slide(source: Source, step: Step, dtype: DType, **fragments: str) -> Dispatch:
    x, shape = step.inputs[0], step.outputs[0].shape
    rows, row_tasks = shape[0] * dims.product(shape[2:]), dims.ceil_divide(shape[1], source.width)
    source.tensor("x", x)
    source.constants(HELD=_HELD)
    source.sizes(rows=rows, columns=shape[1], row_tasks=row_tasks)
    windows = window_fragments(source, x, window_of(node_of(step)), shape[2:])
    return spread(
        source,
        _WINDOW,
        dims.ceil_divide(rows, _HELD) * row_tasks,
        Vector=source.vectors(dtype).name,
        load=source.vectors(x.dtype).load(f"x + {windows['tap_offset']} + column", "1", "count"),
        **windows,
        **fragments,
        **source.epilogue(step.epilogue, [view.transposed(channels_last(x.rank)) for view in results(step)]),
    )


class Pool(Combining, OverWindows):
    def dispatches(self, step: Step, context: Context) -> Iterator[Dispatch]:
        source, dtype = Source("pool", context), step.inputs[0].dtype
        accumulate = source.vectors(dtype).primitive(self.primitive, "totals[r]", "value")
        yield _slide(source, step, dtype, neutral=self.neutral(source, dtype), weight="0", accumulate=accumulate)


class DepthwiseConv(OverWindows):
    op, takes = "Conv", dtypes.FLOATS

    def refusal(self, node: Node) -> str | None:
        if node.inputs[1].shape[:2] != (node.attributes["group"], 1) or node.attributes["group"] == 1:
            return "its groups are not single channels"
        return super().refusal(node)

    def reads(self, node: Node, index: int, view: View) -> Order | None:
        taps_first = (*range(1, view.rank), 0)
        return taps_first if index and not view.is_dense(taps_first) else super().reads(node, index, view)

    def dispatches(self, step: Step, context: Context) -> Iterator[Dispatch]:
        source, weights = Source("depthwise", context), step.inputs[1]
        vectors = source.vectors(weights.dtype)
        source.tensor("weights", weights)
        yield _slide(
            source,
            step,
            weights.dtype,
            neutral=f"({vectors.name})(0)",
            weight=vectors.load("weights + tap * columns + column", "1", "count"),
            accumulate=vectors.multiply_add("value", "weight", "totals[r]"),
        )
