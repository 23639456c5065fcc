"""Chooses a routine for each layer by measurement, after SoftNeuro.

A few trial plans run every layer on each routine that it has, in its real place in the model. With the measured cost of
conversions, a search finds the fastest assignment, which is then checked for its error and raced against the default.
"""

from __future__ import annotations

import logging
from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import numpy as np

from opdock.errors import Error
from opdock.ir.dtypes import Array
from opdock.runtime.explanation import HOST
from opdock.runtime.model import Model
from opdock.tools.accuracy import relative_error
from opdock.tools.diff import TOLERANCES, Comparison
from opdock.tools.layers import Layer, Routine, find_layers, flows, record
from opdock.tools.observe import checked, observe, total_seconds, typical
from opdock.tools.probes import ConversionTimes, afresh
from opdock.tools.search import cheapest
from opdock.tools.timing import interleave, speedups

_ANY_KERNEL = "*"
_NOISE = 1.02  # a gain smaller than this is not worth leaving the default for
_ROUNDS = 7
_ERROR_PRICES = np.logspace(-2, 6, 33)

log = logging.getLogger("opdock")


@dataclass(frozen=True)
class Change:
    nodes: tuple[str, ...]
    op: str
    before: Routine
    after: Routine
    seconds_before: float
    seconds_after: float


@dataclass
class Tuning:
    """`model` is the tuned model if `kept`, else the default. Errors are the worst output's, against the reference."""

    model: Model = field(repr=False)
    layers: int
    routines: int
    max_error: float
    default_error: float
    within_budget: bool
    kept: bool = False
    changes: list[Change] = field(default_factory=list)
    error: float | None = None
    default_seconds: float | None = None
    seconds: float | None = None
    speedup: float | None = None


def tune(
    model: Model, feeds: Mapping[str, Any], max_error: float | None = None, runs: int = 9, seconds: float = 2.0
) -> Tuning:
    """`runs` times each trial, and `seconds` is the length of the final race.

    Without `max_error`, the budget is the precision's usual tolerance, or twice the default plan's error if greater.
    """
    tuner = _Tuner(model, feeds, runs)
    default_error = tuner.error_of(tuner.default)
    if max_error is None:
        max_error = max(TOLERANCES[model.targets[0].options.precision], 2 * default_error)
    tuner.time_routines()
    routines = sum(len(layer.seconds) for layer in tuner.layers)
    tuning = Tuning(tuner.default, len(tuner.layers), routines, max_error, default_error, default_error <= max_error)

    assignments = tuner.assignments()
    error_of = cache(lambda changes: tuner.error_of(tuner.build(changes)))
    found = bisect_left(assignments, True, key=lambda changes: error_of(changes) <= max_error)
    if found == len(assignments) or not assignments[found]:
        return tuning
    tuning.changes, tuning.error = list(assignments[found]), error_of(assignments[found])
    tuned = tuner.build(tuning.changes)
    tuning.default_seconds, tuning.seconds, ratios = tuner.race(tuned, seconds)
    tuning.speedup = float(np.median(ratios))
    if not tuning.within_budget or (tuning.speedup > _NOISE and np.percentile(ratios, 25) > 1):
        tuning.model, tuning.kept, tuning.within_budget = tuned, True, True
    return tuning


