"""Every command and interface, on small and on large inputs."""

import shlex
import sys
from contextlib import chdir
from pathlib import Path

from benchmarks import engines
from benchmarks.measuring import BIN, ROOT, Cost, flwr_run, measure, note, show
from benchmarks.workloads import messages
from fl_app.data.generated import demo

_TABLE = "task=fraud data.label=fraud data.client=bank data.path="
LARGE, HUGE = f"{_TABLE}payments-100000.csv", f"{_TABLE}payments-1000000.csv"
TEXTS = "task=spam data.label=label data.client=client data.path=messages.csv"
GRU = f"{TEXTS} model=gru task.min_count=1 task.max_vocabulary=50000 rounds=3"
EVENTS = "task=journey data.case=case data.activity=activity data.order=step data.path=events.csv"
SWEEP = "train -m strategy=fedavg,fedprox seed=0,1,2"
RECORD, CLIENT = "dp=record dp.epsilon=4", "dp=client dp.epsilon=4"

# Arguments of `fl-app`. Without a file, a task uses its demo data.
COMMANDS = {
    "--help": "--help",
    "a mistyped setting": "train runds=3",
    "train, spam demo": "train task=spam",
    "train, fraud demo": "train task=fraud",
    "train, journey demo": "train task=journey",
    "train, 50,000 texts": f"train {TEXTS}",
    "train, 50,000 texts, GRU of 50,000 words, 3 rounds": f"train {GRU}",
    "train, a million rows": f"train {HUGE}",
    "train, a million events": f"train {EVENTS}",
    "train, 100,000 rows, 256 units, Adam": (
        f"train {LARGE} model.hidden=256 client.optimizer=adam client.lr=0.001"
    ),
    "train, 100,000 rows, 200 clients of skewed sizes": (
        "train task=fraud data.size=100000 partition=quantity num_clients=200"
    ),
    "secure sum, fraud demo": "train task=fraud secure_sum=true",
    "secure sum, 50,000 texts": f"train {TEXTS} secure_sum=true",
    "dp=record, fraud demo": f"train task=fraud {RECORD}",
    "dp=record, spam demo": f"train task=spam {RECORD}",
    "dp=record, 100,000 rows": f"train {LARGE} {RECORD}",
    "dp=record, a million rows": f"train {HUGE} {RECORD}",
    "dp=client, journey demo": f"train task=journey {CLIENT}",
    "dp=client, a million events": f"train {EVENTS} {CLIENT}",
    "sweep of 6 networks, fraud demo": f"{SWEEP} task=fraud",
    "sweep of 6 networks, 100,000 rows, 10 rounds": f"{SWEEP} {LARGE} rounds=10",
    "compare, fraud demo": "compare task=fraud",
    "compare, 100,000 rows, 2 seeds": f"compare {LARGE} seeds=2",
    "audit, fraud demo": "audit task=fraud",
    "audit, 100,000 rows, one epsilon": f"audit {LARGE} dp.epsilon=4",
    "inspect, 1,000 rows": f"inspect {_TABLE}payments-1000.csv",
    "inspect, a million rows": f"inspect {HUGE}",
    "predict, 1,000 rows": "predict run=run input=payments-1000.csv output=1.csv",
    "predict, 100,000 rows": "predict run=run input=payments-100000.csv output=2.csv",
    "predict, a million rows": "predict run=run input=payments-1000000.csv output=3.csv",
    "predict, 10,000 rows with reasons": (
        "predict run=run input=payments-10000.csv output=5.csv explain=3"
    ),
    "predict, a million events": "predict run=journeys input=events.csv output=4.csv",
    "report": "report run=run",
    "runtime=simulation, fraud demo": "train task=fraud runtime=simulation",
}
SCRIPTS = {
    "Python, train the fraud demo": "fl_app.train('task=fraud')",
    "Python, predict a million rows": (
        "import pandas; fl_app.load('run').predict(pandas.read_csv('payments-1000000.csv'))"
    ),
    "Python, two processes train the spam demo at once": (
        "import os; child = os.fork(); fl_app.train('task=spam'); child and os.wait()"
    ),
}
FLWR_RUNS = {"flwr run, fraud demo": "task=fraud", "flwr run, 100,000 rows": LARGE}
ENGINES = "stacked against plain"


def main(scratch: Path, only: list[str]) -> None:
    """Print the tables. `only` may hold words, of which a case's name must have one."""
    names = [name for name in [*COMMANDS, *SCRIPTS, *FLWR_RUNS] if _chosen(name, only)]
    if names:
        with chdir(scratch):
            _write_inputs()
            costs = {name: _run(name) for name in names}
        show(
            "Every command",
            ["case", "whole process, s", "CPU, s", "peak memory, MB"],
            ([name, c.seconds, c.cpu_seconds or "", c.megabytes] for name, c in costs.items()),
        )
    if _chosen(ENGINES, only):
        engines.main()


def _chosen(name: str, only: list[str]) -> bool:
    return not only or any(word in name for word in only)


def _write_inputs() -> None:
    for rows in 1000, 10_000, 100_000, 1_000_000:
        demo("fraud", rows)[0].to_csv(f"payments-{rows}.csv", index=False)
    demo("journey", 210_000)[0].to_csv("events.csv", index=False)
    messages(10, 3500, words=400_000).to_csv("messages.csv", index=False)
    measure([BIN / "fl-app", "train", "task=fraud", "output=run"])
    measure([BIN / "fl-app", "train", "task=journey", "output=journeys"])


def _run(name: str) -> Cost:
    note(name)
    if name in SCRIPTS:
        return measure([sys.executable, "-c", f"import fl_app; {SCRIPTS[name]}"])
    if name in FLWR_RUNS:
        # A run under a SuperLink takes only absolute paths.
        here = Path.cwd()
        overrides = FLWR_RUNS[name].replace("data.path=", f"data.path={here}/").split()
        return flwr_run(ROOT, {"overrides": shlex.join([*overrides, f"output={here / name}"])})
    return measure([BIN / "fl-app", *COMMANDS[name].split()], code=int("mistyped" in name))
