"""One raw row beside scikit-learn and LightGBM, and the endpoint under load."""

import http.client
import json
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import psutil
from lightgbm import LGBMClassifier
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, OrdinalEncoder, StandardScaler

import fl_app
from benchmarks.measuring import BIN, note, show
from fl_app.data.generated import demo
from fl_app.data.transactions import transactions
from fl_app.export.exporting import Exported

Row = dict[str, Any]
_CALLS = 500
_REMEMBERED, _NEW_PAYMENTS = 1_000_000, 11_000
_REQUESTS = 100_000


def main(scratch: Path, only: list[str]) -> None:
    """Print the tables. `only` may name the parts `row`, `export`, `endpoint` and `history`."""
    if not only or "row" in only:
        header = ["task", "fl-app, ms", "scikit-learn, ms", "LightGBM, ms", "times faster"]
        show("One row", header, [_one_row(scratch, task) for task in ("fraud", "spam", "journey")])
    if not only or "export" in only:
        tasks = "fraud", "spam", "journey"
        show(
            "One row in ONNX Runtime", ["task", "ms"], [_exported(scratch, task) for task in tasks]
        )
    if not only or "endpoint" in only:
        show("The endpoint", ["measure", "found"], _endpoint(scratch))
    if not only or "history" in only:
        show("The endpoint with a million payments", ["measure", "found"], _history(scratch))


def _trained(scratch: Path, task: str) -> tuple[Path, pd.DataFrame, pd.Series]:
    """The default model of a task's demo, with the demo's inputs and labels."""
    note(task)
    run = scratch / task
    if not run.exists():
        fl_app.train(f"task={task}", f"output={run}")
    frame, roles = demo(task, None)
    frame = frame.astype(dict.fromkeys(frame.select_dtypes("category"), "str"))
    if task == "journey":
        labels = (
            frame.groupby(roles["case"])[roles["activity"]].shift(-1).astype("str").fillna("end")
        )
        return run, frame, labels
    return run, frame.drop(columns=[roles["label"], roles["client"]]), frame[roles["label"]]


def _one_row(scratch: Path, task: str) -> list[object]:
    run, frame, labels = _trained(scratch, task)
    rows = frame.head(_CALLS).to_dict("records")
    ours = _median_ms(fl_app.load(run).predict, rows)
    # The others are handed a frame that is already made.
    frames = [frame[place : place + 1] for place in range(len(rows))]
    others = [
        _median_ms(pipeline.fit(frame[:5000], labels[:5000]).predict_proba, frames)
        for pipeline in _pipelines(task)
    ]
    return [task, ours, *others, min(others) / ours]


def _exported(scratch: Path, task: str) -> list[object]:
    """On one thread, from inputs that are already arrays."""
    run, frame, _ = _trained(scratch, task)
    graph = Exported.of(fl_app.load(run))
    positions, feed = graph.feed(frame.head(_CALLS))
    rows = [{name: feed[name][[place]] for name in feed} for place in range(len(positions))]
    return [task, _median_ms(partial(graph.session.run, None), rows)]


def _pipelines(task: str) -> list[Any]:
    """Logistic regression and LightGBM, each with the usual preparation."""
    linear, trees = LogisticRegression(max_iter=1000), LGBMClassifier(n_jobs=1, verbose=-1)
    if task == "spam":
        words = [make_column_transformer((TfidfVectorizer(), "text")) for _ in range(2)]
        return [make_pipeline(words[0], linear), make_pipeline(words[1], trees)]
    numbers = make_column_selector(dtype_include="number")
    others = make_column_selector(dtype_exclude="number")
    scaled = make_column_transformer(
        (make_pipeline(SimpleImputer(), StandardScaler()), numbers),
        (OneHotEncoder(handle_unknown="ignore"), others),
    )
    numbered = make_column_transformer((OrdinalEncoder(), others), remainder="passthrough")
    return [make_pipeline(scaled, linear), make_pipeline(numbered, trees)]


def _median_ms(call: Callable[[Any], object], inputs: Sequence[Any]) -> float:
    return float(np.median(_latencies(call, inputs)))


