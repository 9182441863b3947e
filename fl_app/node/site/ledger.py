"""What a site's data has spent, month by month. A release is on disk before it is sent.

A run charges every month that it may read, whether or not that holds rows, and a month that cannot
pay is not read (Lecuyer et al., Privacy Accounting and Quality Control in the Sage Differentially
Private ML Platform, SOSP 2019). Without a calendar all rows have one budget.
"""

import json
import math
from collections import Counter
from collections.abc import Iterable
from datetime import date, timedelta
from pathlib import Path
from typing import Literal, NoReturn, Self

from filelock import FileLock
from pydantic import Field

from fl_app.config.fields import Frozen
from fl_app.config.settings import Dp
from fl_app.node.site.charges import Months, RunCharges, TableCharges, month_of, next_month
from fl_app.node.site.policy import Site
from fl_app.node.site.stored import now, read_stored, write_stored
from fl_app.privacy import accounting
from fl_app.privacy.accounting import Release
from fl_app.protocol.messages import Plan, Refusal
from fl_app.tasks.population import remember

LEDGER = "ledger.json"
SIGNING_KEY = "signing.key"
TABLES = "tables"  # in the site's folder, with a folder for each table of shared risk
# In the folder of a run or a table: a copy of its entry, which outlasts an older ledger.
_CHARGES = "charges.json"
# A run that has been silent for so long holds no budget, until it goes on.
_RESERVED_FOR = timedelta(hours=1)
_ENDED = "the run has ended, and spends no more"
_ROUNDING = 1 + 1e-6
_MOST_RUNS_COUNTED = 1000


