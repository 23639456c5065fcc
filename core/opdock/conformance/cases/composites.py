"""Scans, ordering, scatters, resampling and recurrences. Most reach a backend as several simpler operators."""

from collections.abc import Iterator
from typing import Any

import ml_dtypes
import numpy as np

from opdock.conformance.case import Call, Case, Data, GraphCase, between, case, ordinary
from opdock.conformance.cases.layouts import transposed
from opdock.ir.dtypes import FLOAT16, FLOAT32, FLOATS, INT32, INT64, UINT32, DType


def _tied(rng: np.random.Generator, shape: tuple[int, ...], _: DType) -> Any:
    """Small whole numbers: they repeat, and no rounding changes their order."""
    return rng.integers(-6, 7, shape)


def _scan_cases(dtype: DType) -> Iterator[Case]:
    for op, fill in (("CumSum", ordinary), ("CumProd", between(0.9, 1.1) if dtype in FLOATS else ordinary)):
        for length in (2, 17, 130):
            yield case(Call(op, Data(dtype, (3, length), fill), axis=1), dtype, f"rows-{length}")
        x = Data(dtype, (9, 19), fill)
        yield case(Call(op, x, axis=0), dtype, "columns")
        yield case(Call(op, transposed(x), axis=1, exclusive=1, reverse=1), dtype, "exclusive-reversed")


def _ordering_cases(dtype: DType) -> Iterator[Case]:
    for length in (3, 33, 130):
        x = Data(dtype, (4, length), _tied)
        for op in ("ArgMax", "ArgMin"):
            yield case(Call(op, x, axis=1), dtype, f"rows-{length}")
            yield case(Call(op, x, axis=0, select_last_index=1), dtype, f"last-of-columns-{length}")
        for k, largest in ((1, 1), (3, 1), (3, 0)):
            call = Call("TopK", x, K=k, largest=largest, output_count=2)
            yield case(call, dtype, f"{k}-{('smallest', 'largest')[largest]}-of-{length}")
    yield case(Call("Trilu", Data(dtype, (2, 9, 17)), upper=0), dtype, "lower")


def _scatter_cases(dtype: DType) -> Iterator[Case]:
    x, rows = Data(dtype, (7, 19), _tied), Data(INT64, (5, 1), between(-7, 6))
    updates = Data(dtype, (5, 19), _tied)
    for reduction in ("none", "add", "mul", "max", "min"):
        yield case(Call("ScatterND", x, rows, updates, reduction=reduction), dtype, reduction)
    indices = Data(INT64, (5, 19), between(-7, 6))
    yield case(Call("ScatterElements", x, indices, updates, reduction="add"), dtype, "add")
    outside = Call("ScatterND", x, Data.of([[0], [1], [7], [2], [3]], INT64), updates)
    yield GraphCase("ScatterND", dtype, "past-the-end", (outside,), raises=True)


def _image_cases(dtype: DType) -> Iterator[Case]:
    x = Data(dtype, (2, 6, 5, 7))
    upsamplings: dict[str, tuple[tuple[int, ...], dict[str, Any]]] = {
        "2x2-stride-2": ((6, 17, 2, 2), {"strides": [2, 2]}),
        "4x4-stride-2": ((6, 5, 4, 4), {"strides": [2, 2], "pads": [1] * 4}),
        "3x3": ((6, 5, 3, 3), {"pads": [1] * 4}),
        "grouped-dilated": (
            (6, 2, 3, 2),
            {"group": 3, "dilations": [2, 1], "strides": [1, 3], "output_padding": [0, 1]},
        ),
    }
    for name, (filters, attributes) in upsamplings.items():
        yield case(Call("ConvTranspose", x, Data(dtype, filters, constant=True), **attributes), dtype, name)
    for mode in ("nearest", "linear", "cubic"):
        yield case(Call("Resize", x, scales=(1.0, 1.0, 2.0, 2.0), mode=mode), dtype, f"{mode}-doubled")
        yield case(Call("Resize", x, sizes=(2, 6, 3, 17), mode=mode), dtype, f"{mode}-uneven")
    gain, bias = (Data(dtype, (6,), constant=True) for _ in range(2))
    yield case(Call("GroupNormalization", x, gain, bias, num_groups=2), dtype, "2-groups")
    yield case(Call("Einsum", x, x, equation="bcqd,bckd->bqk"), dtype, "scores")
    for interleaved, name in enumerate(("halves", "interleaved")):
        cosines, sines = (Data(dtype, (2, 5, 8), between(-1, 1)) for _ in range(2))
        rotated = Call("RotaryEmbedding", Data(dtype, (2, 3, 5, 16)), cosines, sines, interleaved=interleaved)
        yield case(rotated, dtype, name)
    yield case(Call("LpPool", x, kernel_shape=[2, 3], p=2), dtype, "2x3")
    indexed = Call("MaxPool", Data(dtype, x.shape, _tied), kernel_shape=[2, 2], strides=[2, 2], output_count=2)
    yield case(indexed, dtype, "indices")


def _recurrent_cases(dtype: DType) -> Iterator[Case]:
    for op, gates in (("RNN", 1), ("GRU", 3), ("LSTM", 4)):
        for name, batch, hidden, count in (("forward", 1, 16, 1), ("reverse", 3, 5, 1), ("bidirectional", 2, 19, 2)):
            shapes = (count, gates * hidden, 7), (count, gates * hidden, hidden), (count, 2 * gates * hidden)
            weights = (Data(dtype, shape, between(-0.2, 0.2), constant=True) for shape in shapes)
            call = Call(op, Data(dtype, (3, batch, 7)), *weights, direction=name, hidden_size=hidden, output_count=2)
            yield case(call, dtype, name)


def _rare_cases() -> Iterator[Case]:
    image, x = Data(FLOAT32, (2, 3, 9, 11)), Data(FLOAT32, (3, 12, 2))
    regions = Data.of([[1, 0, 1, 6, 7], [0, 2, 2, 10, 5]], FLOAT32)
    boxes, images = Data.of([[0.7, 1.3, 6.1, 7.2], [2.1, 2.2, 9.3, 6.5]], FLOAT32), Data.of([1, 0], INT64)
    yield case(Call("MaxRoiPool", image, regions, pooled_shape=(2, 3)), FLOAT32, "2x3")
    aligned = Call("RoiAlign", image, boxes, images, output_height=2, output_width=2, sampling_ratio=2)
    yield case(aligned, FLOAT32, "2x2")
    yield case(Call("Det", Data(FLOAT32, (5, 3, 3))), FLOAT32, "3x3")
    for inverse in (0, 1):
        yield case(Call("DFT", x, inverse=inverse), FLOAT32, ("forward", "inverse")[inverse])
    yield case(Call("BitCast", Data(INT32, (67,)), to=UINT32), INT32, "to-uint32")
    narrow = Call(
        "NarrowCast", Data(FLOAT32, (67,), _tied), to=np.dtype(ml_dtypes.int4), saturate=True, round_mode="up"
    )
    yield case(Call("NarrowCast", narrow, to=FLOAT32, saturate=True, round_mode="up"), FLOAT32, "through-int4")


def cases() -> Iterator[Case]:
    for dtype in (FLOAT32, FLOAT16, INT32):
        yield from _scan_cases(dtype)
        yield from _ordering_cases(dtype)
        yield from _scatter_cases(dtype)
    for dtype in (FLOAT32, FLOAT16):
        yield from _image_cases(dtype)
        yield from _recurrent_cases(dtype)
    yield from _rare_cases()
