"""What a practitioner would train on the pooled rows, with scikit-learn alone."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from scipy import optimize, sparse, special
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.feature_extraction.text import CountVectorizer, HashingVectorizer, TfidfTransformer
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.svm import LinearSVC

from fl_app.data.cells import Kind
from fl_app.data.columns import column_key
from fl_app.data.splits import Split
from fl_app.randomness import generator, hash_texts
from fl_app.tasks.population import Population, remember
from fl_app.tasks.task import Schema

_MAX_CELLS = 30_000_000  # of the table that scikit-learn gets, which it holds as float64
_MAX_BOOSTED_CLASSES = 32  # boosting grows a tree per class at every step
_ROWS_AT_ONCE = 2**14
_NEVER = -30.0  # the logit of a class that no training row has
_WORD = r"(?u)\w+|[^\w\s]"


@dataclass(frozen=True)
class Fitted:
    """A model, in words and as a function from row numbers (n,) to logits (n, classes)."""

    method: str
    logits: Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class _Problem:
    labels: np.ndarray  # (N,)
    weights: np.ndarray  # (N,) with a mean of 1
    classes: int
    train: np.ndarray  # row numbers
    validation: np.ndarray
    seed: int

    def with_known_classes(self) -> Self:
        """Without the validation rows of a class that no training row has."""
        is_known = np.isin(self.labels[self.validation], self.labels[self.train])
        return replace(self, validation=self.validation[is_known])

    def held_out(self, table: Callable[[np.ndarray], np.ndarray]) -> dict[str, np.ndarray]:
        """The arguments with which boosting stops early."""
        rows = self.validation
        return {
            "X_val": table(rows),
            "y_val": self.labels[rows],
            "sample_weight_val": self.weights[rows],
        }

    def widened(self, logits: np.ndarray) -> np.ndarray:
        """(n, classes) from the logits of only those classes that the training rows have."""
        wide = np.full((len(logits), self.classes), _NEVER)
        wide[:, np.unique(self.labels[self.train])] = logits
        return wide


def fit(population: Population, schema: Schema, seed: int) -> Fitted:
    """`schema` is the task's own, of the pooled rows."""
    labels = population.task.targets(population.rows, schema)
    train = population.span(Split.TRAIN)
    validation = population.span(Split.VALIDATION)
    weights = population.weights(np.arange(len(labels)))
    problem = _Problem(
        labels, weights / weights.mean(), schema.target.width, train, validation, seed
    )
    if population.task.has_texts:
        return _fit_texts(population, problem.with_known_classes())

    inputs = population.examples(schema).inputs

    def table(rows: np.ndarray) -> np.ndarray:
        batch = inputs[rows]
        return batch.toarray() if sparse.issparse(batch) else batch.reshape(len(rows), -1)  # type: ignore[attr-defined]

    most = _MAX_CELLS // table(train[:1]).size
    remark = ""
    if len(train) > most:
        random = generator(seed, "scikit-learn")
        train = random.permutation(train)[:most]
        validation = random.permutation(validation)[:most]
        problem = replace(problem, train=train, validation=validation)
        remark = f", from a sample of {most:,} rows"
    if schema.quantity:
        fitted = _fit_quantity(table, problem)
    else:
        fitted = _fit_table(table, problem.with_known_classes())
    return Fitted(fitted.method + remark, fitted.logits)


