"""The geometry of sliding windows, which convolutions and pools share."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from opdock.definitions.checks import require
from opdock.definitions.movement import pad
from opdock.definitions.views import reindex
from opdock.ir import dims
from opdock.ir.dims import Dim, Shape
from opdock.ir.graph import Value


@dataclass(frozen=True)
class Window:
    """Over the spatial axes of `[batch, channels, ...]`. `pads` has the amounts before each axis, then those after."""

    kernel_shape: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    pads: Shape

    @classmethod
    def over(
        cls,
        x: Value,
        kernel_shape: Sequence[Dim],
        strides: Sequence[int] | None = None,
        dilations: Sequence[int] | None = None,
        pads: Sequence[Dim] | None = None,
        auto_pad: str = "NOTSET",
    ) -> Window:
        """Checks ONNX's attributes, and fills in their defaults and `auto_pad`."""
        rank = x.rank - 2
        require(rank > 0, f"{x} has no spatial axes after its batch and channels")
        kernel, steps, gaps = (tuple(map(int, given or [1] * rank)) for given in (kernel_shape, strides, dilations))
        window = cls(kernel, steps, gaps, tuple(pads or [0] * 2 * rank))
        fits = len(kernel) == len(steps) == len(gaps) == rank and len(window.pads) == 2 * rank
        require(fits, f"kernel_shape, strides, dilations and pads must fit {rank} spatial axes")
        require(min(kernel + steps + gaps) > 0, "kernel_shape, strides and dilations must be positive")
        require(all(dims.assume_at_most(0, amount) for amount in window.pads), "pads must not be negative")
        require(auto_pad in ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"), f"auto_pad {auto_pad!r} is unknown")
        if auto_pad == "NOTSET":
            return window
        totals = [
            0 if auto_pad == "VALID" else dims.maximum((dims.ceil_divide(size, step) - 1) * step + extent - size, 0)
            for size, step, extent in zip(x.shape[2:], steps, window.extents, strict=True)
        ]
        before = [(total + (auto_pad == "SAME_LOWER")) // 2 for total in totals]
        return cls(kernel, steps, gaps, (*before, *(total - low for total, low in zip(totals, before, strict=True))))

    @property
    def rank(self) -> int:
        return len(self.kernel_shape)

    @property
    def extents(self) -> list[int]:
        return [(size - 1) * gap + 1 for size, gap in zip(self.kernel_shape, self.dilations, strict=True)]

    def slack(self, shape: Shape) -> list[Dim]:
        """How far the window can slide along each padded axis."""
        return [
            size + self.pads[axis] + self.pads[self.rank + axis] - extent
            for axis, (size, extent) in enumerate(zip(shape[2:], self.extents, strict=True))
        ]

    def positions(self, shape: Shape) -> Shape:
        slack = self.slack(shape)
        require(all(dims.assume_at_most(0, room) for room in slack), "the window is larger than the padded input")
        return tuple(room // step + 1 for room, step in zip(slack, self.strides, strict=True))

    def padded(self, x: Value, filler: Any = 0) -> Value:
        return pad(x, pads=(0, 0, *self.pads[: self.rank], 0, 0, *self.pads[self.rank :]), constant_value=filler)

    def unfold(self, x: Value, filler: Any = 0) -> Value:
        """Every window of `x`, as `[batch, channels, *positions, *kernel_shape]`."""
        shape = (*x.shape[:2], *self.positions(x.shape), *self.kernel_shape)
        walks = ((0, 1), (1, 1), *enumerate(self.strides, 2), *enumerate(self.dilations, 2))
        return reindex(self.padded(x, filler), shape=shape, walks=walks)
