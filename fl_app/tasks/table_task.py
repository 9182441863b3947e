"""Reading a table: one label for each row, predicted from the other columns."""

from collections.abc import Iterator
from typing import Literal

import numpy as np
import pandas as pd
from pydantic.dataclasses import dataclass

from fl_app.config.data import ROLES, Data, Tag, tagged, used_by
from fl_app.data.columns import ROW_NAMES, column_key, find_column
from fl_app.data.contracts import contracts_of
from fl_app.data.times import date_and_clock
from fl_app.data.values import SECONDS_A_DAY, unix_units
from fl_app.errors import UserError
from fl_app.log import log
from fl_app.tasks.encoders.column import columns_of
from fl_app.tasks.encoders.column_cells import Kind, hash_rows, read_cells, role_cells
from fl_app.tasks.encoders.table import TableEncoder
from fl_app.tasks.numeric_labels import QUANTITY, has_quantity, numeric_labels, with_label_contract
from fl_app.tasks.task import Rows, Schema, column, labels_of

HOUR, WEEKDAY = "time: hour", "time: weekday"
_NO_FEATURES = [r for r in ROLES if used_by(r, "fraud") and r not in tagged(Tag.FEATURE)]
_GIVE_FEATURES = "time", "entity", "amount", "counterparty"


@dataclass(frozen=True)
class Table(TableEncoder):
    """Reads a table in which each row stands for itself."""

    # None leaves it to the label. Stored runs that lack the setting had classes.
    predict: Literal["class", "number"] | None = "class"

    takes_records = True
    is_table = True

    def roles(self, frame: pd.DataFrame, data: Data, where: str) -> Data:
        label = str(column(frame, data, "label", where).name)
        for role in _GIVE_FEATURES:
            if column_key(getattr(data, role) or "") == column_key(label):
                raise UserError(
                    f'data.{role} would make features of the label "{label}", which is not known '
                    "at prediction time; leave it out."
                )
        unused = {
            column(frame, data, role, where).name for role in _NO_FEATURES if getattr(data, role)
        }
        unused.update(date_and_clock(data.time or "", frame.columns))
        unused.update(*(columns_named(frame, name, "data.drop", where) for name in data.drop))
        row_names = set(filter(ROW_NAMES.fullmatch, frame.columns)) - unused
        if row_names and not data.columns:
            log.info("%s: the unnamed first column is taken for row names and left out.", where)
            unused |= row_names
        allowed = [
            c for name in data.columns for c in columns_named(frame, name, "data.columns", where)
        ]
        columns = tuple(name for name in allowed or frame.columns if name not in unused)
        if not columns:
            raise UserError(f"{where} has no column left to predict from.")
        return data.but(columns=columns)

    def rows(self, frame: pd.DataFrame, data: Data, where: str) -> Rows:
        names, cells = read_cells(frame, list(data.columns), data, "features", where)
        positions = np.arange(len(frame))
        # The keys decide the split, which rows without a label do not need.
        keys = hash_rows(cells, len(frame)) if data.label else positions.astype(np.uint64)
        if has_quantity(data):
            labels, cells[QUANTITY] = numeric_labels(frame, data, where)
        else:
            labels = labels_of(frame, data, where)
        rows = Rows(cells, labels, keys, positions, columns=names)
        if data.time and not data.raw:
            rows = rows.with_columns(calendar_columns(frame, data, where), positions)
        return rows

    def settled_roles(self, frame: pd.DataFrame, data: Data, where: str) -> Data:
        """A label may be a quantity. A time that only counts up has no hour or weekday."""
        if self.predict != "class":
            data = with_label_contract(frame, data, self.predict == "number", where)
        if not data.time:
            return data
        _, dated = sampled_times(frame, data, where)
        return data if dated.any() else data.but(raw=True)

    def targets(self, rows: Rows, schema: Schema) -> np.ndarray:
        if schema.quantity is None:
            return super().targets(rows, schema)
        if QUANTITY not in rows.inputs:
            return np.full(len(rows), np.nan)
        return schema.quantity.standardised(rows[QUANTITY])

    def needs_clock(self, schema: Schema) -> bool:
        columns = columns_of(schema)
        calendar = [columns[key] for key in (HOUR, WEEKDAY) if key in columns]
        return any(column.number and column.number[1] > 1 for column in calendar)


def read_times(frame: pd.DataFrame, roles: Data, where: str) -> tuple[np.ndarray, np.ndarray]:
    """(N,) seconds, NaN where blank, and (N,) whether they count from 1970.

    Dates and Unix times do. Other numbers count `data.time_unit`, unless the model needs a clock.
    """
    cells = role_cells(frame, roles, "time", where)
    is_date, is_number = cells["kind"] == Kind.DATE, cells["kind"] == Kind.NUMBER
    values = np.where(is_number, cells["value"], np.nan)
    units = unix_units(values)
    is_unix = ~np.isnan(units)
    (contract,) = contracts_of(roles, [column_key(str(roles.time))])
    values = np.where(is_unix | contract.needs_clock, values / units, values * roles.unit_seconds)
    # Rounded, since days as floats miss whole seconds by a hair.
    seconds = np.where(is_date, np.round(cells["value"] * SECONDS_A_DAY, 3), values)
    return seconds, is_date | is_unix


def calendar_columns(
    frame: pd.DataFrame, roles: Data, where: str
) -> Iterator[tuple[str, np.ndarray]]:
    """The hour (0 to 23) and the weekday (0 is Monday) of `data.time`."""
    seconds, dated = read_times(frame, roles, where)
    seconds = seconds * dated  # a time that only counts up has none, but is no blank
    yield HOUR, np.floor(seconds / 3600) % 24
    yield WEEKDAY, (np.floor(seconds / SECONDS_A_DAY) + 3) % 7  # 1970 began on a Thursday


def sampled_times(frame: pd.DataFrame, roles: Data, where: str) -> tuple[np.ndarray, np.ndarray]:
    """`read_times` of up to a thousand rows from all over the table."""
    return read_times(frame.iloc[:: len(frame) // 1000 + 1], roles, where)


def columns_named(frame: pd.DataFrame, name: str, setting: str, where: str) -> list[str]:
    """The column of that name, or all that a vector column of that name became."""
    if name in frame:
        return [name]
    vector = [part for part in frame.columns if part.startswith(f"{name}[")]
    return vector or [find_column(frame.columns, name, setting, where)]
