"""Texts as sequences of word numbers, which the GRU reads."""

from collections.abc import Iterator
from typing import Annotated, Any

import numpy as np
from pydantic import Field
from pydantic.dataclasses import dataclass

from fl_app.config.settings import Count
from fl_app.log import log
from fl_app.tasks.encoders.encoder import Encoder, Schema
from fl_app.tasks.encoders.words import lengths, padded
from fl_app.tasks.examples import Inputs
from fl_app.tasks.rows import Rows

PADDING, UNKNOWN, FIRST_WORD = 0, 1, 2
# Time grows with the words read, so the parties take the first of these that holds most texts.
LENGTHS = (48, 96, 192, 384, 768)
MAX_BUCKETS = 2**24
_MOST_TEXTS = 0.75


@dataclass(frozen=True)
class WordEncoder(Encoder):
    """The parties count their texts' lengths, unless `max_words` is given, and then their words.

    Words are counted by hash bucket, once for each row, and the vocabulary is a list of buckets.
    """

    max_words: Annotated[int, Field(ge=1, le=4096)] | None
    buckets: Annotated[int, Field(ge=2, le=MAX_BUCKETS)]
    max_vocabulary: Count

    @property
    def steps(self) -> int:
        return 1 if self.max_words else 2

    @property
    def stored_words(self) -> int:
        """How many words of each text `rows["words"]` holds."""
        return max(self.max_words or 0, LENGTHS[-1])

    def sizes(self, schema: Schema, step: int) -> list[int]:
        return [len(LENGTHS) if self._counts_lengths(step) else self.buckets]

    def cells(self, rows: Rows, schema: Schema, step: int) -> Iterator[np.ndarray]:
        if self._counts_lengths(step):
            yield np.searchsorted(LENGTHS[:-1], lengths(rows["words"]))
            return
        self._warn_of_long_texts(rows)
        hashes = self.hashes(rows, schema)
        buckets = np.where(hashes == 0, -1, (hashes % self.buckets).astype(np.int32))
        # A name that one text repeats must not pass for a common word.
        buckets.sort(axis=1)
        is_repeat = np.diff(buckets, axis=1, prepend=-1) == 0
        yield np.where(is_repeat, -1, buckets)

    def agree(
        self, schema: Schema, step: int, counts: list[np.ndarray], min_count: float
    ) -> dict[str, Any]:
        [histogram] = counts
        if self._counts_lengths(step):
            holds_most = histogram.cumsum() >= _MOST_TEXTS * histogram.sum()
            return {"length": LENGTHS[holds_most.argmax()]}
        vocabulary = commonest(histogram, min_count, self.max_vocabulary)
        return {"length": self._length(schema), "vocabulary": vocabulary.tolist()}

    def features(self, schema: Schema) -> int:
        return FIRST_WORD + len(schema.encoder["vocabulary"])

    def encode(self, rows: Rows, schema: Schema) -> Inputs:
        return self._ids(rows, schema)

    def unseen(self, rows: Rows, schema: Schema) -> tuple[int, int]:
        ids = self._ids(rows, schema)
        return int((ids == UNKNOWN).sum()), int((ids != PADDING).sum())

    def hashes(self, rows: Rows, schema: Schema) -> np.ndarray:
        """(N, length): the words that the model reads."""
        return padded(rows["words"], self._length(schema))

    def _counts_lengths(self, step: int) -> bool:
        return step == 0 and not self.max_words

    def _length(self, schema: Schema) -> int:
        return self.max_words or schema.encoder["length"]

    def _ids(self, rows: Rows, schema: Schema) -> np.ndarray:
        """(N, length): each word's place in the vocabulary."""
        lookup = np.full(self.buckets, UNKNOWN, np.int32)
        lookup[schema.encoder["vocabulary"]] = np.arange(FIRST_WORD, self.features(schema))
        hashes = self.hashes(rows, schema)
        ids = lookup[hashes % self.buckets]
        ids[hashes == 0] = PADDING
        ids[ids[:, 0] == PADDING, 0] = UNKNOWN  # the model needs one word even of an empty text
        return ids

    def _warn_of_long_texts(self, rows: Rows) -> None:
        limit = self.max_words or LENGTHS[-1]
        words = lengths(rows["words"])
        is_cut = (words > limit) | (words == self.stored_words)
        if is_cut.sum() > (1 - _MOST_TEXTS) * len(rows):
            log.warning(
                "Many texts go on after %d words; raise task.max_words to read on, or choose "
                "model=linear, which reads whole texts.",
                limit,
            )


def commonest(counts: np.ndarray, min_count: float, limit: int) -> np.ndarray:
    """The ascending places of the `limit` largest counts, of those that reach `min_count`."""
    common = np.flatnonzero((counts > 0) & (counts >= min_count))
    largest_first = np.argsort(-counts[common], kind="stable")
    return np.sort(common[largest_first[:limit]])
