"""Reading a column by its contract, whatever holds its cells."""

import math
from contextlib import suppress
from decimal import Decimal
from functools import lru_cache
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from fl_app.config.contract import Contract
from fl_app.data import values
from fl_app.data.cells import (
    CELL,
    LARGEST_EXACT,
    SIGNED_CELL,
    Kind,
    SignedCell,
    cells_of,
    read_texts,
)
from fl_app.data.conventions import Sign, current_evidence
from fl_app.data.records import Cells

_SETTINGS = {Kind.NUMBER: "decimal", Kind.DATE: "dayfirst"}
_TIMESTAMP = (
    r"^(?P<day>[^:]{6,}[ T]|\d\d/?[A-Za-z]{3}/?\d+:)(?P<hour>\d\d?):(?P<minute>[0-5]\d)"
    r"(?::(?P<second>[0-5]\d)(?:[.,](?P<micro>\d{1,6})\d*)?)?(?P<zone>[ A-Za-z+-].*)?$"
)
_MICROSECONDS_A_DAY = values.SECONDS_A_DAY * 10**6
_LONGEST_REMEMBERED = 100  # characters


def read_column(column: pd.Series | Cells, contract: Contract) -> np.ndarray:
    """(N,) of `CELL`. What the cells show about conventions goes to the current `Evidence`."""
    if isinstance(column, Cells):
        return np.array([_read_one(cell, contract, column.name) for cell in column], CELL)
    if contract.reads("date") and column.dtype.kind == "M":
        moments = pd.to_datetime(column, utc=True).to_numpy("datetime64[us]")
        days = moments.view(np.int64) / _MICROSECONDS_A_DAY
        return cells_of(np.where(np.isnat(moments), np.nan, days), Kind.DATE)
    if contract.reads("number") and column.dtype.kind in "fiu":
        numbers = column.to_numpy(np.float64, na_value=np.nan)
        if not (abs(numbers) >= LARGEST_EXACT).any():
            return cells_of(numbers, Kind.NUMBER)
    if isinstance(column.dtype, pd.StringDtype):
        return _read_strings(values.arrow_texts(column), contract, str(column.name))
    if column.dtype == object:  # numbers among texts, as in a spreadsheet
        numbers = np.array([_own_number(cell, contract) for cell in column], np.float64)
        others = values.arrow_texts(column.where(np.isnan(numbers)))
        cells = _read_strings(others, contract, str(column.name))
        return np.where(np.isnan(numbers), cells, cells_of(numbers, Kind.NUMBER))
    index, distinct = pd.factorize(column)
    with_blank = pd.Series([*distinct, None], dtype=object, name=column.name)
    return read_column(with_blank, contract)[index]


def _read_one(cell: Any, contract: Contract, column: str) -> tuple[int, float]:
    number = _own_number(cell, contract)
    if not math.isnan(number):
        return Kind.NUMBER, number
    text = (values.text_of(cell) or "").strip()
    read = _remembered if len(text) <= _LONGEST_REMEMBERED else _remembered.__wrapped__
    kind, value, sign = read(text, contract)
    if sign:
        current_evidence().add(_SETTINGS[Kind(kind)], Sign(sign), 1, text, column)
    return kind, value


@lru_cache(maxsize=2**14)
def _remembered(text: str, contract: Contract) -> SignedCell:
    return read_texts([text], contract)[0].item()


def _own_number(cell: Any, contract: Contract) -> float:
    """The value of a cell that is a number already, so that no decimal mark applies; or NaN."""
    if isinstance(cell, str | bool) or not contract.reads("number"):
        return math.nan
    if pd.api.types.is_integer(cell):
        return float(cell) if abs(int(cell)) < LARGEST_EXACT else math.nan
    if pd.api.types.is_float(cell) or isinstance(cell, Decimal):
        return float(cell) if math.isfinite(cell) else math.nan
    return math.nan


def _read_strings(texts: pa.Array, contract: Contract, column: str) -> np.ndarray:
    """Plain numbers and timestamps are nearly all different, so Arrow reads them in bulk."""
    texts = pc.utf8_trim_whitespace(texts)
    readers = [_read_plain_numbers] if contract.reads("number") else []
    readers += [_read_timestamps] if contract.reads("date") else []
    first, *others = *readers, _read_each_once
    cells = first(texts, contract)
    for read in others:
        rest = np.flatnonzero(cells["kind"] == Kind.BLANK)
        if len(rest):
            cells[rest] = read(texts.take(rest), contract)

    tags = cells["kind"] * np.uint8(len(Sign)) + cells["sign"]
    for tag, count in enumerate(np.bincount(tags).tolist()):
        kind, sign = divmod(tag, len(Sign))
        if count and sign:
            example = texts[(tags == tag).argmax()].as_py()
            current_evidence().add(_SETTINGS[Kind(kind)], Sign(sign), count, example, column)
    return cells[["kind", "value"]].astype(CELL)


