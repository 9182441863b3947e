"""Earlier payments as the context of those that are scored."""

from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from fl_app.data.conventions import Evidence
from fl_app.data.labels import class_indices
from fl_app.data.repeats import Repeats, row_hashes
from fl_app.data.values import text_of
from fl_app.errors import UserError
from fl_app.inference.history import Read, StoredHistory
from fl_app.inference.scorer import BadRow, Batch, Table
from fl_app.inference.totals import Totals
from fl_app.jobs.payments.features import IS_SHORT, is_short
from fl_app.jobs.payments.payment_columns import repeated_payments
from fl_app.jobs.payments.payment_store import TABLES, PaymentStore
from fl_app.jobs.payments.windows import Payments
from fl_app.tasks.encoders.column_cells import Kind, role_cells
from fl_app.tasks.task import column, labels_of

if TYPE_CHECKING:
    from fl_app.jobs.payments.payment_scorer import PaymentScorer

_MAX_UNREADABLE_SHARE = 0.01  # of a history's rows


class PaymentHistory(StoredHistory):
    """Scores payments in the light of those that it was told of."""

    scorer: "PaymentScorer"
    tables = TABLES
    _latest: tuple[Table, Payments] | None = None  # what `read` has found, for `remember`

    @cached_property
    def _store(self) -> PaymentStore:
        return PaymentStore(self.database, self.scorer.roles)

    def read(self, frame: Table, where: str, totals: Totals | None = None) -> Batch:
        payments = self._payments(frame, where)
        self._latest = frame, payments
        try:
            if len(payments) > 1:  # they are each other's history too
                self._add(frame, payments)
            history = self._store.features(payments)
        finally:
            self.database.rollback()
        return self.scorer.read_with(frame, where, totals, payments, history)

    def reader(self, frames: Iterable[Table], earlier: Iterable[Table] | None, where: str) -> Read:
        """A payment's earlier ones may lie anywhere in the table, so all are read first."""
        scorer = self.scorer
        if earlier is None:
            scorer.warn_once(
                "history",
                "Without history=, the first payments of each card and counterparty are scored as "
                "if there had been none before.",
            )
        new = Payments.join([scorer.payments(frame, where) for frame in frames])
        repeats = self._repeats(frames, new, where)
        known = new.uncounted(repeats.places)
        parts = [checked_earlier(scorer, frame, "history") for frame in earlier or ()]
        if earlier and parts:
            before = Payments.join(parts)
            known = _joined(
                known, before.uncounted(self._repeats(earlier, before, "history").places)
            )
        columns = {name: values[: len(new)] for name, values in scorer.history_among(known)}
        for values in columns.values():
            values[repeats.places] = values[repeats.originals]
        if earlier is not None:
            columns[IS_SHORT] = is_short(new.times, known.times, scorer.roles)
        done = 0

        def read(frame: Table, where: str, totals: Totals | None) -> Batch:
            nonlocal done
            span = slice(done, done + len(frame))
            done = span.stop
            history = {name: values[span] for name, values in columns.items()}
            return scorer.read_with(frame, where, totals, new.take(span), history)

        return read

    def load(self, frame: Table, where: str) -> None:
        payments = _with_owners(checked_earlier(self.scorer, frame, where), self._store.clients())
        payments = payments.take(_others(self._repeats([frame], payments, where), len(frame)))
        with self.database:
            self._store.load(payments, self.scorer.faulty(payments))
            self._store.forget_old()

    def remember(self, frame: Table, where: str) -> None:
        """With their labels, if they have any."""
        latest, self._latest = self._latest, None
        payments = latest[1] if latest and latest[0] is frame else self._payments(frame, where)
        with self.database:
            self._add(frame, payments)
            self._store.forget_old()

    def label(self, frame: Table, where: str) -> None:
        roles = self.scorer.roles_in(frame, labels=True)
        if not roles.label:
            raise UserError(f'{where} has no column "{self.scorer.roles.label}".')
        # Either fault would lose a fraud without a word.
        labels, payments = labels_of(frame, roles, where), self._payments(frame, where)
        unknown = (labels.codes >= 0) & (class_indices(labels, self.scorer.classes) < 0)
        if unknown.any() and self.scorer.classes:
            row = int(unknown.argmax())
            raise BadRow(row, roles.label, f'{roles.label}: "{labels[row][:40]}" is no class')
        undated = np.isnan(payments.times)
        if undated.any():
            row = int(undated.argmax())
            raise BadRow(row, roles.time, f"{roles.time}: it is blank, or not a time")
        given = np.flatnonzero(labels.codes >= 0)
        cells = np.array(row_hashes(frame, roles.label), np.int64)[given].tolist()
        payments = payments.take(given)
        with self.database:
            self._store.label(payments, self.scorer.faulty(payments), cells)

    def _add(self, frame: Table, payments: Payments) -> None:
        cells = row_hashes(frame, self.scorer.roles.label)
        if len(payments) > 1:
            kept = _others(repeated_payments([frame], payments), len(frame))
            payments, cells = payments.take(kept), [cells[place] for place in kept]
        self._store.add(payments, self.scorer.faulty(payments), cells)

    def _repeats(self, parts: Iterable[Table], payments: Payments, where: str) -> Repeats:
        repeats = repeated_payments(parts, payments)
        for notice in repeats.notices("payments"):
            self.scorer.warn_once(f"repeats in {where}", f"{where}: {notice}")
        return repeats

    def _payments(self, frame: Table, where: str) -> Payments:
        return _with_owners(self.scorer.payments(frame, where), self._store.clients())


