"""The cases, a file per family."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from opdock.conformance.case import Case
from opdock.conformance.cases import (
    composites,
    fused,
    launches,
    movement,
    pointwise,
    products,
    quantized,
    reductions,
    runtime,
)
from opdock.errors import InputError
from opdock.plugin.discovery import registry


def all_cases() -> list[Case]:
    registry()  # plugins define operators
    families = (pointwise, reductions, products, quantized, movement, composites, fused, launches, runtime)
    return [case for family in families for case in family.cases()]


def select(cases: Sequence[Case], patterns: Sequence[str]) -> list[Case]:
    """A pattern is a glob for an id, or for its first parts: `Conv`, `*/int8` or `Add/float32/17`."""
    chosen: set[Case] = set()
    for pattern in patterns:
        matches = {case for case in cases if fnmatchcase(case.id, pattern) or fnmatchcase(case.id, f"{pattern}/*")}
        if not matches:
            raise InputError(f"no case matches {pattern!r}; ids look like {cases[0].id}")
        chosen |= matches
    return [case for case in cases if case in chosen or not patterns]
