"""Whole texts as sparse rows of hashed word and character n-grams.

An n-gram is present or absent, it is weighted by its inverse document frequency (IDF), and each
row is scaled to norm 1. Word n-grams fill the first half of the buckets, character n-grams the
second.
"""

import base64
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise, starmap
from typing import Any, NamedTuple, Self

import numpy as np
from scipy import sparse

from fl_app.jobs.text.disguises import Undisguiser, counting_undisguiser, look_alikes
from fl_app.jobs.text.hashing import Characters, Ngrams, written_words
from fl_app.jobs.text.vocabulary import MAX_BUCKETS, commonest
from fl_app.tasks.encoders.column import are_usual
from fl_app.tasks.encoders.encoder import Encoder, Schema
from fl_app.tasks.rows import Rows

_MAX_FEATURES = 100_000
_MAX_WEIGHTS = 2**20  # they travel in every exchange, so many classes get fewer features
_BUCKETS_WITHOUT_VOCABULARY = 2**15
_CHARACTER_WEIGHT = 0.5  # a word has many character n-grams, which would outweigh it
_IDF_STEPS = 16  # the schema holds 16 x IDF in one byte per bucket
_CHARACTERS_AT_ONCE = 2**15  # so that the arrays stay in the processor's cache


class Vocabulary(NamedTuple):
    """The buckets that are features."""

    columns: np.ndarray  # (buckets,) int32: each bucket's feature, or -1
    weights: np.ndarray  # (features,) float32
    # Whether pairs of words are left out, and so are the character n-grams of a long text.
    lean: bool = False


