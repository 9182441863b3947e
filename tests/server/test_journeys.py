"""The map and the quality by progress that a run on an event log reports."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

import fl_app
from fl_app.config.compose import compose
from fl_app.data.splits import Split
from fl_app.inference.saved_model import ModelSpec
from fl_app.jobs.journeys.journey_results import CountPaths, CountWaits
from fl_app.protocol.messages import Plan
from fl_app.protocol.shard import Shard
from fl_app.tasks.population import load_population

DAY = pd.Timedelta(days=1)


def split_of(run, claims):
    """Each event's split, or -1 if it is not scored."""
    population = load_population(compose([f"resume={run.folder}"]))
    splits = np.full(len(claims), -1)
    for split in Split:
        splits[population.rows.positions[population.span(split)]] = split
    return splits


def paths_of(run):
    return pd.DataFrame(run.result["journey"]["map"]["paths"]).set_index(["from", "to"])


@pytest.mark.parametrize("settings", [(), ("secure_sum=true", "num_clients=3", "num_nodes=3")])
def test_the_map_has_the_logs_counts_and_median_waits(train_claims, claims, settings):
    log = claims.copy()
    log.loc[log.index[log["activity"] == "check"][:4], "activity"] = "rare"
    cases = log.groupby("case")
    steps = log.assign(
        to=cases["activity"].shift(-1).fillna("<end>"),
        wait=(cases["time"].shift(-1) - log["time"]) / DAY,
    )
    expected = steps.groupby(["activity", "to"])["wait"].agg(["size", "median"])
    expected = expected[expected["size"] >= 5]

    paths = paths_of(train_claims("rounds=1", *settings, log=log))
    assert paths["count"].to_dict() == expected["size"].to_dict() | {("<start>", "file"): 600}
    waits = paths["median_days"][expected.index].to_numpy()
    assert waits == pytest.approx(expected["median"].to_numpy(), rel=0.04, nan_ok=True)


def test_under_dp_the_map_is_noised_paid_for_and_kept_on_resume(train_claims, claims):
    run = train_claims("dp=record", "dp.epsilon=8", "rounds=2")
    again = train_claims("dp=record", "dp.epsilon=8", "rounds=2")
    assert not paths_of(run).equals(paths_of(again))
    cases = claims["case"].nunique()
    assert paths_of(run)["count"]["<start>", "file"] == pytest.approx(cases, rel=0.2)
    privacy = run.result["privacy"]
    assert [release["times"] for release in privacy["releases"][2:5]] == [2, 3, 3]  # schema and map
    assert privacy["epsilon"] <= 8
    resumed = fl_app.train(f"resume={run.folder}").result
    assert resumed["journey"]["map"] == run.result["journey"]["map"]
    assert resumed["privacy"] == privacy


@pytest.mark.parametrize("dp", ["record", "client"])
@pytest.mark.parametrize("query", [CountPaths(4.0), CountWaits(np.arange(36))])
def test_one_case_moves_the_maps_sums_by_at_most_their_sensitivity(
    train_claims, claims, tmp_path, dp, query
):
    schema = ModelSpec.load(train_claims("rounds=1").folder / "model").agreed
    long = pd.DataFrame({"case": "long", "activity": ["check", "file"] * 100})
    long["time"] = pd.date_range("2024-01-01", periods=200, freq="h")

    def answer(log):
        log.assign(split="train").to_parquet(tmp_path / f"{len(log)}.parquet")
        roles = "data.case=case data.activity=activity data.order=time data.split=split"
        file = f"data.path={tmp_path / f'{len(log)}.parquet'}"
        settings = compose([*roles.split(), file, f"dp={dp}", "dp.epsilon=1", "task.inputs=full"])
        population, plan = (
            load_population(settings),
            Plan(settings=settings, run="r", agreed=schema),
        )
        return query.compute(Shard("node", plan, population, range(population.clients)))["counts"]

    moved = np.linalg.norm(answer(pd.concat([claims, long])) - answer(claims))
    assert moved == pytest.approx(query.sensitivity(None).norm)


def test_a_durations_errors_are_those_of_its_predictions(train_claims, claims):
    run = train_claims("task.predict=remaining_time", "data.attributes=clerk")
    found, splits = fl_app.load(run).predict(claims), split_of(run, claims)
    days = (claims.groupby("case")["time"].transform("max") - claims["time"]) / DAY
    medians = days[splits == Split.TRAIN].groupby(claims["activity"]).median()
    test, metrics = splits == Split.TEST, run.result["test"]

    assert metrics["mae"] == pytest.approx((found["prediction"] - days)[test].abs().mean(), 1e-4)
    assert metrics["coverage"] == pytest.approx(
        days.between(found["low"], found["high"])[test].mean()
    )
    trivial = (claims["activity"].map(medians) - days)[test].abs().mean()
    assert metrics["trivial_mae"] == pytest.approx(trivial, rel=0.01)
    assert metrics["mae"] < 0.7 * trivial


def test_an_outcome_is_scored_by_how_far_the_case_has_come(train_claims, claims):
    run = train_claims("data.label=result", "task.ends=pay,refuse", "data.attributes=clerk")
    chances = fl_app.load(run).predict(claims)[f"p_{run.result['classes'][1]}"]
    steps = claims.groupby("case").cumcount() + 1
    test = split_of(run, claims) == Split.TEST
    stages = run.result["journey"]["by_progress"]

    assert [stage["events"] for stage in stages] == [[1, 1], [2, 2], [3, 3], [4, 4]]
    for stage in stages:
        own = test & (steps == stage["events"][0])
        positive = claims["result"][own] == run.result["classes"][1]
        assert stage["rows"] == own.sum()
        assert stage["auc"] == pytest.approx(roc_auc_score(positive, chances[own]), abs=0.01)
    assert stages[0]["auc"] < 0.7 < 0.8 < stages[1]["auc"]
