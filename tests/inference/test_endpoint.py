"""The real server, in a process of its own on a free port of loopback."""

import json
import os
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import httpx
import numpy as np
import pandas as pd
import pytest
from fastapi.openapi.models import OpenAPI
from prometheus_client.parser import text_string_to_metric_families

import fl_app
from fl_app.inference.endpoint.description import MOST_BYTES
from fl_app.inference.endpoint.service import Service, TooLarge
from fl_app.inference.scorer import BadRow

DATA = Path(__file__).parents[2] / "data"
TOKEN = "a token for this test"


def payments(rows=500):
    """Generated, in the order of their times."""
    rng = np.random.default_rng(0)
    times = pd.Timestamp("2024-01-01") + pd.to_timedelta(np.arange(rows) * 97, "min")
    amounts = rng.lognormal(4, 1, rows).round(2)
    cards = [f"c{card}" for card in rng.integers(0, 12, rows)]
    frame = pd.DataFrame({"ts": times.astype(str), "card": cards, "amount": amounts})
    return frame.assign(fraud=(amounts * rng.uniform(0.5, 2, rows) > 150).astype(int))


TASKS = {
    "table": (lambda: pd.read_csv(DATA / "payments.csv"), "data.label=fraud data.client=bank"),
    "texts": (
        lambda: pd.read_csv(DATA / "messages.tsv", sep="\t"),
        "data.label=label data.text=text",
    ),
    "events": (
        lambda: pd.read_csv(DATA / "journeys.csv"),
        "data.case=case data.activity=activity data.order=step data.attributes=age",
    ),
    "cards": (payments, "data.label=fraud data.time=ts data.entity=card data.amount=amount"),
    "amounts": (
        lambda: payments().eval("fee = 0.02 * amount + fraud"),
        "data.label=fee data.time=ts data.entity=card data.drop=fraud",
    ),
}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder, runs = tmp_path_factory.mktemp("endpoint"), {}
    for name, (read, roles) in TASKS.items():
        read().to_csv(folder / f"{name}.csv", index=False)
        paths = f"data.path={folder / name}.csv", f"output={folder / name}"
        runs[name] = fl_app.train(*paths, *roles.split(), "rounds=12").folder
    return runs


@pytest.fixture(autouse=True)
def no_earlier_history(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))


@contextmanager
def serving(run, *options, token=""):
    """A client of the endpoint. Afterwards its `log` holds all that the endpoint printed."""
    command = [sys.executable, "-m", "fl_app", "endpoint", f"run={run}", "port=0", *options]
    environment = os.environ | {"FL_APP_TOKEN": token}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, env=environment, **pipes) as process:
        try:
            line = process.stdout.readline()
            assert "Listening on http://127.0.0.1:" in line, line + process.stdout.read()
            with httpx.Client(base_url=line.split()[-1], timeout=120, trust_env=False) as client:
                client.process = process
                yield client
        finally:
            process.terminate()
        client.log = process.stdout.read()


def as_rows(frame):
    return json.loads(frame.to_json(orient="records"))


def scored(client, rows, **query):
    response = client.post("/predict", json=rows, params=query)
    assert response.status_code == 200, response.text
    return pd.DataFrame(response.json())


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[] if name == "cards" else pytest.mark.slow) for name in TASKS],
)
def test_the_endpoint_the_api_and_predict_agree(cli, runs, name):
    frame = TASKS[name][0]()[:200].drop(columns=["fraud", "label"], errors="ignore")
    earlier, frame = frame[:63], frame[63:].reset_index(drop=True)
    earlier.to_csv("earlier.csv", index=False)
    frame.to_csv("new.csv", index=False)
    history = ["history=earlier.csv"] if name in ("events", "cards", "amounts") else []
    cli("predict", f"run={runs[name]}", "input=new.csv", "output=out.csv", "explain=1", *history)
    from_file = pd.read_csv("out.csv", dtype=None if name == "amounts" else {"prediction": str})
    from_api = fl_app.load(runs[name]).predict(frame, earlier if history else None, explain=1)
    rows = as_rows(frame)
    with serving(runs[name], *history) as client:
        parts = [scored(client, [row], explain=1) for row in rows[:30]]
        parts += [scored(client, rows[30:40], explain=1), scored(client, rows[40:], explain=1)]
    served = pd.concat(parts, ignore_index=True)
    for expected in from_file, from_api:
        assert list(served) == list(expected)
        assert served["prediction"].tolist() == pytest.approx(expected["prediction"].tolist())
        numbers = (table.filter(regex="^(p_|low|high)") for table in (served, expected))
        np.testing.assert_allclose(*numbers, atol=1e-5)
        causes = [table["reason_1"].str.split(r" [=(]").str[0] for table in (served, expected)]
        assert causes[0].tolist() == causes[1].tolist()


@pytest.fixture(scope="module")
def client(runs):
    with serving(runs["table"]) as client:
        yield client
    assert "SECRET" not in client.log


@pytest.fixture
def rows():
    return as_rows(TASKS["table"][0]())


