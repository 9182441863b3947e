"""A deployed run says whom it waits for."""

import time
from collections.abc import Iterable
from typing import Self

from fl_app.log import log_event, log_facts

_STATUS_SECONDS = 0.5  # a shorter wait is not even worth showing in `fl-app status`
_REMINDER_SECONDS = 30


class Wait:
    """One wait, as a context manager. It is logged after `quiet_seconds`, and then repeatedly."""

    def __init__(self, quiet_seconds: float = 0.0) -> None:
        self._started_at = time.monotonic()
        self._next_line = quiet_seconds
        self._shown: list[str] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        if self._shown:
            log_facts(waiting_for=[])

    @property
    def seconds(self) -> float:
        """How long it has lasted."""
        return time.monotonic() - self._started_at

    def on(self, sites: Iterable[str]) -> None:
        """Note that these sites are still missing."""
        names = sorted(sites)
        if names != self._shown and self.seconds >= _STATUS_SECONDS:
            self._shown = names
            log_facts(waiting_for=names)
        if names and self.seconds >= self._next_line:
            self._next_line = self.seconds + _REMINDER_SECONDS
            so_far = f" It has been {self.seconds:.0f} s." if self.seconds >= 1 else ""
            log_event(f"Waiting for {', '.join(names)}.{so_far}")
