"""Where values lie, and the planner that lets them share one arena."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeAlias

from opdock.ir import dims
from opdock.ir.dims import Dim, Shape, Sizes
from opdock.ir.dtypes import Array, DType
from opdock.ir.spec import TensorSpec

# Axes from the outermost in memory to the innermost.
Order: TypeAlias = tuple[int, ...]


@dataclass(eq=False)
class Allocation:
    """A constant, one of a launch's buffers (its inputs, then its outputs), or else a part of the arena."""

    nbytes: Dim
    argument: int | None = None
    constant: Array | None = None  # its elements lie in row-major order, however NumPy holds them
    key: Hashable = None  # of the constant, for caching its copy on a device

    @property
    def in_arena(self) -> bool:
        return self.argument is None and self.constant is None


@dataclass(frozen=True)
class View:
    """A tensor within an allocation. Strides and offset count elements."""

    allocation: Allocation
    dtype: DType
    shape: Shape
    strides: Shape
    offset: Dim = 0
    name: str = field(default="", compare=False)

    @classmethod
    def allocate(cls, dtype: DType, shape: Shape, order: Order | None = None, name: str = "") -> View:
        return cls(Allocation(dims.product(shape) * dtype.itemsize), dtype, shape, dense_strides(shape, order), 0, name)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def spec(self) -> TensorSpec:
        return TensorSpec(self.dtype, self.shape, self.name)

    @property
    def order(self) -> Order:
        """The axes by falling stride. Those that take no room keep their places."""
        moving = [axis for axis in range(self.rank) if self.shape[axis] != 1 and self.strides[axis] != 0]
        by_stride = iter(sorted(moving, key=lambda axis: -abs(dims.typical(self.strides[axis]))))
        return tuple(next(by_stride) if axis in moving else axis for axis in range(self.rank))

    def is_dense(self, order: Order | None = None) -> bool:
        expected = dense_strides(self.shape, order)
        return all(size == 1 or a == b for size, a, b in zip(self.shape, self.strides, expected, strict=True))

    def is_contiguous_along(self, axis: int) -> bool:
        return self.shape[axis] == 1 or self.strides[axis] == 1

    def transposed(self, order: Sequence[int]) -> View:
        return replace(self, shape=tuple(self.shape[n] for n in order), strides=tuple(self.strides[n] for n in order))

    def narrowed(self, axis: int, start: Dim, length: Dim) -> View:
        shape = (*self.shape[:axis], length, *self.shape[axis + 1 :])
        return replace(self, shape=shape, offset=self.offset + start * self.strides[axis])

    def part(self, corner: Shape, shape: Shape) -> View:
        skipped = sum(start * stride for start, stride in zip(corner, self.strides, strict=True))
        return replace(self, shape=shape, offset=self.offset + skipped)

    def broadcast(self, shape: Shape) -> View:
        strides = [0 if size == 1 else stride for size, stride in zip(self.shape, self.strides, strict=True)]
        return replace(self, shape=shape, strides=(*[0] * (len(shape) - self.rank), *strides))

    def reshaped(self, shape: Shape) -> View | None:
        """The same elements under another shape, if strides can say so."""
        runs = [(size, strides[0]) for size, strides in merge_axes(self.shape, [self.strides])]
        reversed_strides: list[Dim] = []
        covered: Dim = 1
        for size in reversed(shape):
            reversed_strides.append(runs[-1][1] * covered if runs else 0)
            covered *= size
            if runs and covered == runs[-1][0]:
                covered = 1
                runs.pop()
        if len(runs) == 1 and self.is_dense():  # the sizes are equal, but spelled differently
            return replace(self, shape=shape, strides=dense_strides(shape))
        return None if runs or covered != 1 else replace(self, shape=shape, strides=tuple(reversed(reversed_strides)))


def dense_strides(shape: Shape, order: Order | None = None) -> Shape:
    strides: list[Dim] = [0] * len(shape)
    step: Dim = 1
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis], step = step, step * shape[axis]
    return tuple(strides)


def merge_axes(shape: Shape, strides: Sequence[Shape]) -> list[tuple[Dim, Shape]]:
    """The fewest loops that walk several tensors in step: for each, its length and every tensor's stride."""
    loops: list[tuple[Dim, Shape]] = []
    for axis, size in enumerate(shape):
        if size == 1:
            continue
        steps = tuple(tensor[axis] for tensor in strides)
        if loops and all(outer == inner * size for outer, inner in zip(loops[-1][1], steps, strict=True)):
            size = size * loops.pop()[0]  # noqa: PLW2901
        loops.append((size, steps))
    return loops


class Arena:
    """Allocations whose lifetimes do not meet share a room. New sizes move the rooms, never their tenants.

    `offsets(sizes)[slot_of[allocation]]` is where an allocation starts. Unless centered, a slot is a room.
    """

    def __init__(self, steps: Iterable[Iterable[Allocation]], alignment: int = 64, *, centered: bool = False) -> None:
        """`steps` lists what each step touches, in running order.

        `centered` puts each tenant in the middle of its room. Two threads that take a half of every tensor then never
        write to memory that is in the other's cache.
        """
        self.alignment, self._centered = alignment, centered
        rooms = _rooms(steps)
        tenants = {item: (room, item.nbytes) for item, room in rooms.items()}
        self._tenants = {tenant: index for index, tenant in enumerate(dict.fromkeys(tenants.values()))}
        self.slot_of = {item: self._tenants[tenant] for item, tenant in tenants.items()} if centered else rooms

    def offsets(self, sizes: Sizes) -> list[int]:
        """Where each slot starts, and then where the arena ends."""
        needs = [(room, -(-sizes[nbytes] // self.alignment)) for room, nbytes in self._tenants]
        capacity: dict[int, int] = {}
        for room, need in needs:
            capacity[room] = max(capacity.get(room, 0), need)
        starts = [0, *itertools.accumulate(capacity.values())]
        if self._centered:
            starts[:-1] = [starts[room] + capacity[room] // 2 - need // 2 for room, need in needs]
        return [start * self.alignment for start in starts]


def _rooms(steps: Iterable[Iterable[Allocation]]) -> dict[Allocation, int]:
    uses = [[item for item in dict.fromkeys(step) if item.in_arena] for step in steps]
    last_use = {item: index for index, step in enumerate(uses) for item in step}
    room_of: dict[Allocation, int] = {}
    capacity: list[int] = []
    free: defaultdict[int, list[int]] = defaultdict(list)  # by capacity; the last one freed is warmest in cache
    for index, step in enumerate(uses):
        for item in (item for item in step if item not in room_of):
            need = dims.typical(item.nbytes)
            if free:
                *_, best = min((size < need, abs(size - need), size) for size in free)
                room = free[best].pop()
                if not free[best]:
                    del free[best]
            else:
                room = len(capacity)
                capacity.append(0)
            room_of[item], capacity[room] = room, max(capacity[room], need)
        for item in step:
            if last_use[item] == index:
                free[capacity[room_of[item]]].append(room_of[item])
    return room_of
