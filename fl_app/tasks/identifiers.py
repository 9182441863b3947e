"""Columns that a table's model leaves out by default: identifiers, and trends over time.

A model that learns who paid fails on new customers, and carries their hashes to other sites.
"""

import re
from collections.abc import Collection

import numpy as np
import pandas as pd

from fl_app.config.data import Data
from fl_app.data.cells import Kind
from fl_app.data.columns import column_key
from fl_app.data.values import texts
from fl_app.errors import UserError
from fl_app.log import log
from fl_app.tasks.rows import Rows

_SAMPLE_ROWS = 5_000
_MIN_ROWS = 50  # rows, to judge a column by its cells
_MAX_BRANDS = 20  # different values; a column `card` with fewer holds brands, not cards

_OWNER = (
    "(credit ?|debit ?)?card( ?holder)?|cc|acc(oun)?t|cust(omer)?|client|user|person|member|patient"
    "|employee|holder|payer|sender|device"
)
_ROW = "row|record|transaction|trans|txn?|payment|order|invoice|claim|policy|loan|application"
_NUMBER = "id|uuid|guid|key|no|nr|num|number|ref|reference|hash|token"
_NAME = re.compile(
    rf"({_OWNER})( ?({_NUMBER}|name))?|({_ROW}) ?({_NUMBER})|(first|last|full|given|sur) ?name"
    r"|id|uuid|guid|name|pan|iban|ssn|e ?mail( address)?|(tele)?phone( number)?|street( address)?"
)
_DECIMAL = re.compile(r"-?[0-9]+[.,][0-9]*[1-9][0-9]*")
_ENDS_AS_ID = re.compile(r".*\b(id|no|nr|num|number|ref|index)")
_PERSONAL = (
    r"[2-6][0-9]{3}(?:[ -]?[0-9*xX]){8,14}[0-9]"  # a card number, perhaps masked
    r"|[A-Z]{2}[0-9]{2}(?: ?[A-Z0-9]){11,30}"  # an IBAN
    r"|[^@ ]+@[^@ ]+\.[A-Za-z]+"
    r"|[0-9a-fA-F-]{32,64}"  # a UUID or a hash
)


def identifiers_among(frame: pd.DataFrame, data: Data, where: str) -> tuple[str, ...]:
    """The features that identify a person or a row."""
    wanted = set(map(column_key, (*data.categories, data.amount or "")))
    found = tuple(
        name
        for name in data.columns
        if column_key(name) not in wanted and is_identifier(frame[name])
    )
    for name in found:
        log.warning(
            '%s: "%s" identifies a person or a row and is left out; data.columns can keep it.',
            where,
            name,
        )
        is_random_split = not (data.time or data.group or data.split)
        if is_random_split and frame[name].dropna().duplicated().mean() > 0.1:
            log.warning(
                '%s: the random split puts rows of one "%s" both in training and in the test, '
                'which flatters the results; set data.time, or "data.group=%s".',
                where,
                name,
                name,
            )
    return found


def trends_among(rows: Rows, times: np.ndarray, data: Data, where: str) -> tuple[str, ...]:
    """The features that follow time, so that later rows would lie outside all that was learnt."""
    step = len(rows) // _SAMPLE_ROWS + 1
    sample = rows.take(np.arange(0, len(rows), step))
    found = []
    for name in data.columns:
        cells = sample[column_key(name)]
        ordered = np.isin(cells["kind"], [Kind.NUMBER, Kind.DATE])
        if is_trend(cells["value"][ordered], times[::step][ordered]):
            log.warning(
                '%s: "%s" only follows time and is left out; data.columns can keep it.', where, name
            )
            found.append(name)
    return tuple(found)


def without_columns(data: Data, names: Collection[str], where: str) -> Data:
    """`data` without these features."""
    keys = set(map(column_key, names))
    columns = tuple(name for name in data.columns if column_key(name) not in keys)
    if data.columns and not columns:
        raise UserError(
            f"{where} has only identifiers and trends; list its features in data.columns."
        )
    return data.but(columns=columns)


def _is_named_as_identifier(name: str) -> bool:
    return bool(_NAME.fullmatch(_words(name)))


def is_identifier(column: pd.Series) -> bool:
    """Whether a column says which person, card or row it is."""
    has_decimals = all(_DECIMAL.fullmatch(str(cell)) for cell in column.array[:5])
    if has_decimals and not _is_named_as_identifier(str(column.name)):  # as most of a wide table's
        return False
    sample = column.iloc[:: len(column) // _SAMPLE_ROWS + 1].dropna()
    if sample.dtype.kind in "Mb" or (sample.dtype.kind == "f" and (sample % 1).any()):
        return False
    cells = texts(sample).dropna().str.strip()
    distinct = cells.nunique()
    if _is_named_as_identifier(str(column.name)):
        return distinct > min(_MAX_BRANDS, len(cells) // 2)
    if len(cells) < _MIN_ROWS:
        return False
    if distinct > _MAX_BRANDS and cells.str.fullmatch(_PERSONAL).mean() > 0.9:
        return True
    if distinct < 0.99 * len(cells):
        return False
    # Each row has its own value. So have amounts and times, which are no identifiers.
    if not cells.str.fullmatch("[0-9]{1,15}").all():
        return cells.str.fullmatch(r"[A-Za-z]+[-_]?[0-9]+").mean() > 0.9
    numbers = cells.astype("int64")
    counts_rows = numbers.is_monotonic_increasing and np.ptp(numbers) < len(column)
    return counts_rows or bool(_ENDS_AS_ID.fullmatch(_words(str(column.name))))


def is_trend(values: np.ndarray, times: np.ndarray) -> bool:
    """Whether nearly all the latest of these (N,) values lie beyond those of the earlier half."""
    if len(values) < _MIN_ROWS:
        return False
    middle, late = np.quantile(times, [0.5, 0.8])
    earlier, latest = values[times <= middle], values[times > late]
    if not len(latest):
        return False
    low, high = np.quantile(earlier, [0.02, 0.98])
    return bool(max((latest > high).mean(), (latest < low).mean()) > 0.9)


def _words(name: str) -> str:
    """`CustomerID` and `customer_id` as `customer id`."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)
    return column_key(re.sub(r"[\W_]+", " ", spaced))
