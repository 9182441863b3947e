"""What the endpoint does, apart from HTTP: it scores rows, watches drift and swaps models."""

import hashlib
import os
import re
import threading
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fl_app.config.data import Tag, tagged
from fl_app.data.columns import column_key
from fl_app.data.conventions import UnclearCell
from fl_app.data.records import flattened
from fl_app.data.values import text_of
from fl_app.errors import UserError
from fl_app.folder import state_folder
from fl_app.inference.drift import RecentDrift
from fl_app.inference.endpoint.description import (
    MOST_FURTHER_COLUMNS,
    MOST_NAME_BYTES,
    input_columns,
    vector_columns,
)
from fl_app.inference.history import History, StoredHistory, history_for
from fl_app.inference.predictor import Predictor, model_folder
from fl_app.inference.scorer import BadRow, Results, Scorer, Table
from fl_app.log import log, log_event

Row = dict[str, Any]
_WHERE = "the request"
_HALF_CHARACTER = re.compile("[\ud800-\udfff]")  # JSON can spell these, but UTF-8 cannot
_SHORT_ROLES = ("entity", "counterparty", "case", "activity", "order", "time", "client", "label")


class TooLarge(BadRow):
    """A row is past one of the limits on size."""


@dataclass(frozen=True)
class Loaded:
    """One model, with all that a request needs of it."""

    predictor: Predictor
    scorer: Scorer
    columns: dict[str, bool]  # see `input_columns`
    names: dict[str, str]  # the same, by their `column_key`
    short: set[str]  # the keys of the columns that `MOST_NAME_BYTES` limits
    vectors: set[str]
    history: History | None
    drift: RecentDrift


class Service:
    """Each request is answered by one model from start to end, so a swap drops none."""

    def __init__(
        self,
        run: Path,
        trusted: Collection[str],
        spelling: Mapping[str, Any],
        history: Path | None,
        memory: Path | None = None,
    ) -> None:
        """`history` has earlier rows to start from. `memory` is the database of all it knows."""
        self.memory = memory or _memory_of(run)
        self._run = run
        self._trusted = trusted
        self._spelling = spelling
        self._history_file = history
        self._history_lock = threading.Lock()
        self._stamp = self._model_stamp()
        self.loaded = self._load(None)

    @property
    def is_busy(self) -> bool:
        """Whether a request would have to wait for its turn."""
        return self._history_lock.locked()

    def predict(self, rows: list[Any], explain: int) -> list[Row]:
        """A result for each row. If one row cannot be scored, none is, and none is remembered."""
        if not rows:
            return []
        with self._current() as loaded, _naming_the_row(rows):
            frame = _table(loaded, rows)
            mapped = loaded.scorer.mapped(frame, _WHERE)
            read = loaded.history.read if loaded.history else loaded.scorer.read_mapped
            batch = read(mapped, _WHERE)
            for position, problem in sorted(batch.problems.items()):
                raise BadRow(position, _column_in(problem, frame), problem)
            blocks = list(loaded.scorer.score(batch, loaded.drift, explain))
            if loaded.history:
                loaded.history.remember(mapped, _WHERE)
        return [row for _, results in blocks for row in _as_rows(results)]

    def label(self, rows: list[Any]) -> None:
        """Take in or correct the labels of payments that were scored before."""
        with self._current() as loaded, _naming_the_row(rows):
            if loaded.history is None:
                raise UserError("This model makes no use of later labels.")
            if rows:
                loaded.history.label(loaded.scorer.mapped(_table(loaded, rows), _WHERE), _WHERE)

    def swap_if_changed(self) -> None:
        """Load the model anew if its files have changed. One that cannot be loaded is passed by."""
        stamp = self._model_stamp()
        if stamp in (None, self._stamp):
            return
        self._stamp = stamp
        try:
            loaded = self._load(self.loaded)
        except UserError as error:
            log.warning("The model in use stays. %s", error)
            return
        with self._history_lock:
            if loaded.history:
                loaded.history.scorer = loaded.scorer
            self.loaded = loaded
        log_event(f"Now scoring with the model {loaded.predictor.model.spec.checksum}.")

    @contextmanager
    def _current(self) -> Iterator[Loaded]:
        """Requests that have a history take turns, so that each sees all before it."""
        loaded = self.loaded
        if loaded.history is None:
            yield loaded
        else:
            with self._history_lock:
                yield self.loaded

    def _model_stamp(self) -> tuple[int, ...] | None:
        try:
            files = [path.stat() for path in sorted(model_folder(self._run).iterdir())]
        except OSError:
            return None
        return tuple(part for file in files for part in (file.st_ino, file.st_mtime_ns))

    def _load(self, before: Loaded | None) -> Loaded:
        predictor = Predictor.load(self._run, self._trusted)
        scorer = predictor.scorer(**self._spelling)
        history = history_for(scorer, required=bool(self._history_file and not before))
        if history and before and before.history and _reads_alike(scorer, before.scorer):
            history = before.history
        elif history:
            if isinstance(history, StoredHistory):
                history.keep_in(self.memory)
            if self._history_file:
                history.load_file(self._history_file)
        columns = input_columns(scorer)
        return Loaded(
            predictor=predictor,
            scorer=scorer,
            columns=columns,
            names={column_key(name): name for name in columns},
            short=_short_columns(scorer),
            vectors=vector_columns(scorer),
            history=history,
            drift=RecentDrift(predictor.model.spec),
        )


