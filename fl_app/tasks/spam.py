"""The text task: one label per text."""

from collections.abc import Iterator
from typing import Annotated, Any

import numpy as np
import pandas as pd
from pydantic import Field
from pydantic.dataclasses import dataclass

from fl_app.data.values import texts
from fl_app.errors import UserError
from fl_app.log import log
from fl_app.randomness import mix
from fl_app.settings import Count, Data
from fl_app.tasks.examples import Inputs
from fl_app.tasks.task import Rows, Schema, Task, column, labels_of
from fl_app.tasks.words import hashed_texts

PADDING, UNKNOWN, FIRST_WORD = 0, 1, 2
_SAMPLE = 300


@dataclass(frozen=True)
class Spam(Task):
    max_words: Annotated[int, Field(ge=1, le=4096)]
    buckets: Annotated[int, Field(ge=2, le=2**24)]
    max_vocabulary: Count

    def roles(self, frame: pd.DataFrame, data: Data, where: str) -> Data:
        label = column(frame, data, "label", where).name
        sample = frame[:: len(frame) // _SAMPLE + 1]
        if not data.text:
            data = data.but(text=_wordiest(sample.drop(columns=label), where))
        text = column(sample, data, "text", where)
        if text.name == label:
            raise UserError("data.text and data.label name the same column.")
        longer = hashed_texts(texts(text), self.max_words + 1)[:, -1] != 0
        if longer.mean() > 0.25:
            log.warning(
                "%s: %.0f%% of the texts go on after task.max_words=%d; raise it to read on.",
                *(where, 100 * longer.mean(), self.max_words),
            )
        return data

    def rows(self, frame: pd.DataFrame, data: Data, where: str) -> Rows:
        hashes = hashed_texts(texts(column(frame, data, "text", where)), self.max_words)
        keys = mix(hashes @ mix(np.arange(self.max_words)))
        return Rows({"words": hashes}, labels_of(frame, data, where), keys, np.arange(len(frame)))

    def sizes(self, schema: Schema, step: int) -> list[int]:
        return [self.buckets]

    def cells(self, rows: Rows, schema: Schema, step: int) -> Iterator[np.ndarray]:
        hashes = rows["words"]
        yield np.where(hashes == 0, -1, (hashes % self.buckets).astype(np.int32))

    def agree(
        self, schema: Schema, step: int, counts: list[np.ndarray], min_count: float
    ) -> dict[str, Any]:
        common = np.flatnonzero((counts[0] > 0) & (counts[0] >= min_count))
        kept = common[np.argsort(-counts[0][common], kind="stable")[: self.max_vocabulary]]
        return {"vocabulary": np.sort(kept).tolist()}

    def features(self, schema: Schema) -> int:
        return FIRST_WORD + len(schema.encoder["vocabulary"])

    def encode(self, rows: Rows, schema: Schema) -> Inputs:
        return self._ids(rows, schema)

    def unseen(self, rows: Rows, schema: Schema) -> tuple[int, int]:
        ids = self._ids(rows, schema)
        return int((ids == UNKNOWN).sum()), int((ids != PADDING).sum())

    def _ids(self, rows: Rows, schema: Schema) -> np.ndarray:
        lookup = np.full(self.buckets, UNKNOWN, np.int32)
        lookup[schema.encoder["vocabulary"]] = np.arange(FIRST_WORD, self.features(schema))
        hashes = rows["words"]
        ids = lookup[hashes % self.buckets] * (hashes != 0)
        ids[ids[:, 0] == PADDING, 0] = UNKNOWN  # the model needs one word even of an empty text
        return ids


def _wordiest(frame: pd.DataFrame, where: str) -> str:
    if frame.columns.empty:
        raise UserError(f"{where} has only the label column, and no text.")
    name = frame.apply(lambda cells: texts(cells).str.count(r"\p{L}").sum()).idxmax()
    if len(frame.columns) > 1:
        log.info('Reading the text from "%s"; data.text chooses another.', name)
    return name