def _read_plain_numbers(texts: pa.Array, contract: Contract) -> np.ndarray:
    """The numbers that are written with the contract's decimal mark. The rest stay blank."""
    digits, numbers = _plain_numbers(texts, contract.decimal or ".")
    plain = abs(numbers) < LARGEST_EXACT
    if contract.padded_codes or (contract.known and contract.known.format == 1):  # `02` is a code
        plain &= ~np.asarray(pc.match_substring_regex(texts, "^0[0-9]").fill_null(False))
    place = pc.find_substring(digits, ".").fill_null(-1).to_numpy()
    three_decimals = pc.binary_length(digits).fill_null(0).to_numpy() - place == 4
    places = np.flatnonzero(three_decimals)
    may_be_thousands = pc.match_substring_regex(digits.take(places), r"^[-+]?[1-9]\d{0,2}\.\d{3}$")
    cells = cells_of(np.where(plain, numbers, np.nan), Kind.NUMBER, SIGNED_CELL)
    cells["sign"] = np.uint8(Sign.AGREES) * (plain & (place >= 0))
    cells["sign"][places[np.asarray(may_be_thousands)]] = Sign.AMBIGUOUS
    return cells


def _plain_numbers(texts: pa.Array, mark: str) -> tuple[pa.Array, np.ndarray]:
    """Cells such as $1,234.5 as 1234.5, in text and in value, with null and NaN for the others."""
    with suppress(pa.ArrowInvalid):  # most columns hold nothing else
        if mark == ".":
            texts[:100].cast(pa.float64())  # a whole column of words would take long to fail
            return texts, np.asarray(texts.cast(pa.float64()))
    group, decimals = ".,".replace(mark, ""), rf"[{mark}]\d{{1,30}}"
    thousands = "|".join(rf"([{marks}]\d{{3}}){{1,4}}" for marks in (group, r"\pZ'"))
    number = rf"\d{{1,15}}({decimals})?|[1-9]\d{{0,2}}({thousands}){decimals}"
    plain = pc.match_substring_regex(texts, rf"^-?[$€£]?({number})(\pZ?€)?$")
    digits = pc.replace_substring_regex(pc.if_else(plain, texts, None), rf"[^-\d{mark}]", "")
    digits = pc.replace_substring(digits, mark, ".")
    return digits, np.asarray(digits.cast(pa.float64()))


def _read_timestamps(texts: pa.Array, contract: Contract) -> np.ndarray:
    """The dates with a time: each day is parsed once, and the time of day is added."""
    with_colons = pc.replace_substring_regex(texts, r"^(\d{8}T\d\d)(\d\d)(\d\d)", r"\1:\2:\3")
    parts = pc.extract_regex(with_colons, _TIMESTAMP)
    places, parts = np.flatnonzero(parts.is_valid()), parts.drop_null()
    day, hour_text, zone = (parts.field(name) for name in ("day", "hour", "zone"))
    hour = hour_text.cast(pa.int64()).to_numpy()
    # An hour with AM or PM, or an impossible one, is left to the parser.
    is_plain = (hour < 24) & ~np.asarray(pc.match_substring_regex(zone, "[AaPp]"))
    midnight, zero_minutes, nothing = (pa.scalar(text, texts.type) for text in ("00", ":00", ""))
    parsed_hour = pc.if_else(is_plain, midnight, hour_text)
    starts = pc.binary_join_element_wise(day, parsed_hour, zero_minutes, zone, nothing)
    found = _read_each_once(starts, contract)
    minute, second, micro = (
        pc.utf8_rpad(parts.field(name), width, "0").cast(pa.int64()).to_numpy()
        for name, width in [("minute", 2), ("second", 2), ("micro", 6)]
    )
    seconds = np.rint(found["value"] * values.SECONDS_A_DAY).astype(np.int64)
    seconds += 3600 * hour * is_plain + 60 * minute + second
    found["value"] = (seconds * 10**6 + micro) / _MICROSECONDS_A_DAY
    dated = found["kind"] == Kind.DATE
    cells = np.zeros(len(texts), SIGNED_CELL)
    cells[places[dated]] = found[dated]
    return cells


def _read_each_once(texts: pa.Array, contract: Contract) -> np.ndarray:
    encoded = texts.fill_null("").dictionary_encode()
    return read_texts(encoded.dictionary.to_pylist(), contract).take(encoded.indices.to_numpy())
