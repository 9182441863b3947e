"""Whether a row or a case was trained on, as told by the final model.

One attack takes a low loss for membership (Yeom et al., CSF 2018). Two ask how much better the
model knows a row than reference models do: in log-odds (after Carlini et al., Membership Inference
Attacks From First Principles, IEEE S&P 2022) and in likelihood (after Zarifzadeh et al., Low-Cost
High-Power Membership Inference Attacks, ICML 2024).
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.special import log_expit, logsumexp
from sklearn.metrics import auc, roc_curve

from fl_app.data.splits import Split
from fl_app.errors import UserError
from fl_app.inference.saved_model import Model
from fl_app.tasks.population import Population
from fl_app.tasks.task import Rows

FALSE_POSITIVES = 0.01
_MOST_ROWS = 200_000  # of each part; more would sharpen no metric that the report shows


def memberships(
    model: Model, references: Sequence[Model], population: Population
) -> list[dict[str, Any]]:
    """How well each attack tells training rows from test rows, the highest AUC first.

    The references were trained on random halves of the data, which say nothing of the true split.
    """
    members, others = (_without_repeats(population, part) for part in (Split.TRAIN, Split.TEST))
    if not (len(members) and len(others)):
        raise UserError("The data is too small for an audit: it has no training or no test row.")
    rows = population.rows.take(np.concatenate([members, others]))
    trained_on = np.arange(len(rows)) < len(members)
    own = _log_odds(model, rows)
    usual = np.array([_log_odds(reference, rows) for reference in references])
    likelihood = logsumexp(log_expit(usual), axis=0, b=1 / len(references))

    units = np.arange(len(rows)) if rows.cases is None else rows.cases
    _, firsts, unit, sizes = np.unique(
        units, return_index=True, return_inverse=True, return_counts=True
    )
    scores = {
        "loss": np.bincount(unit, log_expit(own)) / sizes,
        "odds ratio": np.bincount(unit, own - usual.mean(axis=0)),
        "likelihood ratio": np.bincount(unit, log_expit(own) - likelihood),
    }
    attacks = [{"attack": name} | _metrics(trained_on[firsts], scores[name]) for name in scores]
    return sorted(attacks, key=lambda attack: -attack["auc"])


def _without_repeats(population: Population, part: Split) -> np.ndarray:
    """A part's rows without repeats, which would count one success several times."""
    span = population.span(part)
    if population.rows.cases is None:
        _, firsts = np.unique(population.rows.keys[span], return_index=True)
        span = span[firsts]
    return span[:_MOST_ROWS]


def _log_odds(model: Model, rows: Rows) -> np.ndarray:
    """(N,) the log-odds of each row's true class."""
    every = np.arange(len(rows))
    logits = model.logits(rows)
    labels = model.task.targets(rows, model.spec.agreed)
    true = logits[every, labels].astype(np.float64)
    logits[every, labels] = -np.inf
    return true - logsumexp(logits, axis=1)


def _metrics(trained_on: np.ndarray, scores: np.ndarray) -> dict[str, Any]:
    false, true, _ = roc_curve(trained_on, scores)
    members = int(trained_on.sum())
    others = len(trained_on) - members
    return {
        "auc": float(auc(false, true)),
        # The deviation of a blind attack's AUC, by Mann and Whitney.
        "chance_deviation": ((members + others + 1) / (12 * members * others)) ** 0.5,
        "tpr_at_1_percent_fpr": float(np.interp(FALSE_POSITIVES, false, true)),
        "members": members,
        "non_members": others,
    }
