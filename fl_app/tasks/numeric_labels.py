"""A table's label as a quantity: when it is one, and how its numbers are read.

It is one exactly if the roles have a contract for it. The rows then hold its numbers among their
inputs, and each row that has one has the label `NUMBER`.
"""

from dataclasses import replace

import numpy as np
import pandas as pd

from fl_app.config.data import Data
from fl_app.data.cells import Kind
from fl_app.data.columns import column, column_key
from fl_app.data.contracts import settle
from fl_app.data.labels import MAX_CLASSES, categorical
from fl_app.data.typed import read_column
from fl_app.errors import UserError
from fl_app.log import log
from fl_app.tasks.encoders.column_cells import role_cells
from fl_app.tasks.rows import Rows

NUMBER = "<number>"
QUANTITY = "QUANTITY"  # the key of the numbers in `Rows.inputs`; a column's key has no capitals
LARGEST_LABEL = 2.0**100
_SAMPLED_ROWS = 100_000
_MOST_GRADES = 10  # different numbers that are classes even if some are fractions
_MOST_CODES = 50  # different whole numbers that are classes whatever they are
_BANDS = 5


def has_quantity(roles: Data) -> bool:
    """Whether the label is read as a number."""
    if not roles.label:
        return False
    key = column_key(roles.label)
    return any(contract.key == key and contract.kind == "number" for contract in roles.contracts)


def with_label_contract(frame: pd.DataFrame, data: Data, declared: bool, where: str) -> Data:
    """The roles with a contract for the label, if it is `declared` a quantity or plainly is one."""
    names_classes = data.classes or data.positive or data.counterparty
    if declared and names_classes:
        raise UserError(
            "A quantity has no classes; leave out data.classes, data.positive and "
            "data.counterparty, or set task.predict=class."
        )
    cells = column(frame, data, "label", where)
    sample = cells.iloc[:: len(cells) // _SAMPLED_ROWS + 1]
    if not declared and (names_classes or sample.nunique() <= _MOST_GRADES):
        return data
    name = str(cells.name)
    # The other columns may show what a comma in the label means.
    decimals = {contract.decimal for contract in data.contracts} - {None}
    (contract,) = settle(frame, [name], data)
    if contract.decimal is None and len(decimals) == 1:
        contract = contract.but(decimal=decimals.pop())
    if not declared and contract.kind != "number":
        return data
    contract = contract.but(kind="number")
    read = read_column(sample, contract)
    numbers = read["value"][read["kind"] == Kind.NUMBER]
    if not declared and not _is_plainly_a_quantity(numbers):
        return data
    if len(numbers) <= np.count_nonzero(read["kind"] == Kind.TEXT):
        raise UserError(f'{where}: task.predict=number needs numbers in the label "{name}".')
    if not declared:
        log.info('%s: "%s" is taken for a quantity; task.predict=class says no.', where, name)
    others = (other for other in data.contracts if other.key != contract.key)
    return data.but(contracts=(*others, contract))


def numeric_labels(
    frame: pd.DataFrame, data: Data, where: str
) -> tuple[pd.Categorical, np.ndarray]:
    """Each row's label, and its number (N,). A cell that holds none is blank, and NaN."""
    cells = role_cells(frame, data, "label", where)
    is_number = (cells["kind"] == Kind.NUMBER) & (abs(cells["value"]) < LARGEST_LABEL)
    labels = categorical(is_number.astype(np.int8) - 1, [NUMBER])
    return labels, np.where(is_number, cells["value"], np.nan)


def in_bands(rows: Rows) -> Rows:
    """Labelled rows with a few classes of about equal size, lowest first, in place of numbers."""
    numbers = rows[QUANTITY]
    tops = np.unique(np.quantile(numbers, np.arange(1, _BANDS + 1) / _BANDS, method="lower"))
    names = [f"up to {top:.15g}" for top in tops]
    return replace(rows, labels=categorical(np.searchsorted(tops, numbers), names))


def _is_plainly_a_quantity(numbers: np.ndarray) -> bool:
    distinct = np.unique(numbers)
    if (distinct % 1).any():
        return len(distinct) > _MOST_GRADES
    if len(distinct) > min(MAX_CLASSES, max(20, len(numbers) / 2)):
        return True
    if len(distinct) <= _MOST_CODES:
        return False
    # Many classes are often numbered from 0 or 1 on, without gaps.
    return not (distinct[0] in (0, 1) and distinct[-1] - distinct[0] < 1.02 * len(distinct))
