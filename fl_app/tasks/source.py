"""One training file: its contracts, its usable rows, and what decides their client and split."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import pandas as pd

from fl_app.config.data import Data, Layout, Tag, tagged
from fl_app.data.cells import cells_of
from fl_app.data.codes import digit_codes
from fl_app.data.columns import column_key, find_column
from fl_app.data.contracts import declared_settings, settle
from fl_app.data.conventions import Evidence, current_evidence
from fl_app.data.labels import categories
from fl_app.data.profiles import Profile, Profiles, profile_of
from fl_app.data.splits import split_by_name
from fl_app.errors import UserError
from fl_app.log import log
from fl_app.randomness import hash_texts
from fl_app.tasks.checks import misread
from fl_app.tasks.encoders.column_cells import Kind, moments, role_cells
from fl_app.tasks.equal_rows import are_equal_by_chance, keys_apart
from fl_app.tasks.identifiers import identifiers_among, trends_among, without_columns
from fl_app.tasks.numeric_labels import QUANTITY, has_quantity
from fl_app.tasks.periods import dates_of, rows_in_period
from fl_app.tasks.task import Rows, Task, column
from fl_app.tasks.timeline import Timeline

MAX_PARTIES = 50  # more clients are people or devices, who differ by nature and spell nothing
_PROFILED_ROWS = 5_000
_MAX_STRAY_CELLS = 20  # more against a site's contract mean that its export has changed


@dataclass(frozen=True)
class SourceFile:
    """One file's usable rows, with their `clients`, `times` and `splits` if the file says."""

    name: str
    roles: Data  # with the file's own contracts
    read: int  # rows, including those that were left out
    rows: Rows
    clients: pd.Categorical | None
    times: np.ndarray | None
    splits: np.ndarray | None
    columns: tuple[str, ...]  # all that the file has
    timeline: Timeline | None = None
    left_out: tuple[str, ...] = ()  # identifiers and trends
    layout: Layout = field(default_factory=Layout)
    profiles: Profiles = field(default_factory=dict)
    client_profiles: dict[str, Profiles] = field(default_factory=dict)  # if the clients are few
    in_period: np.ndarray | None = None  # the file's rows that were read, unless all were
    event_days: np.ndarray | None = None  # under DP, the date of each event of a log

    @property
    def placed_rows(self) -> Rows:
        """The rows with their positions in the whole file, and not among those that were read."""
        if self.in_period is None:
            return self.rows
        return replace(self.rows, positions=self.in_period[self.rows.positions])

    def take(self, index: np.ndarray) -> Self:
        """The file with only the rows at these places."""
        rows = self.rows.take(index)
        return replace(
            self,
            rows=replace(rows, labels=rows.labels.remove_unused_categories()),
            clients=None if self.clients is None else self.clients[index],
            times=None if self.times is None else self.times[index],
            splits=None if self.splits is None else self.splits[index],
            event_days=None if self.event_days is None else self.event_days[index],
        )

    def without(self, keys: Collection[str]) -> Self:
        """The file without the features that have these `column_key`s."""
        inputs = {key: cells for key, cells in self.rows.inputs.items() if key not in keys}
        columns = tuple(name for name in self.rows.columns if column_key(name) not in keys)
        rows = replace(self.rows, inputs=inputs, columns=columns)
        return replace(self, rows=rows, roles=without_columns(self.roles, keys, self.name))


