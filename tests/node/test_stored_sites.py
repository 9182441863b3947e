"""Sites and a stopped run of earlier formats, on generated rows. Never write them anew."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest

from fl_app.deployment import kits
from fl_app.errors import UserError
from fl_app.node.site import delivery, promotions
from fl_app.node.site.delivery import make_site_model
from fl_app.node.site.ledger import Ledger
from fl_app.node.site.policy import Site


@pytest.fixture
def stored(tmp_path, samples, banks):
    shutil.copytree(Path(__file__).parent / "format_1", tmp_path, dirs_exist_ok=True)
    return [
        kits.node_config(tmp_path / name) | {"data.path": str(samples / "banks" / f"{name}.csv")}
        for name in ("alder", "birch")
    ]


def spent(config):
    site = Site.from_config(config, 0)
    return Ledger.load(site).total(site)


@pytest.mark.slow
def test_a_stopped_private_run_goes_on_within_its_budget(stored, federate, recorder, tmp_path):
    before = spent(stored[0])
    result = federate(f"resume={tmp_path / 'run'}", grid=recorder(2, stored)).result
    assert result["rounds"] == 6 and result["model_at"] == ["alder", "birch"]
    assert 2 < before < spent(stored[0]) == pytest.approx(result["privacy"]["epsilon"], abs=0.01)
    assert result["privacy"]["epsilon"] <= 4


@pytest.mark.slow
def test_the_default_run_works_and_adds_to_the_ledger(stored, federate, recorder, tmp_path):
    run = "task=fraud", "runtime=deployment", "num_nodes=2"
    assert federate(*run, grid=recorder(2, stored)).result["classes"] == ["0", "1"]
    assert len(json.loads((tmp_path / "alder" / "ledger.json").read_text())["runs"]) == 2
    assert spent(stored[0]) > 4


def test_a_site_of_format_2_keeps_its_budget_and_its_peers(
    samples, tmp_path, federate, recorder, banks, by_hand
):
    shutil.copytree(Path(__file__).parent / "format_2", tmp_path, dirs_exist_ok=True)
    configs = [kits.node_config(tmp_path / bank["name"]) | bank for bank in banks[:2]]
    assert spent(configs[0]) == pytest.approx(4, abs=0.02)
    # The fixture has no signing keys, so the sites make new ones, which they have not pinned.
    with pytest.raises(UserError, match="not approved a contract"):
        federate("runtime=deployment", "num_nodes=2", "deadline=0.01", grid=recorder(2, configs))
    roster = by_hand(configs)[0].roster
    assert [site.subject for site in roster if site.before != site.after] == ["alder", "birch"]
    assert all(site.before for site in roster)


@pytest.fixture
def trained(tmp_path, samples, banks):
    """Two kits of format 2 that have completed a private run and were stopped in a second."""
    source = Path(__file__).parent / "format_2_kits"
    shutil.copytree(source, tmp_path, symlinks=True, dirs_exist_ok=True)
    configs = []
    for name in ("alder", "birch"):
        (tmp_path / name / "signing.key").write_bytes(name.encode().ljust(32))
        own_file = {"data.path": str(samples / "banks" / f"{name}.csv")}
        configs.append(kits.node_config(tmp_path / name) | own_file)
    return configs


def test_a_kit_of_format_2_shows_its_runs_and_scores_as_it_did(trained, cli):
    status = json.loads(cli("status", "alder", "--json"))
    completed, stopped = status["runs"]
    assert completed["model"] and not stopped["model"]
    assert status["model_run"] == completed["run"]
    assert 4 < status["budget"]["limit"] - status["budget"]["left"] < 8

    cli("predict", "run=alder/latest", f"input={trained[0]['data.path']}", "output=found.csv")
    found, expected = pd.read_csv("found.csv", nrows=10), pd.read_csv("alder.csv")
    pd.testing.assert_frame_equal(found, expected, atol=1e-5)
    cli("report", "run=alder/latest")
    cli("report", "run=alder/latest/best")


def test_a_new_model_is_compared_with_the_one_of_format_2(trained, federate, recorder, monkeypatch):
    monkeypatch.setattr(delivery, "make_site_model", make_site_model)
    folder = Path(trained[0]["folder"])
    before = promotions.current_run(folder)
    federate("task=fraud", "runtime=deployment", "num_nodes=2", grid=recorder(2, trained))
    (decision,) = promotions.decisions(folder)
    assert decision.previous == before.name and decision.comparison.rows > 100
    assert decision.promoted and promotions.current_run(folder).name == decision.run


def test_a_kit_of_format_1_shows_its_model_and_gets_a_link_to_it(stored, tmp_path, cli):
    (run,) = (tmp_path / "alder" / "runs").iterdir()
    shutil.copytree(Path(__file__).parents[1] / "format_1/fraud/run/model", run / "model")
    assert f"(run {run.name})" in cli("status", "alder")
    promotions.link_current(tmp_path / "alder")  # as the site does when it starts
    assert (tmp_path / "alder" / "latest").resolve() == run


def test_a_stopped_private_run_of_format_2_goes_on(trained, federate, recorder, tmp_path):
    before = spent(trained[0])
    result = federate(f"resume={tmp_path / 'stopped'}", grid=recorder(2, trained)).result
    assert result["rounds"] == 6 and result["model_at"] == ["alder", "birch"]
    assert result["privacy"]["epsilon"] <= 4
    assert before < spent(trained[0]) < 8
