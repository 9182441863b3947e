"""A site's owner approves once, and no run then takes more than it was given.

These tests know the sites only by their messages, files and commands, so they also run on version
0.2.0, where each of them fails.
"""

import json
import logging
import re
import shutil
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, RecordDict

from fl_app.errors import UserError
from fl_app.node.site.identity import own_fingerprint
from fl_app.node.site.policy import Site
from fl_app.privacy import noise
from fl_app.runtimes.local import LocalGrid
from fl_app.tasks import population

NAMES = "alder", "birch", "cedar"
RUN = "task=fraud", "runtime=deployment", "num_nodes=3", "data.classes=0,1", "deadline=0.01"
SHORT = "model=mlp", "rounds=1", "dp.sample_rate=1"


class Interrupted(Exception):
    """The server has gone."""


class Sites(LocalGrid):
    """Nodes with these configs. `before` is called ahead of each exchange, with its request."""

    def __init__(self, configs, before=lambda request: None):
        self.said, self._before = [], before
        super().__init__(len(configs), lambda *pair: self.said.append(pair))
        for context, config in zip(self.contexts.values(), configs, strict=True):
            context.node_config = config

    def push_messages(self, messages):
        self._before(messages[0].content["ask"]["request"] if messages else "")
        return super().push_messages(messages)

    def ask_again(self, query, change_plan=None, change_array=lambda array: array):
        """The first site's reply to its last such query, sent once more."""
        self._before = lambda request: None
        node = self.get_node_ids()[0]
        own = [asked for asked, _ in self.said if asked.metadata.dst_node_id == node]
        asked = [asked for asked in own if query in asked.content["ask"]["request"]][-1]
        ask = dict(asked.content["ask"])
        plan = json.loads(ask["plan"]) | (change_plan or {})
        request = json.loads(ask["request"]) | {"counter": 10**6 + len(self.said)}
        texts = {"plan": json.dumps(plan), "request": json.dumps(request)}
        content = RecordDict({"ask": ConfigRecord(ask | texts)})
        arrays = asked.content.array_records.get("arrays", {})
        content["arrays"] = ArrayRecord(
            {key: Array(change_array(array.numpy())) for key, array in arrays.items()}
        )
        return self.send_and_receive([Message(content, node, asked.metadata.message_type)])[0]


def at_first(query, action):
    """For `Sites`: do this once, before the query is first asked."""
    pending = [action]
    return lambda request: query in request and pending and pending.pop()()


def interrupt():
    raise Interrupted


@pytest.fixture(autouse=True)
def own_log(monkeypatch):
    monkeypatch.setattr("fl_app.log.log.handlers", [logging.NullHandler()])


@pytest.fixture(autouse=True)
def no_own_models(monkeypatch):
    """They would take most of these tests' time. Older versions make none here."""
    with suppress(ImportError, AttributeError):
        monkeypatch.setattr("fl_app.node.site.delivery.make_site_model", lambda *_: None)


@pytest.fixture
def by_hand():
    """Here the owners use the command."""


@pytest.fixture
def configs(tmp_path, by_hand):
    """Three sites, each with 600 generated rows of the first half of 2024."""
    rng, configs = np.random.default_rng(0), []
    for name in NAMES:
        amounts = rng.lognormal(3, 1, 600).round(2)
        days = pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(180, size=600), "D")
        rows = {"amount": amounts, "day": days, "fraud": (amounts > 40).astype(int)}
        pd.DataFrame(rows).to_csv(tmp_path / f"{name}.csv", index=False)
        own = {"name": name, "folder": str(tmp_path / name), "server": "localhost:1"}
        configs.append(own | {"data.path": str(tmp_path / f"{name}.csv"), "data.label": "fraud"})
    return configs


@pytest.fixture
def approve(cli):
    """Agrees to what waits at each site, and returns what was shown."""

    def run(configs):
        folders = [Site.from_config(config, 0).folder for config in configs]
        shown = [cli("approve", folder) for folder in folders]
        for folder, text in zip(folders, shown, strict=True):
            if "id=" in text:
                cli("approve", folder, re.search(r"\bid=\S+", text)[0])
        return shown

    return run


