"""From Hydra overrides to `Settings`. Nothing past this module sees a `DictConfig`."""

import csv
import difflib
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import yaml
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import ConfigSearchPath
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from hydra.types import RunMode
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import ValidationError

from fl_app.config.applicability import why_unused
from fl_app.config.data import LISTS, TEXTS, Tag, tagged
from fl_app.config.settings import Frozen, Settings
from fl_app.errors import UserError
from fl_app.log import log

T = TypeVar("T", bound=Frozen)

_PACKAGE = Path(__file__).parents[1]
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"

PATHS = ("data.path", "output", "resume", "init", "public_schema")
_LISTS = tuple(f"data.{key}" for key in LISTS)
_LITERAL = (*PATHS, *_LISTS, "connection", *(f"data.{key}" for key in TEXTS))
_GROUPS = ("task", "strategy", "partition", "dp")
# Quoted, because Hydra crashes where a group's option reads as a number, a truth value or null.
_UNNAMED_OPTION = re.compile(rf"^({'|'.join(_GROUPS)}|dataset)=([\w.+-]+)$")
_FREE_ON_RESUME = (
    *("resume", "output", "data.path", "rounds", "target", "tracking", "device"),
    *("runtime", "num_nodes", "connection", "timeout", "deadline", "quorum"),
)


def names(text: str) -> tuple[str, ...]:
    """The items of `a,b` or `[a,b]`. Double quotes protect a comma inside one."""
    inner = text[1:-1] if text.startswith("[") and text.endswith("]") else text
    return tuple(item for row in csv.reader([inner], skipinitialspace=True) for item in row if item)


def separate(overrides: Iterable[str]) -> tuple[list[str], dict[str, Any]]:
    """Split off paths, column names and labels, which Hydra's grammar would reject or retype."""
    others: list[str] = []
    literals: dict[str, Any] = {}
    for override in overrides:
        if not isinstance(override, str):
            raise UserError(
                f'Give each setting as a text, such as "data.path=rows.parquet", not as a '
                f"{type(override).__name__}."
            )
        key, equals, value = override.partition("=")
        if not equals and not key.startswith("~"):
            raise UserError(f'"{override}" is not a setting; write name=value.')
        if (key := key.lstrip("+")) in _LISTS:  # a second data.drop must not undo the first
            earlier = literals.get(key, ()) if names(value) else ()
            literals[key] = tuple(dict.fromkeys((*earlier, *names(value))))
        elif key in _LITERAL:
            literals[key] = value or None
        else:
            others.append(override)
    return others, literals


def compose(
    overrides: Sequence[str],
    config_dir: str | None = None,
    *,
    base: Path | None = Path(),
    sweep: bool = False,
) -> Settings:
    """The settings of one run. Relative paths start at `base`, or are refused without one."""
    others, literals = separate(overrides)
    for key in PATHS:
        if literals.get(key):
            literals[key] = _absolute(key, literals[key], base)
    given = {key.lstrip("+~"): value for key, _, value in (o.partition("=") for o in others)}
    if literals.get("data.path") and given.get("dataset", "demo") != "demo":
        raise UserError("Give dataset or data.path, not both.")

    folder = literals.get("resume") or literals.get("init") or literals.get("public_schema")
    earlier = read_config(Path(folder)) if folder else None
    if "task" not in given and (task := _implied_task(given.get("dataset"), literals, earlier)):
        others = [f"task={task}", *others]
    values = _load(others, config_dir)
    if literals.get("data.path") and values["dataset"] != "demo":
        # The user's file replaces an experiment's data set, and with it the column names.
        values |= {"dataset": "demo", "data": _load([*others, "dataset=demo"], config_dir)["data"]}
    suits = values.pop("suits", None)
    values["overrides"] = [*(["--config-dir", config_dir] if config_dir else []), *overrides]
    for key, value in literals.items():
        _holder(values, key)[key.rpartition(".")[2]] = value
    if sweep and values["dp"]["name"] == "none" and "dp" in given:
        values["dp"]["epsilon"] = None

    if earlier and literals.get("resume"):
        values = _resumed(earlier, values, [*given, *literals])
    elif earlier:
        _inherit(earlier, values, [*given, *literals], model=bool(literals.get("init")))
    if literals.get("init") and values["task"]["name"] == "fraud" and not values["data"]["columns"]:
        with suppress(OSError, ValueError, KeyError):  # loading the model says what is wrong
            spec = json.loads(Path(literals["init"], "model", "schema.json").read_bytes())
            values["data"]["columns"] = spec["agreed"]["columns"]  # so that extra ones do no harm
    settings = validate(values)
    if suits and not settings.data.path and suits != settings.task.name:
        raise UserError(f"dataset={settings.dataset} is for task={suits}.")
    for key in (*given, *filter(literals.get, literals)):
        if not sweep and (choice := why_unused(key, settings)):
            log.warning("%s does not use %s.", choice, key)
    return settings


def validate(values: dict[str, Any]) -> Settings:
    return checked(Settings, values)


def checked(kind: type[T], values: dict[str, Any], prefix: str = "") -> T:
    """Settings of some kind from plain values, or one sentence with every problem."""
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        problems = [
            f"{prefix}{'.'.join(map(str, item['loc']))}={item['input']!s:.60}: "
            + item["msg"].lower()
            if item["loc"]
            else item["msg"].removeprefix("Value error, ")
            for item in error.errors()
        ]
        raise UserError("; ".join(problems) + ".") from None


