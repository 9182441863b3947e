"""Texts as hashed words, and as the sequences of word numbers that the GRU reads."""

import unicodedata
from collections.abc import Iterable, Iterator
from itertools import accumulate, islice, pairwise
from typing import Annotated, Any

import numpy as np
import regex
from pydantic import Field
from pydantic.dataclasses import dataclass

from fl_app.config.settings import Count
from fl_app.jobs.text.disguises import Undisguiser, counting_undisguiser, look_alikes
from fl_app.log import log
from fl_app.randomness import hash_texts
from fl_app.tasks.encoders.encoder import Encoder, Schema
from fl_app.tasks.rows import Inputs, Rows

WORD_BYTES = 4
_TEXTS_AT_ONCE = 128
# Scripts that put no space between words.
UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_WORD = regex.compile(
    rf"""(?V1x)
      (?<url> (?:https?://|www\.)\S+
            | [\w-]{{1,63}}(?:\.[\w-]{{1,63}}){{0,3}}\.(?:com|net|org|biz|info|co\.\w\w)\b\S* )
    | (?<email> [\w.+-]{{1,64}}@[\w-]+\.\S+ )
    | (?<amount> \p{{Sc}}\d[\d.,]* | \d[\d.,]{{0,20}}\p{{Sc}} )
    | (?<number> \d{{3,}} )
    | \d+
    | [{UNSPACED}]\p{{M}}*  # scripts without spaces go character by character
    | [[\p{{L}}\p{{M}}]--[{UNSPACED}]]+
    | [^\s.,'’"]
    """
)

PADDING, UNKNOWN, FIRST_WORD = 0, 1, 2
# Time grows with the words read, so the parties take the first of these that holds most texts.
LENGTHS = (48, 96, 192, 384, 768)
MAX_BUCKETS = 2**24
_MOST_TEXTS = 0.75


def fold(text: str) -> str:
    """In lower case, with the forms of a character, such as bold or wide, made the same."""
    return unicodedata.normalize("NFKC", text).casefold()


def words(text: str) -> list[str]:
    """Lower-case words and signs. Links, amounts and long numbers keep only their shape."""
    return [_word(match) for match in _WORD.finditer(fold(text))]


def _word(match: regex.Match[str]) -> str:
    if match.lastgroup == "number":
        return f"<{min(len(match[0]), 12)} digits>"
    if match.lastgroup:
        return f"<{match.lastgroup}>"
    return match[0]


def word_checksums(found: list[str]) -> np.ndarray:
    """A uint32 per word, never 0."""
    return np.maximum(hash_texts(found).astype(np.uint32), 1)


def hashed_texts(texts: Iterable[str], max_words: int) -> np.ndarray:
    """(N,) objects: the hashes of each text's first words as `bytes`, so that none is padded."""
    # Only distinct runs between spaces meet the regular expression, and they repeat a lot.
    known: dict[str, bytes] = {}
    hashed = []
    remaining = iter(texts)
    while batch := list(islice(remaining, _TEXTS_AT_ONCE)):
        runs = [_runs(text, max_words) for text in batch]
        new = set().union(*runs).difference(known)
        known.update(_hashed_runs(list(new), max_words))
        for runs_of_text in runs:
            joined = b"".join(map(known.__getitem__, runs_of_text))
            hashed.append(joined[: WORD_BYTES * max_words])
    return np.array(hashed, dtype=object)


def _runs(text: str, max_words: int) -> list[str]:
    """The first stretches between spaces. Splits rest on this limit, so it must not change."""
    limit = max_words if text[:1].isspace() else max_words + 1
    return text.split(maxsplit=limit)[:limit]


def _hashed_runs(runs: list[str], max_words: int) -> dict[str, bytes]:
    split = [words(run)[:max_words] for run in runs]
    hashes = word_checksums([word for run in split for word in run]).tobytes()
    ends = accumulate((WORD_BYTES * len(run) for run in split), initial=0)
    return {run: hashes[start:end] for run, (start, end) in zip(runs, pairwise(ends), strict=True)}


def lengths(hashed: np.ndarray) -> np.ndarray:
    """(N,): the number of words in each of `hashed_texts`."""
    return np.fromiter(map(len, hashed), np.int64, len(hashed)) // WORD_BYTES


def padded(hashed: np.ndarray, length: int) -> np.ndarray:
    """(N, length) hashes, cut or filled up with 0 on the right."""
    return hashed.astype(f"S{WORD_BYTES * length}").view(np.uint32).reshape(-1, length)


@dataclass(frozen=True)
class WordEncoder(Encoder):
    """The parties count their texts' lengths, unless `max_words` is given, and then their words.

    Words are counted by hash bucket, once for each row, and the vocabulary is a list of buckets.
    """

    max_words: Annotated[int, Field(ge=1, le=4096)] | None
    buckets: Annotated[int, Field(ge=2, le=MAX_BUCKETS)]
    max_vocabulary: Count

    attacks_class = "fl_app.jobs.text.word_attacks.WordAttacks"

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
        words = self._words(rows, counting_undisguiser())
        if self._counts_lengths(step):
            yield np.searchsorted(LENGTHS[:-1], lengths(words))
            return
        self._warn_of_long_texts(lengths(words))
        hashes = padded(words, self._length(schema))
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
        return {"length": self._length(schema), "vocabulary": vocabulary.tolist()} | look_alikes()

    def features(self, schema: Schema) -> int:
        return FIRST_WORD + len(schema.encoder["vocabulary"])

    def encode(self, rows: Rows, schema: Schema) -> Inputs:
        return self._ids(rows, schema)

    def unseen(self, rows: Rows, schema: Schema) -> tuple[int, int]:
        ids = self._ids(rows, schema)
        return int((ids == UNKNOWN).sum()), int((ids != PADDING).sum())

    def hashes(self, rows: Rows, schema: Schema) -> np.ndarray:
        """(N, length): the words that the model reads."""
        return padded(self._words(rows, Undisguiser.of(schema)), self._length(schema))

    def _words(self, rows: Rows, undisguise: Undisguiser) -> np.ndarray:
        """`rows["words"]`, with those of disguised texts hashed anew."""
        texts, words = undisguise.all(rows["text"]), rows["words"].copy()
        changed = texts != rows["text"]
        words[changed] = hashed_texts(texts[changed], self.stored_words)
        return words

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

    def _warn_of_long_texts(self, words: np.ndarray) -> None:
        limit = self.max_words or LENGTHS[-1]
        is_cut = (words > limit) | (words == self.stored_words)
        if is_cut.sum() > (1 - _MOST_TEXTS) * len(words):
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
