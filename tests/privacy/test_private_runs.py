"""What nodes really send under DP, against what the accounting assumes."""

import numpy as np
import pandas as pd
import pytest
from flwr.app import Error, Message
from torch import nn

from fl_app import client_app
from fl_app.config.compose import compose
from fl_app.data import generated
from fl_app.errors import UserError
from fl_app.learners.network import private_rounds
from fl_app.learners.network.private_rounds import ClippedGradients, ClippedUpdates
from fl_app.learners.noised_descent import taper
from fl_app.log import log
from fl_app.node import release
from fl_app.privacy import masking
from fl_app.privacy.accounting import Release, epsilon
from fl_app.protocol.counting import CountCells
from fl_app.protocol.messages import Plan
from fl_app.protocol.shard import Shard
from fl_app.protocol.wire import pack
from fl_app.targets.class_scores import ClassScores
from fl_app.tasks.models import MLP
from fl_app.tasks.population import load_population

RECORD, CLIENT = ("dp=record", "dp.epsilon=4"), ("dp=client", "dp.epsilon=4")
DEPLOYED = (
    "task=fraud",
    "model=mlp",
    "runtime=deployment",
    "num_nodes=3",
    "data.classes=0,1",
    "rounds=3",
)


class Normalised(nn.Sequential):
    def __init__(self, features, classes):
        super().__init__(nn.BatchNorm1d(features), nn.Linear(features, classes))


class PartlyFrozen(MLP):
    def __init__(self, features, classes):
        super().__init__(features, classes, hidden=4, dropout=0)
        self.hidden[0].weight.requires_grad_(False).fill_(0.5)


@pytest.fixture
def own_models(monkeypatch):
    for model in (Normalised, PartlyFrozen):
        monkeypatch.setattr(f"fl_app.tasks.models.{model.__name__}", model, raising=False)


@pytest.fixture
def warnings(monkeypatch):
    monkeypatch.setattr(log, "warning", lambda text, *values: heard.append(text % values))
    return (heard := [])


def answer(heard, population, clients):
    found = heard.query.compute(Shard("node 1", heard.plan, population, clients))
    return pack(found, heard.query.shapes(heard.plan))


def totals(grid, ask):
    heard, nodes = grid.of(ask), len(grid.contexts)
    for first in range(0, len(heard), nodes):
        parts = [one.sent for one in heard[first : first + nodes]]
        yield masking.unmask(parts) if heard[0].request.roster else sum(parts)


@pytest.mark.parametrize(
    ("task", "private", "cut"),
    [
        ("spam", RECORD, "partition=iid"),
        ("fraud", RECORD, "partition=dirichlet"),
        ("journey", RECORD, "partition=quantity"),
        ("spam", CLIENT, "data.client=site"),
        ("fraud", CLIENT, "data.client=bank"),
    ],
)
def test_one_unit_changes_each_count_by_at_most_one(
    federate, recorder, tmp_path, monkeypatch, task, private, cut
):
    frame, roles = generated.demo(task, 300)
    unit = frame[roles["client"]] if private is CLIENT else frame.get("case", frame.index)
    names = [f"data.{k}={v}" for k, v in roles.items() if k not in ("client", "attributes")]
    names += [f"data.attributes={','.join(roles.get('attributes', ()))}"]
    if task == "spam":
        names.append("model=gru")  # the linear model counts nothing under DP

    def run(kept):
        frame[np.asarray(kept)].to_csv(path := tmp_path / f"{kept.sum()}-{gone}.csv", index=False)
        return f"task={task}", f"data.path={path}", *names, cut, *private, "rounds=1"

    monkeypatch.setattr(release, "noised", lambda values, _: values)
    monkeypatch.setattr(Plan, "deviation", lambda *_: 1e-9)
    gone, changes = None, []
    federate(*run(unit != gone), grid=(grid := recorder(1)))
    whole = load_population(grid.heard[0].plan.settings)
    for gone in pd.unique(unit)[:4]:
        less = load_population(compose(run(unit != gone)))
        for heard in grid.of(CountCells):
            # Under dp=record a client may be a node of its own, so no row may change client.
            groups = [[range(c, c + 1)] * 2 for c in range(whole.clients)]
            if private is CLIENT:
                groups = [[range(whole.clients), range(less.clients)]]
            change = [
                answer(heard, whole, before) - answer(heard, less, after)
                for before, after in groups
            ]
            changes.append(np.linalg.norm(change))
    assert 0.9 < max(changes) <= 1 + 1e-9


