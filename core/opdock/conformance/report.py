"""The verdict on a run of the suite, as data and as JUnit XML."""

from __future__ import annotations

import shlex
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, get_args
from xml.etree import ElementTree

from opdock.conformance.check import Result, Status, Subject
from opdock.runtime.text import printable

STATUSES: tuple[Status, ...] = get_args(Status)


def command(subject: Subject, case_id: str) -> str:
    """The one line that runs a case again."""
    words = ["opdock", "conformance", "--backend", subject.backend]
    words += ["--precision", subject.precision] * (subject.precision != "exact")
    words += ["--overrides", ",".join(subject.overrides)] * bool(subject.overrides)
    return shlex.join([*words, "--only", case_id])


def held_to(claims: Collection[str], result: Result) -> Result:
    if result.status == "declined" and result.id in claims:
        return replace(result, status="failed", reason=f"it is on the list of claims, but is declined: {result.reason}")
    return result


@dataclass(frozen=True)
class Report:
    subject: Subject
    results: Sequence[Result]
    at_least: int = 1

    def having(self, status: Status) -> list[Result]:
        return [result for result in self.results if result.status == status]

    @property
    def shortfall(self) -> str | None:
        """Why too little was claimed, if it was."""
        claimed = len(self.results) - len(self.having("declined"))
        if not claimed:
            return f"{self.subject.backend} claims nothing: it declined all {len(self.results)} cases"
        return f"only {claimed} cases are claimed, not {self.at_least}" if claimed < self.at_least else None

    @property
    def ok(self) -> bool:
        return not (self.having("failed") or self.shortfall)

    def by_subject(self) -> dict[str, list[Result]]:
        groups: defaultdict[str, list[Result]] = defaultdict(list)
        for result in self.results:
            groups[result.id.partition("/")[0]].append(result)
        return dict(sorted(groups.items()))

    def as_json(self) -> dict[str, Any]:
        counts = Counter(result.status for result in self.results)
        cases = [
            asdict(result) | ({"command": command(self.subject, result.id)} if result.status == "failed" else {})
            for result in self.results
        ]
        verdict = {"ok": self.ok, "shortfall": self.shortfall}
        return asdict(self.subject) | {status: counts[status] for status in STATUSES} | verdict | {"cases": cases}

    def as_junit(self) -> bytes:
        """A declined case is a skipped test, and a shortfall is one more failed test."""
        results = [*self.results, *([Result("suite/coverage", "failed", self.shortfall)] if self.shortfall else [])]
        counts = Counter(result.status for result in results)
        root = ElementTree.Element("testsuites")
        totals = {"tests": len(results), "failures": counts["failed"], "skipped": counts["declined"], "errors": 0}
        suite = ElementTree.SubElement(root, "testsuite", {name: str(count) for name, count in totals.items()})
        suite.set("name", f"opdock conformance: {self.subject.backend}")
        for index, result in enumerate(results):
            group = result.id.partition("/")[0]
            test = ElementTree.SubElement(
                suite, "testcase", classname=group, name=result.id, time=f"{result.seconds:.3f}"
            )
            if result.status != "passed":
                tag = "failure" if result.status == "failed" else "skipped"
                outcome = ElementTree.SubElement(test, tag, message=printable(result.reason))
                if result.status == "failed" and index < len(self.results):
                    outcome.text = printable(f"{result.traceback}{command(self.subject, result.id)}")
        xml: bytes = ElementTree.tostring(root, "utf-8", xml_declaration=True)
        return xml
