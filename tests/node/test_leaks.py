"""Seven ways in which sites' data once reached the server.

These tests know the two apps only by their Flower messages, so they also run on version 0.1.0,
where each of them fails.
"""

import json
import logging
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from flwr.app import ConfigRecord, Message, RecordDict

from fl_app.errors import UserError
from fl_app.privacy import masking
from fl_app.runtimes.local import LocalGrid

NAMES = "alder", "birch", "cedar"
PRIVATE = "dp=record", "dp.epsilon=4", "dp.sample_rate=0.5", "data.classes=0,1"
EXACT = {"require-dp": False}


class Sites(LocalGrid):
    """Nodes with these configs, and all that was said to and by them."""

    def __init__(self, configs):
        self.said = []
        super().__init__(len(configs), lambda *pair: self.said.append(pair))
        for context, config in zip(self.contexts.values(), configs, strict=True):
            context.node_config = config

    def greetings(self):
        replies = [reply.content for _, reply in self.said if reply.has_content()]
        return [json.loads(reply["hello"]["json"]) for reply in replies if "hello" in reply]

    def sums(self):
        """The messages that were answered with a part of a sum, and those parts."""
        answered = [(asked, reply.content) for asked, reply in self.said if reply.has_content()]
        return [(a, reply["arrays"]["sum"].numpy()) for a, reply in answered if "arrays" in reply]

    def schema(self):
        return json.loads(self.said[-1][0].content["ask"]["plan"])["agreed"]

    def totals(self):
        parts, sites = [part for _, part in self.sums()], len(self.contexts)
        return [masking.unmask(parts[n : n + sites]) for n in range(0, len(parts), sites)]


@pytest.fixture(autouse=True)
def own_log(monkeypatch):
    """A site would otherwise take over the log for the rest of the process."""
    monkeypatch.setattr("fl_app.log.log.handlers", [logging.NullHandler()])


@pytest.fixture(autouse=True)
def no_own_models(monkeypatch):
    """They would take most of these tests' time. Older versions make none here."""
    with suppress(ImportError, AttributeError):
        monkeypatch.setattr("fl_app.node.site.delivery.make_site_model", lambda *_: None)


@pytest.fixture
def sites(tmp_path):
    """Makes sites with these rows, and with no option but `options`."""

    def make(tables, **options):
        configs = []
        for name, rows in zip(NAMES, tables, strict=False):
            path = tmp_path / f"{name}.jsonl"
            records = rows if isinstance(rows, list) else rows.to_dict("records")
            path.write_text("\n".join(map(json.dumps, records)))
            own = {"name": name, "folder": str(tmp_path / name), "data.path": str(path)}
            configs.append(own | {"data.label": "label", "server": "localhost:1"} | options)
        return Sites(configs)

    return make


@pytest.fixture
def train(federate):
    def run(grid, task, *overrides):
        deployed = "runtime=deployment", f"num_nodes={len(grid.contexts)}", "strategy=fedavg"
        return federate(f"task={task}", *deployed, "rounds=1", *overrides, grid=grid)

    return run


@pytest.fixture
def payments(samples):
    tables = [pd.read_csv(samples / "banks" / f"{name}.csv") for name in NAMES]
    return [table.rename(columns={"fraud": "label"}).dropna() for table in tables]


def messages(*added):
    """Three sites' generated messages, with some more at the first."""
    rows = []
    for n in range(400):
        label, text = ("spam", "win a prize") if n % 3 == 0 else ("ham", "hello there")
        rows.append({"label": label, "text": f"{text} {chr(97 + n % 26)}{chr(97 + n // 26)}"})
    return [[*rows, *({"label": "ham", "text": text} for text in added)], rows, rows]


@pytest.mark.slow
def test_two_default_runs_do_not_show_the_message_that_was_added(train, sites):
    def word_counts(*added):
        grid = sites(messages(*added))
        train(grid, "spam")
        return max(grid.totals()[:3], key=len)

    before = word_counts()
    change = word_counts("meet zebulon at quimper", "zebulon is in quimper") - before
    # Exact counts differ in these six words' buckets and nowhere else.
    assert np.count_nonzero(abs(change) >= 0.5) > 0.8 * len(change)


@pytest.mark.parametrize(
    ("overrides", "reason"),
    [
        (["split.validation=0.5", "split.test=0.48"], "min-rows = 50"),
        (["task.min_count=1"], "min-count = 5"),
    ],
)
def test_no_settings_put_a_few_rows_words_into_the_model(train, sites, overrides, reason):
    with pytest.raises(UserError, match=f"alder refuses: .*{reason}"):
        train(sites(messages(), **EXACT), "spam", "dp=none", *overrides)


