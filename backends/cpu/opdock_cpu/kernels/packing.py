"""Constant weights, laid out once as the panels that tiles stream through."""

import mmap
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np

from opdock.plugin import Array, Dim, DType, HostBuffer, Options, Value, dims
from opdock_cpu.kernels.base import evenly
from opdock_cpu.native.machine import host
from opdock_cpu.records import Tiler
from opdock_cpu.vector.tile import Format, tiles

HUGE_PAGE = 1 << 21


def panel_width(form: Format, columns: Dim) -> int:
    """Panels are equally wide, so that no tile is left with too few sums to keep the multipliers busy."""
    lanes = host().lanes(form.total)
    widest = lanes * host().tile_vectors
    return evenly(columns, widest, lanes) if isinstance(columns, int) else widest


def tiler(form: Format, width: int) -> Tiler:
    return Tiler(tiles(form), host().tile_rows, host().lanes(form.total), width, form.total.itemsize)


class _Pages:
    """One model's weights, side by side in huge pages: streaming them then seldom misses the TLB."""

    SMALLEST, CHUNK = 1 << 15, 16 * HUGE_PAGE

    def __init__(self) -> None:
        self._free = np.empty(0, np.uint8)

    def zeros(self, shape: tuple[int, ...], dtype: DType) -> Array:
        nbytes = int(np.prod(shape)) * dtype.itemsize
        if nbytes < self.SMALLEST:
            taken = HostBuffer.allocate(nbytes).bytes
            taken[:] = 0
        else:
            if nbytes > self._free.size:
                self._free = huge_pages(max(nbytes, self.CHUNK))
            taken, self._free = self._free[:nbytes], self._free[nbytes:]
        return taken.view(dtype).reshape(shape)


def huge_pages(nbytes: int) -> Array:
    """Zeroed bytes, which take no memory until they are touched."""
    pages = mmap.mmap(-1, nbytes + HUGE_PAGE, mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):  # only Linux has them, and not in every build
        pages.madvise(mmap.MADV_HUGEPAGE)
    whole = HostBuffer(np.frombuffer(pages, np.uint8))
    return whole.part(-whole.address % HUGE_PAGE, nbytes).array


@dataclass(frozen=True, eq=False, repr=False)  # nodes are merged by their attributes' text, so it must show identity
class Panels:
    """Matrices of `[taps, depth, columns]`, as `[matrices, panels, taps, words, width, per_word]`."""

    array: Array
    extras: dict[str, Value] = field(default_factory=dict)  # constants for undoing what packing did

    @property
    def width(self) -> int:
        return int(self.array.shape[-2])


def pack(weights: Array, form: Format, options: Options, convert: Callable[[Array], Array]) -> Panels:
    """`weights` is `[matrices, ..., columns]`. `convert` makes `[taps, depth, width]` of one panel's columns."""
    matrices, columns, width = len(weights), weights.shape[-1], panel_width(form, weights.shape[-1])
    array = None
    for matrix in range(matrices):
        for panel, start in enumerate(range(0, columns, width)):
            stop = min(start + width, columns)
            block = convert(weights[matrix, ..., start:stop])
            if array is None:
                words = int(dims.ceil_divide(block.shape[1], form.per_word))
                shape = matrices, -(-columns // width), len(block), words, width, form.per_word
                array = options.prepare("cpu pages", _Pages).zeros(shape, form.right)
            for place in range(form.per_word):
                part = block[:, place :: form.per_word]
                array[matrix, panel, :, : part.shape[1], : stop - start, place] = part
    assert array is not None
    return Panels(array)
