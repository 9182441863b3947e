"""What a sweep found, as a table and in words. The terminal and the page show both."""

import statistics
from collections.abc import Sequence
from typing import Any

from fl_app.studies.sweep.points import describe_privacy_cost
from fl_app.studies.sweep.sweep_results import Group, Ranking, axes_of, rankings
from fl_app.studies.wording import listed
from fl_app.targets.metrics import LABELS

_FORMATS = {"epsilon": ".3g", "rounds_to_target": ".1f", "best_round": ".1f"}


def table(result: dict[str, Any], columns: Sequence[str]) -> tuple[list[str], list[list[str]]]:
    """A header and a row per group, without the columns that no run has."""
    axes = axes_of(result)
    groups = [group for ranking in rankings(result) for group in ranking.groups]
    columns = [c for c in dict.fromkeys(columns) if any(group.metrics(c) for group in groups)]
    rows = []
    for group in groups:
        values = [group.values.get(axis, "-") for axis in axes]
        cells = [_cell(group, column) for column in columns]
        rows.append([*values, _run_count(group), *cells])
    return [*axes, "runs", *map(title, columns)], rows


def main_columns(result: dict[str, Any], tests: int) -> list[str]:
    """The columns of the main table, with this many test metrics."""
    ranked = rankings(result)
    return [
        *(ranking.column for ranking in ranked),
        *(f"late_{ranking.select}" for ranking in ranked if ranking.unstable),
        *(column for ranking in ranked for column in ranking.tests[:tests]),
        "rounds_to_target",
        "epsilon",
    ]


def title(column: str) -> str:
    """A column's name for readers, such as "test AUC"."""
    split, _, name = column.partition("_")
    return f"{split} {LABELS[name]}" if name in LABELS else column.replace("_", " ")


def verdict(result: dict[str, Any]) -> list[str]:
    """Which settings won and how surely, then what went wrong and what it cost."""
    runs = result["runs"]
    sentences = [sentence for ranking in rankings(result) for sentence in _winner(ranking)]
    if not sentences:
        sentences.append("No run has a validation metric, so nothing is ranked.")
    failed = [run for run in runs if run["error"]]
    if failed:
        sentences.append(f"{len(failed)} of {len(runs)} runs failed.")
    if len(runs) < (result["planned"] or 0):
        sentences.append(f"The sweep was stopped after {len(runs)} of {result['planned']} runs.")
    budgets = [run["budget"] for run in runs if run.get("budget")]
    if budgets:
        sentences.append(describe_privacy_cost(budgets))
    if budgets and not all(run.get("noised") for run in runs if not run["error"]):
        sentences.append("The ranking's metrics are exact, and so outside any budget.")
    return sentences


def _winner(ranking: Ranking) -> list[str]:
    if not ranking.scored:
        return []
    best, *others = ranking.scored
    columns = [ranking.column, *ranking.tests[:1]]
    metrics = ", ".join(f"{title(column)} {_cell(best, column)}" for column in columns)
    if not others:
        return [f"With {best.name}: {metrics}."]
    return [f"Best on validation rows: {best.name} ({metrics}).", _certainty(ranking)]


def _certainty(ranking: Ranking) -> str:
    best, *others = ranking.scored
    if len(best.finished) < 2:
        return "One seed cannot tell a lead from luck; add seed=0,1,2."
    close = [group for group in others if not ranking.clearly_leads(best, group)]
    if close:
        return f"It has no clear lead over {listed([group.name for group in close], most=2)}."
    if best.finished[0]["overlap"] is None:
        return "It leads in all seeds, but they share their validation rows, so it may be luck."
    return "Its lead over every other setting is clear across the seeds."


def _cell(group: Group, column: str) -> str:
    metrics = group.metrics(column)
    if not metrics:
        return "-"
    form = _FORMATS.get(column, ".4f")
    text = format(statistics.fmean(metrics), form)
    if len(metrics) > 1 and column != "epsilon":
        text += f" ±{statistics.stdev(metrics):{form}}"
    if len(metrics) < len(group.finished):
        text += f" ({len(metrics)} of {len(group.finished)})"
    return text


def _run_count(group: Group) -> str:
    finished = len(group.finished)
    return f"{finished}, {group.failed} failed" if group.failed else f"{finished}"
