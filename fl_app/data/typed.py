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

from fl_app.config.column_contract import LARGEST_EXACT, Contract
from fl_app.data import values
from fl_app.data.cells import (
    CELL,
    SIGNED_CELL,
    Kind,
    SignedCell,
    cells_of,
    read_texts,
)
from fl_app.data.conventions import Sign, current_evidence
from fl_app.data.records import Cells
from fl_app.data.times import stamp_days

_SETTINGS = {Kind.NUMBER: "decimal", Kind.DATE: "dayfirst"}
_TIMESTAMP = (
    r"^(?P<day>[^:]{6,}[ T]|\d\d/?[A-Za-z]{3}/?\d+:)(?P<hour>\d\d?):(?P<minute>[0-5]\d)"
    r"(?::(?P<second>[0-5]\d)(?:[.,](?P<micro>\d{1,6})\d*)?)?(?P<zone>[ A-Za-z+-].*)?$"
)
_AFFIX = r"[-−–+()%$€£¥₹.,A-Z \xa0\x{202f}]*"
_AMOUNT = rf"^{_AFFIX}\d[\d.,'’ \xa0\x{{202f}}]*{_AFFIX}$"
_ONES = bytes.maketrans(b"0123456789", b"1" * 10)
# So few cells do not repay the cost of a call to Arrow: of a cast, and of the other readers.
_MIN_CELLS_TO_CAST, _MIN_CELLS_IN_BULK = 10, 100
_EXACT_DIGITS = 1e14
_MICROSECONDS_A_DAY = values.SECONDS_A_DAY * 10**6
_MAX_CACHED_LENGTH = 100  # characters


def read_column(column: pd.Series | Cells, contract: Contract) -> np.ndarray:
    """(N,) of `CELL`. What the cells show about conventions goes to the current `Evidence`."""
    cells = _read_cells(column, contract)
    if contract.stamps and (cells["kind"] == Kind.NUMBER.value).any():
        days = stamp_days(np.where(cells["kind"] == Kind.NUMBER, cells["value"], np.nan))
        return np.where(np.isnan(days), cells, cells_of(days, Kind.DATE))
    return cells


def _read_cells(column: pd.Series | Cells, contract: Contract) -> np.ndarray:
    if isinstance(column, Cells):
        return np.array([_read_one(cell, contract, column.name) for cell in column], CELL)
    if contract.reads("date") and column.dtype.kind == "M":
        moments = pd.to_datetime(column, utc=True).to_numpy("datetime64[us]")
        days = moments.view(np.int64) / _MICROSECONDS_A_DAY
        return cells_of(np.where(np.isnat(moments), np.nan, days), Kind.DATE)
    if contract.reads("number") and column.dtype.kind in "fiu":
        is_plain = isinstance(column.dtype, np.dtype)  # and then needs no copy
        numbers = column.to_numpy() if is_plain else column.to_numpy(np.float64, na_value=np.nan)
        lowest, highest = (float(end.reduce(numbers, initial=0)) for end in (np.fmin, np.fmax))
        if max(-lowest, highest) < contract.ids_from:
            return cells_of(numbers, Kind.NUMBER)
    if isinstance(column.dtype, pd.StringDtype):
        return _read_strings(values.arrow_texts(column), contract, str(column.name))
    if column.dtype == object:  # numbers among texts, as in a spreadsheet
        numbers = np.array([_native_number(cell, contract) for cell in column], np.float64)
        others = values.arrow_texts(column.where(np.isnan(numbers)))
        cells = _read_strings(others, contract, str(column.name))
        return np.where(np.isnan(numbers), cells, cells_of(numbers, Kind.NUMBER))
    index, distinct = pd.factorize(column)
    with_blank = pd.Series([*distinct, None], dtype=object, name=column.name)
    return _read_cells(with_blank, contract)[index]


