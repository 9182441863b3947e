"""The parts of a run's report that only a journey has."""

from typing import Any

from fl_app.jobs.journeys.journey_map import duration, map_chart
from fl_app.reports.page import Block, Section, Table
from fl_app.studies.wording import number

_PATHS_LISTED = 20
_HEADINGS = {
    "mae": "Mean absolute error (days)",
    "trivial_mae": "Of the trivial guess",
    "coverage": "Within the 80% interval",
    "auc": "AUC",
    "accuracy": "Accuracy",
    "top3_accuracy": "Top-3 accuracy",
}


def journey_sections(result: dict[str, Any]) -> list[Section]:
    """The map and the quality by progress, where the result has them."""
    journey = result.get("journey")
    if not journey:
        return []
    return [
        Section("The journeys", _map(journey["map"])),
        Section("By how far a case has come", _by_progress(journey["by_progress"])),
    ]


def _map(found: dict[str, Any] | None) -> list[Block]:
    if found is None:
        return []
    drawn = map_chart(found)
    if drawn is None:
        return ["No path between two activities is frequent enough to be shown."]
    listed = found["paths"][:_PATHS_LISTED]
    rows = []
    for path in listed:
        wait = "" if path["median_days"] is None else duration(path["median_days"])
        rows.append([f"{path['from']} → {path['to']}", f"{path['count']:,}", wait])
    columns = 3 if any(row[2] for row in rows) else 2
    header = ["Path", "Times taken", "Median wait"][:columns]
    return [drawn, Table(header, [row[:columns] for row in rows], "result.json has further paths.")]


def _by_progress(stages: list[dict[str, Any]]) -> list[Block]:
    if not stages:
        return []
    shown = [name for name in _HEADINGS if name in stages[0]]
    if "mae" in shown:
        shown = ["mae", "trivial_mae", "coverage"]
    rows = [
        [_events(*stage["events"]), f"{stage['rows']:,.0f}", *(number(stage[n]) for n in shown)]
        for stage in stages
    ]
    return [Table(["Events so far", "Test rows", *(_HEADINGS[name] for name in shown)], rows)]


def _events(first: int, last: int | None) -> str:
    if last is None:
        return f"{first} or more"
    return str(first) if first == last else f"{first} to {last}"
