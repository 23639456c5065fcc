"""`opdock conformance`."""

from __future__ import annotations

from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from opdock.cli.options import AsJson, Overrides
from opdock.cli.output import EXIT_FAULT, note, print_json, print_table, progress, say
from opdock.errors import InputError
from opdock.runtime.files import replacing

if TYPE_CHECKING:
    from opdock.conformance.report import Report

_FILE = "FILE"


def conformance(
    backend: Annotated[str, typer.Option("--backend", "-b", metavar="NAME", help="A name, or `name:device`.")],
    precision: Annotated[
        Literal["exact", "fast"], typer.Option("--precision", "-p", help="`fast` allows 16-bit products.")
    ] = "exact",
    overrides: Overrides = None,
    only: Annotated[
        list[str] | None,
        typer.Option(metavar="PATTERN", help="Cases to run, such as `Conv`, `*/int8` or `Add/float32/17`. Repeatable."),
    ] = None,
    claims: Annotated[
        Path | None, typer.Option(metavar=_FILE, help="A committed list of cases that must not be declined.")
    ] = None,
    record: Annotated[Path | None, typer.Option(metavar=_FILE, help="Write that list, if the run succeeds.")] = None,
    at_least: Annotated[int, typer.Option(min=1, help="Fail if fewer cases than this are claimed.")] = 1,
    junit: Annotated[Path | None, typer.Option(metavar=_FILE, help="Write the results as JUnit XML.")] = None,
    timeout: Annotated[int, typer.Option(min=1, max=86400, help="Seconds after which a case counts as hung.")] = 120,
    as_json: AsJson = False,
) -> None:
    """Test a backend against float64 references, with fallback off.

    It fails if a claimed case is wrong, if nothing is claimed, or if a case listed in `--claims` is declined.
    """
    from opdock.conformance.cases import all_cases, select
    from opdock.conformance.check import Subject
    from opdock.conformance.claims import read_claims, write_claims
    from opdock.conformance.report import Report, held_to
    from opdock.conformance.worker import run_isolated

    if record and only:
        raise InputError("--record needs a run of every case, or it would drop claims; leave out --only")
    _check_destinations(claims, record, junit)
    with progress(f"testing {backend}"):
        subject, cases = Subject.of(backend, precision, overrides), all_cases()
        claimed = read_claims(claims, {case.id for case in cases}) if claims else set()
        results = run_isolated(subject, [case.id for case in select(cases, only or ())], timeout)
    report = Report(subject, [held_to(claimed, result) for result in results], at_least)
    if as_json:
        print_json(report.as_json())
    else:
        _print_report(report)
    if junit:
        with replacing(junit) as file:
            file.write(report.as_junit())
    if not report.ok:
        if record:
            note(f"{record} was not written, because the run failed")
        raise typer.Exit(EXIT_FAULT)
    if record:
        write_claims(record, [result.id for result in report.having("passed")])


def _check_destinations(claims: Path | None, record: Path | None, junit: Path | None) -> None:
    if junit and junit.resolve() in {path.resolve() for path in (claims, record) if path}:
        raise InputError(f"{junit} is the list of claims, so the JUnit report will not overwrite it")
    for path in filter(None, (record, junit)):
        if path.is_dir() or not path.resolve().parent.is_dir():
            raise InputError(f"cannot write {path}: it is a folder, or its folder does not exist")


def _print_report(report: Report) -> None:
    from opdock.conformance.report import STATUSES, command

    rows = []
    for name, results in report.by_subject().items():
        counts = Counter(result.status for result in results)
        reasons = Counter(result.reason for result in results if result.status == "declined")
        rows.append(
            [name, *(counts[status] or "" for status in STATUSES), max(reasons, key=reasons.__getitem__, default="")]
        )
    print_table(["", *(f">{status}" for status in STATUSES), "mostly declined because"], rows)
    for result in report.having("failed"):
        say(f"\nFAILED {result.id}: {result.reason}", "red")
        if len(report.results) == 1 and result.traceback:
            say(result.traceback)
        say(f"  {command(report.subject, result.id)}")
    if report.shortfall:
        say(f"\nFAILED: {report.shortfall}", "red")
    totals = ", ".join(f"{len(report.having(status))} {status}" for status in STATUSES)
    seconds = sum(result.seconds for result in report.results)
    say(f"\n{report.subject.backend}: {totals} in {seconds:.1f} s", "green" if report.ok else "red")
