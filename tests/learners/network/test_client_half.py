"""SCAFFOLD, FedPer and a user's client half: against their papers, and wherever they run."""

import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.utils import parameters_to_vector, vector_to_parameters

import fl_app
from fl_app.config.compose import compose
from fl_app.data.splits import Split
from fl_app.errors import UserError
from fl_app.inference.saved_model import Model, build_module
from fl_app.learners.network import client_half
from fl_app.learners.network.strategies import Strategy
from fl_app.learners.network.strategies.fedavg import FedAvg, draw_cohort
from fl_app.node.site import delivery
from fl_app.node.site.delivery import make_site_model
from fl_app.protocol.messages import Plan
from fl_app.server import training
from fl_app.tasks.population import load_population

# One batch per client makes the order of its rows immaterial, and only the last round is scored.
PLAIN = [
    "task=fraud",
    "model=mlp",
    "data.size=600",
    "model.hidden=4",
    "model.dropout=0",
    "rounds=4",
    "eval_every=9",
    "client.epochs=3",
    "client.batch_size=600",
    "client.lr=0.2",
    "clients_per_round=3",
]
STATEFUL = ["strategy=scaffold", "strategy=fedper"]


def flat(module):
    return parameters_to_vector(module.parameters()).detach()


class Scalar(nn.Module):
    """One weight, from 0, as the second class's logit."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(1))

    def forward(self, rows):
        return torch.cat([torch.zeros(1), self.weight]).expand(len(rows), 2)


def quadratic(logits, labels):
    """Class 0 has the gradient w - 1, and class 1 has 2 (w + 1)."""
    weight = logits[:, 1]
    return torch.where(labels == 0, (weight - 1) ** 2 / 2, (weight + 1) ** 2).mean()


@pytest.mark.parametrize(("rounds", "expected"), [(1, -0.15625), (2, -0.2568359375)])
def test_scaffold_gives_the_values_worked_out_by_hand(tmp_path, rounds, expected):
    """Algorithm 1 with option II, for K = 2 local steps at a rate of 1/4.

    Round 1, from x = 0:
        a: y = 0.25, 0.4375, so c_a = -0.875        b: y = -0.5, -0.75, so c_b = 1.5
        x = -0.15625 and c = 0.3125
    Round 2, with the corrections c - c_a = 1.1875 and c - c_b = -1.1875:
        a: y = -0.1640625, -0.169921875             b: y = -0.28125, -0.34375
        x = -0.2568359375
    """
    folds = ["train"] * 4 + ["validation", "test"]
    a, b = (pd.DataFrame({"x": np.arange(6.0), "y": label, "fold": folds}) for label in (0, 1))
    settings = {
        "strategy": "scaffold",
        "data": {"label": "y", "split": "fold"},
        "model": {"_target_": Scalar},
        "client": {"loss": quadratic, "lr": 0.25, "epochs": 2},
        "rounds": rounds,
        "eval_every": 9,
        "output": tmp_path,
    }
    run = fl_app.train(settings, data={"a": a, "b": b})
    weights = safetensors.torch.load_file(run.folder / "model" / "weights.safetensors")
    assert weights["weight"].item() == pytest.approx(expected, abs=1e-7)


class ByHand:
    """A run's clients and cohorts, for plain PyTorch loops."""

    def __init__(self, federate, *overrides):
        settings = compose([*PLAIN, *overrides])
        self.outcome = federate(*PLAIN, *overrides)
        model = self.outcome.model
        self.population = population = load_population(settings)
        self.examples = population.examples(model.spec.agreed)
        self.network = build_module(model.task, settings.model, model.spec.agreed, settings.seed)
        self.rows = np.diff(population.bounds[Split.TRAIN])
        plan = Plan(settings=settings, run="test", trainers={"all": population.clients})
        self.cohorts = [draw_cohort(plan, "all", number, FedAvg()).ids for number in range(1, 5)]

    def loss(self, weights, client, split=Split.TRAIN):
        rows = self.population.span(split, range(client, client + 1))
        vector_to_parameters(weights.clone(), self.network.parameters())
        logits = self.network(torch.as_tensor(self.examples.inputs[rows]))
        return cross_entropy(logits, torch.as_tensor(self.examples.labels[rows]))

    def gradient(self, weights, client):
        loss = self.loss(weights, client)
        return parameters_to_vector(torch.autograd.grad(loss, self.network.parameters()))

    def mean(self, vectors, clients):
        shares = self.rows[clients] / self.rows[clients].sum()
        return torch.tensor(shares, dtype=torch.float32) @ torch.stack(vectors)


