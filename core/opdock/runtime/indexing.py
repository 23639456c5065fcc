"""Basic slicing and transposition, as maps from a view's axes to those of the tensor that it views."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from opdock.errors import InputError
from opdock.ir.spec import Quantization, format_shape
from opdock.runtime.attributes import IntArray


class Selection(NamedTuple):
    """For each axis of the view, the axis that it walks along and the step. A new axis has the step 0."""

    shape: tuple[int, ...]
    walks: list[tuple[int, int]]
    starts: list[int]

    def within(self, strides: Sequence[int], offset: int) -> tuple[tuple[int, ...], int]:
        """The view's strides and offset."""
        skipped = sum(map(operator.mul, self.starts, strides))
        return tuple(step and strides[axis] * step for axis, step in self.walks), offset + skipped

    def quantization(self, whole: Quantization) -> Quantization:
        if whole.axis is None:
            return whole
        source = whole.axis % len(self.starts)
        start = self.starts[source]
        axis = next((n for n, (walked, step) in enumerate(self.walks) if step and walked == source), None)

        def selected(numbers: Any) -> Any:
            if not isinstance(numbers, tuple):
                return numbers
            return numbers[start] if axis is None else numbers[start :: self.walks[axis][1]][: self.shape[axis]]

        if axis is not None and not self.shape[axis]:
            return Quantization(1.0)
        return Quantization(selected(whole.scale), selected(whole.zero_point), axis)


def select(shape: tuple[int, ...], index: Any) -> Selection:
    items = list(index) if isinstance(index, tuple) else [index]
    ellipses = [position for position, item in enumerate(items) if item is ...]
    missing = len(shape) - sum(item is not None and item is not ... for item in items)
    if missing < 0 or len(ellipses) > 1:
        raise InputError(f"the index {index!r} does not fit the shape {format_shape(shape)}")
    gap = ellipses[0] if ellipses else len(items)
    items[gap : gap + 1] = [slice(None)] * missing
    sizes, walks = [], []
    starts: list[int] = []
    for item in items:
        if item is None:
            sizes.append(1)
            walks.append((0, 0))
            continue
        picked = _picked(shape[len(starts)], item)
        if isinstance(picked, range):
            sizes.append(len(picked))
            walks.append((len(starts), picked.step if len(picked) > 1 else 1))
        starts.append(picked.start if isinstance(picked, range) else picked)
    return Selection(tuple(sizes), walks, starts)


def _picked(size: int, item: Any) -> range | int:
    try:
        if not isinstance(item, bool):  # NumPy reads those as masks
            picked: range | int = range(size)[item]
            return picked
    except IndexError as error:
        raise InputError(f"the index {item} is out of range for an axis of size {size}") from error
    except (TypeError, ValueError):
        pass
    raise InputError(f"an index is an integer, a slice of integers with a step other than 0, ... or None, not {item!r}")


def permute(shape: tuple[int, ...], axes: Any) -> Selection:
    rank = len(shape)
    order = [axis + rank if axis < 0 else axis for axis in IntArray(axes, "the axes")] or [*reversed(range(rank))]
    if sorted(order) != [*range(rank)]:
        raise InputError(f"{format_shape(axes)} is no order of the axes of {format_shape(shape)}")
    return Selection(tuple(shape[axis] for axis in order), [(axis, 1) for axis in order], [0] * rank)
