"""The report of a sweep."""

import statistics
from pathlib import Path
from typing import Any

import pandas as pd

from fl_app.reports.charts import name_rows
from fl_app.reports.page import COLOURS, GREY, Chart, Page, Section, Table, chart, command, label
from fl_app.reports.sweep_findings import main_columns, table, title, verdict
from fl_app.studies.sweep.sweep_results import Group, Ranking, rankings
from fl_app.studies.wording import counted, heading

_MOST_GROUPS = 15  # in a chart of dots
_LOG_SCALE_RATIO = 20  # of the largest loss to the smallest


def page(folder: Path, result: dict[str, Any]) -> Page:
    """The ranking, then charts, how training went, and the failures."""
    ranked = rankings(result)
    sections = [
        Section("Ranking", [_ranking_table(result)]),
        *(_charts(folder, ranking) for ranking in ranked if ranking.scored),
        Section("Training", [_training_table(result, ranked)]),
        Section("Failed runs", _failures(ranked)),
    ]
    return Page(
        title="Which settings?",
        subtitle=_subtitle(result),
        verdict=verdict(result),
        sections=sections,
        command=command("train", ["-m", *result["overrides"]]),
    )


def _subtitle(result: dict[str, Any]) -> str:
    runs = result["runs"]
    data = ", ".join(dict.fromkeys(run["data"] for run in runs if not run["error"]))
    size = f"A sweep of {counted(len(runs), 'run')}"
    return f"{size} on {data}" if data else size


def _ranking_table(result: dict[str, Any]) -> Table:
    header, rows = table(result, main_columns(result, tests=3))
    caption = (
        "Mean ± standard deviation over seeds. The order comes from validation rows alone; "
        "test rows chose nothing."
    )
    return Table(header, rows, caption)


def _training_table(result: dict[str, Any], ranked: list[Ranking]) -> Table:
    late = [f"late_{ranking.select}" for ranking in ranked]
    header, rows = table(result, [*late, "best_round"])
    caption = (
        "Each run keeps its best round. “Late” is the validation metric over the last fifth of "
        "the rounds, which is far worse than the best where training is unstable."
    )
    return Table(header, rows, caption)


def _failures(ranked: list[Ranking]) -> list[Table]:
    groups = [group for ranking in ranked for group in ranking.groups]
    rows = [
        [f"run {run['folder']}: {group.name}", run["error"]]
        for group in groups
        for run in group.runs
        if run["error"]
    ]
    return [Table([], rows)] if rows else []


def _charts(folder: Path, ranking: Ranking) -> Section:
    dots = [_dots(ranking, column) for column in [ranking.column, *ranking.tests[:1]]]
    return Section(ranking.name or "Metrics", [*dots, _learning_curves(folder, ranking)])


def _short_name(group: Group) -> str:
    return ", ".join(group.values.values()) or "all runs"


def _dots(ranking: Ranking, column: str) -> Chart:
    groups = [group for group in ranking.scored[:_MOST_GROUPS] if group.metrics(column)]
    keys = ", ".join(dict.fromkeys(key for group in groups for key in group.values))
    caption = "Grey dots are seeds, blue ones their means."
    if keys:
        caption += f" Rows: {keys}."
    with chart(heading(title(column)), caption, height=0.8 + 0.27 * len(groups)) as drawn:
        for row, group in enumerate(groups):
            metrics = group.metrics(column)
            drawn.axes.plot(metrics, [row] * len(metrics), ".-", color=GREY, linewidth=0.8)
            drawn.axes.plot(statistics.fmean(metrics), row, "o", color=COLOURS[0])
        name_rows(drawn.axes, [_short_name(group) for group in groups], 28)
        drawn.axes.locator_params(axis="x", nbins=4)
    return drawn


def _learning_curves(folder: Path, ranking: Ranking) -> Chart:
    groups = ranking.scored[: len(COLOURS)]
    caption = "Each is the mean of its seeds."
    if len(groups) < len(ranking.scored):
        caption += f" Only the best {len(groups)} are drawn."
    with chart("Learning curves", caption) as drawn:
        for group in groups:
            curve = _mean_curve(folder, group, ranking.column)
            line = "o" if len(curve) == 1 else "-"
            drawn.axes.plot(curve, line, label=label(_short_name(group), 40))
        low, high = drawn.axes.get_ylim()
        if ranking.select == "loss" and high > _LOG_SCALE_RATIO * max(low, 0):
            drawn.axes.set_yscale("log")
        drawn.axes.locator_params(axis="x", integer=True)
        drawn.axes.set(xlabel="round", ylabel=title(ranking.column))
    return drawn


def _mean_curve(folder: Path, group: Group, column: str) -> pd.Series:
    # As a number, so that a damaged result.json cannot point outside the folder.
    files = [folder / str(int(run["folder"])) / "metrics.csv" for run in group.finished]
    history = pd.concat(pd.read_csv(file) for file in files)
    return history.groupby("round")[column].mean().dropna()
