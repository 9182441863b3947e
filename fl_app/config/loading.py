"""Hydra's part: from overrides to plain values. Nothing past this module sees a `DictConfig`."""

import difflib
import re
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar, cast

import hydra
import yaml
from hydra.core.config_loader import ConfigLoader
from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.plugins import Plugins
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from hydra.plugins.search_path_plugin import SearchPathPlugin
from hydra.version import VersionBase
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from fl_app.config import nested
from fl_app.config.nested import Values
from fl_app.config.overrides import is_within, key_of, value_of
from fl_app.errors import UserError

_PACKAGE = Path(__file__).parents[1]
# A wheel has conf/ inside the package, and a checkout beside it.
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"

# The groups whose chosen option is recorded as `<group>.name`.
NAMED_GROUPS = ("task", "model", "strategy", "partition", "dp")
GROUPS = (*NAMED_GROUPS, "dataset", "experiment")

_LOCK = threading.RLock()  # Hydra keeps its state in one global object


def read_group(group: str, config_dir: str | None = None) -> dict[str, dict[str, Any]]:
    """The content of each option of a group such as `model`. The user's files win."""
    folders = [CONF, Path(config_dir)] if config_dir else [CONF]
    files = [file for folder in folders for file in sorted((folder / group).glob("*.yaml"))]
    return {file.stem: _read(file) for file in files}


def read_base() -> dict[str, Any]:
    """conf/config.yaml: the values before any group has changed them."""
    return _read(CONF / "config.yaml")


def _read(file: Path) -> dict[str, Any]:
    try:
        content = yaml.load(file.read_text("utf-8"), yaml.CSafeLoader) or {}
    except (OSError, ValueError, yaml.YAMLError) as error:
        reason = " ".join(str(error).split())
        raise UserError(f"Cannot read {file}: {reason}.") from None
    if not isinstance(content, dict):
        raise UserError(f"{file} must hold settings, each as name: value.")
    return content


class _UserFolder(SearchPathPlugin):
    """Puts the user's `--config-dir` ahead of conf/."""

    folder: ClassVar[str | None] = None

    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        if self.folder:
            search_path.prepend("command-line", f"file://{Path(self.folder).absolute()}")


@contextmanager
def _hydra_on_our_files(config_dir: str | None) -> Iterator[ConfigLoader]:
    """Point Hydra at our files. The caller may be a Hydra app itself, so its state is put back."""
    with _LOCK:
        state = GlobalHydra.instance()
        version = VersionBase.instance()
        callers = state.hydra, version.version_base
        state.clear()
        Plugins.instance().register(_UserFolder)
        _UserFolder.folder = config_dir
        try:
            hydra.initialize_config_dir(str(CONF), "fl-app", version_base="1.3")
            yield state.config_loader()
        finally:
            _UserFolder.folder = None
            state.hydra, version.version_base = callers


def config_loader(config_dir: str | None) -> ConfigLoader:
    """Hydra's view of our files and the user's, which a sweeper needs."""
    with _hydra_on_our_files(config_dir) as loader:
        return loader


def load(overrides: Sequence[str], config_dir: str | None) -> Values:
    """The composed settings, not yet validated."""
    config = load_with_hydra_node(overrides, config_dir)
    OmegaConf.set_struct(config, False)
    del config["hydra"]
    try:
        return cast(Values, OmegaConf.to_container(config, resolve=True))
    except OmegaConfBaseException as error:
        raise UserError(_first_line(error)) from None


def load_with_hydra_node(overrides: Sequence[str], config_dir: str | None) -> DictConfig:
    """The composed config, with Hydra's own settings under `hydra`."""
    try:
        with _hydra_on_our_files(config_dir):
            quoted = [_quote_option(override) for override in overrides]
            return hydra.compose("config", quoted, return_hydra_config=True)
    except MissingConfigException as error:
        group, _, option = str(error.missing_cfg_file).rpartition("/")
        choices = ", ".join(error.options or ())
        raise UserError(f"There is no {group}={option}; choose from {choices}.") from None
    except OverrideParseException as error:
        raise UserError(f'Cannot read "{error.override}"; write name=value.') from None
    except (HydraException, OmegaConfBaseException) as error:
        _refuse_sweeps(overrides)
        _refuse_unknown_keys(overrides, config_dir)
        raise UserError(_first_line(error.__cause__ or error)) from None


def chooses_option(override: str) -> bool:
    """Whether it picks a group's file, as `model=mlp` does and `model={hidden:8}` does not."""
    return key_of(override) in GROUPS and not value_of(override).startswith("{")


def no_such_setting(key: str, known: Iterable[str], prefix: str = "") -> UserError:
    """The error for a mistyped key, which names the nearest known ones."""
    matches = difflib.get_close_matches(key, sorted(known), 2)
    nearest = " or ".join(prefix + match for match in matches)
    hint = f"did you mean {nearest}?" if nearest else "docs/settings.md lists them."
    return UserError(f"There is no setting {prefix}{key}; {hint}")


def _quote_option(override: str) -> str:
    """Hydra crashes where a group's option reads as a number, a truth value or null."""
    key, _, value = override.partition("=")
    if key in GROUPS and key != "experiment" and re.fullmatch(r"[\w.+-]+", value):
        return f"{key}='{value}'"
    return override


def _refuse_sweeps(overrides: Sequence[str]) -> None:
    for override in OverridesParser.create().parse_overrides(list(overrides)):
        if override.is_sweep_override():
            raise UserError(
                f"{override.input_line} has several values; add -m to sweep over them, "
                "or write a list as [a,b]."
            ) from None


def _refuse_unknown_keys(overrides: Sequence[str], config_dir: str | None) -> None:
    options = [override for override in overrides if chooses_option(override)]
    if len(options) == len(overrides):
        return
    known = {*nested.keys(load(options, config_dir)), *GROUPS}
    for override in overrides:
        key = key_of(override)
        is_hydras = is_within(key.replace("/", "."), ["hydra"])
        if override.startswith("+") or is_hydras:
            known.add(key)
        if key not in known:
            raise no_such_setting(key, known) from None


def _first_line(error: BaseException) -> str:
    return str(error).partition("\n")[0]
