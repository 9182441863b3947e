"""Settings that are given as a dict, spelled as they would be on the command line."""

import csv
import io
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from fl_app.config.overrides import is_literal

_NEEDS_NO_QUOTES = re.compile(r"[\w.:/+-]+")
_SPECIAL_IN_A_KEY = re.compile(r"[\\()\[\]{}:=, ]")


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


def _plain(value: Any) -> Any:
    """NumPy's and pandas' numbers and lists as Python's own."""
    return value.tolist() if hasattr(value, "tolist") else value


def _literal(value: Any) -> str:
    value = _plain(value)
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
    value = _plain(value)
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
