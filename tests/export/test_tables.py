"""Exported models of generated tables. The inputs are made here, as a caller would make them."""

import numpy as np
import pandas as pd
import pytest

from fl_app.tasks.encoders.bins import features_of

TOWNS = [
    "Köln",
    "São Paulo",
    "東京",
    "Αθήνα",
    "St. John's",
    "NA",
    "18–29",
    *map("t{}".format, range(300)),
]
CODES = ["5411", "742", "400123", "987654321012345", "-3", "3.5", "0", "0.125"]
# How else a caller may spell them. Each must score as in `predict`, or be flagged.
ODD = {
    "town": [" KÖLN. ", "Ko\u0308ln", "St. John’s", "n/a", "--", ".", "#REF!", "new  town", "．"],
    "code": [
        "0742",
        "5411.0",
        "5411.",
        " 742 ",
        "3,5",
        "５４１１",
        "+742",
        "400,123",
        "12.5%",
        "9",
    ],
    "zip": ["1067", "01067", "99999", "7"],
    "member": ["TRUE", "y", "1", "0", "No", "maybe"],
    "fee": ["n/a", "WAIVED", "pending", "1e2", "€5", "9:30", "yes", "-", ".", "007", "#DIV/0!"],
}
MODELS = {
    "trees": "model=trees rounds=30",
    "linear": "model=linear rounds=15",
    "mlp": "model=mlp model.layers=2 model.activation=silu rounds=4",
    "unscaled": "model=mlp task.scale=false data.drop=id_like,opened rounds=2 client.lr=0.001",
    "private trees": "dp=record dp.epsilon=20 rounds=10",
    "very private trees": "dp=record dp.epsilon=0.3 rounds=10",
    "private linear": "model=linear dp=record dp.epsilon=20 rounds=10",
}


def table(rng, rows, classes):
    start = pd.Timestamp("2023-01-01")
    frame = pd.DataFrame(
        {
            "amount": rng.lognormal(3, 1, rows).round(2),
            "days": np.where(rng.random(rows) < 0.3, 999, rng.integers(-5, 30, rows)).astype(float),
            "id_like": 1.7e9 + rng.integers(200, size=rows),
            "online": rng.integers(2, size=rows).astype(float),
            "opened": start + pd.to_timedelta(rng.integers(5e7, size=rows), "s"),
            "town": np.array(TOWNS, object)[(len(TOWNS) * rng.random(rows) ** 3).astype(int)],
            "code": rng.choice(CODES, rows).astype(object),
            "zip": rng.choice(["01067", "10115", "04109"], rows).astype(object),
            "member": rng.choice(["Y", "N"], rows).astype(object),
            "fee": np.where(
                rng.random(rows) < 0.2, "waived", rng.random(rows).round(4).astype(str)
            ),
        }
    )
    signal = np.log(frame["amount"]) + frame["opened"].dt.hour / 8 + (frame["fee"] == "waived")
    for name in "days", "id_like", "online", "town", "code", "zip", "member":
        places, distinct = pd.factorize(frame[name])
        signal += rng.normal(size=len(distinct))[places]
    frame = frame.mask(rng.random(frame.shape) < 0.05)
    return frame.assign(y=pd.qcut(signal, classes, labels=False))


def feed_of(graph, frame):
    feed = {}
    for given in graph.session.get_inputs():
        cells = frame[given.name]
        if given.type == "tensor(string)":
            feed[given.name] = cells.to_numpy(object, na_value="")
        elif cells.dtype.kind == "M":
            feed[given.name] = (cells - pd.Timestamp(0)).dt.total_seconds().to_numpy()
        else:
            feed[given.name] = cells.to_numpy(float)
    return feed


def on_edges(graph, frame, rng):
    """The rows with their numbers on an edge of the trees' bins, or a hair beside one."""
    schema = graph.predictor.model.spec.agreed
    for feature in features_of(schema) if "bins" in schema.encoder else ():
        name = schema.columns[feature.column]
        if frame[name].dtype == float and feature.edges:
            edges = rng.choice(feature.edges, len(frame)).astype(np.float32)
            nudges = rng.choice([-1, -0.5, 0, 0.5], len(frame)) * abs(np.spacing(edges)).astype(
                float
            )
            origin = schema.encoder["columns"][feature.column].get("origin", 0)
            frame = frame.assign(**{name: edges + nudges + origin})
    return frame


@pytest.mark.slow
@pytest.mark.parametrize("classes", [2, pytest.param(4, marks=pytest.mark.slow)])
@pytest.mark.parametrize("model", MODELS)
def test_the_graph_scores_as_predict_does(exported, agrees, model, classes):
    rng = np.random.default_rng([classes, *model.encode()])
    roles = "data.label=y", "data.categories=code", "num_clients=2"
    graph = exported(table(rng, 4000, classes), *roles, *MODELS[model].split())
    strings = {one.name for one in graph.session.get_inputs() if one.type == "tensor(string)"}
    assert strings == set(ODD)

    rows = table(rng, 600, classes).drop(columns="y")
    rows.loc[:3, "amount"] = np.inf, -1e300 if model != "unscaled" else 0, -0.0, 1e-50
    for frame in rows, on_edges(graph, rows, rng):
        unsure = agrees(graph, feed_of(graph, frame), graph.predictor.predict(frame))
        assert unsure.mean() < 0.01
    for name, spellings in ODD.items():
        frame = rows.assign(**{name: rng.choice(spellings, len(rows))})
        assert not agrees(graph, feed_of(graph, frame), graph.predictor.predict(frame)).all()


def test_sites_that_spell_yes_and_no_differently(exported, agrees):
    rng, sites = np.random.default_rng(0), {}
    for name, spellings in ("alder", ["N", "Y"]), ("birch", ["no", "yes"]), ("cedar", ["0", "1"]):
        answers = rng.integers(2, size=300)
        labels = answers ^ (rng.random(300) < 0.2)
        sites[name] = pd.DataFrame({"member": np.array(spellings)[answers], "y": labels})
    graph = exported(sites, "data.label=y", "rounds=20")
    rows = pd.DataFrame({"member": ["N", "Y", "no", "yes", "0", "1", "TRUE", None]}, dtype=object)
    assert not agrees(graph, feed_of(graph, rows), graph.predictor.predict(rows)).any()


def test_the_hour_and_the_weekday_come_from_the_time(exported, agrees):
    rng = np.random.default_rng(0)
    times = pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(1e7, size=1500), "s")
    frame = pd.DataFrame({"time": times, "amount": rng.random(1500)})
    frame["y"] = ((times.hour < 6) | (times.weekday == 5)).astype(int)
    graph = exported(frame, "data.label=y", "data.time=time", "rounds=30")
    frame.loc[0, "time"] = pd.NaT
    unsure = agrees(graph, feed_of(graph, frame), graph.predictor.predict(frame))
    assert np.flatnonzero(unsure).tolist() == [0]


@pytest.mark.slow
@pytest.mark.parametrize("model", ["trees", "mlp"])
def test_a_quantity_in_large_units(exported, agrees, model):
    frame = table(np.random.default_rng(0), 1500, classes=200)
    frame["y"] = 1e4 * (frame["y"] - 100)
    graph = exported(
        frame, "data.label=y", "task.predict=number", "data.categories=code", *MODELS[model].split()
    )
    feed = feed_of(graph, frame)
    assert graph.run(feed)["prediction"].shape == (1500,)
    assert not agrees(graph, feed, graph.predictor.predict(frame)).any()
