"""Trying a query on made-up rows, before it may touch a site's own.

A query that fails only if some row exists would tell the server so. On made-up rows it fails
whatever the site holds.
"""

from dataclasses import replace

import numpy as np
import pandas as pd

from fl_app.data.splits import Split
from fl_app.log import log
from fl_app.protocol import wire
from fl_app.protocol.messages import Refusal
from fl_app.protocol.query import Arrays, Query
from fl_app.protocol.shard import Shard
from fl_app.tasks.dataset import Dataset
from fl_app.tasks.encoders.encoder import Encoder, Schema
from fl_app.tasks.population import Population
from fl_app.tasks.rows import Examples, Rows

_WORDS = "made up"
_MOST_NUMBERS = 2**27  # in one answer: a gibibyte


def check_arrays(arrays: Arrays) -> None:
    """Refuse a message whose arrays hold anything but finite numbers."""
    if not all(a.dtype.kind in "biuf" and np.isfinite(a).all() for a in arrays.values()):
        raise Refusal("a query holds something other than finite numbers")


def try_query(query: Query, shard: Shard) -> None:
    """Refuse a query that gives no finite answer of its declared shapes for the run's schema."""
    made_up = shard.cached("made-up rows", lambda: _made_up(shard))
    try:
        shapes = query.shapes(shard.plan)
        if wire.size(shapes) > _MOST_NUMBERS:
            raise ValueError("the answer is too large")
        if hasattr(query, "rate"):  # a sample would mostly leave the few rows out
            query = replace(query, rate=1.0)  # type: ignore[call-arg]
        if not np.isfinite(wire.pack(query.compute(made_up), shapes)).all():
            raise ValueError("the answer is not finite")
    except Refusal:
        raise
    except Exception as error:
        log.error("On made-up rows: %r", error)
        raise Refusal(f"{type(query).__name__} does not fit the run's schema") from None


class _MadeUpPopulation(Population):
    def examples(self, schema: Schema, encoder: Encoder | None = None) -> Examples:
        return self.encoded(schema, encoder)  # which leaves the real rows in the cache


def _made_up(shard: Shard) -> Shard:
    """One row in each split. Of the real rows only the names and types of their arrays are used."""
    real, count = shard.population.rows, len(Split)
    places = np.arange(count)
    agreed = shard.plan.agreed
    classes = agreed.classes if agreed and agreed.classes else ("0", "1")
    rows = Rows(
        inputs={name: _like(values, count) for name, values in real.inputs.items()},
        labels=pd.Categorical.from_codes(places % len(classes), classes),
        keys=places.astype(np.uint64),
        positions=places,
        cases=None if real.cases is None else places,
        columns=real.columns,
    )
    dataset = Dataset(
        rows=rows,
        roles=shard.population.dataset.roles,
        read=count,
        classes=classes,
        clients=None,
        times=np.zeros(count),
        files={_WORDS: slice(0, count)},
    )
    bounds = np.column_stack([places, places + 1])
    population = _MadeUpPopulation(
        shard.population.task, dataset, rows.take(places), bounds, (_WORDS,), artificial=False
    )
    return Shard(shard.name, shard.plan, population, range(1))


def _like(values: np.ndarray, count: int) -> np.ndarray:
    shape = count, *values.shape[1:]
    if values.dtype.kind in "OUT":
        return np.full(shape, _WORDS, values.dtype)
    return np.zeros(shape, values.dtype)
