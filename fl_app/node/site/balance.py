"""What is left of a site's budget, in the terms that its owner plans in."""

from datetime import date

from fl_app.config.compose import compose
from fl_app.config.fields import Frozen
from fl_app.node.site.charges import Months, month_of, next_month
from fl_app.node.site.ledger import Ledger
from fl_app.node.site.policy import Site
from fl_app.tasks.periods import today


class MonthBalance(Frozen):
    """A month, which stands for the earlier ones too, back to the next that is listed."""

    month: str  # such as 2024-12
    since: str | None = None  # the earliest month that it stands for, if it has a bound
    spent: float
    runs_left: int
    runs: tuple[str, ...]  # that have spent on it
    shared_risk: bool  # whether a table of shared risk has, too


class Balance(Frozen):
    """`left` and `runs_left` are of the present month, or of all rows if there is no calendar."""

    limit: float
    delta: float
    spent: dict[str, float]  # by `dp`, in the month that has spent most
    left: float
    runs_left: int  # at the default epsilon
    runs_without_dp: int
    reserved_for: tuple[str, ...]  # the runs that go on
    calendar: str | None  # the column by whose months the budget is kept
    months: tuple[MonthBalance, ...]  # the latest first
    by_run: dict[str, float]  # each run's epsilon by itself; together they cost less than the sum


def balance(site: Site) -> Balance:
    """From the site's ledger."""
    ledger, default = Ledger.load(site), compose(["runtime=deployment"]).dp
    calendar = ledger.calendar

    spenders = {name: run for name, run in ledger.runs.items() if run.releases}
    of_tables = [run for table in ledger.tables.values() for run in table.as_runs(calendar)]

    def of_month(day: date) -> MonthBalance:
        first = month_of(day)
        months = Months(calendar=calendar, first=first, cutoff=day)
        return MonthBalance(
            month=f"{day:%Y-%m}",
            spent=ledger.total(site, months),
            runs_left=ledger.runs_left(site, default, calendar, day),
            runs=tuple(name for name, run in spenders.items() if run.covers(first, calendar)),
            shared_risk=any(run.covers(first, calendar) for run in of_tables),
        )

    present = of_month(today())
    turning = ledger.turning_months(Months(calendar=calendar)) if calendar else []
    listed = [of_month(month) for month in turning]
    for place, earlier in enumerate(turning[1:]):
        listed[place] = listed[place].but(since=f"{next_month(earlier):%Y-%m}")
    return Balance(
        limit=site.max_epsilon,
        delta=site.delta,
        spent=ledger.spent(site.delta),
        left=max(0.0, site.max_epsilon - present.spent),
        runs_left=present.runs_left,
        runs_without_dp=ledger.exact_runs,
        reserved_for=tuple(n for n, run in ledger.runs.items() if run.is_reserved and run.budget),
        calendar=calendar,
        months=tuple(listed),
        by_run={name: Ledger(runs={name: run}).total(site) for name, run in spenders.items()},
    )
