"""Sequences and optionals.

While planning, a sequence of known length is a `ValueList` and costs nothing. Any other is a list on the host.
An optional is its element, or None on the host.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opdock.definitions.checks import checked_axis, require
from opdock.definitions.movement import concat
from opdock.definitions.views import narrow, squeeze, unsqueeze
from opdock.errors import InputError
from opdock.ir import dims
from opdock.ir.dims import Dim
from opdock.ir.dtypes import INT64, DType
from opdock.ir.graph import Value
from opdock.ir.operator import Operator, RunsOnHost, define
from opdock.ir.source import Subgraph, ValueList, as_value

LONGEST_PLANNED = 256


def structural(name: str, signature: str) -> Callable[[Callable[..., Any]], Operator[Any]]:
    """Defines an operator by one function, which gets values while planning and arrays on the host.

    It sees sequences as lists either way, and raises `RunsOnHost` where planning cannot tell the result.
    """

    def planned(result: Any) -> Any:
        if isinstance(result, tuple):
            return tuple(map(planned, result))
        if result is None or (isinstance(result, list) and len(result) > LONGEST_PLANNED):
            raise RunsOnHost
        return as_value(result)

    def register(function: Callable[..., Any]) -> Operator[Any]:
        def build(*inputs: Value | None, **attributes: Any) -> Any:
            return planned(function(*map(ValueList.opened, inputs), **attributes))

        build.__wrapped__ = function  # type: ignore[attr-defined]
        operator = define(name, signature, structural=True)(build)
        operator.runs_on_host(function)
        return operator

    return register


def elements(tensor: Any) -> list[Any]:
    """The contents of a small tensor, flat. While planning, they may be `Size`s."""
    require(hasattr(tensor, "shape"), "an input that must be a tensor is a sequence, or is missing")
    known = tensor.known if isinstance(tensor, Value) else tensor
    if known is None:
        raise RunsOnHost
    flat: list[Any] = np.ravel(known).tolist()
    return flat


def scalar(tensor: Any) -> Any:
    if type(tensor) is np.ndarray and tensor.size == 1:  # a Loop asks on every iteration
        return tensor.item()
    items = elements(tensor)
    require(len(items) == 1, f"an input that must have one element has {len(items)}")
    if not dims.is_static(items):
        raise RunsOnHost
    return items[0]


def part(x: Any, axis: int, start: Dim, length: Dim) -> Any:
    return (
        narrow(x, axis, start, length)
        if isinstance(x, Value)
        else x[(*[slice(None)] * axis, slice(start, start + length))]
    )


def unstacked(x: Any, axis: int) -> list[Any]:
    axis = checked_axis(axis, len(x.shape))
    if not isinstance(x, Value):
        rows = np.moveaxis(x, axis, 0)
        return [rows[index, ...] for index in range(len(rows))]
    return [squeeze(narrow(x, axis, index, 1), axes=[axis]) for index in range(_planned_count(x, x.shape[axis]))]


def joined(items: Sequence[Any], axis: int, *, new_axis: bool) -> Any:
    require(items, "there is no tensor to join")
    if isinstance(items[0], Value):
        return concat(*(unsqueeze(item, axes=axis) if new_axis else item for item in items), axis=axis)
    return (np.stack if new_axis else np.concatenate)(items, axis, casting="no")


def _planned_count(x: Any, count: Dim) -> int:
    if not isinstance(count, int) or (isinstance(x, Value) and count > LONGEST_PLANNED):
        raise RunsOnHost
    return count


def _items(sequence: Any) -> list[Any]:
    require(isinstance(sequence, list), "an input that must be a sequence is not one")
    return list(sequence)


def _tensors(items: list[Any], like: Sequence[Any] = ()) -> list[Any]:
    require(all(hasattr(item, "shape") for item in items), "a sequence holds only tensors")
    require(len({item.dtype for item in (*items, *like[:1])}) <= 1, "the tensors of a sequence must have one type")
    return items


def _position(position: Any, length: int, last: int) -> int:
    index = scalar(position)
    if not -length <= index <= last:
        raise InputError(f"the position {index} is out of range for a sequence of length {length}")
    return int(index + length if index < 0 else index)


@structural("SequenceEmpty", "-> output")
def sequence_empty(*, dtype: DType | None = None) -> list[Any]:
    return []


@structural("SequenceConstruct", "inputs* -> output_sequence")
def sequence_construct(*tensors: Any) -> list[Any]:
    return _tensors(list(tensors))


@structural("SequenceLength", "input_sequence -> length")
def sequence_length(sequence: Any) -> Any:
    return np.array(len(_items(sequence)), INT64)


@structural("SequenceAt", "input_sequence, position -> tensor")
def sequence_at(sequence: Any, position: Any) -> Any:
    items = _items(sequence)
    return items[_position(position, len(items), len(items) - 1)]


@structural("SequenceInsert", "input_sequence, tensor, position? -> output_sequence")
def sequence_insert(sequence: Any, tensor: Any, position: Any = None) -> list[Any]:
    items = _items(sequence)
    index = len(items) if position is None else _position(position, len(items), len(items))
    items[index:index] = _tensors([tensor], like=items)
    return items


@structural("SequenceErase", "input_sequence, position? -> output_sequence")
def sequence_erase(sequence: Any, position: Any = None) -> list[Any]:
    items = _items(sequence)
    del items[_position(np.array(-1) if position is None else position, len(items), len(items) - 1)]
    return items


@structural("ConcatFromSequence", "input_sequence -> concat_result")
def concat_from_sequence(sequence: Any, *, axis: int, new_axis: int = 0) -> Any:
    return joined(_items(sequence), axis, new_axis=bool(new_axis))


@structural("SplitToSequence", "input, split? -> output_sequence")
def split_to_sequence(x: Any, split: Any = None, *, axis: int = 0, keepdims: int = 1) -> list[Any]:
    if split is None and not keepdims:
        return unstacked(x, axis)
    axis = checked_axis(axis, len(x.shape))
    size, lengths = x.shape[axis], [1] if split is None else elements(split)
    if split is None or not split.shape:
        require(dims.assume_at_most(1, lengths[0]), f"parts of length {lengths[0]} are not possible")
        count = _planned_count(x, dims.ceil_divide(size, lengths[0]))
        lengths = [*lengths * (count - 1), size - lengths[0] * (count - 1)][:count]
    require(all(dims.assume_at_most(0, length) for length in lengths), "a part has a negative length")
    require(dims.assume_equal(sum(lengths), size), f"the parts add up to {sum(lengths)}, not {size}")
    starts = itertools.accumulate(lengths, initial=0)
    return [part(x, axis, start, length) for start, length in zip(starts, lengths, strict=False)]


@structural("SequenceMap", "input_sequence, additional_inputs* -> out_sequence*")
def sequence_map(sequence: Any, *others: Any, body: Subgraph) -> tuple[list[Any], ...]:
    count = len(_items(sequence))
    columns = [item if isinstance(item, list) else [item] * count for item in (sequence, *others)]
    require(all(len(column) == count for column in columns), "the sequences differ in length")
    body.expect(count)
    results = [body(row) for row in zip(*columns, strict=True)]
    return tuple([row[index] for row in results] for index in range(len(body.outputs)))


@structural("Optional", "input? -> output")
def optional(element: Any = None) -> Any:
    return element


@structural("OptionalHasElement", "input? -> output")
def optional_has_element(element: Any = None) -> Any:
    return np.array(element is not None)


@structural("OptionalGetElement", "input -> output")
def optional_get_element(element: Any) -> Any:
    if element is None:
        raise InputError("the optional is empty")
    return element
