"""What `predict` says about a journey: times, the top next steps and the likely path."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from pydantic import Field

from fl_app.config.fields import Frozen
from fl_app.config.settings import checked
from fl_app.data.blanks import NEVER_A_NAME
from fl_app.data.labels import categories
from fl_app.data.values import text_of
from fl_app.data.xes import case_ids, passed_over
from fl_app.errors import UserError
from fl_app.inference.history import History
from fl_app.inference.saved_model import Model
from fl_app.inference.scorer import Batch, Results, Scorer, Table, Watcher
from fl_app.jobs.journeys.case_history import CaseHistory
from fl_app.jobs.journeys.event_encoder import Agreed, estimator
from fl_app.jobs.journeys.event_inputs import HISTORY, continued, event_numbers
from fl_app.jobs.journeys.event_log import END, hash_activities
from fl_app.jobs.journeys.journey_task import SETTLED, Journey
from fl_app.tasks.task import Rows, column

_PATHS_AT_ONCE = 4096  # each holds a copy of its case's recent events
_CERTAIN = 1e3  # a difference of logits


class Questions(Frozen):
    """The options of `predict` that only a journey's model has."""

    latest: bool = False
    steps: int | None = Field(None, ge=1, le=1000)
    top: int | None = Field(None, ge=1)


