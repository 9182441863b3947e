"""What `predict` says of a text that is blank or lost."""

from fl_app.config.data import Data
from fl_app.data.blanks import SHEET_ERRORS
from fl_app.inference.scorer import Scorer, Table
from fl_app.jobs.text.disguises import INVISIBLE
from fl_app.tasks.rows import Rows


class TextScorer(Scorer):
    """Scores texts."""

    def problems(self, frame: Table, rows: Rows) -> dict[int, str]:
        return super().problems(frame, rows) | _lost_texts(rows, self.roles)

    def doubts(self, frame: Table, rows: Rows) -> dict[int, str]:
        blank = {}
        if not self.model.spec.agreed.encoder.get("knows_blanks"):
            texts = zip(rows.positions.tolist(), rows["text"], strict=True)
            note = f"{self.roles.text}: blank, so the score is unsure"
            blank = {position: note for position, text in texts if _looks_blank(text)}
        return blank | super().doubts(frame, rows)


def _looks_blank(text: str) -> bool:
    return not (text if text.isascii() else INVISIBLE.sub("", text)).strip()


def _lost_texts(rows: Rows, roles: Data) -> dict[int, str]:
    """By position, a note on each text such as `=) hi` that a spreadsheet has made an error of."""
    return {
        position: f'{roles.text}: "{text}" is a spreadsheet\'s error'
        for position, text in zip(rows.positions.tolist(), rows["text"], strict=True)
        if text in SHEET_ERRORS
    }
