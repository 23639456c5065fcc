"""Argument checks and small helpers that many operators share."""

from collections.abc import Callable, Collection, Iterable
from typing import Any

from opdock.errors import ModelError
from opdock.ir.dims import Dim, Shape, assume_equal
from opdock.ir.dtypes import Array, DType
from opdock.ir.graph import Value, constant
from opdock.ir.operator import Builder, as_tuple
from opdock.ir.spec import format_shape


def require(condition: object, complaint: str) -> None:
    if not condition:
        raise ModelError(complaint)


def one_of(name: str, given: object, *choices: object) -> None:
    require(given in choices, f"{name} must be one of {', '.join(map(repr, choices))}, not {given!r}")


def single(numbers: Any, name: str) -> Any:
    """The number in a static input that models give as a scalar or as a tensor of one element."""
    if isinstance(numbers, tuple | list):
        require(len(numbers) == 1, f"{name} must be one number, not {len(numbers)}")
        return numbers[0]
    return numbers


def common_dtype(*values: Value, among: Collection[DType] | None = None) -> DType:
    dtype = values[0].dtype
    if any(value.dtype != dtype for value in values):
        raise ModelError(f"the inputs must have one type, but are {', '.join(str(value.dtype) for value in values)}")
    if among is not None and dtype not in among:
        raise ModelError(f"{dtype} is not one of the types it takes: {', '.join(sorted(map(str, among)))}")
    return dtype


def checked_axis(axis: int, rank: int) -> int:
    require(-rank <= axis < rank, f"axis {axis} is out of range for a tensor of rank {rank}")
    return int(axis) % rank


def checked_axes(axes: Iterable[int] | int, rank: int) -> tuple[int, ...]:
    positive = tuple(checked_axis(axis, rank) for axis in (axes if isinstance(axes, Iterable) else [axes]))
    require(len(set(positive)) == len(positive), f"the axes {list(positive)} repeat")
    return positive


def broadcast_shape(*shapes: Shape) -> Shape:
    rank = max(map(len, shapes))
    result: list[Dim] = [1] * rank
    for shape in shapes:
        for axis, size in enumerate(shape, rank - len(shape)):
            if size == 1:
                continue
            if result[axis] == 1:
                result[axis] = size
            elif assume_equal(size, result[axis]):
                result[axis] = size if isinstance(size, int) else result[axis]
            elif assume_equal(result[axis], 1):
                result[axis] = size
            elif not assume_equal(size, 1):
                raise ModelError(f"the shapes {' and '.join(map(format_shape, shapes))} do not broadcast")
    return tuple(result)


def replaced(shape: Shape, axis: int, *sizes: Dim) -> Shape:
    """`shape` with `sizes` in the place of one axis."""
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def evaluated(composition: Callable[..., Any], *arrays: Array, **attributes: Any) -> list[Any]:
    """The results of a function of values, worked out on arrays by the operators' NumPy definitions."""
    with Builder(folds_everything=True).building():
        return [value.constant for value in as_tuple(composition(*map(constant, arrays), **attributes))]
