"""What a site's data has spent over all runs. A release is on disk before it is sent."""

import math
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Literal, Self

from filelock import FileLock

from fl_app.config.fields import Frozen
from fl_app.node.site.policy import Site
from fl_app.node.site.stored import read_stored, write_stored
from fl_app.privacy.accounting import Release, multiplier_for, total_epsilon
from fl_app.protocol.messages import Plan, Refusal

LEDGER = "ledger.json"
SIGNING_KEY = "signing.key"


class RunCharges(Frozen):
    """What one run has released."""

    dp: Literal["none", "record", "client"]
    releases: tuple[Release, ...] = ()

    @property
    def for_a_row(self) -> tuple[Release, ...]:
        """To take a row from a client is to take one client away and to add another."""
        if self.dp != "client":
            return self.releases
        return tuple(r._replace(multiplier=r.multiplier / 2) for r in self.releases)


class Ledger(Frozen):
    """The content of ledger.json."""

    format: Literal[1, 2] = 2
    runs: dict[str, RunCharges]

    @classmethod
    def load(cls, site: Site) -> Self:
        """A site that has never had a ledger gets an empty one. One that has lost it is refused."""
        stored = read_stored(site.folder / LEDGER, cls)
        if stored:
            return stored.but(format=2)
        if _has_had_ledger(site):
            raise Refusal(
                f"the site's {LEDGER} has gone, so what its data has spent is unknown; "
                "restore the file from a backup."
            )
        return cls(runs={})

    def save(self, folder: Path) -> None:
        """Write it durably."""
        write_stored(folder / LEDGER, self)

    def spent(self, delta: float) -> dict[str, float]:
        """Epsilon for each kind of protected unit."""
        by_unit: dict[str, list[tuple[Release, ...]]] = {}
        for run in self.runs.values():
            if run.releases:
                by_unit.setdefault(run.dp, []).append(run.releases)
        return {unit: total_epsilon(by_unit[unit], delta) for unit in sorted(by_unit)}

    def total(self, site: Site) -> float:
        """The epsilon that counts against max-epsilon.

        It is for a row, unless the site names its clients and every run has protected those.
        """
        private = [run for run in self.runs.values() if run.releases]
        if not private:
            return 0.0
        by_client = site.data.client and all(run.dp == "client" for run in private)
        runs = [run.releases if by_client else run.for_a_row for run in private]
        return total_epsilon(runs, site.delta)

    def describe(self, delta: float) -> str:
        """What has been spent, as a sentence."""
        parts = [
            f"epsilon {spent:.3g} at delta {delta:g} under dp={unit}"
            for unit, spent in self.spent(delta).items()
        ]
        exposed = sum(run.dp == "none" for run in self.runs.values())
        if exposed:
            parts.append(f"{exposed} {'run' if exposed == 1 else 'runs'} without dp")
        return f"This site's data has spent {' and '.join(parts) or 'nothing'}."

    def plus(self, plan: Plan, releases: Iterable[Release]) -> Self:
        """The ledger with these releases of a run."""
        dp = plan.settings.dp.name
        run = self.runs.get(plan.run, RunCharges(dp=dp))
        if run.dp != dp:
            raise Refusal("the run has changed its dp setting")
        run = run.but(releases=_merged([*run.releases, *releases]))
        return self.but(runs=self.runs | {plan.run: run})


def open_ledger(site: Site) -> None:
    """Make sure that the site's ledger is on disk."""
    with _locked(site):
        Ledger.load(site).save(site.folder)


def check_affordable(site: Site, plan: Plan) -> None:
    """Turn a new run away before it spends anything, if its stated budget would not fit."""
    ledger, dp = Ledger.load(site), plan.settings.dp
    if dp.epsilon and plan.run not in ledger.runs:
        whole = Release(multiplier_for(dp.epsilon, dp.delta))
        _check_limit(site, ledger.plus(plan, [whole]))


def charge(site: Site, plan: Plan, releases: list[Release]) -> None:
    """Book an answer at the cost of the noise that it will get, whatever dp.epsilon claims."""
    with _locked(site):
        before = Ledger.load(site)
        after = before.plus(plan, releases)
        if after == before:
            return
        # The accountant is slow but remembers, and rounded-up counts recur from sum to sum.
        if releases and not _rounded_up(after, plan.run).total(site) <= site.max_epsilon:
            _check_limit(site, after)
        after.save(site.folder)


def _has_had_ledger(site: Site) -> bool:
    folder = site.folder
    made_with_kit = site.format > 1 and (folder / "site.toml").exists()
    return made_with_kit or (folder / SIGNING_KEY).exists() or any(folder.glob("runs/*/model"))


def _locked(site: Site) -> FileLock:
    return FileLock(site.folder / ".ledger.lock")


def _check_limit(site: Site, ledger: Ledger) -> None:
    if not ledger.total(site) <= site.max_epsilon:
        raise Refusal(f"the run would take its data past max-epsilon={site.max_epsilon:g}")


def _rounded_up(ledger: Ledger, run: str) -> Ledger:
    """With each of the run's counts raised to a power of two."""
    charges = ledger.runs[run]
    releases = [r._replace(times=2 ** math.ceil(math.log2(r.times))) for r in charges.releases]
    return ledger.but(runs=ledger.runs | {run: charges.but(releases=tuple(releases))})


def _merged(releases: Iterable[Release]) -> tuple[Release, ...]:
    times = Counter[Release]()
    for release in releases:
        times[release._replace(times=1)] += release.times
    return tuple(kind._replace(times=count) for kind, count in times.items())
