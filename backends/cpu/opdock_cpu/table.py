"""The command table: records laid out as words once, with gaps for whatever depends on the input's sizes."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np

from opdock.plugin import Allocation, Array, HostBuffer, Size, Sizes, View
from opdock_cpu.records import FIRST_BUFFER, OFFSET_BITS, WORKSPACE, Word


@dataclass
class _Gaps:
    """Places in the table to which one of a few numbers is added."""

    places: Any
    choices: Any

    def note(self, place: int, choice: int) -> None:
        self.places.append(place)
        self.choices.append(choice)

    def freeze(self) -> None:
        self.places, self.choices = np.array(self.places, np.intp), np.array(self.choices, np.intp)

    def fill(self, words: Array, numbers: list[int]) -> None:
        words[self.places] += np.array(numbers, np.int64)[self.choices]


def _contiguous(array: Array) -> Array:
    """A copy that has to be made anyway starts on a cache line, so that no vector load straddles two."""
    if array.flags.c_contiguous:
        return array
    aligned: Array = HostBuffer.allocate(array.nbytes).bytes.view(array.dtype).reshape(array.shape)
    aligned[...] = array
    return aligned


class Table:
    def __init__(self, root: list[Word], slot_of: dict[Allocation, int], constants: dict[Hashable, Array]) -> None:
        """`root` comes first. `constants` has the contiguous copies that a model's tables share."""
        self._slot_of, self._shared = slot_of, constants
        self._words: list[int] = []
        self._sizes: dict[Size, int] = {}
        self._by_size, self._by_slot, self._by_table = (_Gaps([], []) for _ in range(3))
        self.arrays: dict[int, Array] = {}  # by address: all that the table points at, which it keeps alive
        self._lay_out(root)
        self._template = np.array(self._words, np.int64)
        for gaps in self._by_size, self._by_slot, self._by_table:
            gaps.freeze()
        del self._words, self._slot_of

    def _lay_out(self, record: Any) -> int:
        start = len(self._words)
        self._words += [0] * len(record)
        for place, field in enumerate(record, start):
            self._words[place] = self._encode(place, field)
        return start

    def _encode(self, place: int, field: Word) -> int:
        if isinstance(field, Size):
            self._by_size.note(place, self._sizes.setdefault(field, len(self._sizes)))
            return 0
        if isinstance(field, list | tuple):
            self._by_table.note(place, 0)
            return 8 * self._lay_out(field)
        if isinstance(field, np.ndarray):
            address = HostBuffer(field).address
            self.arrays[address] = field
            return address
        if isinstance(field, View):
            return self._encode(place, field.offset * field.dtype.itemsize) + self._base(place, field.allocation)
        return int(field)

    def _base(self, place: int, allocation: Allocation) -> int:
        if allocation.constant is not None:
            if allocation.key not in self._shared:
                self._shared[allocation.key] = _contiguous(allocation.constant)
            return self._encode(place, self._shared[allocation.key])
        if allocation.argument is not None:
            return (FIRST_BUFFER + allocation.argument) << OFFSET_BITS
        self._by_slot.note(place, self._slot_of[allocation])
        return WORKSPACE << OFFSET_BITS

    def bind(self, sizes: Sizes, slot_offsets: list[int]) -> HostBuffer:
        words = HostBuffer(self._template.copy())
        self._by_size.fill(words.array, [sizes[size] for size in self._sizes])
        self._by_slot.fill(words.array, slot_offsets)
        self._by_table.fill(words.array, [words.address])
        return words