class JourneyScorer(Scorer):
    """Answers the question that the model was trained for, and the `Questions` beside it."""

    label_note = "taking a case as ended unless it is seen to be open"

    def __init__(self, model: Model, settings: Mapping[str, Any]) -> None:
        asked = {key: settings[key] for key in settings.keys() & Questions.model_fields.keys()}
        super().__init__(model, {key: settings[key] for key in settings if key not in asked})
        assert isinstance(model.task, Journey)
        self.task = model.task
        self._names = np.array(self.classes, object)
        self.asked = checked(Questions, asked)
        if self.task.predict != "next" and (self.asked.steps or self.asked.top):
            raise UserError(
                f"steps and top need a model of the next step, not of task.predict="
                f"{self.task.predict}."
            )

    @property
    def row_names(self) -> list[str]:
        return [self.roles.case or ""] if self.asked.latest else []

    def history(self) -> History:
        return CaseHistory(self)

    def checked(self, frame: Table, rows: Rows) -> Batch:
        batch = super().checked(frame, rows)
        if len(rows) > 1 and not np.diff(event_numbers(rows)).all():
            self.warn_once("repeats", "Events that repeat another in every cell count once.")
        if len(rows) < len(frame):
            batch = replace(batch, gaps=self.gap_notes(frame, rows))
        if not self.asked.latest:
            return batch
        assert rows.cases is not None
        shown = rows.positions[np.diff(rows.cases, append=-1) != 0]
        if not np.isin(list(batch.problems), rows.positions).all():
            self.warn_once("unusable", "Rows without a case, activity or order are left out.")
            # A case that has only such rows is shown by the last of them, with its note.
            cases = case_ids(frame, self.roles, "the input").codes
            lost = {cases[position]: position for position in sorted(batch.problems)}
            kept = {-1, *cases[shown].tolist()}
            shown = np.array([*shown, *(lost[case] for case in lost if case not in kept)], np.int64)
        lasts = batch.rows.take(np.flatnonzero(np.isin(batch.rows.positions, shown)))
        return replace(batch, rows=lasts, shown=np.sort(shown))

    def doubts(self, frame: Table, rows: Rows) -> dict[int, str]:
        """Also of an activity that has no input of its own, and of the events just after one."""
        latest = rows[HISTORY]
        unknown = (self.task.vocabulary(self.model.spec.agreed).numbers(latest) < 0) & (latest != 0)
        notes = {}
        if unknown.any():
            cells = column(frame, self.roles, "activity", "the input")
            spelled = list(cells)
            for row in np.flatnonzero(unknown.any(axis=1)).tolist():
                position = int(rows.positions[row])
                which = f'"{(text_of(spelled[position]) or "")[:40]}"'
                which = which if unknown[row, 0] else "a recent one of its case"
                notes[position] = (
                    f"{cells.name}: the model does not know {which}, so the score is unsure"
                )
        return notes | super().doubts(frame, rows)

    def gap_notes(self, frame: Table, rows: Rows) -> dict[int, str]:
        """By position, a note on each event of a case that has one which cannot be used."""
        if len(rows) == len(frame):
            return {}
        cases = case_ids(frame, self.roles, "the input").codes
        has_gap = np.isin(cases[rows.positions], cases[self._unused(frame, rows)])
        note = "an event of its case has no activity or order, so the score is unsure"
        return dict.fromkeys(rows.positions[has_gap].tolist(), note)

    def _unused(self, frame: Table, rows: Rows) -> np.ndarray:
        """(N,): the rows that the task left out, other than by `data.lifecycle`."""
        unused = ~np.asarray(passed_over(frame, self.roles))
        unused[rows.positions] = False
        return unused

    def why_left_out(self, frame: Table, rows: Rows) -> dict[int, str]:
        unused = self._unused(frame, rows)
        notes = np.full(len(frame), "it has no usable input", object)
        if self.roles.order:
            notes[:] = (
                f"{self.roles.order}: it is blank, or no time or number like those of training"
            )
        if self.roles.activity:
            cells = column(frame, self.roles, "activity", "the input")
            notes[categories(cells, NEVER_A_NAME).codes < 0] = f"{cells.name}: it is blank"
        if self.roles.case:
            is_blank = case_ids(frame, self.roles, "the input").codes < 0
            notes[is_blank] = f"{self.roles.case}: it is blank"
        return {position: notes[position] for position in np.flatnonzero(unused).tolist()}

    def score(
        self, batch: Batch, watcher: Watcher | None = None, explain: int = 0
    ) -> Iterator[tuple[range, Results]]:
        # Last events alone are unlike those of training, so their metrics and drift would mislead.
        return super().score(batch, None if self.asked.latest else watcher, explain)

    def predictions(self, logits: np.ndarray) -> Results:
        if self.task.predicts_time:
            return estimator(self.model.spec.agreed).estimate(logits)
        results = super().predictions(logits)
        if not self.asked.top:
            return results
        chances = np.column_stack([results.pop(f"p_{name}") for name in self.classes])
        order = np.argsort(-logits, axis=1, kind="stable")[:, : self.asked.top]
        for rank, chosen in enumerate(order.T, 1):
            results[f"top_{rank}"] = self._names[chosen]
            results[f"p_top_{rank}"] = chances[np.arange(len(chosen)), chosen]
        return results

    def answers(self, rows: Rows, logits: np.ndarray) -> Results:
        if SETTLED in rows.inputs:  # the model never learnt from events that reveal the outcome
            settled = rows[SETTLED][:, None]
            logits = np.where(settled < 0, logits, _CERTAIN * (settled == np.arange(2)))
        results = self.predictions(logits)
        if self.asked.steps:
            results["path"] = np.empty(len(rows), object)
            for start in range(0, len(rows), _PATHS_AT_ONCE):
                some = np.arange(len(rows))[start : start + _PATHS_AT_ONCE]
                results["path"][some] = self._paths(rows.take(some), logits[some], self.asked.steps)
        return results

    def _paths(self, rows: Rows, logits: np.ndarray, steps: int) -> list[str]:
        """The likeliest next step, then the likeliest after that one, and so on up to the end."""
        schema = self.model.spec.agreed
        hashes, gaps = hash_activities(self.classes), np.full(len(self.classes), np.nan)
        if Agreed.of(schema).gaps:
            gaps = np.take(Agreed.of(schema).gaps, self.task.vocabulary(schema).numbers(hashes))
        paths: list[list[str]] = [[] for _ in range(len(rows))]
        running = np.arange(len(rows))
        for step in range(1, steps + 1):
            chosen = self.model.decide(rows, logits)
            for row, name in zip(running, self._names[chosen], strict=True):
                paths[row].append(name)
            goes_on = np.flatnonzero(self._names[chosen] != END)
            if step == steps or not len(goes_on):
                break
            running, chosen = running[goes_on], chosen[goes_on]
            rows = continued(rows.take(goes_on), hashes[chosen], gaps[chosen])
            logits = self.model.logits(rows)
        return [" > ".join(path) for path in paths]
