"""One run of a model's real plan, step by step."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from opdock.ir.spec import TensorSpec
from opdock.plugin.buffer import HostBuffer
from opdock.plugin.program import StepTrace
from opdock.runtime.explanation import PlannedStep
from opdock.runtime.model import Model
from opdock.runtime.pipeline import BoundPipeline
from opdock.runtime.runner import Plan


@dataclass(frozen=True)
class Observation:
    step: PlannedStep
    trace: StepTrace
    outputs: tuple[TensorSpec, ...] = ()

    @property
    def is_modelled(self) -> bool:
        """Whether its time comes from a simulator's cycles, not from a clock."""
        return "cycles" in self.trace.counters


class _Observer:
    def __init__(self, capture: bool) -> None:
        self.capture = capture
        self.observations: list[Observation] = []
        self.on_host: list[PlannedStep] = []
        self.launch_ended = 0.0

    def launch(self, plan: Plan, bound: BoundPipeline, inputs: Sequence[Any]) -> list[Any]:
        self.account_for_host()
        results = [np.empty(spec.shape, spec.dtype) for spec in bound.outputs]
        traces: list[list[StepTrace]] = []
        arrays = [*(inputs[position] for position in plan.fed), *results]
        bound.run(list(map(HostBuffer, arrays)), traces=traces, capture=self.capture)
        for section, traced in zip(plan.pipeline.sections, traces, strict=True):
            for info, trace in zip(section.program.steps, traced, strict=True):
                outputs = tuple(replace(spec, shape=bound.sizes.shape(spec.shape)) for spec in info.outputs)
                self.observations.append(
                    Observation(PlannedStep.of(section.backend, info, bound.sizes), trace, outputs)
                )
        self.on_host = list(map(PlannedStep.on_host, plan.on_host))
        self.launch_ended = time.perf_counter()
        return results

    def account_for_host(self) -> None:
        """The nodes that ran between two plans share the time between them."""
        seconds = time.perf_counter() - self.launch_ended
        self.observations += (Observation(step, StepTrace(0, seconds / len(self.on_host))) for step in self.on_host)


def checked(model: Model, feeds: Mapping[str, Any]) -> dict[str, Any]:
    """The feeds as the model takes them: arrays of its own types."""
    runner, inputs = model.prepare(feeds)
    return {spec.name: item for spec, item in zip(runner.source.inputs, inputs, strict=True)}


def observe(model: Model, feeds: Mapping[str, Any], *, capture: bool = False) -> list[Observation]:
    runner, inputs = model.prepare(feeds)
    observer = _Observer(capture)
    runner.run(inputs, observer.launch)
    observer.account_for_host()
    return observer.observations


def typical(runs: Sequence[Sequence[Observation]]) -> list[Observation]:
    """The last run, with each step's median time. Runs in which data chose other steps are left out."""
    alike = [run for run in runs if len(run) == len(runs[-1])]
    medians = np.median([[seen.trace.seconds for seen in run] for run in alike], axis=0).tolist()
    return [replace(seen, trace=replace(seen.trace, seconds=s)) for seen, s in zip(runs[-1], medians, strict=True)]


def total_seconds(run: Sequence[Observation]) -> float:
    return sum(seen.trace.seconds for seen in run)
