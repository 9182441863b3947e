"""Codes: their 32-bit hashes, and the other spellings that a program may give them.

Stored schemas hold the hashes, so they must never change.
"""

import re
import unicodedata
from ast import literal_eval
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import pandas as pd

from fl_app.config.column_contract import Known
from fl_app.data.labels import TRUTH, YES_OR_NO
from fl_app.data.values import texts
from fl_app.randomness import hash_texts, mix

PADDED = re.compile(r"0[0-9]+")
# A number as a program prints it. `02` and `3.10` are not, so they differ from `2` and `3.1`.
_PRINTED_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,14})(\.[0-9]*[1-9]|\.0)?")
_DIGITS = re.compile(r"\+?([0-9]{1,16})(?:[.,]([0-9]{1,20}))?")
_DECIMAL_COMMA = re.compile(r"-?[0-9]+,[0-9]+")
# What a spreadsheet makes of codes such as the sort code 20-10-15, and how they may have stood.
_DATES_AND_TIMES = {
    re.compile(r"\d\d(\d\d)-(\d\d)-(\d\d)"): (r"\3-\2-\1", r"\2-\3-\1", r"\1-\2-\3"),
    re.compile(r"(\d\d:\d\d):00"): (r"\1",),
}
_MAX_PADDED_WIDTH = 12  # digits of a code that is filled up with zeros
_MAX_DECIMALS = 4
_MAX_LIST_LENGTH = 1000  # characters
_HIGH_HALF = np.uint64(32)


def word_of(text: str) -> str:
    """What two spellings of one category have in common."""
    if not text.isascii():
        # Python's own lower case of these two letters depends on their neighbours, or is longer.
        text = unicodedata.normalize("NFKC", text).replace("Σ", "σ").replace("İ", "i")
    return " ".join(text.lower().split()).removesuffix(".")


def hash_words(words: Sequence[str]) -> np.ndarray:
    """(N,) uint64 hashes of results of `word_of`. `3.1`, `3,1` and the number 3.1 are one code."""
    words = [word.replace(",", ".") if _DECIMAL_COMMA.fullmatch(word) else word for word in words]
    hashes = hash_texts(words) >> _HIGH_HALF
    numbers = [place for place, word in enumerate(words) if _PRINTED_NUMBER.fullmatch(word)]
    if numbers:
        hashes[numbers] = _hash_numbers([float(words[place]) for place in numbers])
    return hashes


def without_zeros(code: str) -> str:
    """What `007` and the `7` that a spreadsheet makes of it have in common."""
    return code.lstrip("0") if code.isdigit() else code


def with_zeros(code: str, width: int) -> str:
    """The code as it stands in a column whose codes are filled up to `width` digits."""
    return code.zfill(width) if code.isdigit() else code


def digit_codes(column: pd.Series) -> pd.Series:
    """The column's different codes that are only digits."""
    codes = texts(column.drop_duplicates()).dropna().str.strip()
    return codes[codes.str.fullmatch("[0-9]{1,64}")]


def padded_width(codes: pd.Series) -> int:
    """The length of these `digit_codes`, if all are as long and some begin with a zero; or 0."""
    widths = codes.str.len().unique()
    return int(widths[0]) if len(widths) == 1 and codes.str.fullmatch(PADDED.pattern).any() else 0


def other_spellings(word: str, known: Known) -> set[int]:
    """The known codes that a program may have turned this one into, or made it from."""
    words = list({word.replace("’", "'"), word.replace("'", "’")} - {word})
    numbers: list[float] = []
    if word in TRUTH and known.by_look:
        words += [other for other in TRUTH if TRUTH[other] == TRUTH[word]]
    elif word in YES_OR_NO and len(known.levels) <= 2:  # `TRUE` or `1` for `yes` or `t`
        words += [other for other in YES_OR_NO if YES_OR_NO[other] == YES_OR_NO[word]]
    for made, originals in _DATES_AND_TIMES.items():
        found = made.fullmatch(word)
        words += map(found.expand, originals) if found else ()
    if word.startswith("[") and len(word) < _MAX_LIST_LENGTH:
        with suppress(ValueError, SyntaxError, TypeError):
            # Models of formats 1 and 2 know the lists of a Parquet file as NumPy prints them.
            words.append(word_of(str(np.array(literal_eval(word)))))
    found = _DIGITS.fullmatch(word)
    if found:
        whole, decimals = without_zeros(found[1]) or "0", (found[2] or "").rstrip("0")
        number = float(f"{whole}.{decimals}")
        numbers.append(number)
        words += [f"{100 * number:g}%"] if number <= 1 else []
        if decimals:  # 3.1 in 32 bits is 3.0999999046325684
            narrow = np.float32(number)
            numbers.append(float(str(narrow)) if float(narrow) == number else float(narrow))
        else:
            words += [f"+{whole}", f"{int(whole):,}"]
            words += [
                with_zeros(whole, width) for width in range(len(whole) + 1, _MAX_PADDED_WIDTH + 1)
            ]
        for places in range(max(1, len(decimals)), _MAX_DECIMALS + 1):
            words.append(f"{whole}.{decimals.ljust(places, '0')}")
    if not (words or numbers):
        return set()
    return set(filter(known.has, [*hash_words(words).tolist(), *_hash_numbers(numbers).tolist()]))


def _hash_numbers(numbers: Sequence[float]) -> np.ndarray:
    unsigned_zero = np.array(numbers, np.float64) + 0.0
    return mix(unsigned_zero.view(np.uint64)) >> _HIGH_HALF


ANSWER_HASHES = hash_words(list(YES_OR_NO))
IS_YES = np.array(list(YES_OR_NO.values()))
