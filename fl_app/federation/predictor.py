"""Scoring raw rows with a trained model."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd

from fl_app.data.columns import column_key
from fl_app.data.labels import class_indices
from fl_app.data.reading import tidy
from fl_app.federation.metrics import Scores
from fl_app.federation.model import Model
from fl_app.settings import Data, Reading


@dataclass(frozen=True)
class Scored:
    table: pd.DataFrame  # `prediction` and a `p_<class>` per class, indexed like the input
    scores: Scores  # of the rows whose label is one of the classes
    strange_labels: int  # rows whose label is not
    unseen: tuple[int, int]  # words or categories that training never saw, and all of them


@dataclass(frozen=True)
class Predictor:
    model: Model

    @classmethod
    def load(cls, run: Path, trusted: Collection[str] = ()) -> Self:
        folder = run.expanduser()
        inside = (folder / "schema.json").exists()
        return cls(Model.load(folder if inside else folder / "model", trusted=trusted))

    @property
    def classes(self) -> tuple[str, ...]:
        return self.model.card.agreed.classes

    def predict(self, rows: Any, **reading: Any) -> pd.DataFrame:
        """A row of results for each row of a DataFrame, list of dicts or list of texts."""
        frame, text = pd.DataFrame(rows), self.model.card.roles.text
        if text and list(frame.columns) == [0]:
            frame.columns = pd.Index([text])
        return self.score(tidy(frame), Reading(**reading), "the input").table.set_axis(frame.index)

    def score(self, frame: pd.DataFrame, reading: Reading, where: str) -> Scored:
        model, schema = self.model, self.model.card.agreed
        rows = model.task.rows(frame, self._roles(frame, reading), where)
        logits = np.empty((0, len(self.classes)), np.float32)
        if len(rows):
            inputs = model.task.encode(rows, schema)
            logits = model.trainer.logits(model.weights, inputs, np.arange(len(rows)))
        labels = class_indices(rows.labels, self.classes)
        return Scored(
            self._table(logits).set_axis(rows.positions).reindex(range(len(frame))),
            Scores.of(logits[labels >= 0], labels[labels >= 0]),
            int(((labels < 0) & (rows.labels.codes >= 0)).sum()),
            model.task.unseen(rows, schema),
        )

    def _roles(self, frame: pd.DataFrame, reading: Reading) -> Data:
        roles = self.model.card.roles
        labelled = column_key(roles.label or "") in map(column_key, frame.columns)
        return roles.but(**dict(reading), label=roles.label if labelled else None)

    def _table(self, logits: np.ndarray) -> pd.DataFrame:
        wide = logits.astype(np.float64)
        odds = np.exp(wide - wide.max(axis=1, keepdims=True))
        chosen = wide.argmax(axis=1)
        if len(self.classes) == 2:
            chosen = (wide[:, 1] - wide[:, 0] >= self.model.card.margin).astype(np.int64)
        columns = [f"p_{name}" for name in self.classes]
        table = pd.DataFrame(odds / odds.sum(axis=1, keepdims=True), columns=columns)
        table.insert(0, "prediction", pd.array(self.classes, "str").take(chosen))
        return table
