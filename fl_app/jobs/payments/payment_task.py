"""`task=fraud`: a table, whose rows are payments if they have a time."""

import re
import shlex
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from fl_app.config.column_contract import Contract
from fl_app.config.data import Data
from fl_app.config.settings import Settings
from fl_app.data import marks
from fl_app.data.cells import Kind
from fl_app.data.columns import column_key
from fl_app.data.times import clock_column
from fl_app.data.typed import read_column
from fl_app.data.values import texts
from fl_app.errors import UserError
from fl_app.jobs.payments.features import (
    amount_names,
    has_history,
    has_payments,
    with_rising_ratio,
    with_shared_risk,
)
from fl_app.jobs.payments.money import (
    AMOUNTS,
    review_cost,
    review_metrics,
    review_sums,
    worth_a_review,
)
from fl_app.jobs.payments.payment_columns import read_payments, repeated_payments
from fl_app.jobs.payments.payment_timeline import (
    PaymentTimeline,
    all_payments,
    late_labels,
    without_payments,
)
from fl_app.jobs.payments.risk_table import RiskTable
from fl_app.jobs.payments.windows import DAY, UNKNOWN, Payments
from fl_app.log import log
from fl_app.randomness import hash_texts, mix
from fl_app.tasks.dataset import Dataset
from fl_app.tasks.encoders.column_cells import hash_rows
from fl_app.tasks.identifiers import is_identifier
from fl_app.tasks.source import SourceFile
from fl_app.tasks.table_task import Table, sampled_times
from fl_app.tasks.task import Rows, Schema

_SAMPLE = 20_000
_AMOUNT = re.compile(r"amount|amt|sum|total|value|price|betrag|montant|importe")
_COUNTERPARTY = re.compile(
    r"merchant|terminal|payee|recipient|beneficiary|shop|store|dest|counterp"
)
_TIME = re.compile(r"time|date|^ts$")
_MANY_TWINS = 0.01  # as a share of the payments; fewer may be double charges
_MAX_KINDS = 20  # a column with no more values holds kinds of merchants, not merchants


class Fraud(Table):
    """One class reads tables with and without payment roles, since each site may name its own."""

    scorer_class = "fl_app.jobs.payments.payment_scorer.PaymentScorer"
    run_hooks_class = "fl_app.jobs.payments.payment_results.PaymentHooks"
    report_function = "fl_app.jobs.payments.payment_report.payment_sections"
    export_class = "fl_app.jobs.payments.payment_export.PaymentExport"
    has_entities = True

    def settled_roles(self, frame: pd.DataFrame, data: Data, where: str) -> Data:
        if data.time and (has_history(data) or data.label_delay):
            _check_seconds(frame, data, where)
        return super().settled_roles(frame, data, where)

    def with_timeline(self, frame: pd.DataFrame, file: SourceFile) -> SourceFile:
        """An entity's rows get one key, unless a group says otherwise and DP does not need it."""
        data, rows = file.roles, file.rows
        if not has_payments(data):
            return file
        if not data.time:
            raise UserError(f"{file.name}: data.entity, data.amount and their like need data.time.")
        payments = read_payments(frame, data, np.zeros(len(frame), bool), file.name)
        if data.entity and (data.private or not data.group):
            rows = replace(rows, keys=_entity_keys(rows, payments.take(rows.positions)))
        file = replace(file, rows=rows, timeline=PaymentTimeline(payments, rows.positions))
        if not (has_history(data) or data.amount):  # in another table, equal rows may be real
            return file
        repeats = repeated_payments([frame], payments, each_alone=data.private)
        for notice in repeats.notices("payments"):
            log.warning("%s: %s", file.name, notice)
        _warn_of_near_repeats(payments.uncounted(repeats.places), file.name)
        return without_payments(file, repeats.places)

    def warnings(self, dataset: Dataset, settings: Settings) -> Iterator[str]:
        return late_labels(dataset, settings)

    def terms(self, settings: Settings, roles: Data) -> dict[str, Any]:
        terms: dict[str, Any] = {}
        if settings.threshold.review_cost:
            if not roles.amount:
                raise UserError("threshold.review_cost needs data.amount, here or at the sites.")
            terms["review_cost"] = settings.threshold.review_cost
        constraints = getattr(settings.model, "monotone_constraints", None) or {}
        constrained = {column_key(name) for name, direction in constraints.items() if direction}
        if roles.entity and roles.amount and column_key(roles.amount) in constrained:
            terms["bound"] = {"column": column_key(roles.amount), "features": amount_names(roles)}
        return terms

    def derived_columns(self, column: str, schema: Schema) -> list[str]:
        bound = schema.terms.get("bound")
        return bound["features"] if bound and bound["column"] == column_key(column) else []

    def shared_columns(self, table: dict[str, Any]) -> tuple[str, ...]:
        return RiskTable.model_validate(table).names

    def with_shared(self, rows: Rows, schema: Schema) -> Rows:
        rows = with_shared_risk(rows, RiskTable.of_schema(schema))
        if "bound" in schema.terms and AMOUNTS in rows.inputs:
            rows = with_rising_ratio(rows, schema.terms["bound"]["features"][-1])
        return rows

    def own_decisions(self, rows: Rows, logits: np.ndarray, schema: Schema) -> np.ndarray | None:
        cost = review_cost(schema)
        return worth_a_review(logits, rows[AMOUNTS], cost).astype(np.int64) if cost else None

    def decision_terms(self, schema: Schema) -> dict[str, Any]:
        cost = review_cost(schema)
        return {"review_cost": cost} if cost else {}

    def own_sums(self, rows: Rows, logits: np.ndarray, schema: Schema) -> np.ndarray:
        cost = review_cost(schema)
        if not cost:
            return super().own_sums(rows, logits, schema)
        return review_sums(rows, logits, self.targets(rows, schema), cost)

    def own_metrics(self, sums: np.ndarray) -> dict[str, float | None]:
        return review_metrics(sums) if sums.any() else {}

    def advice(self, frame: pd.DataFrame, data: Data) -> list[str]:
        roles = [f"data.{role}={name}" for role, name in _suggested_roles(frame, data).items()]
        if not roles:
            return []
        return [f"These look like payments; for their history, add {shlex.join(roles)}"]

    def days(self, dataset: Dataset) -> np.ndarray | None:
        payments = all_payments(dataset.timeline)
        return payments.times / DAY if payments and not dataset.roles.raw else None