class Ledger(Frozen):
    """The content of ledger.json."""

    format: Literal[1, 2, 3] = 3
    runs: dict[str, RunCharges]
    tables: dict[str, TableCharges] = Field(default={})

    @classmethod
    def load(cls, site: Site) -> "Ledger":
        """A site that has never had a ledger gets an empty one. One that has lost it is refused."""
        path = site.folder / LEDGER
        if path.exists():
            return remember(f"ledger of {path}", path.read_bytes(), lambda: _with_runs_found(site))
        if _has_had_ledger(site):
            raise Refusal(
                f"the site's {LEDGER} has gone, so what its data has spent is unknown; "
                "restore the file from a backup."
            )
        return cls(runs={})

    @property
    def exact_runs(self) -> int:
        """How many runs had no DP, and so lie outside every budget."""
        return sum(run.dp == "none" for run in self.runs.values())

    @property
    def calendar(self) -> str | None:
        """That of the latest private run."""
        private = [run for run in self.runs.values() if run.dp != "none"]
        return private[-1].months.calendar if private else None

    def spent(self, delta: float) -> dict[str, float]:
        """For each kind of protected unit, the epsilon of the month that has spent most."""
        spent: dict[str, float] = {}
        for runs in self._dearest(self._all_months):
            for unit in sorted({run.dp for run in runs}):
                own = [run for run in runs if run.dp == unit]
                epsilon = _together(own, [run.releases for run in own], delta)
                spent[unit] = max(spent.get(unit, 0.0), epsilon)
        return spent

    def total(self, site: Site, months: Months | None = None) -> float:
        """What counts against max-epsilon, in the dearest of these months, or of all."""
        groups = self._dearest(months or self._all_months)
        return max((_epsilon(site, runs) for runs in groups), default=0.0)

    def describe(self, delta: float) -> str:
        """What has been spent, as a sentence."""
        parts = [
            f"epsilon {spent:.3g} at delta {delta:g} under dp={unit}"
            for unit, spent in self.spent(delta).items()
        ]
        if parts and self.calendar:
            parts[-1] += " in its most used month"
        if self.exact_runs:
            parts.append(f"{self.exact_runs} run{'s' * (self.exact_runs > 1)} without dp")
        return f"This site's data has spent {' and '.join(parts) or 'nothing'}."

    def payable(self, site: Site, dp: Dp, calendar: str | None, cutoff: date) -> Months | None:
        """The months up to `cutoff` that can pay for a new run. None if the last one cannot."""
        wanted = Months(calendar=calendar, cutoff=cutoff)
        ledger = self._with_reservations()
        for month in ledger.turning_months(wanted):
            if not _fits(site, [*ledger._charged_to(month, calendar), _entry(dp, wanted).whole]):
                is_last = not calendar or month == month_of(cutoff)
                return None if is_last else wanted.but(first=next_month(month))
        return wanted

    def runs_left(self, site: Site, dp: Dp, calendar: str | None, day: date) -> int:
        """How many more runs with this budget the month of `day` can pay for."""
        month = month_of(day) if calendar else date.min
        runs = self._with_reservations()._charged_to(month, calendar)
        new = _entry(dp, Months()).whole
        left = 0
        while left < _MOST_RUNS_COUNTED and _fits(site, [*runs, *[new] * (left + 1)]):
            left += 1
        return left

    def with_run(self, name: str, run: RunCharges) -> Self:
        """The ledger with this entry."""
        return self.but(runs=self.runs | {name: run})

    @property
    def _all_months(self) -> Months:
        return Months(calendar=self.calendar, cutoff=date.max)

    def _with_reservations(self) -> Self:
        runs = {name: run.whole if run.is_reserved else run for name, run in self.runs.items()}
        return self.but(runs=runs)

    def _charges(self, calendar: str | None) -> list[RunCharges]:
        """Of the runs that have released something, and of the tables."""
        of_tables = [run for table in self.tables.values() for run in table.as_runs(calendar)]
        return [*of_tables, *(run for run in self.runs.values() if run.releases)]

    def _charged_to(self, month: date, calendar: str | None) -> list[RunCharges]:
        return [run for run in self._charges(calendar) if run.covers(month, calendar)]

    def turning_months(self, months: Months) -> list[date]:
        """From the latest back, the months that can have spent more than the one after."""
        if not months.calendar:
            return [date.min]
        ends = {run.span(months.calendar)[1] for run in self._charges(months.calendar)}
        last = month_of(months.cutoff)
        return sorted({last, *(end for end in ends if months.first <= end < last)}, reverse=True)

    def _dearest(self, months: Months) -> list[list[RunCharges]]:
        """The runs of each of these months, unless another month has them all and more."""
        charges = self._charges(months.calendar)
        groups = [
            {place for place, run in enumerate(charges) if run.covers(month, months.calendar)}
            for month in self.turning_months(months)
        ]
        dearest = [own for own in groups if not any(own < other for other in groups)]
        return [[charges[place] for place in sorted(own)] for own in dearest]


def open_ledger(site: Site) -> None:
    """Make sure that the site's ledger is on disk, in today's format."""
    with _locked(site):
        write_stored(site.folder / LEDGER, Ledger.load(site))


def offer(site: Site, plan: Plan, calendar: str | None, cutoff: date) -> RunCharges:
    """The run's entry, or the one that it would get now. A run that would not fit is refused."""
    ledger, dp = Ledger.load(site), plan.settings.dp
    if plan.settings.refresh:  # which may ask only for a table
        dp = dp.but(epsilon=None)
    run = ledger.runs.get(plan.run)
    if run is None:
        months = ledger.payable(site, dp, calendar, cutoff) if dp.on else Months(cutoff=cutoff)
        if months is None:
            _refuse(site, ledger, calendar)
        return _entry(dp, months).but(found=plan.settings.split.found)
    new = _entry(dp, run.months)
    if run.dp != new.dp or run.budget not in (None, new.budget):
        raise Refusal("the run has changed its dp settings")
    found = plan.settings.split.found
    if found != run.found and (run.found or not _has_charged_all_rows_alike(run)):
        raise Refusal("the run has changed the dates of its splits")
    run = run.but(budget=new.budget, found=found)
    if dp.on and not (run.closed or run.is_reserved):
        again = ledger._with_reservations().with_run(plan.run, run.whole)
        if not _is_within_limit(site, again.total(site, run.months)):
            _refuse(site, ledger, run.months.calendar)
    return run


