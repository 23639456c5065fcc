"""Views, joins, padding and look-ups; and empty tensors, which the core must keep from the backend."""

import itertools
from collections.abc import Iterator

from opdock.conformance.case import Call, Case, Data, GraphCase, between, case
from opdock.conformance.cases.layouts import LAYOUTS, named, sprinkled, transposed
from opdock.ir.dtypes import BOOL, FLOAT16, FLOAT32, FLOATS, INT8, INT32, INT64, DType


def _view_cases(dtype: DType) -> Iterator[Case]:
    for shape in ((2, 3), (8, 8), (16, 16), (17, 33), (65, 31), (130, 259)):
        yield case(Call("Transpose", Data(dtype, shape)), dtype, named(shape))
    for order in list(itertools.permutations(range(4)))[1::4]:
        yield case(Call("Transpose", Data(dtype, (2, 17, 3, 5)), perm=order), dtype, "".join(map(str, order)))
    sizes = ({"m": 3, "n": 17}, {"m": 40, "n": 1})
    yield case(Call("Transpose", Data(dtype, ("m", "n"))), dtype, "symbolic", *sizes)
    x = Data(dtype, (3, 9, 35))
    for name in ("offset", "stepped", "backward"):
        yield GraphCase("Slice", dtype, name, (Call("Identity", LAYOUTS[name](x)),))
    yield case(Call("Slice", x, starts=[1, 7, 30], ends=[2, 0, 2], steps=[1, -3, -4]), dtype, "mixed")
    yield case(Call("Expand", Data(dtype, (3, 1, 1)), shape=(2, 3, 5, 17)), dtype, "inner")
    yield case(Call("Expand", Data(dtype, (17,)), shape=(5, 17)), dtype, "outer")
    yield case(Call("Reshape", x, shape=(27, 5, 7)), dtype, "dense")
    yield case(Call("Reshape", transposed(x), shape=(-1,)), dtype, "transposed")
    yield case(Call("Tile", Data(dtype, (3, 5)), repeats=(2, 3)), dtype, "2x3")
    yield case(Call("Split", x, split=(1, 16, 18), axis=2, output_count=3), dtype, "uneven")


def _join_cases(dtype: DType) -> Iterator[Case]:
    for axis in range(3):
        for lengths in ((1, 1), (16, 16), (3, 17, 8)):
            parts = (Data(dtype, (*(2, 5, 7)[:axis], length, *(2, 5, 7)[axis + 1 :])) for length in lengths)
            yield case(Call("Concat", *parts, axis=axis), dtype, f"axis-{axis}-{named(lengths)}")
    x = Data(dtype, (2, 5, 19))
    for name, layout in LAYOUTS.items():
        yield case(Call("Concat", x, layout(x), axis=1), dtype, name)
    yield case(Call("Concat", x, Data(dtype, (2, 5, 3), constant=True), x, axis=2), dtype, "constant")
    yield case(Call("Concat", *(Data(dtype, (2, 1 + n % 3)) for n in range(19)), axis=1), dtype, "many")
    cache = Call("Concat", Data(dtype, (2, "past", 8)), Data(dtype, (2, "new", 8)), axis=1)
    yield case(cache, dtype, "symbolic", {"past": 3, "new": 4}, {"past": 17, "new": 1})
    for name, pads in {
        "inner": (0, 0, 1, 0, 0, 17),
        "every": (1, 2, 3, 2, 1, 0),
        "cropping": (0, -1, 2, 0, 1, -3),
    }.items():
        yield case(Call("Pad", x, pads=pads, constant_value=1), dtype, name)
    yield case(Call("Pad", transposed(x), pads=(0, 1, 1, 0, 1, 1)), dtype, "transposed")
    for mode in ("edge", "reflect", "wrap"):
        yield case(Call("Pad", x, pads=(0, 2, 3, 0, 1, 4), mode=mode), dtype, mode)


def _lookup_cases(dtype: DType) -> Iterator[Case]:
    x = Data(dtype, (9, 9, 9), sprinkled(float("nan"), float("inf"))) if dtype in FLOATS else Data(dtype, (9, 9, 9))
    for axis, shape, index_type in itertools.product(range(3), ((), (2, 17)), (INT64, INT32)):
        call = Call("Gather", x, Data(index_type, shape, between(-9, 8)), axis=axis)
        yield case(call, dtype, f"axis-{axis}-{index_type}-{named(shape)}")
    indices = Data(INT64, (2, 5), between(0, 8))
    for width in (1, 16, 33, 130):
        yield case(Call("Gather", Data(dtype, (9, width), constant=True), indices), dtype, f"embedding-{width}")
    yield case(Call("Gather", transposed(x), transposed(indices), axis=1), dtype, "transposed")
    yield case(Call("Gather", x, Data(INT64, (5,), between(-9, 8), constant=True), axis=1), dtype, "constant-indices")
    for name, index in {"past-the-end": 9, "before-the-start": -10, "huge": 2**32 + 1}.items():
        yield GraphCase("Gather", dtype, name, (Call("Gather", x, Data.of([0, index, 1], INT64)),), raises=True)
    yield case(Call("GatherElements", x, Data(INT64, (4, 5, 9), between(-9, 8)), axis=1), dtype, "axis-1")
    yield case(Call("GatherND", x, Data(INT64, (5, 2), between(-9, 8))), dtype, "pairs")


def _empty_cases(dtype: DType) -> Iterator[Case]:
    x, nothing = Data(dtype, (3, 17)), Data(dtype, (3, 0))
    yield case(Call("Concat", x, nothing, x, axis=1), dtype, "empty")
    yield GraphCase("Add", dtype, "empty", (Call("Add", nothing, nothing), Call("Add", x, x)))
    yield GraphCase("MatMul", dtype, "empty", (Call("Add", Call("MatMul", nothing, Data(dtype, (0, 17))), x),))
    for op in ("ReduceSum", "ReduceMax"):
        yield GraphCase(op, dtype, "empty", (Call("Add", Call(op, nothing, axes=[1]), x),))
    growing = Call("Concat", Data(dtype, (3, "past")), x, x, axis=1)
    yield case(growing, dtype, "empty-then-not", {"past": 0}, {"past": 5}, {"past": 0})


def cases() -> Iterator[Case]:
    for dtype in (FLOAT32, FLOAT16, INT8, INT64, BOOL):
        yield from _view_cases(dtype)
        yield from _join_cases(dtype)
        yield from _lookup_cases(dtype)
    for dtype in (FLOAT32, FLOAT16, INT32):
        yield from _empty_cases(dtype)
