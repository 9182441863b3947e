"""A sweep's runs, grouped over seeds, ranked on validation metrics, and written to its files."""

import json
import re
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from fl_app.data.writing import write_table
from fl_app.folder import write_json
from fl_app.server.summary import shown_metrics
from fl_app.studies.intervals import interval
from fl_app.studies.sweep.multirun import Sweep
from fl_app.studies.sweep.sweep_job import POINT_FILE
from fl_app.targets.significance import advantage

Run = dict[str, Any]  # an item of `runs` in a sweep's result.json

# Runs that differ in these are scored on other rows or by another metric, so are ranked apart.
_RANKED_APART = re.compile(
    r"task|dataset|experiment|select|(data|split)\..+"
    r"|task\.(predict|max_activities|find_open|idle_days)"  # which decide a journey's labels
)
# Outside these multiples of its best value, a run's late validation metric is called unstable.
_STABLE_RANGE = (0.8, 2.0)

Row = dict[str, Any]


@dataclass(frozen=True)
class Group:
    """The runs that differ only in their seed."""

    values: dict[str, str]
    runs: list[Run]

    @property
    def name(self) -> str:
        """The swept settings, as they would be typed."""
        return _as_overrides(self.values) or "the given settings"

    @property
    def finished(self) -> list[Run]:
        """The runs that did not fail."""
        return [run for run in self.runs if not run["error"]]

    @property
    def failed(self) -> int:
        """How many runs failed."""
        return len(self.runs) - len(self.finished)

    def metrics(self, column: str) -> list[float]:
        """A metric such as `test_auc`, from each run that has it."""
        return [run["figures"][column] for run in self.finished if column in run["figures"]]

    def by_seed(self, column: str) -> dict[str | None, float]:
        """The same, by the run's seed."""
        having = [run for run in self.finished if column in run["figures"]]
        return {run["values"].get("seed"): run["figures"][column] for run in having}


@dataclass(frozen=True)
class Ranking:
    """Groups that can be compared, the best first."""

    name: str
    select: str
    groups: list[Group]

    @property
    def column(self) -> str:
        """The metric that decides the order."""
        return f"validation_{self.select}"

    @property
    def scored(self) -> list[Group]:
        """The groups that have that metric."""
        return [group for group in self.groups if group.metrics(self.column)]

    @property
    def unstable(self) -> bool:
        """Whether some run fell far from its best round, which that round's metrics would hide."""
        low, high = _STABLE_RANGE
        for run in (run for group in self.scored for run in group.finished):
            late = run["figures"].get(f"late_{self.select}")
            best = run["figures"].get(self.column)
            if late and best and not low < late / best < high:
                return True
        return False

    @property
    def tests(self) -> list[str]:
        """The test columns, the most telling first."""
        if not self.scored:
            return []
        names = [name for name in self.scored[0].finished[0]["shown"] if name != "loss"]
        names.sort(key=lambda name: name != self.select)
        return [f"test_{name}" for name in names]

    def clearly_leads(self, best: Group, other: Group) -> bool:
        """Judged on the differences seed by seed, as a seed gives both the same split."""
        ours = best.by_seed(self.column)
        theirs = other.by_seed(self.column)
        gaps = [ours[seed] - theirs[seed] for seed in ours if seed in theirs]
        return advantage(interval(gaps, best.finished[0]["overlap"] or 0), self.select) > 0


def rankings(result: dict[str, Any]) -> list[Ranking]:
    """From a sweep's result.json, a ranking for each set of runs that are scored alike."""
    axes = axes_of(result)
    separating = [axis for axis in axes if _RANKED_APART.fullmatch(axis)]
    apart: dict[str, dict[str, Group]] = {}
    for run in result["runs"]:
        values = values_of(run["values"], axes)
        groups = apart.setdefault(_as_overrides(values_of(values, separating)), {})
        group = groups.setdefault(_as_overrides(values), Group(values, []))
        group.runs.append(run)
    return [_ranked(name, list(groups.values())) for name, groups in apart.items()]


