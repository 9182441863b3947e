"""A run's result in a few readable lines."""

from typing import Any

from rich.filesize import decimal

from fl_app.server.trivial import beats_guess
from fl_app.targets.metrics import (
    IN_UNITS,
    LABELS,
    OF_A_QUANTITY,
    Intervals,
    in_digits,
    labels_for,
    weighted_rows,
)

Result = dict[str, Any]  # the content of result.json

_CONFOUNDED = 0.05  # the AUC over all rows, less that within sites

# Where the model in a client's or a site's own run folder comes from.
ORIGINS = {
    "blend": "trained here, and blended with the shared model",
    "federated": "the federated model",
    "fine_tuned": "the federated model, trained further here",
    "alone": "the model trained alone",
}


def shown_metrics(result: Result) -> list[str]:
    """The metrics that say something about this run, the most telling first."""
    classes = len(result["classes"])
    if not classes:
        return list(OF_A_QUANTITY)
    if "mae" in (result.get("test") or {}):
        return ["mae", "coverage", "loss"]
    if _predicts_a_time(result):  # the accuracy of its classes of durations would mislead
        return ["loss"]
    if classes == 2:
        return ["auc", "average_precision", "accuracy", "macro_f1", "loss"]
    if result["task"] == "journey" and classes > 3:
        return ["accuracy", "top3_accuracy", "macro_f1", "loss"]
    return ["accuracy", "macro_f1", "loss"]


def _predicts_a_time(result: Result) -> bool:
    journey = result.get("journey") or {}
    return journey.get("predict") in ("time_to_next", "remaining_time")


def metric_lines(
    metrics: dict[str, Any], guess: dict[str, Any] | None = None, intervals: Intervals | None = None
) -> dict[str, str]:
    """Each metric by its label, beside its interval if it is noised, and the trivial `guess`."""
    lines, intervals = {}, intervals or {}
    for name, label in labels_for(metrics).items():
        if name == "loss" and "rmse" in metrics:  # which says the same in the label's unit
            continue
        has_unit = name in IN_UNITS and "rmse" in metrics
        shown = in_digits if has_unit else "{:.4f}".format
        if name in intervals and name in metrics:
            form = ",.4g" if has_unit else ".3f"
            lines[label] = with_interval(metrics[name], intervals[name], form)
        elif metrics.get(name) is not None:
            lines[label] = shown(metrics[name])
        if metrics.get(name) is not None and guess and guess.get(name) is not None:
            lines[label] += f" (trivial guess {shown(guess[name])})"
    if intervals:
        return lines | _noised_alert_lines(metrics, intervals)
    if metrics.get("recall") is not None:
        precision = f"precision {metrics['precision']:.3f}, " if metrics["alerts"] else ""
        rows = f"{weighted_rows(metrics):,.0f} rows" + " by weight" * ("weighted_rows" in metrics)
        lines["alerts"] = (
            f"{metrics['alerts']:,.0f} in {rows}: {metrics['caught']:,.0f} "
            f"caught, {metrics['missed']:,.0f} missed ({precision}recall {metrics['recall']:.3f})"
        )
    if metrics.get("money_saved") is not None:
        lines["money saved"] = f"{metrics['money_saved']:,.0f}, after the cost of the reviews"
    return lines


def with_interval(value: float | None, interval: list[float | None], form: str = ".3f") -> str:
    """A noised figure in words."""
    low, high = interval
    if value is None or high is None:
        return "hidden by the noise"
    return f"{value:{form}} ({low:{form}} to {high:{form}})"


def intervals_of(result: Result) -> Intervals:
    """Those of the test metrics. Empty if these are exact."""
    return (result.get("intervals") or {}).get("test", {})


def _within_intervals(result: Result) -> Intervals:
    return (result.get("intervals") or {}).get("within_sites", {})


def _noised_alert_lines(metrics: dict[str, Any], intervals: Intervals) -> dict[str, str]:
    forms = dict.fromkeys(("precision", "recall"), ".3f")
    forms |= dict.fromkeys(("alerts", "caught", "missed", "rows"), ",.0f")
    return {
        name: with_interval(metrics[name], intervals[name], form)
        for name, form in forms.items()
        if name in intervals
    }


def summary(result: Result) -> dict[str, str]:
    """What `train` prints: the facts, and then any remarks."""
    lines = facts(result) | result.get("task_facts", {})
    sentences = remarks(result)
    if sentences:
        lines["note"] = " ".join(sentences)
    return lines


def facts(result: Result) -> dict[str, str]:
    """The data, the model, its test metrics and what it cost, each under a name."""
    rows = "" if result["rows"] is None else f"{result['rows']:,} rows, "
    clients = "1 client" if result["clients"] == 1 else f"{result['clients']:,} clients"
    lines = {"data": f"{result['data']}: {rows}{clients}", "model": _model(result)}
    if result["rounds_to_target"]:
        lines["target"] = f"reached in round {result['rounds_to_target']}"
    lines |= _test_lines(result)
    lines |= _budget_lines(result)
    if result.get("refit"):
        lines["refit"] = "the saved model was then trained anew on all rows"
    if result["privacy"]:
        lines["privacy"] = _privacy(result["privacy"])
    if result.get("model_at") is not None:
        lines["model at"] = _model_at(result["model_at"], result["sites"])
    if result["secure_sum"]:
        lines["secure sum"] = "on"
    if result["bytes_per_client"]:
        lines["a client's traffic"] = _traffic(result["bytes_per_client"])
    return lines