@pytest.mark.parametrize("amount", ["SECRET", "1,234", [1], {"a": 1}, ...])
def test_bad_input_names_the_row_and_the_column(client, rows, amount):
    bad = {name: cell for name, cell in (rows[0] | {"amount": amount}).items() if cell is not ...}
    response = client.post("/predict", json=[rows[0] | {"amount": "12,5"}, rows[1], bad])
    assert response.status_code == 422
    assert (response.json()["row"], response.json()["column"]) == (2, "amount")


@pytest.mark.parametrize(
    ("body", "status"),
    [
        (b"[]", 200),
        (b"{SECRET", 400),
        (b"\xff\xfe[", 400),
        (b"[" * 100_000, 400),
        (b"{}", 422),
        (b"[1]", 422),
        (b"[" + b"{}," * 1000 + b"{}]", 413),
        (b" " * MOST_BYTES + b"[]", 413),
    ],
    ids=range(8),
)
def test_limits(client, body, status):
    assert client.post("/predict", content=body).status_code == status


def test_sizes_are_limited_in_bytes_and_columns(runs):
    service, row = Service(runs["cards"], (), {}, None), as_rows(payments())[0]
    unused = {f"key {number}": number for number in range(18_000)}
    for more in unused, {"a": unused}, {"card": "é" * 513}, {"a" * 600: {"b" * 600: 1}}:
        with pytest.raises(TooLarge, match=r"row 1: .*over 1,0"):
            service.predict([row, row | more], 0)
    assert service.predict([row | {"card": "é" * 512, "remark": "long " * 10_000}], 0)


def test_idle_connections_make_room(client):
    address = client.base_url.host, client.base_url.port
    with ExitStack() as stack:
        for _ in range(300):
            stack.enter_context(socket.create_connection(address)).sendall(b"GET /health HT")
        assert httpx.get(client.base_url.join("/health"), trust_env=False).status_code == 200


@pytest.mark.parametrize("length", [pytest.param(10, marks=pytest.mark.slow), 2**17])
def test_headers_that_do_not_end_lose_their_connection(client, length):
    address = client.base_url.host, client.base_url.port
    with socket.create_connection(address, timeout=60) as connection, suppress(ConnectionError):
        connection.sendall(b"GET /health HTTP/1.1\r\nA: " + b"a" * length)
        assert connection.recv(1) == b""


@pytest.mark.slow
def test_history_outlasts_a_kill(runs):
    rows = as_rows(payments().drop(columns="fraud"))
    with serving(runs["cards"]) as client:
        scored(client, rows[:400])
        client.process.kill()
    found = pd.DataFrame(Service(runs["cards"], (), {}, None).predict(rows[399:], 0))["p_1"]
    np.testing.assert_allclose(found, fl_app.load(runs["cards"]).predict(rows)["p_1"][399:])


def test_odd_cells_are_scored_or_refused_but_break_nothing(client, rows):
    for cell in ("1e999", "NaN", "-Infinity", "9" * 400, "true", '"\\ud800"', '""', "1e308"):
        for name in "amount", "channel":
            for count in 1, 60:
                body = json.dumps([rows[0] | {name: "CELL"}] * count).replace('"CELL"', cell)
                response = client.post("/predict?explain=1", content=body)
                assert response.status_code in (200, 422), (cell, name, count)
                assert "NaN" not in response.text


def test_a_web_page_cannot_use_an_endpoint_without_a_token(client):
    for headers in {"origin": "https://page.example"}, {"host": "page.example"}:
        assert client.post("/predict", json=[], headers=headers).status_code == 403


def test_the_description_has_the_models_columns(client):
    described = client.get("/openapi.json").json()
    OpenAPI.model_validate(described)
    body = described["paths"]["/predict"]["post"]["requestBody"]["content"]["application/json"]
    row = body["schema"]["items"]
    assert row["properties"]["amount"]["description"] == "number"
    assert {"amount", "channel"} <= set(row["required"]) and "fraud" not in row["properties"]


def test_drift_shows_in_health_and_metrics(client, rows):
    scored(client, rows)
    scored(client, rows)
    assert "amount" not in client.get("/health").json()["drift"]
    for _ in range(3):
        scored(client, [row | {"amount": 100 * row["amount"]} for row in rows])
    assert "amount" in client.get("/health").json()["drift"]
    families = text_string_to_metric_families(client.get("/metrics").text)
    found = {(s.name, s.labels.get("column")): s.value for f in families for s in f.samples}
    assert found["fl_app_drift_index", "amount"] > 1 > found["fl_app_drift_index", "hour"]
    assert found["fl_app_rows_total", None] >= 5 * len(rows)


def test_another_address_needs_a_token(cli, runs, monkeypatch):
    monkeypatch.setenv("FL_APP_TOKEN", "")
    # The run does not exist, so nothing could listen even if the check failed.
    assert "FL_APP_TOKEN" in cli("endpoint", "run=none", "host=0.0.0.0", fails=True)


