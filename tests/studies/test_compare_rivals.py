"""The federated model is held against the strongest rivals, and no client ends up worse off."""

import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.metrics import average_precision_score

import fl_app
from fl_app.__main__ import main
from fl_app.data.splits import Split
from fl_app.errors import UserError
from fl_app.studies.compare.comparison_run import compare
from fl_app.studies.compare.scikit_learn import _count_ngrams
from fl_app.studies.compare.setup import Setup


def setup_for(frame, folder, *given):
    frame.to_csv(folder / "rows.csv", index=False)
    data = f"data.path={folder / 'rows.csv'}", "data.label=y"
    return Setup.of([*data, *given, f"output={folder / 'out'}"])


def numbers(rows):
    return pd.DataFrame(np.random.default_rng(0).normal(size=(rows, 3)), columns=list("abc"))


@pytest.mark.slow
def test_a_weak_chosen_model_weakens_neither_the_lone_nor_the_independent_arm(tmp_path):
    frame = numbers(1500)
    frame["y"] = (frame["a"].abs() > 1).astype(int)  # which no straight line separates
    result = compare(setup_for(frame, tmp_path, "model=linear", "seeds=3"))[1]
    auc = {arm: metrics["auc"]["mean"] for arm, metrics in result["arms"].items()}
    assert auc["federated"] < 0.7
    assert min(auc["local"], auc["best"], auc["deployed"], auc["scikit_learn"]) > 0.95
    assert result["verdict"][0].startswith("Training alone is enough")
    assert any("Another tool does clearly better" in sentence for sentence in result["verdict"])


@pytest.mark.slow
def test_clients_that_disagree_each_get_a_model_of_their_own(tmp_path):
    frame = numbers(900).assign(site=["north", "north", "south"] * 300)
    frame["y"] = ((frame["a"] > 0) == (frame["site"] == "north")).astype(int)
    setup = setup_for(frame, tmp_path, "data.client=site", "model=linear", "seeds=1")
    folder, result = compare(setup)
    south = result["per_client"][1]
    assert south["own"]["federated"]["mean"] < 0.1 < 0.95 < south["own"]["best"]["mean"]

    rows = frame[frame["site"] == "south"]
    predicted = fl_app.load(folder / south["best_model"]).predict(rows)["p_1"] > 0.5
    assert (predicted == rows["y"]).mean() > 0.95
    assert main(["report", f"run={folder / south['best_model']}"]) == 0


@pytest.mark.slow
def test_rare_positives_go_by_average_precision_against_the_model_in_use(tmp_path):
    frame = numbers(4000)
    frame["y"] = (frame["a"] + frame["b"] > 2.6).astype(int)
    frame["score"] = (300 * frame["a"]).round() + 5000  # on any scale
    frame.loc[::50, "score"] = None
    setup = setup_for(frame, tmp_path, "data.baseline=score", "model=linear", "seeds=3")
    assert "score" not in setup.population.rows.columns
    result = compare(setup)[1]
    assert result["metric"] == "average_precision"
    assert any("clearly beats the model in use" in sentence for sentence in result["verdict"])

    expected = []
    for seed in setup.seeds:
        population = setup.seeded(seed).population
        test = frame.iloc[population.rows.positions[population.span(Split.TEST)]]
        expected.append(average_precision_score(test["y"], test["score"].fillna(0)))
    found = result["arms"]["baseline"]["average_precision"]["mean"]
    assert found == pytest.approx(np.mean(expected), abs=0.005)


@pytest.mark.parametrize(
    ("classes", "score", "complaint"), [(3, 0.5, "needs two"), (2, "high", "no number")]
)
def test_a_baseline_that_cannot_be_compared_is_refused(tmp_path, classes, score, complaint):
    frame = numbers(90).assign(y=np.arange(90) % classes, score=score)
    with pytest.raises(UserError, match=complaint):
        setup_for(frame, tmp_path, "data.baseline=score")


@pytest.mark.slow
def test_with_privacy_the_verdict_says_whether_training_alone_is_better(tmp_path):
    frame = numbers(600)
    frame["y"] = (frame["a"] > 0).astype(int)
    private = "dp=record", "dp.epsilon=0.05", "rounds=2", "model=linear"
    verdict = compare(setup_for(frame, tmp_path, *private, "seeds=2"))[1]["verdict"]
    assert "with this privacy" in verdict[0]
    (sentence,) = (sentence for sentence in verdict if "the private shared model" in sentence)
    assert "training alone" in sentence and "still beats" not in sentence


