"""One-node models that measure what a backend can do."""

import math
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from opdock.errors import UnsupportedError
from opdock.ir.dtypes import FLOAT32
from opdock.ir.graph import constant
from opdock.ir.source import SourceGraph, SourceNode
from opdock.ir.spec import TensorSpec
from opdock.runtime.model import Model
from opdock.runtime.target import Target
from opdock.tools.observe import observe

_RUNS = 5
_PRODUCT_SIZE = 768
_STREAMED_SHAPE = (4096, 4096)  # larger than most caches


@dataclass(frozen=True)
class Probe:
    """The best of a few runs. A backend that refuses the node gives zeros."""

    step_seconds: float = 0.0
    call_seconds: float = 0.0  # with the launch, and the copies to and from the device
    operations: int = 0
    nbytes: int = 0


def afresh(target: Target, pins: Mapping[str, str] | None = None) -> Target:
    """The same backend and options, holding nothing that was prepared for another model."""
    options = replace(target.options, kernels=target.options.kernels.pinned(pins or {}), prepared={}, saved={})
    return replace(target, options=options)


def probe(target: Target, op: str, shape: tuple[int, ...], *weights: Any) -> Probe:
    constants = {f"w{index}": constant(array) for index, array in enumerate(weights)}
    x, y = TensorSpec(FLOAT32, shape, "x"), TensorSpec(FLOAT32, None, "y")
    try:
        model = Model(
            SourceGraph((x,), (y,), (SourceNode(op, ("x", *constants), ("y",)),), constants), [afresh(target)]
        )
    except UnsupportedError:
        return Probe()
    feeds, results = {"x": np.ones(shape, FLOAT32)}, []
    for _ in range(_RUNS):
        start = time.perf_counter()
        run = observe(model, feeds)
        seconds = time.perf_counter() - start
        main = max(run, key=lambda seen: seen.step.operations or 0)
        call_seconds = sum(seen.trace.seconds for seen in run) if main.is_modelled else seconds
        results.append(Probe(main.trace.seconds, call_seconds, main.step.operations or 0, main.step.nbytes or 0))
        if main.is_modelled:
            break
    return min(results, key=lambda result: result.step_seconds)


@dataclass(frozen=True)
class Ceilings:
    """What a large matrix product and a large pointwise operator reach, in the backend's floating-point type."""

    operations_per_second: float
    bytes_per_second: float


def measure_ceilings(target: Target) -> Ceilings | None:
    square = (_PRODUCT_SIZE, _PRODUCT_SIZE)
    product = probe(target, "MatMul", square, np.full(square, 1 / _PRODUCT_SIZE, FLOAT32))
    stream = probe(target, "Relu", _STREAMED_SHAPE)
    if not (product.step_seconds and stream.step_seconds):
        return None
    return Ceilings(product.operations / product.step_seconds, stream.nbytes / stream.step_seconds)


class ConversionTimes:
    """The time to move a tensor onto or off one backend, or to lay it out anew there, by its size."""

    def __init__(self, target: Target, largest: int) -> None:
        sides = [16, max(32, math.isqrt(largest // FLOAT32.itemsize))]
        self._nbytes = [side * side * FLOAT32.itemsize for side in sides]
        round_trips = [probe(target, "Relu", (side, side)) for side in sides]
        self._crossing = [(trip.call_seconds - trip.step_seconds) / 2 for trip in round_trips]
        self._relayout = [probe(target, "Transpose", (side, side)).step_seconds for side in sides]

    def crossing(self, nbytes: int) -> float:
        return float(np.interp(nbytes, self._nbytes, self._crossing))

    def relayout(self, nbytes: int) -> float:
        return float(np.interp(nbytes, self._nbytes, self._relayout))
