"""The days that a run reads: up to `data.cutoff`, and at a site only the months that have paid."""

from datetime import UTC, date, datetime

import numpy as np
import pandas as pd

from fl_app.config.data import Data
from fl_app.data.columns import column_key
from fl_app.data.contracts import contracts_of
from fl_app.data.conventions import Evidence
from fl_app.data.labels import categories
from fl_app.data.values import SECONDS_A_DAY, unix_units
from fl_app.data.xes import case_ids
from fl_app.errors import UserError
from fl_app.log import log
from fl_app.tasks.encoders.column_cells import days_of, role_cells
from fl_app.tasks.task import column

EPOCH = date(1970, 1, 1)


def today() -> date:
    """In UTC, as dates in files are read."""
    return datetime.now(UTC).date()


def cutoff_day(cutoff: str) -> date:
    """The day that a `data.cutoff` names."""
    moment = pd.to_datetime(cutoff, format="ISO8601", utc=True, errors="coerce")
    if pd.isna(moment):
        problem = f"data.cutoff={cutoff} is no date; write it as 2024-12-31"
        raise UserError(f"{problem}.", public=problem)
    return moment.date()


def end_of(day: date) -> int:
    """The midnight that ends a day, in days since 1970."""
    return (day - EPOCH).days + 1


def dates_of(frame: pd.DataFrame, data: Data, role: str, where: str) -> np.ndarray:
    """(N,) days since 1970 from the column of a role; NaN for what is no date or Unix time."""
    with Evidence().collected():  # these cells are counted when the rows are read
        return days_of(role_cells(frame, data, role, where))


def day_lengths(times: np.ndarray, data: Data) -> np.ndarray:
    """(N,): how long a day is in each `data.time`. Bare numbers count `data.time_unit`."""
    (contract,) = contracts_of(data, [column_key(str(data.time))])
    otherwise = SECONDS_A_DAY / data.unit_seconds if contract.kind == "number" else 1
    return np.nan_to_num(unix_units(times) * SECONDS_A_DAY, nan=otherwise)


def rows_in_period(frame: pd.DataFrame, data: Data, where: str) -> np.ndarray | None:
    """The positions of the rows that a run reads, or None for all of them.

    Under DP the cutoff is today unless it is given. A case counts to the day on which it begins.
    """
    if not (data.cutoff or data.private or data.period):
        return None
    first, last = _period(data)
    roles = [role for role in ("time", "order") if getattr(data, role)]
    dates = [dates_of(frame, data, role, where) for role in roles]
    if data.cutoff and not any(np.isfinite(days).any() for days in dates):
        problem = "data.cutoff needs dates; name their column in data.time, or a log's data.order"
        raise UserError(f"{problem}.", public=problem)

    inside = np.ones(len(frame), bool)
    for days in dates:
        inside &= ~(days >= end_of(last))
    if data.period:
        inside &= _beginnings(frame, dates[0], data, where) >= end_of(first) - 1
    if inside.all():
        return None
    log.info("%s: the run reads the %s rows %s.", where, f"{inside.sum():,}", period_in_words(data))
    return np.flatnonzero(inside)


def period_in_words(data: Data) -> str:
    """The days that a run reads, as the end of a sentence."""
    first, last = _period(data)
    return f"from {first} to {last}" if first > date.min else f"up to {last}"


def _period(data: Data) -> tuple[date, date]:
    return data.period or (date.min, cutoff_day(data.cutoff) if data.cutoff else today())


def _beginnings(frame: pd.DataFrame, days: np.ndarray, data: Data, where: str) -> np.ndarray:
    """(N,) each row's own day or, in an event log, the first of its case."""
    if not data.case:
        return days
    keys = [case_ids(frame, data, where).codes]
    if data.client:  # which may number its cases as another does
        keys.append(categories(column(frame, data, "client", where)).codes)
    return pd.Series(days).groupby(keys).transform("min").to_numpy()
