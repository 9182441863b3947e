"""What commands show. Users' text is never read as markup or as control codes."""

import logging
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn
from rich.table import Table
from rich.text import Text

from fl_app.log import console_line, facts, log, printable

_QUIET_SECONDS = 10  # between lines of progress where there is no terminal for a bar


def say(text: str) -> None:
    """Print one line."""
    print(printable(text))


def show_table(rows: Iterable[Sequence[object]], header: Sequence[str] = ()) -> None:
    """Print rows in aligned columns."""
    table = Table(show_header=bool(header), box=None, pad_edge=False)
    cells = [[Text(printable(str(cell))) for cell in row] for row in rows]
    for name in header or [""] * len(cells[0]):
        table.add_column(Text(printable(name)), overflow="fold")
    for row in cells:
        table.add_row(*row)
    console = Console()
    if not console.is_terminal:
        console.width = 1000  # a file or a pipe has no width to fold at
    for line in console.render_lines(table, pad=False):
        print("".join(piece.text for piece in line).rstrip())


@contextmanager
def progress() -> Iterator[None]:
    """Show the package's log on standard error, with counted steps as a bar."""
    console = Console(stderr=True)
    columns = TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn()
    bar = Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
    with bar:
        handler = _Handler(bar)
        level = log.level
        log.addHandler(handler)
        log.setLevel(logging.INFO)
        log.propagate = False  # some libraries give the root logger a handler of their own
        try:
            yield
        finally:
            log.removeHandler(handler)
            log.setLevel(level)
            log.propagate = True


class _Handler(logging.Handler):
    def __init__(self, bar: Progress) -> None:
        super().__init__()
        self._bar = bar
        self._task = bar.add_task("starting", total=None)
        self._remarks: set[str] = set()
        self._printed_at = time.monotonic()

    def emit(self, record: logging.LogRecord) -> None:
        if "progress" in facts(record):
            self._advance(record)
        elif facts(record).get("event"):  # it happened just now, and may happen again
            self._print(console_line(record))
        elif record.getMessage() not in self._remarks:  # each worker that reads a file has the same
            self._remarks.add(record.getMessage())
            self._print(console_line(record, timed=False))

    def _advance(self, record: logging.LogRecord) -> None:
        what, done, total = facts(record)["progress"]
        self._bar.update(self._task, description=what, completed=done, total=total)
        if self._bar.disable and time.monotonic() > self._printed_at + _QUIET_SECONDS:
            self._print(console_line(record))

    def _print(self, line: str) -> None:
        self._printed_at = time.monotonic()
        self._bar.console.print(Text(line), soft_wrap=True)