def read_file(
    task: Task, name: str, frame: pd.DataFrame, data: Data, codes: Collection[str]
) -> SourceFile:
    """Read a file by its contracts, which are settled first unless a site has done so.

    `codes` are further columns to take for categories.
    """
    if data.private and data.entity and not task.has_entities:
        raise UserError("Under dp each data.entity is protected, which this task cannot do.")
    layout = frame.attrs.pop("layout", Layout())
    chooses_columns = task.is_table and not (data.settled or data.raw or data.columns)
    left_out: tuple[str, ...] = ()
    if not data.settled:
        data = task.roles(frame, data, name)
        left_out = identifiers_among(frame, data, name) if chooses_columns else ()
        data = _with_contracts(frame, without_columns(data, left_out, name), codes, name)
        data = task.settled_roles(frame, data, name)

    in_period = rows_in_period(frame, data, name)
    if in_period is not None:
        frame = frame.iloc[in_period].reset_index(drop=True)

    evidence = Evidence()
    with evidence.collected():
        rows = task.training_rows(frame, data, name, data.private)
        _refuse_unordered(name)
        file = _with_roles(frame, rows, data, name)
        file = _with_equal_rows(task, file)
        file = task.with_timeline(frame, file)
    file = replace(file, in_period=in_period)
    if data.private and data.order:
        file = replace(file, event_days=dates_of(frame, data, "order", name)[file.rows.positions])
    if chooses_columns and file.times is not None:
        left_out += trends_among(file.rows, file.times, data, name)
    file = _with_profiles(frame, replace(file, left_out=left_out, layout=layout))
    if not data.settled or evidence.doubts > _MAX_STRAY_CELLS:
        evidence.check(declared_settings(data))
    evidence.warn(name)
    data = file.roles
    for doubt in misread(frame, file.rows, data):
        log.warning("%s: %s", name, doubt)
    return file if data.settled or data.raw else replace(file, roles=_with_blanks(data, file.rows))


def _with_contracts(frame: pd.DataFrame, data: Data, codes: Collection[str], name: str) -> Data:
    for wanted in data.categories:
        find_column(frame.columns, wanted, "data.categories", name)
    activity = [data.activity] if data.activity else []
    with_codes = data.but(categories=(*data.categories, *codes, *activity))
    return data.but(contracts=settle(frame, _typed_columns(frame, data), with_codes))


def _with_equal_rows(task: Task, file: SourceFile) -> SourceFile:
    """Equal rows that are different events get keys of their own."""
    data = file.roles
    if data.time or data.group or not task.is_table:  # the keys then stand for something else
        data = data.but(equal_rows="copies")
    if data.equal_rows == "auto":
        by_chance = not data.settled and are_equal_by_chance(file.rows)
        data = data.but(equal_rows="events" if by_chance else "copies")
    if data.equal_rows == "copies":
        return replace(file, roles=data)
    keys = keys_apart(file.rows, file.clients)
    return replace(file, roles=data, rows=replace(file.rows, keys=keys))


