"""Flower's own strategies and mods, against Flower's own loop."""

import copy

import numpy as np
import pytest
import torch
from flwr.app import ArrayRecord, Error, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.clientapp.mod import LocalDpMod, fixedclipping_mod
from flwr.serverapp import strategy as flower
from torch.nn.functional import cross_entropy
from torch.nn.utils import parameters_to_vector

from fl_app import client_app
from fl_app.config.compose import compose
from fl_app.data.splits import Split
from fl_app.errors import UserError
from fl_app.inference.saved_model import build_module
from fl_app.learners.network.strategies import strategy_for
from fl_app.runtimes.local import LocalGrid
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
    "client.epochs=2",
    "client.batch_size=600",
    "client.lr=0.2",
]
FLOWERS = "strategy._target_=flwr.serverapp.strategy."


def flat(module):
    return parameters_to_vector(module.parameters()).detach()


def flowers_loop(strategy, model, monkeypatch, mods=()):
    """The first and the last weights of `Strategy.start`, with plain PyTorch clients."""
    settings = compose(PLAIN)
    population = load_population(settings)
    examples = population.examples(model.spec.agreed)
    start = build_module(model.task, settings.model, model.spec.agreed, settings.seed)
    app = ClientApp(mods=list(mods))

    @app.train()
    def train(message, context):
        client = context.node_config["partition-id"]
        rows = population.span(Split.TRAIN, range(client, client + 1))
        inputs, labels = torch.tensor(examples.inputs[rows]), torch.tensor(examples.labels[rows])
        network = copy.deepcopy(start)
        network.load_state_dict(message.content["arrays"].to_torch_state_dict())
        received, mu = flat(network), message.content["config"].get("proximal-mu", 0)
        losses = []
        for _ in range(2):
            loss = cross_entropy(network(inputs), labels)
            distance = parameters_to_vector(network.parameters()) - received
            network.zero_grad()
            (loss + mu / 2 * distance.square().sum()).backward()
            for parameter in network.parameters():
                parameter.data -= 0.2 * parameter.grad
            losses.append(loss.item())
        metrics = MetricRecord({"num-examples": len(rows), "train_loss": sum(losses) / 2})
        content = RecordDict({"arrays": ArrayRecord(network.state_dict()), "metrics": metrics})
        return Message(content, reply_to=message)

    monkeypatch.setattr(client_app, "app", app)
    result = strategy.start(LocalGrid(population.clients), ArrayRecord(start.state_dict()), 4)
    final = copy.deepcopy(start)
    final.load_state_dict(result.arrays.to_torch_state_dict())
    assert (flat(final) - flat(start)).abs().max() > 0.01
    return flat(final)


