"""The table task: one label per row, predicted from the other columns."""

import re

import numpy as np
import pandas as pd

from fl_app.config.data import ROLES, Data, Tag, tagged, used_by
from fl_app.data.columns import find_column
from fl_app.errors import UserError
from fl_app.jobs.payments.features import with_columns
from fl_app.jobs.payments.payment_columns import calendar_columns
from fl_app.log import log
from fl_app.tasks.encoders.column_cells import hash_rows, read_cells
from fl_app.tasks.encoders.table import TableTask
from fl_app.tasks.task import Rows, column, labels_of

# As pandas and R save them, once or repeatedly. In a sorted file they give the label away.
_ROW_NAMES = re.compile(r"Unnamed: 0(\.\d+| \(\d+\))?|\.\.\.1")
_NO_FEATURES = [r for r in ROLES if used_by(r, "fraud") and r not in tagged(Tag.FEATURE)]


class Fraud(TableTask):
    """Reads a table in which each row stands for itself."""

    takes_records = True

    def roles(self, frame: pd.DataFrame, data: Data, where: str) -> Data:
        column(frame, data, "label", where)
        unused = {
            column(frame, data, role, where).name for role in _NO_FEATURES if getattr(data, role)
        }
        unused.update(*(_named(frame, name, "data.drop", where) for name in data.drop))
        row_names = set(filter(_ROW_NAMES.fullmatch, frame.columns)) - unused
        if row_names and not data.columns:
            log.info("%s: the unnamed first column is taken for row names and left out.", where)
            unused |= row_names
        allowed = [c for name in data.columns for c in _named(frame, name, "data.columns", where)]
        columns = tuple(name for name in allowed or frame.columns if name not in unused)
        if not columns:
            raise UserError(f"{where} has no column left to predict from.")
        return data.but(columns=columns)

    def rows(self, frame: pd.DataFrame, data: Data, where: str) -> Rows:
        names, cells = read_cells(frame, list(data.columns), data, "features", where)
        positions = np.arange(len(frame))
        # The keys decide the split, which rows without a label do not need.
        keys = hash_rows(cells, len(frame)) if data.label else positions.astype(np.uint64)
        rows = Rows(cells, labels_of(frame, data, where), keys, positions, columns=names)
        if data.time and not data.raw:
            rows = with_columns(rows, calendar_columns(frame, data, where), positions)
        return rows


def _named(frame: pd.DataFrame, name: str, setting: str, where: str) -> list[str]:
    """The column of that name, or all that a vector column of that name became."""
    if name in frame:
        return [name]
    vector = [part for part in frame.columns if part.startswith(f"{name}[")]
    return vector or [find_column(frame.columns, name, setting, where)]
