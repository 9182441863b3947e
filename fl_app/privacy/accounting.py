"""What noise costs in epsilon, and how much noise a budget needs, by Rényi DP (Mironov 2017)."""

import math
from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import NamedTuple

from fl_app.config.settings import Dp, Frozen
from fl_app.errors import UserError

# Whole orders have a closed form. The series for the others is slow, and logs when it fails.
_ORDERS = (*range(2, 17), 18, 20, 23, 26, 30, 35, 40, 48, 64, 96, 128, 256, 512)
_MULTIPLIERS = 0.1, 1e4
# A client's row count, which weighs its update, takes a hundredth of a round's budget.
_SIZE_NOISE = 10


class Release(NamedTuple):
    """A sum of sensitivity 1 under Gaussian noise, each time over a fresh Poisson sample."""

    multiplier: float
    rate: float = 1.0
    times: int = 1


class Noise(Frozen):
    """The mechanism of one training round."""

    multiplier: float
    rate: float
    steps: int  # of DP-SGD at each client; 0 if whole updates are clipped instead

    @property
    def size_multiplier(self) -> float:
        return _SIZE_NOISE * self.multiplier / (self.rate * math.sqrt(self.steps))

    def releases(self, rounds: int) -> list[Release]:
        if not self.steps:
            return [Release(self.multiplier, self.rate, rounds)]
        return [
            Release(self.multiplier, self.rate, rounds * self.steps),
            Release(self.size_multiplier, 1.0, rounds),
        ]


def epsilon(releases: Iterable[Release], delta: float) -> float:
    """Against adding or removing one protected unit."""
    import dp_accounting  # takes a second, which runs without DP need not spend

    accountant = dp_accounting.rdp.RdpAccountant(_ORDERS)
    for multiplier, rate, times in releases:
        if times:
            gaussian = dp_accounting.GaussianDpEvent(multiplier)
            accountant.compose(dp_accounting.PoissonSampledDpEvent(rate, gaussian), times)
    return float(accountant.get_epsilon(delta))


@lru_cache
def schema_multiplier(dp: Dp, steps: int) -> float:
    """The noise at which the schema's counts alone would spend their share of epsilon."""
    assert dp.epsilon
    return _calibrate(lambda z: [Release(z, times=steps)], dp.epsilon * dp.schema_share, dp.delta)


@lru_cache
def training_noise(
    dp: Dp, spent: tuple[Release, ...], rate: float, steps: int, rounds: int
) -> Noise:
    """The least noise at which the rounds, together with what is spent, keep to the budget."""
    assert dp.epsilon

    def noise(multiplier: float) -> Noise:
        return Noise(multiplier=multiplier, rate=rate, steps=steps)

    return noise(_calibrate(lambda z: [*spent, *noise(z).releases(rounds)], dp.epsilon, dp.delta))


def _calibrate(releases: Callable[[float], list[Release]], budget: float, delta: float) -> float:
    low, high = _MULTIPLIERS
    while high > 1.002 * low:
        middle = math.sqrt(low * high)
        low, high = (middle, high) if epsilon(releases(middle), delta) > budget else (low, middle)
    if high == _MULTIPLIERS[1]:
        raise UserError("No amount of noise keeps this run within dp.epsilon; raise it.")
    return high
