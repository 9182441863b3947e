import json

import numpy as np
import pytest
from flwr.app import Error, Message
from scipy import stats

from fl_app import client_app
from fl_app.config.data import Data
from fl_app.errors import UserError
from fl_app.learners.network.strategies.fedavg import TrainCohort
from fl_app.privacy import masking
from fl_app.protocol.messages import Ask, Fault
from fl_app.server.nodes import exchange

DEPLOYED = ("task=fraud", "model=mlp", "runtime=deployment", "num_nodes=3", "rounds=2", "dp=none")
PRIVATE = ("dp=record", "dp.epsilon=4", "data.classes=0,1")


def parties(nodes):
    keys = [masking.new_key() for _ in range(nodes)]
    return keys, [masking.public_key(key) for key in keys]


def looks_masked(values):
    """No entry is in the range of a fixed-point number that a small run could send."""
    small = np.abs(values.view(np.int64).astype(float)) < 2**44
    return values.dtype == np.uint64 and small.sum() <= (len(values) > 100) * 8


@pytest.mark.parametrize("nodes", [2, 3, 7, 50])
@pytest.mark.parametrize("weights", [(1, 1), (1e7, 1e7), (1, 1e7)])
def test_the_secure_sum_equals_the_plain_one(nodes, weights):
    weight = np.geomspace(*weights, nodes)[:, None]
    values = weight * np.insert(np.random.default_rng(0).normal(size=(nodes, 200)), 0, 1, axis=1)
    keys, roster = parties(nodes)
    total = masking.unmask(
        masking.mask(v, k, roster, b"1") for v, k in zip(values, keys, strict=True)
    )
    assert np.abs(total - values.astype(np.longdouble).sum(0)).max() < 1e-6


def test_masks_are_uniform_fresh_and_hide_any_part_of_the_total():
    (keys, roster), zeros = parties(3), np.zeros(20_000)
    first, second, _ = (masking.mask(zeros, key, roster, b"1") for key in keys)
    later = masking.mask(zeros, keys[0], roster, b"2")
    for masked in (first, first + second, first - later):
        assert stats.chisquare(np.bincount(masked.view(np.uint8))).pvalue > 1e-9


@pytest.mark.parametrize("value", [np.nan, np.inf, 2.0**37 / 3, -1e30])
def test_a_value_out_of_range_is_an_error(value):
    keys, roster = parties(3)
    with pytest.raises(UserError, match="beyond the secure sum's range"):
        masking.mask(np.array([0, value]), keys[0], roster, b"1")


def test_the_largest_values_do_not_wrap_round():
    keys, roster = parties(3)
    values = np.array([1, -1]) * np.nextafter(masking.limit(3), 0)
    total = masking.unmask(masking.mask(values, key, roster, b"1") for key in keys)
    assert total == pytest.approx(3 * values)


@pytest.mark.parametrize("listed", [[0], [0, 0], [1, 2], [0, 1, 1]])
def test_a_roster_whose_masks_would_not_hide_the_node_is_refused(listed):
    keys, roster = parties(3)
    with pytest.raises(UserError, match="at least one other"):
        masking.mask(np.zeros(1), keys[0], [roster[place] for place in listed], b"1")


@pytest.mark.parametrize("task", ["spam", "fraud", "journey"])
def test_a_secure_run_gives_the_model_of_a_plain_one(federate, task):
    run = f"task={task}", "data.size=600", "rounds=2", "clients_per_round=null"
    plain, secure = federate(*run), federate(*run, "secure_sum=true")
    assert secure.model.spec == plain.model.spec.but(margin=secure.model.spec.margin)
    assert secure.model.weights == pytest.approx(plain.model.weights, abs=1e-4)
    assert secure.result["test"]["loss"] == pytest.approx(plain.result["test"]["loss"], abs=1e-4)


