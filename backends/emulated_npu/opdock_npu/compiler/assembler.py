"""Encodes instructions, and places the flags that order them.

Kernels say only what to do, on tiles from pools of slots. A slot remembers who wrote and who read it, and an
instruction waits for those of them that its unit does not yet know to be done.
"""

from __future__ import annotations

import array
import itertools
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import TypeVar

import numpy as np

from opdock.plugin import Array, merge_axes
from opdock_npu import isa
from opdock_npu.compiler.formats import Tensor
from opdock_npu.compiler.tiles import Box, Ints, Tile, extents, row_major
from opdock_npu.isa import ALIGNMENT, RANK, SIZES, Function, Opcode, Space, Type, Unit, check_length
from opdock_npu.profile import Profile

Item = TypeVar("Item")

_SAMPLE = 64  # tiles from which to tell how long a step will be


@dataclass(slots=True)
class _Issued:
    unit: Unit
    words: list[int]
    clock: list[int]  # for each unit, the last instruction known to be done when this one is
    waits: list[Unit]
    signals: list[Unit]


@dataclass(eq=False, slots=True)
class Slot:
    writer: _Issued | None = None
    readers: dict[Unit, _Issued] = field(default_factory=dict)
    key: Hashable = None


class Pool:
    """Equal slots that are used in turn. With two, one fills while the other is read."""

    def __init__(self, space: Space, kind: Type, addresses: range) -> None:
        self.space, self.type = space, kind
        self._turns = itertools.cycle((address, Slot()) for address in addresses)
        self._held: dict[Hashable, Tile] = {}

    def take(self, shape: Ints, key: Hashable = None) -> Tile:
        address, slot = next(self._turns)
        self._held.pop(slot.key, None)
        slot.key, tile = key, Tile(self.space, self.type, address, shape, row_major(shape), slot)
        if key is not None:
            self._held[key] = tile
        return tile

    def holding(self, key: Hashable) -> Tile | None:
        """The tile taken under this key, unless its slot has been taken again."""
        return self._held.get(key)

    def forget(self) -> None:
        """For a kernel that has changed a tile in place."""
        self._held.clear()


def slot_bytes(kind: Type, elements: int) -> int:
    return elements * SIZES[kind] + -(elements * SIZES[kind]) % ALIGNMENT


class Core:
    """One core's part in one step."""

    def __init__(self, number: int, profile: Profile) -> None:
        self.number, self.profile, self.length = number, profile, 0
        self._used = dict.fromkeys(isa.BUFFERS, 0)
        self._issued: list[_Issued] = []
        self._clocks = [[-1] * len(Unit) for _ in Unit]

    def room(self, space: Space) -> int:
        capacity: int = getattr(self.profile.buffers, space.name.lower())
        return capacity - self._used[space]

    def pool(self, space: Space, kind: Type, elements: int, slots: int | None = None) -> Pool:
        start, size = self._used[space], slot_bytes(kind, elements)
        self._used[space] += size * (self.profile.slots if slots is None else slots)
        return Pool(space, kind, range(start, self._used[space], size))

    def copy(self, target: Tile, source: Tile) -> Tile:
        route = min(source.space, Space.MEMORY), min(target.space, Space.MEMORY)
        self._issue_loops(Opcode.COPY, isa.ROUTES[route], 0, (target, source))
        return target

    def read(self, tensor: Tensor, box: Box, target: Tile) -> Tile:
        for far, near in tensor.pieces(box, target):
            self.copy(near, far)
        return target

    def write(self, tensor: Tensor, box: Box, source: Tile) -> None:
        for far, near in tensor.pieces(box, source):
            self.copy(far, near)

    def load(self, pool: Pool, tensor: Tensor, box: Box) -> Tile:
        """The box in one of the pool's slots, where it may still be from an earlier load."""
        key = tensor.space, tensor.offset, tensor.strides, box
        return pool.holding(key) or self.read(tensor, box, pool.take(extents(box), key))

    def map(self, function: Function, result: Tile, *sources: Tile) -> Tile:
        self._issue_loops(Opcode.MAP, Unit.VECTOR, function, (result, *sources))
        return result

    def fold(self, function: Function, result: Tile, *factors: Tile) -> Tile:
        """Folds the product of the factors into `result`, along the axes where that has size 1."""
        self._issue_loops(Opcode.FOLD, Unit.VECTOR, function, (result, *factors))
        return result

    def multiply(self, result: Tile, left: Tile, right: Tile, zeros: Sequence[Tile], *, accumulates: bool) -> None:
        """The tiles are dense matrices. `zeros` has the zero points of the rows and of the columns, for integers."""
        (rows, depth), columns = left.shape, right.shape[1]
        strides = [(columns, 1, 0), (depth, 0, 1), (0, 1, columns)]
        strides += [
            axes if zero.shape else (0, 0, 0) for zero, axes in zip(zeros, [(1, 0, 0), (0, 1, 0)], strict=False)
        ]
        tiles = (result, left, right, *zeros)
        words = [Opcode.MATMUL, self.number, Unit.MATRIX, accumulates, 1, 1, rows, columns, depth]
        for tile, axes in zip(tiles, strides, strict=True):
            words += (tile.space, tile.type, tile.address, 0, 0, *axes)
        self._issue(Unit.MATRIX, words, tiles)

    def _issue_loops(self, opcode: Opcode, unit: Unit, detail: int, tiles: Sequence[Tile]) -> None:
        shape, strides, starts = _loops(opcode, tuple((tile.shape, tile.strides) for tile in tiles))
        for offsets in starts:
            words = [opcode, self.number, unit, detail, *shape]
            for tile, offset, steps in zip(tiles, offsets, strides, strict=True):
                words += (tile.space, tile.type, tile.address + offset * SIZES[tile.type], *steps)
            self._issue(unit, words, tiles)

    def _issue(self, unit: Unit, words: list[int], tiles: Sequence[Tile]) -> None:
        written, slots = tiles[0].slot, [tile.slot for tile in tiles if tile.slot]
        before = [slot.writer for slot in slots if slot.writer] + ([*written.readers.values()] if written else [])
        clock, waits = self._clocks[unit].copy(), []
        # Latest first, since what a unit has waited for often covers the rest.
        for other in sorted(before, key=lambda other: -other.clock[other.unit]):
            if other.clock[other.unit] > clock[other.unit]:
                other.signals.append(unit)
                waits.append(other.unit)
                clock = list(map(max, clock, other.clock))
        clock[unit], self._clocks[unit] = len(self._issued), clock
        self._issued.append(issued := _Issued(unit, words, clock, waits, []))
        self.length += 1 + 2 * len(waits)
        check_length(self.length)
        for slot in slots:
            slot.readers[unit] = issued
        if written:
            written.writer, written.readers = issued, {}

    def instructions(self) -> Iterator[list[int]]:
        for issued in self._issued:
            yield from ([Opcode.WAIT, self.number, issued.unit, other] for other in issued.waits)
            yield issued.words
            yield from ([Opcode.SIGNAL, self.number, issued.unit, other] for other in issued.signals)


