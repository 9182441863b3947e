"""Whether there are enough validation rows to set the threshold that a run asks for."""

import math

from fl_app.data.splits import Split
from fl_app.errors import UserError
from fl_app.learners.loss import ClassTotals
from fl_app.server.parties import Parties


def check_alert_budget(parties: Parties, validation_rows: float) -> None:
    """Refuse a rate that allows less than one alert. Under DP sites tell no number of rows."""
    settings = parties.plan.settings
    name = "alert_rate" if settings.threshold.alert_rate else "false_positive_rate"
    rate = getattr(settings.threshold, name)
    if not (rate and validation_rows):
        return
    rows, kind = validation_rows, "validation rows"
    if parties.plan.protection.exact:
        (totals,) = parties.ask([ClassTotals(Split.VALIDATION)])
        if name == "false_positive_rate":
            rows, kind = totals["rows"][0], f'validation rows of "{parties.plan.schema.classes[0]}"'
        elif totals["weights"][1]:
            # Among sampled rows, an alert on a positive one takes only that row's weight.
            rows = max(rows, totals["weights"].sum() * totals["rows"][1] / totals["weights"][1])
    needed = math.ceil(round(1 / rate, 6))
    if round(rows) < needed:
        raise UserError(
            f"threshold.{name}={rate:g} needs at least {needed:,} {kind}, and there are "
            f"{rows:,.0f}; raise the rate or split.validation, or add rows."
        )
