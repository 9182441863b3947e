"""Scoring a table's rows, with the features of earlier payments if the model has such."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import compress, count
from typing import Any

import numpy as np
import pandas as pd

from fl_app.config.fields import seconds
from fl_app.data.columns import column_key
from fl_app.data.labels import class_indices
from fl_app.inference.history import History
from fl_app.inference.saved_model import Model
from fl_app.inference.scorer import Batch, Results, Scorer, Table
from fl_app.inference.totals import Totals
from fl_app.jobs.payments.features import (
    HAS_GAP,
    IS_SHORT,
    has_history,
    history_columns,
    reaches,
    with_history,
)
from fl_app.jobs.payments.inverted_history import refuse_inverted_history
from fl_app.jobs.payments.money import AMOUNTS, expected_losses, review_cost
from fl_app.jobs.payments.payment_columns import read_payments
from fl_app.jobs.payments.payment_history import PaymentHistory
from fl_app.jobs.payments.risk_table import RiskTable
from fl_app.jobs.payments.windows import DAY, UNKNOWN, Payments
from fl_app.tasks.task import Rows, labels_of

STALE_DAYS = 2


class PaymentScorer(Scorer):
    """Without `data.entity` and `data.counterparty`, each row stands for itself."""

    def __init__(self, model: Model, settings: Mapping[str, Any]) -> None:
        refuse_inverted_history(model)
        super().__init__(model, settings)

    def history(self) -> History | None:
        return PaymentHistory(self) if has_history(self.roles) else None

    def blank_inputs(self) -> dict[str, str]:
        roles = self.roles
        windows = (roles.entity, roles.windows), (roles.counterparty, roles.counterparty_windows)
        counts = {
            column_key(f"{name}: payments in {own[0]}"): name for name, own in windows if name
        }
        return super().blank_inputs() | counts

    def undated(self, rows: Rows) -> np.ndarray:
        if has_history(self.roles):
            return rows.positions[np.isnan(rows["TIMES"])]
        return super().undated(rows)

    def read_mapped(self, frame: Table, where: str, totals: Totals | None = None) -> Batch:
        if not has_history(self.roles):
            return self._with_amounts(super().read_mapped(frame, where, totals), where)
        payments = self.payments(frame, where)
        return self.read_with(frame, where, totals, payments, dict(self.history_among(payments)))

    def predictions(self, logits: np.ndarray) -> Results:
        results = super().predictions(logits)
        if review_cost(self.model.spec.agreed):  # which only `answers` can fill in
            results["expected_loss"] = np.full(len(logits), np.nan)
        return results

    def answers(self, rows: Rows, logits: np.ndarray) -> Results:
        results = self.predictions(logits)
        if "expected_loss" in results:
            results["prediction"] = np.array(self.classes, object)[self.model.decide(rows, logits)]
            results["expected_loss"] = expected_losses(logits, rows[AMOUNTS])
        return results

    def _with_amounts(self, batch: Batch, where: str) -> Batch:
        if not review_cost(self.model.spec.agreed):
            return batch
        amounts = self.payments(batch.frame, where).amounts
        return replace(
            batch, rows=replace(batch.rows, inputs=batch.rows.inputs | {AMOUNTS: amounts})
        )

    def read_with(
        self,
        frame: Table,
        where: str,
        totals: Totals | None,
        payments: Payments,
        history: Mapping[str, np.ndarray],
    ) -> Batch:
        """As `read_mapped`, given the table's payments and columns like `history_among`'s."""
        frame = self.named(frame)
        roles = self.roles_in(frame, labels=totals is not None)
        rows = self.task_rows(frame, roles, where, totals)
        columns = dict(history)
        notes = self._notes(columns.pop(HAS_GAP), columns.pop(IS_SHORT, ()))
        rows = with_history(rows, payments, columns.items(), rows.positions)
        self._warn_if_stale(payments)
        batch = self.checked(frame, self.model.task.with_shared(rows, self.model.spec.agreed))
        return replace(batch, gaps=notes) if notes else batch

    def _notes(self, has_gap: Iterable[bool], is_short: Iterable[bool]) -> dict[int, str]:
        notes = {}
        short = list(compress(count(), is_short))
        if short:
            days = math.ceil(max(reaches(self.roles).values()) / DAY)
            note = f"the history does not reach back {days} days, so the score is unsure"
            notes = dict.fromkeys(short, note)
        note = (
            f"{self.roles.entity}: another of its payments cannot be read, so the score is unsure"
        )
        return notes | dict.fromkeys(compress(count(), has_gap), note)

    def history_among(self, payments: Payments) -> Iterator[tuple[str, np.ndarray]]:
        """The features of payments that have no history but each other, and their `HAS_GAP`."""
        yield from history_columns(payments, self.roles)
        yield HAS_GAP, self.history_gaps(payments)

    def faulty(self, payments: Payments) -> np.ndarray:
        """(N,): whether a payment's time or amount is missing from the history of others."""
        faulty = np.isnan(payments.times) | payments.unreadable
        if self.roles.amount and column_key(self.roles.amount) in self.never_blank:
            faulty |= np.isnan(payments.amounts)
        return faulty

    def history_gaps(self, payments: Payments) -> np.ndarray:
        """(N,): whether a payment's entity has a `faulty` one that may lie within its windows."""
        faulty = self.faulty(payments)
        if not faulty.any():
            return faulty
        entities = payments.own(payments.entities)
        undated = np.isin(entities, entities[np.isnan(payments.times)])
        order = np.argsort(payments.times, kind="stable")
        faults = pd.Series(payments.times).where(faulty).take(order)
        latest = faults.groupby(entities[order]).ffill().sort_index().to_numpy()
        since = payments.times - latest
        is_recent = (since > 0) & (since <= seconds(self.roles.windows[-1]))
        return (undated | is_recent) & (entities != UNKNOWN)

    def payments(self, frame: Table, where: str) -> Payments:
        """The payments of a table that went through `mapped`, with any labels that it has."""
        frame = self.named(frame)
        roles = self.roles_in(frame, labels=True)
        frauds = np.zeros(len(frame), bool)
        if roles.label and self.classes:
            frauds = class_indices(labels_of(frame, roles, where), self.classes) == 1
        return read_payments(frame, roles, frauds, where)

    def _warn_if_stale(self, payments: Payments) -> None:
        risk = RiskTable.of_schema(self.model.spec.agreed)
        days = risk.days_behind(np.fmax.reduce(payments.times, initial=0)) if risk else 0
        if days > STALE_DAYS:
            self.warn_once(
                "stale",
                f"The shared risk table is stale: it lacks the last {days:.0f} days of labels. "
                "Renew it with fl-app refresh.",
            )
