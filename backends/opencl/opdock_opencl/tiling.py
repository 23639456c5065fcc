"""How work is cut up on one device. Every kernel generator takes its shape from here."""

from __future__ import annotations

import json
from contextlib import suppress
from dataclasses import asdict, astuple, dataclass, replace
from pathlib import Path

from opdock.plugin import Dim, dims

LOCAL_BYTES = 32768  # the local memory that OpenCL 1.2 promises a work-group


@dataclass(frozen=True)
class Tile:
    """The part of a matrix product that one work-group computes."""

    rows: int  # of accumulators in each work-item
    vectors: int  # in each of those rows
    group_rows: int = 1  # of work-items
    group_columns: int = 1
    staged_depth: int = 0  # how much of the inner dimension goes through local memory at a time, if any does

    @property
    def group(self) -> int:
        return self.group_rows * self.group_columns

    @property
    def height(self) -> int:
        return self.rows * self.group_rows

    def panel(self, width: int) -> int:
        return self.vectors * self.group_columns * width

    def is_valid(self, width: int) -> bool:
        """Staging needs an equal share of rows for each work-item, and room in local memory for float64."""
        depth = self.staged_depth
        if min(astuple(self)[:-1]) < 1 or depth < 0 or self.rows * self.vectors > 64:
            return False
        fits = depth * (self.height + 1 + self.panel(width)) * 8 <= LOCAL_BYTES
        return not depth or (fits and self.group % depth == 0 and self.height * depth % self.group == 0)

    def fitted(self, rows: Dim, columns: Dim, width: int) -> Tile:
        """Reshaped for a product that would leave most of it empty."""
        if rows == 1:
            return Tile(1, self.vectors, 1, min(self.group, 64))
        if self.group == 1 and isinstance(columns, int) and (needed := dims.ceil_divide(columns, width)) <= 2:
            return replace(self, rows=min(self.rows * self.vectors // 2, 10), vectors=int(needed))
        return self


@dataclass(frozen=True)
class Tiling:
    width: int  # lanes in a vector
    group: int  # work-items in a work-group, outside matrix products
    span: int  # vectors that a work-item of a pointwise kernel takes in a row
    tile: Tile

    @classmethod
    def for_cpu(cls, width: int) -> Tiling:
        """A work-group is one work-item that fills the vector registers: 32 with AVX-512, and otherwise 16."""
        width = min(max(width, 4), 16)
        return cls(width, 1, 128, Tile(6, 4 if width == 16 else 2))

    @classmethod
    def for_gpu(cls, largest_group: int) -> Tiling:
        """Many small work-items, which share the operands of a product through local memory."""
        tile = Tile(4, 1, 16, 16, 16) if largest_group >= 256 else Tile(4, 1, 8, 8, 8)
        return cls(4, 64, 1, tile) if largest_group >= 64 else cls.for_cpu(4)

    def is_valid(self, largest_group: int) -> bool:
        whole = all(type(number) is int for number in (self.width, self.group, self.span, *astuple(self.tile)))
        sane = whole and self.width in (2, 4, 8, 16) and self.group.bit_count() == 1 and 0 < self.span <= 4096
        small = sane and 0 < self.group <= min(largest_group, 256) and self.tile.group <= largest_group
        return small and self.tile.is_valid(self.width)

    @classmethod
    def read(cls, file: Path, largest_group: int) -> Tiling | None:
        """What the tuner stored, unless that is missing or damaged."""
        with suppress(OSError, ValueError, TypeError, KeyError):
            stored = json.loads(file.read_bytes())
            tiling = cls(**{**stored, "tile": Tile(**stored["tile"])})
            return tiling if tiling.is_valid(largest_group) else None
        return None

    def as_json(self) -> bytes:
        return json.dumps(asdict(self), indent=2).encode()
