"""The earlier rows that a model needs. Files, `live()` and the endpoint all come here."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence

import pandas as pd

from fl_app.errors import UserError
from fl_app.inference.scorer import Batch, Scorer, Table
from fl_app.inference.totals import Totals

# From a table, its name and the totals that it adds to, to the rows that are scored.
Read = Callable[[Table, str, Totals | None], Batch]


class History(ABC):
    """Reads rows in the light of earlier ones. Every table has gone through `Scorer.mapped`.

    A job must write `read` and `remember`. It may read a whole file faster in its own `reader`.
    """

    reorders = False  # whether `brought_together` changes the order of a file's rows

    def __init__(self, scorer: Scorer) -> None:
        self.scorer = scorer

    @abstractmethod
    def read(self, frame: Table, where: str, totals: Totals | None = None) -> Batch:
        """The table's rows with their history. This remembers nothing."""

    @abstractmethod
    def remember(self, frame: Table, where: str) -> None:
        """Take in rows that have been scored."""

    def load(self, frame: Table, where: str) -> None:
        """Take in earlier rows, which were not scored and so have not been checked."""
        self.remember(frame, where)

    def label(self, frame: Table, where: str) -> None:
        """Take in late labels: rows that were remembered before, now with their label."""
        raise UserError("This model makes no use of later labels.")

    def reader(self, frames: Iterable[Table], earlier: Iterable[Table] | None, where: str) -> Read:
        """What reads the parts of one table, which are `frames`, one after another."""
        for part in earlier or ():
            self.load(part, "history")

        def read(frame: Table, where: str, totals: Totals | None) -> Batch:
            batch = self.read(frame, where, totals)
            self.remember(frame, where)
            return batch

        return read

    def brought_together(
        self, frames: Iterator[pd.DataFrame], keep: Sequence[str], where: str
    ) -> Iterator[pd.DataFrame]:
        """A file's parts as they must be read. If it `reorders`, the index is a row's place."""
        return frames


def history_for(scorer: Scorer, required: bool) -> History | None:
    """The model's empty history. One that is `required` is refused if the model has none."""
    history = scorer.history()
    if required and history is None:
        raise UserError("This model scores each row by itself, so leave out history.")
    return history
