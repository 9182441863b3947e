"""The benchmark's workloads must stay what docs/performance.md says they are."""

import numpy as np
import pytest
from safetensors.numpy import load_file


@pytest.mark.parametrize(
    ("name", "parameters", "cohort", "rows"),
    [("B", 1841, 500, 18_000), ("C", 443, 2, 32_000), ("E", 401_882, 50, 4400)],
)
def test_a_workload_has_its_stated_shape(name, parameters, cohort, rows, tmp_path):
    from benchmarks.peers.job import Job
    from benchmarks.workloads import WORKLOADS

    (workload,) = (workload for workload in WORKLOADS if workload.name == name)
    workload.write(tmp_path)
    job, ours = Job(tmp_path), load_file(tmp_path / "probe" / "model" / "weights.safetensors")
    theirs = job.network().state_dict()
    assert {key: w.shape for key, w in ours.items()} == {key: w.shape for key, w in theirs.items()}
    assert sum(w.size for w in ours.values()) == workload.parameters == parameters
    assert job.cohorts.shape == (workload.rounds, cohort)
    assert len(np.load(tmp_path / "rows.npz")["train_y"]) == pytest.approx(rows, rel=0.02)
