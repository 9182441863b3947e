"""From plain values, typed or stored, to validated settings. Nothing here needs Hydra."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import ValidationError

from fl_app.config.frozen import Frozen
from fl_app.config.settings import Settings
from fl_app.errors import UserError

T = TypeVar("T", bound=Frozen)


def validate(values: dict[str, Any]) -> Settings:
    """A run's settings from plain values."""
    return checked(Settings, values)


def checked(kind: type[T], values: dict[str, Any], prefix: str = "") -> T:
    """Settings of some kind from plain values, or one sentence with every problem."""
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        problems = [_describe(problem, prefix) for problem in error.errors()]
        raise UserError("; ".join(problems) + ".") from None


def read_config(folder: Path) -> dict[str, Any]:
    """The settings that a run folder records, as plain values."""
    try:
        values = yaml.safe_load((folder / "config.yaml").read_text("utf-8"))
    except (OSError, ValueError, yaml.YAMLError):
        raise UserError(f"{folder} is not a run folder: it has no readable config.yaml.") from None
    return validate(values).model_dump(mode="json")


def _describe(problem: Mapping[str, Any], prefix: str) -> str:
    message = problem["msg"].removeprefix("Value error, ")
    if not problem["loc"]:  # a rule about several settings
        return message
    key = ".".join(map(str, problem["loc"]))
    if problem["type"] == "missing":
        return f"{prefix}{key} is missing"
    given = problem["input"]
    if isinstance(given, tuple):
        given = ",".join(map(str, given))
    return f"{prefix}{key}={given!s:.60}: {message[:1].lower()}{message[1:]}"