@lru_cache(maxsize=4096)
def _loops(opcode: Opcode, layouts: tuple[tuple[Ints, Ints], ...]) -> tuple[Ints, list[Ints], list[Ints]]:
    """An instruction's shape and strides, and the operands' offsets in each repeat of it that more axes call for."""
    rank = max(len(shape) for shape, _ in layouts)
    padded = [([1] * (rank - len(shape)) + [*shape], [0] * (rank - len(shape)) + [*steps]) for shape, steps in layouts]
    sizes = [max(shape[axis] for shape, _ in padded) for axis in range(rank)]
    strides = [[step * (size > 1) for size, step in zip(*layout, strict=True)] for layout in padded]
    leader = strides[1 if opcode == Opcode.FOLD else 0]
    order = sorted(range(rank), key=lambda axis: -abs(leader[axis]))
    merged = merge_axes(tuple(sizes[n] for n in order), [tuple(steps[n] for n in order) for steps in strides])
    loops = [(int(size), tuple(map(int, steps))) for size, steps in merged]
    nothing = 1, (0,) * len(layouts)
    if opcode != Opcode.COPY and loops and loops[-1][1][0] not in (0, 1):
        loops.append(nothing)
    loops = [nothing] * (RANK - len(loops)) + loops
    starts = [nothing[1]]
    for size, steps in loops[:-RANK]:
        starts = [tuple(a + n * b for a, b in zip(start, steps, strict=True)) for start in starts for n in range(size)]
    inner = loops[-RANK:]
    return tuple(size for size, _ in inner), list(zip(*(steps for _, steps in inner), strict=True)), starts


class Assembler:
    """One step, on all cores."""

    def __init__(self, profile: Profile) -> None:
        self.profile = profile
        self.cores = [Core(number, profile) for number in range(profile.cores)]

    def share(self, work: Sequence[Item]) -> Iterator[tuple[Core, Iterator[Item]]]:
        """Deals the work out in runs of neighbours, which tend to read the same data."""
        count = min(len(self.cores), len(work))

        def run_of(core: Core) -> Iterator[Item]:
            for done, item in enumerate(
                work[core.number * len(work) // count : (core.number + 1) * len(work) // count]
            ):
                yield item
                if done >= _SAMPLE:
                    check_length(core.length * len(work) // (done + 1))  # so that a hopeless step stops early

        return ((core, run_of(core)) for core in self.cores[:count])

    def finish(self) -> Array:
        """The instructions, with a barrier after them."""
        encoded = array.array("i")
        for words in itertools.chain(*(core.instructions() for core in self.cores), [[int(Opcode.BARRIER)]]):
            encoded.fromlist(words)
            encoded.frombytes(bytes(isa.INSTRUCTION.itemsize - encoded.itemsize * len(words)))
        return np.frombuffer(encoded, isa.INSTRUCTION)