@pytest.mark.parametrize(
    ("private", "secure", "variance"),
    [(RECORD, False, 3), (RECORD, True, 3 / 2), (CLIENT, False, 3), (CLIENT, True, 3 / 2)],
)
def test_the_counts_carry_the_stated_noise(federate, recorder, private, secure, variance):
    run = "task=spam", "data.size=100", "num_clients=12", "task.buckets=40000", "rounds=1"
    run += "model=gru", "data.positive=spam"  # so that no count of the classes comes first
    outcome = federate(*run, *private, f"secure_sum={secure}", grid=(grid := recorder(3)))
    stated = outcome.result["privacy"]["releases"][0]["multiplier"]
    (total,) = totals(grid, CountCells)
    assert total.std() == pytest.approx(stated * variance**0.5, rel=0.025)


@pytest.mark.parametrize(("secure", "variance"), [(False, 3), (True, 3 / 2)])
def test_updates_carry_the_stated_noise_over_a_fixed_denominator(
    federate, recorder, secure, variance
):
    run = "task=journey", "data.size=300", "clients_per_round=60", "rounds=3", "model.hidden=256"
    run += "client.lr=1e-9", "dp.clip=0.7", f"secure_sum={secure}"
    outcome = federate(*run, *CLIENT, grid=(grid := recorder(3)))
    stated = outcome.result["privacy"]["releases"][-1]
    assert (stated["rate"], stated["times"]) == (0.2, 3)
    size = len(outcome.model.weights)
    deviation = np.std([total[:size] for total in totals(grid, ClippedUpdates)])
    assert deviation == pytest.approx(0.7 * stated["multiplier"] * variance**0.5, rel=0.025)


def test_a_client_s_update_is_clipped(federate, recorder, monkeypatch):
    monkeypatch.setattr(release, "noised", lambda values, _: values)
    run = (
        "task=fraud",
        "data.size=600",
        "rounds=1",
        "client.lr=5",
        "dp.clip=0.01",
        "secure_sum=false",
    )
    size = len(federate(*run, *CLIENT, grid=(grid := recorder(5))).model.weights)
    norms = [np.linalg.norm(heard.sent[:size]) for heard in grid.of(ClippedUpdates)]
    assert norms == pytest.approx([0.01] * 5, rel=1e-4)


def test_dp_sgd_makes_exactly_the_releases_that_are_stated(federate, recorder, monkeypatch):
    made, noised, sample = [], release.noised, private_rounds.poisson_sample
    monkeypatch.setattr(release, "noised", lambda v, d: made.append(d) or noised(v, d))
    monkeypatch.setattr(
        private_rounds, "poisson_sample", lambda n, q: made.append(q) or sample(n, q)
    )
    run = "task=fraud", "model=mlp", "data.size=600", "num_clients=1", "rounds=3", "dp.clip=2"
    counts, scores, steps = federate(*run, *RECORD).result["privacy"]["releases"]
    a_step = [steps["rate"], 2 * 1.01**0.5 * steps["multiplier"]]
    expected = [counts["multiplier"]] * counts["times"] + a_step * steps["times"]
    expected.append(scores["multiplier"])
    assert made == pytest.approx(expected)


def test_a_node_with_one_client_claims_no_amplification(federate):
    run = "task=fraud", "data.size=600", "rounds=1", "clients_per_round=2", *CLIENT
    together, apart = federate(*run, "secure_sum=false"), federate(*run, "secure_sum=true")
    assert [o.result["privacy"]["releases"][-1]["rate"] for o in (together, apart)] == [0.4, 1]


@pytest.mark.secret_noise
def test_noise_and_sampling_do_not_follow_the_seed(federate, recorder):
    run = "task=journey", "data.size=300", "clients_per_round=100", "rounds=1", *CLIENT
    first, second = recorder(1), recorder(1)
    federate(*run, grid=first), federate(*run, grid=second)
    assert (first.of(CountCells)[0].sent != second.of(CountCells)[0].sent).mean() > 0.99
    heard = first.of(ClippedUpdates)[0]
    population = load_population(heard.plan.settings)
    one, other = (answer(heard, population, range(population.clients)) for _ in range(2))
    assert np.abs(one - other).max() > 1e-3


@pytest.mark.slow
def test_exact_figures_choose_neither_the_round_nor_the_threshold(federate, monkeypatch):
    # Where the noised scores show nothing, only the exact ones could move the threshold.
    nothing = ClassScores(np.zeros(ClassScores.size(2)), 2)
    monkeypatch.setattr("fl_app.server.private_loop.NoisedScores.estimate", lambda *_: nothing)
    result = federate("task=fraud", "data.size=2000", "rounds=8", "client.lr=20", *RECORD).result
    assert (result["best_round"], result["threshold"]) == (8, 0.5)
    assert result["privacy"]["outside_budget"] == ["rows", "validation", "test"]