@pytest.mark.parametrize("momentum", [0.0, 0.5])
def test_scaffold_equals_a_plain_loop_with_sampled_unequal_clients(federate, momentum):
    run = ByHand(federate, "strategy=scaffold", "strategy.lr=0.7", f"client.momentum={momentum}")
    everyone = np.arange(len(run.rows))
    x = flat(run.network)
    controls = [torch.zeros_like(x) for _ in everyone]
    for cohort in run.cohorts:
        control, trained = run.mean(controls, everyone), []
        for client in cohort:
            y, velocity = x, 0
            for _ in range(3):
                corrected = run.gradient(y, client) - controls[client] + control
                velocity = momentum * velocity + corrected
                y = y - 0.2 * velocity
            option_2 = controls[client] - control + (x - y) / (3 * 0.2)
            controls[client] = run.gradient(x, client) if momentum else option_2
            trained.append(y)
        x = x + 0.7 * (run.mean(trained, cohort) - x)
    torch.testing.assert_close(flat(run.outcome.model.module), x, atol=1e-5, rtol=0)


def test_fedper_equals_a_plain_loop_and_scores_each_client_with_its_own_layers(federate):
    run = ByHand(federate, "strategy=fedper")
    x, heads = flat(run.network), {}
    body = len(x) - (4 * 2 + 2)

    def own(client):
        return torch.cat([x[:body], heads.get(client, x[body:])])

    for cohort in run.cohorts:
        trained = []
        for client in cohort:
            y = own(client)
            for _ in range(3):
                y = y - 0.2 * run.gradient(y, client)
            heads[client] = y[body:]
            trained.append(y)
        x = run.mean(trained, cohort)
    torch.testing.assert_close(flat(run.outcome.model.module), x, atol=1e-5, rtol=0)

    tested = np.diff(run.population.bounds[Split.TEST])
    losses = [run.loss(own(client), client, Split.TEST).item() for client in range(len(tested))]
    assert run.outcome.result["test"]["loss"] == pytest.approx(np.average(losses, weights=tested))


def test_each_round_trains_at_the_rate_of_the_schedule(federate):
    run = ByHand(federate, "client.schedule=linear")
    x = flat(run.network)
    for rate, cohort in zip([0.2, 0.15, 0.1, 0.05], run.cohorts, strict=True):
        trained = []
        for client in cohort:
            y = x
            for _ in range(3):
                y = y - rate * run.gradient(y, client)
            trained.append(y)
        x = run.mean(trained, cohort)
    torch.testing.assert_close(flat(run.outcome.model.module), x, atol=1e-5, rtol=0)


def opposed_clients():
    """Two clients whose labels follow one column in opposite ways."""
    x = np.random.default_rng(0).normal(size=(2, 400))
    return {
        "up": pd.DataFrame({"x": x[0], "y": x[0] > 0}),
        "down": pd.DataFrame({"x": x[1], "y": x[1] < 0}),
    }


def test_fedper_gives_each_client_a_model_that_predict_takes(tmp_path):
    frames = opposed_clients()
    run = fl_app.train(
        "strategy=fedper", "data.label=y", "rounds=5", f"output={tmp_path}", data=frames
    )
    assert run.result["test"]["accuracy"] > 0.9
    for name, frame in frames.items():
        predicted = fl_app.load(tmp_path / "clients" / name).predict(frame)["prediction"]
        assert (predicted.str.lower() == frame["y"].astype(str).str.lower()).mean() > 0.9


@pytest.mark.slow
def test_compare_scores_each_client_with_its_personal_model(tmp_path):
    settings = "strategy=fedper", "data.label=y", "rounds=5", "seeds=1", f"output={tmp_path}"
    means = fl_app.compare(*settings, data=opposed_clients()).means["accuracy"]
    assert means["federated"] > 0.9 and means["centralized"] < 0.65


@pytest.mark.slow
def test_a_site_s_model_builds_on_its_personal_one(federate, banks, recorder, monkeypatch):
    monkeypatch.setattr(delivery, "make_site_model", make_site_model)
    monkeypatch.setattr("fl_app.server.one_party.train_alone", lambda *_: None)
    monkeypatch.setattr("fl_app.server.one_party.fine_tune", lambda *_: None)
    run = "task=fraud", "strategy=fedper", "runtime=deployment", "dp=none", "num_nodes=3"
    federate(*run, "rounds=2", grid=recorder(3, banks))
    for bank in banks:
        latest = Path(bank["folder"], "latest")
        own, shared = (Model.load(run / "model").module for run in (latest, latest / "shared"))
        assert torch.equal(own.hidden[0].weight, shared.hidden[0].weight)
        assert not torch.equal(own.output.weight, shared.output.weight)


def test_fedper_tests_the_personal_layers_of_the_best_round(federate):
    overfitting = *PLAIN, "strategy=fedper", "eval_every=1", "model.hidden=64", "client.epochs=6"
    longer = federate(*overfitting, "rounds=30").result
    assert 1 < longer["best_round"] < 25
    assert federate(*overfitting, f"rounds={longer['best_round']}").result["test"] == longer["test"]


