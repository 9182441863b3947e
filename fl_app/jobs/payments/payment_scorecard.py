"""The part of a site's scorecard that is in a fraud team's terms."""

from typing import Any

from fl_app.config.settings import Threshold
from fl_app.inference.saved_model import Model
from fl_app.jobs.payments.alert_metrics import (
    alert_sums,
    describe_alerts,
    own_thresholds,
    scorer_of,
)
from fl_app.protocol.shard import Shard
from fl_app.server.summary import payment_lines


def payment_card(shard: Shard, model: Model, alert_rate: float | None) -> dict[str, Any]:
    """As `payments` in result.json, for this site and its own `alert_rate` if it has one."""
    population, budget = shard.population, shard.plan.settings.threshold
    if not population.payments or len(model.spec.agreed.classes) != 2:
        return {}
    if alert_rate:
        budget = Threshold(alert_rate=alert_rate, false_positive_rate=None)
    score = scorer_of(population, model)
    sums = alert_sums(population, shard.clients, score, model.spec.margin, budget)
    return describe_alerts(sums, budget) | {"thresholds": own_thresholds(population, model, budget)}


def payment_card_lines(card: dict[str, Any]) -> list[str]:
    """A `payment_card` for the site's log."""
    lines = [f"{name}: {text}" for name, text in payment_lines(card).items()]
    for month in card.get("months", ()):
        lines.append(
            "{month}: {caught:,} of {frauds:,} frauds caught, {alerts:,} alerts".format(**month)
        )
    for own in card.get("thresholds", ()):
        lines.append(
            "{name}: for {budget}, alert from p = {threshold:.4g}; on the test rows that gives "
            "{alerts:,.0f} alerts and catches {caught:,.0f} frauds".format(**own)
        )
    return lines
