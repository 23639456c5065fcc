"""Chooses how to cut a product into tiles, by estimating the cycles of each way that fits the buffers."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

from opdock_npu.compiler.assembler import slot_bytes
from opdock_npu.compiler.tiles import Ints, box_within, ceil_divide, count_boxes, even_part
from opdock_npu.compiler.windows import Slide, patch_size
from opdock_npu.isa import ALIGNMENT, SIZES, Type
from opdock_npu.profile import Profile

_BLOCKS_IN_A_SIDE = (32, 24, 16, 12, 8, 6, 4, 3, 2, 1)
_DEEPEST_CHUNK = 512  # the first chunk's transfer overlaps nothing, so it should be short
_PREFETCH = 4  # slots for an operand that streams through the staging buffer, to cover the memory's latency
_EPILOGUE_PASSES = 3


@dataclass(frozen=True)
class Problem:
    """The output is `[*rows, groups * columns]`. The last slide is over the channels."""

    type: Type
    rows: Ints
    shared: Ints  # the box of rows that has the same weights
    groups: int
    columns: int
    slides: tuple[Slide, ...]

    @property
    def taps(self) -> Ints:
        return tuple(slide.taps for slide in self.slides)


@dataclass(frozen=True)
class Tiling:
    """A tile of the output is `rows` by `columns`. Its taps are loaded by `staged` and multiplied by `fed`.

    A panel is all that one tile needs of one operand. The staging buffer keeps `kept` panels of the left operand if
    `keeps_left`, else of the right, while the other operand passes by.
    """

    rows: Ints
    columns: int
    staged: Ints
    fed: Ints
    keeps_left: bool
    kept: int
    left_slots: int
    right_slots: int


@lru_cache(maxsize=1024)
def choose_tiling(problem: Problem, profile: Profile) -> Tiling:
    block = profile.block(SIZES[problem.type])
    heights = {box_within(problem.shared, count * block.rows, block.rows): None for count in _BLOCKS_IN_A_SIDE}
    # Columns are best cut where the blocks of device memory end, but a small chip may have no room for that.
    for multiple in math.lcm(block.columns, ALIGNMENT // SIZES[problem.type]), block.columns:
        widths = {even_part(problem.columns, count * multiple, multiple): None for count in _BLOCKS_IN_A_SIDE}
        if ways := [way for rows in heights for columns in widths for way in _ways(problem, profile, rows, columns)]:
            break
    return min(ways, key=lambda way: way[0])[1]


def _ways(problem: Problem, profile: Profile, rows: Ints, columns: int) -> Iterator[tuple[float, Tiling]]:
    buffers, slots, itemsize = profile.buffers, profile.slots, SIZES[problem.type]
    block, height = profile.block(itemsize), math.prod(rows)

    def lines(capacity: int, nbytes: int) -> int:
        return capacity // slots // ALIGNMENT * ALIGNMENT // nbytes

    depth = min(lines(buffers.left, height * itemsize), lines(buffers.right, columns * itemsize), _DEEPEST_CHUNK)
    if lines(buffers.accumulator, 4 * height) < columns or depth < min(block.depth, math.prod(problem.taps)):
        return
    room = buffers.staging - slots * (slot_bytes(Type.INT8, height) + slot_bytes(Type.INT8, columns))  # zero points
    for staged in _chunks(problem.taps, depth, block.depth):
        left = slot_bytes(problem.type, patch_size(problem.slides, (*rows, 1), staged))
        right = slot_bytes(problem.type, math.prod(staged) * columns)
        if slots * (left + right) <= room:
            break
    else:
        return
    fed, chunks = box_within(staged, depth, block.depth), count_boxes(problem.taps, staged)
    down, across = count_boxes(problem.rows, rows), problem.groups * ceil_divide(problem.columns, columns)
    tiles, cores = ceil_divide(down * across, profile.cores), min(down * across, profile.cores)
    bandwidth = min(profile.dma.load, profile.memory.bytes_per_cycle / cores)

    volume = height, math.prod(fed), columns
    issue = profile.control.issue_cycles
    multiplying = math.prod(map(ceil_divide, volume, block)) + issue
    feeding = (height + columns) * math.prod(fed) * itemsize / profile.dma.feed + 2 * issue
    computing = tiles * chunks * count_boxes(staged, fed) * max(multiplying, feeding)
    vector, storing = (
        height * columns * _EPILOGUE_PASSES / profile.vector.lanes,
        height * columns * itemsize / bandwidth,
    )
    # A slot is free again only when its transfer has landed.
    finishing = max(vector, storing, (vector + storing + profile.memory.latency_cycles) / slots) + 3 * issue

    def way(keeps_left: bool, kept: int, counts: Ints, traffic: int) -> tuple[float, Tiling]:
        waiting = tiles * chunks * profile.memory.latency_cycles / min(counts)
        cycles = (
            max(computing, traffic / bandwidth, waiting, tiles * finishing) + (left + right) / bandwidth + finishing
        )
        tiling = Tiling(rows, columns, staged, fed, keeps_left, kept, *(counts if keeps_left else counts[::-1]))
        return cycles + 0.05 * traffic / bandwidth, tiling  # traffic that is hidden still delays other transfers

    deepest = _PREFETCH if profile.control.double_buffering else 1
    streaming = min(deepest, room // (left + right))
    yield way(True, 1, (streaming, streaming), tiles * chunks * (left + right))
    for keeps_left, held, passing, count, passes in (
        (True, left, right, down, across),
        (False, right, left, across, down),
    ):
        for kept in range(1, min(count, tiles) + 1):
            # With several panels kept, each passing panel has to stay until it has met them all.
            least = max(kept * chunks, slots), slots if kept == 1 else chunks + slots - 1
            if (spare := room - least[0] * held - least[1] * passing) < 0:
                break
            extra = min(deepest - slots, spare // (left + right))
            loads = kept * ceil_divide(tiles, kept * passes) * held + ceil_divide(tiles, kept) * passing
            yield way(keeps_left, kept, (least[0] + extra, least[1] + extra), chunks * loads)


def _chunks(taps: Ints, depth: int, multiple: int) -> Iterator[Ints]:
    """Boxes of taps to load at a time, best first. Whole windows come first, since their patches overlap."""
    window = taps[:-1]
    channels = even_part(taps[-1], min(max(3 * depth // math.prod(window), multiple), depth), multiple)
    while True:
        yield (*window, channels)
        if channels > multiple:
            channels = even_part(channels, max(channels // 2, multiple), multiple)
        elif math.prod(window) > 1:
            window = box_within(window, math.prod(window) // 2)
        else:
            return