def checked_earlier(scorer: "PaymentScorer", frame: Table, where: str) -> Payments:
    """The payments of a mapped history. It has no output, so unreadable cells are told here."""
    evidence = Evidence()
    with evidence.collected():
        payments = scorer.payments(frame, where)
    scorer.check_conventions(evidence)
    roles = scorer.roles_in(frame, labels=True)
    few = _MAX_UNREADABLE_SHARE * len(frame)
    faults = [("time", np.isnan(payments.times), "a time like those of training", few)]
    if roles.amount:
        is_text = role_cells(frame, roles, "amount", where)["kind"] == Kind.TEXT
        faults.append(("amount", is_text, "a number", few))
    if roles.label and scorer.classes:
        labels = labels_of(frame, roles, where)
        unknown = (labels.codes >= 0) & (class_indices(labels, scorer.classes) < 0)
        faults.append(("label", unknown, "a class (see data.relabel)", payments.frauds.sum() / 10))
    for role, unreadable, expected, allowed in faults:
        if unreadable.any():
            cells = column(frame, roles, role, where)
            example = text_of(list(cells)[unreadable.argmax()]) or ""
            fault = (
                f'{where}: in {unreadable.sum():,} rows "{cells.name}" is not {expected}, such as '
                f'"{example[:40]}"'
            )
            if unreadable.sum() > allowed:
                raise UserError(f"{fault}; correct them, or frauds will be missed.")
            scorer.warn_once(f"earlier {role}", f"{fault}. These cells count as blank.")
    return payments


def _others(repeats: Repeats, rows: int) -> np.ndarray:
    """The places of the rows that are no repeats."""
    return np.delete(np.arange(rows), repeats.places)


def _joined(new: Payments, earlier: Payments) -> Payments:
    """`new` first. A payment that is in both counts once, and is a fraud if either says so."""
    new = _with_owners(new, np.unique(earlier.owners))
    new_keys, earlier_keys = new.identities(), earlier.identities()
    new = replace(new, frauds=new.frauds | np.isin(new_keys, earlier_keys[earlier.frauds]))
    return Payments.join([new, earlier.take(~np.isin(earlier_keys, new_keys))])


def _with_owners(payments: Payments, known: np.ndarray) -> Payments:
    """One party's payments are the same history, whether or not they have a client column."""
    owners = set(payments.owners.tolist())
    if len(known) == 1 and owners != {known[0]} and not (known[0] and any(owners)):
        return replace(payments, owners=np.full(len(payments), known[0]))
    if len(known) > 1 and not all(owners):
        raise UserError("The history is of several clients, so each row needs its client column.")
    return payments