def _fit_table(table: Callable[[np.ndarray], np.ndarray], problem: _Problem) -> Fitted:
    labels, train, validation = problem.labels, problem.train, problem.validation
    held_out = {}
    if problem.classes > _MAX_BOOSTED_CLASSES:
        method = "logistic regression"
        model = LogisticRegression(max_iter=500)
    else:
        method = "gradient-boosted trees"
        model = HistGradientBoostingClassifier(
            learning_rate=0.05 if problem.classes == 2 else 0.1,
            max_iter=1000,
            max_features=0.5,
            l2_regularization=1.0,
            early_stopping=bool(len(validation)),
            n_iter_no_change=20 if problem.classes == 2 else 10,
            tol=1e-4,
            random_state=problem.seed,
        )
        if len(validation):
            held_out = problem.held_out(table)
    model.fit(table(train), labels[train], sample_weight=problem.weights[train], **held_out)

    def logits(rows: np.ndarray) -> np.ndarray:
        blocks = np.array_split(rows, 1 + len(rows) // _ROWS_AT_ONCE)
        shares = np.vstack([model.predict_proba(table(block)) for block in blocks])
        return problem.widened(np.log(shares + 1e-12))

    return Fitted(method, logits)


def _fit_quantity(table: Callable[[np.ndarray], np.ndarray], problem: _Problem) -> Fitted:
    labels, train = problem.labels, problem.train
    model = HistGradientBoostingRegressor(
        learning_rate=0.05,
        max_iter=1000,
        max_features=0.5,
        early_stopping=True,
        n_iter_no_change=20,
        random_state=problem.seed,
    )
    held_out = problem.held_out(table)
    model.fit(table(train), labels[train], sample_weight=problem.weights[train], **held_out)

    def logits(rows: np.ndarray) -> np.ndarray:
        blocks = np.array_split(rows, 1 + len(rows) // _ROWS_AT_ONCE)
        return np.concatenate([model.predict(table(block)) for block in blocks])[:, None]

    return Fitted("gradient-boosted trees", logits)


def _fit_texts(population: Population, problem: _Problem) -> Fitted:
    """A linear SVM on TF-IDF, whose scores are scaled to logits on the validation rows."""
    # Counting is the slow part, and is the same in every seed.
    texts = population.rows.inputs["text"]
    counts = remember("n-grams", hash_texts(texts).tobytes(), lambda: _count_ngrams(texts))
    places = population.rows.picked
    assert places is not None
    parts = [_tf_idf(part[places], problem.train) for part in counts]
    columns = [population.rows[column_key(name)] for name in population.rows.columns]
    parts += [_column_features(cells, problem.train) for cells in columns]
    matrix = sparse.hstack(parts, "csr")
    model = LinearSVC(random_state=problem.seed, tol=1e-2)
    train = problem.train
    model.fit(matrix[train], problem.labels[train], sample_weight=problem.weights[train])

    def scores(rows: np.ndarray) -> np.ndarray:
        decisions = model.decision_function(matrix[rows])
        return decisions if decisions.ndim == 2 else np.column_stack([0 * decisions, decisions])

    scale = 1.0
    if len(problem.validation):
        truth = np.searchsorted(model.classes_, problem.labels[problem.validation])
        scale = _best_scale(scores(problem.validation), truth, problem.weights[problem.validation])
    method = "a linear SVM on TF-IDF of words, word pairs and character n-grams"
    return Fitted(method, lambda rows: problem.widened(scale * scores(rows)))


def _column_features(cells: np.ndarray, train: np.ndarray) -> Any:
    """Sparse (N, features): a standardised number, and indicators for blanks and each word."""
    is_quantity = np.isin(cells["kind"], [Kind.NUMBER, Kind.DATE])
    numbers = np.where(is_quantity, cells["value"], np.nan)[:, None]
    words = np.where(is_quantity, -1, cells["value"])[:, None]
    indicators = OneHotEncoder(handle_unknown="ignore").fit(words[train]).transform(words)
    if not is_quantity[train].any():
        return indicators
    scaled = np.nan_to_num(StandardScaler().fit(numbers[train]).transform(numbers))
    return sparse.hstack([sparse.csr_array(scaled), indicators])


def _count_ngrams(texts: np.ndarray) -> tuple[Any, Any]:
    """Sparse counts (N, n-grams) of words and word pairs, and of characters within words."""
    padded = [f"{text} ." for text in texts]  # scikit-learn refuses texts that are all empty
    words = HashingVectorizer(
        ngram_range=(1, 2),
        token_pattern=_WORD,
        n_features=2**22,
        norm=None,
        alternate_sign=False,
        dtype=np.float32,
    )
    # A word's character n-grams are the same wherever it stands, so each is taken apart once.
    tokens = CountVectorizer(token_pattern=r"\S+", dtype=np.float32)
    token_counts = tokens.fit_transform(padded)
    characters = CountVectorizer(analyzer="char_wb", ngram_range=(2, 5), dtype=np.float32)
    by_token = characters.fit_transform(tokens.get_feature_names_out())
    return words.fit_transform(padded), token_counts @ by_token


def _tf_idf(counts: Any, train: np.ndarray) -> Any:
    """Of the n-grams that two training texts have."""
    texts_with = counts[train].getnnz(axis=0)
    kept = counts[:, texts_with >= min(2, texts_with.max())]
    return TfidfTransformer(sublinear_tf=True).fit(kept[train]).transform(kept)


def _best_scale(scores: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> float:
    """The factor that gives scores (n, classes) their lowest cross-entropy."""

    def loss(scale: float) -> float:
        logs = special.log_softmax(scale * scores, axis=1)[np.arange(len(labels)), labels]
        return -weights @ logs

    return optimize.minimize_scalar(loss, bounds=(0.1, 10), method="bounded").x
