"""Latency and throughput of several runtimes on one model."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from opdock.errors import BackendError, UnsupportedError
from opdock.runtime.model import Model
from opdock.tools.accuracy import relative_error
from opdock.tools.observe import checked, observe, total_seconds
from opdock.tools.timing import interleave, speedups

ONNX_RUNTIME = "onnxruntime"
_ROUNDS = 7

log = logging.getLogger("opdock")

Runnable = Callable[[Mapping[str, Any]], Mapping[str, Any]]


@dataclass
class Result:
    """Times are in seconds. `speedup` and `error` are against ONNX Runtime if it ran, else the first contender."""

    name: str
    problem: str | None = None
    calls: int = 0
    p50: float | None = None
    p90: float | None = None
    p99: float | None = None
    runs_per_second: float | None = None
    speedup: float | None = None
    error: float | None = None
    modelled: float | None = None  # with a simulated device's time in place of the simulator's


def bench(
    loaders: Mapping[str, Callable[[], Model | Runnable]],
    feeds_for: Callable[[Model], Mapping[str, Any]],
    seconds: float = 2.0,
) -> list[Result]:
    """Calls each contender for about `seconds`, in rounds. One that cannot run the model has a `problem`."""
    results = {name: Result(name) for name in loaders}
    feeds: Mapping[str, Any] | None = None
    calls, outputs = {}, {}
    for name, load in loaders.items():
        log.info("loading the model on %s", name)
        try:
            loaded = load()
            if isinstance(loaded, Model):
                feeds = checked(loaded, feeds_for(loaded)) if feeds is None else feeds
                run = observe(loaded, feeds)
                results[name].modelled = total_seconds(run) if any(seen.is_modelled for seen in run) else None
            if feeds is not None:
                call = partial(loaded.run if isinstance(loaded, Model) else loaded, feeds)
                outputs[name], calls[name] = call(), call
        except (BackendError, UnsupportedError) as error:
            results[name].problem = str(error)
    times = interleave(calls, _ROUNDS, seconds / _ROUNDS)
    baseline = baseline_of(times)
    for name, rounds in times.items():
        result, samples = results[name], np.concatenate(rounds)
        result.calls, result.runs_per_second = len(samples), 1 / float(samples.mean())
        result.p50, result.p90, result.p99 = np.percentile(samples, [50, 90, 99]).tolist()
        result.speedup = float(np.median(speedups(rounds, times[baseline])))
        result.error = relative_error(outputs[name], outputs[baseline])
    return list(results.values())


def baseline_of(names: Collection[str]) -> str:
    return ONNX_RUNTIME if ONNX_RUNTIME in names else next(iter(names), "")


def load_onnx_runtime(path: Path, threads: int | None) -> Runnable:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads or 0, 4
    session = _reporting(onnxruntime.InferenceSession, path, options, ["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return lambda feeds: dict(zip(names, _reporting(session.run, None, feeds), strict=True))


def _reporting(function: Callable[..., Any], *arguments: Any) -> Any:
    """ONNX Runtime's errors share no base class."""
    try:
        return function(*arguments)
    except Exception as error:
        raise BackendError(str(error)) from error
