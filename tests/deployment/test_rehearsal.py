"""What `compare` promises each party is what a default deployment from kits gives it."""

import json

import pandas as pd
import pytest

import fl_app
from fl_app.data.generated import demo

pytestmark = pytest.mark.deploy


def test_each_sites_scorecard_agrees_with_the_arm_deployed(provisioned, tmp_path):
    payments, _ = demo("fraud", 20_000)
    (tmp_path / "banks").mkdir()
    for name, machine in provisioned.machines.items():
        own = payments[payments["bank"] == name].drop(columns="bank")
        for path in machine.folder / "own.csv", tmp_path / "banks" / f"{name}.csv":
            own.to_csv(path, index=False)
    provisioned.start()
    provisioned.train("output=real").finish()
    assert provisioned.result("real")["privacy"]["epsilon"] == pytest.approx(4, abs=0.05)

    data = f"data.path={tmp_path / 'banks'}", "data.label=fraud"
    comparison = fl_app.compare(*data, f"output={tmp_path / 'compared'}")
    metric = comparison.result["metric"]
    figures = pd.read_csv(comparison.folder / "figures.csv").query("scored_on == 'own'")
    same_split = figures[figures["seed"] == 0].set_index(["client", "arm"])[metric]
    assert len(comparison.result["per_client"]) == 3
    for client in comparison.result["per_client"]:
        name, promised = client["name"], client["own"]["deployed"]
        kit = provisioned.machines[name].folder / "kit"
        found = json.loads((kit / "latest" / "scorecard.json").read_text())["figures"][metric]
        print(name, found, promised, same_split[name].to_dict())
        assert promised["low"] <= found["blend"] <= promised["high"]
        # The first seed has the sites' own split, so only the noise differs.
        assert found["alone"] == pytest.approx(same_split[name, "local"], abs=0.002)
        assert found["blend"] == pytest.approx(same_split[name, "deployed"], abs=0.03)
