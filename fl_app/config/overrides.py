"""Settings as users give them: `name=value` texts, or dicts that are spelled as such texts."""

import csv
import io
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from fl_app.config.data import LISTS, TEXTS
from fl_app.config.fields import names
from fl_app.errors import UserError

PATHS = ("data.path", "output", "resume", "init", "public_schema")
_LISTS = ("task.ends", *(f"data.{key}" for key in LISTS))
_TEXTS = (*PATHS, "connection", "task.outcome", *(f"data.{key}" for key in TEXTS))
_NEEDS_NO_QUOTES = re.compile(r"[\w.:/+-]+")
_SPECIAL_IN_A_KEY = re.compile(r"[\\()\[\]{}:=, ]")


def key_of(override: str) -> str:
    """The setting's name, without Hydra's `+` or `~` before it."""
    return override.partition("=")[0].lstrip("+~")


def value_of(override: str) -> str:
    """The text after the first `=`."""
    return override.partition("=")[2]


def by_key(overrides: Iterable[str]) -> dict[str, str]:
    """Each setting's last value, as typed."""
    return {key_of(override): value_of(override) for override in overrides}


def is_within(key: str, parents: Iterable[str]) -> bool:
    """Whether a key is one of `parents` or lies below one, as `client.lr` does below `client`."""
    return any(key == parent or key.startswith(f"{parent}.") for parent in parents)


def is_literal(name: str) -> bool:
    """Whether a setting's value is taken as typed, without Hydra's grammar."""
    return name.lstrip("+") in (*_LISTS, *_TEXTS)


def command_line(overrides: Iterable[str], config_dir: str | None) -> list[str]:
    """The arguments that repeat a run, as its folder records them."""
    return ["--config-dir", config_dir, *overrides] if config_dir else list(overrides)


def split_off_literals(overrides: Iterable[str]) -> tuple[list[str], dict[str, Any]]:
    """The overrides for Hydra, and the literal values that its grammar would reject or retype.

    Paths, column names and labels are literal.
    """
    for_hydra: list[str] = []
    literals: dict[str, Any] = {}
    for override in overrides:
        _check_form(override)
        key = override.partition("=")[0].lstrip("+")
        value = value_of(override)
        if key in _LISTS:
            literals[key] = _extended_list(literals.get(key, ()), names(value))
        elif key in _TEXTS:
            literals[key] = value or None
        else:
            for_hydra.append(override)
    return for_hydra, literals


def _check_form(override: object) -> None:
    if not isinstance(override, str):
        raise UserError(
            f'Give each setting as a text, such as "data.path=rows.parquet", not as a '
            f"{type(override).__name__}."
        )
    if "=" not in override and not override.startswith("~"):
        raise UserError(f'"{override}" is not a setting; write name=value.')


def _extended_list(earlier: tuple[str, ...], items: tuple[str, ...]) -> tuple[str, ...]:
    """A second `data.drop` adds to the first, and an empty one clears it."""
    if not items:
        return ()
    return tuple(dict.fromkeys((*earlier, *items)))


def as_overrides(settings: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    """`{"client": {"lr": 0.1}}` and `{"client.lr": 0.1}` both give `client.lr=0.1`."""
    for key, value in settings.items():
        # Hydra's plus, which adds a setting, stands before the whole name.
        name = f"+{prefix}{key[1:]}" if str(key).startswith("+") else f"{prefix}{key}"
        if isinstance(value, Mapping) and "." not in name:  # a section, such as `client`
            yield from as_overrides(value, prefix=f"{name}.")
        elif is_literal(name):
            yield f"{name}={_literal(value)}"
        else:
            yield f"{name}={_in_hydra_syntax(value)}"


def _is_list(value: Any) -> bool:
    return isinstance(value, Sequence | set) and not isinstance(value, str)


def _as_python(value: Any) -> Any:
    """NumPy's and pandas' numbers and lists as Python's own."""
    return value.tolist() if hasattr(value, "tolist") else value


def _literal(value: Any) -> str:
    value = _as_python(value)
    if value is None:
        return ""
    if isinstance(value, Mapping):
        value = [f"{old}={new}" for old, new in value.items()]
    if _is_list(value):
        line = io.StringIO()
        csv.writer(line, lineterminator="").writerow(value)
        return f"[{line.getvalue()}]"
    return os.fspath(value) if isinstance(value, os.PathLike) else str(value)


def _in_hydra_syntax(value: Any) -> str:
    if callable(value):  # a class or function, such as a `_target_`
        return f"{value.__module__}.{value.__qualname__}"
    value = _as_python(value)
    if value is None:
        return "null"
    if isinstance(value, Mapping):
        pairs = [f"{_escaped(key)}:{_in_hydra_syntax(item)}" for key, item in value.items()]
        return "{" + ",".join(pairs) + "}"
    if _is_list(value):
        return f"[{','.join(map(_in_hydra_syntax, value))}]"
    text = str(value)
    if _NEEDS_NO_QUOTES.fullmatch(text):
        return text
    return "'" + text.replace("'", "\\'") + "'"


def _escaped(key: Any) -> str:
    """Hydra's grammar allows no quotes around a dictionary's key."""
    return _SPECIAL_IN_A_KEY.sub(r"\\\g<0>", str(key))