@dataclass(frozen=True)
class NgramEncoder(Encoder):
    """Under DP nothing is counted: there are then fewer buckets, and each has an IDF of 1.

    Every n-gram takes a part of a text's bounded norm, so the vocabulary is then `lean`.
    """

    buckets: int
    counted: bool = True

    attacks_class = "fl_app.jobs.text.word_attacks.WordAttacks"

    def under_dp(self) -> Self:
        return replace(self, counted=False)

    def sizes(self, schema: Schema, step: int) -> list[int]:
        return [self.buckets, 2] if self.counted else []

    def cells(self, rows: Rows, schema: Schema, step: int) -> Iterator[Any]:
        """The buckets that each row fills, and then whether it is blank."""
        if not self.counted:
            return
        every_bucket = Vocabulary(np.arange(self.buckets, dtype=np.int32), np.empty(0))
        texts = counting_undisguiser().all(rows["text"])
        blocks = [_present(block, every_bucket) for block in _blocks(texts)]
        indices, counts = map(np.concatenate, zip(*blocks, strict=True))
        yield _matrix(np.ones(len(indices), bool), indices, counts, self.buckets)
        yield (counts == 0).astype(np.int64)

    def agree(
        self, schema: Schema, step: int, counts: list[np.ndarray], min_count: float
    ) -> dict[str, Any]:
        if not self.counted:
            return {"lean": True} | look_alikes()
        rows_with, rows, blanks = counts[0], counts[1].sum(), counts[1][1:].sum()
        kept = commonest(_without_few_characters(rows_with), min_count, _max_features(schema))
        idf = 1 + np.log((1 + rows) / (1 + rows_with[kept]))
        stored = np.zeros(self.buckets, np.uint8)
        stored[kept] = np.rint(idf * _IDF_STEPS).clip(_IDF_STEPS, 255)
        return {
            "idf": _packed(stored),
            "knows_blanks": are_usual(blanks / max(1, rows), rows),
        } | look_alikes()

    def extended(self, earlier: Schema, fresh: Schema) -> Schema:
        """With the n-grams of both. The earlier ones keep their IDF, on which weights depend."""
        old, new = self._stored_idf(earlier), self._stored_idf(fresh)
        if len(old) != len(new):  # the earlier run was private, and every bucket is a feature
            return earlier
        merged = np.where(old > 0, old, new)
        gone = np.flatnonzero((old > 0) & (new == 0))
        # Or the model would grow with every run. The rarest have the highest IDF.
        merged[gone[np.argsort(old[gone], kind="stable")][_max_features(earlier) :]] = 0
        return earlier.but(encoder=fresh.encoder | {"idf": _packed(merged)})

    def places_of(self, earlier: Schema, schema: Schema) -> np.ndarray:
        return self.vocabulary(schema).columns[self.vocabulary(earlier).columns >= 0]

    def vocabulary(self, schema: Schema) -> Vocabulary:
        """The schema's own, or else every one of a smaller number of buckets."""
        lean = schema.encoder.get("lean", False)
        return schema.cached("n-grams", lambda: _vocabulary(self._stored_idf(schema), lean))

    def features(self, schema: Schema) -> int:
        return len(self.vocabulary(schema).weights)

    def encode(self, rows: Rows, schema: Schema) -> sparse.csr_array:
        return encode_texts(Undisguiser.of(schema).all(rows["text"]), self.vocabulary(schema))

    def unseen(self, rows: Rows, schema: Schema) -> tuple[int, int]:
        columns = self.vocabulary(schema).columns
        _, hashes = hashed_words(Undisguiser.of(schema).all(rows["text"]))
        return int((columns[word_buckets(hashes, columns)] < 0).sum()), len(hashes)

    def word_contributions(
        self, rows: Rows, schema: Schema, values: sparse.csr_array
    ) -> list[dict[str, float]]:
        """For each text, its features' `values` (N, features) shared out among its words."""
        vocabulary = self.vocabulary(schema)
        undisguise = Undisguiser.of(schema)
        spans = starmap(slice, pairwise(values.indptr))
        return [
            _by_word(text, undisguise, vocabulary, values.indices[span], values.data[span])
            for text, span in zip(rows["text"], spans, strict=True)
        ]

    def _stored_idf(self, schema: Schema) -> np.ndarray:
        """(buckets,) uint8, with 0 for a bucket that is no feature."""
        if "idf" in schema.encoder:
            packed = base64.b64decode(schema.encoder["idf"])
            return np.frombuffer(zlib.decompressobj().decompress(packed, MAX_BUCKETS), np.uint8)
        buckets = min(self.buckets, _BUCKETS_WITHOUT_VOCABULARY, _max_features(schema))
        return np.full(buckets, _IDF_STEPS, np.uint8)


def encode_texts(texts: np.ndarray, vocabulary: Vocabulary) -> sparse.csr_array:
    """(N, features) float32. A text with no known n-gram gives a row of zeros."""
    blocks = []
    for block in _blocks(texts):
        indices, counts = _present(block, vocabulary)
        values = vocabulary.weights[indices]
        rows = np.arange(len(counts)).repeat(counts)
        norms = np.sqrt(np.bincount(rows, values * values)).astype(np.float32)
        blocks.append((values / norms[rows], indices, counts))
    values, indices, counts = map(np.concatenate, zip(*blocks, strict=True))
    return _matrix(values, indices, counts, len(vocabulary.weights))


