"""What `predict` says of a text that cannot be scored."""

from fl_app.config.data import Data
from fl_app.data.blanks import SHEET_ERRORS
from fl_app.inference.scorer import Scorer, Table
from fl_app.tasks.rows import Rows


class TextScorer(Scorer):
    """Scores texts."""

    def problems(self, frame: Table, rows: Rows) -> dict[int, str]:
        return super().problems(frame, rows) | _lost_texts(rows, self.roles)


def _lost_texts(rows: Rows, roles: Data) -> dict[int, str]:
    """By position, a note on each text such as `=) hi` that a spreadsheet has made an error of."""
    return {
        position: f'{roles.text}: "{text}" is a spreadsheet\'s error'
        for position, text in zip(rows.positions.tolist(), rows["text"], strict=True)
        if text in SHEET_ERRORS
    }
