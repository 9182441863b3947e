"""Models with history. Their inputs are worked out here by the definitions in docs/export.md."""

import hashlib
import json
import math

import numpy as np
import pandas as pd
import pytest

from fl_app.export.exporting import Exported, export
from fl_app.inference.predictor import Predictor
from fl_app.inference.saved_model import Model
from fl_app.jobs.payments.risk_table import RiskTable
from fl_app.jobs.payments.windows import DailyCounts

DAY = 86_400
PAYMENTS = (
    *("data.label=fraud", "data.time=time", "data.entity=card", "data.amount=amount"),
    *("data.counterparty=merchant", "data.label_delay=3d", "data.client=bank", "rounds=10"),
)
JOURNEYS = (
    "data.case=case",
    "data.activity=activity",
    "data.order=time",
    "num_clients=2",
    "rounds=3",
)


def seconds_of(times):
    return (pd.to_datetime(times) - pd.Timestamp(0)).dt.total_seconds()


def card_features(payment, payments):
    earlier = payments[(payments["card"] == payment.card) & (payments["t"] < payment.t)]
    found = {}
    for name, length in {"1h": 3600, "1d": DAY, "7d": 7 * DAY, "30d": 30 * DAY}.items():
        within = earlier[earlier["t"] >= payment.t - length]
        found[f"card: payments in {name}"] = len(within)
        found[f"card: mean amount in {name}"] = mean = within["amount"].round(4).mean()
    found["card: amount over its mean in 30d"] = payment.amount / mean
    pause = payment.t - within["t"].max() if len(within) else length
    return found | {"card: hours since last payment": pause / 3600}


