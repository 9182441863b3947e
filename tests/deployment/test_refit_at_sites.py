"""`refit=true` on real sites, which make their own model between the two trainings."""

import json

import numpy as np
import pytest

pytestmark = pytest.mark.deploy


def test_each_site_ends_with_the_refitted_model_in_its_blend(deployment):
    deployment.train("model=linear", "dp=none", "refit=true", "output=refitted").finish()
    assert deployment.result("refitted")["refit"]
    for name, machine in deployment.machines.items():
        deployment.sites[name].expect("has completed")
        folder = machine.folder / "kit" / "latest"
        assert folder.resolve().name.endswith("-refit")
        assert np.array_equal(deployment.weights(folder / "shared"), deployment.weights("refitted"))
        assert json.loads((folder / "card.json").read_text())["refit"]
    machine.run("fl-app", "predict", f"run={folder}", "input=own.csv", "output=best.csv")