@pytest.fixture
def train(federate, approve):
    """A run whose contract the owners approve if they are asked. Returns its grid."""

    def run(configs, *overrides, before=lambda request: None):
        grid = Sites(configs, before)
        with suppress(Interrupted):
            try:
                federate(*RUN, *(overrides or SHORT), grid=grid)
            except UserError as error:
                if "contract" not in str(error):
                    raise
                approve(configs)
                federate(*RUN, *(overrides or SHORT), grid=grid)
        return grid

    return run


def ledger(config):
    return json.loads(Path(config["folder"], "ledger.json").read_text())["runs"]


@pytest.mark.slow
def test_the_first_run_waits_for_one_approval_of_the_contract_and_the_roster(
    federate, configs, approve, cli
):
    grid = Sites(configs)
    with pytest.raises(UserError, match="alder waits for its owner"):
        federate(*RUN, *SHORT, grid=grid)
    hellos = [reply.content["hello"]["json"] for _, reply in grid.said if reply.has_content()]
    assert not any(json.loads(hello)["columns"] for hello in hellos)
    assert not ledger(configs[0])

    shown = approve(configs)
    assert len({re.search(r"code is (\S+)", text)[1] for text in shown}) == 1
    fingerprints = [own_fingerprint(Site.from_config(config, 0)) for config in configs]
    for expected in ("amount", "epsilon 20", *fingerprints):
        assert expected in shown[0]
    federate(*RUN, *SHORT, grid=Sites(configs))
    federate(*RUN, "model=trees", "rounds=2", "seed=1", grid=Sites(configs))
    assert "No run waits" in cli("approve", configs[0]["folder"])


@pytest.mark.slow
def test_a_later_approval_shows_only_what_has_changed(train, federate, configs, approve):
    train(configs)
    for config in configs:
        pd.read_csv(config["data.path"]).assign(age=40).to_csv(config["data.path"], index=False)
        config["data.columns"] = "amount,age"
    with pytest.raises(UserError, match="alder waits for its owner"):
        federate(*RUN, *SHORT, grid=Sites(configs))
    shown = approve(configs)[0]
    assert "age" in shown and "birch" not in shown and "guaranteed" not in shown


@pytest.mark.slow
def test_peers_that_are_set_later_hold(train, configs):
    train(configs)
    birch, cedar = (own_fingerprint(Site.from_config(config, 0)) for config in configs[1:])
    configs[0]["peers"] = birch
    with pytest.raises(UserError, match="not among its `peers`"):
        train(configs)
    configs[0]["peers"] = f"{birch},{cedar.lower()}"
    train(configs)


def test_a_delivered_run_answers_nothing_more(train, configs):
    grid = train(configs)
    before = ledger(configs[0])
    reply = grid.ask_again("CountCells", {"noise": 1.0})
    assert reply.has_error() and "the run has ended" in reply.error.reason
    assert ledger(configs[0]) == before
    assert not list(Path(configs[0]["folder"]).glob("snapshots/*"))


@pytest.mark.parametrize("rate", [1, 0.5])
def test_a_run_is_held_to_its_own_epsilon(train, configs, rate):
    run = *SHORT[:2], f"dp.sample_rate={rate}"
    grid = train(configs, *run, before=at_first("NoisedEvaluate", interrupt))
    reply = grid.ask_again("ClippedGradients")
    assert reply.has_error() and "more than its dp.epsilon=4" in reply.error.reason


def test_an_exact_run_s_approval_ends_with_it(train, federate, configs, approve, tmp_path):
    configs = [config | {"require-dp": False, "approve-runs": True} for config in configs]
    run = *RUN, *SHORT[:2], "dp=none", f"output={tmp_path / 'run'}"
    with pytest.raises(UserError, match="waits for its owner"):
        federate(*run, grid=Sites(configs))
    approve(configs)
    federate(*run, grid=Sites(configs))
    with pytest.raises(UserError, match="it approves each run"):
        federate(f"resume={tmp_path / 'run'}", "rounds=2", grid=Sites(configs))


