"""The package's log, and how it travels through the output of Flower's processes."""

import logging
import re
import sys

MARK = "fl-app: "

log = logging.getLogger("fl_app")


def printable(text: str) -> str:
    """Users' text on one line, without the control characters that a terminal would obey."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]", " ", text)


class _Marked(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        warning = "Warning: " if record.levelno >= logging.WARNING else ""
        print(MARK + warning + printable(record.getMessage()), file=sys.stdout, flush=True)


def print_log() -> None:
    """Write the log to standard output, marked so that `relay` can pick it out again."""
    if not log.handlers:
        log.addHandler(_Marked())
        log.setLevel(logging.INFO)
        log.propagate = False


def relay(line: str) -> None:
    """Log a line of another process's output here, if `print_log` wrote it."""
    _, marked, text = line.rstrip().partition(MARK)
    if marked:
        level = logging.WARNING if text.startswith("Warning: ") else logging.INFO
        log.log(level, "%s", text.removeprefix("Warning: "))
