"""The text task: one label per text."""

from collections.abc import Iterable

import numpy as np
import pandas as pd

from fl_app.config.data import ROLES, Data, Tag, tagged
from fl_app.data import mail
from fl_app.data.columns import column_key, find_column
from fl_app.data.records import Cells
from fl_app.data.values import text_of, texts
from fl_app.errors import UserError
from fl_app.jobs.text.sentences import SentenceEncoder
from fl_app.jobs.text.text_and_columns import TextAndColumns
from fl_app.jobs.text.vocabulary import WordEncoder, hashed_texts
from fl_app.log import log
from fl_app.randomness import hash_bytes
from fl_app.tasks.encoders.column_cells import read_cells
from fl_app.tasks.encoders.encoder import Encoder
from fl_app.tasks.table_task import columns_named
from fl_app.tasks.task import Rows, Task, column, labels_of

_SAMPLED_ROWS = 300  # from which the text column is guessed


class Spam(WordEncoder, Task):
    """A row holds its whole `text`, and the hashes of its first `words`, which make its key.

    It also holds the cells of any `data.columns`, as a table's row does.
    """

    scorer_class = "fl_app.jobs.text.text_scorer.TextScorer"
    export_class = "fl_app.jobs.text.text_export.TextExport"
    has_texts = True
    takes_records = True

    def roles(self, frame: pd.DataFrame, data: Data, where: str) -> Data:
        label = column(frame, data, "label", where).name
        if not data.text and set(mail.COLUMNS) <= set(frame.columns):
            data = data.but(text="subject,body")
        elif not data.text:
            sample = frame[:: len(frame) // _SAMPLED_ROWS + 1]
            data = data.but(text=_wordiest(sample.drop(columns=label), where))
        if label in text_columns(frame.columns, data, where):
            raise UserError("data.text and data.label name the same column.")
        return data.but(columns=_further_columns(frame, data, where))

    def rows(self, frame: pd.DataFrame, data: Data, where: str) -> Rows:
        names = text_columns(frame.columns, data, where)
        columns = [_strings(frame[name]) for name in names]
        text = np.array(["\n".join(parts) for parts in zip(*columns, strict=True)], object)
        words = hashed_texts(text, self.stored_words)
        further: tuple[str, ...] = ()
        cells: dict[str, np.ndarray] = {}
        if data.columns:
            further, cells = read_cells(frame, list(data.columns), data, "data.columns", where)
        return Rows(
            inputs={"words": words, "text": text} | cells,
            labels=labels_of(frame, data, where),
            keys=hash_bytes(words),
            positions=np.arange(len(frame)),
            columns=further,
        )

    def identifying_inputs(self, rows: Rows) -> list[np.ndarray]:
        return [values for name, values in rows.inputs.items() if name != "text"]

    def linear_encoder(self) -> Encoder:
        return TextAndColumns(self.buckets)

    def pretrained_encoder(self, name: str, revision: str | None) -> Encoder:
        return SentenceEncoder(name, revision)


def text_columns(columns: Iterable[str], data: Data, where: str) -> list[str]:
    """The columns that `data.text` names: one, or several with commas between them."""
    names, wanted = list(columns), data.texts
    if len(wanted) > 1 and column_key(data.text or "") in map(column_key, names):
        wanted = [data.text or ""]  # the comma is part of one column's name
    return [find_column(names, name, "data.text", where) for name in wanted]


def _further_columns(frame: pd.DataFrame, data: Data, where: str) -> tuple[str, ...]:
    """Those of `data.columns` that have no role. A site lists the others to allow them."""
    if not data.columns:
        return ()
    roles = (getattr(data, role) for role in ROLES if role not in tagged(Tag.FEATURE))
    taken = [*filter(None, roles), *text_columns(frame.columns, data, where), *data.drop]
    names = [c for name in data.columns for c in columns_named(frame, name, "data.columns", where)]
    further = tuple(name for name in names if column_key(name) not in map(column_key, taken))
    for name in further:
        if column_key(name) in ("text", "words"):
            raise UserError(
                f'data.columns: "{name}" is the name of one of the text\'s own inputs; give the '
                "column another with data.rename."
            )
    return further


def _strings(cells: pd.Series | Cells) -> Iterable[str]:
    """The cells as text, with "" for a blank."""
    if isinstance(cells, Cells):
        return ["" if not text or text.isspace() else text for text in map(text_of, cells)]
    return texts(cells).to_numpy(object, na_value="")


def _wordiest(frame: pd.DataFrame, where: str) -> str:
    """The column with the most letters."""
    if frame.columns.empty:
        raise UserError(f"{where} has only the label column, and no text.")
    letters = frame.apply(lambda cells: texts(cells).str.count(r"\p{L}").sum())
    name = letters.idxmax()
    if len(frame.columns) > 1:
        log.info('Reading the text from "%s"; data.text chooses another, or several.', name)
    return name
