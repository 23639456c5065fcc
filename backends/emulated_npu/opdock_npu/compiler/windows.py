"""Sliding windows over every axis of a tensor. Convolutions, products, pools, reductions and padding all read so."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from opdock_npu.compiler.assembler import Core, Pool
from opdock_npu.compiler.formats import Tensor
from opdock_npu.compiler.tiles import Box, Ints, Tile, ceil_divide, extents, permuted


class Slide(NamedTuple):
    """Along one axis, the tap `t` of the window at `p` reads index `p * stride + t * dilation - padding`."""

    taps: int = 1
    stride: int = 1
    dilation: int = 1
    padding: int = 0

    def spacing(self, positions: int, taps: int) -> int:
        """How far apart the indices are that so many positions and taps read."""
        return math.gcd(self.stride * (positions > 1), self.dilation * (taps > 1)) or 1

    def span(self, positions: range, taps: range) -> range:
        first, last = (positions[end] * self.stride + taps[end] * self.dilation - self.padding for end in (0, -1))
        return range(first, last + 1, self.spacing(len(positions), len(taps)))


def spatial_slides(window: Mapping[str, Any]) -> list[Slide]:
    return list(map(Slide, window["kernel_shape"], window["strides"], window["dilations"], window["pads"]))


def patch_size(slides: Sequence[Slide], positions: Ints, taps: Ints) -> int:
    return math.prod(map(len, map(Slide.span, slides, map(range, positions), map(range, taps))))


@dataclass(frozen=True)
class Windows:
    x: Tensor
    slides: Sequence[Slide]
    filler: Tile  # what lies outside `x`

    @property
    def taps(self) -> Ints:
        return tuple(slide.taps for slide in self.slides)

    def arranged(self, order: Sequence[int]) -> Windows:
        return Windows(self.x.arranged(order), permuted(self.slides, order), self.filler)

    def load(self, core: Core, pool: Pool, positions: Box, taps: Box) -> Tile:
        """The patch of `x` that these taps of these windows read."""
        box = tuple(map(Slide.span, self.slides, positions, taps))
        if held := pool.holding(box):
            return held
        patch = inside = pool.take(extents(box), box)
        clipped = list(box)
        for axis, (span, size) in enumerate(zip(box, self.x.shape, strict=True)):
            if span[0] >= 0 and span[-1] < size:
                continue
            first, stop = (min(max(ceil_divide(edge - span.start, span.step), 0), len(span)) for edge in (0, size))
            for border in ((0, first), (stop, len(span))):
                if border[0] < border[1]:
                    core.copy(inside.narrowed(axis, *border), self.filler)
            if first == stop:
                return patch
            inside, clipped[axis] = inside.narrowed(axis, first, stop), span[first:stop]
        core.read(self.x, tuple(clipped), inside)
        return patch

    def unfold(self, patch: Tile, positions: Ints, taps: Ints) -> Tile:
        """A patch as `[*positions, *taps]`."""
        axes = list(zip(self.slides, map(Slide.spacing, self.slides, positions, taps), patch.strides, strict=True))
        strides = [slide.stride // spacing * step for slide, spacing, step in axes]
        strides += [slide.dilation // spacing * step for slide, spacing, step in axes]
        return patch.viewed((*positions, *taps), tuple(strides))
