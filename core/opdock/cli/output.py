"""Reports go to standard output, and all else to standard error. Names from a model are never markup."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from opdock.runtime.text import printable
from opdock.tools.jsonable import to_json

EXIT_FAULT = 1
EXIT_ERROR = 2
_PIPE_WIDTH = 200
_SECONDS_BETWEEN_PROGRESS_LINES = 3


def say(text: str = "", style: str = "") -> None:
    Console().print(Text(printable(text), style), soft_wrap=True)


def note(text: str, style: str = "") -> None:
    Console(stderr=True).print(Text(printable(text), style), soft_wrap=True)


def print_json(report: Any) -> None:
    print(to_json(report))


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """A header that starts with `>` aligns its column to the right."""
    columns = (
        Column(header.lstrip(">"), justify="right" if header.startswith(">") else "left", overflow="fold")
        for header in headers
    )
    table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for row in rows:
        table.add_row(*(Text(printable(str(cell))) for cell in row))
    Console(width=None if Console().is_terminal else _PIPE_WIDTH).print(table)


class _Progress(logging.Handler):
    def __init__(self, show: Callable[[Text], None] | None) -> None:
        super().__init__()
        self.show, self.last_line = show, time.monotonic()

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.WARNING:
            note(f"warning: {record.getMessage()}", style="yellow")
        elif self.show:
            self.show(Text(printable(record.getMessage())))
        elif time.monotonic() - self.last_line > _SECONDS_BETWEEN_PROGRESS_LINES:
            self.last_line = time.monotonic()
            note(record.getMessage())


@contextmanager
def progress(message: str) -> Iterator[None]:
    """Shows what the "opdock" logger reports: beside a spinner on a terminal, else as a line every few seconds."""
    console, logger = Console(stderr=True), logging.getLogger("opdock")
    with console.status(Text(printable(message))) if console.is_terminal else nullcontext() as status:
        handler, level = _Progress(status.update if status else None), logger.level
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)
        try:
            yield
        finally:
            logger.removeHandler(handler)
            logger.setLevel(level)
