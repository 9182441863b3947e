"""The package's log, and how its records travel through the output of Flower's processes."""

import json
import logging
import os
import re
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

# Starts each record in a stream of other output, as in RFC 7464.
_RECORD_SEPARATOR = "\x1e"
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")

FACTS_LEVEL = 5  # of records that are never printed

log = logging.getLogger("fl_app")


def printable(text: str) -> str:
    """Users' text on one line, without the control characters that a terminal would obey."""
    return _CONTROL_CHARACTERS.sub(" ", text)


def log_progress(what: str, done: int, total: int) -> None:
    """Log a counted step, such as round 3 of 20. A terminal shows it as a bar."""
    log.info("%s %s/%s", what, done, total, extra={"facts": {"progress": [what, done, total]}})


def log_event(text: str, level: int = logging.INFO, **known: Any) -> None:
    """Log something that has just happened. A terminal shows it with its time, and every time."""
    log.log(level, "%s", text, extra={"facts": {"event": True, **known}})


def log_facts(**known: Any) -> None:
    """Log what only `fl-app status` shows."""
    log.log(FACTS_LEVEL, "%s", known, extra={"facts": known})


@contextmanager
def silenced() -> Iterator[None]:
    """Log nothing within the block."""
    was_disabled, log.disabled = log.disabled, True
    try:
        yield
    finally:
        log.disabled = was_disabled


def facts(record: logging.LogRecord) -> dict[str, Any]:
    """What a record says in a form for programs, given as `extra={"facts": ...}`."""
    return getattr(record, "facts", {})


def console_line(record: logging.LogRecord, timed: bool = True) -> str:
    """A record as people read it."""
    text = printable(record.getMessage())
    if facts(record).get("fatal"):
        text = f"Error: {text}"
    elif record.levelno >= logging.WARNING:
        text = f"Warning: {text}"
    if not timed:
        return text
    moment = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(record.created))
    return f"{moment} {text}"


def print_log() -> None:
    """Write the log to standard output for people, unless it already goes somewhere."""
    _print_with(_ForPeople())


def print_records() -> None:
    """Write the log to standard output for `read_record`, unless it already goes somewhere."""
    _print_with(_ForPrograms())


def read_record(line: str) -> logging.LogRecord | None:
    """The record that `print_records` wrote in a line of another process's output, if any."""
    _, _, text = line.partition(_RECORD_SEPARATOR)
    try:
        fields, _ = json.JSONDecoder().raw_decode(text)  # Ray may append to the line
    except ValueError:
        return None
    return logging.makeLogRecord(fields)


def _print_with(handler: logging.Handler) -> None:
    if log.handlers:
        return
    level = logging.DEBUG if os.environ.get("FL_APP_VERBOSE") else logging.INFO
    handler.setLevel(level)
    log.addHandler(handler)
    log.setLevel(level)
    log.propagate = False


def _print(line: str) -> None:
    """One write, so that no other thread's output lands inside the line."""
    try:
        sys.stdout.write(line + "\n")
        sys.stdout.flush()
    except OSError:
        pass  # a log on a full disk must not stop the work


class _ForPeople(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        _print(console_line(record))


class _ForPrograms(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        fields = {
            "name": record.name,
            "levelno": record.levelno,
            "levelname": record.levelname,
            "msg": record.getMessage(),
            "facts": facts(record),
        }
        _print(_RECORD_SEPARATOR + json.dumps(fields))
