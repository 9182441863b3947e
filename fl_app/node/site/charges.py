"""The entries of a site's ledger."""

from datetime import date, datetime, timedelta
from typing import Literal, Self

from pydantic import Field

from fl_app.config.fields import Frozen
from fl_app.config.settings import FoundDates
from fl_app.node.site.stored import now
from fl_app.privacy import accounting
from fl_app.privacy.accounting import Release
from fl_app.tasks.periods import today


def month_of(day: date) -> date:
    """Its first day."""
    return day.replace(day=1)


def next_month(month: date) -> date:
    """From one first day to the next."""
    return month_of(month + timedelta(days=31))


class Months(Frozen):
    """The rows that a run may read. A month is named by its first day."""

    calendar: str | None = None  # the `column_key` of the dates; None if it reads every row
    first: date = date.min
    cutoff: date = Field(default_factory=today)  # the last day


class RunCharges(Frozen):
    """What one run may release, and what it has. The defaults describe a run of format 1 or 2."""

    dp: Literal["none", "record", "client"]
    releases: tuple[Release, ...] = ()
    budget: tuple[float, float] | None = None  # the run's own epsilon and delta
    months: Months = Field(default_factory=Months)
    admitted: date = Field(default_factory=today)
    found: FoundDates | None = None  # which decide the splits, and so can be set only once
    reserved_until: datetime | None = None
    closed: bool = False
    # Only where it stands for a `TableCharges`: an epsilon without delta, which simply adds up.
    pure: float = Field(default=0.0, exclude=True)

    @property
    def is_reserved(self) -> bool:
        """Whether its whole budget is set aside for it."""
        return bool(self.reserved_until and self.reserved_until > now())

    @property
    def whole(self) -> Self:
        """As if it had spent its whole budget."""
        if not self.budget:
            return self
        return self.but(releases=(accounting.whole_budget(*self.budget),))

    @property
    def for_a_row(self) -> tuple[Release, ...]:
        """To take a row from a client is to take one client away and to add another."""
        if self.dp != "client":
            return self.releases
        return tuple(r._replace(multiplier=r.multiplier / 2) for r in self.releases)

    def span(self, calendar: str | None) -> tuple[date, date]:
        """The first and the last month of this calendar whose rows the run may have read."""
        if calendar and calendar == self.months.calendar:
            return self.months.first, month_of(self.months.cutoff)
        return date.min, month_of(max(self.months.cutoff, self.admitted))  # any row that there was

    def covers(self, month: date, calendar: str | None) -> bool:
        """Whether it counts against this month."""
        first, last = self.span(calendar)
        return first <= month <= last


class TableCharges(Frozen):
    """A table of shared risk, which costs each of its months `epsilon` once."""

    epsilon: float
    calendar: str
    months: tuple[date, ...] = ()
    periods: tuple[int, int] | None = None  # the first and the last that were released

    def has_released(self, period: int) -> bool:
        """Whether this period may have left the site."""
        return bool(self.periods and self.periods[0] <= period <= self.periods[1])

    def as_runs(self, calendar: str | None) -> list[RunCharges]:
        """What it has cost, in the terms of a run."""
        spans = [(month, month) for month in self.months]
        if calendar != self.calendar and spans:  # a row is in only one of them
            spans = [(min(self.months), max(self.months))]
        return [
            RunCharges(
                dp="record",
                pure=self.epsilon,
                months=Months(calendar=self.calendar, first=first, cutoff=last),
                admitted=last,
            )
            for first, last in spans
        ]