def read_config(folder: Path) -> dict[str, Any]:
    """The settings that a run folder records, as plain values."""
    try:
        values = yaml.safe_load((folder / "config.yaml").read_text("utf-8"))
    except (OSError, ValueError, yaml.YAMLError):
        raise UserError(f"{folder} is not a run folder: it has no readable config.yaml.") from None
    return validate(values).model_dump(mode="json")


def task_of_roles(text: str | None, activity: str | None) -> str | None:
    return "spam" if text else "journey" if activity else None


def search_path(config_dir: str | None) -> ConfigSearchPath:
    """Where Hydra looks: the user's folder, then conf/."""
    path = create_config_search_path(f"file://{CONF}")
    if config_dir:
        path.prepend("command-line", f"file://{Path(config_dir).absolute()}")
    return path


def _absolute(key: str, text: str, base: Path | None) -> str:
    path = Path(text).expanduser()
    if base is None and not path.is_absolute():
        raise UserError(
            f"{key}={text} is a relative path, which would be looked for in the SuperLink's "
            "folder; give the absolute path."
        )
    return str(path if base is None else (base / path).absolute())


def _implied_task(
    dataset: str | None, literals: dict[str, Any], earlier: dict[str, Any] | None
) -> str | None:
    if earlier:
        return earlier["task"]["name"]
    if task := task_of_roles(literals.get("data.text"), literals.get("data.activity")):
        return task
    file = CONF / "dataset" / f"{dataset}.yaml"
    return yaml.safe_load(file.read_text("utf-8")).get("suits") if file.is_file() else None


def _load(overrides: list[str], config_dir: str | None) -> dict[str, Any]:
    overrides = [_UNNAMED_OPTION.sub(r"\1='\2'", override) for override in overrides]
    # Hydra's public `compose` needs global state, which a sweep or the caller's own app holds.
    try:
        config = ConfigLoaderImpl(search_path(config_dir)).load_configuration(
            "config", overrides, RunMode.RUN, from_shell=True
        )
        OmegaConf.set_struct(config, False)
        del config["hydra"]
        return OmegaConf.to_container(config, resolve=True)  # type: ignore[return-value]
    except MissingConfigException as error:
        group, _, option = str(error.missing_cfg_file).rpartition("/")
        choices = ", ".join(error.options or ())
        raise UserError(f"There is no {group}={option}; choose from {choices}.") from None
    except OverrideParseException as error:
        raise UserError(f'Cannot read "{error.override}"; write name=value.') from None
    except (HydraException, OmegaConfBaseException) as error:
        first = str(error).splitlines()[0]
        if first.startswith("Ambiguous value"):
            raise UserError(f"{first}; add -m to sweep over several values.") from None
        if not first.startswith("Could not override '"):
            raise UserError(first) from None
        key = first.split("'")[1]
        known = _load([o for o in overrides if o.startswith("task=")], config_dir)
        nearest = " or ".join(difflib.get_close_matches(key, [*_keys(known), "experiment"], 2))
        hint = f"did you mean {nearest}?" if nearest else "docs/settings.md lists them."
        raise UserError(f"There is no setting {key}; {hint}") from None


def _keys(values: dict[str, Any], prefix: str = "") -> Iterator[str]:
    for key, value in values.items():
        yield prefix + key
        if isinstance(value, dict):
            yield from _keys(value, f"{prefix}{key}.")


def _holder(values: dict[str, Any], key: str) -> dict[str, Any]:
    for part in key.split(".")[:-1]:
        values = values[part]
    return values


def _resumed(stored: dict[str, Any], values: dict[str, Any], given: list[str]) -> dict[str, Any]:
    """The stored settings, which the command may repeat but hardly change."""
    for part in ("task", "model"):
        if (target := stored[part]["_target_"]) != values[part].get("_target_"):
            raise UserError(f"The run to resume has {part}._target_={target}; give the same here.")
    for key in (f"{key}.name" if key in _GROUPS else key for key in given):
        if key == "experiment" or key.startswith("hydra"):
            continue
        last = key.rpartition(".")[2]
        old, new = _holder(stored, key).get(last), _holder(values, key).get(last)
        spends_more = key == "rounds" and stored["dp"]["name"] != "none"
        if key in _FREE_ON_RESUME and not spends_more:
            _holder(stored, key)[last] = new
        elif old != (list(new) if isinstance(new, tuple) else new):
            raise UserError(f"The run to resume has {key}={old}; it cannot go on with {new}.")
    return stored | {"output": values["output"] or values["resume"]}


def _inherit(
    earlier: dict[str, Any], values: dict[str, Any], given: list[str], model: bool
) -> None:
    """Take over what an earlier run's schema (and weights) depend on, but never its code."""
    for part in ("task", "model") if model else ("task",):
        for key, old in earlier[part].items():
            name = f"{part}.{key}"
            asked = key == "_target_" or (name in given and name != "model.dropout")
            if asked and values[part].get(key) != old:
                raise UserError(f"The earlier run has {name}={old}; give the same here.")
            if name not in given:
                values[part][key] = old
    if model and (client := earlier["data"]["client"]) and "data.client" not in given:
        log.warning('If the new data names its clients too, add "data.client=%s".', client)
    for key in tagged(Tag.MODEL, Tag.SPLIT) if model else tagged(Tag.MODEL):
        if key == "columns":  # the agreed schema has them
            continue
        if f"data.{key}" not in given and not values["data"][key]:
            values["data"][key] = earlier["data"][key]