def reserve(site: Site, plan: Plan, calendar: str | None, cutoff: date) -> RunCharges:
    """Enter the run, and set its whole budget aside. Only a run without DP opens a second time."""
    with _locked(site):
        run = offer(site, plan, calendar, cutoff)
        if not (run.is_reserved or (run.closed and run.budget)):
            run = run.but(reserved_until=now() + _RESERVED_FOR, closed=False)
        if run != Ledger.load(site).runs.get(plan.run):
            _save(site, plan.run, run)
        return run


def charge(site: Site, plan: Plan, releases: list[Release]) -> None:
    """Book an answer at the cost of the noise that it will get, within the run's own budget."""
    with _locked(site):
        ledger = Ledger.load(site)
        run = ledger.runs[plan.run]
        if run.closed or not run.budget:
            raise Refusal(_ENDED)
        epsilon, delta = run.budget
        run = run.but(releases=_merged([*run.releases, *releases]))
        if not accounting.is_within(run.releases, epsilon, delta):
            raise Refusal(f"the run would spend more than its dp.epsilon={epsilon:g}")
        # A sampled run can compose a little differently from what was reserved. The accountant is
        # slow but remembers, and rounded-up counts recur from sum to sum.
        totals = (
            ledger.with_run(plan.run, counted).total(site, run.months)
            for counted in (_rounded_up(run), run)
        )
        if not any(_is_within_limit(site, total) for total in totals):
            _refuse(site, ledger, run.months.calendar)
        _save(site, plan.run, run.but(reserved_until=now() + _RESERVED_FOR))


def pay_for_table(site: Site, plan: Plan, name: str, months: set[date]) -> TableCharges:
    """Charge those of these months that have not paid for the table yet, as far as they can."""
    with _locked(site):
        ledger, epsilon = Ledger.load(site), plan.settings.dp.epsilon
        run = ledger.runs[plan.run]
        calendar = run.months.calendar
        if run.closed:
            raise Refusal(_ENDED)
        assert epsilon and calendar
        table = ledger.tables.get(name) or TableCharges(epsilon=epsilon, calendar=calendar)

        def can_pay(month: date) -> bool:
            charged = ledger._with_reservations()._charged_to(month, calendar)
            cost = table.but(months=(month,)).as_runs(calendar)
            return month in table.months or _fits(site, [*cost, *charged])

        if not can_pay(month_of(run.months.cutoff)):
            raise Refusal(
                f"shared risk costs a month's payments epsilon {epsilon:g} beside the run, which "
                f"would take them past max-epsilon={site.max_epsilon:g}"
            )
        table = table.but(months=tuple(sorted({*table.months, *filter(can_pay, months)})))
        _save_table(site, name, table)
        return table


def note_periods(site: Site, name: str, periods: range) -> None:
    """Record that these periods of a table are about to leave."""
    with _locked(site):
        table = Ledger.load(site).tables[name]
        ends = [periods[0], periods[-1], *(table.periods or ())]
        if table.periods != (min(ends), max(ends)):
            _save_table(site, name, table.but(periods=(min(ends), max(ends))))


def free(site: Site, name: str, *, close: bool = False) -> None:
    """Give back what a run has not spent. Unless it is closed, it may be resumed."""
    with _locked(site):
        run = Ledger.load(site).runs.get(name)
        if run:
            _save(site, name, run.but(reserved_until=None, closed=close or run.closed))


def _entry(dp: Dp, months: Months) -> RunCharges:
    budget = (dp.epsilon, dp.delta) if dp.epsilon else None
    return RunCharges(dp=dp.name, budget=budget, months=months)


def _save(site: Site, name: str, run: RunCharges) -> None:
    ledger = Ledger.load(site).with_run(name, run)
    write_stored(site.run_folder(name) / _CHARGES, run)
    _write(site, ledger)


def _save_table(site: Site, name: str, table: TableCharges) -> None:
    ledger = Ledger.load(site)
    write_stored(site.folder / TABLES / name / _CHARGES, table)
    _write(site, ledger.but(tables=ledger.tables | {name: table}))


def _write(site: Site, ledger: Ledger) -> None:
    path = site.folder / LEDGER
    write_stored(path, ledger)
    remember(f"ledger of {path}", path.read_bytes(), lambda: ledger)