def _read_one(cell: Any, contract: Contract, column: str) -> tuple[int, float]:
    number = _native_number(cell, contract)
    if not math.isnan(number):
        return Kind.NUMBER, number
    text = (values.text_of(cell) or "").strip()
    read = _read_text_cached if len(text) <= _MAX_CACHED_LENGTH else _read_text_cached.__wrapped__
    kind, value, sign = read(text, contract)
    if sign:
        current_evidence().add(_SETTINGS[Kind(kind)], Sign(sign), 1, text, column)
    return kind, value


@lru_cache(maxsize=2**14)
def _read_text_cached(text: str, contract: Contract) -> SignedCell:
    return read_texts([text], contract)[0].item()


def _native_number(cell: Any, contract: Contract) -> float:
    """The value of a cell that is a number already, so that no decimal mark applies; or NaN."""
    if isinstance(cell, str | bool) or not contract.reads("number"):
        return math.nan
    if pd.api.types.is_integer(cell):
        return float(cell) if abs(int(cell)) < LARGEST_EXACT else math.nan
    if pd.api.types.is_float(cell) or isinstance(cell, Decimal):
        return float(cell) if math.isfinite(cell) else math.nan
    return math.nan


def _read_strings(texts: pa.Array, contract: Contract, column: str) -> np.ndarray:
    """Numbers and timestamps are nearly all different, so Arrow reads them in bulk."""
    texts = pc.utf8_trim_whitespace(texts)
    readers = [_read_plain_numbers, _read_amounts] if contract.reads("number") else []
    readers += [_read_timestamps, _read_respelled_timestamps] if contract.reads("date") else []
    first, *others = *(readers if len(texts) > _MIN_CELLS_TO_CAST else []), _read_distinct
    cells = first(texts, contract)
    filled = np.asarray(texts.is_valid())
    for read in others:
        rest = np.flatnonzero(filled & (cells["kind"] == Kind.BLANK))
        if len(rest) >= (1 if read is _read_distinct else _MIN_CELLS_IN_BULK):
            cells[rest] = read(texts.take(rest), contract)

    tags = cells["kind"] * np.uint8(len(Sign)) + cells["sign"]
    for tag, count in enumerate(np.bincount(tags).tolist()):
        kind, sign = divmod(tag, len(Sign))
        if count and sign:
            example = texts[(tags == tag).argmax()].as_py()
            current_evidence().add(_SETTINGS[Kind(kind)], Sign(sign), count, example, column)
    return cells[["kind", "value"]].astype(CELL)


def _read_plain_numbers(texts: pa.Array, contract: Contract) -> np.ndarray:
    """Numbers such as -1234.5, with the contract's decimal mark. The rest stay blank."""
    texts, numbers = _plain_numbers(texts, contract.decimal or ".")
    plain = (abs(numbers) < contract.ids_from) & ~_may_be_codes(texts, contract)
    cells = cells_of(np.where(plain, numbers, np.nan), Kind.NUMBER, SIGNED_CELL)
    point = pc.find_substring(texts, ".").fill_null(-1).to_numpy()
    cells["sign"] = np.uint8(Sign.AGREES) * (plain & (point >= 0))
    three_decimals = pc.binary_length(texts).fill_null(0).to_numpy() - point == 4
    places = np.flatnonzero(plain & three_decimals)
    may_be_thousands = pc.match_substring_regex(texts.take(places), r"^[-+]?[1-9]\d{0,2}\.\d{3}$")
    cells["sign"][places[np.asarray(may_be_thousands)]] = Sign.AMBIGUOUS
    return cells


def _plain_numbers(texts: pa.Array, mark: str) -> tuple[pa.Array, np.ndarray]:
    """Their texts with a decimal point and their values, with null and NaN for other cells."""
    with suppress(pa.ArrowInvalid):  # most columns hold nothing else
        if mark == ".":
            texts[:100].cast(pa.float64())  # a whole column of words would take long to fail
            return texts, np.asarray(texts.cast(pa.float64()))
    plain = pc.match_substring_regex(texts, rf"^-?\d{{1,15}}([{mark}]\d{{1,30}})?([eE][-+]\d\d)?$")
    texts = pc.replace_substring(pc.if_else(plain, texts, None), mark, ".")
    return texts, np.asarray(texts.cast(pa.float64()))


