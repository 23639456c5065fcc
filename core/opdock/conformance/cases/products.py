"""Matrix products, convolutions and attention, at sizes around the edges of tiles."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from opdock.conformance.case import Call, Case, Data, Fill, between, case, ordinary
from opdock.conformance.cases.layouts import LAYOUTS, channels_last, named, sprinkled, transposed
from opdock.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, INT32, INT64, DType

# Rows, depth and columns.
MATRICES = (
    *((rows, 24, 40) for rows in (1, 2, 3, 4, 5, 6, 7, 8, 9, 13, 15, 16, 17, 31, 33, 65)),
    *((7, depth, 19) for depth in (1, 2, 3, 4, 5, 8, 15, 16, 17, 31, 32, 33, 65, 129, 257, 1031)),
    *((5, 20, columns) for columns in (1, 2, 3, 7, 8, 9, 15, 16, 17, 31, 32, 33, 63, 64, 65, 129)),
    (1, 1, 1),
    (1, 515, 261),
    (64, 64, 64),
    (131, 270, 140),
    (3, 9001, 5),
)
BATCHES = (
    ((3, 5, 18), (18, 7)),
    ((5, 18), (3, 18, 7)),
    ((3, 5, 18), (3, 18, 7)),
    ((2, 1, 5, 18), (3, 18, 7)),
    ((2, 3, 17, 16), (2, 3, 16, 17)),
    ((18,), (18, 7)),
    ((5, 18), (18,)),
    ((18,), (18,)),
)
# The input's shape, the weights' shape and the attributes.
CONVOLUTIONS: dict[str, tuple[tuple[int, ...], tuple[int, ...], dict[str, Any]]] = {
    **{f"1x1-{c}-to-{m}": ((1, c, 5, 7), (m, c, 1, 1), {}) for c, m in ((1, 1), (3, 17), (16, 16), (33, 65), (64, 7))},
    **{
        f"3x3-{c}-to-{m}-on-{h}x{w}": ((1, c, h, w), (m, c, 3, 3), {"pads": [1] * 4})
        for c, m in ((1, 1), (3, 17), (17, 15), (64, 64))
        for h, w in ((1, 1), (2, 3), (7, 7), (8, 17))
    },
    **{
        f"depthwise-{c}-stride-{s}": ((1, c, 9, 10), (c, 1, 3, 3), {"group": c, "pads": [1] * 4, "strides": [s, s]})
        for c in (3, 16, 33)
        for s in (1, 2)
    },
    "depthwise-5x5": ((2, 20, 6, 9), (20, 1, 5, 5), {"group": 20, "pads": [2] * 4}),
    "depthwise-doubled": ((1, 5, 6, 7), (10, 1, 3, 3), {"group": 5}),
    "grouped": ((2, 12, 6, 7), (15, 4, 3, 3), {"group": 3, "pads": [1] * 4}),
    "batch": ((3, 32, 6, 5), (32, 32, 3, 3), {"pads": [1] * 4}),
    "unpadded": ((1, 32, 9, 8), (48, 32, 3, 3), {}),
    "1x1-stride-2": ((2, 18, 7, 8), (20, 18, 1, 1), {"strides": [2, 2]}),
    "1x1-padded": ((1, 4, 3, 3), (5, 4, 1, 1), {"pads": [2, 1, 0, 1]}),
    "3x3-stride-2": ((1, 18, 9, 12), (20, 18, 3, 3), {"strides": [2, 2], "pads": [1] * 4}),
    "stem": ((1, 3, 21, 24), (16, 3, 7, 7), {"strides": [2, 2], "pads": [3] * 4}),
    "patches": ((1, 3, 16, 24), (20, 3, 8, 8), {"strides": [8, 8]}),
    "dilated": ((1, 5, 11, 12), (6, 5, 3, 3), {"dilations": [2, 3], "pads": [2, 3, 2, 3]}),
    "uneven": ((1, 5, 9, 12), (6, 5, 2, 5), {"strides": [1, 3], "pads": [0, 2, 1, 0]}),
    "same-lower": ((1, 4, 7, 8), (6, 4, 2, 4), {"auto_pad": "SAME_LOWER", "strides": [2, 1]}),
    "1d": ((2, 9, 37), (17, 9, 3), {"pads": [1, 1]}),
    "1d-strided": ((1, 1, 203), (16, 1, 10), {"strides": [5]}),
    "3d": ((1, 3, 4, 5, 6), (5, 3, 2, 3, 3), {"pads": [0, 1, 1, 1, 1, 0]}),
}


def _matrix_cases(dtype: DType) -> Iterator[Case]:
    for rows, depth, columns in MATRICES:
        for constant in (False, True):
            product = Call("MatMul", Data(dtype, (rows, depth)), Data(dtype, (depth, columns), constant=constant))
            yield case(product, dtype, f"{rows}x{depth}x{columns}{'-constant' * constant}")
    for left, right in BATCHES:
        yield case(Call("MatMul", Data(dtype, left), Data(dtype, right)), dtype, f"{named(left)}-by-{named(right)}")
    a, b = Data(dtype, (2, 9, 21)), Data(dtype, (2, 21, 18))
    for name, layout in LAYOUTS.items():
        yield case(Call("MatMul", layout(a), b), dtype, f"left-{name}")
        yield case(Call("MatMul", a, layout(b)), dtype, f"right-{name}")
    yield case(Call("MatMul", Data(dtype, (9, 21), constant=True), b), dtype, "left-constant")
    yield case(Call("MatMul", a, Data(dtype, (2, 21, 18), constant=True)), dtype, "batched-constant")
    yield case(Call("MatMul", Data(dtype, (19, 21), sprinkled(np.nan, np.inf, -np.inf)), b), dtype, "non-finite")
    long_sum = Data(dtype, (3, 4099), between(0, 1)), Data(dtype, (4099, 17), between(0, 1))
    yield case(Call("MatMul", *long_sum), dtype, "positive")
    weights, sizes = Data(dtype, (21, 35), constant=True), [{"m": 5, "k": 17}, {"m": 1, "k": 1}, {"m": 70, "k": 33}]
    yield case(Call("MatMul", Data(dtype, ("k", "m", 21)), weights), dtype, "symbolic-rows", *sizes)
    yield case(Call("MatMul", Data(dtype, ("m", "k")), Data(dtype, ("k", "m"))), dtype, "symbolic", *sizes)
    for bias in ((), (18,), (9, 1), (9, 18)):
        inputs = Data(dtype, (9, 21)), Data(dtype, (18, 21), constant=True), Data(dtype, bias)
        yield case(Call("Gemm", *inputs, transB=1), dtype, f"bias-{named(bias)}")
    inputs = Data(dtype, (21, 9)), Data(dtype, (21, 18)), Data(dtype, (18,))
    yield case(Call("Gemm", *inputs, transA=1, alpha=0.5, beta=-2.0), dtype, "scaled")


def _one_nan(rng: np.random.Generator, shape: tuple[int, ...], dtype: DType) -> Any:
    images = ordinary(rng, shape, dtype)
    images[0, 5, 3, 4] = np.nan
    return images


def _convolution_cases(dtype: DType) -> Iterator[Case]:
    for name, (shape, filters, attributes) in CONVOLUTIONS.items():
        x, bias = Data(dtype, shape), Data(dtype, filters[:1], constant=True)
        yield case(Call("Conv", x, Data(dtype, filters, constant=True), bias, **attributes), dtype, name)
        yield case(Call("Conv", x, Data(dtype, filters), **attributes), dtype, f"{name}-fed")
    x, w = Data(dtype, (2, 32, 7, 9)), Data(dtype, (32, 32, 3, 3), constant=True)
    for name, layout in (LAYOUTS | {"channels-last": channels_last}).items():
        yield case(Call("Conv", layout(x), w, pads=[1] * 4), dtype, name)
    yield case(Call("Conv", Data(dtype, x.shape, _one_nan), w, pads=[1] * 4), dtype, "nan")
    sizes = ({"n": 1, "h": 8, "w": 9}, {"n": 2, "h": 3, "w": 20}, {"n": 1, "h": 1, "w": 1})
    for stride in (1, 2):
        call = Call("Conv", Data(dtype, ("n", 32, "h", "w")), w, pads=[1] * 4, strides=[stride] * 2)
        yield case(call, dtype, f"symbolic-stride-{stride}", *sizes)


def _causal(hidden: float) -> Fill:
    return lambda _, shape, __: np.where(np.tri(shape[0], shape[1], shape[1] - shape[0], bool), 0, hidden)


def _attention_cases(dtype: DType) -> Iterator[Case]:
    def attend(queries: int | str, keys: int | str, depth: int, width: int, *mask: Data, **options: Any) -> Call:
        shapes = (2, 3, queries, depth), (2, 3, keys, depth), (2, 3, keys, width)
        options = {"scale": depth**-0.5} | options
        return Call("DotProductAttention", *(Data(dtype, shape) for shape in shapes), *mask, **options)

    for queries, keys in ((1, 1), (1, 37), (5, 3), (7, 16), (16, 17), (17, 65), (33, 130), (3, 530)):
        for depth, width in ((32, 32), (20, 9)):
            yield case(attend(queries, keys, depth, width), dtype, f"{queries}x{keys}x{depth}x{width}")
    masks = {
        "padding": Data(dtype, (2, 1, 1, 70), ordinary),
        "per-head": Data(dtype, (3, 9, 70)),
        "causal": Data(dtype, (9, 70), _causal(-np.inf)),
        "causal-lowest": Data(dtype, (9, 70), _causal(float(np.finfo(dtype).min))),
        "hidden-start": Data.of(np.where(np.arange(70) < 66, -np.inf, 0), dtype),
    }
    for name, mask in masks.items():
        yield case(attend(9, 70, 32, 32, mask), dtype, f"mask-{name}")
    hidden_row = Data.of([[0], [-np.inf], [0]], dtype)
    yield case(attend(3, 20, 32, 32, hidden_row), dtype, "hidden-row")
    yield case(attend(3, 20, 32, 32, hidden_row, nan_as_zero=True), dtype, "hidden-row-as-zero")
    yield case(attend(9, 70, 32, 32, scale=8.0), dtype, "large-scores")
    yield case(attend("q", "k", 32, 32), dtype, "symbolic", {"q": 5, "k": 5}, {"q": 1, "k": 67}, {"q": 20, "k": 1})
    q, shared = Data(dtype, (2, 3, 9, 32)), Data(dtype, (2, 1, 18, 32))
    yield case(Call("DotProductAttention", q, shared, shared, scale=0.2), dtype, "shared-keys")
    yield case(Call("DotProductAttention", transposed(q), transposed(shared), shared, scale=0.2), dtype, "transposed")
    heads = [Call("Transpose", Data(dtype, (2, 9, 3, 32)), perm=[0, 2, 1, 3]) for _ in "qkv"]
    yield case(Call("DotProductAttention", *heads, scale=0.2), dtype, "interleaved-heads")


def cases() -> Iterator[Case]:
    for dtype in (FLOAT32, FLOAT16):
        yield from _matrix_cases(dtype)
        yield from _convolution_cases(dtype)
        yield from _attention_cases(dtype)
    for dtype in (BFLOAT16, FLOAT64, INT32, INT64):
        for rows, depth, columns in ((1, 33, 17), (19, 70, 35)):
            product = Call("MatMul", Data(dtype, (rows, depth)), Data(dtype, (depth, columns)))
            yield case(product, dtype, f"{rows}x{depth}x{columns}")
    for dtype in (BFLOAT16, FLOAT64):
        shape, filters, attributes = CONVOLUTIONS["grouped"]
        yield case(
            Call("Conv", Data(dtype, shape), Data(dtype, filters, constant=True), **attributes), dtype, "grouped"
        )
