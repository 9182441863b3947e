"""How a text is read under a contract. A cell's reading never depends on another cell."""

import math
import re
from enum import IntEnum

import numpy as np

from fl_app.config.column_contract import Contract
from fl_app.data import values
from fl_app.data.blanks import BLANK_MARKER
from fl_app.data.codes import PADDED, hash_words, other_spellings, with_zeros, word_of
from fl_app.data.conventions import Sign
from fl_app.data.labels import TRUTH, YES_OR_NO


class Kind(IntEnum):
    """What a cell was read as. In a column of numbers or dates, TEXT is what does not fit."""

    BLANK = 0
    NUMBER = 1
    DATE = 2
    TEXT = 3


# The value is the number, the days since 1970, or a 32-bit hash of the text.
CELL = np.dtype([("kind", np.uint8), ("value", np.float64)])
SIGNED_CELL = np.dtype([("kind", np.uint8), ("value", np.float64), ("sign", np.uint8)])
SignedCell = tuple[int, float, int]

_BLANK: SignedCell = Kind.BLANK, 0.0, Sign.NONE
_TEXT: SignedCell = Kind.TEXT, 0.0, Sign.NONE
_DOTTED_DATE = re.compile(r"[0-9]+\.")
MIN_HASH_BITS = 15  # with fewer, some other spelling of a code would often match by chance


def cells_of(numbers: np.ndarray, kind: Kind = Kind.NUMBER, dtype: np.dtype = CELL) -> np.ndarray:
    """(N,) cells of this kind, with a blank for each number that is not finite."""
    known = np.isfinite(numbers)
    cells = np.zeros(len(numbers), dtype)
    cells["kind"] = known * np.uint8(kind)
    cells["value"] = numbers if known.all() else np.where(known, numbers, 0)
    return cells


def read_texts(texts: list[str], contract: Contract) -> np.ndarray:
    """(N,) of `SIGNED_CELL` for N trimmed texts."""
    cells = np.array([_parse(text, contract) for text in texts], SIGNED_CELL)
    places = np.flatnonzero(cells["kind"] == Kind.TEXT)
    if not len(places):
        return cells
    words = [word_of(texts[place]) for place in places.tolist()]
    hashes = hash_words(words)
    cells["value"][places] = hashes
    if contract.known and contract.has_codes:
        for place, word, code in zip(places.tolist(), words, hashes.tolist(), strict=True):
            cells[place] = _as_in_training(word, code, contract)
    return cells


def _parse(text: str, contract: Contract) -> SignedCell:
    """The cell, but for the hash of a text."""
    # Among numbers and dates, SAS's blank `.` is a marker like any other.
    if not text or (text == "." and (contract.has_codes or not contract.kind)):
        return _BLANK
    if contract.has_codes or _is_word_in_format_1(text, contract):
        return _TEXT
    if BLANK_MARKER.fullmatch(text):
        return _BLANK if contract.blanks else _TEXT
    number = _number(text, contract) if contract.reads("number") else None
    date = _date(text, contract) if contract.reads("date") and not number else None
    return number or date or _TEXT


def _number(text: str, contract: Contract) -> SignedCell | None:
    point, comma = values.parse_number(text)
    if text.isdigit() and point >= contract.ids_from:
        return None
    expected, other = (comma, point) if contract.decimal == "," else (point, comma)
    # Without a convention 93.994 is a plain number, but 93,994 may be either.
    settled = contract.decimal is not None or "," not in text
    cell = _by_convention(Kind.NUMBER, expected, other, settled)
    if cell:
        return cell
    hours = values.parse_hours(text)
    if contract.clocks and not math.isnan(hours):
        return Kind.NUMBER, hours, Sign.NONE
    truth = TRUTH.get(word_of(text)) if contract.kind != "number" else None
    return None if truth is None else (Kind.NUMBER, float(truth), Sign.NONE)


def _date(text: str, contract: Contract) -> SignedCell | None:
    month_first, day_first = values.parse_date(text, contract.last_year)
    if contract.dayfirst is False:
        return _by_convention(Kind.DATE, month_first, day_first, settled=True)
    # Those who write dots put the day first.
    settled = bool(contract.dayfirst or _DOTTED_DATE.match(text))
    return _by_convention(Kind.DATE, day_first, month_first, settled)


def _by_convention(kind: Kind, expected: float, other: float, settled: bool) -> SignedCell | None:
    """A cell that can be read in only one way is read that way; any other as is `expected`."""
    if math.isnan(expected):
        return None if math.isnan(other) else (kind, other, Sign.CONTRADICTS)
    if math.isnan(other):
        return kind, expected, Sign.AGREES
    if other == expected:
        return kind, expected, Sign.NONE
    return kind, expected, Sign.AMBIGUOUS if settled else Sign.UNSETTLED


def _as_in_training(word: str, code: int, contract: Contract) -> SignedCell:
    """A category for a trained model, after a spreadsheet may have changed its spelling."""
    known = contract.known
    assert known
    if word.isdigit() and len(word) < contract.width:
        code = int(hash_words([with_zeros(word, contract.width)])[0])
    elif not known.has(code):
        if BLANK_MARKER.fullmatch(word):
            return _BLANK
        matches = other_spellings(word, known)
        is_pair = word in YES_OR_NO and other_spellings("no" if YES_OR_NO[word] else "yes", known)
        if len(matches) == 1 and (known.bits >= MIN_HASH_BITS or is_pair):
            (code,) = matches
    return Kind.TEXT, code, Sign.NONE


def _is_word_in_format_1(text: str, contract: Contract) -> bool:
    """A model of format 1 may know `02` or `n/a` as a word, even among numbers."""
    if contract.padded_codes and PADDED.fullmatch(text):
        return True
    known = contract.known
    if not (known and known.by_look and known.levels):
        return False
    odd = PADDED.fullmatch(text) or BLANK_MARKER.fullmatch(text)
    return bool(odd) and known.has(int(hash_words([word_of(text)])[0]))
