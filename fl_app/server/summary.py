"""A run's result in a few readable lines."""

from typing import Any

from rich.filesize import decimal

LABELS = {
    "auc": "AUC",
    "average_precision": "average precision",
    "accuracy": "accuracy",
    "top3_accuracy": "top-3 accuracy",
    "macro_f1": "macro-F1",
    "loss": "loss",
}


def shown_metrics(result: dict[str, Any]) -> list[str]:
    """The figures that say something about this run, the most telling first."""
    classes = len(result["classes"])
    if classes == 2:
        return ["auc", "average_precision", "accuracy", "macro_f1", "loss"]
    suggests = result["task"] == "journey" and classes > 3
    return ["accuracy", *["top3_accuracy"] * suggests, "macro_f1", "loss"]


def metric_lines(metrics: dict[str, Any]) -> dict[str, str]:
    lines = {
        label: f"{metrics[key]:.4f}"
        for key, label in LABELS.items()
        if metrics.get(key) is not None
    }
    if metrics.get("recall") is not None:
        precision = f"precision {metrics['precision']:.3f}, " if metrics["alerts"] else ""
        lines["alerts"] = (
            f"{metrics['alerts']:,.0f} in {metrics['rows']:,.0f} rows: {metrics['caught']:,.0f} "
            f"caught, {metrics['missed']:,.0f} missed ({precision}recall {metrics['recall']:.3f})"
        )
    return lines


def summary(result: dict[str, Any]) -> dict[str, str]:
    rows = "" if result["rows"] is None else f"{result['rows']:,} rows, "
    lines = {"data": f"{result['data']}: {rows}{result['clients']:,} clients"}
    lines["model"] = f"round {result['best_round']} of {result['rounds']}"
    if result["threshold"] is not None:
        lines["model"] += f'; "{result["classes"][1]}" from p = {result["threshold"]:.3f}'
    if result["rounds_to_target"]:
        lines["target"] = f"reached in round {result['rounds_to_target']}"
    hidden = LABELS.keys() - shown_metrics(result)
    test = {name: value for name, value in (result["test"] or {}).items() if name not in hidden}
    lines |= {f"test {name}": text for name, text in metric_lines(test).items()}
    if privacy := result["privacy"]:
        lines["privacy"] = (
            f"epsilon {privacy['epsilon']:.3g} at delta {privacy['delta']:g} for each "
            f"{privacy['unit']}, in this run; "
            + (
                "row counts and metrics are exact and outside the budget"
                if privacy["outside_budget"]
                else "the metrics are noised estimates"
            )
        )
    elif not result["test"]:
        lines["test"] = "no row fell into the test split"
    if result.get("model_at") is not None:
        lines["model at"] = ", ".join(result["model_at"]) or "no site"
        lacking = [name for name in result["sites"] if name not in result["model_at"]]
        if lacking:
            lines["model at"] += f"; not at {', '.join(lacking)}"
    if result["secure_sum"]:
        lines["secure sum"] = "on"
    sizes = {name: decimal(count) for name, count in result["bytes_per_client"].items()}
    lines["a client's traffic"] = (
        "{sent_per_round} sent and {received_per_round} received a round; "
        "{sent_in_total} and {received_in_total} in all".format(**sizes)
    )
    return lines
