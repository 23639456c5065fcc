"""Where a run's time goes."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from opdock.runtime.explanation import PlannedStep
from opdock.runtime.model import Model
from opdock.runtime.text import counted, format_bytes, format_count, format_seconds, some
from opdock.tools.observe import observe, typical

# A unit of a device, what it did, and its start and length in seconds.
Span: TypeAlias = tuple[str, str, float, float]

log = logging.getLogger("opdock")


@dataclass(frozen=True)
class TimedStep:
    index: int
    step: PlannedStep
    start: float
    seconds: float
    counters: Mapping[str, float]


@dataclass(frozen=True)
class Profile:
    runs: int
    seconds: float  # the sum of the steps
    latency: float  # of an ordinary call, by the clock
    cycles: int | None  # on simulated devices, whose steps have modelled times
    steps: list[TimedStep]
    spans: list[Span] = field(repr=False)

    def share(self, seconds: float) -> float:
        return seconds / self.seconds if self.seconds else 0.0

    def slowest_first(self) -> list[TimedStep]:
        return sorted(self.steps, key=lambda timed: -timed.seconds)

    def summary(self) -> str:
        steps = f"{counted(len(self.steps), 'step')} in {format_seconds(self.seconds)}"
        call = format_seconds(self.latency)
        if self.cycles is None:
            return f"{steps} (medians of {counted(self.runs, 'run')}). An ordinary call takes {call}."
        return f"{steps}, with {self.cycles:,} modelled cycles. Simulating a call takes {call}."

    def table(self, steps: Sequence[TimedStep], nodes: int) -> tuple[list[str], list[list[object]]]:
        """Headers and rows, naming a few of each step's nodes. A header that starts with `>` is a number's."""
        table: dict[str, Callable[[TimedStep], object]] = {
            ">step": lambda timed: timed.index,
            "backend": lambda timed: timed.step.backend,
            "operator": lambda timed: timed.step.title,
            "kernel": lambda timed: timed.step.routine,
            ">time": lambda timed: format_seconds(timed.seconds),
            ">share": lambda timed: f"{self.share(timed.seconds):.1%}",
            ">operations": lambda timed: format_count(timed.step.operations or 0),
            ">bytes": lambda timed: format_bytes(timed.step.nbytes or 0),
            ">op/s": lambda timed: format_count((timed.step.operations or 0) / timed.seconds) if timed.seconds else "",
        }
        if self.cycles is not None:
            table[">cycles"] = lambda timed: f"{timed.counters['cycles']:,.0f}" if "cycles" in timed.counters else ""
            table["busiest unit"] = _busiest_unit
        table["nodes"] = lambda timed: some(timed.step.sources, nodes)
        return list(table), [[cell(timed) for cell in table.values()] for timed in steps]

    def trace_events(self) -> dict[str, Any]:
        """The Trace Event Format, which Perfetto and chrome://tracing open. Its unit is the microsecond."""
        slices = [
            (timed.step.backend, timed.step.title, timed.start, timed.seconds, _details(timed)) for timed in self.steps
        ]
        slices += [(*span, {}) for span in self.spans]
        tracks = {name: number for number, name in enumerate(dict.fromkeys(item[0] for item in slices), 1)}
        events: list[dict[str, Any]] = [{"ph": "M", "name": "process_name", "args": {"name": "opdock"}}]
        events += (
            {"ph": "M", "name": "thread_name", "tid": tid, "args": {"name": name}} for name, tid in tracks.items()
        )
        for track, name, start, seconds, details in slices:
            begin, end = round(start * 1e9), round((start + seconds) * 1e9)  # rounded alike, neighbours never overlap
            times = {"ts": begin / 1e3, "dur": (end - begin) / 1e3}
            events.append({"ph": "X", "name": name, "tid": tracks[track], **times, "args": details})
        for timed in self.steps:
            peaks = {name: value for name, value in timed.counters.items() if name.startswith("peak:")}
            events += (
                {"ph": "C", "name": name, "ts": timed.start * 1e6, "args": {"share": value}}
                for name, value in peaks.items()
            )
        return {"traceEvents": [event | {"pid": 1} for event in events], "displayTimeUnit": "ns"}


def _busiest_unit(timed: TimedStep) -> str:
    units = [(share, key.removeprefix("busy:")) for key, share in timed.counters.items() if key.startswith("busy:")]
    return "{1} {0:.0%}".format(*max(units)) if units else ""


def _details(timed: TimedStep) -> dict[str, Any]:
    return {"step": timed.index, **vars(timed.step), **timed.counters}


def profile(model: Model, feeds: Mapping[str, Any], runs: int = 10) -> Profile:
    """Each step's median over `runs`, end to end. A run on a simulated device always takes the same cycles."""
    log.info("warming up")
    if all(seen.is_modelled for seen in observe(model, feeds)):
        runs = 1
    observed, latencies = [], []
    for index in range(runs):
        log.info("run %d of %d", index + 1, runs)
        observed.append(observe(model, feeds))
        began = time.perf_counter()
        model.run(feeds)
        latencies.append(time.perf_counter() - began)
    steps: list[TimedStep] = []
    spans: list[Span] = []
    start = 0.0
    for seen in typical(observed):
        steps.append(TimedStep(len(steps), seen.step, start, seen.trace.seconds, seen.trace.counters))
        spans += ((unit, name, at - seen.trace.start + start, length) for unit, name, at, length in seen.trace.spans)
        start += seen.trace.seconds
    cycles = [timed.counters["cycles"] for timed in steps if "cycles" in timed.counters]
    return Profile(runs, start, float(np.median(latencies)), round(sum(cycles)) if cycles else None, steps, spans)