def remarks(result: Result) -> list[str]:
    """What is wrong with the model, in plain sentences."""
    sentences = []
    guess = _guess(result)
    test, intervals = result["test"] or {}, intervals_of(result)
    leading = next((name for name in ("auc", "r2") if name in test), "accuracy")
    if leading in intervals and test[leading] is None:
        sentences.append("The noise hides how good the model is; each site's scorecard tells.")
    elif test and guess:
        least = {leading: intervals[leading][0]} if leading in intervals else {}
        if not beats_guess(test | least, guess):
            sentences.append("The model does not clearly beat the trivial guess.")
    within = result.get("within_sites")
    auc_within = within and within["auc"]
    at_most = _within_intervals(result).get("auc", [None, auc_within])[1]
    if auc_within is not None and (test.get("auc") or 0) - (at_most or 0) > _CONFOUNDED:
        sentences.append(
            "Its AUC comes in part from telling the sites apart; within a site it is "
            f"{auc_within:.2f}."
        )
    if result["test"] and _predicts_a_time(result) and "mae" not in result["test"]:
        sentences.append("Each site's scorecard has the error in days.")
    if result.get("still_improving"):
        sentences.append("It was still improving at the last round; a larger rounds= may help.")
    return sentences


def _model(result: Result) -> str:
    parts = [result.get("model"), ORIGINS.get(result.get("origin", ""))]
    if result["rounds"]:
        parts.append(f"round {result['best_round']} of {result['rounds']}")
    text = ", ".join(part for part in parts if part)
    if result["threshold"] is not None:
        text += f'; "{result["classes"][1]}" from p = {result["threshold"]:.3f}'
    return text


def _guess(result: Result) -> dict[str, Any]:
    test = result["test"] or {}
    if "trivial_mae" in test:
        return {"mae": test["trivial_mae"]}
    return result.get("trivial_guess") or {}  # which older runs lack


def _test_lines(result: Result) -> dict[str, str]:
    if not result["test"]:
        return {} if result["privacy"] else {"test": "no row fell into the test split"}
    hidden = LABELS.keys() - shown_metrics(result)
    test = {name: value for name, value in result["test"].items() if name not in hidden}
    by_label = metric_lines(test, _guess(result), intervals_of(result))
    lines = {f"test {label}": text for label, text in by_label.items()}
    within = result.get("within_sites")
    if within and _within_intervals(result):
        estimate = with_interval(within["auc"], _within_intervals(result)["auc"])
        lines["within sites"] = f"AUC {estimate}"
    elif within and "auc" in test:
        lines["within sites"] = (
            f"AUC {within['auc']:.4f}, average precision {within['average_precision']:.4f} "
            f"(trivial guess {within['trivial_average_precision']:.4f})"
        )
    return lines


def _budget_lines(result: Result) -> dict[str, str]:
    """The rate that the threshold was set for, beside the rates that it reaches."""
    lines = {}
    about = "about " if result.get("intervals") else ""
    for name, asked in (result.get("budget") or {}).items():
        reached = [
            f"{about}{100 * rate:.3g}% on the {split} rows"
            for split in ("validation", "test")
            if result[split] and (rate := _rate_reached(result[split], name)) is not None
        ]
        if reached:
            label = "alert rate" if name == "alert_rate" else "false-positive rate"
            lines[label] = f"{', '.join(reached)} (set for {100 * asked:g}%)"
    return lines


def _rate_reached(metrics: dict[str, Any], name: str) -> float | None:
    return metrics["alerts"] / weighted_rows(metrics) if name == "alert_rate" else metrics[name]


def _privacy(privacy: dict[str, Any]) -> str:
    spent = f"epsilon {privacy['epsilon']:.3g} at delta {privacy['delta']:g}"
    if privacy["outside_budget"]:
        metrics = "row counts and metrics are exact and outside the budget"
    else:
        metrics = "the metrics are noised estimates, with 95% intervals for the noise"
    return f"{spent} for each {privacy['unit']}, in this run; {metrics}"


def _model_at(holders: list[str], sites: list[str]) -> str:
    text = ", ".join(holders) or "no site"
    lacking = [name for name in sites if name not in holders]
    return f"{text}; not at {', '.join(lacking)}" if lacking else text


def _traffic(sizes: dict[str, int]) -> str:
    size = {name: decimal(count) for name, count in sizes.items()}
    return (
        f"{size['sent_per_round']} sent and {size['received_per_round']} received a round; "
        f"{size['sent_in_total']} and {size['received_in_total']} in all"
    )
