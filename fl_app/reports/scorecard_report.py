"""A site's scorecard for its owner: did federating help, and by how many frauds and how much?"""

import json
from pathlib import Path
from typing import Any

from fl_app.reports.page import Section, Table
from fl_app.studies.wording import MEANINGS, NOTHING, counted, heading, number
from fl_app.targets.metrics import labels_for
from fl_app.targets.significance import advantage

Scorecard = dict[str, Any]

_MODELS = {"blend": "With the others", "alone": "Alone", "federated": "Shared model only"}
_STANDINGS = {1: "better", 0: "no clear difference", -1: "worse"}
_HEADLINES = {
    1: "Federating helped this site.",
    0: "Federating made no clear difference to this site.",
    -1: "This site's model did worse than one trained alone.",
}


def read(folder: Path) -> Scorecard | None:
    """That of a site's run, if it has one with figures about the site's blend."""
    path = folder / "scorecard.json"
    card = json.loads(path.read_bytes()) if path.exists() else {}
    return card if card.get("format", 0) >= 3 and card["figures"] else None


def standing(card: Scorecard) -> str:
    """The site's model against training alone, in a word or three."""
    return _STANDINGS[_lead(card, _metric(card), "alone")]


def verdict(card: Scorecard) -> list[str]:
    """A headline, and the figures behind it."""
    metric = _metric(card)
    values, label = card["figures"][metric], labels_for(card["figures"])[metric]
    sentences = [
        _HEADLINES[_lead(card, metric, "alone")],
        f"On {counted(card['test_rows'], 'test row')} its model's {label} is "
        f"{number(values['blend'])}, against {number(values['alone'])} when it trains alone.",
    ]
    if card.get("alerts"):
        sentences.append(_caught(card))
    return sentences


def sections(card: Scorecard) -> list[Section]:
    """What the alerts catch, if there are two classes, and then every metric."""
    share = f"The shared model has {card['shared_weight']:.0%} of the weight in this site's model."
    blocks: list[str | Table] = [_figures(card), share]
    if card.get("alerts"):
        blocks.insert(0, _alerts(card))
    return [Section("Did federating help?", blocks)]


def _metric(card: Scorecard) -> str:
    figures = card["figures"]
    return card["metric"] if card.get("metric") in figures else next(iter(figures))


def _lead(card: Scorecard, metric: str, other: str) -> int:
    values = card["figures"][metric]
    low, high = values["interval" if other == "alone" else "baseline_interval"]
    return advantage({"mean": values["blend"] - values[other], "low": low, "high": high}, metric)


def _positives(card: Scorecard) -> str:
    return "frauds" if card["task"] == "fraud" else f'rows of "{card["positive"]}"'


def _caught(card: Scorecard) -> str:
    ours, alone = card["alerts"]["blend"], card["alerts"]["alone"]

    def result(own: dict[str, float]) -> str:
        worth = f", worth {own['value_caught']:,.0f}," if own.get("fraud_value") else ""
        return f"{own['caught']:,.0f}{worth} with {counted(round(own['alerts']), 'alert')}"

    return (
        f"Of {ours['caught'] + ours['missed']:,.0f} {_positives(card)} it catches {result(ours)}. "
        f"Alone it would catch {result(alone)}."
    )


def _alerts(card: Scorecard) -> Table:
    ours = card["alerts"]["blend"]
    positives = ours["caught"] + ours["missed"]
    names = {"caught": f"{heading(_positives(card))} caught, of {positives:,.0f}"}
    if ours.get("fraud_value"):
        names["value_caught"] = f"Money caught, of {ours['fraud_value']:,.0f}"
    if ours["money_saved"] is not None:
        names["money_saved"] = "Money saved after reviews"
    names["alerts"] = "Alerts raised"
    rows = [
        [text, *(number(card["alerts"].get(model, {}).get(name), ",.0f") for model in _MODELS)]
        for name, text in names.items()
    ]
    caption = "Each model has its own threshold, so read what it catches beside its alerts."
    return Table(["On the test rows", *_MODELS.values()], rows, caption)


def _figures(card: Scorecard) -> Table:
    figures, labels = card["figures"], labels_for(card["figures"])
    has_baseline = any(values.get("baseline") is not None for values in figures.values())
    header = ["Metric", "Against alone", *_MODELS.values(), "Lead over alone"]
    if has_baseline:
        header += ["Model in use", "Against it"]
    rows = []
    for name, values in figures.items():
        low, high = (number(end, "+.3f") for end in values["interval"])
        row = [heading(labels[name]), _STANDINGS[_lead(card, name, "alone")]]
        row += [*(number(values[model]) for model in _MODELS), f"{low} to {high}"]
        if values.get("baseline") is not None:
            row += [number(values["baseline"]), _STANDINGS[_lead(card, name, "baseline")]]
        rows.append(row + [NOTHING] * (len(header) - len(row)))
    meaning = "" if "rmse" in figures else MEANINGS.get(_metric(card), "")
    return Table(header, rows, f"The lead is a 95% interval of the difference. {meaning}")
