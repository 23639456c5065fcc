"""Kernels that compute or move each element on its own."""

import itertools
import math

import numpy as np

from opdock.plugin import index_error
from opdock_npu.compiler.assembler import Assembler
from opdock_npu.compiler.layer import CUT, Epilogue, Layer
from opdock_npu.compiler.tiles import Box, Ints, box_within, boxes, ceil_divide, extents, immediate, shifted
from opdock_npu.compiler.windows import Slide, Windows
from opdock_npu.isa import ALIGNMENT, Space
from opdock_npu.profile import Profile

_SMALLEST_TILE = 1024  # smaller ones are all latency


def tile_limit(profile: Profile, pools: int) -> int:
    """The elements in a slot of each of a kernel's pools, which leave half of the vector buffer to the epilogue."""
    return profile.buffers.vector // 2 // (pools * profile.slots) // ALIGNMENT * ALIGNMENT // 4


def fair_share(profile: Profile, shape: Ints) -> int:
    """The elements in a tile, if every core is to have enough tiles to overlap."""
    return max(ceil_divide(math.prod(shape), profile.cores * 2), _SMALLEST_TILE)


def _cut(profile: Profile, shape: Ints, limit: int) -> list[Box]:
    return boxes(shape, box_within(shape, min(limit, fair_share(profile, shape)), CUT))


def pointwise(assembler: Assembler, layer: Layer) -> None:
    profile, layer = assembler.profile, layer.arranged(layer.output.order)
    for core, share in assembler.share(
        _cut(profile, layer.output.shape, layer.strip(profile.buffers.vector, profile.slots))
    ):
        epilogue = Epilogue(core, layer)
        for box in share:
            epilogue.finish(box)


def concatenate(assembler: Assembler, layer: Layer) -> None:
    order, limit = layer.output.order, tile_limit(assembler.profile, 1)
    axis, parts = order.index(layer.attributes["axis"]), [x.arranged(order) for x in layer.inputs]
    starts = itertools.accumulate((x.shape[axis] for x in parts), initial=0)
    work = [
        (x, box, shifted(box, (start * (n == axis) for n in range(x.rank))))
        for x, start in zip(parts, starts, strict=False)
        for box in _cut(assembler.profile, x.shape, limit)
    ]
    for core, share in assembler.share(work):
        pool = core.pool(Space.VECTOR, parts[0].type.lane, limit)
        epilogue = Epilogue(core, layer.arranged(order))
        for x, source, target in share:
            epilogue.finish(target, core.read(x, source, pool.take(extents(source))))


def gather(assembler: Assembler, layer: Layer) -> None:
    """The indices are known, so each is a transfer of its own. Their axes go outermost, to make those few and large."""
    (x,), axis, limit = layer.inputs, layer.attributes["axis"], tile_limit(assembler.profile, 1)
    count, size = layer.output.rank - x.rank + 1, x.shape[axis]
    indices = np.reshape(layer.attributes["indices"], layer.output.shape[axis : axis + count])
    if (outside := indices[(indices < -size) | (indices >= size)]).size:
        raise index_error(outside.flat[0], size)
    others = [n for n in x.order if n != axis]
    x = x.arranged([axis, *others])
    layer = layer.arranged([*range(axis, axis + count), *(n if n < axis else n + count - 1 for n in others)])
    for core, share in assembler.share(_cut(assembler.profile, layer.output.shape, limit)):
        pool = core.pool(Space.VECTOR, x.type.lane, limit)
        epilogue = Epilogue(core, layer)
        for box in share:
            chosen = (indices[tuple(slice(span.start, span.stop) for span in box[:count])] % size).ravel().tolist()
            tile = pool.take((len(chosen), *extents(box[count:])))
            for row, index in enumerate(chosen):
                core.read(x, (range(index, index + 1), *box[count:]), tile.narrowed(0, row, row + 1))
            epilogue.finish(box, tile.viewed(extents(box)))


def pad(assembler: Assembler, layer: Layer) -> None:
    (x,), order, limit = layer.inputs, layer.output.order, tile_limit(assembler.profile, 1)
    slides = [Slide(padding=before) for before in layer.attributes["pads"][: x.rank]]
    windows = Windows(x, slides, immediate(layer.attributes["constant_value"], x.type.lane)).arranged(order)
    layer = layer.arranged(order)
    for core, share in assembler.share(_cut(assembler.profile, layer.output.shape, limit)):
        pool = core.pool(Space.VECTOR, x.type.lane, limit)
        epilogue = Epilogue(core, layer)
        for box in share:
            epilogue.finish(box, windows.load(core, pool, box, (range(1),) * x.rank))
