"""The author's committed list of cases that pass. A line is `subject/dtype` and then its variants."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from pathlib import Path

from opdock.errors import InputError
from opdock.runtime.files import replacing

_HEADER = "# The conformance cases that must pass. `opdock conformance --record` writes this file."


def read_claims(path: Path, known: Collection[str]) -> set[str]:
    try:
        text = path.read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise InputError(f"cannot read the claims in {path}: {error}") from error
    claims: set[str] = set()
    for number, line in enumerate(text.splitlines(), 1):
        if words := line.partition("#")[0].split():
            ids = {f"{words[0]}/{variant}" for variant in words[1:]} or {words[0]}
            if unknown := ids.difference(known):
                raise InputError(f"line {number} of {path} claims {min(unknown)}, but there is no such case")
            claims |= ids
    if not claims:
        raise InputError(f"{path} claims no case; write it with --record")
    return claims


def write_claims(path: Path, ids: Iterable[str]) -> None:
    variants: defaultdict[str, list[str]] = defaultdict(list)
    for case_id in ids:
        group, _, variant = case_id.rpartition("/")
        variants[group].append(variant)
    lines = [_HEADER, *(" ".join([group, *variants[group]]) for group in sorted(variants))]
    with replacing(path) as file:
        file.write("".join(f"{line}\n" for line in lines).encode())