@pytest.mark.slow
def test_the_first_screen_has_four_figures_for_each_client_and_the_money_caught(tmp_path, cli):
    frame = numbers(1200).assign(bank=["north", "south"] * 600, amount=np.arange(1200) % 97 + 1.0)
    frame["y"] = (frame["a"] + 0.5 * frame["b"] + np.sin(np.arange(1200)) > 1.2).astype(int)
    frame["time"] = pd.date_range("2024-01-01", periods=1200, freq="h")
    frame.to_csv("rows.csv", index=False)
    roles = "data.label=y", "data.client=bank", "data.time=time", "data.amount=amount"
    printed = cli("compare", "data.path=rows.csv", *roles, "model=linear", "seeds=1", "output=out")
    lines = printed[printed.index("Verdict:") :].splitlines()
    assert re.split(" {2,}", lines[2])[1:] == [
        *("Alone", "In a default deployment", "With exact sums", "Pooled")
    ]
    assert [line.split()[0] for line in lines[3:6]] == ["Average", "north", "south"]

    result = json.loads(Path("out/result.json").read_text())
    latest = frame[-240:]
    caught = 0
    for client in result["per_client"]:
        own = latest[latest["bank"] == client["name"]]
        alerts = fl_app.load(Path("out", client["best_model"])).predict(own)["prediction"] == "1"
        caught += own["amount"][alerts & (own["y"] == 1)].sum()
    (money,) = (line for line in lines if line.startswith("Money caught"))
    assert f"of {latest['amount'][latest['y'] == 1].sum():,.0f}" in money
    assert money.split()[-2] == f"{caught:,.0f}"
    page = Path("out/report.html").read_text()
    assert page.index("Money caught") < page.index("<details>") < page.index("scikit-learn")


def test_character_ngrams_by_word_are_those_of_the_whole_text():
    texts = ["Win £100 now!! win", "", "a  b\tCall me, maybe ."]
    whole = CountVectorizer(analyzer="char_wb", ngram_range=(2, 5))
    expected = whole.fit_transform([f"{text} ." for text in texts])
    assert np.array_equal(_count_ngrams(np.array(texts))[1].toarray(), expected.toarray())


@pytest.mark.slow
def test_a_journeys_times_go_by_their_error_in_days(tmp_path, samples):
    random = np.random.default_rng(0)
    events = []
    for case in range(300):
        start = pd.Timestamp("2024-01-01") + pd.Timedelta(hours=case)
        kind, days = [("quick", 1), ("slow", 9)][case % 2]
        end = start + pd.Timedelta(days=days + random.random())
        events += [(case, kind, start), (case, "done", end)]
    pd.DataFrame(events, columns=["c", "a", "t"]).to_csv(tmp_path / "log.csv", index=False)
    roles = f"data.path={tmp_path / 'log.csv'}", "data.case=c", "data.activity=a", "data.order=t"
    given = "task.predict=time_to_next", "num_clients=2", "rounds=15", "seeds=2"
    comparison = fl_app.compare(*roles, *given, f"output={tmp_path / 'out'}")
    error = comparison.means["mae"]
    assert comparison.result["metric"] == "mae"
    assert max(error["federated"], error["local"]) < 1.5 < error["majority"]
    assert "trivial guess" not in comparison.result["verdict"][0]


def test_each_clients_best_model_keeps_the_monotone_constraints(tmp_path):
    frame = numbers(900).assign(site=["north", "south", "west"] * 300)
    frame["y"] = (frame["a"] < 0).astype(int)  # against the constraint
    frame.loc[frame["site"] == "south", "b"] = 1.0
    frame.loc[frame["site"] == "west", "b"] = np.nan
    given = "data.client=site", "model.monotone_constraints={a:1,b:1}", "rounds=10", "seeds=1"
    folder, result = compare(setup_for(frame, tmp_path, *given))
    rising = pd.DataFrame({"a": np.linspace(-2, 2, 20), "b": 1.0, "c": 0.0})
    for client in result["per_client"]:
        chances = fl_app.load(folder / client["best_model"]).predict(rising)["p_1"]
        assert chances.is_monotonic_increasing
