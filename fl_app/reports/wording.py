"""How reports and verdicts write figures."""

from collections.abc import Sequence
from typing import Any

MEANINGS = {
    "auc": "AUC is the chance that a positive row scores above a negative one: 0.5 is guessing "
    "and 1 is perfect.",
    "average_precision": "Average precision is the share of alerts that are right, averaged over "
    "all thresholds; 1 is perfect.",
    "accuracy": "Accuracy is the share of rows that are predicted rightly.",
    "macro_f1": "Macro-F1 balances precision and recall and counts every class the same; 1 is "
    "perfect.",
}
NOTHING = "–"


def heading(text: str) -> str:
    return text[:1].upper() + text[1:]


def number(value: float | None, form: str = ".3f") -> str:
    return NOTHING if value is None else format(value, form)


def spread(figure: dict[str, Any]) -> str:
    """Mean and deviation."""
    deviation = "" if figure["std"] is None else f" ± {figure['std']:.3f}"
    return number(figure["mean"]) + deviation


def difference(figure: dict[str, Any]) -> str:
    """A signed mean and its interval."""
    ends = "" if figure["low"] is None else f" ({figure['low']:+.3f} to {figure['high']:+.3f})"
    return number(figure["mean"], "+.3f") + ends


def budget(goal: dict[str, float]) -> str:
    ((kind, rate),) = goal.items()
    return f"{'an alert' if kind == 'alert_rate' else 'a false-positive'} rate of {100 * rate:g}%"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def listed(names: Sequence[str], most: int = 6) -> str:
    if len(names) > most:
        names = [*names[: most - 1], f"{len(names) - most + 1} more"]
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))
