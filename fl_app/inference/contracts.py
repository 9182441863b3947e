"""The contracts by which a trained model reads new rows."""

from collections.abc import Iterator

import pandas as pd

from fl_app.config.contract import ColumnKind, Contract, Known
from fl_app.config.data import Data, Reading
from fl_app.data.columns import column_key
from fl_app.data.contracts import contracts_of, declared_settings
from fl_app.data.values import text_of
from fl_app.inference.model import ModelSpec
from fl_app.tasks.encoders.cells import Kind
from fl_app.tasks.encoders.column import Column, columns_of
from fl_app.tasks.task import Rows

_EXPECTED: dict[ColumnKind | None, str] = {
    "number": "a number",
    "flag": "a number, yes or no",
    "date": "a date",
    "category": "a category",
}
_HIDDEN_KINDS: dict[Kind, ColumnKind] = {Kind.NUMBER: "flag", Kind.DATE: "date"}


def roles_for(spec: ModelSpec, reading: Reading) -> Data:
    """The model's roles for rows that are spelled as `reading` says, with complete contracts."""
    roles = spec.roles.but(**dict(reading))
    columns = columns_of(spec.agreed)
    keys = dict.fromkeys([*(contract.key for contract in roles.contracts), *columns])
    contracts = []
    for contract in contracts_of(roles, keys):
        contract = contract.but(**declared_settings(reading))
        column = columns.get(contract.key)
        if column:
            # A run that settled no kinds did not look for blanks either.
            blanks = contract.blanks if contract.kind else column.may_be_blank
            blanks |= contract.key in map(column_key, roles.lacks)
            known = Known(column.text_levels, 32 - column.shift, spec.format, blanks)
            contract = contract.but(known=known, kind=contract.kind or _agreed_kind(column))
        contracts.append(contract)
    return roles.but(contracts=tuple(contracts))


def misfits(frame: pd.DataFrame, rows: Rows, roles: Data) -> dict[int, str]:
    """By position, a note on each row with a cell that the model cannot judge."""
    notes: dict[int, list[str]] = {}
    for contract in roles.contracts:
        if contract.kind in _EXPECTED and rows.has_cells(contract.key):
            for position, note in _notes(frame, rows, contract):
                notes.setdefault(position, []).append(note)
    return {position: "; ".join(found) for position, found in notes.items()}


def _notes(frame: pd.DataFrame, rows: Rows, contract: Contract) -> Iterator[tuple[int, str]]:
    cells, known = rows[contract.key], contract.known
    kinds = cells["kind"].tobytes()  # for a single row, bytes are far quicker to search
    # An event may leave out its attributes.
    has_odd_blanks = known and not known.blanks and rows.cases is None and Kind.BLANK in kinds
    has_words = known and not contract.has_codes and Kind.TEXT in kinds
    if not (has_odd_blanks or has_words):
        return
    name = next((name for name in frame.columns if column_key(name) == contract.key), None)
    if name is None:  # a computed feature, such as a card's history
        return
    if has_odd_blanks:
        for position in rows.positions[cells["kind"] == Kind.BLANK].tolist():
            yield position, f"{name}: it is blank, and training had too few blanks to learn from"
    if known and has_words:
        words, spelled = cells["kind"] == Kind.TEXT, list(frame[name])
        for code, position in zip(cells["value"][words], rows.positions[words], strict=True):
            if not known.has(int(code)):
                cell = text_of(spelled[position]) or "an earlier cell"
                yield int(position), f'{name}: "{cell[:40]}" is not {_EXPECTED[contract.kind]}'


def _agreed_kind(column: Column) -> ColumnKind | None:
    """What the counts show, for a model that has no contract: a server's, or a private one."""
    if column.hidden:
        return _HIDDEN_KINDS.get(column.hidden_kind)
    if not column.numbers:
        return "category" if column.text_levels else None
    if len(column.text_levels) > 1 or (column.number and column.date):
        return None
    if not column.number:
        return "date"
    centre, scale = column.number
    return "flag" if -0.5 < centre < 2 and scale <= 1 else "number"
