"""`threshold.review_cost`: an alert wherever a payment's expected loss exceeds a review's cost."""

from typing import Any

import numpy as np

from fl_app.targets.class_scores import chance
from fl_app.targets.metrics import Metrics
from fl_app.tasks.task import Rows, Schema

AMOUNTS = "AMOUNTS"  # the key in `Rows.inputs`
REVIEW_SUMS = 6  # the length of `review_sums`
VALUE_UNIT = 1024  # amounts are summed in these, to keep large totals in the secure sum's range
# The metrics that depend on which payments raise an alert.
ALERT_METRICS = (
    *("accuracy", "macro_f1", "precision", "recall", "false_positive_rate"),
    *("alerts", "caught", "missed"),
)


def review_cost(schema: Schema) -> float | None:
    """That of a model, if it has one."""
    return schema.terms.get("review_cost")


def expected_losses(logits: np.ndarray, amounts: np.ndarray) -> np.ndarray:
    """(N,): the chance of fraud times the amount, whatever its sign. NaN without an amount."""
    return chance(np.subtract(logits[:, 1], logits[:, 0], dtype=np.float64)) * abs(amounts)


def worth_a_review(logits: np.ndarray, amounts: np.ndarray, cost: float) -> np.ndarray:
    """(N,) bool. A payment without an amount is reviewed if fraud is the likelier class."""
    is_likely = logits[:, 1] > logits[:, 0]
    return np.where(np.isnan(amounts), is_likely, expected_losses(logits, amounts) > cost)


def review_sums(rows: Rows, logits: np.ndarray, labels: np.ndarray, cost: float) -> np.ndarray:
    """The labelled rows by class and alert, the value caught, and the cost of the reviews."""
    weights = (labels >= 0) * (1.0 if rows.weights is None else rows.weights)
    alerts, frauds = worth_a_review(logits, rows[AMOUNTS], cost), labels == 1
    counts = np.bincount(2 * frauds + alerts, weights, minlength=4)
    caught = np.nansum((weights * abs(rows[AMOUNTS]))[frauds & alerts])
    return np.append(counts, np.array([caught, cost * weights[alerts].sum()]) / VALUE_UNIT)


def review_metrics(sums: np.ndarray) -> Metrics:
    """`ALERT_METRICS` and `money_saved`, from a total of `review_sums`."""
    passed, false_alerts, missed, caught, value, costs = sums.tolist()
    errors = false_alerts + missed
    f1 = [hits / (hits + errors / 2) for hits in (passed, caught) if hits + errors]
    return {
        "accuracy": _ratio(passed + caught, passed + caught + errors),
        "macro_f1": _ratio(sum(f1), len(f1)),
        "precision": _ratio(caught, caught + false_alerts),
        "recall": _ratio(caught, caught + missed),
        "false_positive_rate": _ratio(false_alerts, false_alerts + passed),
        "alerts": caught + false_alerts,
        "caught": caught,
        "missed": missed,
        "money_saved": (value - costs) * VALUE_UNIT,
    }


def _ratio(part: float, whole: float) -> float | None:
    return part / whole if whole else None


def payment_lines(payments: dict[str, Any]) -> dict[str, str]:
    """The value caught and the cards checked, from a result's `payments`."""
    lines = {}
    if payments.get("fraud_value"):
        caught, value = payments["value_caught"], payments["fraud_value"]
        lines["fraud value caught"] = f"{caught:,.0f} of {value:,.0f} ({caught / value:.1%})"
    if payments.get("cards_checked"):
        lines["card precision"] = (
            f"{payments['card_precision']:.3f} among {payments['cards_checked']:,.0f} cards "
            f"(each client's riskiest {100 * payments['card_share']:g}% of a day)"
        )
    return lines
