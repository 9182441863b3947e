"""Strategies against Flower's, against their papers' formulas and against plain PyTorch loops."""

import copy

import numpy as np
import pytest
import torch
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.serverapp.strategy import FedAvg
from torch.nn.utils import parameters_to_vector

from fl_app.config.compose import compose
from fl_app.data.splits import Split
from fl_app.errors import UserError
from fl_app.inference.saved_model import build_module
from fl_app.learners.network.strategies import Aggregate, Replies, Round, strategy_for
from fl_app.learners.network.weights import Layout
from fl_app.runtimes.flower.local_ids import act_as_server
from fl_app.runtimes.local import LocalGrid
from fl_app.server.coordinator import coordinate
from fl_app.tasks.population import load_population

# One batch per client makes the order of its rows immaterial, and only the last round is scored.
PLAIN = (
    "task=fraud data.size=600 model.hidden=4 model.dropout=0 rounds=2 eval_every=9 client.epochs=3 "
    "client.batch_size=600 client.optimizer=sgd client.lr=0.2 client.clip=null"
)


class Replay:
    """A finished run, and its clients as plain PyTorch loops."""

    def __init__(self, overrides):
        self.settings = settings = compose(f"{PLAIN} {overrides}".split())
        model = coordinate(LocalGrid(settings.num_nodes or 1), settings).model
        population, schema = load_population(settings), model.spec.agreed
        self.trained = parameters_to_vector(model.module.parameters()).detach()
        self.start = build_module(model.task, settings.model, schema, settings.seed)
        self.examples = population.examples(schema)
        self.clients = [
            population.span(Split.TRAIN, range(c, c + 1)) for c in range(population.clients)
        ]

    def train(self, network, rows, mu=0.0):
        received, network = parameters_to_vector(network.parameters()), copy.deepcopy(network)
        inputs = self.examples.inputs[rows]
        labels = torch.as_tensor(self.examples.labels[rows]).long()
        for _ in range(3):
            distance = parameters_to_vector(network.parameters()) - received.detach()
            loss = torch.nn.functional.cross_entropy(network(torch.as_tensor(inputs)), labels)
            network.zero_grad()
            (loss + mu / 2 * distance.square().sum()).backward()
            for parameter in network.parameters():
                parameter.data -= 0.2 * parameter.grad
        return network

    def check(self, network):
        expected = parameters_to_vector(network.parameters()).detach()
        assert (expected - parameters_to_vector(self.start.parameters())).abs().max() > 0.05
        torch.testing.assert_close(self.trained, expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("overrides", "mu"), [("strategy=fedavg", 0.0), ("strategy=fedprox strategy.mu=2", 2.0)]
)
def test_rounds_equal_plain_clients_under_flowers_fedavg(overrides, mu):
    replay = Replay(f"{overrides} num_nodes=2")
    network = copy.deepcopy(replay.start)
    assert len({len(rows) for rows in replay.clients}) > 1
    for round_ in (1, 2):
        replies = [
            RecordDict(
                {
                    "arrays": ArrayRecord(replay.train(network, rows, mu).state_dict()),
                    "metrics": MetricRecord({"num-examples": len(rows)}),
                }
            )
            for rows in replay.clients
        ]
        arrays, _ = FedAvg().aggregate_train(round_, [Message(r, 0, "train") for r in replies])
        network.load_state_dict(arrays.to_torch_state_dict())
    replay.check(network)


@pytest.mark.parametrize("nodes", [1, 3])
def test_cyclic_hands_one_model_from_client_to_client(nodes):
    replay = Replay(f"strategy=cyclic num_nodes={nodes}")
    network = replay.start
    for rows in replay.clients * 2:
        network = replay.train(network, rows)
    replay.check(network)


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        # The updates are 3 and then -4, and the weight starts at 1.
        ("strategy=fedavg", [4, 0]),
        # Hsu et al.: v = 3, then 0.5 * 3 - 4 = -2.5.
        ("strategy=fedavgm strategy.lr=2 strategy.momentum=0.5", [7, 2]),
        # Reddi et al., from v = tau² = 1: m = 1.5 and v = 3, then m = -1.25 and v = 6.25.
        (
            "strategy=fedadam strategy.lr=2 strategy.momentum=0.5 strategy.beta2=0.75 "
            "strategy.tau=1",
            [1 + 3 / (3**0.5 + 1), 1 + 3 / (3**0.5 + 1) - 2.5 / 3.5],
        ),
        # The same v, with the update itself in place of m.
        (
            "task=journey strategy=fedrmsprop strategy.lr=2 strategy.beta2=0.75 strategy.tau=1",
            [1 + 6 / (3**0.5 + 1), 1 + 6 / (3**0.5 + 1) - 8 / 3.5],
        ),
    ],
)
def test_server_optimisers_follow_their_papers(overrides, expected):
    strategy = strategy_for(compose(overrides.split()))
    layout = Layout(torch.nn.Linear(1, 1, bias=False))
    weight, state = 1.0, strategy.first_state(layout)
    for update, after in zip([3.0, -4.0], expected, strict=True):
        round_ = Round(1, layout, np.array([weight]), clients=1)
        change, state = strategy.step(round_, state, Aggregate(np.full(1, update)))
        weight += change[0]
        assert weight == pytest.approx(after, abs=1e-6)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("median", [3, 10]),
        ("trimmed_mean", [(2 + 3 + 6) / 3, (0 + 10 + 11) / 3]),
        # All but the outlier, weighted by their rows.
        ("multikrum", [(1 + 2 + 3 + 6 * 5) / 8, (0 + 10 + 11 + 12 * 5) / 8]),
    ],
)
def test_robust_strategies_leave_out_an_outlier(name, expected):
    updates = np.array([[2, 10], [3, 11], [1e3, -1e3], [6, 12], [1, 0]])
    replies = Replies(np.arange(5), np.array([1, 1, 900, 5, 1]), np.zeros(5), updates)
    round_ = Round(1, Layout(torch.nn.Linear(1, 1)), np.zeros(2), clients=5)
    act_as_server()
    strategy = strategy_for(compose([f"strategy={name}"]))
    change, _ = strategy.step(round_, {}, Aggregate(updates.mean(0), replies=replies))
    assert change == pytest.approx(expected)


@pytest.mark.parametrize(
    ("overrides", "sentence"),
    [
        ("strategy=median num_clients=2", "at least 3 updates"),
        ("strategy=median num_clients=4 dropouts=0.3", "at least 3 updates"),
        ("strategy=trimmed_mean num_clients=3", "removes nobody"),
        ("strategy=multikrum num_clients=4", "Krum needs more than 4"),
        ("strategy=fedavg num_clients=4 attack.share=0.2", "is nobody"),
        ("strategy=fedavg stragglers=1", "trains nothing"),
    ],
)
def test_settings_that_cannot_work_are_refused(overrides, sentence):
    asked = []
    grid = LocalGrid(1, lambda message, _: asked.append(message.content["ask"]["request"]))
    with pytest.raises(UserError, match=sentence):
        coordinate(grid, compose(["task=journey", "data.size=200", *overrides.split()]))
    assert not any("Train" in request for request in asked)


def test_mu_without_fedprox_is_pointed_out(caplog):
    assert strategy_for(compose(["strategy=fedavg", "strategy.mu=0.1"])).proximal({}) == 0
    assert "strategy=fedavg does not use strategy.mu" in caplog.text
