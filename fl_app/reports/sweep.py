"""What a sweep found, in words and as a page."""

import statistics
from pathlib import Path
from typing import Any

import pandas as pd

from fl_app.reports.charts import name_rows
from fl_app.reports.page import COLOURS, GREY, Chart, Page, Section, Table, chart, command, label
from fl_app.reports.wording import heading
from fl_app.studies.intervals import direction, interval
from fl_app.studies.sweep.points import spending
from fl_app.studies.sweep.results import Group, Ranking, main_columns, rankings, table, title

_DOTS = 15


def verdict(result: dict[str, Any]) -> list[str]:
    sentences = [sentence for ranking in rankings(result) for sentence in _winner(ranking)]
    runs = result["runs"]
    if not sentences:
        sentences.append("No run has a validation figure, so nothing is ranked.")
    if failed := sum(bool(run["error"]) for run in runs):
        sentences.append(f"{failed} of {len(runs)} runs failed.")
    if len(runs) < (result["planned"] or 0):
        sentences.append(f"The sweep was stopped after {len(runs)} of {result['planned']} runs.")
    if budgets := [run["budget"] for run in runs if run.get("budget")]:
        sentences.append(spending(budgets) + " The ranking uses exact figures, outside any budget.")
    return sentences


def page(folder: Path, result: dict[str, Any]) -> Page:
    runs, ranked = result["runs"], rankings(result)
    late = [f"late_{ranking.select}" for ranking in ranked]
    ranking_table = Table(
        *table(result, main_columns(result, tests=3)),
        "Mean ± standard deviation over seeds. The order comes from validation rows alone; "
        "test rows chose nothing.",
    )
    training_table = Table(
        *table(result, [*late, "best_round"]),
        "Each run keeps its best round. “Late” is the validation figure over the last fifth of "
        "the rounds, which is far worse than the best where training is unstable.",
    )
    sections = [Section("Ranking", [ranking_table])]
    for ranking in (ranking for ranking in ranked if ranking.scored):
        dots = [_dots(ranking, column) for column in [ranking.column, *ranking.tests[:1]]]
        sections.append(Section(ranking.name or "Figures", [*dots, _curves(folder, ranking)]))
    sections.append(Section("Training", [training_table]))
    failures = [
        [f"run {run['folder']}: {group.name}", run["error"]]
        for ranking in ranked
        for group in ranking.groups
        for run in group.runs
        if run["error"]
    ]
    if failures:
        sections.append(Section("Failed runs", [Table([], failures)]))
    data = ", ".join(dict.fromkeys(run["data"] for run in runs if not run["error"]))
    return Page(
        title="Which settings?",
        subtitle=f"A sweep of {len(runs)} runs" + (f" on {data}" if data else ""),
        verdict=verdict(result),
        sections=sections,
        command=command("train", ["-m", *result["overrides"]]),
    )


def _winner(ranking: Ranking) -> list[str]:
    if not ranking.scored:
        return []
    best, *others = ranking.scored
    metrics = ", ".join(
        f"{title(column)} {best.cell(column)}" for column in [ranking.column, *ranking.tests[:1]]
    )
    if not others:
        return [f"With {best.name}: {metrics}."]
    sentences = [f"Best on validation rows: {best.name} ({metrics})."]
    if len(best.finished) < 2:
        return [*sentences, "One seed cannot tell a lead from luck; add seed=0,1,2."]
    if not (close := [group for group in others if not _beats(best, group, ranking)]):
        if best.finished[0]["overlap"] is None:
            luck = "but with data.time they share one set of validation rows, so it may be luck"
            return [*sentences, f"It leads across the seeds, {luck}."]
        return [*sentences, "Its lead over every other setting is clear across the seeds."]
    more = f" and {len(close) - 1} more" if len(close) > 1 else ""
    return [*sentences, f"It has no clear lead over {close[0].name}{more}."]


def _beats(best: Group, other: Group, ranking: Ranking) -> bool:
    """Judged on the differences seed by seed, as a seed gives both the same split."""
    ours, theirs = (
        {r["values"].get("seed"): r["figures"].get(ranking.column) for r in group.finished}
        for group in (best, other)
    )
    sign = -1 if ranking.select == "loss" else 1
    gains = [
        sign * (figure - theirs[seed])
        for seed, figure in ours.items()
        if figure is not None and theirs.get(seed) is not None
    ]
    return direction(interval(gains, best.finished[0]["overlap"] or 0)) > 0


def _short(group: Group) -> str:
    return ", ".join(group.values.values()) or "all runs"


def _dots(ranking: Ranking, column: str) -> Chart:
    groups = [group for group in ranking.scored[:_DOTS] if group.metrics(column)]
    keys = ", ".join(dict.fromkeys(key for group in groups for key in group.values))
    caption = "Grey dots are seeds, blue ones their means." + (f" Rows: {keys}." if keys else "")
    with chart(heading(title(column)), caption, 0.8 + 0.27 * len(groups)) as drawn:
        for row, group in enumerate(groups):
            metrics = group.metrics(column)
            drawn.axes.plot(metrics, [row] * len(metrics), ".-", color=GREY, linewidth=0.8)
            drawn.axes.plot(statistics.fmean(metrics), row, "o", color=COLOURS[0])
        name_rows(drawn.axes, [_short(group) for group in groups], 28)
        drawn.axes.locator_params(axis="x", nbins=4)
    return drawn


def _curves(folder: Path, ranking: Ranking) -> Chart:
    groups = ranking.scored[: len(COLOURS)]
    which = f" Only the best {len(groups)} are drawn." * (len(groups) < len(ranking.scored))
    with chart("Learning curves", f"Each is the mean of its seeds.{which}") as drawn:
        for group in groups:
            rounds = pd.concat(
                pd.read_csv(folder / str(int(run["folder"])) / "metrics.csv")
                for run in group.finished
            )
            curve = rounds.groupby("round")[ranking.column].mean().dropna()
            name = label(_short(group), 40)
            drawn.axes.plot(curve, "o" if len(curve) == 1 else "-", label=name)
        low, high = drawn.axes.get_ylim()
        if ranking.select == "loss" and high > 20 * max(low, 0):
            drawn.axes.set_yscale("log")
        drawn.axes.locator_params(axis="x", integer=True)
        drawn.axes.set(xlabel="round", ylabel=title(ranking.column))
    return drawn
