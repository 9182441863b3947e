import json

import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import torch
from flwr.app import Array
from sklearn.metrics import roc_auc_score

from fl_app.config.compose import compose
from fl_app.data.splits import Split
from fl_app.errors import UserError
from fl_app.inference.saved_model import ModelSpec
from fl_app.runtimes.local import LocalGrid
from fl_app.tasks.models import MLP, TextGRU
from fl_app.tasks.population import load_population

SMALL = "data.size=600", "rounds=3"


@pytest.mark.parametrize("task", ["spam", "fraud", "journey"])
def test_weights_depend_on_the_seed_and_not_on_the_nodes(federate, task):
    def weights(*overrides):
        return federate(f"task={task}", *SMALL, *overrides).model.weights

    assert np.array_equal(weights(), weights())
    assert not np.array_equal(weights(), weights("seed=1"))
    np.testing.assert_allclose(weights("num_nodes=3"), weights(), atol=1e-4)


@pytest.mark.parametrize("task", ["spam", "fraud"])
def test_saved_weights_give_the_reported_figures_in_the_plain_module(cli, tmp_path, task):
    model = {"spam": "model=gru", "fraud": "model=mlp"}[task]
    cli("train", f"task={task}", model, *SMALL, "output=run")
    state = safetensors.torch.load_file("run/model/weights.safetensors")
    if task == "spam":
        network = TextGRU(len(state["embedding.weight"]), 2, 32, 0.0, 32)
    else:
        network = MLP(state["hidden.0.weight"].shape[1], 2, 64, 0.0)
    network.load_state_dict(state)

    population = load_population(compose([f"task={task}", *SMALL]))
    examples = population.examples(ModelSpec.load(tmp_path / "run" / "model").agreed)
    rows = population.span(Split.TEST)
    with torch.no_grad():
        chances = network(torch.as_tensor(examples.inputs[rows])).softmax(1)[:, 1]
    result = json.loads((tmp_path / "run" / "result.json").read_text())
    expected = roc_auc_score(examples.labels[rows], chances)
    assert result["test"]["auc"] == pytest.approx(expected, abs=1e-3)
    assert pd.read_csv("run/metrics.csv")["round"].tolist() == [1, 2, 3]


def test_test_labels_shape_neither_the_model_nor_its_round_or_threshold(
    federate, samples, tmp_path
):
    frame = pd.read_csv(samples / "payments.csv")
    settings = [f"data.path={tmp_path / 'a.csv'}", "data.label=fraud", "data.client=bank"]
    frame.to_csv(tmp_path / "a.csv", index=False)
    before, population = federate(*settings), load_population(compose(settings))
    frame.loc[population.rows.positions[population.span(Split.TEST)], "fraud"] ^= 1
    frame.to_csv(tmp_path / "a.csv", index=False)
    after = federate(*settings)
    assert np.array_equal(before.model.weights, after.model.weights)
    assert before.model.spec == after.model.spec
    assert before.result["test"]["auc"] == pytest.approx(1 - after.result["test"]["auc"], abs=1e-6)


def test_empty_clients_are_skipped(federate):
    skewed = *SMALL, "model=mlp", "num_clients=40", "partition=dirichlet", "partition.alpha=0.02"
    filled = (np.diff(load_population(compose(skewed)).bounds[Split.TRAIN]) > 0).sum()
    assert 0 < filled < 40
    assert [row["clients"] for row in federate(*skewed).history] == [filled] * 3


@pytest.mark.parametrize("spoil", [lambda sums: sums * np.nan, lambda sums: sums[:-1]])
def test_an_unfit_update_never_reaches_the_model(federate, spoil):
    def tamper(message, reply):
        if "TrainCohort" in message.content["ask"]["request"] and message.metadata.dst_node_id == 2:
            arrays = reply.content["arrays"]
            arrays["sum"] = Array(spoil(arrays["sum"].numpy()))

    with pytest.raises(UserError, match="No usable answer came from node 1"):
        federate(*SMALL, "model=mlp", grid=LocalGrid(2, tamper))


def test_divergence_stops_the_run_with_its_reason(cli):
    assert "diverged" in cli("train", *SMALL, "client.lr=1e12", fails=True)


def test_a_silent_node_meets_the_deadline(federate):
    class Silent(LocalGrid):
        def pull_messages(self, message_ids):
            return []

    with pytest.raises(UserError, match="deadline"):
        federate(*SMALL, "timeout=0.05", "deadline=0.1", grid=Silent(1))


def test_init_starts_from_the_earlier_weights_and_schema(cli, samples, tmp_path):
    cli("train", f"data.path={samples / 'banks'}", "data.label=fraud", "model.hidden=9", "output=a")
    new = f"data.path={samples / 'banks' / 'elm.csv'}"
    cli("train", new, "init=a", "client.lr=1e-9", "rounds=1", "output=b")
    first, second = (safetensors.torch.load_file(f"{r}/model/weights.safetensors") for r in "ab")
    torch.testing.assert_close(first, second)
    cards = [json.loads((tmp_path / run / "model" / "schema.json").read_text()) for run in "ab"]
    assert cards[0]["agreed"] == cards[1]["agreed"]


def test_a_run_that_nobody_ever_answers_fails(cli, tmp_path):
    printed = cli("train", *SMALL, "dropouts=0.9999", "output=run", fails=True)
    assert "No client answered in any of the 3 rounds" in printed
    assert not (tmp_path / "run" / "model").exists()


def test_validation_rows_of_one_class_are_pointed_out(federate, samples, tmp_path, caplog):
    frame = pd.read_csv(samples / "payments.csv")
    settings = [f"data.path={tmp_path / 'a.csv'}", "data.label=fraud", "select=auc", "rounds=2"]
    frame.to_csv(tmp_path / "a.csv", index=False)
    population = load_population(compose(settings))
    frame.loc[population.rows.positions[population.span(Split.VALIDATION)], "fraud"] = 0
    frame.to_csv(tmp_path / "a.csv", index=False)
    federate(*settings)
    assert "the threshold could not be tuned, and the loss chose the round" in caplog.text
