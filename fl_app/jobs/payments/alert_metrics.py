"""A model's test results in a fraud team's terms, as sums that add up over clients."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from fl_app.config.settings import Threshold
from fl_app.data.splits import Split
from fl_app.inference.saved_model import Model
from fl_app.jobs.payments.features import payments_of
from fl_app.jobs.payments.money import REVIEW_SUMS, VALUE_UNIT, worth_a_review
from fl_app.jobs.payments.windows import DAY, UNKNOWN, Payments
from fl_app.learners.node_evaluation import learner_at
from fl_app.protocol.messages import Plan
from fl_app.protocol.query import Arrays, Query, Shapes
from fl_app.protocol.shard import Shard
from fl_app.targets.class_scores import ClassScores, chance
from fl_app.tasks.population import Population

DEFAULT_ALERT_RATE = 0.01
_MONTHS = 2160  # from 1970
_FIRST_MONTH = 120  # times before 1980 are seconds since some other start, and no dates
_MONTHLY = ("payments", "frauds", "alerts", "caught")
SHAPES: Shapes = {"value": (2,), "cards": (2,), "months": (len(_MONTHLY), _MONTHS)}

# From row numbers (N,) of a population to their logits (N, 2) and their classes (N,).
ScoreRows = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]


def alert_sums(
    population: Population, clients: range, score: ScoreRows, margin: float, budget: Threshold
) -> Arrays:
    """The arrays of `SHAPES` over these clients' test rows, with alerts from `margin` on."""
    rows = population.span(Split.TEST, clients)
    if not len(rows):
        return {name: np.zeros(shape) for name, shape in SHAPES.items()}
    logits, labels = score(rows)
    margins = logits[:, 1] - logits[:, 0]
    frauds = labels == 1
    alerts = margins >= margin
    payments = payments_of(population.rows.take(rows))
    assert payments
    if budget.review_cost:
        alerts = worth_a_review(logits, payments.amounts, budget.review_cost)
    weights = population.weights(rows)
    values = weights * np.nan_to_num(abs(payments.amounts)) / VALUE_UNIT
    months = payments.times.astype("datetime64[s]").astype("datetime64[M]").astype(np.int64)
    dated = (months >= _FIRST_MONTH) & (months < _MONTHS)
    counted = weights * np.stack([np.ones(len(rows)), frauds, alerts, frauds & alerts])
    return {
        "value": np.array([values[frauds].sum(), values[frauds & alerts].sum()]),
        "cards": _checked_cards(
            payments, margins, frauds, weights, budget.alert_rate or DEFAULT_ALERT_RATE
        ),
        "months": np.stack([np.bincount(months[dated], c[dated], _MONTHS) for c in counted]),
    }


def describe_alerts(sums: Arrays, budget: Threshold) -> dict[str, Any]:
    """The `payments` entry of a result, from the totals of `alert_sums`."""
    described: dict[str, Any] = {}
    value, caught = (sums["value"] * VALUE_UNIT).round(2).tolist()
    if value:
        described |= {"fraud_value": value, "value_caught": caught}
    checked, hits = np.rint(sums["cards"]).tolist()
    if checked:
        share = budget.alert_rate or DEFAULT_ALERT_RATE
        described |= {
            "card_share": share,
            "cards_checked": checked,
            "card_precision": hits / checked,
        }
    counts = np.rint(sums["months"]).astype(np.int64)
    described["months"] = []
    for month in np.flatnonzero(counts[0]).tolist():
        totals = dict(zip(_MONTHLY, counts[:, month].tolist(), strict=True))
        described["months"].append({"month": str(np.datetime64(month, "M"))} | totals)
    return described


