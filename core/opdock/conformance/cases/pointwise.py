"""Pointwise operators. Which those are, and which types they take, is read from the definitions, a plugin's too."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from opdock.conformance.case import Call, Case, Data, case, ordinary
from opdock.conformance.cases.layouts import LAYOUTS, edge_values, named, stepped
from opdock.conformance.reference import decomposition
from opdock.definitions.primitives import PRIMITIVES
from opdock.ir import dtypes
from opdock.ir.dtypes import BOOL, FLOAT16, FLOAT32, FLOATS, INT8, INT32, INT64, UINT8, DType
from opdock.ir.graph import OPERATORS, Graph, Value
from opdock.ir.operator import Builder, Operator

EVERY_TYPE = sorted(dtypes.STANDARD, key=lambda dtype: (dtype not in FLOATS, dtype.kind, dtype.itemsize))
# Other operators become primitives, which are tried in every type.
COMMON_TYPES = (FLOAT32, FLOAT16, INT32, BOOL)
# Around the widths of vectors, and of their unrolled loops.
LENGTHS = (1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 32, 33, 63, 64, 65, 127, 129, 255, 257, 1023, 1025, 4099, 70001)
BROADCASTS = (
    ((5, 19), (19,)),
    ((5, 19), (5, 1)),
    ((5, 1), (1, 19)),
    ((), (37,)),
    ((37,), ()),
    ((), ()),
    ((2, 17, 3, 5), (17, 1, 1)),
    ((2, 1, 3, 1, 5), (4, 1, 2, 1)),
    ((2, 1, 2, 1, 2, 1, 3), (3, 1, 2, 1, 2, 1)),
)
# Each stands for its kind in the long sweeps, which need no new kernel.
SWEPT = frozenset({"Add", "Div", "Max", "Less", "Where", "Neg", "Exp", "Relu", "Sigmoid"})
ATTRIBUTES: tuple[tuple[str, dict[str, Any]], ...] = (
    ("Gelu", {"approximate": "tanh"}),
    ("LeakyRelu", {"alpha": 1.5}),
    ("Elu", {"alpha": 0.3}),
    ("HardSigmoid", {"alpha": 0.5, "beta": 0.25}),
    ("Mod", {"fmod": 1}),
)


def _input_types(operator: Operator[Any], dtype: DType) -> list[DType]:
    if operator.name == "Where":
        return [BOOL, dtype, dtype]
    return [dtype] * sum(2 if slot.variadic else 1 for slot in operator.inputs if not slot.static)


def _is_pointwise(graph: Graph) -> bool:
    return bool(graph.nodes) and all(
        node.op in PRIMITIVES or ((parts := decomposition(node)) is not None and _is_pointwise(parts))
        for node in graph.nodes
    )


def _takes(operator: Operator[Any], dtype: DType) -> bool:
    inputs = tuple(Value(kind, (5,)) for kind in _input_types(operator, dtype))
    with suppress(Exception), Builder().building():  # most operators refuse such inputs, each in its own way
        output = operator(*inputs)
        return bool(output.shape == (5,)) and _is_pointwise(Graph(inputs, (output,)))
    return False


def _wide(rng: np.random.Generator, shape: tuple[int, ...], dtype: DType) -> Any:
    return (
        rng.standard_normal(shape) * 10 ** rng.uniform(-3, 2, shape) if dtype in FLOATS else ordinary(rng, shape, dtype)
    )


def _edges(types: Sequence[DType]) -> list[Data]:
    """Every pair of edge values meets in the last two inputs."""
    last = np.meshgrid(*(np.array(edge_values(dtype), dtype) for dtype in types[-2:]))
    return [Data(dtype, (last[0].size,)) for dtype in types[:-2]] + [Data.of(grid.ravel(), grid.dtype) for grid in last]


def _operator_cases(op: str, dtype: DType, types: Sequence[DType]) -> Iterator[Case]:
    def shaped(first: tuple[int | str, ...], rest: tuple[int | str, ...]) -> Call:
        return Call(op, Data(types[0], first), *(Data(kind, rest) for kind in types[1:]))

    yield case(Call(op, *_edges(types)), dtype, "edges")
    yield case(Call(op, *(Data(kind, (1031,), _wide) for kind in types)), dtype, "range")
    swept = op in SWEPT and dtype in (FLOAT32, FLOAT16, INT8, INT64)
    for length in LENGTHS if swept else (67,):
        yield case(shaped((length,), (length,)), dtype, str(length))
    if not swept:
        return
    for name, layout in LAYOUTS.items():
        *others, last = (Data(kind, (3, 18, 35)) for kind in types)
        yield case(Call(op, *others, layout(last)), dtype, name)
    for first, rest in BROADCASTS if len(types) > 1 else ():
        yield case(shaped(first, rest), dtype, f"{named(first)}-with-{named(rest)}")
    sizes = ({"rows": 3, "columns": 17}, {"rows": 1, "columns": 64}, {"rows": 40, "columns": 1})
    yield case(shaped(("rows", "columns"), ("columns",)), dtype, "symbolic", *sizes)
    if len(types) == 2:
        x = Data(dtype, (5, 19))
        yield case(Call(op, x, Data(dtype, (19,), constant=True)), dtype, "constant")
        yield case(Call(op, x, Data.of(3, dtype, constant=True)), dtype, "literal")
        yield case(Call(op, x, x), dtype, "same-input")


def _cast_values(source: DType, target: DType) -> Any:
    """The source's edges, and numbers on either side of the target's limits and of its ties."""
    numbers = edge_values(source)
    if source in FLOATS and target in dtypes.INTEGERS:
        numbers += [float(limit) + step for limit in dtypes.extremes(target) for step in (-1, -0.5, 0, 0.5, 1)]
    elif source in FLOATS:
        numbers += [1 + odd * 2.0**-bits for bits in (8, 11, 24) for odd in (1, 3)] + [65519, 65520, 3e-8, 1e-7]
    return numbers


def _cast_cases() -> Iterator[Case]:
    for source in EVERY_TYPE:
        for target in EVERY_TYPE:
            if source != target and (
                FLOAT32 in (source, target) or {source, target} <= {FLOAT16, INT8, INT32, INT64, UINT8, BOOL}
            ):
                edges = Data.of(_cast_values(source, target), source)
                yield case(Call("Cast", edges, to=target), source, f"to-{target}-edges")
                yield case(Call("Cast", Data(source, (1031,), _wide), to=target), source, f"to-{target}")
    yield case(Call("Cast", stepped(Data(FLOAT32, (5, 19))), to=FLOAT16), FLOAT32, "stepped")


def cases() -> Iterator[Case]:
    for op, operator in sorted(OPERATORS.items()):
        for dtype in EVERY_TYPE if op in PRIMITIVES else COMMON_TYPES:
            if _takes(operator, dtype):
                yield from _operator_cases(op, dtype, _input_types(operator, dtype))
    for op, attributes in ATTRIBUTES:
        for dtype in (FLOAT32, FLOAT16):
            inputs = (Data(kind, (1031,), _wide) for kind in _input_types(OPERATORS[op], dtype))
            yield case(Call(op, *inputs, **attributes), dtype, "-".join(attributes))
    yield from _cast_cases()
