"""Runs cases in a child process, so that a crash or a hang fails one case and the rest still run."""

from __future__ import annotations

import faulthandler
import logging
import multiprocessing
import os
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection

from opdock.conformance.cases import all_cases
from opdock.conformance.check import Result, Subject, run_case

MAX_CRASHES = 10
_log = logging.getLogger("opdock")


def _serve(pipe: Connection, subject: Subject, ids: Sequence[str]) -> None:
    faulthandler.enable()
    os.dup2(2, 1)  # what a kernel prints must not end up in a JSON report
    cases = {case.id: case for case in all_cases()}
    subject.open()
    pipe.send(None)
    for case_id in ids:
        pipe.send(run_case(cases[case_id], subject))


def _until_crash(subject: Subject, ids: Sequence[str], timeout: float) -> Iterator[Result]:
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe(duplex=False)
    child = context.Process(target=_serve, args=(theirs, subject, ids))
    child.start()
    theirs.close()
    case_id = ids[0]
    try:
        ours.recv()  # the time that it takes to start is not the first case's
        for case_id in ids:
            if not ours.poll(timeout):
                yield Result(case_id, "failed", f"it did not finish in {timeout:g} s", timeout)
                return
            yield ours.recv()
        child.join(timeout)
    except EOFError:
        child.join()
        yield Result(case_id, "failed", f"it ended the process, with the exit code {child.exitcode}")
    finally:
        child.kill()
        child.join()
        ours.close()


def run_isolated(subject: Subject, ids: Sequence[str], timeout: float) -> list[Result]:
    results: list[Result] = []
    for _ in range(MAX_CRASHES):
        if len(results) < len(ids):
            for result in _until_crash(subject, ids[len(results) :], timeout):
                results.append(result)
                _log.info("%d of %d cases: %s", len(results), len(ids), result.id)
    given_up = f"it was not run, after {MAX_CRASHES} cases had crashed or hung"
    return results + [Result(case_id, "failed", given_up) for case_id in ids[len(results) :]]
