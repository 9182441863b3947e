import signal
import subprocess
import sys
import time

import pytest


@pytest.mark.slow
def test_sigterm_leaves_a_checkpoint_a_hint_and_no_partial_file(tmp_path):
    settings = "task=fraud", "model=mlp", "rounds=100000", "patience=null", "output=run"
    command = [sys.executable, "-m", "fl_app", "train", *settings]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as process:
        while not (tmp_path / "run" / "config.yaml").exists():
            assert process.poll() is None
            time.sleep(0.1)
        time.sleep(1)
        process.terminate()
        assert f"resume={tmp_path / 'run'}" in process.stderr.read()
        assert process.wait() == 128 + signal.SIGTERM
    assert (tmp_path / "run" / "metrics.csv").exists()
    assert not list(tmp_path.rglob("*.part"))
