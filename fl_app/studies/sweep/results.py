"""A sweep's runs, grouped over seeds and ranked on validation figures."""

import json
import re
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from fl_app.folder import write_json
from fl_app.server.summary import LABELS, shown_metrics
from fl_app.studies.sweep.job import POINT_FILE
from fl_app.studies.sweep.run import Sweep
from fl_app.studies.tables import write_table

Run = dict[str, Any]

# Runs that differ in these are scored on other rows or by another figure, so are ranked apart.
_UNLIKE = re.compile(r"task|dataset|experiment|select|(data|split)\..+")
_FORMATS = {"epsilon": ".3g", "rounds_to_target": ".1f", "best_round": ".1f"}


@dataclass(frozen=True)
class Group:
    """The runs that differ only in their seed."""

    values: dict[str, str]
    runs: list[Run]

    @property
    def name(self) -> str:
        return _spelled(self.values) or "the given settings"

    @property
    def finished(self) -> list[Run]:
        return [run for run in self.runs if not run["error"]]

    def metrics(self, column: str) -> list[float]:
        return [run["figures"][column] for run in self.finished if column in run["figures"]]

    def cell(self, column: str) -> str:
        if not (metrics := self.metrics(column)):
            return "-"
        mean, lacking = statistics.fmean(metrics), len(metrics) < len(self.finished)
        spec = _FORMATS.get(column, ".4f")
        spread = len(metrics) > 1 and column != "epsilon"
        text = f"{mean:{spec}}" + (f" ±{statistics.stdev(metrics):{spec}}" if spread else "")
        return text + (f" ({len(metrics)} of {len(self.finished)})" if lacking else "")


@dataclass(frozen=True)
class Ranking:
    """Groups that can be compared, the best first."""

    name: str
    select: str
    groups: list[Group]

    @property
    def column(self) -> str:
        return f"validation_{self.select}"

    @property
    def scored(self) -> list[Group]:
        return [group for group in self.groups if group.metrics(self.column)]

    @property
    def unstable(self) -> bool:
        """Whether some run fell far from its best round, which that round's figures would hide."""
        pairs = (
            (run["figures"].get(f"late_{self.select}"), run["figures"].get(self.column))
            for group in self.scored
            for run in group.finished
        )
        return any(late and best and not 0.8 < late / best < 2 for late, best in pairs)

    @property
    def tests(self) -> list[str]:
        """The test columns, the most telling first."""
        first = next((run for group in self.scored for run in group.finished), None)
        names = [name for name in first["shown"] if name != "loss"] if first else []
        return [f"test_{name}" for name in sorted(names, key=lambda name: name != self.select)]


def collect(sweep: Sweep) -> dict[str, Any] | None:
    """Gather the runs that have ended, if any, into the sweep's result.json and CSV files."""
    folder, swept = sweep.folder, sweep.space.swept
    files = sorted(folder.glob(f"*/{POINT_FILE}"), key=lambda file: int(file.parent.name))
    if not (runs := [_read(file) for file in files]):
        return None
    # An optimiser may search over settings that the command does not name.
    keys = dict.fromkeys([*swept, *(key for run in runs for key in run["values"])])
    axes = [k for k in keys if k in swept or len({run["values"].get(k) for run in runs}) > 1]
    result = {
        "format": 1,
        "kind": "sweep",
        "overrides": sweep.command,
        "swept": axes,
        "planned": sweep.total,
        "runs": runs,
    }
    each = [
        {"run": run["folder"], **_only(run["values"], axes), **run["figures"]}
        | {"error": run["error"] or ""}
        for run in runs
    ]
    write_table(folder / "runs.csv", _frame(each, ["run", *axes]))
    grouped = [
        _row(group, rank) for r in rankings(result) for rank, group in enumerate(r.groups, 1)
    ]
    first = ["rank", *(axis for axis in axes if axis != "seed")]
    write_table(folder / "summary.csv", _frame(grouped, first))
    write_json(folder / "result.json", result)
    return result