@pytest.mark.parametrize("private", [(), PRIVATE])
def test_no_message_of_a_secure_run_holds_anything_unmasked(federate, recorder, banks, private):
    grid = recorder(3, banks)
    assert federate(*DEPLOYED, *private, grid=grid).result["secure_sum"]
    assert {heard.ask for heard in grid.heard} == set(Ask)
    columns = "account_days amount channel distance_km hour merchant payments_today"
    for heard in grid.heard:
        shape = {name: list(record) for name, record in heard.reply.content.items()}
        if heard.ask == Ask.DELIVER:
            assert not shape
            continue
        if heard.ask == Ask.SUM:
            assert shape == {"arrays": ["sum"]} and looks_masked(heard.sent)
            continue
        assert shape == {"hello": ["json"]}
        hello = json.loads(heard.reply.content["hello"]["json"])
        said = {key: value for key, value in hello.items() if value}
        assert said.pop("name") in ("alder", "birch", "cedar")
        assert len(bytes.fromhex(said.pop("identity"))) == 32
        roles = Data(**said.pop("roles")).model_dump(exclude_defaults=True)
        if heard.plan.peers:
            assert len(bytes.fromhex(said.pop("key"))) == 32 and said.pop("signature")
            assert sorted(roles.pop("columns")) == said.pop("columns") == columns.split()
            assert sorted(one["key"] for one in roles.pop("contracts")) == columns.split()
            assert sorted(said.pop("profiles")) == columns.split()
            assert roles == {"label": "fraud", "raw": False}
            assert said.pop("classes", None) == (None if private else ["0", "1"])
        else:
            assert not roles
        assert said == {"clients": 1, "trainers": 1, "min_count": 5}


def test_a_site_answers_no_query_unmasked_or_twice(federate, recorder, banks):
    grid = recorder(3, banks)
    federate(*DEPLOYED, grid=grid)
    kinds = {type(heard.query) for heard in grid.heard if heard.query}
    assert len(kinds) == 5
    for counter, kind in enumerate(kinds, 1000):
        last = grid.of(kind)[-1]
        for request, fault in (
            (last.request.but(roster=(), counter=counter), Fault.REFUSED),
            (last.request.but(roster=last.request.roster[-1:], counter=counter), Fault.REFUSED),
            (last.request, Fault.NO_KEY),
        ):
            plan = last.plan.model_dump_json()
            reply = exchange(grid, [last.node], Ask.SUM, plan, request, last.arrays, 10)[last.node]
            assert not reply.has_content() and reply.error.code == fault


@pytest.mark.slow
def test_after_a_lost_reply_everyone_is_rekeyed_and_asked_again(
    federate, recorder, banks, monkeypatch
):
    undisturbed, app, lost = federate(*DEPLOYED, grid=recorder(3, banks)), client_app.app, []

    def losing(message, context):
        reply = app(message, context)
        if "TrainCohort" in message.content["ask"]["request"] and context.node_id == 3 and not lost:
            lost.append(reply)
            return Message(Error(0, "lost"), reply_to=message)
        return reply

    monkeypatch.setattr(client_app, "app", losing)
    outcome = federate(*DEPLOYED, grid=(grid := recorder(3, banks)))
    assert np.array_equal(outcome.model.weights, undisturbed.model.weights)
    failed, repeated = grid.of(TrainCohort)[:3], grid.of(TrainCohort)[3:6]
    assert [(h.node, h.request.round) for h in failed] == [(h.node, 1) for h in repeated]
    assert not set(failed[0].request.roster) & set(repeated[0].request.roster)
    sums = [heard for heard in grid.heard if heard.ask == Ask.SUM]
    assert all(len(heard.request.roster) == 3 for heard in sums)
    assert len({(heard.node, heard.request.counter) for heard in sums}) == len(sums)


def test_a_resumed_run_sums_nothing_over_other_sites(federate, recorder, banks, tmp_path):
    federate(*DEPLOYED, f"output={tmp_path / 'run'}", grid=recorder(3, banks))
    grid = recorder(2, banks)
    with pytest.raises(UserError, match="had other nodes"):
        federate(f"resume={tmp_path / 'run'}", "num_nodes=2", grid=grid)
    assert {heard.ask for heard in grid.heard} == {Ask.HELLO}


def test_every_node_adds_to_every_sum_however_few_clients_train(federate, recorder):
    run = "task=fraud", "data.size=600", "rounds=3", "clients_per_round=1", "secure_sum=true"
    assert [row["clients"] for row in federate(*run).history] == [5, 5, 5]


@pytest.mark.parametrize(
    "setting", ["num_clients=1", "strategy=cyclic", "strategy=median", "dropouts=0.2"]
)
def test_what_a_secure_sum_cannot_hide_is_refused(federate, setting):
    with pytest.raises(UserError, match="secure sum"):
        federate("task=fraud", "data.size=300", "secure_sum=true", setting)
