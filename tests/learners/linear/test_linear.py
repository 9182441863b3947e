"""The linear learner, against scikit-learn on the pooled rows."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import optimize
from scipy.special import softmax
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.utils.class_weight import compute_sample_weight

import fl_app
from fl_app.config.compose import compose
from fl_app.data import generated
from fl_app.data.splits import Split
from fl_app.learners.linear import lbfgs
from fl_app.learners.linear.lbfgs import Search
from fl_app.learners.linear.linear_model import Linear, logits
from fl_app.runtimes.local import LocalGrid
from fl_app.server.checkpoint import load_checkpoint
from fl_app.tasks.encoders.encoder import encoder_for
from fl_app.tasks.population import load_population


@pytest.fixture
def table(tmp_path):
    """Three uneven classes, correlated numbers, a category and row weights."""
    rng = np.random.default_rng(0)
    numbers = rng.normal(size=(900, 4)) + rng.normal(size=(900, 1))
    kinds = rng.choice(list("pqrs"), 900)
    scores = numbers[:, :3] + np.outer(kinds == "p", [2, 0, 0]) + [1, 0, -1]
    frame = pd.DataFrame(numbers).add_prefix("x").assign(kind=kinds, w=rng.uniform(1, 9, 900))
    frame["y"] = np.array(list("abc"))[(scores + rng.gumbel(size=(900, 3))).argmax(axis=1)]
    frame.to_csv(path := tmp_path / "table.csv", index=False)
    return "task=fraud", "model=linear", f"data.path={path}", "data.label=y"


@pytest.fixture
def texts(samples):
    path = samples / "messages.tsv"
    return (
        "task=spam",
        "model=linear",
        f"data.path={path}",
        "data.label=label",
        "task.buckets=65536",
        "model=linear",
    )


def encoded(overrides, schema):
    """Every row's inputs and labels, and the population that they belong to."""
    settings = compose(overrides)
    population = load_population(settings)
    examples = population.examples(schema, encoder_for(population.task, settings.model))
    return examples.inputs[np.arange(len(examples.labels))], examples.labels, population


@pytest.mark.parametrize(
    ("data", "extra", "class_weight"),
    [
        ("texts", "", None),
        ("texts", "model.class_weight=balanced", "balanced"),
        ("table", "", None),
        ("table", "data.weight=w model.class_weight={c:5}", {0: 1, 1: 1, 2: 5}),
    ],
)
def test_the_last_round_is_scikit_learn_s_model(cli, request, data, extra, class_weight):
    run = *request.getfixturevalue(data), *extra.split(), "num_clients=5", "partition=dirichlet"
    cli("train", *run, "patience=null", "output=run")
    agreement, state = load_checkpoint(Path("run"))
    inputs, labels, population = encoded(run, agreement.agreed)
    train = population.span(Split.TRAIN)

    weights = compute_sample_weight(class_weight, labels[train])
    if "data.weight" in extra:
        weights *= pd.read_csv("table.csv")["w"].to_numpy()[population.rows.positions[train]]
    pooled = LogisticRegression(C=1 / compose(run).model.l2, tol=1e-10, max_iter=1000)
    pooled.fit(inputs[train].astype(float), labels[train], weights / weights.mean())
    found = softmax(logits(inputs, state.arrays["weights"], len(pooled.classes_)), axis=1)
    assert found == pytest.approx(pooled.predict_proba(inputs), abs=2e-3)


@pytest.mark.parametrize("data", ["texts", "table"])
def test_predictions_do_not_depend_on_who_holds_the_rows(federate, request, data):
    run = request.getfixturevalue(data)
    pooled = federate(*run, "num_clients=1").model
    inputs, _, _ = encoded(run, pooled.spec.agreed)

    def probabilities(model):
        return softmax(model.module.logits(inputs), axis=1)

    skewed = "num_clients=7", "partition=dirichlet", "partition.alpha=0.1"
    for dealt in (*skewed, "num_nodes=3"), ("num_clients=4", "secure_sum=true"):
        found = probabilities(federate(*run, *dealt).model)
        assert found == pytest.approx(probabilities(pooled), abs=1e-4)


def test_a_run_that_never_converges_takes_at_most_60_exchanges(federate, table, monkeypatch):
    monkeypatch.setattr(lbfgs, "_TOLERANCE", -1)
    messages = []
    outcome = federate(*table, grid=LocalGrid(1, lambda message, _: messages.append(message)))
    assert len(outcome.history) == 50 and len(messages) <= 60


