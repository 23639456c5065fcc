"""Quantisation, integer products, and the QDQ spelling of a quantised layer."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from opdock.conformance.case import Call, Case, Data, GraphCase, between, case
from opdock.conformance.cases.layouts import edge_values, transposed
from opdock.conformance.cases.products import CONVOLUTIONS, MATRICES
from opdock.ir.dtypes import FLOAT16, FLOAT32, INT8, INT32, UINT8, DType, extremes


def _scale(size: float, *shape: int, dtype: DType = FLOAT32) -> Data:
    return Data(dtype, shape, between(size / 2, size), constant=True) if shape else Data.of(size, dtype, constant=True)


def _zero(dtype: DType, *shape: int) -> Data:
    middle = 128 * (dtype == UINT8)
    if shape:
        return Data(dtype, shape, between(middle - 9, middle + 9), constant=True)
    return Data.of(middle - 5, dtype, constant=True)


def _bytes(dtype: DType, shape: tuple[int, ...], *, constant: bool = False) -> Data:
    return Data(dtype, shape, between(*extremes(dtype)), constant)


def _conversion_cases(dtype: DType) -> Iterator[Case]:
    for real in (FLOAT32, FLOAT16):
        for length in (1, 17, 64, 1031):
            x, parameters = Data(real, (length,)), (_scale(0.02, dtype=real), _zero(dtype))
            yield case(Call("QuantizeLinear", x, *parameters), dtype, f"{real}-{length}")
            yield case(Call("DequantizeLinear", _bytes(dtype, (length,)), *parameters), dtype, f"{real}-{length}")
        ties = Data.of([*(np.arange(-300, 300) / 8), *edge_values(real)[1:]], real)
        yield case(Call("QuantizeLinear", ties, _scale(0.25, dtype=real), _zero(dtype)), dtype, f"{real}-ties")
    for axis, size in enumerate(shape := (3, 17, 20)):
        parameters = _scale(0.02, size), _zero(dtype, size)
        yield case(Call("QuantizeLinear", Data(FLOAT32, shape), *parameters, axis=axis), dtype, f"axis-{axis}")
        yield case(Call("DequantizeLinear", _bytes(dtype, shape), *parameters, axis=axis), dtype, f"axis-{axis}")


def _layer_cases(op: str, name: str, x: Data, filters: tuple[int, ...], **attributes: Any) -> Iterator[Case]:
    """The same layer as an integer product, as a QLinear operator and between Dequantize and Quantize."""
    dtype, axis = x.dtype, 0 if op == "Conv" else 1
    w, channels = _bytes(INT8, filters, constant=True), filters[axis]
    x_scale, x_zero, w_scale, w_zero = (
        _scale(0.02),
        _zero(dtype),
        _scale(0.01, channels),
        Data.of([0] * channels, INT8, constant=True),
    )
    y_parameters = _scale(0.02 * float(np.sqrt(np.prod(filters) / channels))), _zero(dtype)
    yield case(Call(f"{op}Integer", x, w, x_zero, **attributes), dtype, name)
    bias = [Data(INT32, (channels,), between(-5000, 5000), constant=True)] if op == "Conv" else []
    inputs = x, x_scale, x_zero, w, w_scale, w_zero, *y_parameters, *bias
    yield case(Call(f"QLinear{op}", *inputs, **attributes), dtype, name)
    real_x = Call("DequantizeLinear", x, x_scale, x_zero)
    layer = Call(op, real_x, Call("DequantizeLinear", w, w_scale, w_zero, axis=axis), **attributes)
    yield GraphCase(op, dtype, f"qdq-{name}", (Call("QuantizeLinear", Call("Relu", layer), *y_parameters),))


def _zero_point_cases(dtype: DType) -> Iterator[Case]:
    for other in (INT8, UINT8):
        a, b = _bytes(dtype, (2, 9, 37)), _bytes(other, (37, 18))
        weights = _bytes(other, (37, 18), constant=True)
        products = {
            "fed": (a, b, Data(dtype, ()), Data(other, ())),
            "no-zero-points": (a, b),
            "per-column": (a, weights, Data(dtype, ()), _zero(other, 18)),
            "per-row": (_bytes(dtype, (9, 37)), weights, _zero(dtype, 9), _zero(other)),
            "transposed": (transposed(a), transposed(b), _zero(dtype), _zero(other)),
        }
        for name, inputs in products.items():
            yield case(Call("MatMulInteger", *inputs), dtype, f"{other}-{name}")
        for end, (left, right) in zip(
            ("lowest", "highest"), zip(extremes(dtype), extremes(other), strict=True), strict=True
        ):
            # Pairs of these products overflow int16, in which some instructions add them.
            full = Data.of(np.full((5, 515), left), dtype), Data.of(np.full((515, 17), right), other, constant=True)
            yield case(Call("MatMulInteger", *full), dtype, f"{other}-{end}")
        x, w = _bytes(dtype, (1, 5, 6, 7)), _bytes(other, (9, 5, 3, 3), constant=True)
        yield case(
            Call("ConvInteger", x, w, Data(dtype, ()), _zero(other, 9), pads=[1] * 4), dtype, f"{other}-zero-points"
        )


def cases() -> Iterator[Case]:
    for parity, dtype in enumerate((INT8, UINT8)):
        yield from _conversion_cases(dtype)
        yield from _zero_point_cases(dtype)
        for rows, depth, columns in MATRICES[parity::2]:
            x = _bytes(dtype, (rows, depth))
            yield from _layer_cases("MatMul", f"{rows}x{depth}x{columns}", x, (depth, columns))
        for name, (shape, filters, attributes) in list(CONVOLUTIONS.items())[parity::2]:
            yield from _layer_cases("Conv", name, _bytes(dtype, shape), filters, **attributes)
    for bits in (4, 8):
        inputs = _bytes(UINT8, (5, 3, 16)), _scale(0.02, 5, 3, 1), Data.of(np.full((5, 3, 1), 7), FLOAT32)
        yield case(Call("DequantizeBlocks", *inputs, bits=bits), UINT8, f"{bits}-bits")
    for length in (1, 67, 1031):
        yield case(Call("DynamicQuantizeLinear", Data(FLOAT32, (length,)), output_count=3), FLOAT32, str(length))
