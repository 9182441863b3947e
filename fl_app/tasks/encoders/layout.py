"""A network's input for a table: scaled numbers, then an indicator for each common value."""

import numpy as np

from fl_app.tasks.encoders.column import DATE_PERIODS, Column
from fl_app.tasks.encoders.column_cells import Kind, blocks, codes, from_origin, places, stacked
from fl_app.tasks.encoders.yes_no import in_one_spelling
from fl_app.tasks.rows import Features, Rows

_CODE_BITS = 34


class Layout:
    """The agreed columns as arrays, so that a whole row is encoded in a few NumPy calls."""

    def __init__(self, columns: dict[str, Column], scale: bool) -> None:
        self.scale = scale
        self.keys = list(columns)
        described = list(columns.values())
        widths = np.array([column.numbers for column in described], int)
        self.width = int(widths.sum())
        self.origins = np.array([column.origin for column in described])[:, None]
        self.moved = bool(self.origins.any())
        self.answers = np.array([column.answers for column in described], bool)

        # For each column, whether it has a number, a date or levels, and where each one goes.
        self.has_number = np.array([bool(column.number) for column in described], bool)
        self.has_date = np.array([bool(column.date) for column in described], bool)
        self.has_levels = np.array([bool(column.levels) for column in described], bool)
        self.number_slots = np.cumsum(widths) - widths
        self.date_slots = self.number_slots + self.has_number
        self.level_slots = np.cumsum(self.has_levels) - 1
        self.number_scales = np.array([column.number or (0.0, 1.0) for column in described])
        self.date_scales = np.array([column.date or (0.0, 1.0) for column in described])

        # All columns' levels in one ascending array, each column's beyond those of the one before.
        self.shifts = np.array([column.shift for column in described], np.uint64)[:, None]
        self.offsets = np.arange(len(described), dtype=np.uint64)[:, None] << np.uint64(_CODE_BITS)
        levels = np.array([level for column in described for level in column.levels], np.uint64)
        self.levels = levels + np.repeat(self.offsets, [len(c.levels) for c in described])
        # Among numbers an unknown word counts as a blank, whose bin is that of a zero of its kind.
        blank_bins = np.uint64(2**31) >> self.shifts
        self.word_levels = np.where(
            widths[:, None] > 0, places(self.levels, blank_bins + self.offsets), -1
        )

    def features(self, rows: Rows) -> Features:
        """The input for these rows."""
        numbers = np.empty((len(rows), self.width), np.float32)
        hot = np.empty((len(rows), np.count_nonzero(self.has_levels)), np.int32)
        for some in blocks(len(self.keys), len(rows)):
            cells = stacked([rows[key] for key in self.keys[some]])
            if self.moved:
                cells = from_origin(cells, self.origins[some])
            for place in self.answers[some].nonzero()[0]:
                cells[place] = in_one_spelling(cells[place])
            self._put_numbers(cells, some, numbers.T)
            self._put_dates(cells, some, numbers.T)
            self._put_levels(cells, some, hot.T)
        return Features(numbers, hot, len(self.levels))

    def _put_numbers(self, cells: np.ndarray, some: slice, out: np.ndarray) -> None:
        chosen = self.has_number[some]
        if not np.count_nonzero(chosen):
            return
        values = cells["value"]
        scaled = _squash(values, self.number_scales[some]) if self.scale else values
        scaled = scaled * (cells["kind"] == Kind.NUMBER.value)
        out[self.number_slots[some][chosen]] = scaled[chosen]

    def _put_dates(self, cells: np.ndarray, some: slice, out: np.ndarray) -> None:
        chosen = self.has_date[some]
        if not np.count_nonzero(chosen):
            return
        days, dated = cells["value"][chosen], cells["kind"][chosen] == Kind.DATE.value
        slots = self.date_slots[some][chosen]
        out[slots] = _squash(days, self.date_scales[some][chosen]) * dated
        for place, period in enumerate(DATE_PERIODS):
            angle = (days % period * (2 * np.pi / period)).astype(np.float32)
            out[slots + 1 + 2 * place] = np.sin(angle) * dated
            out[slots + 2 + 2 * place] = np.cos(angle) * dated

    def _put_levels(self, cells: np.ndarray, some: slice, out: np.ndarray) -> None:
        chosen = self.has_levels[some]
        if not np.count_nonzero(chosen):
            return
        level = places(self.levels, (codes(cells) >> self.shifts[some]) + self.offsets[some])
        unknown_word = (level < 0) & (cells["kind"] == Kind.TEXT.value)
        level = np.where(unknown_word, self.word_levels[some], level)
        out[self.level_slots[some][chosen]] = np.where(level < 0, len(self.levels), level)[chosen]


def _squash(values: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """(columns, N) values by (columns, 2) centres and scales: linear, but logarithmic far out."""
    standard = (values - scales[:, :1]) / scales[:, 1:]
    return np.arcsinh(np.maximum(np.minimum(standard, 200), -200).astype(np.float32))
