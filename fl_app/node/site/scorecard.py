"""Did federating help this site? Each model against the one trained alone, on its test rows."""

from typing import Any

from fl_app.config.alone import candidates_alone, until_no_gain
from fl_app.data.splits import Split
from fl_app.inference.evaluation import Bootstrap, Evaluation, paired_difference
from fl_app.inference.saved_model import Model
from fl_app.node.own_models import model_for_site
from fl_app.protocol.shard import Shard
from fl_app.server.best import ALONE, FEDERATED, Options
from fl_app.server.one_party import train_alone
from fl_app.server.summary import ORIGINS, shown_metrics
from fl_app.server.trivial import baseline_logits
from fl_app.targets.metrics import LABELS, Metrics
from fl_app.targets.significance import advantage
from fl_app.tasks.population import Population


def site_options(shard: Shard, federated: Model) -> Options:
    """Train the site's own model, and the federated one further. This takes a while."""
    settings = shard.plan.settings
    population = shard.population.only(shard.clients)
    rows = len(population.span(Split.TRAIN))
    candidates = candidates_alone(settings, len(shard.plan.schema.classes))
    candidates = [until_no_gain(candidate, rows) for candidate in candidates]
    own = train_alone(candidates, population, shard.plan.schema)
    tuning = until_no_gain(settings, rows)
    return Options.of(tuning, population, model_for_site(shard, federated), own)


def scorecard(options: Options) -> dict[str, Any]:
    """The content of scorecard.json. Its intervals are of 95%, from a paired bootstrap."""
    population = options.population
    test = population.rows.take(population.span(Split.TEST))
    card: dict[str, Any] = {
        "format": 2,
        "test_rows": len(test),
        "best": options.best,
        "models": {origin: fit.settings.model.name for origin, fit in options.fits.items()},
        "validation": {origin: fit.choice.validation for origin, fit in options.fits.items()},
        "figures": {},
    }
    if not len(test) or ALONE not in options.fits:
        return card

    shared = options.fits[FEDERATED]
    bootstrap = Bootstrap(population.task, test, shared.settings.seed)
    metrics = {
        origin: bootstrap.metrics(
            fit.model.logits(test), fit.model.spec.agreed, fit.model.spec.margin
        )
        for origin, fit in options.fits.items()
    }
    if test.baseline is not None and len(shared.model.spec.agreed.classes) == 2:
        metrics["baseline"] = _model_in_use(population, options, bootstrap)
    measured = {
        "task": shared.settings.task.name,
        "classes": shared.model.spec.agreed.classes,
        "test": metrics[FEDERATED][0],
    }
    for name in shown_metrics(measured):
        if name != "coverage" and metrics[FEDERATED][0].get(name) is not None:
            card["figures"][name] = _compared(metrics, name)
    return card


def lines(card: dict[str, Any]) -> list[str]:
    """The scorecard in words."""
    if not card["figures"]:
        return ["This site has too few rows for a scorecard."]
    rows = f"this site's {card['test_rows']:,} test rows"
    told = [f"Federated against alone (model={card['models'][ALONE]}), on {rows}:"]
    in_use = []
    for name, values in card["figures"].items():
        told.append(_line(name, values[FEDERATED], values[ALONE], values["interval"]))
        if values.get("baseline") is not None:
            interval = values["baseline_interval"]
            in_use.append(_line(name, values[FEDERATED], values["baseline"], interval))
    if in_use:
        told += ["Federated against the model in use:", *in_use]
    name, values = next(iter(card["figures"].items()))
    told.append(
        f"Best on this site's validation rows is {ORIGINS[card['best']]}, with test "
        f"{LABELS[name]} {values[card['best']]:.3f}."
    )
    return told


def _model_in_use(population: Population, options: Options, bootstrap: Bootstrap) -> list[Metrics]:
    shared = options.fits[FEDERATED]
    assert population.rows.baseline is not None
    logits = baseline_logits(population.rows.baseline)
    rows = population.span(Split.VALIDATION)
    schema = shared.model.spec.agreed
    validation = Evaluation.of(population.task, schema, population.rows.take(rows), logits[rows])
    margin = validation.scores.choose_margin(shared.settings.threshold)
    metrics = bootstrap.metrics(logits[population.span(Split.TEST)], schema, margin)
    return [draw | {"loss": None} for draw in metrics]  # a score need not be a probability


def _compared(metrics: dict[str, list[Metrics]], name: str) -> dict[str, Any]:
    """One metric of each model, and the federated model's lead over the lone one."""
    values: dict[str, Any] = {origin: draws[0][name] for origin, draws in metrics.items()}
    values["difference"] = values[FEDERATED] - values[ALONE]
    values["interval"] = _interval(metrics[FEDERATED], metrics[ALONE], name)
    if values.get("baseline") is not None:
        values["baseline_interval"] = _interval(metrics[FEDERATED], metrics["baseline"], name)
    return values


def _interval(ours: list[Metrics], theirs: list[Metrics], name: str) -> list[float | None]:
    difference = paired_difference(ours, theirs, name)
    return [difference["low"], difference["high"]]


def _line(name: str, ours: float, theirs: float, interval: list[float]) -> str:
    low, high = interval
    lead = advantage({"mean": ours - theirs, "low": low, "high": high}, name)
    verdict = {1: "better", 0: "no clear difference", -1: "worse"}[lead]
    return (
        f"  {LABELS[name]} {ours:.3f} against {theirs:.3f}: {verdict} "
        f"(95% interval {low:+.3f} to {high:+.3f})"
    )
