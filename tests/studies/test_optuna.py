import pandas as pd
import pytest
import yaml

SEARCH = "train", "-m", "task=fraud", "data.size=1500", "rounds=2", "hydra/sweeper=optuna"
SPACE = "client.lr=tag(log,interval(0.001,1))", "model.hidden=int(interval(4,16))"


@pytest.mark.slow
@pytest.mark.parametrize(("select", "best_of"), [("auc", max), ("loss", min)])
def test_optuna_seeks_the_best_validation_metric(cli, tmp_path, select, best_of):
    trials = "hydra.sweeper.n_trials=4", "hydra.sweeper.sampler.seed=0"
    cli(*SEARCH, *SPACE, *trials, f"select={select}", "output=search")
    runs = pd.read_csv(tmp_path / "search" / "runs.csv")
    assert runs["client.lr"].nunique() == 4
    assert runs["client.lr"].between(0.001, 1).all()
    assert runs["model.hidden"].isin(range(4, 17)).all()

    found = yaml.safe_load((tmp_path / "search" / "optimization_results.yaml").read_text())
    assert found["best_value"] == pytest.approx(best_of(runs[f"validation_{select}"]), abs=1e-5)


def test_a_direction_that_seeks_the_worst_is_refused(cli):
    printed = cli(*SEARCH, *SPACE, "select=auc", "hydra.sweeper.direction=minimize", fails=True)
    assert "worst" in printed


@pytest.mark.slow
def test_lists_ranges_and_groups_are_searched_and_a_failed_trial_ends_nothing(cli, tmp_path):
    space = "strategy=fedavg,median", "client.epochs=range(1,3)", "num_clients=2"
    trials = "hydra.sweeper.n_trials=6", "hydra.sweeper.n_jobs=4"
    assert "at least 3 updates" in cli(*SEARCH, *space, *trials, "output=search", fails=True)
    runs = pd.read_csv(tmp_path / "search" / "runs.csv")
    assert len(runs) == 6
    assert set(runs["client.epochs"]) == {1, 2}
    found = yaml.safe_load((tmp_path / "search" / "optimization_results.yaml").read_text())
    assert found["best_params"]["strategy"] == "fedavg"
