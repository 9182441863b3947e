"""Stragglers, drop-outs, bad clients, traffic and the rounds to a target."""

from functools import cache

import numpy as np
import pytest

from fl_app.config.compose import compose
from fl_app.learners.network.schedule import bad_clients
from fl_app.learners.network.strategies import strategy_for
from fl_app.learners.network.strategies.fedavg import draw_cohort
from fl_app.protocol.messages import Ask, Plan
from fl_app.protocol.wire import read
from fl_app.runtimes.local import LocalGrid
from fl_app.server.coordinator import coordinate

SMALL = "task=journey data.size=400 num_clients=10 rounds=3 client.optimizer=sgd client.lr=0.1"


@cache
def run(overrides, nodes=1):
    return coordinate(LocalGrid(nodes), compose(overrides.split()))


def rounds_of(overrides, clients=10):
    plan = Plan(settings=compose(overrides.split()), run="a", trainers={"node": clients})
    strategy = strategy_for(plan.settings)
    return [draw_cohort(plan, "node", round_, strategy) for round_ in range(1, 401)]


def late(outcome, name, rounds):
    return np.mean([row[f"validation_{name}"] for row in outcome.history[-rounds:]])


def test_fedavg_drops_the_stragglers_that_fedprox_keeps():
    dropped, kept = (rounds_of(f"strategy={s} stragglers=0.9") for s in ("fedavg", "fedprox"))
    for fedavg, fedprox in zip(dropped, kept, strict=True):
        assert len(fedprox.ids) == 10
        assert len(fedavg.ids) == 1
        assert fedavg.ids == fedprox.ids[fedprox.effort == 1]
    efforts = np.concatenate([turn.effort[turn.effort < 1] for turn in kept])
    assert np.quantile(efforts, [0.1, 0.5, 0.9]) == pytest.approx([0.1, 0.5, 0.9], abs=0.03)
    assert {turn.ids[0] for turn in dropped} == set(range(10))


@pytest.mark.parametrize("setting", ["dropouts", "stragglers"])
def test_a_share_of_a_tiny_cohort_is_right_on_average(setting):
    answers = [len(turn.ids) for turn in rounds_of(f"strategy=fedavg {setting}=0.3", clients=2)]
    assert np.mean(answers) == pytest.approx(1.4, abs=0.08)


def test_bad_clients_come_from_the_seed():
    first, again, other = (bad_clients(0.2, 20, seed).copy() for seed in (0, 0, 1))
    assert first.sum() == other.sum() == 4
    assert (first == again).all()
    assert (first != other).any()


@pytest.mark.parametrize(
    "hardship",
    [
        "strategy=fedprox stragglers=0.5 client.epochs=1",
        "strategy=fedprox stragglers=0.5 client.epochs=4 clients_per_round=6",
        "strategy=fedavg stragglers=0.3 dropouts=0.25 attack.share=0.1 attack.scale=-1",
        "strategy=cyclic dropouts=0.3 attack.share=0.2 attack.scale=0.5",
        "strategy=median attack.share=0.2 attack.kind=flip",
        "strategy=trimmed_mean attack.share=0.2 dropouts=0.2",
        "strategy=multikrum attack.share=0.2 clients_per_round=8",
    ],
)
def test_the_result_does_not_depend_on_the_nodes(hardship):
    one, several = (run(f"{SMALL} {hardship}", nodes) for nodes in (1, 4))
    assert [row["clients"] for row in one.history] == [row["clients"] for row in several.history]
    np.testing.assert_allclose(one.model.weights, several.model.weights, atol=1e-5)
    clean = run(f"{SMALL} {hardship.split()[0]}")
    assert np.abs(one.model.weights - clean.model.weights).max() > 1e-3


def test_a_scaled_update_is_scaled():
    common = f"{SMALL} strategy=fedavg rounds=1 attack.share=1"
    start, honest, reversed_ = (run(f"{common} attack.scale={s}").model.weights for s in (0, 1, -3))
    assert np.abs(honest - start).max() > 1e-3
    np.testing.assert_allclose(reversed_ - start, -3 * (honest - start), atol=1e-5)


def test_clients_that_flip_their_labels_teach_the_opposite():
    common = "task=fraud data.size=3000 rounds=5 eval_every=9"
    assert late(run(common), "loss", 1) < 0.5
    assert late(run(f"{common} attack.share=1 attack.kind=flip"), "loss", 1) > 1


def test_a_round_that_nobody_answers_changes_nothing():
    outcome = run(f"{SMALL} strategy=fedadam clients_per_round=1 dropouts=0.5 rounds=8")
    steps = zip(outcome.history, outcome.history[1:], strict=False)
    same = {(b["clients"], a["validation_loss"] == b["validation_loss"]) for a, b in steps}
    assert same == {(0, True), (1, False)}


@pytest.mark.slow
@pytest.mark.parametrize("extra", ["strategy=fedavg", "strategy=median clients_per_round=3"])
def test_traffic_is_that_of_the_messages(extra):
    seen = {"received": 0, "sent": 0}

    def watch(message, reply):
        if message.metadata.message_type == Ask.SUM and read(message)[1].round:
            for way, carrier in ("received", message), ("sent", reply):
                for record in carrier.content.array_records.values():
                    seen[way] += sum(array.numpy().nbytes for array in record.values())

    settings = compose(f"task=journey data.size=200 num_clients=5 rounds=40 {extra}".split())
    result = coordinate(LocalGrid(5, watch), settings).result
    assert result["clients"] == 5
    for way, size in seen.items():
        assert result["bytes_per_client"][f"{way}_in_total"] == pytest.approx(size / 5, rel=0.06)
        assert result["bytes_per_client"][f"{way}_per_round"] == pytest.approx(size / 200, rel=0.06)


def test_rounds_to_target_is_the_first_round_that_reaches_it():
    common = f"{SMALL} strategy=fedavg select=loss"
    first, second, _ = (row["validation_loss"] for row in run(common).history)
    assert run(f"{common} target={(first + second) / 2}").result["rounds_to_target"] == 2
    assert run(f"{common} target=0").result["rounds_to_target"] is None


@pytest.mark.slow
def test_fedprox_beats_fedavg_in_its_papers_experiment():
    # A fifth of the rounds and two draws, for time; docs/strategies.md has the whole experiment.
    paper = "experiment=fedprox_paper rounds=20"
    fedavg, fedprox = (
        np.mean([late(run(f"{paper} strategy={s} seed={seed}"), "accuracy", 10) for seed in (0, 1)])
        for s in ("fedavg", "fedprox")
    )
    assert fedprox >= fedavg + 0.03


@pytest.mark.slow
def test_robust_strategies_withstand_what_ruins_fedavg(real_data):
    common = "dataset=bank_marketing num_clients=20 rounds=10"
    clean = run(f"{common} strategy=fedavg").result["test"]["auc"]
    assert late(run(f"{common} strategy=fedavg attack.share=0.2"), "auc", 5) < 0.6
    for strategy in ("median", "multikrum"):
        attacked = run(f"{common} strategy={strategy} attack.share=0.2")
        assert attacked.result["test"]["auc"] > clean - 0.01