def _check_seconds(frame: pd.DataFrame, data: Data, where: str) -> None:
    """History takes a time that is no date for seconds."""
    seconds, dated = sampled_times(frame, data, where)
    if dated.any() or data.time_unit:
        return
    if pd.Series(seconds).max() - pd.Series(seconds).min() < DAY:  # days or hours, then
        raise UserError(
            f'{where}: history needs dates in "{data.time}", or else the unit of its numbers, '
            "such as data.time_unit=1h."
        )
    log.warning(
        '%s: "%s" holds no dates, so it is taken for seconds; data.time_unit gives another unit.',
        where,
        data.time,
    )


def _warn_of_near_repeats(payments: Payments, where: str) -> None:
    """Overlapping exports that differ in a cell, such as the export's date or a later label."""
    is_telling = (payments.entities != UNKNOWN) & (payments.times % 60 > 0)
    twins = int(pd.Index(payments.identities()[is_telling]).duplicated().sum())
    if twins > _MANY_TWINS * len(payments):
        log.warning(
            "%s: %s payments have the same entity, amount and second as another, but differ in "
            "some cell. They all count; if exports overlap, keep only the latest of each.",
            where,
            f"{twins:,}",
        )


def _entity_keys(rows: Rows, payments: Payments) -> np.ndarray:
    """(N,) the hash of each row's entity. A row without one is an entity of its own."""
    keys = payments.entities.copy()
    places = np.flatnonzero(keys == UNKNOWN)
    if not len(places):
        return keys
    # From the row's content, since its position would depend on the rows before it.
    blank = rows.take(places)
    cells = {key: blank[key] for key in blank.inputs if blank.has_cells(key)}
    labels = hash_texts(blank.labels.categories)[blank.labels.codes]
    times = payments.times[places].view(np.uint64)
    contents = mix(hash_rows(cells, len(blank)), labels, times, payments.owners[places])
    repeats = pd.Series(contents).groupby(contents).cumcount().to_numpy(np.uint64)
    keys[places] = mix(contents, repeats)
    return keys


def _suggested_roles(frame: pd.DataFrame, data: Data) -> dict[str, str]:
    """The roles that `data` leaves open, if there is a time and a card or a counterparty."""
    frame = frame[:_SAMPLE]
    distinct = frame.apply(texts).nunique().sort_values(ascending=False, kind="stable")
    found: dict[str, str] = {}
    for name in distinct.index:  # of several candidates, the one that tells most rows apart
        role = _role_of(frame[name], distinct[name], data)
        if role and name not in (data.label, data.client):
            found.setdefault(role, name)
    roles = {
        role
        for role in ("time", "entity", "counterparty")
        if found.get(role) or getattr(data, role)
    }
    if "time" not in roles or len(roles) < 2:
        return {}
    clock = "time" in found and clock_column(frame)
    if clock and marks.marks_in(frame[found["time"]], Contract(kind="date")) == (marks.DAY,):
        found["time"] += f",{clock}"
    order = ("time", "entity", "amount", "counterparty")
    return {role: found[role] for role in order if role in found and not getattr(data, role)}


def _role_of(column: pd.Series, distinct: int, data: Data) -> str | None:
    key = column_key(str(column.name))
    cells = read_column(
        column[:1000], Contract(key=key, decimal=data.decimal, dayfirst=data.dayfirst)
    )
    numeric = (cells["kind"] == Kind.NUMBER).mean() > 0.9
    is_unix = numeric and _TIME.search(key) and cells["value"].mean() > 8e8
    if is_unix or (cells["kind"] == Kind.DATE).mean() > 0.9:
        return "time"
    if numeric and _AMOUNT.search(key):
        return "amount"
    if distinct >= 0.95 * len(column):
        return None
    has_fractions = (cells["value"] % 1).any()
    if _COUNTERPARTY.search(key) and distinct > _MAX_KINDS and not has_fractions:
        return "counterparty"
    return "entity" if is_identifier(column) else None
