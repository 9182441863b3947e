"""The times, cards, amounts and counterparties of a table."""

import hashlib
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

import numpy as np
import pandas as pd

from fl_app.config.data import Data
from fl_app.data.blanks import is_missing_id
from fl_app.data.codes import without_zeros, word_of
from fl_app.data.columns import column_key
from fl_app.data.contracts import contracts_of
from fl_app.data.labels import categories, trimmed
from fl_app.data.records import Cells, Records
from fl_app.data.repeats import Repeats, has_seconds
from fl_app.data.values import text_of
from fl_app.jobs.payments.windows import UNKNOWN, Payments
from fl_app.tasks.encoders.column_cells import Kind, role_cells
from fl_app.tasks.table_task import read_times
from fl_app.tasks.task import column


def read_payments(frame: pd.DataFrame, roles: Data, frauds: np.ndarray, where: str) -> Payments:
    """A payment for each row. `frauds` (N,) says which rows have the positive label."""
    amounts, unreadable = np.full(len(frame), np.nan), np.zeros(len(frame), bool)
    if roles.amount:
        cells = role_cells(frame, roles, "amount", where)
        amounts = np.where(cells["kind"] == Kind.NUMBER, cells["value"], np.nan)
        unreadable = _unknown_words(cells, roles)
    entities, counterparties, owners = (
        hash_identifiers(column(frame, roles, role, where))
        if getattr(roles, role)
        else np.full(len(frame), UNKNOWN)
        for role in ("entity", "counterparty", "client")
    )
    times, _ = read_times(frame, roles, where)
    return Payments(times, entities, amounts, counterparties, frauds, owners, unreadable)


def repeated_payments(
    parts: Iterable[pd.DataFrame | Records], payments: Payments, each_alone: bool = False
) -> Repeats:
    """Those of a table's payments that repeat another. `each_alone` is as in `has_seconds`."""
    alike = np.flatnonzero(pd.Index(payments.identities()).duplicated(keep=False))
    return Repeats.among(parts, alike, has_seconds(payments.times, each_alone))


def hash_identifiers(cells: pd.Series | Cells) -> np.ndarray:
    """(N,) uint64 hashes that are the same at every site, with `UNKNOWN` for a blank."""
    if isinstance(cells, Cells):
        return np.array([_hash_of_cell(text_of(cell) or "") for cell in cells], np.uint64)
    distinct = categories(cells)
    return np.array([*map(_hash, distinct.categories.tolist()), UNKNOWN], np.uint64)[distinct.codes]


def _unknown_words(amounts: np.ndarray, roles: Data) -> np.ndarray:
    """(N,): whether each of the cells is a word, unless a model knows it, as it may `waived`."""
    words = amounts["kind"] == Kind.TEXT
    if words.any():
        known = contracts_of(roles, [column_key(str(roles.amount))])[0].known
        words[words] = [not (known and known.has(int(code))) for code in amounts["value"][words]]
    return words


@lru_cache(maxsize=2**12)  # clients and counterparties recur from request to request
def _hash_of_cell(text: str) -> Any:
    return _hash(trimmed(text))


def _hash(text: str) -> Any:
    word = word_of(text)
    if is_missing_id(word):
        return UNKNOWN
    word = without_zeros(word)
    return int.from_bytes(hashlib.blake2b(word.encode(errors="replace"), digest_size=8).digest())
