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
