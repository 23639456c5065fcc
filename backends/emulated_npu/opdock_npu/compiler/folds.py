"""Kernels that fold windows on the vector unit: pools, reductions and depthwise convolutions."""

import itertools
import math

from opdock.plugin import dtypes
from opdock_npu.compiler.assembler import Assembler
from opdock_npu.compiler.elements import tile_limit
from opdock_npu.compiler.formats import Tensor
from opdock_npu.compiler.layer import CUT, Epilogue, Layer
from opdock_npu.compiler.products import padding_of
from opdock_npu.compiler.tiles import (
    Ints,
    Tile,
    box_within,
    boxes,
    ceil_divide,
    count_boxes,
    even_part,
    extents,
    immediate,
)
from opdock_npu.compiler.windows import Slide, Windows, patch_size, spatial_slides
from opdock_npu.isa import DTYPES, Function, Space, Type
from opdock_npu.profile import Profile

FUNCTIONS = {
    "MaxPool": Function.MAX,
    "SumPool": Function.ADD,
    "ReduceMax": Function.MAX,
    "ReduceMin": Function.MIN,
    "ReduceProd": Function.MUL,
    "ReduceSum": Function.ADD,
}


def identity(function: Function, kind: Type) -> Tile:
    lowest, highest = dtypes.extremes(DTYPES[kind])
    return immediate({Function.MAX: lowest, Function.MIN: highest, Function.MUL: 1}.get(function, 0), kind.lane)


def pool(assembler: Assembler, layer: Layer) -> None:
    _fold_input(assembler, layer, [Slide(), Slide(), *spatial_slides(layer.attributes)])


def reduction(assembler: Assembler, layer: Layer) -> None:
    sizes = enumerate(layer.inputs[0].shape)
    _fold_input(assembler, layer, [Slide(size if axis in layer.attributes["axes"] else 1) for axis, size in sizes])


def _fold_input(assembler: Assembler, layer: Layer, slides: list[Slide]) -> None:
    (x,), function = layer.inputs, FUNCTIONS[layer.op]
    windows = Windows(x, slides, identity(function, x.type))
    _fold(assembler, layer.arranged(x.order), windows.arranged(x.order), function, [])


def depthwise(assembler: Assembler, layer: Layer) -> None:
    """On the matrix unit, each channel would fill one row and one column of a block."""
    x, w, *zeros = layer.inputs
    spatial, rest = range(2, x.rank), [None] * (x.rank - 1)
    order = (0, *spatial, 1)
    windows = Windows(x, [Slide(), Slide(), *spatial_slides(layer.attributes)], padding_of(layer))
    parameters = [tensor.broadcast(w.shape).arranged([None, *spatial, None, *rest, 0]) for tensor in (w, *zeros)]
    _fold(assembler, layer.arranged(order), windows.arranged(order), Function.ADD, parameters)


def _fold(assembler: Assembler, layer: Layer, windows: Windows, function: Function, parameters: list[Tensor]) -> None:
    """`parameters` has any weights, and then any zero points of the input and the weights, as `[*taps, *positions]`."""
    lane, rank = windows.x.type.lane, windows.x.rank
    limit = tile_limit(assembler.profile, 2 + len(parameters))
    positions, taps = _tile_sides(assembler.profile, layer.output.shape, windows, limit)
    for core, share in assembler.share(boxes(layer.output.shape, positions)):
        patches, totals, *pools = (core.pool(Space.VECTOR, lane, limit) for _ in range(2 + len(parameters)))
        epilogue = Epilogue(core, layer)
        for box in share:
            total = core.map(Function.MOVE, totals.take(extents(box)), identity(function, windows.x.type))
            for chunk in boxes(windows.taps, taps):
                patch = windows.load(core, patches, box, chunk)
                factors = [
                    core.load(slots, tensor, tensor.distinct((*chunk, *box)))
                    for slots, tensor in zip(pools, parameters, strict=True)
                ]
                if zeros := factors[1:]:
                    for slots, tile, zero in zip((patches, pools[0]), (patch, factors[0]), zeros, strict=True):
                        core.map(Function.SUB, tile, tile, zero)
                        slots.forget()
                weights = [
                    tile.viewed(tile.shape[rank:] + tile.shape[:rank], tile.strides[rank:] + tile.strides[:rank])
                    for tile in factors[:1]
                ]
                terms = windows.unfold(patch, extents(box), extents(chunk))
                core.fold(function, total.viewed((*total.shape, *[1] * rank)), terms, *weights)
            epilogue.finish(box, total)


def _tile_sides(profile: Profile, shape: Ints, windows: Windows, limit: int) -> tuple[Ints, Ints]:
    """The positions and the taps to take at a time. Squarer tiles load less of their neighbours' patches again."""
    share = max(ceil_divide(math.prod(shape), profile.cores), CUT)

    def filling(bounds: Ints) -> tuple[Ints, Ints]:
        """Inner axes fill first, so that transfers have long runs."""
        interleaved = tuple(size for pair in zip(bounds, windows.taps, strict=True) for size in pair)
        budget = min(math.prod(interleaved), limit * math.prod(windows.taps))
        while patch_size(windows.slides, (sides := box_within(interleaved, budget))[::2], sides[1::2]) > limit:
            budget = budget * 7 // 8
        return box_within(sides[::2], share, CUT), sides[1::2]

    def loaded(sides: tuple[Ints, Ints]) -> int:
        patches = count_boxes(shape, sides[0]) * count_boxes(windows.taps, sides[1])
        return patches * (patch_size(windows.slides, *sides) + limit // 4)  # each transfer has its latency too

    if all(slide.taps == 1 or size == 1 for slide, size in zip(windows.slides, shape, strict=True)):
        return filling(shape)
    *outer, width, last = shape
    ways = itertools.product((width, even_part(width, 16), even_part(width, 8)), (last, 2 * CUT, CUT))
    return min((filling((*outer, across, min(inner, last))) for across, inner in ways), key=loaded)
