"""A linear model's input for a text and the columns beside it, which `data.columns` names."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse

from fl_app.jobs.text.ngrams import NgramEncoder
from fl_app.tasks.encoders.encoder import Schema
from fl_app.tasks.rows import Features, Rows
from fl_app.tasks.table_task import Table

TABLE = Table(bins=2**15)
# About the norm of all the columns' features together, beside the text's 1. They are dense, so more
# would make the private model's steps unstable.
_COLUMN_NORM = 0.25


def column_scale(schema: Schema) -> float:
    """The factor on the table's features."""
    return _COLUMN_NORM / len(schema.columns) ** 0.5


@dataclass(frozen=True)
class TextAndColumns(NgramEncoder):
    """The n-grams' features, and then any columns' as a table task encodes them.

    The columns take both of the table's steps. The n-grams are counted first in the second.
    """

    @property
    def steps(self) -> int:
        return TABLE.steps

    def sizes(self, schema: Schema, step: int) -> list[int]:
        of_text = super().sizes(schema, 0) if step else []
        return of_text + TABLE.sizes(schema, step)

    def cells(self, rows: Rows, schema: Schema, step: int) -> Iterator[Any]:
        if step:
            yield from super().cells(rows, schema, 0)
        if schema.columns:
            yield from TABLE.cells(rows, schema, step)

    def agree(
        self, schema: Schema, step: int, counts: list[np.ndarray], min_count: float
    ) -> dict[str, Any]:
        first = len(counts) - len(schema.columns)
        of_text = super().agree(schema, 0, counts[:first], min_count) if step else {}
        if not schema.columns:
            return of_text
        return of_text | TABLE.agree(schema, step, counts[first:], min_count)

    def counts_again(self, schema: Schema) -> bool:
        return TABLE.counts_again(schema)

    def extended(self, earlier: Schema, fresh: Schema) -> Schema:
        """The columns keep their features."""
        if earlier.columns:
            fresh = fresh.but(encoder=fresh.encoder | {"columns": earlier.encoder["columns"]})
        return super().extended(earlier, fresh)

    def places_of(self, earlier: Schema, schema: Schema) -> np.ndarray:
        of_columns = super().features(schema) + np.arange(TABLE.features(schema))
        return np.append(super().places_of(earlier, schema), of_columns)

    def features(self, schema: Schema) -> int:
        return super().features(schema) + TABLE.features(schema)

    def encode(self, rows: Rows, schema: Schema) -> sparse.csr_array:
        of_text = super().encode(rows, schema)
        if not schema.columns:
            return of_text
        of_columns = _as_sparse(TABLE.features_of(rows, schema)) * np.float32(column_scale(schema))
        return sparse.hstack([of_text, of_columns], format="csr")

    def unseen(self, rows: Rows, schema: Schema) -> tuple[int, int]:
        unseen, total = np.add(super().unseen(rows, schema), TABLE.unseen(rows, schema)).tolist()
        return unseen, total

    def recognised(self, rows: Rows, schema: Schema) -> dict[str, int]:
        return TABLE.recognised(rows, schema)

    def word_contributions(
        self, rows: Rows, schema: Schema, values: sparse.csr_array
    ) -> list[dict[str, float]]:
        """A column's name stands in brackets, as no word does."""
        if not schema.columns:
            return super().word_contributions(rows, schema, values)
        first = super().features(schema)
        of_words = super().word_contributions(rows, schema, values[:, :first])
        sources = np.array(TABLE.sources(schema), object)
        for name in schema.columns:
            own = values[:, first + np.flatnonzero(sources == name)].sum(axis=1)
            for parts, value in zip(of_words, own.tolist(), strict=True):
                parts[f"({name})"] = value
        return of_words


def _as_sparse(features: Features) -> sparse.csr_array:
    """(N, numbers + indicators), without spelling out the indicators that are 0."""
    rows, width = features.numbers.shape
    numbers = np.broadcast_to(np.arange(width, dtype=np.int32), (rows, width))
    indices = np.hstack([numbers, width + features.hot])
    values = np.hstack([features.numbers, np.ones(features.hot.shape, np.float32)])
    kept = indices < width + features.indicators
    starts = np.append(0, kept.sum(axis=1).cumsum()).astype(np.int32)
    shape = rows, width + features.indicators
    return sparse.csr_array((values[kept], indices[kept], starts), shape=shape)
