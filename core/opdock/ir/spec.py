"""What is known of a tensor apart from its contents."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from opdock.ir.dtypes import DType


@dataclass(frozen=True)
class Quantization:
    """`real = (stored - zero_point) * scale`, for the whole tensor or for each index along `axis`."""

    scale: float | tuple[float, ...]
    zero_point: int | tuple[int, ...] = 0
    axis: int | None = None


@dataclass(frozen=True)
class TensorSpec:
    """An element type and a shape.

    In a model's inputs and outputs, a dimension that can vary is its name or None, and a shape of unknown rank is
    None. Sequences, optionals and strings have the dtype `object`.
    """

    dtype: DType
    shape: Any
    name: str = field(default="", compare=False)
    quantization: Quantization | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "dtype", np.dtype(self.dtype))
        object.__setattr__(self, "shape", None if self.shape is None else tuple(self.shape))

    def __str__(self) -> str:
        return f"{self.dtype}{'[...]' if self.shape is None else format_shape(self.shape)}"


def format_shape(shape: Iterable[object]) -> str:
    return f"[{', '.join('?' if size is None else str(size) for size in shape)}]"
