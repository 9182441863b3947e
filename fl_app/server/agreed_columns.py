"""A federation's columns in words, from the counts that its run has agreed on anyway."""

import math
from datetime import date, timedelta
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fl_app.server.checkpoint import load_checkpoint
from fl_app.tasks.encoders.column import Column, columns_of
from fl_app.tasks.encoders.column_cells import Kind, values_of

HEADER = ["Column", "Holds", "Middle", "Mostly", "Blank"]
_MOSTLY = 0.1, 0.9  # quantiles
_ROUNDING = 1e-4  # of the stored shares, added up
_EPOCH = date(1970, 1, 1)
_KINDS = {Kind.NUMBER: "numbers", Kind.DATE: "dates", Kind.TEXT: "categories"}


class AgreedColumn(NamedTuple):
    """Of the training rows of all sites together. What the counts do not show is empty."""

    name: str
    holds: str
    middle: str = ""  # the median
    mostly: str = ""
    blank: str = ""


def agreed_columns(folder: Path) -> list[AgreedColumn]:
    """From a run's checkpoint, so also while it trains. A schema of texts has none."""
    schema = load_checkpoint(folder)[0].agreed
    described = zip(schema.columns, columns_of(schema).values(), strict=False)
    return [_in_words(name, column) for name, column in described]


def _in_words(name: str, column: Column) -> AgreedColumn:
    if column.hidden:
        kind = _KINDS.get(column.hidden_kind, "values")
        return AgreedColumn(name, f"{kind} that the noise hides")
    holds, middle, mostly = [], "", ""
    if column.date:
        holds.append("dates")
        middle = str(_EPOCH + timedelta(days=column.date[0]))
    if column.number:
        holds.append("numbers")
        middle, mostly = _rounded(column.number[0], column), _usual_range(column)
    if column.answers:
        holds.append("yes or no")
    elif column.text_levels:
        holds.append(f"categories ({len(column.text_levels):,} common)")
    blank = ""
    if column.shares:  # noise can hide a few blanks
        blank = f"{column.blank_share:.1%}" if column.blank_share else "none seen"
    return AgreedColumn(name, ", ".join(holds) or "no common value", middle, mostly, blank)


def _usual_range(column: Column) -> str:
    """Each common value stands at its own bin, and each band at the cut where it ends."""
    first, stop = (kind << (32 - column.shift) for kind in (Kind.NUMBER, Kind.DATE))
    ends = np.array([*column.levels, *(cut - 1 for cut in column.cuts)], np.int64)
    shares = np.array(column.shares[: len(ends)])
    kept = (ends >= first) & (ends < stop)
    if not (column.shares and shares[kept].any()):
        return ""
    order = np.argsort(ends[kept])
    ends, shares = ends[kept][order], shares[kept][order]
    places = np.searchsorted(shares.cumsum() / shares.sum(), np.subtract(_MOSTLY, _ROUNDING))
    is_open = ends[places] == stop - 1  # the last band has no end
    if is_open[0]:
        return ""
    low, high = (_rounded(end, column) for end in values_of(ends[places] << column.shift).tolist())
    return f"{low} or more" if is_open[1] else f"{low} to {high}"


def _rounded(from_origin: float, column: Column) -> str:
    """To two digits of the column's spread, since more would only show the bins."""
    assert column.number
    decimals = 1 - math.floor(math.log10(column.number[1]))
    return f"{round(from_origin + column.origin, decimals):z,.15g}"
