"""The section of a run's report that is in a fraud team's terms."""

from typing import Any

from fl_app.jobs.payments.money import payment_lines
from fl_app.reports.page import Section, Table
from fl_app.studies.wording import heading, number


def payment_sections(result: dict[str, Any]) -> list[Section]:
    """The value caught, the test results by month, and each client's own threshold."""
    payments = result.get("payments") or {}
    facts = [[heading(name), text] for name, text in payment_lines(payments).items()]
    sections = [Section("The alerts", [Table([], facts)])] if facts else []
    if payments.get("months"):
        rows = [_month(month) for month in payments["months"]]
        header = ["Month", "Payments", "Frauds", "Alerts", "Caught", "Precision", "Recall"]
        caption = "The test rows, at the model's threshold."
        sections.append(Section("By month", [Table(header, rows, caption)]))
    if payments.get("thresholds"):
        rows = [_threshold(own) for own in payments["thresholds"]]
        header = ["Client", "Budget", "Threshold", "Test rows", "Alerts", "Caught", "Missed"]
        caption = "Each threshold meets the budget on that client's own validation rows."
        sections.append(Section("Each client's own threshold", [Table(header, rows, caption)]))
    return sections


def _month(month: dict[str, Any]) -> list[str]:
    counts = [f"{month[name]:,}" for name in ("payments", "frauds", "alerts", "caught")]
    precision = month["caught"] / month["alerts"] if month["alerts"] else None
    recall = month["caught"] / month["frauds"] if month["frauds"] else None
    return [month["month"], *counts, number(precision), number(recall)]


def _threshold(own: dict[str, Any]) -> list[str]:
    counts = [f"{own[name]:,.0f}" for name in ("rows", "alerts", "caught", "missed")]
    return [own["name"], own["budget"], f"{own['threshold']:.4g}", *counts]
