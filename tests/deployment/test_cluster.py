"""`runtime=simulation` on an existing Ray cluster of two machines."""

import sys
from pathlib import Path

import numpy as np
import pytest

from fl_app import api
from fl_app.server.checkpoint import load_checkpoint

pytestmark = pytest.mark.deploy

# A model that leaves a mark on each machine where one of Ray's workers builds it.
MARKING = """
import pathlib, sys
from fl_app.tasks.models import MLP

if sys.argv[0].endswith("default_worker.py"):
    (pathlib.Path.home() / "worked").touch()
"""
# Another machine cannot see the bundle that the first one unpacks in /tmp.
OWN_TMP = 'cd ..; mount -t tmpfs none /tmp; mkdir -p "$PWD"; mount -c --bind . "$PWD"; exec "$@"'


def test_both_machines_of_a_ray_cluster_train_and_give_the_local_weights(network, tmp_path):
    if not network.separate:
        pytest.skip("Ray listens on every address, so this needs network namespaces")
    (network.app / "marking.py").write_text(MARKING)
    head, other = network.machine("head"), network.machine("other")
    address = f"{head.address}:6379"
    if not sys.prefix.startswith("/tmp/"):
        other.prefix += ["sh", "-ec", OWN_TMP, "sh"]
    roles = "--head --include-dashboard=false", f"--address={address}"
    for machine, role in zip((head, other), roles, strict=True):
        ray = f"ray start {role} --node-ip-address={machine.address} --num-cpus=1 --block"
        machine.start(*ray.split(), PYTHONUNBUFFERED="1").expect("Ray runtime started")

    settings = "task=fraud", "rounds=3", "model.dropout=0"
    cluster = "runtime=simulation", "model._target_=marking.MLP", "output=run"
    head.run("fl-app", "train", *settings, *cluster, RAY_ADDRESS=address)
    assert (head.folder / "worked").exists() and (other.folder / "worked").exists()
    assert list(Path(network.environment["RAY_TMPDIR"]).glob("ray/ray_current_cluster"))
    local = api.train(*settings, f"output={tmp_path}/run")
    ours, theirs = (
        load_checkpoint(run)[1].arrays["weights"] for run in (head.folder / "run", local.folder)
    )
    assert np.abs(ours - theirs).max() < 1e-4
