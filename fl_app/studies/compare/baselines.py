"""What the networks are held against: trivial guesses, and a strong scikit-learn model."""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.feature_extraction.text import TfidfTransformer
from sklearn.linear_model import LogisticRegression

from fl_app.data.splits import Split
from fl_app.protocol.metrics import merit
from fl_app.randomness import generator, mix, uniform
from fl_app.server.alone import PATIENCE
from fl_app.studies.compare.entries import Entry
from fl_app.studies.compare.setup import Setup
from fl_app.studies.compare.trial import Logits, Trial
from fl_app.tasks.journey import Journey
from fl_app.tasks.spam import PADDING, Spam

_MAX_CELLS = 30_000_000  # of the table that scikit-learn gets, which it holds as float64
_MAX_BOOSTED_CLASSES = 32  # boosting grows a tree per class at every step
_PAIR_BUCKETS = 2**15


def baselines(setup: Setup) -> list[Entry]:
    trial = Trial.of(setup)
    entries = [_guess(trial, "majority", np.zeros(len(trial.labels), np.int64))]
    if isinstance(trial.population.task, Journey):
        current = trial.population.rows["HISTORY"][:, 0]
        entries.append(_guess(trial, "successor", np.unique(current, return_inverse=True)[1]))
        entries.append(_chance(trial))
    if len(np.unique(trial.labels[trial.rows(Split.TRAIN)])) > 1:
        method, logits = _strong(trial)
        entries.append(trial.enter("scikit_learn", logits, trial.margin(logits), method=method))
    return entries


def _guess(trial: Trial, arm: str, groups: np.ndarray) -> Entry:
    """Each row is given the class shares among the training rows of its group."""
    train, classes = trial.rows(Split.TRAIN), len(trial.schema.classes)
    counts = np.zeros((groups.max() + 1, classes))
    np.add.at(counts, (groups[train], trial.labels[train]), 1)
    table = np.log(counts + (counts.sum(0) + 1) / (len(train) + classes))

    def logits(rows: np.ndarray) -> np.ndarray:
        return table[groups[rows]]

    scores = trial.score(logits, trial.rows(Split.VALIDATION)).metrics()
    return trial.enter(arm, logits, 0.0, history=[{f"validation_{n}": scores[n] for n in scores}])


def _chance(trial: Trial) -> Entry:
    classes, seed = np.arange(len(trial.schema.classes)), trial.settings.seed
    return trial.enter("chance", lambda rows: 1e-3 * uniform(mix(seed, rows[:, None], classes)), 0)


def _strong(trial: Trial) -> tuple[str, Logits]:
    inputs, labels, settings = trial.examples.inputs, trial.labels, trial.settings
    train, validation = trial.rows(Split.TRAIN), trial.rows(Split.VALIDATION)
    most, sampled = _MAX_CELLS // inputs[train[:1]].size, ""
    if len(train) > most:
        rng = generator(settings.seed, "scikit-learn")
        train, validation = rng.permutation(train)[:most], rng.permutation(validation)[:most]
        sampled = f", from a sample of {most:,} rows"

    def table(rows: np.ndarray) -> Any:
        return inputs[rows].reshape(len(rows), -1)

    text = isinstance(trial.population.task, Spam)
    if not text and len(trial.schema.classes) <= _MAX_BOOSTED_CLASSES:
        known = validation[np.isin(labels[validation], labels[train])]
        trees = HistGradientBoostingClassifier(
            max_iter=500,
            max_leaf_nodes=15,
            l2_regularization=1.0,
            early_stopping=bool(len(known)),
            n_iter_no_change=PATIENCE,
            tol=1e-4,
            random_state=settings.seed,
        )
        held = {"X_val": table(known), "y_val": labels[known]} if len(known) else {}
        trees.fit(table(train), labels[train], **held)
        return "gradient-boosted trees" + sampled, _logits(trial, trees, table)

    features = _tf_idf(trial, train) if text else table
    matrix = features(train)
    fitted = [
        _logits(trial, LogisticRegression(C=c, max_iter=500).fit(matrix, labels[train]), features)
        for c in ((3, 30, 300) if text else (1,))
    ]
    best = max(fitted, key=lambda f: merit(trial.score(f, validation).metrics(), settings.select))
    return "logistic regression" + " on TF-IDF of words and word pairs" * text + sampled, best


def _tf_idf(trial: Trial, train: np.ndarray) -> Callable[[np.ndarray], Any]:
    words = trial.population.task.features(trial.schema)

    def counts(rows: np.ndarray) -> sparse.csr_matrix:
        ids = trial.examples.inputs[rows]
        pairs = words + (mix(ids[:, :-1], ids[:, 1:]) % _PAIR_BUCKETS).astype(np.int64)
        real = np.hstack([ids, ids[:, 1:]]) != PADDING
        cells = real.nonzero()[0], np.hstack([ids, pairs])[real]
        return sparse.csr_matrix((np.ones(real.sum()), cells), (len(rows), words + _PAIR_BUCKETS))

    weighting = TfidfTransformer(sublinear_tf=True).fit(counts(train))
    return lambda rows: weighting.transform(counts(rows))


def _logits(trial: Trial, model: Any, features: Callable[[np.ndarray], Any]) -> Logits:
    def logits(rows: np.ndarray) -> np.ndarray:
        shares = np.zeros((len(rows), len(trial.schema.classes)))
        blocks = np.array_split(rows, 1 + len(rows) // 2**14)
        shares[:, model.classes_] = np.vstack([model.predict_proba(features(b)) for b in blocks])
        return np.log(shares + 1e-12)

    return logits
