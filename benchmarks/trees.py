"""The trees as whole processes, beside Flower's XGBoost bagging and pooled LightGBM.

All read the same file, whose columns say which client and which split a row belongs to.
"""

import json
import re
import sys
from collections.abc import Callable
from pathlib import Path
from tempfile import mkdtemp

import numpy as np
import pandas as pd

from benchmarks.measuring import BIN, ROOT, Cost, flwr_run, measure, note, show
from fl_app.config.compose import compose
from fl_app.data import sources
from fl_app.data.splits import partition

PEERS = ROOT / "benchmarks" / "peers_trees"
CLIENTS = 5

System = Callable[[Path], tuple[Cost, float]]  # from a table to its cost and its test AUC


def main(scratch: Path, only: list[str], repeats: int) -> None:
    """Print the table. `only` may name its cases."""
    cases: dict[str, tuple[Callable[[], pd.DataFrame], str, System]] = {
        "bank": (_bank, "Flower's XGBoost bagging on Ray", _bagging),
        "million": (_million, "LightGBM, pooled", _lightgbm),
    }
    rows = []
    for name in only or cases:
        make, peer_name, peer = cases[name]
        table = scratch / f"{name}.parquet"
        _dealt(make()).to_parquet(table)
        for system_name, system in ("fl-app", _ours), (peer_name, peer):
            note(f"{name}: {system_name}")
            trials = sorted((system(table) for _ in range(repeats)), key=lambda run: run[0].seconds)
            cost, auc = trials[repeats // 2]
            rows.append([name, system_name, cost.seconds, cost.megabytes, f"{auc:.4f}"])
    show("Trees", ["table", "system", "whole process, s", "peak memory, MB", "test AUC"], rows)


def _bank() -> pd.DataFrame:
    _, frame, _ = next(sources.tables(compose(["dataset=bank_marketing"])))
    labels = (frame.pop("y") == "yes").astype(int)
    for name, cells in frame.items():
        numbers = pd.to_numeric(cells, errors="coerce")
        frame[name] = numbers if numbers.notna().all() else cells.astype("str")
    return frame.assign(label=labels)


def _million() -> pd.DataFrame:
    """Generated: 30 numbers, of which 20 matter through curves, products and steps."""
    random = np.random.default_rng(0)
    x = random.normal(size=(30, 1_000_000)).astype(np.float32)
    curves = np.sin(2 * x[:5]).sum(axis=0)
    products = (x[5:9] * x[9:13]).sum(axis=0) / 2
    steps = ((x[13:16] > 0.5) & (x[16:19] < 0)).sum(axis=0)
    margins = curves + products + steps + x[19] - 3
    labels = random.logistic(size=len(margins)) < margins
    return pd.DataFrame(x.T).add_prefix("x").assign(label=labels.astype(int))


def _dealt(frame: pd.DataFrame) -> pd.DataFrame:
    """With clients whose labels are skewed, and the default shares of the splits."""
    skew = compose(["partition=dirichlet"]).partition
    owners = partition(frame["label"].to_numpy(), CLIENTS, skew, seed=0)
    names = ["train", "validation", "test"]
    splits = np.random.default_rng(0).choice(names, len(frame), p=[0.7, 0.1, 0.2])
    return frame.assign(client=owners, split=splits)


def _ours(table: Path) -> tuple[Cost, float]:
    run = Path(mkdtemp(dir=table.parent))
    roles = [f"data.{role}={role}" for role in ("label", "client", "split")]
    cost = measure([BIN / "fl-app", "train", f"data.path={table}", *roles, f"output={run}"])
    return cost, json.loads((run / "result.json").read_text())["test"]["auc"]


def _bagging(table: Path) -> tuple[Cost, float]:
    return _with_printed_auc(flwr_run(PEERS, {"table": str(table)}, CLIENTS))


def _lightgbm(table: Path) -> tuple[Cost, float]:
    return _with_printed_auc(measure([sys.executable, PEERS / "on_lightgbm.py", table]))


def _with_printed_auc(cost: Cost) -> tuple[Cost, float]:
    return cost, float(re.findall(r"test AUC ([\d.]+)", cost.output)[-1])
