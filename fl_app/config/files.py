"""The YAML files of conf/ and of the user's `--config-dir`, read one at a time."""

from pathlib import Path
from typing import Any

import yaml

from fl_app.errors import UserError

_PACKAGE = Path(__file__).parents[1]
# A wheel has conf/ inside the package, and a checkout beside it.
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"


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
