"""Which attributes tell a case's future, and which unused columns would help. From a sample."""

import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

from fl_app.config.data import ROLES, Data
from fl_app.data.columns import column_key
from fl_app.data.contracts import settle
from fl_app.data.conventions import Evidence
from fl_app.data.xes import transition_column
from fl_app.errors import UserError
from fl_app.jobs.journeys.event_inputs import CLOCK, GAP
from fl_app.jobs.journeys.event_log import EventLog, read_attributes
from fl_app.randomness import mix, uniform
from fl_app.tasks.dataset import Dataset
from fl_app.tasks.encoders.column_cells import Kind, codes

_SHORT_SHARE = 0.01  # of a log's span of time
_EVENTS = 30_000
_COLUMNS = 40  # unused ones that are tried
_ENOUGH = 20  # cases
# Shares of the loss without a column. Below the first it helps, and below the second it is a leak.
_USEFUL = 0.97
_TOO_GOOD = 0.3
_PRIOR = 10  # events, by which a value's shares lean on those of its activity


@dataclass(frozen=True, eq=False)
class Sample:
    """Some whole cases of a log."""

    frame: pd.DataFrame
    events: EventLog
    labels: np.ndarray  # (events,) codes; -1 is blank
    finished: np.ndarray  # (cases,)

    @classmethod
    def of(
        cls, frame: pd.DataFrame, events: EventLog, labels: pd.Categorical, is_open: np.ndarray
    ) -> Self:
        """About `_EVENTS` events, chosen by their case's id."""
        chosen = uniform(mix(events.keys[events.firsts])) * len(events) < _EVENTS
        kept = np.flatnonzero(chosen[events.cases])
        some = EventLog(
            positions=np.arange(len(kept)),
            cases=(np.cumsum(chosen) - 1)[events.cases[kept]],
            keys=events.keys[kept],
            activities=events.activities[kept],
            clock=events.clock[kept],
        )
        return cls(frame.iloc[events.positions[kept]], some, labels.codes[kept], ~is_open[chosen])

    def cells(self, name: str, data: Data) -> np.ndarray | None:
        """A column's cells, carried forward, or None if the sample does not settle its spelling."""
        if column_key(name) not in {contract.key for contract in data.contracts}:
            try:
                data = data.but(contracts=settle(self.frame, [name], data))
            except UserError:
                return None
        with Evidence().collected():  # doubts about its spelling must not stop the run
            _, columns = read_attributes(self.frame, self.events, [name], data, "", carry=True)
        return columns[column_key(name)]


def leak_warnings(sample: Sample, data: Data) -> Iterator[str]:
    """A sentence for each attribute whose first value tells how its case goes on."""
    for name in data.attributes[:_COLUMNS]:
        cells = sample.cells(name, data)
        told = None if cells is None else _foretold(sample, cells)
        if told:
            yield (
                f'Column "{name}" gives away {told} at its first event; if it is filled in '
                "afterwards, the metrics are too good, so leave it out of data.attributes."
            )


def revealing_activities(sample: Sample) -> list[str]:
    """The activities after which the outcome is always the same, which is no coincidence."""
    known = sample.labels >= 0
    events = sample.events
    table = pd.DataFrame(
        {"activity": events.activities, "case": events.cases, "label": sample.labels}
    )[known].drop_duplicates()
    shares = table.drop_duplicates("case")["label"].value_counts(normalize=True)
    found = []
    for activity, labels in table.groupby("activity", observed=True)["label"]:
        if labels.nunique() == 1 and shares[labels.iloc[0]] ** len(labels) < 1e-9:
            found.append(str(activity))
    return found


def suggestions(sample: Sample, data: Data) -> Iterator[str]:
    """Sentences that name the unused columns that help and pass the checks for leaks."""
    used = [*(getattr(data, role) for role in ROLES), *data.attributes]
    taken = {column_key(name) for name in (*used, transition_column(sample.frame)) if name}
    unused = [name for name in sample.frame.columns if column_key(name) not in taken]
    if not unused or len(sample.finished) < 2 * _ENOUGH:
        return
    events = sample.events
    without = _held_out_loss(sample, np.zeros(len(events), int))
    seen = [sample.cells(name, data) for name in data.attributes[:_COLUMNS]]
    partitions = {pd.factorize(codes(cells))[0].tobytes() for cells in seen if cells is not None}
    of_events: dict[str, float] = {}
    of_cases: dict[str, float] = {}
    for name in unused[:_COLUMNS]:
        cells = sample.cells(name, data)
        # A further date is often a plan or a deadline that was changed later.
        if cells is None or (cells["kind"] == Kind.DATE).any() or _foretold(sample, cells):
            continue
        values = pd.factorize(codes(cells))[0]
        if values.tobytes() in partitions:  # another column says the same
            continue
        partitions.add(values.tobytes())
        loss = _held_out_loss(sample, _banded(cells, values))
        if _TOO_GOOD * without < loss < _USEFUL * without:
            varies = (values != values[events.firsts][events.cases]).any()
            helpful = of_events if varies else of_cases
            helpful[name] = loss
    if of_events:
        names = [*data.attributes, *sorted(of_events, key=of_events.__getitem__)[:5]]
        setting = shlex.quote("data.attributes=" + ",".join(map(_listed, names)))
        yield f"Columns of the events would help the model; try {setting}"
    if of_cases:
        quoted = ", ".join(f'"{name}"' for name in sorted(of_cases, key=of_cases.__getitem__)[:5])
        yield f"Columns of the cases would help, but only use those known from the start: {quoted}."


