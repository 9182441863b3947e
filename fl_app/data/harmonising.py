"""A site's table in the federation's terms: `data.rename`, `data.lacks` and `data.relabel`.

A time in two columns, as in `data.time=date,clock`, becomes a further column of that name.
"""

from collections.abc import Iterable
from typing import Any, TypeVar

import numpy as np
import pandas as pd

from fl_app.config.data import Data, Reading
from fl_app.data.columns import column_key
from fl_app.data.labels import categories, label_key
from fl_app.data.records import Records
from fl_app.data.times import date_and_clock, joined_times
from fl_app.errors import UserError

T = TypeVar("T", pd.DataFrame, Records)


def harmonised(frame: T, data: Data, where: str) -> T:
    """The table with the federation's names and labels. What does not occur in it is ignored."""
    times = [name for name in (data.time, data.order) if name and "," in name]
    if not (data.rename or data.lacks or data.relabel or times):
        return frame
    names = renamed(frame.columns, data, where)
    columns: dict[str, Any] = {
        new: frame[old] for new, old in zip(names, frame.columns, strict=True)
    }
    by_key = {column_key(name): name for name in names}
    for name in data.lacks:
        if column_key(name) not in by_key:
            columns[name] = np.full(len(frame), np.nan)
    for name in times:
        if column_key(name) not in by_key and (parts := date_and_clock(name, names)):
            columns[name] = joined_times(*(columns[part] for part in parts))
    labelled = by_key.get(column_key(data.label or data.activity or ""))
    if labelled and data.relabel:
        columns[labelled] = _relabelled(columns[labelled], data)
    if isinstance(frame, Records):
        return Records(columns, len(frame))
    return pd.DataFrame(columns, frame.index, copy=False)


def renamed(names: Iterable[str], reading: Reading, where: str) -> list[str]:
    """The federation's name for each column."""
    targets = {column_key(old): new for old, new in reading.rename}
    result: dict[str, str] = {}
    for name in names:
        new = targets.get(column_key(name), name)
        if column_key(new) in result:
            raise UserError(f'data.rename gives {where} two columns "{new}"; rename both.')
        result[column_key(new)] = new
    return list(result.values())


def _relabelled(column: pd.Series, data: Data) -> np.ndarray:
    """A label that is mapped to nothing becomes a blank."""
    targets = {label_key(old): new or None for old, new in data.relabel}
    labels = categories(column)
    names = [targets.get(label_key(name), name) for name in labels.categories]
    return np.array([*names, None], object)[labels.codes]
