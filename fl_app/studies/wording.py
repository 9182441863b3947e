"""How reports and verdicts write numbers and lists."""

from collections.abc import Sequence
from typing import Any

MEANINGS = {
    "rmse": "The root mean squared error is by how much a prediction is typically off, in the "
    "label's unit.",
    "r2": "R² is the share of the label's variance that the model explains: 0 is guessing the "
    "mean and 1 is perfect.",
    "mae": "The mean absolute error is by how many days a prediction is off, on average.",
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
    """With a capital first letter, and the rest as it is."""
    return text[:1].upper() + text[1:]


def number(value: float | None, form: str = ".3f") -> str:
    """A number, or a dash where it is undefined."""
    return NOTHING if value is None else format(value, form)


def spread(estimate: dict[str, Any]) -> str:
    """Mean and deviation."""
    deviation = "" if estimate["std"] is None else f" ± {estimate['std']:.3f}"
    return number(estimate["mean"]) + deviation


def difference(estimate: dict[str, Any]) -> str:
    """A signed mean and its interval."""
    mean = number(estimate["mean"], "+z.3f")
    if estimate["low"] is None:
        return mean
    return f"{mean} ({estimate['low']:+.3f} to {estimate['high']:+.3f})"


def budget(goal: dict[str, float]) -> str:
    """An alert budget, such as "an alert rate of 5%"."""
    ((kind, rate),) = goal.items()
    if kind == "review_cost":
        return f"a review cost of {rate:g}"
    name = "an alert rate" if kind == "alert_rate" else "a false-positive rate"
    return f"{name} of {100 * rate:g}%"


def counted(count: int, noun: str) -> str:
    """A count with its noun, such as "1 row" or "2,000 rows"."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def listed(names: Sequence[str], most: int = 6) -> str:
    """Names in a sentence, such as "a, b and 3 more"."""
    if len(names) > most:
        names = [*names[: most - 1], f"{len(names) - most + 1} more"]
    if len(names) < 2:
        return "".join(names)
    return f"{', '.join(names[:-1])} and {names[-1]}"