def _read_amounts(texts: pa.Array, contract: Contract) -> np.ndarray:
    """Numbers such as ($1,234.50). Each shape, here ($1,111.11), is read once for its scale."""
    is_amount = np.asarray(pc.match_substring_regex(texts, _AMOUNT).fill_null(False))
    places = np.flatnonzero(is_amount & ~_may_be_codes(texts, contract))
    cells = np.zeros(len(texts), SIGNED_CELL)
    if not len(places):
        return cells
    amounts = texts.take(places)
    digits = pc.replace_substring_regex(amounts, r"\D+", "")
    shapes = _shapes(amounts, pc.starts_with(digits, "0")).dictionary_encode()
    examples = read_texts(shapes.dictionary.to_pylist(), contract)
    unscaled = np.asarray(pc.replace_substring_regex(shapes.dictionary, r"\D+", "").cast("float64"))
    usable = (examples["kind"] == Kind.NUMBER) & (unscaled > 0) & (unscaled < _EXACT_DIGITS)
    ratios = unscaled[usable] / examples["value"][usable]
    divisors = np.full(len(examples), np.nan)
    divisors[usable] = np.copysign(10.0 ** np.rint(np.log10(abs(ratios))), ratios)

    shape = shapes.indices.to_numpy()
    found = cells_of(np.asarray(digits.cast("float64")) / divisors[shape], Kind.NUMBER, SIGNED_CELL)
    found["sign"] = (examples["sign"] * usable)[shape]
    cells[places] = found
    return cells


def _shapes(texts: pa.Array, leading_zero: pa.Array) -> pa.Array:
    """Each digit as 1, but for a leading 0: unlike 1,111 the number 0,111 has only one reading."""
    valid, offsets, content = texts.buffers()
    ones = pa.py_buffer(content.to_pybytes().translate(_ONES))
    shapes = pa.Array.from_buffers(texts.type, len(texts), [valid, offsets, ones])
    with_zero = pc.replace_substring(shapes, "1", "0", max_replacements=1)
    return pc.if_else(leading_zero, with_zero, shapes)


def _may_be_codes(texts: pa.Array, contract: Contract) -> np.ndarray:
    """(N,) bool. By the rules of format 1, `02` can be a code among numbers."""
    if contract.padded_codes or (contract.known and contract.known.by_look):
        return np.asarray(pc.match_substring_regex(texts, "^0[0-9]").fill_null(False))
    return np.zeros(len(texts), bool)


def _read_timestamps(texts: pa.Array, contract: Contract) -> np.ndarray:
    """The dates with a time: each day is parsed once, and the time of day is added."""
    parts = pc.extract_regex(texts, _TIMESTAMP)
    places, parts = np.flatnonzero(parts.is_valid()), parts.drop_null()
    day, hour_text, zone = (parts.field(name) for name in ("day", "hour", "zone"))
    hour = hour_text.cast(pa.int64()).to_numpy()
    has_am_or_pm = np.asarray(pc.match_substring_regex(zone, r"(?i)\b[ap]m?\b"))
    is_plain = hour < np.where(has_am_or_pm, 13, 24)  # any other hour is left to the parser
    hour = np.where(has_am_or_pm, hour % 12, hour)
    midnight, zero_minutes, nothing = (pa.scalar(text, texts.type) for text in ("00", ":00", ""))
    parsed_hour = pc.if_else(is_plain, midnight, hour_text)
    starts = pc.binary_join_element_wise(day, parsed_hour, zero_minutes, zone, nothing)
    found = _read_distinct(starts, contract)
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


def _read_respelled_timestamps(texts: pa.Array, contract: Contract) -> np.ndarray:
    for pattern, usual in values.RESPELLINGS.items():
        texts = pc.replace_substring_regex(texts, pattern, usual)
    return _read_timestamps(texts, contract)


def _read_distinct(texts: pa.Array, contract: Contract) -> np.ndarray:
    encoded = texts.fill_null("").dictionary_encode()
    return read_texts(encoded.dictionary.to_pylist(), contract).take(encoded.indices.to_numpy())
