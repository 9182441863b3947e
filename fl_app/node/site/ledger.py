"""What a site's data has spent over all runs. A release is on disk before it is sent."""

from collections import Counter
from collections.abc import Iterable
from typing import Literal, Self

from filelock import FileLock

from fl_app.config.settings import Frozen
from fl_app.errors import UserError
from fl_app.folder import write_atomically
from fl_app.node.site.policy import Site
from fl_app.privacy.accounting import Release, epsilon, schema_multiplier
from fl_app.protocol.messages import Plan, Refusal

LEDGER = "ledger.json"


class RunCharges(Frozen):
    dp: Literal["none", "record", "client"]
    releases: tuple[Release, ...] = ()


class Ledger(Frozen):
    format: Literal[1] = 1
    runs: dict[str, RunCharges]

    @classmethod
    def load(cls, site: Site) -> Self:
        path = site.folder / LEDGER
        try:
            return cls.model_validate_json(path.read_bytes())
        except FileNotFoundError:
            return cls(runs={})
        except (OSError, ValueError):
            raise UserError(f"Cannot read the ledger {path}; restore it from a backup.") from None

    def spent(self, delta: float) -> dict[str, float]:
        """Epsilon for each kind of protected unit."""
        units = sorted({entry.dp for entry in self.runs.values() if entry.releases})
        return {unit: epsilon(self._releases(unit), delta) for unit in units}

    def describe(self, delta: float) -> str:
        parts = [
            f"epsilon {spent:.3g} at delta {delta:g} under dp={unit}"
            for unit, spent in self.spent(delta).items()
        ]
        if exposed := sum(entry.dp == "none" for entry in self.runs.values()):
            parts.append(f"{exposed} {'run' if exposed == 1 else 'runs'} without dp")
        return f"This site's data has spent {' and '.join(parts) or 'nothing'}."

    def plus(self, plan: Plan, releases: Iterable[Release]) -> Self:
        dp = plan.settings.dp.name
        entry = self.runs.get(plan.run, RunCharges(dp=dp))
        if entry.dp != dp:
            raise Refusal("the run has changed its dp setting")
        entry = entry.but(releases=_merged([*entry.releases, *releases]))
        return self.but(runs=self.runs | {plan.run: entry})

    def _releases(self, unit: str) -> tuple[Release, ...]:
        return _merged(r for run in self.runs.values() if run.dp == unit for r in run.releases)


def check_affordable(site: Site, plan: Plan) -> None:
    """Turn a new run away before it spends anything, if its stated budget would not fit."""
    if site.max_epsilon and plan.run not in (ledger := Ledger.load(site)).runs:
        whole = Release(schema_multiplier(plan.settings.dp.but(schema_share=1.0), 1))
        _check_limit(site, ledger.plus(plan, [whole]))


def charge(site: Site, plan: Plan, releases: list[Release]) -> None:
    """Book an answer at the cost of the noise that it will get, whatever dp.epsilon claims."""
    with FileLock(site.folder / ".ledger.lock"):
        before = Ledger.load(site)
        after = before.plus(plan, releases)
        if after != before:
            _check_limit(site, after)
            write_atomically(site.folder / LEDGER, after.model_dump_json(indent=1).encode())


def _check_limit(site: Site, ledger: Ledger) -> None:
    if site.max_epsilon:
        spent = ledger.spent(site.delta)
        if len(spent) > 1:
            raise Refusal("its budget cannot add up dp=record and dp=client; choose the other")
        if not sum(spent.values()) <= site.max_epsilon:
            raise Refusal(f"the run would take its data past max-epsilon={site.max_epsilon:g}")


def _merged(releases: Iterable[Release]) -> tuple[Release, ...]:
    times = Counter[tuple[float, float]]()
    for release in releases:
        times[release.multiplier, release.rate] += release.times
    return tuple(Release(*kind, count) for kind, count in times.items())
