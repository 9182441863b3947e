"""What the rows scored so far add up to."""

import numpy as np

from fl_app.data.conventions import Evidence
from fl_app.inference.drift import Drift, describe
from fl_app.inference.evaluation import Evaluation
from fl_app.inference.saved_model import Model
from fl_app.log import log
from fl_app.targets.metrics import Metrics
from fl_app.tasks.task import Rows

_MIN_KNOWN_SHARE = 0.05  # the share of a column's cells below which the model cannot use it
_DRIFT_SAMPLE = 20_000  # of the rows that are added at once


class Totals:
    """The metrics of the labelled rows, and signs that the rows are unlike those of training."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self.evidence = Evidence()
        self.evaluation = Evaluation.empty(model.task, model.spec.agreed)
        self.other_labels = 0  # rows whose label is none of the classes
        self.unseen = 0  # words or categories that the schema lacks
        self.values = 0  # all words or categories
        self.unusable_columns: dict[str, None] = {}
        self.drift = Drift(model.spec)

    def add(self, rows: Rows, logits: np.ndarray) -> None:
        """Count these rows, whose logits are (len(rows), classes)."""
        schema, encoder = self.model.spec.agreed, self.model.encoder
        self.evaluation += Evaluation.of(self.model.task, schema, rows, logits)
        known = schema.target.is_known(self.model.task.targets(rows, schema))
        self.other_labels += int((~known & (rows.labels.codes >= 0)).sum())

        step = len(rows) // _DRIFT_SAMPLE + 1
        some = rows if step == 1 else rows.take(np.arange(0, len(rows), step))
        self.drift.add(self.drift.cells_of(some), logits[::step])

        unseen, values = encoder.unseen(rows, schema)
        self.unseen += unseen
        self.values += values
        for name, recognised in encoder.recognised(rows, schema).items():
            if recognised + 1 <= _MIN_KNOWN_SHARE * len(rows):
                self.unusable_columns[name] = None

    def metrics(self) -> Metrics:
        """Of the labelled rows. Where a task's own metrics are not of classes, only they count."""
        metrics = self.evaluation.metrics(self.model.spec.margin)
        own = self.evaluation.own_metrics()
        return own | {"rows": metrics["rows"]} if own and "accuracy" not in own else metrics

    def warn(self, where: str) -> None:
        """Log what the user should know of the rows."""
        self.evidence.warn(where)
        moved = self.drift.moved()
        if moved:
            log.warning("%s", describe(moved))
        for name in self.unusable_columns:
            log.warning(
                'Hardly any cell of "%s" is like those in training, so the model cannot use '
                "it; is it blank, or spelled differently?",
                name,
            )