def test_of_two_runs_at_once_the_first_gets_its_model_and_the_second_spends_nothing(train, configs):
    configs = [config | {"max-epsilon": 5} for config in configs]
    refusals = []

    def second_run():
        with pytest.raises(UserError, match="max-epsilon=5") as refusal:
            train(configs)
        refusals.append(str(refusal.value))

    train(configs, before=at_first("CountCells", second_run))
    assert "reserved for a run that goes on" in refusals[0]
    assert len(ledger(configs[0])) == 1 and any(Path(configs[0]["folder"]).glob("runs/*/shared"))


@pytest.mark.slow
def test_a_run_keeps_the_rows_that_it_began_with_also_after_a_restart(
    train, configs, federate, tmp_path, monkeypatch
):
    def counts(grid):
        """Without noise, so that any other row would show."""
        with monkeypatch.context() as patch:
            patch.setattr(noise, "gaussian", lambda size, deviation: np.zeros(size))
            patch.setattr("fl_app.node.release._masked", lambda vector, *_: vector)
            return grid.ask_again("CountCells", {"noise": 1e4}).content["arrays"]["sum"].numpy()

    configs = [config | {"max-epsilon": 100} for config in configs]
    run = *SHORT, "rounds=2", f"output={tmp_path / 'run'}"
    grid = train(configs, *run, before=at_first("ClippedGradients", interrupt))
    before = counts(grid)
    with Path(configs[0]["data.path"]).open("a") as file:
        file.write("1000000,2024-02-01,1\n" * 20)
    population._latest.clear()
    assert np.array_equal(counts(grid), before)
    result = federate(f"resume={tmp_path / 'run'}", grid=Sites(configs)).result
    assert result["model_at"] == list(NAMES)


@pytest.mark.slow
def test_a_faulty_query_is_refused_whether_or_not_a_row_would_be_scored(train, configs, tmp_path):
    def is_refused(folder, late_rows):
        own = [config | {"data.time": "day", "max-epsilon": 100} for config in configs]
        own = [config | {"folder": str(tmp_path / folder / config["name"])} for config in own]
        rows = pd.read_csv(configs[0]["data.path"]).assign(day="2024-01-15")
        rows.loc[: late_rows - 1, "day"] = "2024-06-15"
        rows.to_csv(configs[0]["data.path"], index=False)
        dates = "split.validation_from=2024-05-01", "split.test_from=2024-06-01"
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("fl_app.server.federation.Federation.deliver", lambda *_: None)
            grid = train(own, *SHORT, *dates)
        reply = grid.ask_again("NoisedEvaluate", {"noise": 1e4}, lambda weights: weights[:-1])
        return reply.has_error() and reply.error.reason

    without, with_one = is_refused("without", 0), is_refused("with", 1)
    assert without == with_one and "does not fit the run's schema" in with_one


@pytest.mark.slow
def test_one_failure_on_the_rows_stops_a_site_until_its_owner_has_looked(
    train, configs, approve, monkeypatch
):
    from fl_app.protocol.counting import CountCells

    compute = CountCells.compute

    def failing_at_alder(query, shard):
        if shard.name == "alder" and len(shard.population.rows) > 100:
            raise IndexError("the row of Jane Doe")
        return compute(query, shard)

    train(configs)
    with monkeypatch.context() as patch:
        patch.setattr(CountCells, "compute", failing_at_alder)
        with pytest.raises(UserError, match=r"^alder could not answer; its own log says why\.$"):
            train(configs)
    with pytest.raises(UserError, match=r"alder waits for its owner.*has failed on its rows"):
        train(configs)
    assert "Jane Doe" in approve(configs)[0]
    train(configs)


@pytest.mark.slow
def test_an_older_ledger_does_not_reset_the_budget(train, configs):
    configs[0]["max-epsilon"] = 6.5
    file = Path(configs[0]["folder"], "ledger.json")
    train(configs)
    backup = file.read_bytes()
    train(configs)
    file.write_bytes(backup)
    with pytest.raises(UserError, match=r"past max-epsilon=6\.5"):
        train(configs)


def test_a_new_file_name_does_not_reset_the_budget(train, configs, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    for config in configs:
        del config["folder"]
        config["max-epsilon"] = 5
    train(configs)
    for config in configs:
        config["data.path"] = shutil.move(config["data.path"], config["data.path"] + ".new.csv")
    with pytest.raises(UserError, match="past max-epsilon=5"):
        train(configs)
