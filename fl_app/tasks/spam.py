"""The text task: one label per text."""

from collections.abc import Iterator
from typing import Annotated, Any

import numpy as np
import pandas as pd
from pydantic import Field
from pydantic.dataclasses import dataclass

from fl_app.config.settings import Count, Data
from fl_app.data.values import texts
from fl_app.errors import UserError
from fl_app.log import log
from fl_app.randomness import hash_bytes
from fl_app.tasks.encoders.words import hashed_texts, lengths, padded
from fl_app.tasks.examples import Inputs
from fl_app.tasks.task import Rows, Schema, Task, column, labels_of

PADDING, UNKNOWN, FIRST_WORD = 0, 1, 2
# Time grows with the words read, so the parties take the first of these that holds most texts.
LENGTHS = (48, 96, 192, 384, 768)
_WHOLE = 0.75
_SAMPLE = 300


@dataclass(frozen=True)
class Spam(Task):
    max_words: Annotated[int, Field(ge=1, le=4096)] | None
    buckets: Annotated[int, Field(ge=2, le=2**24)]
    max_vocabulary: Count

    @property
    def steps(self) -> int:
        """The texts' lengths are counted, unless `max_words` settles them, and then the words."""
        return 1 if self.max_words else 2

    def roles(self, frame: pd.DataFrame, data: Data, where: str) -> Data:
        label = column(frame, data, "label", where).name
        sample = frame[:: len(frame) // _SAMPLE + 1]
        if not data.text:
            data = data.but(text=_wordiest(sample.drop(columns=label), where))
        text = column(sample, data, "text", where)
        if text.name == label:
            raise UserError("data.text and data.label name the same column.")
        most = self.max_words or LENGTHS[-1]
        whole = np.mean(lengths(hashed_texts(texts(text), most + 1)) <= most)
        if whole < _WHOLE:
            log.warning(
                "%s: %.0f%% of the texts go on after %d words; raise task.max_words to read on.",
                *(where, 100 * (1 - whole), most),
            )
        return data

    def rows(self, frame: pd.DataFrame, data: Data, where: str) -> Rows:
        most = max(self.max_words or 0, LENGTHS[-1])
        hashed = hashed_texts(texts(column(frame, data, "text", where)), most)
        labels = labels_of(frame, data, where)
        return Rows({"words": hashed}, labels, hash_bytes(hashed), np.arange(len(frame)))

    def sizes(self, schema: Schema, step: int) -> list[int]:
        return [len(LENGTHS) if step < self.steps - 1 else self.buckets]

    def cells(self, rows: Rows, schema: Schema, step: int) -> Iterator[np.ndarray]:
        if step < self.steps - 1:
            yield np.searchsorted(LENGTHS[:-1], lengths(rows["words"]))
        else:
            hashes = self.hashes(rows, schema)
            yield np.where(hashes == 0, -1, (hashes % self.buckets).astype(np.int32))

    def agree(
        self, schema: Schema, step: int, counts: list[np.ndarray], min_count: float
    ) -> dict[str, Any]:
        if step < self.steps - 1:
            return {"length": LENGTHS[np.argmax(counts[0].cumsum() >= _WHOLE * counts[0].sum())]}
        common = np.flatnonzero((counts[0] > 0) & (counts[0] >= min_count))
        kept = common[np.argsort(-counts[0][common], kind="stable")[: self.max_vocabulary]]
        return {"length": self._length(schema), "vocabulary": np.sort(kept).tolist()}

    def hashes(self, rows: Rows, schema: Schema) -> np.ndarray:
        """(N, length): the words that the model reads."""
        return padded(rows["words"], self._length(schema))

    def features(self, schema: Schema) -> int:
        return FIRST_WORD + len(schema.encoder["vocabulary"])

    def encode(self, rows: Rows, schema: Schema) -> Inputs:
        return self._ids(rows, schema)

    def unseen(self, rows: Rows, schema: Schema) -> tuple[int, int]:
        ids = self._ids(rows, schema)
        return int((ids == UNKNOWN).sum()), int((ids != PADDING).sum())

    def _length(self, schema: Schema) -> int:
        return self.max_words or schema.encoder["length"]

    def _ids(self, rows: Rows, schema: Schema) -> np.ndarray:
        lookup = np.full(self.buckets, UNKNOWN, np.int32)
        lookup[schema.encoder["vocabulary"]] = np.arange(FIRST_WORD, self.features(schema))
        hashes = self.hashes(rows, schema)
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