@pytest.mark.parametrize(
    ("name", "arguments", "secure"),
    [
        ("FedYogi", {}, False),
        ("FedYogi", {"eta": 0.05, "beta_1": 0.5}, True),
        ("FedAdam", {}, True),
        ("FedAvgM", {"server_momentum": 0.9}, True),
        ("FedProx", {"proximal_mu": 2.0}, True),
        ("FedMedian", {}, False),
        ("Krum", {"num_malicious_nodes": 1}, False),
        # Flower's class collects garbage for each reply, which takes seconds.
        pytest.param(
            "QFedAvg", {"client_learning_rate": 0.2, "q": 1}, False, marks=pytest.mark.slow
        ),
    ],
)
def test_a_strategy_gives_the_weights_of_flowers_own_loop(
    federate, monkeypatch, name, arguments, secure
):
    own = [f"+strategy.{key}={value}" for key, value in arguments.items()]
    model = federate(*PLAIN, FLOWERS + name, *own, f"secure_sum={secure}").model
    strategy = getattr(flower, name)(fraction_evaluate=0.0, **arguments)
    expected = flowers_loop(strategy, model, monkeypatch)
    torch.testing.assert_close(flat(model.module), expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("strategy", [["FedYogi"], ["FedAvgM", "+strategy.server_momentum=0.9"]])
def test_its_attributes_survive_a_resume(federate, tmp_path, strategy):
    named = FLOWERS + strategy[0]
    whole = federate(*PLAIN, named, *strategy[1:])
    federate(*PLAIN, named, *strategy[1:], "rounds=2", f"output={tmp_path}")
    with pytest.raises(UserError, match="give the same here"):
        federate(f"resume={tmp_path}", "rounds=4")
    resumed = federate(f"resume={tmp_path}", named, "rounds=4")
    assert resumed.result["best_round"] == 4
    assert torch.equal(flat(resumed.model.module), flat(whole.model.module))


def test_it_keeps_its_own_defaults_beside_a_task_s():
    def tau(*overrides):
        settings = compose(["task=journey", FLOWERS + "FedYogi", *overrides])
        return strategy_for(settings)._inner.tau

    assert tau() == flower.FedYogi().tau != compose(["task=journey"]).strategy.tau
    assert tau("strategy.tau=0.5") == 0.5


def test_one_that_needs_only_the_mean_works_under_dp(federate):
    private = "dp=record", "dp.epsilon=4", "rounds=2"
    assert federate("task=fraud", FLOWERS + "FedYogi", *private).result["privacy"]["epsilon"] <= 4


@pytest.mark.parametrize(
    ("overrides", "said"),
    [
        (["FedMedian", "secure_sum=true"], "FedMedian needs each client's own update"),
        (["FedAvg", "+strategy.fraction_train=0.5"], "set clients_per_round"),
        (["FedYogi", "+strategy.etta=1"], "takes no strategy.etta"),
        (["QFedAvg"], "client_learning_rate"),
        (["Bulyan", "+strategy.num_malicious_nodes=2"], "gave no weights"),
        (["FedAvg", "+strategy.weighted_by_key=rows"], "cannot aggregate"),
        (["FedAvg", "+strategy.min_available_nodes=9"], "waits for more than the round's 5"),
    ],
)
def test_a_strategy_that_cannot_work_says_so(federate, overrides, said, monkeypatch):
    monkeypatch.setattr("flwr.serverapp.strategy.strategy_utils.sleep", lambda _: None)
    with pytest.raises(UserError, match=said):
        federate(*PLAIN, FLOWERS + overrides[0], *overrides[1:])


clipping = LocalDpMod(clipping_norm=0.05, sensitivity=0.0, epsilon=1.0, delta=1e-5)


def halving(message, context, call_next):
    reply = call_next(message, context)
    arrays = reply.content["arrays"].to_torch_state_dict()
    reply.content["arrays"] = ArrayRecord({name: array / 2 for name, array in arrays.items()})
    reply.content["metrics"]["num-examples"] = 1 + context.node_config["partition-id"]
    return reply


@pytest.mark.parametrize("secure", [False, True])
def test_mods_act_on_each_client_as_in_a_client_app(federate, monkeypatch, secure):
    mods = f"client.mods=[{__name__}.halving,{__name__}.clipping]"
    model = federate(*PLAIN, mods, f"secure_sum={secure}").model
    strategy = flower.FedAvg(fraction_evaluate=0.0)
    expected = flowers_loop(strategy, model, monkeypatch, [halving, clipping])
    torch.testing.assert_close(flat(model.module), expected, atol=1e-5, rtol=0)


def clipped_by_clients():
    inner = flower.FedAvg(fraction_evaluate=0.0)
    return flower.DifferentialPrivacyClientSideFixedClipping(inner, 0.0, 0.05, 5)


def test_a_mod_gets_the_config_of_flowers_strategy(federate, monkeypatch):
    target = f"strategy._target_={__name__}.clipped_by_clients"
    model = federate(*PLAIN, target, "client.mods=[flwr.clientapp.mod.fixedclipping_mod]").model
    expected = flowers_loop(clipped_by_clients(), model, monkeypatch, [fixedclipping_mod])
    torch.testing.assert_close(flat(model.module), expected, atol=1e-5, rtol=0)


def failing(message, context, call_next):
    return Message(Error(0, "no battery"), reply_to=message)


def remembering(message, context, call_next):
    context.state["seen"] = MetricRecord({"rounds": 1})
    return call_next(message, context)


def shrinking(message, context, call_next):
    reply = call_next(message, context)
    reply.content["arrays"] = ArrayRecord([np.zeros(3)])
    return reply


@pytest.mark.parametrize(
    ("mod", "extra", "said"),
    [
        (f"{__name__}.failing", [], "no battery"),
        (f"{__name__}.remembering", [], "context.state"),
        (f"{__name__}.shrinking", [], "names and shapes"),
        ("flwr.clientapp.mod.LocalDpMod", [], "is not a mod"),
        (f"{__name__}.halving", ["dp=record", "dp.epsilon=1"], "does not cover client.mods"),
    ],
)
def test_a_mod_that_cannot_work_says_so(federate, mod, extra, said):
    with pytest.raises(UserError, match=said):
        federate(*PLAIN, f"client.mods=[{mod}]", *extra)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("setting", "code"),
    [
        ("client.mods=[{}]", f"{__name__}.clipping"),
        ("client.loss={}", "torch.nn.functional.multi_margin_loss"),
        ("strategy._target_={}", "fl_app.learners.network.strategies.flower.flower.FedAvg"),
    ],
)
def test_a_site_runs_only_code_that_it_trusts(federate, banks, recorder, setting, code):
    run = (
        "task=fraud",
        "runtime=deployment",
        "dp=none",
        "num_nodes=3",
        "rounds=1",
        setting.format(code),
    )
    with pytest.raises(UserError, match=f"does not trust the code {code}"):
        federate(*run, grid=recorder(3, banks))
    trusting = [bank | {"trust": code} for bank in banks]
    assert federate(*run, grid=recorder(3, trusting)).result["secure_sum"]


def test_a_site_needs_no_trust_for_flowers_own_strategies(federate, banks, recorder):
    run = (
        "task=fraud",
        "runtime=deployment",
        "dp=none",
        "num_nodes=3",
        "rounds=2",
        FLOWERS + "FedYogi",
    )
    assert federate(*run, grid=recorder(3, banks)).result["secure_sum"]