def test_a_schema_supplied_as_public_costs_nothing(federate, recorder, tmp_path):
    run = "task=fraud", "data.size=600", "rounds=1"
    public = federate(*run, f"output={tmp_path}")
    outcome = federate(*run, *RECORD, f"public_schema={tmp_path}", grid=(grid := recorder(1)))
    assert outcome.model.spec.agreed.model_dump_json() == public.model.spec.agreed.model_dump_json()
    assert not grid.of(CountCells)
    scores, training = outcome.result["privacy"]["releases"]
    assert scores["held_out"] and not training["held_out"]
    with pytest.raises(UserError, match="does not cover what the model in init"):
        compose([*run, *RECORD, f"init={tmp_path}"])


def lose(monkeypatch, ask, times):
    """The last node's first replies of one type never arrive."""
    app, left = client_app.app, iter(range(times))

    def losing(message, context):
        reply, due = app(message, context), ask.__name__ in message.content["ask"]["request"]
        if due and context.node_id == 4 and next(left, None) is not None:
            return Message(Error(0, "lost"), reply_to=message)
        return reply

    monkeypatch.setattr(client_app, "app", losing)


@pytest.mark.slow
@pytest.mark.parametrize("ask", [CountCells, ClippedGradients])
def test_a_failed_attempt_is_charged(federate, recorder, banks, monkeypatch, ask):
    lose(monkeypatch, ask, 1)
    privacy = federate(*DEPLOYED, *RECORD, grid=(grid := recorder(3, banks))).result["privacy"]
    counts, _, steps = (stated["times"] for stated in privacy["releases"])
    assert counts == len(grid.of(CountCells)) / 3
    unsent = 9 * (ask is ClippedGradients)  # the rest of the failed round
    assert steps == len(grid.of(ClippedGradients)) / 3 + unsent
    assert counts == 2 + (ask == CountCells) and privacy["epsilon"] <= 4


def test_counting_stops_before_failures_exceed_the_budget(federate, recorder, banks, monkeypatch):
    lose(monkeypatch, CountCells, 1000)
    with pytest.raises(UserError, match=r"would exceed dp\.epsilon"):
        federate(*DEPLOYED, *RECORD, "dp.schema_share=0.6", grid=(grid := recorder(3, banks)))
    asked = grid.of(CountCells)
    assert 2 < epsilon([Release(asked[0].plan.noise, times=len(asked) // 3)], 1e-5) <= 4


@pytest.mark.parametrize(
    ("overrides", "reason"),
    [
        (["dp.epsilon=1"], "protects nothing"),
        (["dp=record", "dp.epsilon=null"], "needs a budget"),
        ([*RECORD, "dp.delta=0.5"], "dp.delta"),
        ([*RECORD, "strategy=median"], "does not cover"),
        ([*CLIENT, "dropouts=0.1"], "does not cover"),
        ([*RECORD, "model._target_=fl_app.tasks.models.Normalised"], "BatchNorm"),
    ],
)
def test_settings_that_would_void_the_guarantee_are_refused(
    federate, own_models, overrides, reason
):
    with pytest.raises(UserError, match=reason):
        federate("task=fraud", "data.size=300", *overrides)


@pytest.mark.parametrize(
    ("overrides", "reason"),
    [
        ([*CLIENT, "secure_sum=false"], "needs the secure sum"),
    ],
)
def test_a_deployment_has_rules_of_its_own(federate, recorder, banks, overrides, reason):
    with pytest.raises(UserError, match=reason):
        federate(*DEPLOYED, *overrides, grid=recorder(3, banks))


@pytest.mark.parametrize("private", [RECORD, CLIENT])
def test_frozen_weights_get_no_noise(federate, own_models, private):
    model = "model._target_=fl_app.tasks.models.PartlyFrozen"
    outcome = federate("task=fraud", "data.size=100", "rounds=1", model, *private)
    assert (outcome.model.module.hidden[0].weight == 0.5).all()


@pytest.mark.parametrize("task", ["spam", "fraud", "journey"])
@pytest.mark.parametrize("kind", ["record", "client"])
def test_too_little_data_gets_a_sentence(federate, warnings, task, kind):
    federate(f"task={task}", "data.size=40", "rounds=2", f"dp={kind}", "dp.epsilon=1")
    assert any("noise drowns this data" in warning for warning in warnings)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dataset", "kind", "epsilon", "metric", "least"),
    [
        ("bank_marketing", "record", 1, "auc", 0.92),
        ("eshop", "client", 2, "accuracy", 0.67),
    ],
)
def test_the_defaults_give_a_useful_model_within_the_budget(
    federate, real_data, warnings, dataset, kind, epsilon, metric, least
):
    run = f"dataset={dataset}", f"dp={kind}", f"dp.epsilon={epsilon}", "eval_every=1000"
    result = federate(*run).result
    assert result["privacy"]["epsilon"] <= epsilon and not warnings
    assert result["test"][metric] >= least


def test_steps_shrink_over_the_second_half_of_a_run():
    steps = [taper(n, 8) for n in range(1, 9)]
    assert steps == [1, 1, 1, 1, 1, 0.75, 0.5, 0.25]
