"""The word and character n-grams of texts, hashed in array operations over their code points.

Saved models rest on these hashes, so they must never change.
"""

from collections.abc import Iterable
from functools import cache
from typing import NamedTuple

import numpy as np
import regex

from fl_app.jobs.text.disguises import Undisguiser
from fl_app.jobs.text.vocabulary import UNSPACED, fold
from fl_app.randomness import mix

# Character n-grams are taken from the start of a text only. In a long one they drown the words.
SPELLED_CHARACTERS = 400
SPACE, _ZERO = ord(" "), ord("0")
_KNOWN_CODES = 0x20000  # what lies beyond is rare ideographs, each of which is a word
_WORD_CHARACTERS = rf"(?V1)[[\p{{L}}\p{{M}}\p{{N}}]--[{UNSPACED}]]+"
_WRITTEN_WORD = regex.compile(rf"\s*+(?:[{UNSPACED}]\p{{M}}*|[^\s{UNSPACED}]+)")
_PUNCTUATION = ".,;:!?\"'()"
PLACE_FACTORS = mix(np.arange(64)).astype(np.uint32) | np.uint32(1)
FACTOR = np.uint32(0x9E3779B1)


class Ngrams(NamedTuple):
    """Every occurrence of an n-gram of one kind. Positions count in `Characters.codes`."""

    hashes: np.ndarray  # (occurrences,) uint32
    first: np.ndarray  # (occurrences,) a position in the first word that it covers
    last: np.ndarray  # (occurrences,) a position in the last word


class Characters:
    """Texts in lower case, end to end, with a space before and after each."""

    def __init__(self, texts: Iterable[str]) -> None:
        folded = [f" {fold(text)} " for text in texts]
        lengths = np.array([len(text) for text in folded], np.int64)
        raw = np.frombuffer("".join(folded).encode("utf-32-le", "replace"), np.uint32)
        simplified, in_word = character_tables()
        self.codes = np.where(raw < _KNOWN_CODES, simplified.take(raw, mode="clip"), raw)
        self.in_word = in_word.take(raw, mode="clip")
        self.visible = self.codes != SPACE
        self.rows = np.arange(len(folded)).repeat(lengths)  # the text that each belongs to
        self.row_starts = lengths.cumsum() - lengths

    def word_ngrams(self) -> list[Ngrams]:
        """Words and pairs of words. A sign is a word, and so is a Chinese character."""
        begins = self.visible.copy()
        begins[1:] &= ~(self.in_word[1:] & self.in_word[:-1])
        starts = begins.nonzero()[0]
        # A word's hash is the sum of its characters, each times a factor for its place.
        positions = np.arange(len(begins))
        places = positions - np.maximum.accumulate(positions * begins)
        terms = self.codes * self.visible * PLACE_FACTORS[places & 63]
        words = _scramble(np.add.reduceat(terms, starts, dtype=np.uint32))

        rows = self.rows[starts]
        left = (rows[:-1] == rows[1:]).nonzero()[0]
        pairs = _scramble(words[left] * FACTOR + words[left + 1])
        return [Ngrams(words, starts, starts), Ngrams(pairs, starts[left], starts[left + 1])]

    def character_ngrams(self, only_short: bool = False) -> list[Ngrams]:
        """Runs of 3, 4 and 5 characters, which may have a space at either end but not inside.

        With `only_short`, a text of more than `SPELLED_CHARACTERS` has none.
        """
        codes = self.codes
        early = np.arange(len(codes)) - self.row_starts[self.rows] < SPELLED_CHARACTERS
        if only_short:
            lengths = np.diff(self.row_starts, append=len(codes)) - 2  # without the two spaces
            early &= (lengths <= SPELLED_CHARACTERS)[self.rows]
        second = (self.visible & early).nonzero()[0]  # where each run has its second character
        hashes = (codes[second - 1] * FACTOR + codes[second]) * FACTOR + codes[second + 1]
        found = [Ngrams(_scramble(hashes), second, second)]
        for end in (2, 3):
            goes_on = self.visible[second + (end - 1)]
            second = second[goes_on]
            hashes = hashes[goes_on] * FACTOR + codes[second + end]
            found.append(Ngrams(_scramble(hashes), second, second))
        return found


def written_words(
    text: str, undisguise: Undisguiser, positions: np.ndarray
) -> tuple[list[str], np.ndarray]:
    """A text's distinct words as written, and which of them lies at each position.

    The positions count in `Characters([undisguise(text)])`.
    """
    pieces = _WRITTEN_WORD.findall(text.rstrip())
    ends = np.cumsum([len(fold(undisguise(piece))) for piece in pieces])
    piece_at = np.searchsorted(ends[:-1], positions)
    stripped = [piece.strip().strip(_PUNCTUATION) or piece.strip() for piece in pieces]
    words, word_of_piece = np.unique(np.array(stripped, object), return_inverse=True)
    return words.tolist(), word_of_piece[piece_at]


def _scramble(hashes: np.ndarray) -> np.ndarray:
    """Spread every bit of uint32 values over the others."""
    hashes = (hashes ^ (hashes >> 16)) * FACTOR
    return hashes ^ (hashes >> 15)


@cache
def character_tables() -> tuple[np.ndarray, np.ndarray]:
    """For each code point: itself with all digits and all spaces alike, and if it joins a word."""
    simplified = np.arange(_KNOWN_CODES, dtype=np.uint32)
    alphabet = simplified.tobytes().decode("utf-32-le", "surrogatepass")

    def matching(pattern: str) -> np.ndarray:
        found = np.zeros(_KNOWN_CODES, bool)
        for match in regex.finditer(pattern, alphabet):
            found[match.start() : match.end()] = True
        return found

    simplified[matching(r"\d+")] = _ZERO
    simplified[matching(r"\s+")] = SPACE
    return simplified, matching(_WORD_CHARACTERS)
