"""The Flower app bundle (FAB) of the installed package, which has no pyproject.toml of its own."""

from importlib.metadata import version
from pathlib import Path

import tomli_w
from flwr.cli.build import build_fab_from_files

from fl_app.config.files import CONF

PACKAGE = Path(__file__).parents[2]


def build() -> bytes:
    """Code and conf/ only: settings travel beside it, so its hash identifies the code."""
    files: dict[str, bytes | Path] = {"pyproject.toml": _pyproject().encode()}
    for name, folder, pattern in [("fl_app", PACKAGE, "*.py"), ("conf", CONF, "*.yaml")]:
        for path in folder.rglob(pattern):
            files[f"{name}/{path.relative_to(folder).as_posix()}"] = path
    content, _ = build_fab_from_files(files)
    return content


def _pyproject() -> str:
    """It names no dependencies, so Flower installs none and the apps use their environment."""
    app = {
        "publisher": "fl-app",
        "components": {"serverapp": "fl_app.server_app:app", "clientapp": "fl_app.client_app:app"},
        # `command` is the id of the process with which the run must end, or 0.
        "config": {"settings": "", "command": 0, "check": False},
    }
    project = {"name": "fl-app", "version": version("fl-app")}
    return tomli_w.dumps({"project": project, "tool": {"flwr": {"app": app}}})