def _memory_of(run: Path) -> Path:
    """One database for each run's path. A link is not followed, since it moves with the model."""
    path = run.expanduser().absolute()
    place = os.fsencode(path.parent.resolve() / path.name)
    return state_folder() / "history" / f"{hashlib.sha256(place).hexdigest()[:16]}.sqlite"


def _short_columns(scorer: Scorer) -> set[str]:
    roles = scorer.roles
    names = [*(getattr(roles, role) for role in _SHORT_ROLES), *roles.attributes]
    keys = {column_key(name) for name in names if name}
    return keys | {column_key(old) for old, new in roles.rename if column_key(new) in keys}


def _reads_alike(one: Scorer, other: Scorer) -> bool:
    """Whether what was remembered for one model serves the other."""
    fields = {*tagged(Tag.MODEL), "client"} - {"columns", "categories"}
    same_roles = one.roles.model_dump(include=fields) == other.roles.model_dump(include=fields)
    return same_roles and one.model.spec.task == other.model.spec.task


def _table(loaded: Loaded, rows: list[Any]) -> Table:
    """The rows with the model's own names for their columns, which each row must have."""
    names = loaded.names
    seen = set(loaded.columns)
    optional: Row = {name: None for name, required in loaded.columns.items() if not required}
    complete = []
    for number, row in enumerate(rows):
        if isinstance(row, str) and loaded.scorer.roles.text and len(names) == 1:
            row = dict.fromkeys(loaded.columns, row)
        if not isinstance(row, dict):
            raise BadRow(number, None, "it is no object of columns and their values")
        _check_sizes(loaded, number, row, seen)
        nested = {key: cell for key, cell in row.items() if isinstance(cell, dict)}
        row = flattened(nested) | row if nested else row
        row = optional | {names.get(column_key(name), name): cell for name, cell in row.items()}
        for name in loaded.columns:
            if name not in row:
                raise BadRow(number, name, f"{name}: it is missing; a blank is written null")
            if name in loaded.vectors:
                if not (isinstance(row[name], list) and all(map(_is_one_value, row[name]))):
                    raise BadRow(number, name, f"{name}: it must be a list of numbers")
            elif not _is_one_value(row[name]):
                raise BadRow(number, name, f"{name}: it must be one number, Unicode text or null")
        # Other columns, such as the label or the client, go along if they can be read at all.
        for name in row.keys() - loaded.columns.keys():
            if not (_is_one_value(name) and _is_one_value(row[name])):
                del row[name]
        complete.append(row)
    return loaded.predictor.table(complete)[0]


def _check_sizes(loaded: Loaded, number: int, row: Row, seen: set[str], prefix: str = "") -> None:
    """Refuse what would take long to read, or be kept. `seen` gathers the request's columns."""
    most_columns = len(loaded.scorer.roles.columns) + len(loaded.columns) + MOST_FURTHER_COLUMNS
    for key, cell in row.items():
        name = f"{prefix}{key}"
        if name not in seen:
            seen.add(name)
            if _is_long(name):
                raise TooLarge(number, None, f"a column's name is over {MOST_NAME_BYTES:,} bytes")
            if len(seen) > most_columns:
                limit = f"{MOST_FURTHER_COLUMNS:,} columns that the model does not read"
                raise TooLarge(number, None, f"the request has over {limit}")
        if isinstance(cell, dict):
            _check_sizes(loaded, number, cell, seen, f"{name}.")
        elif isinstance(cell, list) and name in loaded.vectors and len(cell) > most_columns:
            raise TooLarge(number, name, f"{name}: it is longer than in training")
        elif isinstance(cell, str) and _is_long(cell) and column_key(name) in loaded.short:
            raise TooLarge(number, name, f"{name}: it is over {MOST_NAME_BYTES:,} bytes")


def _is_long(text: str) -> bool:
    return len(text.encode(errors="replace")) > MOST_NAME_BYTES


def _is_one_value(cell: Any) -> bool:
    if isinstance(cell, str):
        return not _HALF_CHARACTER.search(cell)
    return not isinstance(cell, dict | list)


@contextmanager
def _naming_the_row(rows: list[Any]) -> Iterator[None]:
    try:
        yield
    except UnclearCell as error:
        for number, row in enumerate(rows):
            for name, cell in row.items():
                same_column = column_key(name) == column_key(error.example.column)
                if same_column and (text_of(cell) or "").strip() == error.example.cell:
                    raise BadRow(number, name, str(error)) from None
        raise


def _column_in(problem: str, frame: Table) -> str | None:
    return next((name for name in frame.columns if problem.startswith(f"{name}: ")), None)


def _as_rows(results: Results) -> list[Row]:
    """As JSON values, which have no NaN."""
    columns = [values.tolist() for values in results.values()]
    return [
        {name: None if cell != cell else cell for name, cell in zip(results, row, strict=True)}
        for row in zip(*columns, strict=True)
    ]
