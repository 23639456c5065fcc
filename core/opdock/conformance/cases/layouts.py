"""Inputs that reach a kernel as strided views, and numbers that kernels tend to get wrong."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from opdock.conformance.case import Call, Data, Fill, Operand, ordinary
from opdock.ir.dtypes import BOOL, INTEGERS, DType, limits


def transposed(data: Data) -> Operand:
    """The last two axes are swapped in memory."""
    order = [*range(len(data.shape) - 2), len(data.shape) - 1, len(data.shape) - 2]
    return Call("Transpose", replace(data, shape=tuple(data.shape[axis] for axis in order)), perm=order)


def channels_last(data: Data) -> Operand:
    batch, channels, *space = data.shape
    order = [0, len(space) + 1, *range(1, len(space) + 1)]
    return Call("Transpose", replace(data, shape=(batch, *space, channels)), perm=order)


def _sliced(data: Data, step: int) -> Operand:
    *outer, length = map(int, data.shape)
    whole = replace(data, shape=(*outer, length * step + 3))
    return Call("Slice", whole, starts=[1], ends=[1 + length * step], axes=[-1], steps=[step])


def offset(data: Data) -> Operand:
    """Rows are contiguous, with gaps between them."""
    return _sliced(data, 1)


def stepped(data: Data) -> Operand:
    return _sliced(data, 2)


def backward(data: Data) -> Operand:
    rank = len(data.shape)
    return Call("Slice", data, starts=[-1] * rank, ends=[-(2**40)] * rank, steps=[-1] * rank)


def expanded(data: Data) -> Operand:
    """The last axis has a stride of zero."""
    return Call("Expand", replace(data, shape=(*data.shape[:-1], 1)), shape=data.shape)


LAYOUTS: dict[str, Callable[[Data], Operand]] = {
    layout.__name__: layout for layout in (transposed, offset, stepped, backward, expanded)
}


def edge_values(dtype: DType) -> list[Any]:
    if dtype == BOOL:
        return [False, True]
    if dtype in INTEGERS:
        whole = limits(dtype)
        around = [0, 1, 2, 3, 7, -1, -2, -7, whole.bits - 1, whole.bits, whole.max // 2 + 1, whole.max - 1]
        return [whole.min, whole.min + 1, whole.max, *(number for number in around if number >= whole.min)]
    floats = limits(dtype)
    sizes = [0, float(floats.tiny), 1e-4, 0.5 - float(floats.eps) / 4, 0.5, 1, 1.5, 2, 2.5, 3, 20, 100, 1000]
    return [np.nan, *(sign * float(size) for size in (*sizes, floats.max, np.inf) for sign in (1, -1))]


def sprinkled(*numbers: float) -> Fill:
    """Ordinary data, with each of the numbers in two places."""

    def fill(rng: np.random.Generator, shape: tuple[int, ...], dtype: DType) -> Any:
        array = ordinary(rng, shape, dtype)
        array.flat[rng.choice(array.size, 2 * len(numbers), replace=False)] = numbers * 2
        return array

    return fill


def named(shape: tuple[int | str, ...]) -> str:
    return "x".join(map(str, shape)) or "scalar"
