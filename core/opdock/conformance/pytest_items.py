"""pytest's nodes for the suite: one test for each case, and one that fails a backend which claims nothing."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import pytest

from opdock.conformance.case import Case
from opdock.conformance.cases import all_cases
from opdock.conformance.check import Subject, run_case
from opdock.conformance.claims import read_claims
from opdock.conformance.report import command, held_to
from opdock.errors import Error


class Suite(pytest.Collector):
    def __init__(self, *, backend: str, precision: Any, overrides: str, claims: Path | None, **node: Any) -> None:
        super().__init__(**node)
        self.cases = all_cases()
        try:
            self.subject = Subject.of(backend, precision or "exact", overrides or None)
            self.claims = read_claims(claims, {case.id for case in self.cases}) if claims else set()
        except Error as error:
            raise pytest.UsageError(str(error)) from error

    def collect(self) -> Iterator[pytest.Item]:
        for case in self.cases:
            yield pytest.Function.from_parent(self, name=case.id, callobj=partial(self.check, case))
        yield pytest.Function.from_parent(self, name="claims-something", callobj=self.check_coverage)

    def check(self, case: Case) -> None:
        result = held_to(self.claims, run_case(case, self.subject))
        if result.status == "declined":
            pytest.skip(f"declined: {result.reason}")
        if result.status == "failed":
            pytest.fail(f"{result.reason}\n{result.traceback}{command(self.subject, case.id)}", pytrace=False)

    def check_coverage(self) -> None:
        """It runs cases itself, so that it holds under `-k` and in parallel runs."""
        if all(run_case(case, self.subject).status == "declined" for case in self.cases):
            pytest.fail(f"{self.subject.backend} claims nothing", pytrace=False)
