"""The model card, as sections of a run's report or as the whole report of a site."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from fl_app.reports import scorecard_report
from fl_app.reports.charts import COLOUR, name_rows
from fl_app.reports.page import Chart, Page, Section, Table, chart
from fl_app.server.summary import metric_lines
from fl_app.studies.wording import heading, listed, number
from fl_app.targets.metrics import LABELS, OF_A_QUANTITY, labels_for

Card = dict[str, Any]
_MOST_COLUMNS = 200
_NOISED = "These come from noised counts. Each 95% interval is for the figure without the noise."
_METRICS = LABELS | {"precision": "precision", "recall": "recall"}


def page(folder: Path, result: dict[str, Any]) -> Page:
    """The report of a run at one of its sites."""
    scorecard = scorecard_report.read(folder)
    verdict = scorecard_report.verdict(scorecard) if scorecard else [result["purpose"]]
    verdict.append("The results are those of this site's own test rows.")
    sections = scorecard_report.sections(scorecard) if scorecard else []
    sections += card_sections(folder)
    return Page("A federated model", result["data"], verdict, sections, "fl-app report run=.")


def card_sections(folder: Path) -> list[Section]:
    """The card's sections, or none for a run of format 1, which has no card."""
    if not (folder / "card.json").exists():
        return []
    card = json.loads((folder / "card.json").read_bytes())
    blocks = [_facts(card), *_results(card), *_calibration(card), _origin(card)]
    return [Section("Model card", blocks), Section("What the model relies on", _importance(card))]


def _facts(card: Card) -> Table:
    facts = {"Purpose": card["purpose"], "Model": card["model"], "Parties": card["parties"]}
    if card["refit"]:
        facts["Model"] += "; trained anew on all rows after these results were measured"
    facts["Data"] = card["data"]
    if "rows" in card:
        facts["Rows"] = ", ".join(f"{rows:,} {split}" for split, rows in card["rows"].items())
        facts["Period"] = " to ".join(card["period"] or ["the data has no dates"])
    else:
        facts["Period"] = "known only to those who hold the rows"
    used = [f"{name} ({kind})" for name, kind in card["columns"].items()]
    facts["Columns used"] = listed(used, _MOST_COLUMNS) or "none"
    if "left_out" in card:
        facts["Columns left out"] = listed(card["left_out"], _MOST_COLUMNS) or "none"
    if "review_cost" in card:
        facts["Threshold"] = f"An alert from an expected loss over {card['review_cost']:g}"
    if card["threshold"] is not None:
        facts["Threshold"] = f'"{card["classes"][1]}" from a chance of {card["threshold"]:.3f}'
    facts["Privacy"] = card["privacy"]
    return Table([], list(facts.items()))


def _results(card: Card) -> list[str | Table]:
    if not card["results"]:
        return ["There are no test results here."]
    if card.get("intervals"):
        lines = metric_lines(card["results"], intervals=card["intervals"])
        rows = [[heading(label), text] for label, text in lines.items()]
        return [Table(["Test results", "Estimate"], rows, _NOISED)]
    groups = card.get("groups", {"by": "", "results": {}})
    # The classes of a model of times are spans of days, whose metrics mean little.
    names: Iterable[str] = ("mae", "coverage") if "mae" in card["results"] else _METRICS
    if "rmse" in card["results"]:
        names = OF_A_QUANTITY
    labels = _METRICS | labels_for(card["results"])
    shown = [name for name in names if card["results"].get(name) is not None]
    rows = [
        [name, f"{metrics.get('rows', 0):,.0f}", *(number(metrics.get(key)) for key in shown)]
        for name, metrics in [("all", card["results"]), *groups["results"].items()]
    ]
    caption = f"The largest groups by {groups['by']}. A small group's results vary much by chance."
    header = ["Test results", "Rows", *(heading(labels[key]) for key in shown)]
    return [Table(header, rows, caption if groups["results"] else "")]


def _calibration(card: Card) -> list[Table]:
    bins = card["calibration"]
    if not bins:
        return []
    gaps = [part["rows"] * abs(part["predicted"] - part["observed"]) for part in bins]
    error = sum(gaps) / sum(part["rows"] for part in bins)
    rows = [[number(p["predicted"]), number(p["observed"]), f"{p['rows']:,.0f}"] for p in bins]
    caption = f"Calibration: on average a chance is {error:.3f} away from the share observed."
    return [Table(["Predicted chance", "Observed share", "Rows"], rows, caption)]


def _origin(card: Card) -> Table:
    versions = ", ".join(f"{name} {found}" for name, found in card["versions"].items())
    facts = {
        "Written": card["written"],
        "Versions": versions,
        "Code hash": card["code_hash"],
        "Model checksum": card["model_hash"],
        "Shared model's checksum": card.get("shared_hash"),  # from format 3
        "Data fingerprint": card["data_hash"],
    }
    return Table([], [(name, fact) for name, fact in facts.items() if fact])


def _importance(card: Card) -> list[str | Table | Chart]:
    effects = card.get("importance")
    if not effects:
        return []
    caption = "How far the log-odds move, on average, when a column is shuffled among the rows."
    if "text" in card["columns"].values() and len(card["columns"]) == 1:
        caption = "The mean contribution of the common words to a text's log-odds."
    if "rows" not in card:
        caption += " The rows were drawn from the agreed counts, each column by itself."
    with chart("Importance", caption, height=0.8 + 0.2 * len(effects)) as drawn:
        drawn.axes.barh(range(len(effects)), list(effects.values()), color=COLOUR["federated"])
        name_rows(drawn.axes, list(effects), longest=32)
    return [drawn]
