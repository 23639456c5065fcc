"""Numbers, names and tables as plain text."""

from collections.abc import Iterable, Sequence


def printable(text: str) -> str:
    """Spells out control characters, with which a name in a model could drive a terminal."""
    return "".join(char if char.isprintable() or char == "\n" else ascii(char)[1:-1] for char in text)


def format_bytes(count: float) -> str:
    return _scaled(count, ("B", "kB", "MB", "GB", "TB"))


def format_seconds(seconds: float) -> str:
    return _scaled(seconds * 1e6, ("us", "ms", "s"))


def format_count(count: float) -> str:
    return _scaled(count, ("", "k", "M", "G", "T")).strip()


def _scaled(value: float, units: Sequence[str]) -> str:
    power = sum(value >= 999.5 * 1000**step for step in range(len(units) - 1))
    return f"{value / 1000**power:.3g} {units[power]}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def some(names: Iterable[str], shown: int = 1) -> str:
    """The first few, and how many more there are."""
    distinct = list(dict.fromkeys(names))
    return ", ".join(distinct[:shown]) + (f" (+{len(distinct) - shown})" if distinct[shown:] else "")


def columns(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> list[str]:
    """Aligned lines, less any empty column. A header that starts with `>` aligns its column to the right."""
    aligned = []
    for header, *cells in zip(headers, *([str(cell) for cell in row] for row in rows), strict=True):
        if any(cells):
            texts, justify = [header.lstrip(">"), *cells], str.rjust if header.startswith(">") else str.ljust
            width = max(map(len, texts))
            aligned.append([justify(text, width) for text in texts])
    return ["  ".join(line).rstrip() for line in zip(*aligned, strict=True)]
