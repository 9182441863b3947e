"""Settling each column's contract from a training file."""

import re
from collections.abc import Iterable, Sequence

import numpy as np
import pandas as pd

from fl_app.config.column_contract import LARGEST_EXACT, ColumnKind, Contract
from fl_app.config.data import Data, Reading
from fl_app.data.cells import Kind
from fl_app.data.codes import PADDED, digit_codes, padded_width, word_of
from fl_app.data.columns import column_key
from fl_app.data.conventions import CHOICES, CONVENTIONS, Evidence, Sign
from fl_app.data.labels import TRUTH
from fl_app.data.marks import CLOCK, marks_in
from fl_app.data.times import last_year, stamp_days
from fl_app.data.typed import read_column
from fl_app.data.values import looks_like_date, texts
from fl_app.errors import UserError

_SAMPLE_ROWS = 20_000
_MAX_CODES = 50  # different values, as a column of codes has
_MAX_TYPO_ROWS = 4  # rows
_MAX_WORDS, _MIN_WORD_ROWS, _MIN_WORD_SHARE = 10, 5, 0.0005  # for `Contract.words`
_CODE_SHARE = 0.02  # of cells such as 007, from which on a column holds codes
_VERSION = r"[0-9]\.[0-9]{1,2}\.[0-9]{2}"  # 1.2.10, which is a date only beside one such as 13.2.10
_SHORT_DATE = r"(?:0[2-9]|[1-3][0-9])[-/][01][0-9][-/](?:[0-2][0-9]|3[01])(?:[ T].*)?"
_ROUND_THOUSANDS = re.compile(r"[^0-9.,]*[1-9][0-9]{0,2}\.[0-9][0-9]0[^0-9]*")
_WHOLE = "[^0-9.,]*[1-9][0-9]*[^0-9]*"


def contracts_of(data: Data, keys: Iterable[str]) -> list[Contract]:
    """The contracts of these columns. Without one, each cell is what it looks like."""
    settled = {contract.key: contract for contract in data.contracts}
    return [settled.get(key) or _declared(key, data) for key in keys]


def declared_settings(reading: Reading) -> dict[str, str | bool]:
    """The conventions that the user has set."""
    given = {setting: getattr(reading, setting) for setting in CHOICES}
    return {setting: value for setting, value in given.items() if value is not None}