def _with_profiles(frame: pd.DataFrame, file: SourceFile) -> SourceFile:
    """With a profile of each feature and of a quantity, unless `data.accept` lists it."""
    rows, data = file.rows, file.roles
    keys = set(map(column_key, (*data.columns, *data.attributes)))
    label = column_key(data.label or "") if has_quantity(data) else None
    keys = set(filter(rows.has_cells, keys)) | ({label} if label else set())
    keys -= set(map(column_key, data.accept))
    signed = label, column_key(data.amount or "")
    codes = {contract.key for contract in data.contracts if contract.has_codes} & keys
    spelled = {column_key(name): frame[name] for name in frame if column_key(name) in codes}

    def profile(sample: Rows, key: str) -> Profile:
        cells = cells_of(sample[QUANTITY]) if key == label else sample[key]
        text = spelled[key].iloc[sample.positions] if key in spelled else None
        return profile_of(cells, text, signed=key in signed)

    def profiles(places: np.ndarray) -> Profiles:
        sample = rows.take(places[:: len(places) // _PROFILED_ROWS + 1])
        return {key: profile(sample, key) for key in sorted(keys)}

    whole = profiles(np.arange(len(rows)))
    if file.clients is None or len(file.clients.categories) > MAX_PARTIES:
        return replace(file, profiles=whole)
    spelled = {key: cells for key, cells in spelled.items() if len(digit_codes(cells))}
    by_client = {
        name: profiles(np.flatnonzero(file.clients.codes == code))
        for code, name in enumerate(file.clients.categories)
    }
    return replace(file, profiles=whole, client_profiles=by_client)


def _typed_columns(frame: pd.DataFrame, data: Data) -> list[str]:
    """The columns whose cells are read as numbers, dates or categories."""
    wanted = [*data.columns, *data.attributes, data.time, data.order, data.activity]
    wanted += [getattr(data, role) for role in tagged(Tag.FEATURE)]
    keys = {column_key(name) for name in wanted if name}
    return [name for name in frame.columns if column_key(name) in keys]


def _with_blanks(data: Data, rows: Rows) -> Data:
    """A marker such as `n/a` stands for a blank only in a column that training saw blanks in."""
    contracts = []
    for contract in data.contracts:
        cells = rows.inputs[contract.key] if rows.has_cells(contract.key) else None
        blanks = cells is None or bool((cells["kind"] == Kind.BLANK).any())
        contracts.append(contract.but(blanks=blanks))
    return data.but(contracts=tuple(contracts))


def _with_roles(frame: pd.DataFrame, rows: Rows, data: Data, name: str) -> SourceFile:
    """The rows with their client, group, time, split, weight, baseline and segment."""
    # A case belongs where, and when, its first event does.
    origins = rows.positions
    if rows.cases is not None:
        origins = origins[np.searchsorted(rows.cases, rows.cases)]
    clients = times = splits = None
    if data.client:
        clients = _complete(frame, data, "client", name, origins)
    if data.group:
        groups = _complete(frame, data, "group", name, origins)
        keys = hash_texts(map(column_key, groups.categories))[groups.codes]
        rows = replace(rows, keys=keys)
    if data.time:
        times = moments(column(frame, data, "time", name), data)[origins]
        _refuse_unordered(name)
        _refuse_blanks(np.isnan(times), data, "time", name)
    if data.split:
        splits = split_by_name(_complete(frame, data, "split", name, origins), name)
    if data.weight:
        rows = replace(rows, weights=_weights(frame, data, name, origins))
    if data.baseline:
        rows = replace(rows, baseline=_baseline(frame, data, name, rows.positions))
    if data.segment:
        segments = categories(column(frame, data, "segment", name))
        rows = replace(rows, segments=segments[rows.positions])
    return SourceFile(name, data, len(frame), rows, clients, times, splits, tuple(frame.columns))


def _complete(
    frame: pd.DataFrame, data: Data, role: str, where: str, origins: np.ndarray
) -> pd.Categorical:
    values = categories(column(frame, data, role, where))[origins]
    _refuse_blanks(values.codes < 0, data, role, where)
    return values.remove_unused_categories()


def _weights(frame: pd.DataFrame, data: Data, where: str, origins: np.ndarray) -> np.ndarray:
    cells = role_cells(frame, data, "weight", where)[origins]
    wrong = np.count_nonzero((cells["kind"] != Kind.NUMBER) | (cells["value"] < 0))
    if wrong:
        raise UserError(
            f"{where}: {wrong} rows have no number of 0 or more in the weight column "
            f'"{data.weight}"; correct or remove them.'
        )
    return cells["value"]


def _baseline(frame: pd.DataFrame, data: Data, where: str, positions: np.ndarray) -> np.ndarray:
    cells = role_cells(frame, data, "baseline", where)[positions]
    is_number = cells["kind"] == Kind.NUMBER
    wrong = np.count_nonzero(~is_number & (cells["kind"] != Kind.BLANK))
    if wrong:
        raise UserError(
            f'{where}: {wrong} rows have no number in the baseline column "{data.baseline}"; '
            "it must hold a score that is higher for the positive class."
        )
    return np.where(is_number, cells["value"], np.nan)


def _refuse_blanks(blank: np.ndarray, data: Data, role: str, where: str) -> None:
    blanks = int(blank.sum())
    if blanks:
        raise UserError(
            f'{where}: the {role} column "{getattr(data, role)}" is blank in {blanks:,} of the '
            "rows; fill them in or remove them."
        )


def _refuse_unordered(where: str) -> None:
    for name, cell in current_evidence().unordered.items():
        raise UserError(
            f'Column "{name}" of {where} must hold only numbers or only dates to order rows by, '
            f'but has values such as "{cell[:40]}". Save times as 2024-01-31 14:05.'
        )
