"""A sweep's result.json and CSV files, gathered from its run folders."""

import json
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from fl_app.folder import write_json
from fl_app.server.summary import shown_metrics
from fl_app.studies.sweep.job import POINT_FILE
from fl_app.studies.sweep.ranking import Group, Run, axes_of, only, rankings
from fl_app.studies.sweep.run import Sweep
from fl_app.studies.tables import write_table

Row = dict[str, Any]


def collect(sweep: Sweep) -> dict[str, Any] | None:
    """Write the files for the runs that have ended. None if no run has."""
    files = sorted(sweep.folder.glob(f"*/{POINT_FILE}"), key=lambda file: int(file.parent.name))
    runs = [_read_run(file) for file in files]
    if not runs:
        return None
    axes = _varied(runs, sweep.space.swept)
    result = {
        "format": 2,
        "kind": "sweep",
        "overrides": sweep.command,
        "swept": axes,
        "planned": sweep.total,
        "runs": runs,
    }
    run_rows = [_run_row(run, axes) for run in runs]
    group_rows = [
        _group_row(group, rank)
        for ranking in rankings(result)
        for rank, group in enumerate(ranking.groups, 1)
    ]
    _write(sweep.folder / "runs.csv", run_rows, first=["run", *axes])
    _write(sweep.folder / "summary.csv", group_rows, first=["rank", *axes_of(result)])
    write_json(sweep.folder / "result.json", result)
    return result


def _varied(runs: Sequence[Run], swept: Sequence[str]) -> list[str]:
    """The swept settings, and any that an optimiser varied though the command does not name it."""
    keys = [key for run in runs for key in run["values"]]
    varied = [key for key in keys if len({run["values"].get(key) for run in runs}) > 1]
    return list(dict.fromkeys([*swept, *varied]))


def _read_run(file: Path) -> Run:
    run: Run = {"folder": file.parent.name, "select": None, "figures": {}}
    run |= json.loads(file.read_bytes())
    if run["error"]:
        return run
    result = json.loads(file.with_name("result.json").read_bytes())
    shown = shown_metrics(result)
    metrics = {
        f"{split}_{name}": (result[split] or {}).get(name)
        for split in ("validation", "test")
        for name in shown
    }
    metrics[f"late_{run['select']}"] = _late(file.with_name("metrics.csv"), run["select"])
    metrics |= {name: result[name] for name in ("best_round", "rounds_to_target")}
    metrics |= {name: (result["privacy"] or {}).get(name) for name in ("epsilon", "delta")}
    metrics |= {f"bytes_{name}": size for name, size in result["bytes_per_client"].items()}
    defined = {name: value for name, value in metrics.items() if pd.notna(value)}
    is_noised = bool(result["privacy"]) and not result["privacy"]["outside_budget"]
    return run | {"data": result["data"], "shown": shown, "figures": defined, "noised": is_noised}


def _late(history: Path, metric: str) -> float | None:
    """The mean validation metric over the last fifth of the rounds."""
    curve = pd.read_csv(history).get(f"validation_{metric}")
    if curve is None:
        return None
    return curve.tail(max(1, len(curve) // 5)).mean()


def _run_row(run: Run, axes: Sequence[str]) -> Row:
    values = only(run["values"], axes)
    return {"run": run["folder"], **values, **run["figures"], "error": run["error"] or ""}


def _group_row(group: Group, rank: int) -> Row:
    row = {"rank": rank, **group.values, "runs": len(group.finished), "failed": group.failed}
    for column in dict.fromkeys(name for run in group.finished for name in run["figures"]):
        metrics = group.metrics(column)
        row[f"{column}_mean"] = statistics.fmean(metrics)
        row[f"{column}_std"] = statistics.stdev(metrics) if len(metrics) > 1 else float("nan")
    return row


def _write(path: Path, rows: list[Row], first: list[str]) -> None:
    columns = dict.fromkeys([*first, *(column for row in rows for column in row)])
    write_table(path, pd.DataFrame(rows, columns=list(columns)))
