import io
import tomllib
import zipfile
from pathlib import Path

from fl_app.runtimes.flower import submission

ROOT = Path(__file__).parents[2]


def test_the_bundle_holds_what_flwr_run_would_send_and_asks_for_no_installation():
    ours = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["flwr"]["app"]
    sources = {
        path.relative_to(ROOT).as_posix()
        for pattern in ours["fab-include"]
        for path in ROOT.glob(pattern)
    }
    archive = zipfile.ZipFile(io.BytesIO(submission.build_bundle()))
    assert set(archive.namelist()) == sources | {"pyproject.toml", ".info/CONTENT"}
    staged = tomllib.loads(archive.read("pyproject.toml").decode())
    assert staged["tool"]["flwr"]["app"]["components"] == ours["components"]
    assert staged["tool"]["flwr"]["app"]["config"] == {"settings": "", "command": 0, "check": False}
    assert "dependencies" not in staged["project"]
