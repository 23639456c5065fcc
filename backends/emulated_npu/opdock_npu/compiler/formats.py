"""How tensors lie in device memory: plainly strided, or with one axis cut into blocks of 32 bytes."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from enum import Enum
from typing import Any, NamedTuple

import numpy as np

from opdock.plugin import Array, Dim, Shape, Sizes, dense_strides, dims
from opdock_npu.compiler.tiles import Box, Ints, Tile, extents, permuted
from opdock_npu.isa import ALIGNMENT, SIZES, Type

_FRACTAL_ROWS = 16


class Format(Enum):
    """A blocked format: the axis that it cuts into blocks of C0, and the one that it pads to whole fractals."""

    NC1HWC0 = 1, None  # images:   [N, C/C0, H, W, C0]
    FRACTAL_Z = 1, 0  # weights:  [C/C0 * H * W, N/16, 16, C0]
    FRACTAL_NZ = -1, -2  # matrices: [N/C0, M/16, 16, C0], after any batch axes

    def blocked_axis(self, rank: int) -> int:
        return int(self.value[0]) % rank

    def order(self, rank: int) -> Ints:
        """The axes from the outermost in memory. The blocked one stands for its blocks, and C0 comes after all."""
        if self is Format.FRACTAL_Z:
            return (*range(1, rank), 0)
        return (*range(rank - 2), rank - 1, rank - 2) if self is Format.FRACTAL_NZ else tuple(range(rank))

    def padded(self, shape: Shape, itemsize: int) -> Shape:
        sizes, (blocked, rows) = list(shape), self.value
        sizes[blocked] = dims.round_up(sizes[blocked], ALIGNMENT // itemsize)
        if rows is not None:
            sizes[rows] = dims.round_up(sizes[rows], _FRACTAL_ROWS)
        return tuple(sizes)

    def tensor(self, space: int, kind: Type, shape: Shape) -> Tensor:
        width, axis = ALIGNMENT // SIZES[kind], self.blocked_axis(len(shape))
        blocks = list(self.padded(shape, SIZES[kind]))
        blocks[axis] //= width
        strides = [stride * width for stride in dense_strides(tuple(blocks), self.order(len(shape)))]
        block_stride, strides[axis] = strides[axis], 1
        return Tensor(space, kind, shape, tuple(strides), 0, axis, block_stride)

    def pack(self, array: Array) -> Array:
        padded = np.zeros(tuple(map(int, self.padded(array.shape, array.itemsize))), array.dtype)
        padded[tuple(map(slice, array.shape))] = array
        return np.ascontiguousarray(self._in_memory_order(padded))

    def unpack(self, elements: Array, shape: Ints) -> Array:
        padded = np.empty(tuple(map(int, self.padded(shape, elements.itemsize))), elements.dtype)
        blocks = self._in_memory_order(padded)
        blocks[...] = elements.reshape(blocks.shape)
        return padded[tuple(map(slice, shape))]

    def _in_memory_order(self, padded: Array) -> Array:
        axis = self.blocked_axis(padded.ndim)
        split = padded.reshape(*padded.shape[:axis], -1, ALIGNMENT // padded.itemsize, *padded.shape[axis + 1 :])
        return np.moveaxis(split, axis + 1, -1).transpose(*self.order(padded.ndim), padded.ndim)

    def padding(self, shape: Ints, itemsize: int) -> Iterator[Box]:
        """Disjoint boxes that cover what lies outside the tensor."""
        padded = tuple(map(int, self.padded(shape, itemsize)))
        for axis, (size, room) in enumerate(zip(shape, padded, strict=True)):
            if size < room:
                yield (*map(range, shape[:axis]), range(size, room), *map(range, padded[axis + 1 :]))


class Tensor(NamedTuple):
    """A view of device memory. Sizes and strides may be symbolic until it is `bound`."""

    space: int
    type: Type
    shape: Any
    strides: Any
    offset: Any = 0  # in elements
    blocked: int | None = None  # along this axis, every C0 elements start `block_stride` after the last
    block_stride: Any = 0

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def order(self) -> Ints:
        """Its axes from the outermost on chip, where tiles keep the blocked axis whole and innermost."""
        return tuple(sorted(range(self.rank), key=lambda n: (n == self.blocked, self.shape[n] > 1, -self.strides[n])))

    def bound(self, sizes: Sizes) -> Tensor:
        return Tensor(*sizes.resolve(self))

    def arranged(self, axes: Sequence[int | None], shape: Sequence[Dim] | None = None) -> Tensor:
        """Its axes in another order. None is a new axis that broadcasts, and an axis left out is read at index 0."""
        order = [-1 if axis is None else axis for axis in axes]
        return self._replace(
            shape=permuted((*self.shape, 1), order) if shape is None else tuple(shape),
            strides=permuted((*self.strides, 0), order),
            blocked=order.index(self.blocked) if self.blocked in order else None,
        )

    def broadcast(self, shape: Sequence[Dim]) -> Tensor:
        axes = [None if size == 1 else axis for axis, size in enumerate(self.shape)]
        return self.arranged([None] * (len(shape) - self.rank) + axes, shape)

    def distinct(self, box: Box) -> Box:
        """The box without its repeats along the axes that broadcast."""
        return tuple(span if stride else range(1) for span, stride in zip(box, self.strides, strict=True))

    def pieces(self, box: Box, near: Tile) -> Iterator[tuple[Tile, Tile]]:
        """The box as strided tiles of device memory, each with its counterpart in `near`."""
        axis, shape = self.blocked, extents(box)
        offset = self.offset + sum(span.start * stride for span, stride in zip(box, self.strides, strict=True))
        strides = tuple(span.step * stride for span, stride in zip(box, self.strides, strict=True))
        if axis is None:
            yield Tile(self.space, self.type, offset * SIZES[self.type], shape, strides), near
            return
        span, width = box[axis], ALIGNMENT // SIZES[self.type]
        for start, stop in itertools.pairwise(_cuts(span, width)):
            block, lane = divmod(span[start], width)
            split = (*shape[:axis], max((stop - start) // width, 1), *shape[axis + 1 :], min(stop - start, width))
            address = (offset - span.start + block * self.block_stride + lane) * SIZES[self.type]
            far = Tile(self.space, self.type, address, split, _split(strides, axis, self.block_stride, 1))
            if near.shape:
                step = near.strides[axis]
                yield (
                    far,
                    near.narrowed(axis, start, stop).viewed(split, _split(near.strides, axis, step * width, step)),
                )
            else:
                yield far, near


def _cuts(span: range, width: int) -> Sequence[int]:
    """Positions that part a span into a head, whole blocks and a tail."""
    if span.step != 1:
        return range(len(span) + 1)
    head = min(-span.start % width, len(span))
    return sorted({0, head, len(span) - (len(span) - head) % width, len(span)})


def _split(strides: Ints, axis: int, outer: int, inner: int) -> Ints:
    return (*strides[:axis], outer, *strides[axis + 1 :], inner)
