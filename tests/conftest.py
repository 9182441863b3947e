import os
from pathlib import Path

import pytest

os.environ.update(
    FLWR_TELEMETRY_ENABLED="0", FLWR_DISABLE_UPDATE_CHECK="1", RAY_USAGE_STATS_ENABLED="0"
)
ROOT = Path(__file__).parents[1]


@pytest.fixture
def real_data(monkeypatch):
    """The folder of public data sets, which is not part of the repository."""
    folder = Path(os.environ.get("FL_APP_DATA_DIR", ROOT.parent / "shared" / "data")).resolve()
    if not (folder / "SMSSpamCollection").exists():
        pytest.skip("the public data sets are absent; set FL_APP_DATA_DIR to their folder")
    monkeypatch.setenv("FL_APP_DATA_DIR", str(folder))
    return folder


@pytest.fixture
def samples():
    """The generated sample files."""
    return ROOT / "data"


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """Runs `fl-app` in this process, in an empty folder, and checks whether it failed."""
    from fl_app.__main__ import main

    def run(*arguments, fails=False):
        code = main([str(argument) for argument in arguments])
        printed = "".join(capsys.readouterr())
        assert bool(code) == fails, printed
        return printed

    monkeypatch.chdir(tmp_path)
    return run


@pytest.fixture
def federate():
    """Trains in this process and returns the outcome, without writing anything."""
    from fl_app.config.compose import compose
    from fl_app.runtimes.local import grid_for
    from fl_app.server.run import coordinate

    def run(*overrides, grid=None):
        settings = compose(overrides)
        return coordinate(grid or grid_for(settings), settings)

    return run