class _Tuner:
    def __init__(self, model: Model, feeds: Mapping[str, Any], runs: int) -> None:
        self.source, self.targets, self.feeds, self.runs = model.source, model.targets, checked(model, feeds), runs
        self.default = self._pinned({})
        self.reference = Comparison(self.default, feeds).run().reference
        self.layers = find_layers(observe(self.default, feeds))

    def _pinned(self, pins: Mapping[str, Mapping[str, str]]) -> Model:
        return Model(self.source, [afresh(target, pins.get(str(target.backend))) for target in self.targets])

    def build(self, changes: Sequence[Change]) -> Model:
        pins: dict[str, dict[str, str]] = {}
        for change in changes:
            pins.setdefault(change.after.backend, {}).update(dict.fromkeys(change.nodes, change.after.kernel))
        return self._pinned(pins)

    def error_of(self, model: Model) -> float:
        log.info("measuring the error of a plan")
        return relative_error(model.run(self.feeds), self.reference)

    def _trials(self) -> Iterator[dict[str, dict[str, str]]]:
        """The nth trial of a backend asks it for each layer's nth kernel."""
        for target in self.targets:
            table = target.options.kernels.by_op
            kernels = [[kernel.name for kernel in table.get(layer.op, ())] or [_ANY_KERNEL] for layer in self.layers]
            for n in range(target is self.targets[0], max(map(len, kernels), default=0)):
                pairs = zip(self.layers, kernels, strict=True)
                yield {
                    str(target.backend): {
                        label: names[n % len(names)] for layer, names in pairs for label in layer.labels
                    }
                }

    def time_routines(self) -> None:
        """Each trial alternates with the default plan, whose time shows how the machine's speed has drifted."""
        trials, baseline = [{}, *self._trials()], None
        for index, pins in enumerate(trials):
            log.info("trial plan %d of %d", index + 1, len(trials))
            try:
                trial = self._pinned(pins) if pins else self.default
                errors = self._step_errors(trial)
                pairs = [(observe(self.default, self.feeds), observe(trial, self.feeds)) for _ in range(self.runs)]
            except Error as error:
                log.warning("a trial plan failed, and its routines are left out: %s", error)
                continue
            default, tried = (typical(runs) for runs in zip(*pairs, strict=True))
            now = total_seconds(default) or 1.0
            baseline = baseline or now
            record(self.layers, tried, baseline / now, errors or [0.0] * len(tried))

    def _step_errors(self, model: Model) -> list[float]:
        if self.targets[0].options.precision == "exact":
            model.run(self.feeds)
            return []
        return [min(step.own.relative, 1) if step.own else 0 for step in Comparison(model, self.feeds).run().steps]

    def assignments(self) -> list[tuple[Change, ...]]:
        """From the fastest to the most accurate: each is the cheapest when error has a higher price."""
        times, pairs = self._costs()
        squares = [np.square(list(layer.errors.values())) for layer in self.layers]
        worst = sum(square.max() for square in squares)
        prices = _ERROR_PRICES * sum(time.max() for time in times) / worst if worst else ()
        found: dict[tuple[Change, ...], None] = {}
        for price in (0, *prices):
            choices = cheapest([time + price * square for time, square in zip(times, squares, strict=True)], pairs)
            found[tuple(_change(layer, n) for layer, n in zip(self.layers, choices, strict=True) if n)] = None
        return list(found)

    def _costs(self) -> tuple[list[Array], dict[tuple[int, int], Array]]:
        log.info("timing conversions")
        moved = list(flows(self.source, self.layers, self.feeds))
        largest = max((nbytes for _, _, nbytes in moved), default=0)
        conversions = {str(target.backend): ConversionTimes(target, largest) for target in self.targets}
        times = [np.array([np.median(samples) for samples in layer.seconds.values()]) for layer in self.layers]
        for time in times:
            time[0] /= _NOISE
        pairs = {}
        for sender, receiver, nbytes in moved:
            ends = (
                [Routine(HOST, "")] if end is None else list(self.layers[end].seconds) for end in (sender, receiver)
            )
            costs = _conversion_costs(conversions, nbytes, *ends)
            if sender is not None and receiver is not None:
                pairs[sender, receiver] = costs
            elif (inner := receiver if sender is None else sender) is not None:
                times[inner] += costs.ravel()
        return times, pairs

    def race(self, tuned: Model, seconds: float) -> tuple[float, float, Array]:
        """The default's time, the tuned model's, and the speed-up in each round."""
        models = {"the default": self.default, "the tuned plan": tuned}
        if any(seen.is_modelled for model in models.values() for seen in observe(model, self.feeds)):
            # The clock would time the simulator, not the device.
            default, ours = (
                [np.array([total_seconds(observe(model, self.feeds))]) for _ in range(_ROUNDS)]
                for model in models.values()
            )
        else:
            calls = {name: partial(model.run, self.feeds) for name, model in models.items()}
            default, ours = interleave(calls, _ROUNDS, seconds / (2 * _ROUNDS)).values()
        return (
            float(np.median(np.concatenate(default))),
            float(np.median(np.concatenate(ours))),
            speedups(ours, default),
        )


def _change(layer: Layer, choice: int) -> Change:
    before, after = (list(layer.seconds)[index] for index in (0, choice))
    times = (float(np.median(layer.seconds[routine])) for routine in (before, after))
    return Change(layer.labels, layer.op, before, after, *times)


def _conversion_costs(
    conversions: Mapping[str, ConversionTimes], nbytes: int, senders: Sequence[Routine], receivers: Sequence[Routine]
) -> Array:
    def leaving(routine: Routine) -> float:
        """Between backends a tensor is row-major and on the host."""
        times = conversions.get(routine.backend)
        return times.crossing(nbytes) + times.relayout(nbytes) * bool(routine.layout) if times else 0

    def cost(sender: Routine, receiver: Routine) -> float:
        if sender.backend != receiver.backend:
            return leaving(sender) + leaving(receiver)
        return conversions[sender.backend].relayout(nbytes) if sender.layout != receiver.layout else 0

    return np.array([[cost(sender, receiver) for receiver in receivers] for sender in senders])
