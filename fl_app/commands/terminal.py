"""What commands show. Users' text is never read as markup or as control codes."""

import logging
import re
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from rich.table import Table
from rich.text import Text

from fl_app.log import log, printable

_STEP = re.compile(r"(\w+) (\d+)/(\d+)")  # a log line such as "round 3/20"
_QUIET_SECONDS = 10  # between such lines where there is no terminal for a bar


def say(text: str) -> None:
    print(printable(text))


def show_table(rows: Iterable[Sequence[object]], header: Sequence[str] = ()) -> None:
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
    columns = *Progress.get_default_columns()[:2], MofNCompleteColumn()
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        handler, level = _Handler(bar), log.level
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
        self._bar, self._task = bar, bar.add_task("starting", total=None)
        self._shown: set[str] = set()
        self._told = time.monotonic()

    def emit(self, record: logging.LogRecord) -> None:
        text = printable(record.getMessage())
        if step := _STEP.fullmatch(text):
            self._bar.update(
                self._task, description=step[1], completed=int(step[2]), total=int(step[3])
            )
            if self._bar.disable and time.monotonic() > self._told + _QUIET_SECONDS:
                self._told = time.monotonic()
                self._bar.console.print(Text(text))
        elif text not in self._shown:  # every worker that reads a file has the same remarks
            self._shown.add(text)
            prefix = "Warning: " if record.levelno >= logging.WARNING else ""
            self._bar.console.print(Text(prefix + text), soft_wrap=True)
