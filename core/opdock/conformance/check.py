"""Runs one case on one backend, and judges it."""

from __future__ import annotations

import time
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, TypeAlias

import numpy as np

from opdock.conformance.bounds import Bounds
from opdock.conformance.case import Case, GraphCase
from opdock.conformance.harness import Declined, Run, Violation, Watched, expect
from opdock.conformance.reference import allowed_results, typed_graph
from opdock.errors import Error, InputError, UnsupportedError
from opdock.graph.decompose import decompose
from opdock.graph.patterns import recognise
from opdock.ir.dtypes import Array
from opdock.ir.graph import Graph
from opdock.plugin.backend import Precision
from opdock.runtime.runner import Runner
from opdock.runtime.target import Target, choose_targets

Status: TypeAlias = Literal["passed", "declined", "failed"]


@dataclass(frozen=True)
class Subject:
    """The backend under test, with the options that a user would give it."""

    backend: str
    precision: Precision = "exact"
    overrides: tuple[str, ...] = ()

    @classmethod
    def of(cls, backend: str, precision: Precision = "exact", overrides: str | None = None) -> Subject:
        """Opens the backend, so that a missing one is an error before any case runs."""
        targets = choose_targets(backend, precision, overrides=overrides)
        if len(targets) > 1 or not backend.strip(", "):
            raise InputError(f"the suite tests one backend with fallback off, so name just one, not {backend!r}")
        return cls(str(targets[0].backend), precision, targets[0].overrides)

    def open(self) -> Target:
        return choose_targets(self.backend, self.precision, overrides=self.overrides)[0]


@dataclass(frozen=True, eq=False)
class ContractCase(Case):
    """`check` raises `Violation` or `Declined`, or returns."""

    check: Callable[[Subject, Case], None]


@dataclass(frozen=True)
class Result:
    id: str
    status: Status
    reason: str = ""
    seconds: float = 0.0
    traceback: str = ""


def run_case(case: Case, subject: Subject) -> Result:
    start = time.perf_counter()
    status: Status = "passed"
    reason = stack = ""
    try:
        if isinstance(case, ContractCase):
            case.check(subject, case)
        else:
            assert isinstance(case, GraphCase)
            check_graph(subject, case)
    except Declined as declined:
        status, reason = "declined", str(declined)
    except Violation as violation:
        status, reason = "failed", str(violation)
    except (Exception, SystemExit) as error:
        status, reason, stack = "failed", f"it raised {type(error).__name__}: {error}", traceback.format_exc()
    return Result(case.id, status, reason, time.perf_counter() - start, stack)


def check_graph(subject: Subject, case: GraphCase) -> list[Run]:
    """Tries the backend's choice of kernels, and then each kernel passed over. Returns the first try's launches."""
    watched = _check_with(subject, case, None)
    for kernel in sorted(watched.passed_over):
        try:
            _check_with(subject, case, kernel)
        except Violation as violation:
            raise Violation(f"with the kernel {kernel!r} pinned, {violation}") from violation
    return watched.runs


def _check_with(subject: Subject, case: GraphCase, pinned: str | None) -> Watched:
    tested, (source, runs) = subject.open(), case.instances()
    watched = Watched(tested.backend, misaligned=case.seed % 2 == 1)
    kernels = tested.options.kernels.pinned({node.label: pinned for node in source.nodes if pinned})
    target = Target(watched, replace(tested.options, kernels=kernels))
    runner = Runner(source, [target])
    for inputs in runs + runs[: len(runs) > 1]:  # later sizes must not have disturbed the first
        graph = typed_graph(source, inputs)
        if not any(case.sizes):  # then the runner would plan this very graph, twice, only to be refused
            _decline_if_refused(graph, target)
        try:
            results = runner.run(inputs)
        except UnsupportedError:
            _decline_if_refused(graph, target)
            raise
        except Error as error:
            if case.raises and source.nodes[-1].label in str(error):
                continue
            raise
        expect(not case.raises, "it ran, though it must raise an opdock.Error that names the node")
        for index, bounds in enumerate(allowed_results(graph, inputs, subject.precision)):
            compare(results[index], bounds, f"output {index}", inputs)
    if not watched.runs and not case.raises:
        raise Declined("the core leaves it no work")
    return watched


def _decline_if_refused(graph: Graph, target: Target) -> None:
    """Only a refusal declines a case. Taking a node and then giving up on it would keep it from the next backend."""
    for node, candidates in decompose(recognise(graph), [target]).candidates.items():
        if not candidates:
            raise Declined(target.refusal(node))


def compare(result: Array, bounds: Bounds, label: str, inputs: Sequence[Array] = ()) -> None:
    expect(result.shape == bounds.low.shape, f"{label} has the shape {result.shape}, not {bounds.low.shape}")
    with np.errstate(all="ignore"):
        wrong = np.argwhere(bounds.excludes(result))
    if len(wrong):
        place = tuple(wrong[0].tolist())
        low, high = bounds.low[place].item(), bounds.high[place].item()
        allowed = f"between {low} and {high}" if low < high else str(low)
        given = ", ".join(str(array[place].item()) for array in inputs if array.shape == result.shape)
        raise Violation(
            f"{len(wrong)} of {result.size} elements of {label} are wrong; at {list(place)} it has "
            f"{result[place].item()}, not {allowed}" + (f" (the inputs there: {given})" if given else "")
        )
