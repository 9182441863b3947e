"""Did federating help this site? Its model against the one trained alone, on its test rows."""

from typing import Any

import numpy as np

from fl_app.config.settings import Settings
from fl_app.data.splits import Split
from fl_app.inference.blend import log_probabilities
from fl_app.inference.evaluation import Bootstrap, Evaluation, money_by_row, paired_difference
from fl_app.inference.saved_model import Model
from fl_app.server.party import Party, PartyModel
from fl_app.server.summary import shown_metrics
from fl_app.server.trivial import baseline_logits, verdict_metric
from fl_app.targets.metrics import Metrics, labels_for
from fl_app.targets.significance import advantage
from fl_app.tasks.population import Population
from fl_app.tasks.task import Rows, Schema

BLEND, FEDERATED, ALONE, BASELINE = "blend", "federated", "alone", "baseline"
_ALERT_FIGURES = ("caught", "missed", "alerts", "money_saved")
_NEVER = -30.0  # the log-probability of a class that a model lacks


def scorecard(party: Party, made: PartyModel, settings: Settings) -> dict[str, Any]:
    """The content of scorecard.json. Its intervals are of 95%, from a paired bootstrap."""
    population, spec = party.population, made.model.spec
    test = population.rows.take(population.span(Split.TEST))
    alone = party.alone(spec.agreed.classes) if made.own else None
    card: dict[str, Any] = {
        "format": 3,
        "test_rows": len(test),
        "models": {FEDERATED: made.shared.spec.model.name},
        "shared_weight": spec.blend.share if spec.blend else 1.0,
        "fine_tuning_rounds": made.fine_tuning_rounds,
        "figures": {},
    }
    if not (alone and len(test)):
        return card
    card["models"][ALONE] = alone.settings.model.name

    bootstrap = Bootstrap(population.task, test, settings.seed)
    metrics, alerts = {}, {}
    for name, model in {BLEND: made.model, FEDERATED: made.shared, ALONE: alone.model}.items():
        (logits, schema), margin = _scored(model, test, made.model), model.spec.margin
        metrics[name] = bootstrap.metrics(logits, schema, margin)
        if schema.target.positive and spec.agreed.target.positive:
            amount = population.dataset.roles.amount
            money = money_by_row(population.task, schema, test, logits, margin, amount)
            alerts[name] = {key: metrics[name][0].get(key) for key in _ALERT_FIGURES}
            alerts[name] |= {key: float(values.sum()) for key, values in money.items()}
    if test.baseline is not None and spec.agreed.target.positive:
        metrics[BASELINE] = _model_in_use(population, spec.agreed, settings, bootstrap)
    ours = metrics[BLEND][0]
    measured = {"task": settings.task.name, "classes": spec.agreed.classes, "test": ours}
    for name in shown_metrics(measured):
        if name != "coverage" and ours.get(name) is not None:
            card["figures"][name] = _compared(metrics, name)
    about = {"metric": verdict_metric(settings.select, ours), "task": settings.task.name}
    return card | about | {"positive": spec.agreed.target.positive, "alerts": alerts}


def lines(card: dict[str, Any]) -> list[str]:
    """The scorecard in words."""
    if ALONE not in card["models"] or not card["figures"]:
        return ["This site has too few rows for a scorecard."]
    rows = f"its {card['test_rows']:,} test rows"
    told = [f"This site's model against training alone (model={card['models'][ALONE]}), on {rows}:"]
    in_use, labels = [], labels_for(card["figures"])
    for name, values in card["figures"].items():
        told.append(_line(name, values[BLEND], values[ALONE], values["interval"], labels))
        if values.get(BASELINE) is not None:
            interval = values["baseline_interval"]
            in_use.append(_line(name, values[BLEND], values[BASELINE], interval, labels))
    if in_use:
        told += ["Against the model in use:", *in_use]
    name, values = next(iter(card["figures"].items()))
    told.append(
        f"The shared model has {card['shared_weight']:.0%} of the weight; by itself its "
        f"{labels[name]} is {values[FEDERATED]:.3f}."
    )
    return told


def _scored(model: Model, rows: Rows, widest: Model) -> tuple[np.ndarray, Schema]:
    """A model's logits and their schema. A row of a class that it lacks must count against it."""
    logits, schema = model.logits(rows), widest.spec.agreed
    if logits.shape[1] >= schema.target.width:
        return logits, model.spec.agreed
    widened = np.full((len(rows), schema.target.width), _NEVER)
    widened[:, widest.places_of(model)] = log_probabilities(logits)
    return widened, schema


def _model_in_use(
    population: Population, schema: Schema, settings: Settings, bootstrap: Bootstrap
) -> list[Metrics]:
    assert population.rows.baseline is not None
    logits = baseline_logits(population.rows.baseline)
    rows = population.span(Split.VALIDATION)
    validation = Evaluation.of(population.task, schema, population.rows.take(rows), logits[rows])
    margin = validation.scores.choose_margin(settings.threshold)
    metrics = bootstrap.metrics(logits[population.span(Split.TEST)], schema, margin)
    return [draw | {"loss": None} for draw in metrics]  # a score need not be a probability


def _compared(metrics: dict[str, list[Metrics]], name: str) -> dict[str, Any]:
    """One metric of each model, and the lead of the site's model over the lone one."""
    values: dict[str, Any] = {origin: draws[0][name] for origin, draws in metrics.items()}
    values["difference"] = values[BLEND] - values[ALONE]
    values["interval"] = _interval(metrics[BLEND], metrics[ALONE], name)
    if values.get(BASELINE) is not None:
        values["baseline_interval"] = _interval(metrics[BLEND], metrics[BASELINE], name)
    return values


def _interval(ours: list[Metrics], theirs: list[Metrics], name: str) -> list[float | None]:
    difference = paired_difference(ours, theirs, name)
    return [difference["low"], difference["high"]]


def _line(
    name: str, ours: float, theirs: float, interval: list[float], labels: dict[str, str]
) -> str:
    low, high = interval
    lead = advantage({"mean": ours - theirs, "low": low, "high": high}, name)
    verdict = {1: "better", 0: "no clear difference", -1: "worse"}[lead]
    return (
        f"  {labels[name]} {ours:.3f} against {theirs:.3f}: {verdict} "
        f"(95% interval {low:+.3f} to {high:+.3f})"
    )