@pytest.mark.parametrize("strategy", STATEFUL)
def test_nodes_masks_and_blocks_change_nothing(federate, strategy, monkeypatch):
    everyone = *PLAIN, strategy, "clients_per_round=null"
    expected = flat(federate(*everyone).model.module)
    monkeypatch.setattr(client_half, "NUMBERS_AT_ONCE", 1)
    for other in "num_nodes=3", "secure_sum=true":
        found = flat(federate(*everyone, other).model.module)
        torch.testing.assert_close(found, expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("strategy", STATEFUL)
def test_state_goes_back_to_an_old_checkpoint(federate, strategy, tmp_path, monkeypatch):
    """The clients are five rounds ahead of the checkpoint, as after a kill."""
    settings = *PLAIN, strategy, "eval_every=1"
    whole = federate(*settings, "rounds=9")
    federate(*settings, "rounds=2", f"output={tmp_path / 'run'}")
    with monkeypatch.context() as patch:
        patch.setattr(training, "save_checkpoint", lambda *_: None)
        patch.setattr("fl_app.server.rounds.Rounds.checkpoint_seconds", np.inf)
        federate(f"resume={tmp_path / 'run'}", "rounds=7")
    for output in "copy", "run":
        resumed = federate(
            f"resume={tmp_path / 'run'}", "rounds=9", f"output={tmp_path / output}", "num_nodes=2"
        )
        torch.testing.assert_close(flat(resumed.model.module), flat(whole.model.module))
        assert resumed.result["test"] == pytest.approx(whole.result["test"], abs=1e-5)


def test_lost_state_is_not_silently_begun_anew(federate, tmp_path):
    federate(*PLAIN, "strategy=scaffold", f"output={tmp_path}")
    (tmp_path / "clients" / "state.sqlite").unlink()
    with pytest.raises(UserError, match="state after round 4 is gone"):
        federate(f"resume={tmp_path}", "rounds=5")


@pytest.mark.slow
def test_sites_keep_their_state_through_a_failed_sum(federate, banks, recorder, tmp_path):
    run = (
        "task=fraud",
        "strategy=scaffold",
        "runtime=deployment",
        "dp=none",
        "num_nodes=3",
        "rounds=4",
    )
    whole = federate(*run, grid=recorder(3, banks))

    class LosesOneReply(recorder):
        lost = False

        def pull_messages(self, message_ids):
            replies = super().pull_messages(message_ids)
            if replies and not self.lost and self.heard[-1].request.round == 3:
                self.lost = True
                replies[0].content["arrays"].clear()
            return replies

    grid = LosesOneReply(3, banks)
    repeated = federate(*run, grid=grid)
    assert sum(heard.request.round == 3 for heard in grid.heard) == 6
    torch.testing.assert_close(flat(repeated.model.module), flat(whole.model.module))
    assert len(list(tmp_path.glob("alder/runs/*/clients/state.sqlite"))) == 2


@pytest.mark.slow
def test_memory_does_not_grow_with_the_clients_state(federate, monkeypatch):
    monkeypatch.setattr(client_half, "NUMBERS_AT_ONCE", 2**17)
    run = "task=journey", "strategy=scaffold", "data.size=1000", "model.hidden=128", "rounds=2"
    federate(*run, "rounds=1", "clients_per_round=2")  # reads the data
    tracemalloc.start()
    outcome = federate(*run, "clients_per_round=null")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    all_states = outcome.history[0]["clients"] * 4 * len(flat(outcome.model.module))
    assert peak < all_states / 2


class Forgetful(Strategy):
    def sums(self, layout):
        return {"count": ()}


class Unbatched(Strategy):
    def correction(self, clients):
        return clients.weights


@pytest.mark.parametrize(
    ("overrides", "said"),
    [
        ([f"strategy._target_={__name__}.Forgetful"], r'report\["count"\] must have the shape'),
        ([f"strategy._target_={__name__}.Unbatched"], "a row for each client"),
        ([f"strategy._target_={__name__}.Unbatched", "+strategy.rho=1"], "takes no strategy.rho"),
        (["strategy._target_=argparse.Namespace"], "no subclass"),
        (["strategy._target_=math.pi"], "no subclass"),
        (["strategy=fedper", "strategy.personal=[head]"], "no layer head, but hidden.0, output"),
        (["strategy=scaffold", "dp=client", "dp.epsilon=4"], "does not cover strategy=scaffold"),
    ],
)
def test_mistakes_are_named(federate, overrides, said):
    with pytest.raises(UserError, match=said):
        federate(*PLAIN, *overrides)


@pytest.mark.slow
def test_scaffold_beats_fedavg_on_the_fedprox_papers_data(federate):
    def late_accuracy(strategy, seed):
        run = "experiment=fedprox_paper", "stragglers=0", f"strategy={strategy}", f"seed={seed}"
        return np.mean([row["validation_accuracy"] for row in federate(*run).history[-20:]])

    gains = [late_accuracy("scaffold", seed) - late_accuracy("fedavg", seed) for seed in range(5)]
    assert np.mean(gains) > 0.02


def test_a_sweep_refuses_a_clash_before_its_first_run(cli, tmp_path):
    sweep = "train", "-m", "strategy=fedavg,scaffold", "dp=client", "dp.epsilon=4", "output=sweep"
    assert "At strategy=scaffold: The privacy" in cli(*sweep, fails=True)
    assert not (tmp_path / "sweep").exists()