def _latencies(call: Callable[[Any], object], inputs: Sequence[Any]) -> np.ndarray:
    seconds = np.empty(len(inputs))
    for place, given in enumerate(inputs):
        start = time.perf_counter()
        call(given)
        seconds[place] = time.perf_counter() - start
    return 1000 * seconds


def _endpoint(scratch: Path) -> list[list[object]]:
    run, frame, _ = _trained(scratch, "fraud")
    rows = json.loads(frame.to_json(orient="records"))
    bodies = [json.dumps([row]) for row in rows]
    with _serving(run) as (port, process):
        post = _poster(port)
        latencies = _latencies(post, bodies[:2000])
        before = process.memory_info().rss / 1e6

        def send(count: int) -> None:
            _latencies(_poster(port), list(islice(cycle(bodies), count)))

        start = time.perf_counter()
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(send, [_REQUESTS // 4] * 4))
        seconds = time.perf_counter() - start
        after = process.memory_info().rss / 1e6
        batch = _median_ms(_poster(port), [json.dumps(rows[:1000])] * 20)
    return [
        ["one row: median, ms", np.median(latencies)],
        ["one row: 99th percentile, ms", np.percentile(latencies, 99)],
        ["one row, 4 connections: requests a second", _REQUESTS / seconds],
        ["1,000 rows a request: rows a second", 1e6 / batch],
        ["memory after 2,000 requests, MB", before],
        [f"memory after {_REQUESTS:,} more, MB", after],
    ]


def _history(scratch: Path) -> list[list[object]]:
    """In the endpoint's CPU time, since the client shares its cores."""
    export = transactions(_REMEMBERED + _NEW_PAYMENTS)
    # Within five weeks, so that none is forgotten.
    start, end = export["time"].min(), export["time"].max()
    times = start + (export["time"] - start) / (end - start) * pd.Timedelta(days=35)
    export["time"] = times.dt.floor("s").astype(str)
    export[:_REMEMBERED].to_parquet(scratch / "earlier.parquet")
    roles = "label=fraud client=bank time=time entity=card amount=amount counterparty=merchant"
    settings = [f"data.{role}" for role in roles.split()]
    run = scratch / "history"
    fl_app.train(*settings, f"output={run}", data=export[:_REMEMBERED:20])
    new = export[_REMEMBERED:].drop(columns="fraud").to_dict("records")
    options = f"history={scratch / 'earlier.parquet'}", f"memory={scratch / 'memory.sqlite'}"
    with _serving(run, *options) as (_, process):
        first_start = _cpu_seconds(process)
        process.kill()
    with _serving(run, *options) as (port, process):
        post, restart = _poster(port), _cpu_seconds(process)
        _latencies(post, [json.dumps([row]) for row in new[:1000]])
        warm = _cpu_seconds(process)
        bodies = [json.dumps([row]) for row in new[1000:]]
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda first: _latencies(_poster(port), bodies[first::4]), range(4)))
        rate = len(new[1000:]) / (_cpu_seconds(process) - warm)
    return [
        ["first start, loading history=: CPU seconds", first_start],
        ["restart after kill -9: CPU seconds", restart],
        ["one payment, 4 connections: requests a CPU second", rate],
        ["the database, MB", (scratch / "memory.sqlite").stat().st_size / 1e6],
    ]


def _cpu_seconds(process: psutil.Process) -> float:
    times = process.cpu_times()
    return times.user + times.system


@contextmanager
def _serving(run: Path, *options: str) -> Iterator[tuple[int, psutil.Process]]:
    command = [str(BIN / "fl-app"), "endpoint", f"run={run}", "port=0", *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout
            yield int(process.stdout.readline().rpartition(":")[2]), psutil.Process(process.pid)
        finally:
            process.terminate()


def _poster(port: int) -> Callable[[str], None]:
    connection = http.client.HTTPConnection("127.0.0.1", port)

    def post(body: str) -> None:
        connection.request("POST", "/predict", body.encode())
        response = connection.getresponse()
        assert response.read() and response.status == 200

    return post