def scorer_of(population: Population, model: Model) -> ScoreRows:
    """Scores the population's rows with a trained model."""

    def score(numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        rows = population.rows.take(numbers)
        return model.logits(rows), population.task.targets(rows, model.spec.agreed)

    return score


def own_thresholds(population: Population, model: Model, budget: Threshold) -> list[dict[str, Any]]:
    """For each of the largest clients, the threshold that meets the budget on its own rows."""
    largest = population.largest_clients()
    score = scorer_of(population, model)
    found = (_own_threshold(population, client, score, budget) for client in largest)
    return list(filter(None, found))


def _own_threshold(
    population: Population, client: int, score: ScoreRows, budget: Threshold
) -> dict[str, Any] | None:
    """The threshold that meets the budget on a client's validation rows, and how it tests."""
    alone = range(client, client + 1)
    splits = [population.span(split, alone) for split in (Split.VALIDATION, Split.TEST)]
    if not all(map(len, splits)):
        return None
    validation, test = (
        ClassScores.of(*score(rows), weights=population.weights(rows)) for rows in splits
    )
    if not budget.false_positive_rate:
        budget = budget.but(alert_rate=budget.alert_rate or DEFAULT_ALERT_RATE)
    margin = validation.choose_margin(budget)
    metrics = test.metrics(margin)
    return {
        "name": population.name(client),
        "threshold": float(chance(margin)),
        "budget": _in_words(budget),
        **{name: metrics[name] for name in ("rows", "alerts", "caught", "missed")},
    }


def _in_words(budget: Threshold) -> str:
    if budget.false_positive_rate:
        return f"false alerts on {100 * budget.false_positive_rate:g}% of honest payments"
    return f"alerts on {100 * (budget.alert_rate or 0):g}% of payments"


def _checked_cards(
    payments: Payments, margins: np.ndarray, frauds: np.ndarray, weights: np.ndarray, share: float
) -> np.ndarray:
    """How many cards are checked, and how many of them had a fraud that day.

    Each day each client checks this `share` of its active cards, and at least one: those with the
    highest score.
    """
    table = pd.DataFrame(
        {
            "client": payments.owners,
            "day": np.floor(payments.times / DAY),
            "card": payments.entities,
            "margin": margins,
            "fraud": frauds,
            "weight": weights,
        }
    )
    by_card = table[table["card"] != UNKNOWN].groupby(["client", "day", "card"])
    # A card was sampled at least as surely as the likeliest of its payments.
    cards = by_card.agg({"margin": "max", "fraud": "max", "weight": "min"})
    cards = cards.sort_values("margin", ascending=False, kind="stable")
    daily = cards.groupby(["client", "day"])["weight"]
    allowed = np.ceil(share * daily.transform("sum"))
    checked = (allowed - daily.cumsum() + cards["weight"]).clip(0, cards["weight"])
    return np.array([checked.sum(), checked[cards["fraud"]].sum()], float)


@dataclass(frozen=True, eq=False)
class CountAlerts(Query):
    """The `alert_sums` of the test rows."""

    state: Arrays  # the learner's `model_keys`
    margin: float

    accepts_quorum = True
    diagnostic = True

    def shapes(self, plan: Plan) -> Shapes:
        return SHAPES

    def compute(self, shard: Shard) -> Arrays:
        def score(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            return learner_at(shard).logits(self.state, shard, rows), shard.examples.labels[rows]

        budget = shard.plan.settings.threshold
        return alert_sums(shard.population, shard.clients, score, self.margin, budget)


@dataclass(frozen=True, eq=False)
class SumReviews(Query):
    """The `review_sums` of the test rows."""

    state: Arrays  # the learner's `model_keys`

    accepts_quorum = True
    diagnostic = True

    def shapes(self, plan: Plan) -> Shapes:
        return {"sums": (REVIEW_SUMS,)}

    def compute(self, shard: Shard) -> Arrays:
        numbers, population = shard.rows(Split.TEST), shard.population
        if not len(numbers):
            return {"sums": np.zeros(REVIEW_SUMS)}
        logits = learner_at(shard).logits(self.state, shard, numbers)
        rows = population.rows.take(numbers)
        return {"sums": population.task.own_sums(rows, logits, shard.plan.schema)}
