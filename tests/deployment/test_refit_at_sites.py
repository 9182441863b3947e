"""`refit=true` on real sites, which train their best model between the two trainings."""

import json

import numpy as np
import pytest

pytestmark = pytest.mark.deploy


def test_each_site_ends_with_the_refitted_model_and_its_best_one(deployment):
    deployment.train("model=linear", "dp=none", "refit=true", "output=refitted").finish()
    assert deployment.result("refitted")["refit"]
    for name, machine in deployment.machines.items():
        deployment.sites[name].expect("has completed")
        folder = machine.folder / "kit" / "latest"
        assert folder.resolve().name.endswith("-refit")
        assert np.array_equal(deployment.weights(folder), deployment.weights("refitted"))
        assert json.loads((folder / "best" / "result.json").read_text())["refit"]
    machine.run("fl-app", "predict", f"run={folder / 'best'}", "input=own.csv", "output=best.csv")
