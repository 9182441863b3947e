"""The options that `predict` and `endpoint` share: which model, and how its input is read."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from fl_app.commands.arguments import path_of
from fl_app.config.data import Reading
from fl_app.config.fields import names

_READING = list(Reading().model_dump())  # without the fields that are not for users
OPTIONAL = ["history", "trust", *(f"data.{key}" for key in _READING)]


@dataclass(frozen=True)
class ModelOptions:
    """A run's model, and what it needs to score rows."""

    run: Path
    trusted: tuple[str, ...]  # the classes of others that may be imported
    reading: dict[str, str | None]  # the `data.*` options, without that prefix
    history: Path | None

    @classmethod
    def of(cls, given: dict[str, str]) -> Self:
        """From a command's options."""
        typed = [key for key in _READING if f"data.{key}" in given]
        return cls(
            run=path_of(given["run"]),
            trusted=names(given.get("trust", "")),
            reading={key: given[f"data.{key}"] or None for key in typed},
            history=path_of(given["history"]) if given.get("history") else None,
        )
