"""All the labelled rows on this machine, read once and before any seed applies."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd
import pyarrow as pa
from pandas.api.types import union_categoricals

from fl_app.config.data import Data, Layout
from fl_app.config.settings import Settings
from fl_app.data import sources
from fl_app.data.columns import column_key
from fl_app.data.contracts import merged
from fl_app.data.labels import (
    categories,
    check_classes,
    class_indices,
    merge_classes,
    shared_spelling,
    stray_labels,
)
from fl_app.data.profiles import Profiles, check_profiles
from fl_app.errors import UserError
from fl_app.log import log
from fl_app.tasks.checks import data_warnings
from fl_app.tasks.file_agreement import check_columns, check_shared_classes
from fl_app.tasks.numeric_labels import has_quantity
from fl_app.tasks.periods import period_in_words
from fl_app.tasks.source import MAX_PARTIES, SourceFile, read_file
from fl_app.tasks.task import Rows, Task, build
from fl_app.tasks.timeline import Timeline


@dataclass(frozen=True)
class Dataset:
    """The rows of all files, one file after another."""

    rows: Rows
    roles: Data
    read: int  # rows, including those that were left out
    classes: tuple[str, ...]
    clients: pd.Categorical | None  # None if the data does not say who owns a row
    times: np.ndarray | None
    files: dict[str, slice]  # each file's rows, by its name
    splits: np.ndarray | None = None  # each row's `Split`, if the data says
    timeline: Timeline | None = None
    left_out: tuple[str, ...] = ()  # the `column_key`s of identifiers and trends
    columns: tuple[str, ...] = ()  # all that the first file has
    profiles: Profiles = field(default_factory=dict)  # those of the largest file
    layouts: tuple[Layout, ...] = ()  # of each file
    event_days: np.ndarray | None = None  # under DP, the date of each event of a log


def read_dataset(task: Task, settings: Settings) -> Dataset:
    """Read every file of a run, and join their rows."""
    # The server picks the period, so under DP a failure for too few rows would show their dates.
    takes_any_rows = bool(settings.dp.on and settings.data.settled)
    files = _read_files(task, settings)
    files = [file for file in files if file.read] or files[:1]  # some may lie outside the period
    # Arrow would keep the memory of the tables until it next allocates, which may be never.
    pa.default_memory_pool().release_unused()
    deployed = settings.runtime == "deployment"
    files = _in_one_spelling(files, by_client=_compares_labels(task, settings.data))
    left_out = tuple(sorted({column_key(name) for file in files for name in file.left_out}))
    if left_out:
        files = [file.without(left_out) for file in files]
    check_columns({file.name: file.rows.columns for file in files})
    if files[0].timeline and len(files) > 1 and (deployed or files[0].roles.client):
        files = files[0].timeline.distinct(files)
    if not settings.data.settled:
        _check_profiles(files)
    files = _with_checked_labels(files, task, settings)

    first = files[0]
    rows = first.placed_rows if len(files) == 1 else _join([file.placed_rows for file in files])
    if not len(rows):
        if not takes_any_rows:
            raise UserError(_without_rows(first))
        log.warning("%s This site adds only noise to the run.", _without_rows(first))
    has_labels = first.roles.label or not task.has_cases  # a log's rare activities share a class
    if has_labels and not takes_any_rows:
        check_classes(rows.labels, first.roles.label or "")
    classes = merge_classes(rows.labels.categories)
    code_pages = {file.roles.code_page for file in files}
    roles = first.roles.but(
        contracts=merged([file.roles.contracts for file in files]),
        code_page=code_pages.pop() if len(code_pages) == 1 else None,
    )
    for warning in data_warnings(rows, classes, roles) if len(rows) else ():
        log.warning("%s", warning)

    ends = np.cumsum([len(file.rows) for file in files]).tolist()
    dataset = Dataset(
        rows=rows,
        roles=roles,
        read=sum(file.read for file in files),
        classes=classes,
        clients=_clients(files),
        times=_end_to_end([file.times for file in files]),
        files={f.name: slice(end - len(f.rows), end) for f, end in zip(files, ends, strict=True)},
        splits=_end_to_end([file.splits for file in files]),
        event_days=_end_to_end([file.event_days for file in files]),
        left_out=left_out,
        columns=first.columns,
        profiles=max(files, key=lambda file: len(file.rows)).profiles,
        layouts=tuple(file.layout for file in files),
    )
    if first.timeline:
        dataset = replace(dataset, timeline=first.timeline.join(files, dataset))
    for warning in task.warnings(dataset, settings):
        log.warning("%s", warning)
    return dataset


def _read_files(task: Task, settings: Settings, codes: Collection[str] = ()) -> list[SourceFile]:
    """Each file under its own contracts. `codes` are the keys of columns to take for categories."""
    files = [read_file(task, *source, codes) for source in sources.tables(settings)]
    if len({has_quantity(file.roles) for file in files}) > 1:  # one file has too few to tell
        as_numbers = settings.but(task=settings.task.but(predict="number"))
        return _read_files(build(as_numbers.task), as_numbers, codes)
    # Postcodes are codes in every file, even if only one file has some that begin with 0.
    contracts = [contract for file in files for contract in file.roles.contracts]
    as_codes = {c.key for c in contracts if c.has_codes and c.looks_numeric}
    disputed = {c.key for c in contracts if c.key in as_codes and not c.has_codes} - set(codes)
    return _read_files(task, settings, {*codes, *disputed}) if disputed else files


def _without_rows(file: SourceFile) -> str:
    if file.read:
        return f"{file.name} has no row with a label."
    return f"{file.name} has no row {period_in_words(file.roles)}; data.cutoff sets the last day."


def _check_profiles(files: list[SourceFile]) -> None:
    """Compare the columns of the clients or, where these are many, of the files."""
    parties = {name: own for file in files for name, own in file.client_profiles.items()}
    rows: Counter[str] = Counter()
    for file in files:
        if file.clients is not None:
            rows.update(file.clients.value_counts().to_dict())
    if not 1 < len(rows) <= MAX_PARTIES:
        parties = {file.name: file.profiles for file in files}
        rows = Counter({file.name: len(file.rows) for file in files})
    if len(parties) <= MAX_PARTIES:
        names = *files[0].rows.columns, files[0].roles.label or ""
        check_profiles(parties, names, rows)


def _compares_labels(task: Task, data: Data) -> bool:
    """Whether the parties' labels must fit together. Those that a log's task makes always do."""
    return not (data.classes or data.settled or (task.has_cases and task.own_classes))


def _with_checked_labels(
    files: list[SourceFile], task: Task, settings: Settings
) -> list[SourceFile]:
    """The files without stray labels. A party that names the classes otherwise is refused."""
    data, deployed = settings.data, settings.runtime == "deployment"
    finds_classes = not (task.has_cases or data.classes)
    strays = stray_labels([file.rows.labels for file in files]) if finds_classes else ()
    is_open = not (data.classes or data.settled)
    # Declared classes settle nothing if they leave out half of a file's own two.
    if _compares_labels(task, data) or (not deployed and _leaves_out_labels(files, task, data)):
        parties = _labels_of_parties(files, by_client=True)
        # A party that has a stray label and no other does not show how it names the classes.
        lone = [(label,) for label in strays]
        check_shared_classes({name: own for name, own in parties.items() if own not in lone})
    elif is_open and len(task.own_classes) == 1 and len(files) <= MAX_PARTIES:
        named = {file.name: tuple(task.names(file.rows).categories) for file in files}
        check_shared_classes(named, activities=True)
    if deployed or not strays:  # at a site, a class that is rare there may be common elsewhere
        return files
    return _without_strays(files, strays)


def _labels_of_parties(files: list[SourceFile], by_client: bool) -> dict[str, tuple[str, ...]]:
    """Each file's labels or, `by_client`, those of a few clients that each have at most two."""
    by_file = {file.name: tuple(file.rows.labels.categories) for file in files}
    if not by_client or files[0].clients is None:
        return by_file
    clients = union_categoricals([file.clients for file in files])
    if len(clients.categories) > MAX_PARTIES:
        return by_file
    labels = pd.Series(union_categoricals([file.rows.labels for file in files]))
    held = {name: tuple(own.unique()) for name, own in labels.groupby(clients, observed=True)}
    return held if all(len(merge_classes(own)) <= 2 for own in held.values()) else by_file


