"""Random draws. They are made on the host, between two plans. With a `seed`, a node draws the same on every run."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opdock.definitions.checks import require, single
from opdock.definitions.creation import full
from opdock.ir.dtypes import BOOL, FLOAT32, FLOAT64, INT32, Array, DType
from opdock.ir.graph import Value
from opdock.ir.operator import RunsOnHost, checked_shape, contents, define


def _generator(seed: float | None) -> np.random.Generator:
    return np.random.default_rng(None if seed is None else int(np.float64(seed).view(np.uint64)))


def _precision(dtype: DType) -> Any:
    return FLOAT64 if dtype == FLOAT64 else FLOAT32


def _normal(shape: Any, dtype: DType, *, mean: float = 0.0, scale: float = 1.0, seed: float | None = None) -> Array:
    return np.asarray(_generator(seed).standard_normal(shape, _precision(dtype)) * scale + mean, dtype)


def _uniform(shape: Any, dtype: DType, *, low: float = 0.0, high: float = 1.0, seed: float | None = None) -> Array:
    return np.asarray(_generator(seed).random(shape, _precision(dtype)) * (high - low) + low, dtype)


def _distribution(name: str, draw: Callable[..., Array]) -> None:
    """Defines the operator that is given a shape, and the one that takes it from a tensor."""

    @define(name, "-> output")
    def shaped(*, shape: Sequence[int], dtype: DType = FLOAT32, **parameters: Any) -> Value:
        checked_shape(dtype, tuple(shape))
        raise RunsOnHost

    @define(f"{name}Like", "input -> output")
    def like(x: Value, **parameters: Any) -> Value:
        raise RunsOnHost

    shaped.runs_on_host(lambda *, shape, dtype=FLOAT32, **parameters: draw(shape, dtype, **parameters))
    like.runs_on_host(
        lambda x, *, dtype=None, **parameters: draw(x.shape, x.dtype if dtype is None else dtype, **parameters)
    )


_distribution("RandomNormal", _normal)
_distribution("RandomUniform", _uniform)


@define("Multinomial", "input -> output")
def multinomial(x: Value, *, dtype: DType = INT32, sample_size: int = 1, seed: float | None = None) -> Value:
    require(x.rank == 2 and x.shape[1] != 0, f"the input must be [batch, classes], not {x}")
    checked_shape(dtype, (x.shape[0], sample_size))
    raise RunsOnHost


@multinomial.runs_on_host
def _(x: Array, *, dtype: DType = INT32, sample_size: int = 1, seed: float | None = None) -> Array:
    totals = np.exp(x.astype(FLOAT64) - x.max(1, keepdims=True)).cumsum(1)
    draws = _generator(seed).random((len(x), sample_size)) * totals[:, -1:]
    classes = [np.searchsorted(row[:-1], drawn, "right") for row, drawn in zip(totals, draws, strict=True)]
    return np.array(classes, dtype).reshape(draws.shape)


@define("Dropout", "data, ratio?, training_mode?! -> output, mask?")
def dropout(
    x: Value, ratio: Value | None = None, *, training_mode: bool = False, seed: int | None = None
) -> tuple[Value, Value]:
    if single(training_mode, "training_mode") and (ratio is None or single(contents(ratio), "ratio")):
        raise RunsOnHost
    return x, full(x.shape, True, BOOL)


@dropout.runs_on_host
def _(x: Array, ratio: Array | None, training_mode: Array, *, seed: int | None = None) -> tuple[Array, Array]:
    share = 0.5 if ratio is None else ratio.item()
    require(0 <= share < 1, f"ratio must be at least 0 and less than 1, not {share}")
    kept = np.asarray(_generator(seed).random(x.shape) >= share)
    return np.where(kept, x / (1 - share), 0).astype(x.dtype), kept