def axes_of(result: dict[str, Any]) -> list[str]:
    """The swept settings that tell groups apart."""
    return [axis for axis in result["swept"] if axis != "seed"]


def values_of(values: dict[str, str], keys: Sequence[str]) -> dict[str, str]:
    """Those of the `keys` that a run has a value for."""
    return {key: values[key] for key in keys if key in values}


def _ranked(name: str, groups: list[Group]) -> Ranking:
    selects = [run["select"] for group in groups for run in group.runs if run["select"]]
    select = selects[0] if selects else "loss"

    def place(group: Group) -> tuple[bool, bool, float]:
        metrics = group.metrics(f"validation_{select}")
        # A mean that leaves out failed seeds flatters, so it ranks below the complete ones.
        incomplete = len(metrics) < len(group.runs)
        mean = statistics.fmean(metrics or [0])
        return not metrics, incomplete, mean if select == "loss" else -mean

    return Ranking(name, select, sorted(groups, key=place))


def _as_overrides(values: dict[str, str]) -> str:
    return " ".join(f"{key}={value}" for key, value in values.items())


def write_results(sweep: Sweep) -> dict[str, Any] | None:
    """Write the files for the runs that have ended. None if no run has."""
    files = sorted(sweep.folder.glob(f"*/{POINT_FILE}"), key=lambda file: int(file.parent.name))
    runs = [_read_run(file) for file in files]
    if not runs:
        return None
    axes = _varied_keys(runs, sweep.space.swept)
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
    _write_rows(sweep.folder / "runs.csv", run_rows, first=["run", *axes])
    _write_rows(sweep.folder / "summary.csv", group_rows, first=["rank", *axes_of(result)])
    write_json(sweep.folder / "result.json", result)
    return result


def _varied_keys(runs: Sequence[Run], swept: Sequence[str]) -> list[str]:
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
    shown = shown_metrics(result) if result["classes"] else ["rmse", "r2", "coverage", "loss"]
    metrics = {
        f"{split}_{name}": (result[split] or {}).get(name)
        for split in ("validation", "test")
        for name in shown
    }
    metrics[f"late_{run['select']}"] = _late_metric(file.with_name("metrics.csv"), run["select"])
    metrics |= {name: result[name] for name in ("best_round", "rounds_to_target")}
    metrics |= {name: (result["privacy"] or {}).get(name) for name in ("epsilon", "delta")}
    metrics |= {f"bytes_{name}": size for name, size in result["bytes_per_client"].items()}
    defined = {name: value for name, value in metrics.items() if pd.notna(value)}
    is_noised = bool(result["privacy"]) and not result["privacy"]["outside_budget"]
    return run | {"data": result["data"], "shown": shown, "figures": defined, "noised": is_noised}


def _late_metric(history: Path, metric: str) -> float | None:
    """The mean validation metric over the last fifth of the rounds."""
    curve = pd.read_csv(history).get(f"validation_{metric}")
    if curve is None:
        return None
    return curve.tail(max(1, len(curve) // 5)).mean()


def _run_row(run: Run, axes: Sequence[str]) -> Row:
    values = values_of(run["values"], axes)
    return {"run": run["folder"], **values, **run["figures"], "error": run["error"] or ""}


def _group_row(group: Group, rank: int) -> Row:
    row = {"rank": rank, **group.values, "runs": len(group.finished), "failed": group.failed}
    for column in dict.fromkeys(name for run in group.finished for name in run["figures"]):
        metrics = group.metrics(column)
        row[f"{column}_mean"] = statistics.fmean(metrics)
        row[f"{column}_std"] = statistics.stdev(metrics) if len(metrics) > 1 else float("nan")
    return row


def _write_rows(path: Path, rows: list[Row], first: list[str]) -> None:
    columns = dict.fromkeys([*first, *(column for row in rows for column in row)])
    write_table(path, pd.DataFrame(rows, columns=list(columns)))
