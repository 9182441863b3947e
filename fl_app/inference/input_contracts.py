"""The contracts by which a trained model reads new rows."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from fl_app.config.column_contract import ColumnKind, Contract, Known
from fl_app.config.data import Data, Reading
from fl_app.config.older_formats import reads_cells_by_look
from fl_app.data.blanks import SHEET_ERRORS
from fl_app.data.codes import hash_words, word_of
from fl_app.data.columns import column_key
from fl_app.data.contracts import contracts_of, declared_settings
from fl_app.data.values import text_of
from fl_app.inference.doubts import UNSURE
from fl_app.inference.saved_model import ModelSpec
from fl_app.tasks.encoders.column import Column, columns_of
from fl_app.tasks.encoders.column_cells import Kind
from fl_app.tasks.task import Rows

_DIGITS = re.compile(r"[0-9]{1,15}(\.[0-9]+)?")
_EXPECTED = {"number": "a number", "flag": "a number, yes or no", "date": "a date"}
_SHEET_ERRORS = frozenset(hash_words(list(map(word_of, SHEET_ERRORS))).tolist())
_HIDDEN_KINDS: dict[Kind, ColumnKind] = {Kind.NUMBER: "flag", Kind.DATE: "date"}


def roles_for(spec: ModelSpec, reading: Reading, needs_clock: bool = False) -> Data:
    """The model's roles for rows that are spelled as `reading` says, with complete contracts."""
    roles = spec.roles.but(**dict(reading))
    if not spec.agreed.columns:  # a text model of format 1 or 2 ignored any that were named
        roles = roles.but(columns=())
    columns = columns_of(spec.agreed)
    time = roles.order or roles.time
    clock = [column_key(time)] if time and needs_clock else []
    keys = dict.fromkeys([*(contract.key for contract in roles.contracts), *columns, *clock])
    by_look = reads_cells_by_look(spec.format)
    contracts = []
    for contract in contracts_of(roles, keys):
        contract = contract.but(**declared_settings(reading), needs_clock=contract.key in clock)
        column = columns.get(contract.key)
        if contract.needs_clock and not column:  # a date will do for a Unix time, and vice versa
            contract = contract.but(kind=None, stamps=contract.stamps or not contract.kind)
        if column:
            contract = contract.but(known=Known(column.text_levels, 32 - column.shift, by_look))
            # Noised counts may miss either the words or the numbers of a column that has both.
            if not contract.kind and not (contract.words and spec.agreed.floor):
                contract = _as_counted(contract, column)
        contracts.append(contract)
    relabel = *_from_numbers(spec.agreed.classes), *roles.relabel
    return roles.but(contracts=tuple(contracts), relabel=relabel)


def misfits(frame: pd.DataFrame, rows: Rows, roles: Data) -> dict[int, str]:
    """By position, a note on each row with a cell that its column cannot hold."""
    notes: dict[int, list[str]] = {}
    for contract in roles.contracts:
        if not (contract.known and rows.has_cells(contract.key)):
            continue
        cells = rows[contract.key]
        expected = _EXPECTED.get(contract.kind or "")
        if expected and _holds(cells, Kind.TEXT):
            words = cells["kind"] == Kind.TEXT
        elif not (expected or _SHEET_ERRORS.isdisjoint(cells["value"].tolist())):
            # Any other word may be a new category.
            words = (cells["kind"] == Kind.TEXT) & np.isin(cells["value"], list(_SHEET_ERRORS))
        else:
            continue
        name = next(name for name in frame.columns if column_key(name) == contract.key)
        spelled = list(frame[name])
        usual = hash_words(contract.words).tolist() if contract.words else []
        for code, position in zip(cells["value"][words], rows.positions[words], strict=True):
            if not (contract.known.has(int(code)) or code in usual):
                cell = text_of(spelled[position]) or "an earlier cell"
                note = f'{name}: "{cell[:40]}" is not {expected or "a value"}'
                notes.setdefault(int(position), []).append(note)
    return {position: "; ".join(found) for position, found in notes.items()}


def never_blank(spec: ModelSpec, roles: Data, inputs: Mapping[str, str]) -> dict[str, str]:
    """Of `inputs`, column names by key, those in which the model has not learnt of blanks."""
    columns, lacking = columns_of(spec.agreed), set(map(column_key, roles.lacks))
    return {
        key: name
        for key, name in inputs.items()
        if key in columns and not columns[key].knows_blanks and column_key(name) not in lacking
    }


def odd_blanks(rows: Rows, names: Mapping[str, str]) -> dict[int, str]:
    """By position, a note on each row with a blank in one of the inputs from `never_blank`."""
    found: dict[int, list[str]] = {}
    for key, name in names.items():
        if rows.has_cells(key) and _holds(rows[key], Kind.BLANK):
            for position in rows.positions[rows[key]["kind"] == Kind.BLANK].tolist():
                found.setdefault(position, []).append(name)
    return {position: f"{', '.join(blank)}: blank, {UNSURE}" for position, blank in found.items()}


def _from_numbers(classes: Sequence[str]) -> list[tuple[str, str]]:
    """Pairs such as (`10`, `010`): what a spreadsheet makes of a class, and of no other one."""
    numbers = {name: str(text_of(float(name))) for name in classes if _DIGITS.fullmatch(name)}
    counts = Counter(numbers.values())
    return [(made, name) for name, made in numbers.items() if made != name and counts[made] == 1]


def _holds(cells: np.ndarray, kind: Kind) -> bool:
    return kind in cells["kind"].tobytes()  # for a single row, bytes are far quicker to search


def _as_counted(contract: Contract, column: Column) -> Contract:
    """What the counts show, for a column whose contract has no kind."""
    kind = _agreed_kind(column)
    blanks = contract.blanks and (kind not in _EXPECTED or column.blank_share > 0)
    return contract.but(kind=kind, blanks=blanks)


def _agreed_kind(column: Column) -> ColumnKind | None:
    if column.hidden:
        return _HIDDEN_KINDS.get(column.hidden_kind)
    if not column.numbers:
        return "category" if column.text_levels else None
    if column.number and column.date:
        return None
    kind: ColumnKind = "date"
    if column.number:
        centre, scale = column.number
        kind = "flag" if -0.5 < centre < 2 and scale <= 1 else "number"
    # Beside several words, the numbers of a flag may be words too, as the country NO is.
    if len(column.text_levels) > 1 and (kind == "flag" or not _has_few_words(column)):
        return None
    return kind


def _has_few_words(column: Column) -> bool:
    """Whether its words, such as `pending` among amounts, hold under half of the filled cells."""
    if not column.shares:
        return False
    is_word = np.array(column.levels) >> (32 - column.shift) == Kind.TEXT
    words = np.sum(column.shares[: len(column.levels)], where=is_word)
    return bool(2 * words < 1 - column.blank_share)
