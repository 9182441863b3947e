"""Texts as hashed words."""

import unicodedata
from collections.abc import Iterable
from itertools import accumulate, islice, pairwise

import numpy as np
import regex

from fl_app.randomness import hash_texts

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


def fold(text: str) -> str:
    """In lower case, with look-alike forms of a character made the same."""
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


def hash_words(found: list[str]) -> np.ndarray:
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
    hashes = hash_words([word for run in split for word in run]).tobytes()
    ends = accumulate((WORD_BYTES * len(run) for run in split), initial=0)
    return {run: hashes[start:end] for run, (start, end) in zip(runs, pairwise(ends), strict=True)}


def lengths(hashed: np.ndarray) -> np.ndarray:
    """(N,): the number of words in each of `hashed_texts`."""
    return np.fromiter(map(len, hashed), np.int64, len(hashed)) // WORD_BYTES


def padded(hashed: np.ndarray, length: int) -> np.ndarray:
    """(N, length) hashes, cut or filled up with 0 on the right."""
    return hashed.astype(f"S{WORD_BYTES * length}").view(np.uint32).reshape(-1, length)
