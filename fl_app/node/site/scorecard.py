"""Did federating help this site? Each model against the one trained alone, on its test rows."""

from typing import Any

import numpy as np

from fl_app.config.alone import candidates_alone, until_no_gain
from fl_app.data.splits import Split
from fl_app.inference.saved_model import Model, ModelSpec
from fl_app.node.own_models import model_for_site
from fl_app.protocol.metrics import Metrics, Scores
from fl_app.protocol.shard import Shard
from fl_app.randomness import generator, mix
from fl_app.server.best import ALONE, FEDERATED, Options
from fl_app.server.one_party import train_alone
from fl_app.server.summary import LABELS, LOWER_IS_BETTER, ORIGINS, shown_metrics
from fl_app.server.trivial import baseline_logits
from fl_app.tasks.population import Population
from fl_app.tasks.task import Rows, Task

_GROUPS = 256
_RESAMPLES = 400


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
    bootstrap = _Bootstrap(population.task, test, shared.settings.seed)
    metrics = {
        origin: bootstrap.metrics(fit.model.logits(test), fit.model.spec)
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


class _Bootstrap:
    """Scores add up, so random groups of rows are resampled, whatever the file's size."""

    def __init__(self, task: Task, rows: Rows, seed: int) -> None:
        # Repeated rows and the events of one case share a key, and with it a group.
        group_of = mix(rows.keys, _GROUPS) % np.uint64(_GROUPS)
        self._groups = [np.flatnonzero(group_of == group) for group in np.unique(group_of)]
        self._task = task
        self._rows = rows
        count = len(self._groups)
        draws = generator(seed, "scorecard").multinomial(count, [1 / count] * count, _RESAMPLES)
        self._draws = [np.ones(count), *draws]

    def metrics(self, logits: np.ndarray, spec: ModelSpec) -> list[Metrics]:
        """From logits (rows, classes): the metrics of the rows as they are, then of each draw."""
        from scipy import sparse  # slow to import, and only sites come here

        task, schema = self._task, spec.agreed
        labels = task.targets(self._rows, schema)
        parts = (Scores.of(logits[group], labels[group]) for group in self._groups)
        scores = sparse.vstack([sparse.csr_array(part.vector[None]) for part in parts])
        sums = np.array(
            [task.own_sums(self._rows.take(g), logits[g], schema) for g in self._groups]
        )
        return [
            Scores(draw @ scores, len(schema.classes)).metrics(spec.margin)
            | task.own_metrics(draw @ sums)
            for draw in self._draws
        ]


def _model_in_use(population: Population, options: Options, bootstrap: _Bootstrap) -> list[Metrics]:
    shared = options.fits[FEDERATED]
    assert population.rows.baseline is not None
    logits = baseline_logits(population.rows.baseline)
    rows = population.span(Split.VALIDATION)
    labels = population.task.targets(population.rows.take(rows), shared.model.spec.agreed)
    margin = Scores.of(logits[rows], labels).choose_margin(shared.settings.threshold)
    spec = shared.model.spec.but(margin=margin)
    metrics = bootstrap.metrics(logits[population.span(Split.TEST)], spec)
    return [draw | {"loss": None} for draw in metrics]  # a score need not be a probability


def _compared(metrics: dict[str, list[Metrics]], name: str) -> dict[str, Any]:
    """One metric of each model, and the federated model's lead over the lone one."""
    values: dict[str, Any] = {origin: draws[0][name] for origin, draws in metrics.items()}
    values["difference"] = values[FEDERATED] - values[ALONE]
    values["interval"] = _interval(metrics[FEDERATED], metrics[ALONE], name)
    if values.get("baseline") is not None:
        values["baseline_interval"] = _interval(metrics[FEDERATED], metrics["baseline"], name)
    return values


def _interval(ours: list[Metrics], theirs: list[Metrics], name: str) -> list[float]:
    pairs = [(first[name], second[name]) for first, second in zip(ours, theirs, strict=True)]
    gaps = [first - second for first, second in pairs if first is not None and second is not None]
    return np.quantile(gaps, [0.025, 0.975]).tolist()


def _line(name: str, ours: float, theirs: float, interval: list[float]) -> str:
    low, high = interval
    if low <= 0 <= high:
        verdict = "no clear difference"
    else:
        better = high < 0 if name in LOWER_IS_BETTER else low > 0
        verdict = "better" if better else "worse"
    return (
        f"  {LABELS[name]} {ours:.3f} against {theirs:.3f}: {verdict} "
        f"(95% interval {low:+.3f} to {high:+.3f})"
    )