def merchant_features(payment, payments, shared, about):
    end = math.floor((payment.t - 3 * DAY) / DAY)
    own = payments[payments["merchant"] == payment.merchant]
    digest = hashlib.blake2b(payment.merchant.lower().encode(), digest_size=8).digest()
    listed = shared[shared["counterparty"] == max(1, int.from_bytes(digest) >> 64 - about["bits"])]
    shared_end, found = min(end, about["until"]), {}
    unknown = np.nan if about["since"] and shared_end <= about["since"] else 0
    for days in 7, 14, 28:
        within = own[(own["t"] // DAY).between(end - days, end - 1)]
        frauds = within["fraud"].astype(int).sum()
        found[f"merchant: payments in {days}d"] = len(within)
        found[f"merchant: frauds in {days}d"] = frauds
        found[f"merchant: fraud rate in {days}d"] = frauds / max(1, len(within))
        total = listed[listed["day"].between(shared_end - days, shared_end - 1)].sum()
        found[f"merchant: frauds in {days}d at all sites"] = total["frauds"] + unknown
        rate = total["frauds"] / max(1, total["payments"])
        found[f"merchant: fraud rate in {days}d at all sites"] = rate + unknown
    return found


def with_a_noised_table(model):
    """With few bits, a first day, and counts that may be negative."""
    risk = RiskTable.of_schema(model.spec.agreed)
    since = risk.until - 110
    buckets, days = (grid.ravel() for grid in np.mgrid[1:64, since : risk.until])
    noise = np.random.default_rng(0).integers(-2, 4, (2, len(days)))
    counts = DailyCounts.of(buckets.astype(np.uint64), days, *noise)
    risk = RiskTable.of(counts, risk.until, model.spec.roles).but(bits=6, since=since)
    return Model(model.spec.but(agreed=model.spec.agreed.but(risk=risk.stored)), model.module)


@pytest.mark.slow
@pytest.mark.parametrize("noised", [False, True])
def test_a_port_of_the_payments_features_gets_the_scores(
    exported, agrees, samples, tmp_path, noised
):
    frame = pd.read_csv(samples / "transactions.csv")
    graph = exported(frame, *PAYMENTS, "share_risk=true")
    if noised:
        graph = Exported.of(Predictor(with_a_noised_table(graph.predictor.model)))
    export(graph.predictor, tmp_path / "model.onnx")
    shared = pd.read_csv(tmp_path / "model.shared_risk.csv")
    about = json.loads(graph.session.get_modelmeta().custom_metadata_map["shared_risk"])

    def port(rows, history):
        known = pd.concat([history, rows]).assign(t=lambda all: seconds_of(all["time"]))
        features = pd.DataFrame(
            card_features(row, known) | merchant_features(row, known, shared, about)
            for row in known[len(history) :].itertuples()
        )
        feed = {name: features[name].to_numpy(np.float32).astype(float) for name in features}
        feed["category"] = rows["category"].to_numpy(object, na_value="")
        return feed | {
            "amount": rows["amount"].to_numpy(),
            "time": seconds_of(rows["time"]).to_numpy(),
        }

    own = frame[frame["bank"] == "alder"].drop(columns="bank")
    feed = port(own[-100:], own[:-100])
    assert feed["merchant: frauds in 28d at all sites"].any()
    assert not agrees(graph, feed, graph.predictor.predict(own[-100:], history=own[:-100])).any()

    vectors = json.loads((tmp_path / "model.vectors.json").read_text())
    feed = port(pd.DataFrame(vectors["rows"][:40]), pd.DataFrame(vectors["history"]))
    assert feed.keys() == vectors["inputs"].keys()
    for name in feed.keys() - {"category"}:
        expected = np.array(vectors["inputs"][name][:40], float)
        np.testing.assert_allclose(feed[name], expected, rtol=1e-6, err_msg=name)


def test_refunds_under_a_constraint_on_the_amount(exported, agrees, samples):
    frame = pd.read_csv(samples / "transactions.csv").drop(columns=["bank", "merchant", "category"])
    frame.loc[::2, "amount"] *= -1
    usual = frame["amount"].groupby(frame["card"]).transform(lambda a: a.expanding().mean().shift())
    frame["fraud"] = (frame["amount"] > 3 * abs(usual)).astype(int)
    graph = exported(frame, *PAYMENTS[:4], "model.monotone_constraints={amount:1}", "rounds=30")
    known = frame.assign(t=seconds_of(frame["time"]))
    features = pd.DataFrame(card_features(row, known) for row in known[-200:].itertuples())
    feed = {name: features[name].to_numpy(np.float32).astype(float) for name in features}
    feed |= {"amount": known["amount"].to_numpy()[-200:], "time": known["t"].to_numpy()[-200:]}
    assert not agrees(graph, feed, graph.predictor.predict(frame)[-200:]).any()


def journey_inputs(log, carried):
    cases, seconds = log["case"], seconds_of(log["time"])
    earlier = [log["activity"].groupby(cases).shift(back).fillna("") for back in range(1, 140)]
    paid = (log["activity"] == "pay").groupby(cases).cummax()
    refused = (log["activity"] == "refuse").groupby(cases).cummax()
    clerks = log["clerk"].groupby(cases).ffill() if carried else log["clerk"]
    return {
        "activity": log["activity"].to_numpy(object),
        "earlier activities": np.column_stack(earlier),
        "earlier events": log.groupby("case").cumcount().to_numpy(float),
        "time": seconds.to_numpy(),
        "seconds since the last event": seconds.groupby(cases).diff().to_numpy(),
        "seconds since the start": (seconds - seconds.groupby(cases).transform("first")).to_numpy(),
        "outcome so far": np.select([paid, refused], [1, 0], np.nan),
        "clerk": clerks.to_numpy(object, na_value=""),
    }


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        "",
        "task.inputs=basic model=linear",
        "task.max_activities=3",
        "task.outcome=pay task.ends=refuse",
        "data.label=result",
        "model=trees rounds=30",
        "model=trees rounds=30 task.inputs=basic task.outcome=pay task.ends=refuse",
        "task.predict=remaining_time",
        "dp=record dp.epsilon=20",
    ],
)
def test_a_port_of_the_journeys_inputs_gets_the_scores(exported, agrees, claims, settings):
    graph = exported(claims, *JOURNEYS, "data.attributes=clerk", *settings.split())
    log = claims[:900].drop(columns="result")
    log.loc[:200, "case"] = "one long case"
    log.loc[300:310, "activity"] = [" PAY. ", "escalate", *["Check"] * 9]
    inputs = journey_inputs(log.replace(" PAY. ", "pay"), carried="basic" not in settings)
    inputs["activity"] = log["activity"].to_numpy(object)
    feed = {given.name: inputs[given.name] for given in graph.session.get_inputs()}
    assert not agrees(graph, feed, graph.predictor.predict(log)).any()

    feed["activity"][:4] = "", "#N/A", "7.0", "pa\u0301y"
    feed["clerk"][4] = "n/a"  # which `predict` would fill from an earlier event
    assert graph.run(feed)["unsure"][:6].tolist() == [*[True] * 4, "basic" not in settings, False]


def test_features_of_history_are_numbers_even_if_noise_hid_them(exported, samples):
    frame = pd.read_csv(samples / "transactions.csv")
    graph = exported(frame, *PAYMENTS[:4], "dp=record", "dp.epsilon=1", "rounds=3")
    types = {given.type for given in graph.session.get_inputs() if ":" in given.name}
    assert types == {"tensor(double)"}