@pytest.mark.slow
@pytest.mark.parametrize("overrides", [[], ["data.columns=amount,customer"]])
def test_customers_names_stay_out_of_the_schema(train, sites, payments, overrides):
    for name, table in zip(NAMES, payments, strict=True):
        table["customer"] = [f"{name} person {n % 60}" for n in range(len(table))]
    grid = sites(payments)
    train(grid, "fraud", *overrides)
    schema = grid.schema()
    columns = dict(zip(schema["columns"], schema["encoder"]["columns"], strict=True))
    known = columns["customer"]["levels"] if "customer" in columns else []
    assert len(known) < 10  # of 180, and noise makes some


@pytest.mark.slow
def test_a_name_repeated_in_one_message_stays_out_of_the_vocabulary(train, sites):
    def vocabulary(*added):
        grid = sites(messages(*added), **EXACT)
        train(grid, "spam", "dp=none")
        return set(grid.schema()["encoder"]["vocabulary"])

    assert vocabulary("zebulon " * 9) == vocabulary()


def test_a_json_key_from_one_row_is_no_column_name(train, sites, payments):
    payments[0] = payments[0].to_dict("records")
    payments[0][5]["DE89370400440532013000"] = 1
    grid = sites(payments)
    with suppress(UserError):  # by then the greetings are out
        train(grid, "fraud", *PRIVATE)
    assert "distance_km" in str(grid.greetings()) and "DE8937" not in str(grid.greetings())


@pytest.mark.slow
def test_a_stray_label_is_no_class(train, sites, payments):
    payments[0]["label"] = ["call-me-on-555"] * 3 + list(map(str, payments[0]["label"][3:]))
    grid = sites(payments)
    assert train(grid, "fraud").result["classes"] == ["0", "1"]
    assert "call-me" not in str(grid.greetings())


@pytest.mark.slow
def test_the_number_of_clients_does_not_move_with_one_row(train, sites, payments):
    def told():
        grid = sites(payments, **{"data.client": "hour"})
        train(grid, "fraud", *PRIVATE)
        return [greeting["clients"] for greeting in grid.greetings()]

    before = told()
    payments[0] = pd.concat([payments[0], payments[0][:1].assign(hour=99)])
    assert told() == before


@pytest.mark.parametrize("made_up", [1, 100])
def test_a_site_answers_no_sum_with_made_up_peers(train, sites, payments, made_up):
    grid = sites(payments)
    train(grid, "fraud", *PRIVATE)
    asked, _ = grid.sums()[6]  # alder's second count
    ask = dict(asked.content["ask"])
    plan, request = json.loads(ask["plan"]), json.loads(ask["request"])
    keys = {f"fake {n}": masking.public_key(masking.new_key()).hex() for n in range(made_up)}
    plan["trainers"] = {"alder": 1} | dict.fromkeys(keys, 1)
    request |= {"roster": [request["roster"][0], *keys.values()], "counter": 10**6}
    if "signatures" in request:
        request["signatures"] = request["signatures"][:1] * (1 + made_up)
    forged = ConfigRecord(ask | {"plan": json.dumps(plan), "request": json.dumps(request)})
    about = asked.metadata
    message = Message(RecordDict({"ask": forged}), about.dst_node_id, about.message_type)
    (reply,) = grid.send_and_receive([message])
    assert reply.has_error() and "not signed by a site" in reply.error.reason


def test_a_clipping_norm_that_float32_cannot_keep_is_refused(train, sites, payments):
    with pytest.raises(UserError, match=r"alder refuses: dp\.clip must lie between"):
        train(sites(payments), "fraud", *PRIVATE, "dp.clip=1e-30")


@pytest.mark.slow
def test_deleting_the_ledger_does_not_reset_the_budget(train, sites, payments, tmp_path):
    train(sites(payments), "fraud", *PRIVATE)
    Path(tmp_path, "alder", "ledger.json").unlink()
    with pytest.raises(UserError, match=r"alder refuses: the site's ledger\.json has gone"):
        train(sites(payments), "fraud", *PRIVATE)


def test_two_sites_give_no_exact_total(train, sites, payments):
    with pytest.raises(UserError, match="at least 3 sites"):
        train(sites(payments[:2], **EXACT), "fraud", "dp=none")
