"""Operators whose output's shape depends on data. They run on the host, between two plans."""

from typing import Any

import numpy as np

from opdock.definitions.checks import checked_axis, require
from opdock.definitions.movement import gather
from opdock.definitions.views import with_shape
from opdock.ir.dtypes import FLOAT32, INT64, Array
from opdock.ir.graph import Value, constant
from opdock.ir.operator import RunsOnHost, define

_BOXES_AT_ONCE = 64


@define("NonZero", "X -> Y")
def non_zero(x: Value) -> Value:
    if x.constant is None:
        raise RunsOnHost
    return constant(_non_zero(x.constant))


@non_zero.runs_on_host
def _non_zero(x: Array) -> Array:
    return np.argwhere(x).T.astype(INT64, order="C")


@define("Compress", "input, condition -> output")
def compress(x: Value, condition: Value, *, axis: int | None = None) -> Value:
    if condition.constant is None:
        raise RunsOnHost
    indices = constant(np.flatnonzero(condition.constant), INT64)
    return gather(with_shape(x, x.size), indices) if axis is None else gather(x, indices, axis=axis)


@compress.runs_on_host
def _(x: Array, condition: Array, *, axis: int | None = None) -> Array:
    return np.compress(condition, x, axis)


@define("Unique", "X -> Y, indices?, inverse_indices?, counts?")
def unique(x: Value, *, axis: int | None = None, sorted: int = 1) -> tuple[Value, ...]:  # noqa: A002 - ONNX's name
    raise RunsOnHost


@unique.runs_on_host
def _(x: Array, *, axis: int | None = None, sorted: int = 1) -> tuple[Array, ...]:  # noqa: A002
    x, axis = (x.ravel(), 0) if axis is None else (x, checked_axis(axis, x.ndim))
    _, firsts, inverse, counts = np.unique(x, True, True, True, axis if x.ndim > 1 else None)
    order = np.arange(len(firsts)) if sorted else np.argsort(firsts)
    positions = firsts[order], np.argsort(order)[inverse.ravel()], counts[order]
    return x.take(firsts[order], axis), *(part.astype(INT64) for part in positions)


@define(
    "NonMaxSuppression",
    "boxes, scores, max_output_boxes_per_class?, iou_threshold?, score_threshold? -> selected_indices",
)
def non_max_suppression(
    boxes: Value,
    scores: Value,
    most: Value | None = None,
    most_overlap: Value | None = None,
    lowest_score: Value | None = None,
    *,
    center_point_box: int = 0,
) -> Value:
    raise RunsOnHost


@non_max_suppression.runs_on_host
def _(boxes: Array, scores: Array, *limits: Array | None, center_point_box: int = 0) -> Array:
    fits = scores.ndim == 3 and boxes.shape == (scores.shape[0], scores.shape[2], 4)
    require(fits, f"boxes of shape {list(boxes.shape)} do not fit scores of shape {list(scores.shape)}")
    given: list[Any] = [None if limit is None or not limit.size else limit.item() for limit in (*limits, *[None] * 3)]
    most, most_overlap, lowest_score = given[0] or 0, given[1] or 0.0, given[2]
    require(0 <= most_overlap <= 1, f"iou_threshold must be from 0 to 1, not {most_overlap}")
    first, second = np.split(boxes.astype(FLOAT32).transpose(0, 2, 1), 2, axis=1)
    if center_point_box:
        first, second = first - second / 2, first + second / 2
    lows, highs, selected = np.minimum(first, second), np.maximum(first, second), []
    eligible = np.ones(scores.shape, bool) if lowest_score is None else scores > lowest_score
    for image, category in np.argwhere(eligible.any(2)).tolist():
        ranked = np.flatnonzero(eligible[image, category])
        ranked = ranked[np.argsort(-scores[image, category, ranked], kind="stable")]
        kept = _survivors(lows[image][:, ranked], highs[image][:, ranked], most, most_overlap)
        selected += [(image, category, box) for box in ranked[kept]]
    return np.array(selected, INT64).reshape(-1, 3)


def _survivors(lows: Array, highs: Array, most: int, most_overlap: float) -> list[int]:
    """Of boxes given best first, as `[2, boxes]` corners, those that no better survivor overlaps too much."""
    areas = (highs - lows).prod(0)

    def apart(better: Any, worse: Any) -> Any:
        across, down = (
            np.maximum(np.minimum.outer(high[better], high[worse]) - np.maximum.outer(low[better], low[worse]), 0)
            for low, high in zip(lows, highs, strict=True)
        )
        shared = across * down
        return ~(shared / (np.add.outer(areas[better], areas[worse]) - shared) > most_overlap)

    kept: list[int] = []
    for start in range(0, len(areas), _BOXES_AT_ONCE):
        if len(kept) >= most:
            break
        block = start + np.flatnonzero(apart(kept, slice(start, start + _BOXES_AT_ONCE)).all(0))
        alive = np.ones(len(block), bool)
        for position, (box, spared) in enumerate(zip(block.tolist(), apart(block, block), strict=True)):
            if alive[position]:
                kept.append(box)
                alive &= spared
    return kept[:most]