def _listed(name: str) -> str:
    return f'"{name}"' if "," in name else name


def _foretold(sample: Sample, cells: np.ndarray) -> str | None:
    """What a column's first value tells about a finished case, beyond its first activity."""
    events = sample.events
    if sample.finished.sum() < _ENOUGH:
        return None
    firsts, lasts = events.firsts[sample.finished], events.lasts[sample.finished]
    activities = events.activities.codes
    paths = np.add.reduceat(mix(activities, events.steps), events.firsts)[sample.finished]
    facts = {
        "a case's whole path": paths,
        "a case's length": lasts - firsts,
        "a case's last activity": activities[lasts],
    }
    for told, fact in facts.items():
        differing, pairs = _differing(mix(activities[firsts], codes(cells[firsts])), fact)
        expected = pairs * np.divide(*_differing(activities[firsts], fact))
        if expected >= _ENOUGH / 2 and differing <= 0.05 * expected:
            return told

    first = cells[firsts]
    is_number, is_date = first["kind"] == Kind.NUMBER, first["kind"] == Kind.DATE
    days_ahead = first["value"] - events.clock[firsts]
    amounts = np.select([is_number, is_date], [first["value"], days_ahead], np.nan)
    both = pd.DataFrame({"value": amounts, "days": events.clock[lasts] - events.clock[firsts]})
    alike = both.corr("spearman", min_periods=_ENOUGH).iloc[0, 1]
    return "how long a case takes" if abs(alike) > 0.98 else None


def _differing(groups: np.ndarray, facts: np.ndarray) -> tuple[int, int]:
    """Of the pairs of successive cases of one group: how many differ, and how many there are."""
    order = np.argsort(groups, kind="stable")
    groups, facts = groups[order], facts[order]
    paired = groups[1:] == groups[:-1]
    return int((facts[1:] != facts[:-1])[paired].sum()), max(1, int(paired.sum()))


def _banded(cells: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Measurements in ten bands, and anything else as it is."""
    if (cells["kind"] == Kind.TEXT).any() or values.max() < 100:
        return values
    return np.searchsorted(np.quantile(cells["value"], np.arange(1, 10) / 10), cells["value"])


def _held_out_loss(sample: Sample, values: np.ndarray) -> float:
    """The log loss, on half of the cases, of the labels' shares by activity and value."""
    known = sample.labels >= 0
    labels, activities = sample.labels[known], sample.events.activities.codes[known]
    learns = sample.events.cases[known] % 2 == 0

    def count(*keys: np.ndarray) -> np.ndarray:
        groups = pd.factorize(mix(*keys))[0]
        return np.bincount(groups, learns)[groups]

    by_activity = (count(activities, labels) + 0.01) / (count(activities) + 1)
    hits = count(activities, values[known], labels)
    events = count(activities, values[known])
    chances = (hits + _PRIOR * by_activity) / (events + _PRIOR)
    return float(-np.log(chances[~learns]).sum())


def crossing_cases(dataset: Dataset) -> Iterator[str]:
    """A warning if most cases go on at another client, and not merely share an id with one."""
    rows = dataset.rows
    if dataset.clients is None or dataset.roles.group or CLOCK not in rows.inputs:
        return
    table = {"id": rows.keys, "client": dataset.clients.codes, "day": rows[CLOCK]}
    pieces = pd.DataFrame(table).dropna().groupby(["id", "client"])["day"].agg(["min", "max"])
    if pieces.empty:
        return
    cases = pieces.sort_values("min").groupby("id")
    pauses = pieces["min"] - cases["max"].cummax().groupby("id").shift()
    # One client may take over where another ends, after a wait like any other.
    span = pieces["max"].max() - pieces["min"].min()
    longest_wait = max(_SHORT_SHARE * span, pd.Series(rows[GAP]).quantile(0.95))
    crossing = pauses[pauses <= longest_wait].index.get_level_values("id").nunique()
    if 2 * crossing > cases.ngroups:
        yield (
            f"{crossing / cases.ngroups:.0%} of the case ids occur at several clients at about the "
            "same time, so the cases probably cross organisations. Each client sees only its own "
            "piece, and the results hold for such pieces, not for whole journeys."
        )
