"""How far a result is from the expected one."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from opdock.ir.dtypes import FLOAT16, Array

# Attention masks use float32's lowest value. It stands for "never", as does anything about as low as float16 can go.
_MASKED = -1e30
_MASKED_IN_FLOAT16 = float(np.finfo(FLOAT16).min) / 8


@dataclass(frozen=True)
class Distance:
    relative: float = 0.0  # the L2 norm of the difference, over that of the expected tensor
    peak: float = 0.0  # the largest difference, over the largest expected magnitude
    absolute: float = 0.0  # the largest difference
    share: float = 0.0  # of the elements, those that differ

    @classmethod
    def worst(cls, distances: Iterable[Distance]) -> Distance:
        return cls(*map(max, zip(*(vars(distance).values() for distance in (cls(), *distances)), strict=True)))


UNRELATED = Distance(math.inf, math.inf, math.inf, 1.0)


def distance(result: Any, expected: Any) -> Distance:
    """NaN matches NaN, and an infinity matches itself. In any other pairing they are infinitely far apart."""
    if isinstance(expected, list) and isinstance(result, list):
        return Distance.worst(map(distance, result, expected)) if len(result) == len(expected) else UNRELATED
    if not isinstance(result, np.ndarray) or not isinstance(expected, np.ndarray):
        return Distance() if result is None and expected is None else UNRELATED
    if result.shape != expected.shape:
        return UNRELATED
    differs = np.ravel(result != expected)
    if not differs.any():
        return Distance()
    if expected.dtype.kind in "OUS":
        return UNRELATED
    ours, theirs = result.astype(np.float64).ravel(), expected.astype(np.float64).ravel()
    special = ~np.isfinite(theirs) | (theirs < _MASKED)
    if special.any():
        alike = (np.isnan(ours) & np.isnan(theirs)) | ((theirs < _MASKED) & (ours < _MASKED_IN_FLOAT16))
        kept = ~(special & (alike | ~differs))
        ours, theirs, differs = ours[kept], theirs[kept], differs & kept
    return _finite_distance(ours, theirs, float(differs.mean()))


def _finite_distance(ours: Array, theirs: Array, share: float) -> Distance:
    with np.errstate(all="ignore"):
        difference = np.abs(ours - theirs)
    absolute, scale = float(difference.max(initial=0)), float(np.abs(theirs).max(initial=0))
    if not math.isfinite(absolute):
        return UNRELATED
    if not scale:
        return Distance(absolute, absolute, absolute, share)
    relative = np.linalg.norm(difference / scale) / np.linalg.norm(theirs / scale)
    return Distance(float(relative), absolute / scale, absolute, share)


def relative_error(results: Mapping[str, Any], expected: Mapping[str, Any]) -> float:
    """That of the worst output."""
    return Distance.worst(distance(results[name], item) for name, item in expected.items()).relative