def settle(frame: pd.DataFrame, names: Iterable[str], data: Data) -> tuple[Contract, ...]:
    """A contract for each of these columns."""
    sample = frame.iloc[:: len(frame) // _SAMPLE_ROWS + 1]
    contracts, shown = {}, {}
    for name in names:
        contracts[name], shown[name] = _settle_kind(sample[name], data)
        if contracts[name].has_codes and contracts[name].is_time:  # a counter such as 001
            contracts[name] = contracts[name].but(kind=None)
    for setting, (usual, other) in CONVENTIONS.items():
        if getattr(data, setting) is not None:
            continue
        anywhere = _conventions_shown(shown.values(), setting)
        for name, contract in contracts.items():
            own = _conventions_shown([shown[name]], setting)
            counts = shown[name].counts
            shown_signs = own or anywhere
            if shown_signs == {Sign.AGREES}:
                contracts[name] = contract.but(**{setting: usual})
            elif shown_signs == {Sign.CONTRADICTS}:
                contracts[name] = contract.but(**{setting: other})
            elif not shown_signs and setting == "decimal" and counts[setting, Sign.AMBIGUOUS]:
                _refuse_round_thousands(sample[name])
    return tuple(contracts.values())


def merged(files: Sequence[Sequence[Contract]]) -> tuple[Contract, ...]:
    """The contracts for a model of several files: what the files do not disagree on."""
    by_key: dict[str, list[Contract]] = {}
    for contracts in files:
        for contract in contracts:
            by_key.setdefault(contract.key, []).append(contract)
    return tuple(map(_merged, by_key.values()))


def _merged(contracts: list[Contract]) -> Contract:
    kinds = {contract.kind for contract in contracts} - {None}
    if kinds == {"number", "flag"}:
        kinds = {"number"}
    elif kinds == {"category", "text"}:
        kinds = {"category"}
    decimals = {contract.decimal for contract in contracts} - {None}
    orders = {contract.dayfirst for contract in contracts} - {None}
    is_one_kind = len(kinds) == 1
    widths = {contract.width for contract in contracts}
    return Contract(
        key=contracts[0].key,
        kind=kinds.pop() if is_one_kind else None,
        decimal=decimals.pop() if len(decimals) == 1 else None,
        dayfirst=orders.pop() if len(orders) == 1 else None,
        blanks=any(contract.blanks for contract in contracts),
        clocks=any(contract.clocks for contract in contracts),
        padded_codes=all(contract.padded_codes for contract in contracts),
        is_time=contracts[0].is_time,
        words=tuple(sorted({word for contract in contracts for word in contract.words})),
        marks=tuple(sorted({mark for c in contracts for mark in c.marks})) if is_one_kind else (),
        stamps=any(contract.stamps for contract in contracts),
        last_year=min(contract.last_year for contract in contracts),
        width=widths.pop() if len(widths) == 1 else 0,
    )


def _declared(key: str, data: Data) -> Contract:
    kind: ColumnKind | None = "category" if key in map(column_key, data.categories) else None
    time = any(key == column_key(name) for name in (data.time, data.order) if name)
    return Contract(key=key, kind=kind, decimal=data.decimal, dayfirst=data.dayfirst, is_time=time)


def _settle_kind(column: pd.Series, data: Data) -> tuple[Contract, Evidence]:
    """The contract with its kind, and what the column shows about conventions."""
    contract, evidence = _declared(column_key(str(column.name)), data), Evidence()
    # A file's format can declare codes. Yes and no stay a flag, as they are in any other format.
    is_declared = column.dtype == "category" and not data.raw
    if is_declared and not _says_yes_and_no(column):
        contract = contract.but(kind="category", looks_numeric=True)
    if contract.kind is None:
        with evidence.collected():
            cells = read_column(column, contract)
        if data.raw:
            contract = _as_in_format_1(contract, cells, evidence)
        else:
            numeric = np.isin(cells["kind"], [Kind.NUMBER, Kind.DATE])
            is_amount = contract.key == column_key(data.amount or "")
            kind = _kind(column, cells, may_be_codes=not is_amount)
            clocks = kind not in ("number", "flag") or _has_clocks(column)
            contract = contract.but(kind=kind, clocks=clocks, looks_numeric=bool(numeric.any()))
            if not contract.has_codes:
                contract = contract.but(words=_common_words(column, cells))
                contract = _with_spelling(contract, column, cells)
    if contract.kind == "date" and data.dayfirst is None and column.dtype.kind != "M":
        _refuse_year_first(column)
    if contract.has_codes:
        return contract.but(width=padded_width(digit_codes(column))), Evidence()
    return contract, evidence


def _with_spelling(contract: Contract, column: pd.Series, cells: np.ndarray) -> Contract:
    """With the marks of its numbers or dates, and how its times and years are written."""
    is_date, is_number = cells["kind"] == Kind.DATE, cells["kind"] == Kind.NUMBER
    if contract.is_time and contract.kind == "number":
        are_stamps = ~np.isnan(stamp_days(cells["value"][is_number]))
        if are_stamps.mean() > 1 - _CODE_SHARE:
            return contract.but(kind="date", stamps=True, marks=(CLOCK,))
    if contract.kind == "date":
        contract = contract.but(last_year=last_year(column[is_date], cells["value"][is_date]))
    return contract.but(marks=marks_in(column[is_date | is_number], contract))


def _as_in_format_1(contract: Contract, cells: np.ndarray, evidence: Evidence) -> Contract:
    """No kind. `n/a` is a word beside other words, and `02` a code unless there are decimals."""
    only_typed = not (cells["kind"] == Kind.TEXT).any() and (cells["kind"] != Kind.BLANK).any()
    has_decimals = any(setting == "decimal" for setting, _ in evidence.examples)
    return contract.but(blanks=bool(only_typed), padded_codes=not has_decimals)


def _common_words(column: pd.Series, cells: np.ndarray) -> tuple[str, ...]:
    is_word = cells["kind"] == Kind.TEXT
    if not is_word.any():
        return ()
    counts = texts(column[is_word]).map(word_of).value_counts()[:_MAX_WORDS]
    return tuple(sorted(counts.index[counts >= max(_MIN_WORD_ROWS, _MIN_WORD_SHARE * len(cells))]))


def _has_clocks(column: pd.Series) -> bool:
    """Whether a column of numbers holds times. In any other, `9:50` is a slip."""
    if column.dtype.kind in "fiub":
        return False
    return bool(texts(column).str.contains(":", regex=False).any())


def _says_yes_and_no(column: pd.Series) -> bool:
    answers = {TRUTH.get(word_of(str(name))) for name in column.cat.categories}
    return answers == {True, False}


def _kind(column: pd.Series, cells: np.ndarray, may_be_codes: bool) -> ColumnKind | None:
    """What most cells are, unless there are signs of codes."""
    filled = cells["kind"] != Kind.BLANK
    cells = cells.compress(filled)
    if not len(cells):
        return None
    numbers = cells["value"][cells["kind"] == Kind.NUMBER]
    dates = cells["value"][cells["kind"] == Kind.DATE]
    are_measured = len(np.unique(numbers[numbers % 1 != 0])) > _MAX_CODES
    if len(numbers) == len(cells) and (are_measured or column.dtype.kind in "fiu"):
        return _number_or_flag(numbers)
    if column.dtype.kind == "M":
        return "date"
    spelled = texts(column[filled]).str.strip()
    words = spelled[cells["kind"] == Kind.TEXT]
    if len(dates) > len(numbers):
        # Sort codes such as 20-10-15 show themselves by others such as 40-47-84.
        impossible = words[[looks_like_date(word) for word in words]]
        are_codes = len(impossible) > 1 and impossible.nunique() > len(np.unique(dates)) / 10
        are_versions = spelled[cells["kind"] == Kind.DATE].str.fullmatch(_VERSION).all()
        fits = _is_mostly_typed(dates, words, len(cells)) and not (are_codes or are_versions)
        return "date" if fits else _category_or_text(cells)
    if _is_mostly_typed(numbers, words, len(cells)) and not (
        may_be_codes and _are_codes(spelled, cells)
    ):
        kind = _number_or_flag(numbers)
        return None if kind == "flag" and len(words) > _CODE_SHARE * len(cells) else kind
    return _category_or_text(cells)


def _is_mostly_typed(parsed: np.ndarray, words: pd.Series, cells: int) -> bool:
    """Whether numbers or dates are most cells, or vary beside a word or two such as `never`."""
    return 2 * len(parsed) > cells or (
        words.nunique() <= 2 and len(np.unique(parsed)) > _MAX_CODES / 2
    )


def _are_codes(spelled: pd.Series, cells: np.ndarray) -> bool:
    """Whether cells that read as numbers are codes: 007, long ids, 3.1 beside 3.10, or NO."""
    is_number = cells["kind"] == Kind.NUMBER
    long = (abs(cells["value"]) >= LARGEST_EXACT) | ~is_number
    ids = spelled.str.fullmatch(PADDED.pattern) | (spelled.str.isdigit() & long)
    if ids.mean() >= _CODE_SHARE:
        return True
    numbers = pd.Series(cells["value"][is_number], spelled[is_number].str.replace(",", "."))
    distinct = numbers[~numbers.index.duplicated()]
    if len(distinct) > _MAX_CODES:
        return False
    only_words = all(word_of(text) in TRUTH and not text.isdigit() for text in distinct.index)
    one_sided = only_words and distinct.nunique() == 1 and not is_number.all()
    return one_sided or (not distinct.is_unique and _are_versions(numbers.index.value_counts()))


def _are_versions(rows: pd.Series) -> bool:
    """Whether 3.1 beside 3.10 are two codes, given the rows of each spelling of a number.

    They are not if one is a slip, or among prices such as 4.5 and 4.50, 9.9 and 9.90.
    """
    rows = rows[rows.index.str.fullmatch(r"[0-9]+\.0*[1-9][0-9]*")]
    numbers = rows.index.astype(float)
    is_typo = (rows <= _MAX_TYPO_ROWS) & (
        rows <= _CODE_SHARE * rows.groupby(numbers).transform("sum")
    )
    spellings = numbers[~is_typo].value_counts()
    doubled = spellings.index[spellings > 1]
    are_prices = len(doubled) >= 3 and (doubled % 1 >= 0.5).any()
    return len(doubled) > 0 and not are_prices


def _number_or_flag(numbers: np.ndarray) -> ColumnKind:
    return "flag" if np.isin(numbers, [0, 1]).all() else "number"


def _category_or_text(cells: np.ndarray) -> ColumnKind:
    distinct = len(np.unique(cells["value"]))
    return "text" if distinct > max(_MAX_CODES, 0.7 * len(cells)) else "category"


def _conventions_shown(shown: Iterable[Evidence], setting: str) -> set[Sign]:
    """Which conventions some cells can only be read by."""
    signs = Sign.AGREES, Sign.CONTRADICTS
    return {sign for evidence in shown for sign in signs if evidence.counts[setting, sign]}


def _refuse_round_thousands(column: pd.Series) -> None:
    """93.994 is a plain number, but whoever writes 950 and 1.200 may well mean 1200."""
    spelled = texts(column).dropna().str.strip()
    thousands = spelled[spelled.str.fullmatch(_ROUND_THOUSANDS.pattern)]
    if len(thousands) and spelled.str.fullmatch(_WHOLE).any():
        raise UserError(
            f'"{thousands.iloc[0]}" in column "{column.name}" can be read in two ways, so set '
            f"{CHOICES['decimal']}"
        )


def _refuse_year_first(column: pd.Series) -> None:
    """With the year first, dates such as 24-03-13 would seem to fall on one day in many years."""
    spelled = texts(column).dropna().str.strip()
    short = spelled[spelled.str.fullmatch(_SHORT_DATE)]
    days, years = short.str[:2].nunique(), short.str[6:8].nunique()
    if len(short) > 0.9 * len(spelled) and years > 2 * days + 2:
        raise UserError(
            f'"{short.iloc[0]}" in column "{column.name}" seems to begin with its year, so save '
            "it with four digits, or set data.dayfirst if the year does come last"
        )