def _with_runs_found(site: Site) -> Ledger:
    """The stored ledger, which may be an older copy, with what the runs' folders know better."""
    stored = read_stored(site.folder / LEDGER, Ledger)
    assert stored
    runs = dict(stored.runs)
    for folder in sorted(site.folder.glob("runs/*/")):
        copy = read_stored(folder / _CHARGES, RunCharges)
        run = runs.get(folder.name)
        if copy and (not run or _answers(copy) >= _answers(run)):
            runs[folder.name] = copy
        elif run or (run := _from_settings(folder)):
            runs[folder.name] = run.but(closed=run.closed or (folder / "model").exists())
    tables = dict(stored.tables)
    for folder in site.folder.glob(f"{TABLES}/*/"):
        copied = read_stored(folder / _CHARGES, TableCharges)
        table = tables.get(folder.name)
        if copied and (not table or _reach(copied) >= _reach(table)):
            tables[folder.name] = copied
    return Ledger(runs=runs, tables=tables)


def _from_settings(folder: Path) -> RunCharges | None:
    """A run of format 1 or 2 that the ledger lacks is taken to have spent all that it could."""
    if not (folder / "run.json").exists():
        return None
    settings = json.loads((folder / "run.json").read_bytes())["starts"][-1]["settings"]
    return _entry(Dp.model_validate(settings["dp"]), Months()).whole


def _has_charged_all_rows_alike(run: RunCharges) -> bool:
    """Only then may rows still move between training and the held-out splits."""
    trained = {release for release in run.releases if not release.held_out}
    held_out = {release._replace(held_out=False) for release in run.releases if release.held_out}
    return run.dp == "client" or trained == held_out


def _reach(table: TableCharges) -> tuple[int, int]:
    first, last = table.periods or (0, -1)
    return len(table.months), last - first


def _answers(run: RunCharges) -> int:
    return sum(release.times for release in run.releases)


def _epsilon(site: Site, runs: list[RunCharges]) -> float:
    """It is for a row, unless the site names its clients and every run has protected those."""
    by_client = site.data.client and all(run.dp == "client" for run in runs)
    releases = [run.releases if by_client else run.for_a_row for run in runs]
    return _together(runs, releases, site.delta)


def _together(runs: list[RunCharges], releases: list[tuple[Release, ...]], delta: float) -> float:
    gaussian = accounting.total_epsilon(list(filter(None, releases)), delta)
    return gaussian + sum(run.pure for run in runs)


def _fits(site: Site, runs: list[RunCharges]) -> bool:
    return _is_within_limit(site, _epsilon(site, runs))


def _is_within_limit(site: Site, epsilon: float) -> bool:
    return epsilon <= site.max_epsilon * _ROUNDING


def _refuse(site: Site, ledger: Ledger, calendar: str | None) -> NoReturn:
    whose = "the rows of its last month" if calendar else "its data"
    reason = f"the run would take {whose} past max-epsilon={site.max_epsilon:g}"
    if any(run.is_reserved and run.budget for run in ledger.runs.values()):
        reason += ", with what is reserved for a run that goes on"
    if calendar:
        reason += "; a later month has a budget of its own"
    raise Refusal(reason)


def _has_had_ledger(site: Site) -> bool:
    folder = site.folder
    made_with_kit = site.format > 1 and (folder / "site.toml").exists()
    return made_with_kit or (folder / SIGNING_KEY).exists() or any(folder.glob("runs/*/model"))


def _locked(site: Site) -> FileLock:
    return FileLock(site.folder / ".ledger.lock")


def _rounded_up(run: RunCharges) -> RunCharges:
    """With each of the run's counts raised to a power of two."""
    releases = [r._replace(times=2 ** math.ceil(math.log2(r.times))) for r in run.releases]
    return run.but(releases=tuple(releases))


def _merged(releases: Iterable[Release]) -> tuple[Release, ...]:
    times = Counter[Release]()
    for release in releases:
        times[release._replace(times=1)] += release.times
    return tuple(kind._replace(times=count) for kind, count in times.items())
