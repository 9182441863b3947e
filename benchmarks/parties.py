"""What a party gets on its own test rows, beside what LightGBM or TF-IDF makes of its rows."""

import os
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.measuring import note, show
from fl_app.data.cells import Kind
from fl_app.data.columns import column_key
from fl_app.data.splits import Split
from fl_app.inference.evaluation import Evaluation
from fl_app.server import one_party
from fl_app.studies.compare import scikit_learn
from fl_app.studies.compare.setup import Setup
from fl_app.studies.compare.trial import OWN
from fl_app.studies.compare.workers import side_by_side
from fl_app.targets.metrics import LABELS
from fl_app.tasks.population import Population
from fl_app.tasks.task import Schema

SEEDS = 3
_CARDS = "data.label=fraud data.time=ts data.entity=card data.amount=amount"
# By name: the file in FL_APP_DATA_DIR, its settings, and the metric.
DATA = {
    "sparkov": (
        "transactions/sparkov",
        f"{_CARDS} data.counterparty=merchant",
        "average_precision",
    ),
    "handbook": (
        "transactions/handbook",
        f"{_CARDS} data.counterparty=terminal data.label_delay=7d",
        "average_precision",
    ),
    "claims": ("fraud_oracle.csv", "data.label=FraudFound_P data.client=RepNumber", "auc"),
    "adult": ("adult.csv.gz", "data.label=income num_clients=5", "auc"),
    "bank": ("bank-additional-full.csv", "data.label=y num_clients=5", "auc"),
    "sms": (None, "dataset=sms num_clients=5", "auc"),
    "reviews": ("film_reviews.parquet", "data.label=label data.text=text num_clients=5", "auc"),
    "banking77": (
        "banking77_train.csv",
        "data.label=category data.text=text num_clients=5",
        "accuracy",
    ),
    "municipalities": ("logs/municipalities", "task=journey", "accuracy"),
}
_ARMS = ("other tool", "local", "deployed", "best")
_HEADER = ["data", "parties", "metric", "LightGBM or TF-IDF alone", "alone", "default deployment"]


def main(scratch: Path, only: list[str]) -> None:
    """`only` names some of the data sets."""
    rows = []
    for name in only or DATA:
        note(name)
        file, settings, metric = DATA[name]
        path = [f"data.path={Path(os.environ['FL_APP_DATA_DIR'], file)}"] if file else []
        setup = Setup.of([*path, f"seeds={SEEDS}", *settings.split(), f"output={scratch / name}"])
        jobs = [(f"{__name__}:measure", setup.seeded(seed)) for seed in setup.seeds]
        found = pd.concat(side_by_side(jobs, here=False))
        by_party = found.pivot_table(metric, "client", "arm").reindex(columns=_ARMS)
        means = by_party.mean()
        worst = (by_party["deployed"] - by_party[means[:2].idxmax()]).min()
        figures = [*(f"{mean:.3f}" for mean in means), f"{worst:+.3f}"]
        rows.append([name, str(len(by_party)), LABELS[metric], *figures])
        note(" ".join(rows[-1]))
    show("On each client's own rows", [*_HEADER, "exact sums", "least gain of a party"], rows)


def measure(setup: Setup) -> pd.DataFrame:
    """One seed: a row for each party and arm, with its metrics on that party's test rows."""
    from fl_app.studies.compare.arms import federation

    rows = [
        {"arm": entry.arm} | metrics
        for entry in federation(setup)
        for metrics in entry.metrics
        if metrics["scored_on"] == OWN and not metrics["resampled"]
    ]
    population = setup.population
    for client in setup.alone:
        party = population.only(range(client, client + 1))
        rows.append({"arm": "other tool", "client": client} | _other_tool(setup, party))
    return pd.DataFrame(rows)


def _other_tool(setup: Setup, party: Population) -> dict[str, float | None]:
    """Its test metrics, from the party's own training and validation rows."""
    schema = one_party.own_schema(setup.plain, party, setup.classes)
    assert schema
    test = party.span(Split.TEST)
    if party.dataset.roles.text:
        logits = scikit_learn.fit(party, schema, setup.plain.seed).logits(test)
    else:
        logits = _lightgbm(party, schema, setup.plain.seed)
    return Evaluation.of(party.task, schema, party.rows.take(test), logits).metrics(0.0)


def _lightgbm(party: Population, schema: Schema, seed: int) -> np.ndarray:
    """(test rows, classes) logits, at a rate of 0.05 and with early stopping."""
    import lightgbm

    features, labels = _features(party, schema), party.task.targets(party.rows, schema)
    train, validation, test = map(party.span, Split)
    classes = len(schema.classes)
    options = {"learning_rate": 0.05, "lambda_l2": 1.0, "early_stopping_rounds": 30, "seed": seed}
    options |= {"objective": "multiclass", "num_class": classes} if classes > 2 else {}
    data = lightgbm.Dataset(features.iloc[train], labels[train])
    booster = lightgbm.train(
        {"objective": "binary", "verbose": -1, "num_threads": 1} | options,
        data,
        num_boost_round=2000,
        valid_sets=[data.create_valid(features.iloc[validation], labels[validation])],
    )
    scores = booster.predict(features.iloc[test], raw_score=True, num_threads=1)
    return scores if classes > 2 else np.column_stack([np.zeros_like(scores), scores])


def _features(party: Population, schema: Schema) -> pd.DataFrame:
    """A table's cells, with its history and its categories as such, or else the model's input."""
    rows = party.rows
    if party.task.has_cases:
        return pd.DataFrame(party.examples(schema).inputs[np.arange(len(rows))])
    columns = {}
    for place, name in enumerate(rows.columns):
        cells = rows[column_key(name)]
        values = pd.Series(np.where(cells["kind"] == Kind.BLANK, np.nan, cells["value"]))
        is_category = (cells["kind"] == Kind.TEXT).any()
        columns[place] = values.astype("category") if is_category else values
    return pd.DataFrame(columns)
