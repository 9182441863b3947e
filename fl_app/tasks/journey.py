"""The event-log task: what follows each event, from that event and the ones before it."""

import numpy as np
import pandas as pd
from pydantic.dataclasses import dataclass

from fl_app.config.settings import Count, Data
from fl_app.data.labels import categories, class_indices, label_key, merge_classes
from fl_app.errors import UserError
from fl_app.log import log
from fl_app.randomness import hash_texts
from fl_app.tasks.encoders.cells import moments, read_cells
from fl_app.tasks.encoders.table import TableTask, places
from fl_app.tasks.examples import Features, Inputs
from fl_app.tasks.task import Rows, Schema, column

END = "<end>"
# Capitals, because the attributes' keys beside them are in lower case.
_HISTORY, _POSITION = "HISTORY", "POSITION"


@dataclass(frozen=True, kw_only=True)
class Journey(TableTask):
    history: Count

    has_cases = True
    own_classes = (END,)

    def roles(self, frame: pd.DataFrame, data: Data, where: str) -> Data:
        if data.label and not data.activity:
            raise UserError(
                "task=journey reads events (data.case, data.activity, data.order); for rows that "
                "already have features and a label, use task=fraud with data.client."
            )
        if data.order or data.time:
            return data.but(order=data.order or data.time, label=None)
        log.warning("No data.order is given, so the events of %s count in file order.", where)
        return data.but(label=None)

    def rows(self, frame: pd.DataFrame, data: Data, where: str) -> Rows:
        case = categories(column(frame, data, "case", where))
        activity = categories(column(frame, data, "activity", where))
        if END in activity.categories:
            raise UserError(f'{where} has an activity "{END}", which stands for a journey\'s end.')
        order = _order(frame, data, where)
        owner = _owners(frame, data, where)
        events = np.flatnonzero((case.codes >= 0) & (activity.codes >= 0) & ~np.isnan(order))
        events = events[np.lexsort((order[events], owner[events], case.codes[events]))]
        cases, activities = case.codes[events], activity.codes[events].astype(np.int32)

        new_case = np.diff(cases, prepend=-1) != 0
        starts = new_case | (np.diff(owner[events], prepend=-1) != 0)
        if shared := len(np.unique(cases[starts & ~new_case])):
            log.warning("%s: %s case ids occur at several clients, as a case each.", where, shared)
        _point_out_ties(events, order[events], starts, where)
        number = np.arange(len(events))
        position = number - np.maximum.accumulate(number * starts)
        following = np.where(np.roll(starts, -1), len(activity.categories), np.roll(activities, -1))
        labels = pd.Categorical.from_codes(following, pd.Index([*activity.categories, END]))
        hashes = _hashes(list(activity.categories))[activities]
        history = np.stack(
            [np.roll(hashes, back) * (position >= back) for back in range(self.history)], axis=1
        )
        names, cells = read_cells(frame, list(data.attributes), data, "data.attributes", where)
        inputs = {key: values[events] for key, values in cells.items()}
        inputs |= {_HISTORY: history, _POSITION: position.astype(np.float32)}
        keys = hash_texts(case.categories.tolist())[cases]
        return Rows(inputs, labels, keys, events, np.cumsum(starts) - 1, names)

    def features(self, schema: Schema) -> int:
        return super().features(schema) + 1 + self.history * len(_activities(schema))

    def encode(self, rows: Rows, schema: Schema) -> Inputs:
        table, known = self._features(rows, schema), _activities(schema)
        indicators = table.indicators + self.history * len(known)
        hot = [np.where(table.hot == table.indicators, np.int32(indicators), table.hot)]
        for back, hashes in enumerate(rows[_HISTORY].T):
            place, first = places(known, hashes), table.indicators + back * len(known)
            hot.append(np.where(place < 0, indicators, first + place).astype(np.int32))
        numbers = np.column_stack([table.numbers, np.log1p(rows[_POSITION]) - 1])
        return Features(numbers, np.column_stack(hot), indicators)

    def occurrences(self, rows: Rows, classes: tuple[str, ...]) -> np.ndarray:
        """An activity that only ever opens a case is no row's label, but is still an input."""
        counts = pd.Series(rows[_HISTORY][:, 0]).value_counts()
        return counts.reindex(_hashes(list(classes)), fill_value=0).to_numpy()

    def unseen(self, rows: Rows, schema: Schema) -> tuple[int, int]:
        unseen, total = super().unseen(rows, schema)
        unknown = places(_activities(schema), rows[_HISTORY][:, 0]) < 0
        return unseen + int(unknown.sum()), total + len(rows)


def _order(frame: pd.DataFrame, data: Data, where: str) -> np.ndarray:
    if data.order is None:
        return np.arange(len(frame), dtype=float)
    return moments(column(frame, data, "order", where), data, where)


def _point_out_ties(events: np.ndarray, order: np.ndarray, starts: np.ndarray, where: str) -> None:
    """The file's order settles ties, which is no help where it does not follow time."""
    ties = int((np.diff(order) == 0)[~starts[1:]].sum())
    if ties and (np.diff(events) < 0)[~starts[1:]].any():
        log.warning(
            "%s is not listed oldest first, yet %d events that tie in data.order keep its order; "
            "sort it, or give a finer data.order.",
            *(where, ties),
        )


def _owners(frame: pd.DataFrame, data: Data, where: str) -> np.ndarray:
    """A client sees only its own events, and may number its cases as another does."""
    if data.client is None:
        return np.zeros(len(frame), np.int8)
    clients = categories(column(frame, data, "client", where))
    return class_indices(clients, merge_classes(clients.categories))


def _hashes(activities: list[str]) -> np.ndarray:
    """Odd, so that 0 can stand for "no event"."""
    return hash_texts(map(label_key, activities)).astype(np.uint32) | np.uint32(1)


def _activities(schema: Schema) -> np.ndarray:
    return np.sort(_hashes([name for name in schema.classes if name != END]))