def rankings(result: dict[str, Any]) -> list[Ranking]:
    axes = [axis for axis in result["swept"] if axis != "seed"]
    unlike = [axis for axis in axes if _UNLIKE.fullmatch(axis)]
    apart: dict[str, dict[str, Group]] = {}
    for run in result["runs"]:
        values = _only(run["values"], axes)
        groups = apart.setdefault(_spelled(_only(values, unlike)), {})
        groups.setdefault(_spelled(values), Group(values, [])).runs.append(run)
    return [_ranked(name, list(groups.values())) for name, groups in apart.items()]


def table(result: dict[str, Any], columns: Sequence[str]) -> tuple[list[str], list[list[str]]]:
    """A header and a row per group, without the columns that no run has."""
    axes = [axis for axis in result["swept"] if axis != "seed"]
    groups = [group for ranking in rankings(result) for group in ranking.groups]
    columns = [c for c in dict.fromkeys(columns) if any(group.metrics(c) for group in groups)]
    rows = [
        [*(group.values.get(axis, "-") for axis in axes), _count(group), *map(group.cell, columns)]
        for group in groups
    ]
    return [*axes, "runs", *map(title, columns)], rows


def main_columns(result: dict[str, Any], tests: int) -> list[str]:
    ranked = rankings(result)
    return [
        *(ranking.column for ranking in ranked),
        *(f"late_{ranking.select}" for ranking in ranked if ranking.unstable),
        *(column for ranking in ranked for column in ranking.tests[:tests]),
        *("rounds_to_target", "epsilon"),
    ]


def title(column: str) -> str:
    part, _, name = column.partition("_")
    return f"{part} {LABELS[name]}" if name in LABELS else column.replace("_", " ")


def _read(file: Path) -> Run:
    run = {"folder": file.parent.name, "select": None, "figures": {}} | json.loads(
        file.read_bytes()
    )
    if run["error"]:
        return run
    result = json.loads(file.with_name("result.json").read_bytes())
    shown, privacy = shown_metrics(result), result["privacy"] or {}
    metrics = {
        f"{part}_{name}": (result[part] or {}).get(name)
        for part in ("validation", "test")
        for name in shown
    }
    curve = pd.read_csv(file.with_name("metrics.csv")).get(f"validation_{run['select']}")
    if curve is not None:
        metrics[f"late_{run['select']}"] = curve.iloc[-max(1, len(curve) // 5) :].mean()
    metrics |= {name: result[name] for name in ("best_round", "rounds_to_target")}
    metrics |= {name: privacy.get(name) for name in ("epsilon", "delta")}
    metrics |= {f"bytes_{name}": size for name, size in result["bytes_per_client"].items()}
    known = {name: value for name, value in metrics.items() if pd.notna(value)}
    return run | {"data": result["data"], "shown": shown, "figures": known}


def _ranked(name: str, groups: list[Group]) -> Ranking:
    select = next((run["select"] for g in groups for run in g.runs if run["select"]), "loss")

    def place(group: Group) -> tuple[bool, bool, float]:
        # A mean that leaves out failed seeds flatters, so it ranks below the complete ones.
        metrics = group.metrics(f"validation_{select}")
        mean = statistics.fmean(metrics or [0])
        return not metrics, len(metrics) < len(group.runs), mean if select == "loss" else -mean

    return Ranking(name, select, sorted(groups, key=place))


def _row(group: Group, rank: int) -> dict[str, Any]:
    row = {"rank": rank, **group.values, "runs": len(group.finished)}
    row["failed"] = len(group.runs) - len(group.finished)
    for column in dict.fromkeys(name for run in group.finished for name in run["figures"]):
        metrics = group.metrics(column)
        row[f"{column}_mean"] = statistics.fmean(metrics)
        row[f"{column}_std"] = statistics.stdev(metrics) if len(metrics) > 1 else float("nan")
    return row


def _frame(rows: list[dict[str, Any]], first: list[str]) -> pd.DataFrame:
    return pd.DataFrame(rows, columns=list(dict.fromkeys([*first, *(k for r in rows for k in r)])))


def _count(group: Group) -> str:
    failed = len(group.runs) - len(group.finished)
    return f"{len(group.finished)}" + (f", {failed} failed" if failed else "")


def _only(values: dict[str, str], keys: Sequence[str]) -> dict[str, str]:
    return {key: values[key] for key in keys if key in values}


def _spelled(values: dict[str, str]) -> str:
    return " ".join(f"{key}={value}" for key, value in values.items())
