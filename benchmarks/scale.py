"""Many clients, many rounds, and one client far larger than the rest."""

import sys
from dataclasses import dataclass
from pathlib import Path
from tempfile import mkdtemp

import numpy as np
import pandas as pd

from benchmarks.measuring import Cost, measure, milliseconds, note, show
from benchmarks.workloads import messages, payments

Row = list[object]


@dataclass(frozen=True)
class Clocked:
    """A run of `benchmarks.clocked`."""

    cost: Cost
    round: float  # milliseconds
    megabytes: np.ndarray  # at each round


def main(scratch: Path, only: list[str]) -> None:
    """Print the table. `only` may name its parts."""
    parts = {"clients": _clients, "rounds": _rounds, "skew": _skew}
    rows = [row for name in only or parts for row in parts[name](scratch)]
    show("Scale", ["measure", "found"], rows)


def _clients(scratch: Path) -> list[Row]:
    settings = "task=journey clients_per_round=10000 rounds=30"
    fewer, more = (_train(scratch, f"{settings} data.size={n}") for n in (100_000, 1_000_000))
    return [
        ["100,000 journey clients, 10,000 a round: round, ms", fewer.round],
        ["1,000,000 clients: round, ms", more.round],
        ["a million against 100,000, times", more.round / fewer.round],
        ["1,000,000 clients: whole process of 30 rounds, s", more.cost.seconds],
        ["1,000,000 clients: peak memory, MB", more.cost.megabytes],
        *_growth("1,000,000 clients", more),
    ]


def _rounds(scratch: Path) -> list[Row]:
    return _growth("5,000 clients", _train(scratch, "task=journey rounds=2000 patience=null"))


def _growth(name: str, run: Clocked) -> list[Row]:
    last = len(run.megabytes)
    return [
        [f"{name}: memory at round {round_:,}, MB", run.megabytes[round_ - 1]]
        for round_ in (last // 5, last)
    ]


def _skew(scratch: Path) -> list[Row]:
    rows: list[Row] = []
    for task, table, each in ("fraud", payments, 20), ("spam", messages, 10):
        # Half of the rows go to 1,000 clients, and the other half to one.
        frame = table(2000, each)
        huge = frame["client"] >= 1000
        frame.loc[huge, "client"] = 1000
        small, one, both = (
            _train_on(part, task, scratch).round for part in (frame[~huge], frame[huge], frame)
        )
        rows += [
            [f"{task}, 1,000 clients of {each} rows: round, ms", small],
            [f"{task}, one client of {1000 * each:,} rows: round, ms", one],
            [f"{task}, all 1,001 against the sum of those two, times", both / (small + one)],
        ]
    return rows


def _train_on(frame: pd.DataFrame, task: str, scratch: Path) -> Clocked:
    file = scratch / "skew.parquet"
    frame.to_parquet(file)
    network = {"fraud": "mlp", "spam": "gru"}[task]
    settings = f"task={task} model={network} data.label=label data.client=client rounds=8"
    return _train(scratch, settings, f"data.path={file}")


def _train(scratch: Path, settings: str, *paths: str) -> Clocked:
    note(settings)
    overrides = [*settings.split(), *paths, f"output={mkdtemp(dir=scratch)}"]
    cost = measure([sys.executable, "-m", "benchmarks.clocked", *overrides])
    ticks = [line.split()[1:] for line in cost.output.splitlines() if line.startswith("tick ")]
    times, memory = np.array(ticks, float).T
    return Clocked(cost, milliseconds(np.diff(times)), memory / 1e6)