def hashed_words(texts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For every single word of the texts: the number of its text, and its hash."""
    rows, hashes = [], []
    first_row = 0
    for block in _blocks(texts):
        words, _ = block.word_ngrams()
        rows.append(first_row + block.rows[words.first])
        hashes.append(words.hashes)
        first_row += len(block.row_starts)
    return np.concatenate(rows), np.concatenate(hashes)


def word_buckets(hashes: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """The buckets of hashed words, under a `Vocabulary` with these `columns`."""
    return hashes % (len(columns) // 2)


def _occurrences(texts: Characters, vocabulary: Vocabulary) -> tuple[list[Ngrams], np.ndarray]:
    """The n-grams of every kind, and their columns end to end. A bucket without one gives -1."""
    columns = vocabulary.columns
    half = len(columns) // 2
    words, characters = texts.word_ngrams(), texts.character_ngrams(only_short=vocabulary.lean)
    if vocabulary.lean:
        words = words[:1]
    buckets = [word_buckets(ngrams.hashes, columns) for ngrams in words]
    buckets += [ngrams.hashes % half + half for ngrams in characters]
    return words + characters, columns.take(np.concatenate(buckets))


def _present(texts: Characters, vocabulary: Vocabulary) -> tuple[np.ndarray, np.ndarray]:
    """The distinct columns of each text, ascending and end to end, and how many each text has."""
    kinds, found = _occurrences(texts, vocabulary)
    positions = np.concatenate([ngrams.first for ngrams in kinds])
    pairs = texts.rows[positions] << 32 | found  # negative where the column is -1
    pairs.sort()
    keep = pairs >= 0
    keep[1:] &= pairs[1:] != pairs[:-1]
    pairs = pairs[keep]
    return pairs.astype(np.int32), np.bincount(pairs >> 32, minlength=len(texts.row_starts))


def _by_word(
    text: str,
    undisguise: Undisguiser,
    vocabulary: Vocabulary,
    features: np.ndarray,
    values: np.ndarray,
) -> dict[str, float]:
    """Each of the ascending `features` gives its value in equal parts to the words behind it."""
    kinds, found = _occurrences(Characters([undisguise(text)]), vocabulary)
    ends = [ngrams.first for ngrams in kinds] + [ngrams.last for ngrams in kinds]
    found = np.tile(found, 2)
    known = np.isin(found, features)
    places = np.searchsorted(features, found[known])
    shares = values[places] / np.bincount(places)[places]
    words, word_at = written_words(text, undisguise, np.concatenate(ends)[known])
    totals = np.bincount(word_at, shares, minlength=len(words))
    return dict(zip(words, totals.tolist(), strict=True))


def _blocks(texts: np.ndarray) -> Iterator[Characters]:
    """The texts in one block or more."""
    start = characters = 0
    for end, text in enumerate(texts):
        if characters > _CHARACTERS_AT_ONCE:
            yield Characters(texts[start:end])
            start, characters = end, 0
        characters += len(text)
    yield Characters(texts[start:])


def _matrix(
    values: np.ndarray, indices: np.ndarray, counts: np.ndarray, width: int
) -> sparse.csr_array:
    starts = np.zeros(len(counts) + 1, np.int32 if len(values) < 2**31 else np.int64)
    np.cumsum(counts, out=starts[1:])
    return sparse.csr_array((values, indices, starts), shape=(len(counts), width))


def _without_few_characters(rows_with: np.ndarray) -> np.ndarray:
    """(buckets,) counts, without the character n-grams if the word n-grams outnumber them.

    The texts are then so long that characters cover only their starts, and add mostly noise.
    """
    words, characters = np.split(rows_with, [len(rows_with) // 2])
    if words.sum() <= characters.sum():
        return rows_with
    return np.concatenate([words, np.zeros_like(characters)])


def _max_features(schema: Schema) -> int:
    return min(_MAX_FEATURES, _MAX_WEIGHTS // len(schema.classes))


def _packed(stored_idf: np.ndarray) -> str:
    """The schema is part of every message, and as a list this would be ten times as long."""
    return base64.b64encode(zlib.compress(stored_idf.tobytes(), 1)).decode()


def _vocabulary(stored_idf: np.ndarray, lean: bool) -> Vocabulary:
    kept = np.flatnonzero(stored_idf)
    columns = np.full(len(stored_idf), -1, np.int32)
    columns[kept] = np.arange(len(kept))
    weights = stored_idf[kept].astype(np.float32) / _IDF_STEPS
    weights[kept >= len(stored_idf) // 2] *= _CHARACTER_WEIGHT
    return Vocabulary(columns, weights, lean)
