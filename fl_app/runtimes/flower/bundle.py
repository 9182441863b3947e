"""The Flower app bundle (FAB) of the installed package, which has no pyproject.toml of its own."""

from importlib.metadata import version
from pathlib import Path

from flwr.cli.build import build_fab_from_files

from fl_app.config.compose import CONF

PACKAGE = Path(__file__).parents[2]

# It names no dependencies, so Flower installs none and the apps use the environment they run in.
PYPROJECT = """
[project]
name = "fl-app"
version = "{version}"

[tool.flwr.app]
publisher = "fl-app"

[tool.flwr.app.components]
serverapp = "fl_app.server_app:app"
clientapp = "fl_app.client_app:app"

[tool.flwr.app.config]
settings = ""
"""


def build() -> bytes:
    """Code and conf/ only: settings travel beside it, so its hash identifies the code."""
    files: dict[str, bytes | Path] = {
        f"{name}/{path.relative_to(folder).as_posix()}": path
        for name, folder, pattern in [("fl_app", PACKAGE, "*.py"), ("conf", CONF, "*.yaml")]
        for path in folder.rglob(pattern)
    }
    files["pyproject.toml"] = PYPROJECT.format(version=version("fl-app")).encode()
    return build_fab_from_files(files)[0]
