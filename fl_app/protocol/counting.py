"""The histograms behind the schema: how nodes count them and how the server reads their sum."""

from itertools import chain

import numpy as np

from fl_app.data.labels import class_indices, is_yes_or_no
from fl_app.data.splits import Split
from fl_app.privacy.mechanisms import bounded_histogram
from fl_app.privacy.noise import noised
from fl_app.protocol.messages import Plan
from fl_app.tasks.population import Population
from fl_app.tasks.task import Task

_CLASS_SHARE = 0.02  # of a unit's squared norm; telling the rarer of two classes takes little
_CLEAR = 8  # deviations


def counts_classes(plan: Plan, step: int) -> bool:
    """Whether the counts must settle which of two classes is the positive one."""
    assert plan.agreed
    classes = plan.agreed.classes
    return (step, len(classes)) == (0, 2) and not (
        plan.settings.data.positive or is_yes_or_no(classes)
    )


def sizes(plan: Plan, task: Task, step: int) -> list[int]:
    assert plan.agreed
    return task.sizes(plan.agreed, step) + [2] * counts_classes(plan, step)


def count(plan: Plan, population: Population, clients: range, step: int) -> np.ndarray:
    """A node's histograms of its training rows, end to end. Under DP a unit adds a norm of 1."""
    assert plan.agreed
    span = population.span(Split.TRAIN, clients)
    rows, lengths = population.rows.take(span), sizes(plan, population.task, step)
    cells = population.task.cells(rows, plan.agreed, step)
    shares = np.ones(len(lengths)) / len(lengths)
    if counts_classes(plan, step):
        cells = chain(cells, [class_indices(rows.labels, plan.agreed.classes)])
        shares = np.append(np.full(len(lengths) - 1, 1 / max(1, len(lengths) - 1)), _CLASS_SHARE)
    if plan.schema_noise is None:
        pairs = zip(cells, lengths, strict=True)
        return np.concatenate([np.bincount(c[c >= 0], minlength=n) for c, n in pairs], dtype=float)

    if plan.settings.dp.name == "client":
        units = np.searchsorted(population.bounds[Split.TRAIN], span, side="right")
    else:
        units = span if rows.cases is None else rows.cases
    triples = zip(cells, lengths, np.sqrt(shares / shares.sum()), strict=True)
    counts = np.concatenate([norm * bounded_histogram(c, units, n) for c, n, norm in triples])
    return noised(counts, plan.schema_noise * _variance(plan, len(clients)) ** 0.5)


def read_counts(plan: Plan, total: np.ndarray, lengths: list[int]) -> list[np.ndarray]:
    """The summed histograms, without the cells that noise alone could have filled."""
    if plan.schema_noise is not None:
        total = total * (total > plan.settings.dp.floor * _deviation(plan))
    return np.split(total, np.cumsum(lengths)[:-1])


def drowned(plan: Plan, counts: list[np.ndarray]) -> bool:
    """Whether even the commonest word or value hardly stands out from the noise."""
    return bool(counts) and max(map(np.max, counts)) < _CLEAR * _deviation(plan)


def _deviation(plan: Plan) -> float:
    """Of the noise in the federation's total."""
    assert plan.schema_noise
    return plan.schema_noise * sum(_variance(plan, n) for n in plan.trainers.values()) ** 0.5


def _variance(plan: Plan, clients: int) -> float:
    """A node's noise in units of the calibrated variance. Under dp=record each client adds it."""
    return clients if plan.settings.dp.name == "record" else plan.noise_share