@pytest.mark.slow
def test_a_token_is_asked_for_and_a_swap_drops_no_request(runs, rows, tmp_path):
    old = fl_app.load(runs["table"])
    settings = f"data.path={DATA / 'payments.csv'}", "data.label=fraud", "data.client=bank"
    new = fl_app.load(fl_app.train(*settings, "rounds=2", f"output={tmp_path / 'new'}"))
    expected = [float(model.predict(rows[0])["p_1"][0]) for model in (old, new)]
    old.model.save(tmp_path / "model")
    with serving(tmp_path, token=TOKEN) as client:
        assert client.get("/health").json() == {"status": "ok"}
        assert client.post("/predict", json=[]).status_code == 401
        assert {client.get(path).status_code for path in ("/metrics", "/openapi.json")} == {401}
        client.headers["authorization"] = f"Bearer {TOKEN}"

        def until_swapped():
            seen, deadline = [], time.monotonic() + 60
            while expected[1] not in seen and time.monotonic() < deadline:
                seen.append(scored(client, rows[:1])["p_1"][0])
                time.sleep(0.01)
            return seen

        with ThreadPoolExecutor() as pool:
            scored(client, rows[:1])
            seen = pool.submit(until_swapped)
            (tmp_path / "model" / "weights.safetensors").write_bytes(b"damaged")
            time.sleep(1.5)
            new.model.save(tmp_path / "model")
            assert list(dict.fromkeys(seen.result())) == expected


def test_history_outlasts_a_swap_and_leaves_out_a_refused_request(runs, tmp_path):
    model, rows = fl_app.load(runs["cards"]), as_rows(payments().drop(columns="fraud"))
    model.model.save(tmp_path / "model")
    service = Service(tmp_path, (), {}, None)
    before = service.loaded
    service.predict(rows[:300], 0)
    with pytest.raises(BadRow, match="row 1: amount"):
        service.predict([rows[300], rows[301] | {"amount": "abc"}], 0)
    model.model.save(tmp_path / "model")
    service.swap_if_changed()
    assert service.loaded is not before
    service.label([rows[0] | {"fraud": 1}])
    found = pd.DataFrame(service.predict(rows[300:], 0))["p_1"]
    np.testing.assert_allclose(found, model.predict(rows)["p_1"][300:], atol=1e-6)


@pytest.mark.parametrize("cell", [{"case": None}, {"activity": " "}, {"step": "soon"}])
def test_an_unusable_event_is_refused_with_its_column(runs, cell):
    event = {"case": "a", "activity": "10", "step": 1}
    with pytest.raises(BadRow) as refusal:
        Service(runs["events"], (), {}, None).predict([event, event | cell], 0)
    assert (refusal.value.row, refusal.value.column) == (1, *cell)


@pytest.mark.parametrize("cell", [{"fraud": "chargeback"}, {"ts": "yesterday"}])
def test_a_late_label_that_cannot_be_used_is_refused(runs, cell):
    fraud = as_rows(payments())[0] | {"fraud": "yes"}
    with pytest.raises(BadRow) as refusal:
        Service(runs["cards"], (), {}, None).label([fraud, fraud | cell])
    assert (refusal.value.row, refusal.value.column) == (1, *cell)


def test_a_reason_names_the_weekday(tmp_path):
    frame = payments().drop(columns=["card", "fraud"])
    frame["fraud"] = pd.to_datetime(frame["ts"]).dt.day_name() == "Friday"
    settings = "data.label=fraud", "data.time=ts", "rounds=3", f"output={tmp_path / 'run'}"
    model = fl_app.load(fl_app.train(*settings, data=frame).folder)
    reason = model.predict({"ts": "2024-03-01 10:00", "amount": 5}, explain=1)["reason_1"][0]
    assert reason.startswith("time: weekday = Friday (+")


def test_nested_objects_are_sent_as_they_were_trained_on(tmp_path):
    rows = [{"pay": {"sum": n % 100}, "y": n % 100 > 60} for n in range(300)]
    settings = "data.label=y", "rounds=3", f"output={tmp_path / 'run'}"
    run = fl_app.train(*settings, data=pd.DataFrame(rows))
    low, high = Service(run.folder, (), {}, None).predict([rows[0], rows[-1]], 0)
    assert low["p_true"] < high["p_true"]


def test_a_vector_is_sent_as_a_list(tmp_path):
    x = np.random.default_rng(0).normal(size=(300, 3))
    frame = pd.DataFrame({"x": x.tolist(), "size [m]": x[:, 0], "y": x[:, 1] > 0})
    run = fl_app.train("data.label=y", "rounds=3", f"output={tmp_path / 'run'}", data=frame)
    service, rows = Service(run.folder, (), {}, None), as_rows(frame[:2])
    found = pd.DataFrame(service.predict(rows, 0))["p_true"]
    np.testing.assert_allclose(found, fl_app.load(run).predict(frame[:2])["p_true"])
    for name in "x", "size [m]":
        with pytest.raises(BadRow, match="missing"):
            service.predict([{key: rows[0][key] for key in rows[0] if key != name}], 0)
