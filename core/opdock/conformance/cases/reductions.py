"""Reductions, and the operators built on them: Softmax, normalisation and pooling."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from opdock.conformance.case import Call, Case, Data, between, case, ordinary
from opdock.conformance.cases.layouts import LAYOUTS, channels_last, sprinkled
from opdock.ir.dtypes import BFLOAT16, BOOL, FLOAT16, FLOAT32, FLOAT64, FLOATS, INT8, INT32, INT64, UINT8, DType

ROW_LENGTHS = (2, 3, 7, 8, 9, 15, 16, 17, 31, 33, 63, 64, 65, 129, 257, 1031, 5003)
AXES = ((0,), (1,), (3,), (0, 1), (2, 3), (0, 2), (1, 3), (0, 2, 3), (0, 1, 2, 3))
SYMBOLIC = ({"rows": 3, "length": 17}, {"rows": 1, "length": 300}, {"rows": 20, "length": 1})
# The input's shape and the attributes.
POOLS: dict[str, tuple[tuple[int, ...], dict[str, Any]]] = {
    **{
        f"3x3-stride-2-{channels}": ((1, channels, 9, 12), {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1] * 4})
        for channels in (1, 3, 16, 17, 65)
    },
    "2x2": ((2, 5, 8, 35), {"kernel_shape": [2, 2], "strides": [2, 2]}),
    "3x3": ((2, 5, 6, 7), {"kernel_shape": [3, 3], "pads": [1] * 4}),
    "ceil": ((1, 5, 8, 10), {"kernel_shape": [3, 3], "strides": [2, 2], "ceil_mode": 1}),
    "dilated": ((1, 5, 9, 10), {"kernel_shape": [2, 3], "dilations": [3, 2]}),
    "uneven": ((1, 5, 9, 10), {"kernel_shape": [2, 4], "strides": [1, 3], "pads": [1, 0, 0, 2]}),
    "whole": ((2, 18, 7, 7), {"kernel_shape": [7, 7]}),
    "1d": ((2, 5, 37), {"kernel_shape": [3], "strides": [2], "pads": [1, 1]}),
    "3d": ((1, 3, 4, 5, 6), {"kernel_shape": [2, 3, 2], "strides": [2, 1, 2], "pads": [0, 1, 0, 1, 1, 0]}),
}


def _reduction_cases(op: str, dtype: DType, *, swept: bool) -> Iterator[Case]:
    fill = between(0.8, 1.25) if op == "ReduceProd" and dtype in FLOATS else ordinary
    for length in ROW_LENGTHS[: 13 if op == "ReduceProd" else None] if swept else (7, 65):
        yield case(Call(op, Data(dtype, (3, length), fill), axes=[1]), dtype, f"rows-{length}")
    if not swept:
        return
    for width in (3, 16, 33, 130):
        yield case(Call(op, Data(dtype, (19, width), fill), axes=[0]), dtype, f"columns-{width}")
    for axes in AXES:
        call = Call(op, Data(dtype, (2, 5, 3, 7), fill), axes=axes, keepdims=len(axes) % 2)
        yield case(call, dtype, f"axes-{''.join(map(str, axes))}")
    for name, layout in LAYOUTS.items():
        yield case(Call(op, layout(Data(dtype, (2, 9, 21), fill)), axes=[2]), dtype, name)
    yield case(Call(op, Data(dtype, ("rows", "length"), fill), axes=[1]), dtype, "symbolic", *SYMBOLIC)
    if op != "ReduceProd":
        for axis in (0, 1):
            unusual = Data(dtype, (19, 35), sprinkled(np.nan, np.inf, -np.inf))
            yield case(Call(op, unusual, axes=[axis]), dtype, f"non-finite-{axis}")
        yield case(Call(op, Data(dtype, (3, 37), between(-9, -1)), axes=[1]), dtype, "negative")
        yield case(Call(op, Data(dtype, (50021,), between(0.5, 1))), dtype, "positive")


def _row_cases(op: str, dtype: DType, *, swept: bool, **attributes: Any) -> Iterator[Case]:
    def applied(x: Data, layout: Any = lambda data: data) -> Call:
        counts = {"LayerNormalization": 2, "RMSNormalization": 1}
        parameters = (Data(dtype, x.shape[-1:], constant=x.shape[-1] != "length") for _ in range(counts.get(op, 0)))
        return Call(op, layout(x), *parameters, **attributes)

    for length in (1, *ROW_LENGTHS) if swept else (7, 129):
        yield case(applied(Data(dtype, (2, 3, length))), dtype, str(length))
    if swept:
        for name, layout in LAYOUTS.items():
            yield case(applied(Data(dtype, (2, 9, 21)), layout), dtype, name)
        yield case(applied(Data(dtype, (530, 24))), dtype, "many-rows")
        yield case(applied(Data(dtype, (5, 70), between(995, 1005))), dtype, "far-from-zero")
        yield case(applied(Data(dtype, (5, 70), between(-1005, -995))), dtype, "far-below-zero")
        yield case(applied(Data(dtype, (5, 70), between(-300, 300))), dtype, "wide")
        yield case(applied(Data.of(np.zeros((2, 19)), dtype)), dtype, "zeros")
        yield case(applied(Data(dtype, (19, 35), sprinkled(np.nan, np.inf, -np.inf))), dtype, "non-finite")
        yield case(applied(Data(dtype, ("rows", "length"))), dtype, "symbolic", *SYMBOLIC)


def _channel_cases(dtype: DType) -> Iterator[Case]:
    for channels in (3, 16, 33):
        x = Data(dtype, (2, channels, 5, 7))
        gain, bias, mean = (Data(dtype, (channels,), constant=True) for _ in range(3))
        variance = Data(dtype, (channels,), between(0.1, 2), constant=True)
        for name, image in ((str(channels), x), (f"{channels}-channels-last", channels_last(x))):
            yield case(Call("BatchNormalization", image, gain, bias, mean, variance), dtype, name)
            yield case(Call("InstanceNormalization", image, gain, bias), dtype, name)
            yield case(Call("GlobalAveragePool", image), dtype, name)
            yield case(Call("GlobalMaxPool", image), dtype, name)
    x = Data(dtype, (3, 17, 20))
    for axis in (0, 1):
        yield case(Call("Softmax", x, axis=axis), dtype, f"axis-{axis}")
    yield case(Call("LayerNormalization", x, Data(dtype, (17, 20)), axis=1, output_count=3), dtype, "statistics")


def _pool_cases(op: str, dtype: DType) -> Iterator[Case]:
    for name, (shape, attributes) in POOLS.items():
        yield case(Call(op, Data(dtype, shape), **attributes), dtype, name)
    if dtype not in FLOATS:
        return
    shape, window = POOLS["3x3-stride-2-17"]
    for name, layout in (LAYOUTS | {"channels-last": channels_last}).items():
        yield case(Call(op, layout(Data(dtype, shape)), **window), dtype, name)
    yield case(Call(op, Data(dtype, shape, between(-9, -1)), **window), dtype, "negative")
    yield case(Call(op, Data(dtype, shape, sprinkled(np.nan, np.inf, -np.inf)), **window), dtype, "non-finite")
    yield case(
        Call(op, Data(dtype, (1, 17, "h", "w")), **window), dtype, "symbolic", {"h": 5, "w": 8}, {"h": 12, "w": 1}
    )
    if op == "AveragePool":
        yield case(Call(op, Data(dtype, shape), count_include_pad=1, **window), dtype, "counting-padding")


def cases() -> Iterator[Case]:
    for dtype in (FLOAT32, FLOAT16, BFLOAT16, FLOAT64, INT32, INT64):
        swept = dtype in (FLOAT32, FLOAT16)
        for op in ("ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceProd"):
            yield from _reduction_cases(op, dtype, swept=swept)
        for op in ("Softmax", "LayerNormalization") if dtype in FLOATS else ():
            yield from _row_cases(op, dtype, swept=swept)
    for dtype in (INT8, UINT8, BOOL):
        yield from _reduction_cases("ReduceMax", dtype, swept=False)
    for dtype in (FLOAT32, FLOAT16):
        yield from _row_cases("RMSNormalization", dtype, swept=True)
        yield from _row_cases("LogSoftmax", dtype, swept=True)
        yield from _channel_cases(dtype)
        yield from _pool_cases("AveragePool", dtype)
    for dtype in (FLOAT32, FLOAT16, INT8, UINT8):
        yield from _pool_cases("MaxPool", dtype)
