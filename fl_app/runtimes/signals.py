"""Ending on SIGTERM as on Ctrl-C."""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_EXIT_STATUS = 128 + signal.SIGTERM


@contextmanager
def exit_on_sigterm() -> Iterator[None]:
    """Turn SIGTERM into `SystemExit`. By default it ends Python without any clean-up."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    received = threading.Event()

    def leave(number: int, frame: object) -> None:
        received.set()
        sys.exit(_EXIT_STATUS)

    previous = signal.signal(signal.SIGTERM, leave)
    try:
        yield
    except Exception:
        if received.is_set():  # DuckDB reports an interrupted query as an error of its own
            sys.exit(_EXIT_STATUS)
        raise
    finally:
        signal.signal(signal.SIGTERM, previous)