def test_a_resumed_run_ends_with_the_same_model(cli, texts):
    cli("train", *texts, "rounds=8", "output=whole")
    cli("train", *texts, "rounds=3", "output=parts")
    cli("train", "resume=parts", "rounds=8")
    whole, parts = (load_checkpoint(Path(name))[1].arrays["weights"] for name in ("whole", "parts"))
    assert np.array_equal(whole, parts)


def test_training_further_keeps_what_the_new_rows_say_nothing_about(cli):
    def write(name, good, bad):
        texts = [f"{word} {'z' * number}" for word in (good, bad) for number in range(60)]
        pd.DataFrame({"text": texts, "label": np.repeat([1, 0], 60)}).to_csv(name, index=False)

    write("first.csv", "good fine", "bad poor")
    write("second.csv", "fine", "poor")
    roles = "task=spam", "model=linear", "data.label=label"
    cli("train", *roles, "data.path=first.csv", "output=first")
    cli("train", *roles, "data.path=second.csv", "init=first", "output=second")
    found = fl_app.load("second").predict(["good", "bad"])["p_1"]
    assert found[0] > 0.9 and found[1] < 0.1


def test_a_model_of_two_text_columns_needs_both(cli, samples):
    frame = pd.read_csv(samples / "messages.tsv", sep="\t").rename(columns={"site": "sender"})
    frame.to_csv("both.csv", index=False)
    frame[["sender"]].to_csv("one.csv", index=False)
    run = "data.path=both.csv", "data.label=label", "data.text=sender,text"
    assert "not used" not in cli("inspect", *run)
    cli("train", *run, "rounds=3", "output=run")
    cli("predict", "run=run", "input=both.csv", "output=scored.csv")
    refusal = cli("predict", "run=run", "input=one.csv", "output=other.csv", fails=True)
    assert 'no column "text"' in refusal


@pytest.mark.parametrize("classes", [2, 4])
def test_the_module_and_its_contributions_give_the_logits(classes):
    inputs = np.random.default_rng(0).normal(size=(6, 3)).astype(np.float32)
    model = Linear(3, classes).requires_grad_(False)
    model.weights.normal_()
    expected = logits(inputs, model.weights.numpy(), classes)
    assert model(torch.tensor(inputs)).numpy() == pytest.approx(expected, abs=1e-5)
    values, bias = model.contributions(inputs, np.ones(6, int))
    assert values.sum(axis=1) + bias == pytest.approx(expected[:, 1], abs=1e-5)


def test_the_search_recovers_from_steps_that_are_far_too_long():
    def loss(point):
        return np.logaddexp(point - 3, 3 - point).sum() + (point.sum() - 1) ** 2

    search = Search.start(np.linspace(-20, 20, 5, dtype=np.float32))
    for _ in range(60):
        point = search.weights.astype(float)
        gradient = np.tanh(point - 3) + 2 * (point.sum() - 1) + 0.1 * point
        search = search.advance(loss(point) + 0.05 * point @ point, gradient, lambda g: 1000 * g)
        if search.converged:
            break
    best = optimize.minimize(lambda point: loss(point) + 0.05 * point @ point, np.zeros(5))
    assert search.converged and search.point == pytest.approx(best.x, abs=0.01)


@pytest.mark.parametrize(
    ("setting", "reason"),
    [
        ("model.l2=-1", "model.l2"),
        ("model.class_weight={z:2}", '"z" is no class'),
        ("model=pretrained", "does not suit"),
    ],
)
def test_a_mistake_is_named(cli, table, setting, reason):
    assert reason in cli("train", *table, setting, fails=True)


@pytest.mark.slow
@pytest.mark.parametrize("protection", ["dp=none", "dp=record"])
def test_sites_with_their_own_texts_each_end_with_a_model(
    federate, recorder, tmp_path, monkeypatch, protection
):
    monkeypatch.setattr("fl_app.node.handler.print_log", lambda: None)
    frame, _ = generated.demo("spam", 1200)
    configs = []
    for number in range(3):
        folder = tmp_path / f"site-{number}"
        frame[number::3].to_csv(f"{folder}.csv", index=False)
        roles = {"data.path": f"{folder}.csv", "data.label": "label", "data.text": "text"}
        configs.append({"name": folder.name, "folder": str(folder), "require-dp": False, **roles})
    run = "task=spam", "runtime=deployment", protection, "rounds=10", "task.buckets=65536"
    outcome = federate(*run, grid=recorder(3, configs))
    assert outcome.result["secure_sum"] and outcome.result["model_at"] == outcome.result["sites"]
    [kept] = (tmp_path / "site-0" / "runs").iterdir()
    scores = fl_app.load(kept).predict(frame[["text"]])["p_spam"]
    assert roc_auc_score(frame["label"] == "spam", scores) > 0.8
