"""The cases, a file per family."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from opdock.conformance.case import Case
from opdock.conformance.cases import fused, movement, pointwise, products, quantized, reductions
from opdock.errors import InputError
from opdock.plugin.discovery import registry


def all_cases() -> list[Case]:
    registry()  # plugins define operators
    return [case for family in (pointwise, reductions, products, quantized, movement, fused) for case in family.cases()]


def select(cases: Sequence[Case], patterns: Sequence[str]) -> list[Case]:
    """A pattern is a glob for an id, or for its first parts: `Conv`, `*/int8` or `Add/float32/17`."""
    chosen: set[Case] = set()
    for pattern in patterns:
        matches = {case for case in cases if fnmatchcase(case.id, pattern) or fnmatchcase(case.id, f"{pattern}/*")}
        if not matches:
            raise InputError(f"no case matches {pattern!r}; ids look like {cases[0].id}")
        chosen |= matches
    return [case for case in cases if case in chosen or not patterns]
