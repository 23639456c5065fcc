"""The support table, from recorded runs: `python -m opdock.conformance.support TITLE=CLAIMS ... > support.md`."""

import argparse
import re
import shlex
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from opdock.conformance.case import Case
from opdock.conformance.cases import all_cases
from opdock.conformance.cases.pointwise import EVERY_TYPE
from opdock.conformance.claims import read_claims
from opdock.errors import Error
from opdock.ir.dtypes import BOOL, DType

_PAGE = """# Operator support

Each cell lists the types in which the backend passes the [conformance suite](conformance.md) with its own kernels, \
whole or decomposed. A `~` marks a type in which it declines some of the cases. `cpu` also runs what it declines here, \
by the operator's NumPy definition. Rows in lower case are fused graphs and parts of the contract.

A type is that of the first input, or of the quantised tensor. Only types in the `tested` column have cases.

{table}

This page is generated from the recorded results:

```sh
python -m opdock.conformance.support {arguments}
```"""


def _short(dtype: DType) -> str:
    return "bool" if dtype == BOOL else re.sub("loat|nt|(?<=u)i", "", dtype.name)


def support_table(cases: Sequence[Case], passed: Mapping[str, Collection[str]]) -> str:
    """Markdown, with a row for each subject and a column for each set of passed ids."""
    ids: defaultdict[str, defaultdict[DType, set[str]]] = defaultdict(lambda: defaultdict(set))
    for case in cases:
        ids[case.subject][case.dtype].add(case.id)

    def cell(by_type: Mapping[DType, set[str]], claims: Collection[str]) -> str:
        claimed = [dtype for dtype in EVERY_TYPE if not by_type.get(dtype, set()).isdisjoint(claims)]
        return " ".join(_short(dtype) + "~" * bool(by_type[dtype].difference(claims)) for dtype in claimed)

    columns = {"tested": {case.id for case in cases}, **passed}
    rows = [["operator", *columns], ["---"] * (len(columns) + 1), ["cases", *(f"{len(c):,}" for c in columns.values())]]
    for subject in sorted(ids):
        tested, *cells = (cell(ids[subject], claims) for claims in columns.values())
        rows.append([subject, tested, *("all" if text == tested and " " in text else text for text in cells)])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("columns", nargs="+", metavar="TITLE=CLAIMS")
    columns, cases = parser.parse_args().columns, all_cases()
    known, pairs = {case.id for case in cases}, (column.rpartition("=") for column in columns)
    try:
        passed = {title or path: read_claims(Path(path), known) for title, _, path in pairs}
    except Error as error:
        parser.error(str(error))
    print(_PAGE.format(table=support_table(cases, passed), arguments=shlex.join(columns)))


if __name__ == "__main__":
    main()