def _leaves_out_labels(files: list[SourceFile], task: Task, data: Data) -> bool:
    """Whether two classes are declared, and there are others that the user has not accepted."""
    is_accepted = column_key(files[0].roles.label or "") in map(column_key, data.accept)
    if task.has_cases or len(data.classes) != 2 or is_accepted:
        return False
    return any((class_indices(file.rows.labels, data.classes) < 0).any() for file in files)


def _in_one_spelling(files: list[SourceFile], by_client: bool) -> list[SourceFile]:
    """The files, with the label -1 of one party renamed to the 0 of the others."""
    renamed = shared_spelling(list(_labels_of_parties(files, by_client).values()))
    if not renamed:
        return files
    respelled = []
    for file in files:
        labels = categories(pd.Series(file.rows.labels).astype("str").replace(renamed))
        respelled.append(replace(file, rows=replace(file.rows, labels=labels)))
    return respelled


def _without_strays(files: list[SourceFile], strays: tuple[str, ...]) -> list[SourceFile]:
    """The files without the rows that have one of these labels."""
    names = ", ".join(f'"{label[:40]}"' for label in strays)
    kept = [file.take(np.flatnonzero(~file.rows.labels.isin(strays))) for file in files]
    log.warning(
        "The stray label %s is left out (%s of the rows); list it in data.classes to keep it.",
        names,
        sum(len(file.rows) for file in files) - sum(len(file.rows) for file in kept),
    )
    return kept


def _clients(files: list[SourceFile]) -> pd.Categorical | None:
    """Each row's client: what the client column says, or else its file if there are several."""
    if files[0].clients is not None:
        return union_categoricals([file.clients for file in files])
    if len(files) == 1:
        return None
    owners = np.repeat(np.arange(len(files)), [len(file.rows) for file in files])
    return pd.Categorical.from_codes(owners, [file.name for file in files])


def _end_to_end(parts: list[np.ndarray | None]) -> np.ndarray | None:
    arrays = [part for part in parts if part is not None]
    return np.concatenate(arrays) if arrays else None


def _join(parts: list[Rows]) -> Rows:
    cases = None
    if parts[0].cases is not None:
        starts = [np.diff(part.cases, prepend=-1) != 0 for part in parts if part.cases is not None]
        cases = np.cumsum(np.concatenate(starts)) - 1
    segments = [part.segments for part in parts if part.segments is not None]
    return Rows(
        inputs={name: np.concatenate([part[name] for part in parts]) for name in parts[0].inputs},
        labels=union_categoricals([part.labels for part in parts]),
        keys=np.concatenate([part.keys for part in parts]),
        positions=np.concatenate([part.positions for part in parts]),
        cases=cases,
        columns=parts[0].columns,
        segments=union_categoricals(segments) if segments else None,
        weights=_end_to_end([part.weights for part in parts]),
        baseline=_end_to_end([part.baseline for part in parts]),
    )
