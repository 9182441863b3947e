"""The rows on this machine, dealt out to clients and to training, validation and test."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Self, TypeVar

import numpy as np
import pandas as pd

from fl_app.config.settings import Settings
from fl_app.data import sources
from fl_app.data.labels import class_indices, label_key, merge_classes
from fl_app.data.splits import Split, partition, partition_by_hash
from fl_app.errors import UserError
from fl_app.log import log
from fl_app.privacy.protection import Protection, protection_of
from fl_app.randomness import hash_texts
from fl_app.targets.classes import Classes, positive_last
from fl_app.targets.target import Target
from fl_app.tasks.dataset import Dataset, read_dataset
from fl_app.tasks.encoders.encoder import Encoder
from fl_app.tasks.numeric_labels import has_quantity, in_bands
from fl_app.tasks.partitioners import NO_CLIENT, run_partitioner
from fl_app.tasks.rows import Examples
from fl_app.tasks.splitting import UNUSED, split_rows
from fl_app.tasks.task import Rows, Schema, Task, build
from fl_app.tasks.timeline import Timeline

T = TypeVar("T")
_latest: dict[str, tuple[Any, Any]] = {}

MOST_SHOWN = 20  # clients or segments, in a result
_POSITION_BITS = 40


@dataclass(frozen=True, eq=False)
class Population:
    """A dataset's rows by split and client."""

    task: Task
    dataset: Dataset
    rows: Rows  # sorted by part, then by client
    bounds: np.ndarray  # (parts, clients + 1): where each client's rows of each part start
    names: tuple[str, ...] | None  # None if the clients are cases, or our own cut
    artificial: bool  # whether we cut one party's data into these clients
    timeline: Timeline | None = None  # the dataset's, dealt out to the clients
    target: Target | None = None  # whose positive class the rows' history counts
    # Gives the dataset's rows with the history for another target, and their timeline.
    history_for: Callable[[Classes], tuple[Rows, Timeline]] | None = None

    @property
    def clients(self) -> int:
        """How many there are."""
        return self.bounds.shape[1] - 1

    @property
    def cases_are_clients(self) -> bool:
        """Whether each case of a log is a client of its own."""
        return self.names is None and not self.artificial

    def name(self, client: int) -> str:
        """As users are shown it."""
        return self.names[client] if self.names else f"client {client + 1}"

    def hosted(self, node: int, nodes: int) -> range:
        """The clients on one of several simulated nodes."""
        return range(-(-self.clients * node // nodes), -(-self.clients * (node + 1) // nodes))

    def span(self, part: Split, clients: range | None = None) -> np.ndarray:
        """The numbers of the rows that these clients (by default all) hold in a part."""
        clients = range(self.clients) if clients is None else clients
        return np.arange(self.bounds[part, clients.start], self.bounds[part, clients.stop])

    def rows_of(self, part: Split) -> Rows:
        """The rows that all clients hold in a part."""
        return self.rows.take(self.span(part))

    def largest_clients(self) -> list[int]:
        """The `MOST_SHOWN` clients with the most rows, in the order of their numbers."""
        sizes = np.diff(self.bounds).sum(axis=0)
        return sorted(np.argsort(-sizes, kind="stable")[:MOST_SHOWN].tolist())

    @cached_property
    def fingerprint(self) -> int:
        """A checksum of every row and of where it was dealt."""
        rows, checksum = self.dataset.rows, zlib.crc32(str(self.dataset.classes).encode())
        inputs = self.task.identifying_inputs(rows)
        for array in (*inputs, rows.labels.codes, self.rows.positions, self.bounds):
            # The memory of an object array holds addresses, which differ between processes.
            values = hash_texts(map(str, array.flat)) if array.dtype == object else array
            checksum = zlib.crc32(np.ascontiguousarray(values).view(np.uint8).data, checksum)
        return checksum

    def owners(self, rows: np.ndarray) -> np.ndarray:
        """The client that holds each of these rows."""
        slots = np.searchsorted(self.bounds[:, :-1].ravel(), rows, side="right") - 1
        return slots % self.clients

    def keys(self, rows: np.ndarray) -> np.ndarray:
        """The key of each of these rows, which with `data.entity` is its entity's."""
        return self.rows.keys[rows]

    def cases(self, rows: np.ndarray) -> np.ndarray:
        """The case of each of these rows. Outside an event log each row is a case of its own."""
        return rows if self.rows.cases is None else self.rows.cases[rows]

    def weights(self, rows: np.ndarray) -> np.ndarray:
        """The `data.weight` of each of these rows, or else 1."""
        return np.ones(len(rows)) if self.rows.weights is None else self.rows.weights[rows]

    def places(self, rows: np.ndarray) -> np.ndarray:
        """Where each of these rows stands among those of the dataset."""
        picked, of_dataset = self.rows.picked, self.dataset.rows.picked
        assert picked is not None
        return picked[rows] if of_dataset is None else np.searchsorted(of_dataset, picked[rows])

    def origins(self) -> np.ndarray:
        """(rows,) numbers for each row's file and position, by which two readings are matched."""
        places = self.places(np.arange(len(self.rows)))
        starts = [span.start for span in self.dataset.files.values()]
        files = np.searchsorted(starts, places, side="right")
        return (files << _POSITION_BITS) + self.rows.positions

    def times(self) -> np.ndarray | None:
        """(rows,) each row's `data.time`, if there is one."""
        times = self.dataset.times
        return None if times is None else times[self.places(np.arange(len(self.rows)))]

    def only_rows(self, kept: np.ndarray) -> Self:
        """The rows that the (rows,) mask keeps, each in its split."""
        if kept.all():
            return self
        numbers = np.flatnonzero(kept)
        bounds = np.searchsorted(numbers, self.bounds)
        return replace(self, rows=self.rows.take(numbers), bounds=bounds)

    def only(self, clients: range) -> Self:
        """The rows of these clients, as those of a single one."""
        spans = [self.span(split, clients) for split in Split]
        ends = np.cumsum([len(span) for span in spans])
        bounds = np.column_stack([np.append(0, ends[:-1]), ends])
        rows = self.rows.take(np.concatenate(spans))
        return replace(self, rows=rows, bounds=bounds, names=(self.name(clients.start),))

    def for_target(self, target: Target) -> "Population":
        """The population with a history that counts the target's positive class."""
        if not (self.history_for and isinstance(target, Classes)) or target == self.target:
            return self
        history_for = self.history_for

        def recount() -> Population:
            dealt, timeline = history_for(target)
            rows = replace(self.rows, inputs=dealt.inputs)
            return replace(self, rows=rows, timeline=timeline, target=target)

        return remember("other history", (self, target), recount)

    def examples(self, schema: Schema, encoder: Encoder | None = None) -> Examples:
        """Every row, encoded; by default as the task itself does it."""
        key = self, schema, encoder or self.task
        return remember("examples", key, lambda: self.encoded(schema, encoder))

    def encoded(self, schema: Schema, encoder: Encoder | None = None) -> Examples:
        """As `examples`, but made anew."""
        labels = self.task.targets(self.rows, schema)
        rows = self.task.with_shared(self.rows, schema)
        return Examples((encoder or self.task).encode(rows, schema), labels)


def remember(slot: str, key: object, make: Callable[[], T]) -> T:
    """Keep the latest value only: a worker reuses it between messages, and memory stays flat."""
    if slot not in _latest or _latest[slot][0] != key:
        _latest.pop(slot, None)
        _latest[slot] = key, make()
    return _latest[slot][1]


def load_population(
    settings: Settings, site: str | None = None, classes: tuple[str, ...] = ()
) -> Population:
    """With `site`, the data is that one client's unless it has a client column.

    Rows outside `classes` (by default `data.classes`, if given) are left out. They stand in
    their agreed order, which says whose history is counted.
    """
    task: Task = build(settings.task)
    found = settings.split.found if settings.dp.on and task.needs_found else None
    if found:
        task = build(settings.task, found=found)
    source = sources.identity(settings), settings.task, settings.dp.on, found
    # A comparison goes back and forth between the private and the plain reading of its files.
    reader = site or f"a simulation with dp={settings.dp.name}"
    dataset = remember(f"dataset of {reader}", source, lambda: read_dataset(task, settings))
    deal = settings.split, settings.partition, settings.num_clients, settings.seed, site, classes
    population = remember(
        f"population of {reader}",
        (source, deal, settings.dp.name),
        lambda: _deal(task, dataset, settings, site, classes),
    )
    return population.for_target(Classes(classes)) if classes else population


def _deal(
    task: Task, dataset: Dataset, settings: Settings, site: str | None, classes: tuple[str, ...]
) -> Population:
    rows = dataset.rows
    if not site:
        task.check_all_rows(rows)
    protection = protection_of(settings, dataset.roles)
    parts = split_rows(dataset, settings)
    owners, clients, names, artificial = _clients(dataset, settings, protection, site)

    slots = parts.astype(np.int64) * clients + owners
    kept = np.flatnonzero(owners != NO_CLIENT)
    if len(kept) < len(rows):
        log.warning("The partitioner gives %s rows to no client.", len(rows) - len(kept))
    kept = kept[parts[kept] != UNUSED]
    declared = classes or settings.data.classes
    if declared:
        if not protection.exact and len(declared) <= 2:
            _refuse_minus_one_beside_zero(dataset)
        known = class_indices(rows.labels, merge_classes([*declared, *task.own_classes])) >= 0
        kept = kept[known[kept]]
        if not (len(kept) or site or classes):
            some = ", ".join(f'"{name}"' for name in dataset.classes[:10])
            raise UserError(f"No row has a label in data.classes; the data has {some}.")
        dropped = np.count_nonzero(~known)
        if dropped:
            log.warning(
                "%s rows have a label that is not an agreed class and are left out.", dropped
            )
    starts = np.append(0, np.bincount(slots[kept], minlength=len(Split) * clients).cumsum())
    bounds = np.stack([starts[part * clients : (part + 1) * clients + 1] for part in Split])
    kept = protection.in_unit_order(kept, rows.keys)
    order = kept[np.argsort(slots[kept], kind="stable")]

    usable = dataset if protection.exact else _for_noised_sums(dataset)
    if dataset.timeline is None:
        return Population(task, dataset, usable.rows.take(order), bounds, names, artificial)
    # History comes last, since each client sees only the rows that were dealt to it.
    history_for = partial(_deal_history, usable, owners, clients, artificial)
    target = _likely_target(dataset, training=order[: bounds[Split.TRAIN, -1]])
    rows, timeline = history_for(target)
    rows = rows.take(order)
    return Population(task, dataset, rows, bounds, names, artificial, timeline, target, history_for)


def _clients(
    dataset: Dataset, settings: Settings, protection: Protection, site: str | None
) -> tuple[np.ndarray, int, tuple[str, ...] | None, bool]:
    """Each row's client, and the `clients`, `names` and `artificial` of a `Population`."""
    rows = dataset.rows
    cut = bool(settings.num_clients or settings.partition.name)
    one_client = site and not protection.divides_site(settings.data)
    if dataset.clients is not None and not one_client:
        if cut and not site:
            log.warning("The data names its clients, so num_clients and partition do not apply.")
        names = merge_classes(dataset.clients.categories)
        return class_indices(dataset.clients, names), len(names), names, False
    if site:
        return np.zeros(len(rows), np.int64), 1, (site,), False
    # DP-SGD inside one case learns nothing, and the number of clients would count the cases.
    if rows.cases is not None and not (cut or protection.within_clients):
        return rows.cases, int(rows.cases[-1]) + 1, None, False
    owners, clients = _cut(dataset, settings, protection)
    return owners, clients, None, True


def _for_noised_sums(dataset: Dataset) -> Dataset:
    """Without what only a party's own model may use.

    DP bounds all units alike, whatever their weights, and a counterparty's history mixes units.
    """
    rows = replace(dataset.rows, weights=None)
    return replace(dataset, rows=rows, roles=dataset.roles.but(counterparty=None))


def _deal_history(
    dataset: Dataset, owners: np.ndarray, clients: int, cut: bool, target: Classes
) -> tuple[Rows, Timeline]:
    assert dataset.timeline
    roles = dataset.roles.but(classes=target.names, positive=target.positive)
    return dataset.timeline.deal(replace(dataset, roles=roles), owners, clients, cut)


def _likely_target(dataset: Dataset, training: np.ndarray) -> Classes:
    """What a federation of only these training rows settles on, which spares a second history."""
    names = merge_classes(dataset.roles.classes or dataset.classes)
    positive = dataset.roles.positive
    if len(names) != 2:
        return Classes(names)
    if positive and class_indices(pd.Categorical([positive]), names)[0] < 0:
        positive = None  # the server refuses it, unless another party has that class
    labels = class_indices(dataset.rows.labels[training], names)
    return Classes(positive_last(names, positive, lambda: np.bincount(labels, minlength=2)))


def _refuse_minus_one_beside_zero(dataset: Dataset) -> None:
    """-1 matches the class 0 only if no row says 0, and under DP no row may decide for others."""
    if {"-1", "0"} <= set(map(label_key, dataset.classes)):
        raise UserError("The data has the labels -1 and 0; map one with data.relabel.")


def _cut(dataset: Dataset, settings: Settings, protection: Protection) -> tuple[np.ndarray, int]:
    """Each row's client, and the number of clients."""
    rows, how, seed = dataset.rows, settings.partition, settings.seed
    clients = settings.num_clients or 2
    labels = class_indices(rows.labels, dataset.classes)
    if has_quantity(dataset.roles) and not protection.within_clients:
        labels = in_bands(rows).labels.codes.astype(np.int64)
    if protection.within_clients:
        if rows.cases is not None:
            labels = labels[np.searchsorted(rows.cases, rows.cases)]
        if dataset.roles.entity:  # its rows have different labels, but stay together
            labels = np.zeros_like(labels)
        return partition_by_hash(rows.keys, labels, clients, how, seed), clients

    # A group, an entity or a case stays whole, and goes by the label of its first row.
    together = rows.keys if dataset.roles.group or dataset.roles.entity else rows.cases
    units = np.arange(len(rows))
    if together is not None:
        _, firsts, units = np.unique(together, return_index=True, return_inverse=True)
        labels = labels[firsts]
    if how.target:
        owners, clients = run_partitioner(labels, settings)
    else:
        owners = partition(labels, clients, how, seed)
    return owners[units], clients


def describe(population: Population, client: int, classes: tuple[str, ...]) -> dict[str, Any]:
    """A client's name, its number of rows, and how many of them each class has."""
    rows = np.concatenate([population.span(part, range(client, client + 1)) for part in Split])
    schema = Schema(columns=(), classes=classes, encoder={})
    labels = population.task.targets(population.rows.take(rows), schema)
    counts = np.bincount(labels[labels >= 0], minlength=len(classes))
    return {"name": population.name(client), "rows": len(rows), "labels": counts.tolist()}


def describe_largest(population: Population, classes: tuple[str, ...]) -> list[dict[str, Any]]:
    """`describe` for the largest clients, unless each is one case and so perhaps one person."""
    if population.cases_are_clients:
        return []
    return [describe(population, client, classes) for client in population.largest_clients()]
