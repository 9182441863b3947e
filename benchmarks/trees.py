"""The trees as whole processes, beside pooled LightGBM at equal test AUC.

All read the same file, whose columns say which client and which split a row belongs to.
The score is the test AUC, or the test accuracy where there are more than two classes.
"""

import json
import re
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import mkdtemp
from typing import NamedTuple

import numpy as np
import pandas as pd

from benchmarks import tree_tables
from benchmarks.measuring import BIN, ROOT, Cost, flwr_run, measure, note, show
from fl_app.config.compose import compose
from fl_app.data.splits import partition

PEERS = ROOT / "benchmarks" / "peers_trees"
CLIENTS = 5
MOST_ROUNDS = 500

TABLES: dict[str, Callable[[], pd.DataFrame]] = {
    "bank": tree_tables.bank,
    "million": partial(tree_tables.mixed, 1_000_000),
    "wide": partial(tree_tables.mixed, 30_000, numbers=994),
    "sparse": tree_tables.sparse,
    "categories": tree_tables.many_categories,
    "classes": tree_tables.many_classes,
    "ten-million": partial(tree_tables.mixed, 10_000_000),
}
USUAL_TABLES = ["bank", "million"]
HEADER = [
    "table",
    "system",
    "rounds",
    "test score",
    "whole process, s",
    "CPU, s",
    "peak memory, MB",
    "speed, times LightGBM's",
]


class Trial(NamedTuple):
    """One process that trained and tested a model."""

    cost: Cost
    rounds: int
    score: float
    # Of our trees: each round's validation score, moved by the gap to the model's test score.
    expected_scores: pd.Series | None = None


def main(scratch: Path, only: list[str], repeats: int) -> None:
    """Print the table. `only` may name some of `TABLES`."""
    if unknown := set(only) - set(TABLES):
        raise SystemExit(f"There is no table {min(unknown)}; choose from {', '.join(TABLES)}.")
    rows = []
    for name in only or USUAL_TABLES:
        table = scratch / f"{name}.parquet"
        _dealt(TABLES[name]()).to_parquet(table)
        rows += _compare(name, table, repeats)
        table.unlink()
    show("Trees", HEADER, rows)


def _compare(name: str, table: Path, repeats: int) -> list[list[object]]:
    note(f"{name}: LightGBM")
    peer = _median([_lightgbm(table) for _ in range(repeats)])
    note(f"{name}: fl-app")
    _ours(table, rounds=2)  # compiles Numba's loops, which an installation does only once
    default = _ours(table)
    trials = {"LightGBM, pooled": peer, "fl-app, defaults": default}
    equal = fewest_rounds(partial(_ours, table), default, peer.score)
    if equal.score >= peer.score:
        again = [_ours(table, equal.rounds) for _ in range(repeats - 1)]
        trials["fl-app, equal score"] = _median([equal, *again])
    else:
        trials["fl-app, with more rounds allowed"] = equal
    if name == "bank":
        note(f"{name}: XGBoost bagging")
        trials["Flower's XGBoost bagging"] = _median([_bagging(table) for _ in range(repeats)])

    rows: list[list[object]] = []
    for system, (cost, rounds, score, _) in trials.items():
        speed = (
            peer.cost.seconds / cost.seconds if score >= peer.score else "never reaches its score"
        )
        figures = [cost.seconds, cost.cpu_seconds or "", cost.megabytes, speed]
        rows.append([name, system, rounds, f"{score:.4f}", *figures])
    return rows


def fewest_rounds(train: Callable[[int], Trial], default: Trial, score: float) -> Trial:
    """A trial with the fewest rounds that reach a score, to within 3%, or else the longest.

    A shorter run is the start of a longer one, so the longer one's curve says where to begin.
    """
    longest = default if default.score >= score else train(MOST_ROUNDS)
    if longest.score < score:
        return longest
    assert longest.expected_scores is not None
    too_few, enough = 0, longest
    rounds = min(int((longest.expected_scores >= score).idxmax()), longest.rounds - 1)
    step = 1 + rounds // 30
    while enough.rounds - too_few > 1 + too_few // 30:
        trial = train(rounds)
        if trial.score >= score:
            enough = trial
            rounds = max(rounds - step, (too_few + enough.rounds) // 2)
        else:
            too_few = rounds
            rounds = min(rounds + step, (too_few + enough.rounds) // 2)
        step *= 2
    return enough


def _dealt(frame: pd.DataFrame) -> pd.DataFrame:
    """With clients whose labels are skewed, and the default shares of the splits."""
    skew = compose(["partition=dirichlet"]).partition
    owners = partition(frame["label"].to_numpy(), CLIENTS, skew, seed=0)
    names = ["train", "validation", "test"]
    splits = np.random.default_rng(0).choice(names, len(frame), p=[0.7, 0.1, 0.2])
    return frame.assign(client=owners, split=splits)


def _median(trials: list[Trial]) -> Trial:
    return sorted(trials, key=lambda trial: trial.cost.seconds)[len(trials) // 2]


def _ours(table: Path, rounds: int | None = None) -> Trial:
    run = Path(mkdtemp(dir=table.parent))
    settings = [f"data.{role}={role}" for role in ("label", "client", "split")]
    settings.append("model=trees")  # for many classes the default is a network
    if rounds:
        settings.append(f"rounds={rounds}")
    cost = measure([BIN / "fl-app", "train", f"data.path={table}", *settings, f"output={run}"])
    result = json.loads((run / "result.json").read_text())
    metric = "auc" if len(result["classes"]) == 2 else "accuracy"
    curve = pd.read_csv(run / "metrics.csv", index_col="round")[f"validation_{metric}"]
    score = result["test"][metric]
    return Trial(cost, result["rounds"], score, curve + score - curve[result["best_round"]])


def _bagging(table: Path) -> Trial:
    return _as_printed(flwr_run(PEERS, {"table": str(table)}, CLIENTS))


def _lightgbm(table: Path) -> Trial:
    return _as_printed(measure([sys.executable, PEERS / "on_lightgbm.py", table]))


def _as_printed(cost: Cost) -> Trial:
    rounds, score = re.findall(r"rounds (\d+) test score ([\d.]+)", cost.output)[-1]
    return Trial(cost, int(rounds), float(score))
