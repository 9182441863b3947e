"""Undoing two disguises of a word: invisible characters, and look-alike letters of other scripts.

Each character is replaced whatever stands beside it. A text that really is Russian or Greek is
thus only respelled, and alike in training and in use. A model stores its table of look-alikes, so
newer Unicode data never changes its scores. One without a table reads texts as they stand.
"""

import unicodedata
from dataclasses import dataclass
from functools import cache
from string import ascii_letters
from typing import Any, Self

import numpy as np
import regex

from fl_app.tasks.encoders.encoder import Schema

INVISIBLE = regex.compile(r"\p{Default_Ignorable_Code_Point}+")
_KEY = "look_alikes"
_LETTERS_END = 0x20000  # what lies beyond is ideographs
_LEFT_TO_RIGHT_MARK = "\u200e"  # which the library puts around a letter of Arabic or Hebrew


@dataclass(frozen=True)
class Undisguiser:
    """Drops the invisible characters of a text, and translates its look-alikes."""

    table: dict[int, int]

    @classmethod
    def of(cls, schema: Schema) -> Self:
        """As the model with this schema reads."""
        stored = schema.encoder.get(_KEY, ("", ""))
        return schema.cached(_KEY, lambda: cls(str.maketrans(*stored)))

    def __call__(self, text: str) -> str:
        if text.isascii() or not self.table:
            return text
        return INVISIBLE.sub("", text).translate(self.table)

    def all(self, texts: np.ndarray) -> np.ndarray:
        """(N,) objects, from (N,) texts."""
        return np.array(list(map(self, texts)), object)


def look_alikes() -> dict[str, Any]:
    """For `Schema.encoder`: the characters to replace, and as many that replace them."""
    table = _latin_letters()
    return {_KEY: ["".join(table), "".join(table.values())]}


def counting_undisguiser() -> Undisguiser:
    """For the counts, which come before there is a schema."""
    return Undisguiser(str.maketrans(*look_alikes()[_KEY]))


@cache
def _latin_letters() -> dict[str, str]:
    """The lower-case Latin letter that a character looks like, with or without an accent."""
    plain = _confusables()
    # The two cases of a letter stay alike, as with the Cyrillic letter that is a K in capitals.
    for character, letter in list(plain.items()):
        for other in (character.swapcase(), character.upper().lower()):
            if len(other) == 1 and not other.isascii():
                plain.setdefault(other, letter)
    plain["ς"] = plain["σ"]
    table = {}
    for character in map(chr, range(0x80, _LETTERS_END)):
        if character in plain or unicodedata.decomposition(character):
            parts = unicodedata.normalize("NFKD", character)
            base, accents = parts[0], parts[1:]
            if base.isascii() and base.isalnum():  # normalising takes care of it
                continue
            accented = unicodedata.normalize("NFC", plain.get(base, "") + accents)
            if character in plain or (base in plain and len(accented) == 1):
                table[character] = plain.get(character, accented)
    return table


def _confusables() -> dict[str, str]:
    """Those of Unicode's confusables (UTS 39) that pass for one ASCII letter and are no digits."""
    from confusable_homoglyphs.confusables import confusables_data  # slow to import

    found = {}
    for prototype in (*ascii_letters, "rn"):
        for entry in confusables_data.get(prototype, ()):
            character = entry["c"].strip(_LEFT_TO_RIGHT_MARK)
            if len(character) > 1 or character.isascii() or character.isdecimal():
                continue
            # Unicode files m under rn, and a capital I under l.
            is_capital_i = prototype == "l" and character.isupper()
            found[character] = "i" if is_capital_i else prototype.replace("rn", "m").lower()
    return found
