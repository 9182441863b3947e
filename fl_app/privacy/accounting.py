"""What noise costs in epsilon, and how much noise a budget needs, by Rényi DP (Mironov 2017)."""

from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Any, NamedTuple

from fl_app.config.settings import Dp, Frozen
from fl_app.errors import UserError

# Whole orders have a closed form. The series for the others is slow, and logs when it fails.
_ORDERS = (*range(2, 17), 18, 20, 23, 26, 30, 35, 40, 48, 64, 96, 128, 256, 512)
_LEAST_NOISE = 0.1
_MOST_NOISE = 1e4


class Release(NamedTuple):
    """A sum of sensitivity 1 under Gaussian noise, each time over a fresh Poisson sample."""

    multiplier: float
    rate: float = 1.0
    times: int = 1


class Noise(Frozen):
    """The mechanism of one training round."""

    multiplier: float
    rate: float
    steps: int  # the round's queries

    def release(self, rounds: int) -> Release:
        """What this many rounds release."""
        return Release(self.multiplier, self.rate, rounds * self.steps)


def epsilon(releases: Iterable[Release], delta: float) -> float:
    """Against adding or removing one protected unit."""
    return float(_accountant().compose(_event(releases)).get_epsilon(delta))


@lru_cache
def schema_multiplier(dp: Dp, steps: int) -> float:
    """The noise at which the schema's counts alone would spend their share of epsilon."""
    assert dp.epsilon
    budget = dp.epsilon * dp.schema_share
    return _calibrate(lambda multiplier: [Release(multiplier, times=steps)], budget, dp.delta)


@lru_cache
def training_noise(
    dp: Dp, spent: tuple[Release, ...], rate: float, steps: int, rounds: int
) -> Noise:
    """The least noise at which the rounds, together with what is spent, keep to the budget."""
    assert dp.epsilon

    def releases(multiplier: float) -> list[Release]:
        return [*spent, Release(multiplier, rate, rounds * steps)]

    return Noise(multiplier=_calibrate(releases, dp.epsilon, dp.delta), rate=rate, steps=steps)


def _calibrate(releases: Callable[[float], list[Release]], budget: float, delta: float) -> float:
    import dp_accounting

    if epsilon(releases(_MOST_NOISE), delta) > budget:
        raise UserError("No amount of noise keeps this run within dp.epsilon; raise it.")
    if epsilon(releases(_LEAST_NOISE), delta) <= budget:
        return _LEAST_NOISE
    return dp_accounting.calibrate_dp_mechanism(
        _accountant,
        lambda multiplier: _event(releases(multiplier)),
        budget,
        delta,
        dp_accounting.ExplicitBracketInterval(_LEAST_NOISE, _MOST_NOISE),
        tol=1e-3,
    )


def _accountant() -> Any:
    import dp_accounting  # takes a second, which runs without DP need not spend

    return dp_accounting.rdp.RdpAccountant(_ORDERS)


def _event(releases: Iterable[Release]) -> Any:
    import dp_accounting

    events = []
    for multiplier, rate, times in releases:
        if times:
            gaussian = dp_accounting.GaussianDpEvent(multiplier)
            sampled = dp_accounting.PoissonSampledDpEvent(rate, gaussian)
            events.append(dp_accounting.SelfComposedDpEvent(sampled, times))
    return dp_accounting.ComposedDpEvent(events)
