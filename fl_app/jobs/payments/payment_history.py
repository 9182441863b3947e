"""Earlier payments as the context of those that are scored."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import pandas as pd

from fl_app.data.conventions import Evidence
from fl_app.data.labels import class_indices
from fl_app.data.values import text_of
from fl_app.errors import UserError
from fl_app.inference.scorer import HAS_GAP, BadRow, Batch, HistoryOf, Scorer, Table
from fl_app.jobs.payments.features import has_history
from fl_app.jobs.payments.live_history import MOST_ENTRIES, LiveHistory
from fl_app.jobs.payments.windows import Payments
from fl_app.randomness import mix
from fl_app.tasks.encoders.column_cells import Kind, role_cells
from fl_app.tasks.task import column, labels_of

_FEW = 0.01  # of the rows
_MOST_FAULTY = 10_000


class PaymentHistory:
    """Scores payments in the light of those that it was told of, in bounded memory."""

    def __init__(self, scorer: Scorer, limit: int = MOST_ENTRIES) -> None:
        self.scorer = scorer
        self._live = LiveHistory(scorer.roles, limit)
        self._owners = np.zeros(0, np.uint64)  # up to two of the clients seen
        self._faulty: Payments | None = None  # the latest ones

    def read(self, frame: Table, where: str) -> Batch:
        """The frame's rows with their history. This remembers nothing."""
        return self.scorer.read(frame, where, history=self._features)

    def load(self, frame: Table, where: str) -> None:
        """As `remember`, for payments that were not scored and so not checked."""
        checked_earlier(self.scorer, self.scorer.mapped(frame, where), where)
        self.remember(frame, where)

    def remember(self, frame: Table, where: str) -> None:
        """Take in these payments, with their labels if they have any."""
        payments = self._payments(frame, where)
        self._owners = np.union1d(self._owners, payments.owners)[:2]
        self._live.remember(payments)
        faulty = self.scorer.faulty(payments)
        if faulty.any():
            kept = Payments.join([*filter(None, [self._faulty]), payments.take(faulty)])
            self._faulty = kept.take(slice(-_MOST_FAULTY, None))

    def label(self, frame: Table, where: str) -> None:
        """Take in late labels: rows that were remembered before, now with their label."""
        mapped = self.scorer.mapped(frame, where)
        roles = self.scorer.roles_in(mapped, labels=True)
        if not roles.label:
            raise UserError(f'{where} has no column "{self.scorer.roles.label}".')
        # Either fault would lose a fraud without a word.
        labels, payments = labels_of(mapped, roles, where), self._payments(frame, where)
        unknown = (labels.codes >= 0) & (class_indices(labels, self.scorer.classes) < 0)
        if unknown.any():
            row = int(unknown.argmax())
            raise BadRow(row, roles.label, f'{roles.label}: "{labels[row][:40]}" is no class')
        undated = np.isnan(payments.times)
        if undated.any():
            row = int(undated.argmax())
            raise BadRow(row, roles.time, f"{roles.time}: it is blank, or not a time")
        self._live.label(payments)

    def _features(self, payments: Payments) -> Iterable[tuple[str, np.ndarray]]:
        payments = known = _with_owners(payments, self._owners)
        if self._faulty:
            related = np.isin(self._faulty.entities, payments.entities)
            known = Payments.join([payments, self._faulty.take(related)])
        has_gap = self.scorer.history_gaps(known)[: len(payments)]
        return [*self._live.features(payments).items(), (HAS_GAP, has_gap)]

    def _payments(self, frame: Table, where: str) -> Payments:
        payments = self.scorer.payments(self.scorer.mapped(frame, where), where)
        return _with_owners(payments, self._owners)


def check_history(scorer: Scorer, given: bool) -> None:
    """Point out a `history` that the model lacks, or has no use for."""
    if given and not (has_history(scorer.roles) or scorer.model.task.has_cases):
        raise UserError("This model scores each row by itself, so leave out history.")
    if not given and has_history(scorer.roles):
        scorer.warn_once(
            "history",
            "Without history=, the first payments of each card and counterparty are scored as if "
            "there had been none before.",
        )


def checked_earlier(scorer: Scorer, frame: Table, where: str) -> Payments:
    """The payments of a mapped history. It has no output, so unreadable cells are told here."""
    evidence = Evidence()
    with evidence.collected():
        payments = scorer.payments(frame, where)
    scorer.check_conventions(evidence)
    roles = scorer.roles_in(frame, labels=True)
    few = _FEW * len(frame)
    faults = [("time", np.isnan(payments.times), "a time like those of training", few)]
    if roles.amount:
        is_text = role_cells(frame, roles, "amount", where)["kind"] == Kind.TEXT
        faults.append(("amount", is_text, "a number", few))
    if roles.label:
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


def history_of_all(
    scorer: Scorer, frames: Iterable[pd.DataFrame], earlier: Iterable[pd.DataFrame], where: str
) -> HistoryOf:
    """For payments that are all at hand, as frames in the model's names.

    The result must be called with the payments of each of `frames`, in their order.
    """
    payments = Payments.join([scorer.payments(frame, where) for frame in frames])
    parts = [checked_earlier(scorer, frame, "history") for frame in earlier]
    count = len(payments)
    if parts:
        payments = _joined(payments, Payments.join(parts))
    columns = {name: values[:count] for name, values in scorer.history_among(payments)}
    done = 0

    def next_rows(batch: Payments) -> Iterable[tuple[str, np.ndarray]]:
        nonlocal done
        done += len(batch)
        return [(name, values[done - len(batch) : done]) for name, values in columns.items()]

    return next_rows


def _joined(new: Payments, earlier: Payments) -> Payments:
    """`new` first. A payment that is in both counts once, and is a fraud if either says so."""
    new = _with_owners(new, np.unique(earlier.owners))
    new_keys, earlier_keys = (
        mix(p.times.view(np.uint64), p.entities, p.counterparties, p.amounts.view(np.uint64))
        for p in (new, earlier)
    )
    new = replace(new, frauds=new.frauds | np.isin(new_keys, earlier_keys[earlier.frauds]))
    return Payments.join([new, earlier.take(~np.isin(earlier_keys, new_keys))])


def _with_owners(payments: Payments, known: np.ndarray) -> Payments:
    """One party's payments are the same history, whether or not they have a client column."""
    if len(known) == 1 and not (known[0] and payments.owners.any()):
        return replace(payments, owners=np.full(len(payments), known[0]))
    if len(known) > 1 and not payments.owners.all():
        raise UserError("The history is of several clients, so each row needs its client column.")
    return payments
