"""Which columns of an export seem to be its time, card, amount and counterparty."""

import re

import pandas as pd

from fl_app.config.column_contract import Contract
from fl_app.config.data import Data
from fl_app.data.cells import Kind
from fl_app.data.columns import column_key
from fl_app.data.typed import read_column
from fl_app.data.values import texts
from fl_app.jobs.table.identifiers import is_identifier

_SAMPLE = 20_000
_AMOUNT = re.compile(r"amount|amt|sum|total|value|price|betrag|montant|importe")
_COUNTERPARTY = re.compile(
    r"merchant|terminal|payee|recipient|beneficiary|shop|store|dest|counterp"
)
_TIME = re.compile(r"time|date|^ts$")
_FEW = 20  # different values, as the kinds of merchants have


def suggested_roles(frame: pd.DataFrame, data: Data) -> dict[str, str]:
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
    if _COUNTERPARTY.search(key) and distinct > _FEW and not has_fractions:
        return "counterparty"
    return "entity" if is_identifier(column) else None
