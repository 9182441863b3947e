"""A row's strongest reasons, in the user's own columns, values and words."""

import numpy as np
import pandas as pd

from fl_app.data.columns import column_key
from fl_app.data.records import Records
from fl_app.data.values import text_of
from fl_app.errors import UserError
from fl_app.inference.contributions import contributions, reads_text
from fl_app.inference.model import Model
from fl_app.tasks.encoders.cells import Kind
from fl_app.tasks.payments.reading import WEEKDAY
from fl_app.tasks.task import Rows

MOST_REASONS = 100
_LONGEST_VALUE = 60  # characters
_DAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")


def reason_count(explain: object) -> int:
    """The number that `explain=` gives."""
    text = str(explain)
    if not (text.isdecimal() and len(text) < 4 and int(text) <= MOST_REASONS):
        raise UserError(f"explain must be a number of reasons from 0 to {MOST_REASONS}.")
    return int(text)


def reasons(
    model: Model, frame: pd.DataFrame | Records, rows: Rows, logits: np.ndarray, count: int
) -> dict[str, np.ndarray]:
    """`reason_1` and so on: what speaks most for each row's prediction, with its contribution."""
    found = np.full((count, len(rows)), None, object)
    values = _Values(frame, rows)
    # The contributions are to the positive class, so the lowest speak for the negative one.
    against = (model.decide(logits) == 0) & (logits.shape[1] == 2)
    for row, parts in enumerate(contributions(model, rows, logits)):
        order = np.argsort(parts.values if against[row] else -parts.values, kind="stable")
        strongest = order[parts.values[order] != 0][:count]
        for rank, place in enumerate(strongest.tolist()):
            what = values.describe(parts.names[place], row)
            found[rank, row] = f"{what} ({parts.values[place]:+.2f})"
    return {f"reason_{rank + 1}": found[rank] for rank in range(count)}


class _Values:
    """Looks up what a row holds under a name."""

    def __init__(self, frame: pd.DataFrame | Records, rows: Rows) -> None:
        self._frame = frame
        self._rows = rows
        self._names = {column_key(name): name for name in frame.columns}
        self._spelled: dict[str, list[str | None]] = {}

    def describe(self, name: str, row: int) -> str:
        if reads_text(self._rows):
            return f'"{name[:_LONGEST_VALUE]}"'
        if name not in self._spelled:
            self._spelled[name] = self._column(column_key(name))
        value = self._spelled[name][row]
        if value is None:
            return name
        return f"{name} = {value[:_LONGEST_VALUE]}" if value else f"{name} is blank"

    def _column(self, key: str) -> list[str | None]:
        """Each row's value as it was written or computed, "" for a blank, or None if unknown."""
        rows = self._rows
        spelled: list[str | None] = [None] * len(rows)
        if rows.has_cells(key):
            shown = {Kind.BLANK: "", Kind.NUMBER: "{:.6g}"}
            cells = rows[key].tolist()
            spelled = [
                shown[kind].format(value) if kind in shown else None for kind, value in cells
            ]
        if key == WEEKDAY:
            spelled = [day and _DAYS[int(day)] for day in spelled]
        if key in self._names:
            column = self._frame[self._names[key]]
            by_position = column.iloc if isinstance(column, pd.Series) else np.array(column, object)
            cells = by_position[rows.positions]
            written = [(text_of(cell) or "").strip() for cell in cells]
            spelled = [text or other for text, other in zip(written, spelled, strict=True)]
        return spelled
