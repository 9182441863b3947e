"""Columns that give the label away, and so were probably filled in after it was known."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice

import numpy as np

from fl_app.data.cells import Kind
from fl_app.data.columns import column_key
from fl_app.data.labels import MAX_CLASSES, class_indices
from fl_app.tasks.rows import Rows

_BANDS = 50  # into which a column of more numbers is cut
# One value gives a class away if it marks this share of the class's rows, and hardly any other.
_MARKED_SHARE = 0.1
_MARKED_ROWS = 15
_PURITY = 0.97
_MOST_CLASSES = 10  # among more, a value that belongs to one class is nothing odd
_LARGEST_CLASS = 0.6  # as a share; a larger class has pure values by nature
_SAMPLED_ROWS = 2000  # of a class, in which its common values are looked for

_State = tuple[str, Callable[[np.ndarray], np.ndarray]]  # in words, and as a test of cells


def leaks(rows: Rows, sample: Rows, classes: tuple[str, ...], in_part: bool) -> Iterator[str]:
    """A clause for each such column, and `in_part` for each of which one value is enough.

    `sample` is a random part of the rows, in a random order.
    """
    # A log may have thousands of activities, too many for a look-up table.
    sampled_labels = class_indices(sample.labels, classes) % MAX_CLASSES
    suspects = [name for name in rows.columns if rows.has_cells(column_key(name))]
    small_classes = _small_classes(rows, classes) if suspects and in_part else []
    for name in suspects:
        key = column_key(name)
        if _predicts_label(_groups(sample[key]), sampled_labels):
            yield f'Column "{name}" alone gives the label away'
            continue
        found = (clause for one in small_classes for clause in one.marks(rows, key))
        for clause in islice(found, 1):
            yield f'Column "{name}" gives the label away {clause}'


@dataclass(frozen=True)
class _SmallClass:
    """A class that a single value could give away."""

    name: str
    is_member: np.ndarray  # (N,) of all rows
    members: Rows  # a sample of its rows
    others: Rows  # and of the other classes' rows

    def marks(self, rows: Rows, key: str) -> Iterator[str]:
        """Where the column has a value, or any value, in this class only."""
        members, others = self.members[key], self.others[key]
        for where, test in chain(_common_states(members), _unusual_state(members, others)):
            if test(others).mean() > (1 - _PURITY) * 2:  # which spares a pass over all rows
                continue
            marked = self.is_member[test(rows[key])]
            if marked.sum() >= _MARKED_ROWS and marked.mean() >= _PURITY:
                share = f"{marked.sum():,} of those {len(marked):,} rows"
                yield f'where it {where}: {share} are "{self.name[:40]}"'


def _small_classes(rows: Rows, classes: tuple[str, ...]) -> list[_SmallClass]:
    if len(classes) > _MOST_CLASSES:
        return []
    labels = class_indices(rows.labels, classes)
    found = []
    for label, name in enumerate(classes):
        is_member = labels == label
        if 0 < is_member.mean() <= _LARGEST_CLASS:
            sides = np.flatnonzero(is_member), np.flatnonzero(~is_member)
            samples = (rows.take(side[:: len(side) // _SAMPLED_ROWS + 1]) for side in sides)
            found.append(_SmallClass(name, is_member, *samples))
    return found


def _common_states(cells: np.ndarray) -> Iterator[_State]:
    """What many of these cells have in common."""
    needed = _MARKED_SHARE * len(cells)
    is_blank = cells["kind"] == Kind.BLANK
    if (~is_blank).sum() >= needed:
        yield "is filled", lambda cells: cells["kind"] != Kind.BLANK
    if is_blank.sum() >= needed:
        yield "is blank", lambda cells: cells["kind"] == Kind.BLANK
    filled = cells[~is_blank]
    _, firsts, counts = np.unique(filled["value"], return_index=True, return_counts=True)
    for cell in filled[firsts[counts >= needed]]:
        value = f"is {cell['value']:g}" if cell["kind"] == Kind.NUMBER else "has one of its values"
        yield value, partial(_is_cell, cell)


def _unusual_state(members: np.ndarray, others: np.ndarray) -> Iterator[_State]:
    """Many exports write 0 or `none` for a blank, so a column is filled where it differs."""
    _, firsts, counts = np.unique(others["value"], return_index=True, return_counts=True)
    usual = others[firsts[counts.argmax()]]
    if usual["kind"] != Kind.BLANK and (~_is_cell(usual, members)).mean() >= _MARKED_SHARE:
        value = f"{usual['value']:g}" if usual["kind"] == Kind.NUMBER else "its usual value"
        yield f"is not {value}", lambda cells: ~_is_cell(usual, cells)


def _is_cell(wanted: np.void, cells: np.ndarray) -> np.ndarray:
    return (cells["value"] == wanted["value"]) & (cells["kind"] == wanted["kind"])


def _groups(cells: np.ndarray) -> np.ndarray:
    """(N,) a number for each value, or for each band of about equally many rows."""
    distinct, value, counts = np.unique(cells["value"], return_inverse=True, return_counts=True)
    if len(distinct) > _BANDS and not (cells["kind"] == Kind.TEXT).any():
        bands = min(_BANDS, len(cells) // 20)
        value = ((np.cumsum(counts) - counts) * bands // len(cells))[value]
    return value * len(Kind) + cells["kind"]


def _predicts_label(groups: np.ndarray, labels: np.ndarray) -> bool:
    """Whether a look-up table from one half of the rows avoids most errors on the other half."""
    half, classes = len(labels) // 2, labels.max() + 1
    table = np.bincount(
        groups[:half] * classes + labels[:half], minlength=(groups.max() + 1) * classes
    ).reshape(-1, classes)
    prior = table.sum(axis=0) / half
    errors = ((table + prior).argmax(axis=1)[groups[half:]] != labels[half:]).sum()
    guessing = (prior.argmax() != labels[half:]).sum()
    return bool(guessing >= 5 and errors <= 0.15 * guessing)
