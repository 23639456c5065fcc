"""What is known of a tensor apart from its contents."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from opdock.errors import InputError
from opdock.ir.dtypes import DType, extremes


@dataclass(frozen=True)
class Quantization:
    """`real = (stored - zero_point) * scale`, for the whole tensor or for each index along `axis`."""

    scale: float | tuple[float, ...]
    zero_point: int | tuple[int, ...] = 0
    axis: int | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.axis, int | np.integer | None):
            raise InputError(f"a quantisation's axis must be an integer, not {self.axis!r}")
        for name, kinds in (("scale", "iufV"), ("zero_point", "iu")):
            numbers = np.asarray(getattr(self, name))
            if numbers.dtype.kind not in kinds or numbers.ndim > (self.axis is not None):
                wanted = "number" if name == "scale" else "integer"
                raise InputError(f"a quantisation's {name} must be one {wanted}, or with an axis a list of them")
            object.__setattr__(self, name, tuple(numbers.tolist()) if numbers.ndim else numbers.item())

    def check(self, dtype: DType, shape: tuple[int, ...]) -> None:
        if not np.all(np.isfinite(self.scale) & np.greater(self.scale, 0)):
            raise InputError(f"a quantisation's scale must be positive and finite, not {self.scale}")
        lowest, highest = extremes(dtype)
        if np.any(np.less(self.zero_point, lowest) | np.greater(self.zero_point, highest)):
            raise InputError(f"a quantisation's zero point {self.zero_point} does not fit {dtype}")
        if self.axis is None:
            return
        counts = {len(numbers) for numbers in (self.scale, self.zero_point) if isinstance(numbers, tuple)}
        if not -len(shape) <= self.axis < len(shape) or counts - {shape[self.axis]}:
            raise InputError(
                f"a quantisation along axis {self.axis} of {format_shape(shape)} needs a scale and a zero point for "
                "each index of that axis"
            )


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
        try:
            object.__setattr__(self, "dtype", np.dtype(self.dtype))
            object.__setattr__(self, "shape", None if self.shape is None else tuple(self.shape))
        except TypeError as error:
            raise InputError(f"a TensorSpec takes a dtype and then a shape: {error}") from error

    @property
    def size(self) -> Any:
        """The number of elements, or None if that can vary."""
        if self.shape is None or any(size is None or isinstance(size, str) for size in self.shape):
            return None
        return math.prod(self.shape)

    @property
    def nbytes(self) -> Any:
        return None if self.size is None else self.size * self.dtype.itemsize

    def __str__(self) -> str:
        return f"{self.dtype}{'[...]' if self.shape is None else format_shape(self.shape)}"


def format_shape(shape: Iterable[object]) -> str:
    return f"[{', '.join('?' if size is None else str(size) for size in shape)}]"
