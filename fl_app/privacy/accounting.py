"""What noise costs in epsilon, and how much noise a budget needs.

The accounting is by privacy loss distributions (Doroshenko et al., Connect the Dots, PETS 2022),
against adding or removing one protected unit. dp_accounting is imported on demand: it takes most
of a second, which runs without DP need not spend.
"""

import bisect
import math
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache, reduce
from typing import Any, NamedTuple

import numpy as np

from fl_app.config.fields import Frozen
from fl_app.config.settings import Dp
from fl_app.errors import UserError

LEAST_NOISE = 0.3  # less protects nothing, and is slow to account for
_MOST_NOISE = 2.0**14
_MOST_SUMS = 2**20  # of one kind in a run
_GRID = 0.002  # the step of the privacy loss; a coarser one only overstates epsilon
_TOLERANCE = 5e-4  # of a noise multiplier, relative
_NEGLIGIBLE = 1e-13  # a delta


class Release(NamedTuple):
    """A sum of sensitivity 1 under Gaussian noise, each time over a fresh Poisson sample."""

    multiplier: float
    rate: float = 1.0
    times: int = 1
    # Whether it reads only validation and test rows, of units that have no training rows.
    held_out: bool = False
    # Only in runs of format 2, which told class names under noise: each time, the chance that
    # noise alone lifts a name that one unit holds over its threshold.
    delta: float = 0.0


class Noise(Frozen):
    """The mechanism of one training round."""

    multiplier: float
    rate: float
    steps: int  # the round's queries

    def release(self, rounds: int) -> Release:
        """What this many rounds release."""
        return Release(self.multiplier, self.rate, rounds * self.steps)


def epsilon(releases: Iterable[Release], delta: float) -> float:
    """Of one run. A unit is either trained on or held out, so the dearer of the two counts."""
    releases = tuple(releases)
    delta_left = delta - _threshold_delta(releases)
    if delta_left <= 0:
        return math.inf
    return max(_epsilon_of_unit(side, delta_left) for side in _sides(releases))


def total_epsilon(runs: Sequence[tuple[Release, ...]], delta: float) -> float:
    """Of several runs, each of which may split the rows in its own way."""
    if len(runs) == 1:
        return epsilon(runs[0], delta)
    delta_left = delta - sum(map(_threshold_delta, runs))
    if delta_left <= 0:
        return math.inf
    if all(map(_is_unsampled, runs)):
        precisions = [max(map(_precision, _sides(run))) for run in runs]
        return _gaussian_epsilon(sum(precisions), delta_left)
    return _epsilon_of_runs(tuple(runs), delta_left)


@lru_cache
def whole_budget(budget: float, delta: float) -> Release:
    """One sum that spends exactly `budget`. No run without sampling can cost more in company."""
    import dp_accounting

    return Release(dp_accounting.get_sigma_gaussian(budget, delta))


def is_within(releases: Sequence[Release], budget: float, delta: float) -> bool:
    """Whether one run keeps to its budget. This stays fast while a sampled release recurs."""
    if _is_unsampled(releases):
        return epsilon(releases, delta) <= budget
    *others, last = sorted(releases, key=lambda release: release.rate < 1)
    return last.times <= _most_times(tuple(others), last._replace(times=1), budget, delta)


@lru_cache
def multiplier_for(budget: float, delta: float, times: int = 1) -> float:
    """The noise at which this many sums over all units spend `budget`."""
    return _calibrate(lambda multiplier: [Release(multiplier, times=times)], budget, delta)


@lru_cache
def training_noise(
    dp: Dp, spent: tuple[Release, ...], rate: float, steps: int, rounds: int
) -> Noise:
    """The least noise at which the rounds, together with what is spent, keep to the budget."""
    assert dp.epsilon
    on_training_rows = [release for release in spent if not release.held_out]

    def releases(multiplier: float) -> list[Release]:
        return [*on_training_rows, Release(multiplier, rate, rounds * steps)]

    delta_left = dp.delta - _threshold_delta(spent)
    return Noise(multiplier=_calibrate(releases, dp.epsilon, delta_left), rate=rate, steps=steps)


def held_out_multiplier(dp: Dp, spent: tuple[Release, ...]) -> float:
    """The least noise for one more sum over the held-out rows."""
    on_these_rows = tuple(r._replace(held_out=False) for r in spent if r.held_out)
    return training_noise(dp, on_these_rows, rate=1.0, steps=1, rounds=1).multiplier


def _calibrate(releases: Callable[[float], list[Release]], budget: float, delta: float) -> float:
    from scipy.optimize import brentq

    target = budget * 0.999  # which leaves room for the small delta of a threshold

    def excess(multiplier: float) -> float:
        return _epsilon_of_unit(tuple(releases(multiplier)), delta) - target

    if excess(_MOST_NOISE) > 0:
        raise UserError("No amount of noise keeps this run within dp.epsilon; raise it.")
    # From above, since little noise is slow to account for.
    enough, too_little = _MOST_NOISE, 4.0
    while excess(too_little) <= 0:
        if too_little == LEAST_NOISE:
            return LEAST_NOISE
        enough, too_little = too_little, max(LEAST_NOISE, too_little / 2)
    found = brentq(excess, too_little, enough, rtol=_TOLERANCE)
    return float(found) * (1 + _TOLERANCE)


@lru_cache
def _most_times(others: tuple[Release, ...], release: Release, budget: float, delta: float) -> int:
    def is_too_many(times: int) -> bool:
        return epsilon([*others, release._replace(times=times)], delta) > budget

    beyond = 1
    while beyond < _MOST_SUMS and not is_too_many(beyond):
        beyond *= 4
    return bisect.bisect(range(beyond), False, lo=beyond // 4, key=is_too_many) - 1


def _is_unsampled(releases: Iterable[Release]) -> bool:
    return all(release.rate == 1 for release in releases)


def _precision(releases: Sequence[Release]) -> float:
    """Gaussian sums compose to one, whose inverse variance is the sum of theirs."""
    return sum(release.times / release.multiplier**2 for release in releases)


@lru_cache
def _gaussian_epsilon(precision: float, delta: float) -> float:
    import dp_accounting

    if not precision:
        return 0.0
    with np.errstate(divide="ignore"):  # under much noise, the search meets a delta of 0
        return float(dp_accounting.get_epsilon_gaussian(precision**-0.5, delta))


def _threshold_delta(releases: Iterable[Release]) -> float:
    return sum(release.delta * release.times for release in releases)


def _sides(releases: Sequence[Release]) -> list[tuple[Release, ...]]:
    """What reads a unit that is trained on, and what reads one that is held out."""
    return [tuple(r for r in releases if r.held_out == held_out) for held_out in (False, True)]


@lru_cache
def _epsilon_of_unit(releases: tuple[Release, ...], delta: float) -> float:
    """For a unit that all these releases read."""
    if _is_unsampled(releases):
        return _gaussian_epsilon(_precision(releases), delta)
    return float(_loss_of_unit(releases).get_epsilon_for_delta(delta))


def _loss_of_unit(releases: tuple[Release, ...]) -> Any:
    precision = _precision([release for release in releases if release.rate == 1])
    losses = [_loss(precision**-0.5, 1.0, 1)] if precision else []
    losses += [_loss(r.multiplier, r.rate, r.times) for r in releases if r.rate < 1 and r.times]
    return _composed(losses)


@lru_cache
def _epsilon_of_runs(runs: tuple[tuple[Release, ...], ...], delta: float) -> float:
    loss = _all_runs(runs[:-1]).compose(_dearer_side(runs[-1]))
    return float(loss.get_epsilon_for_delta(delta))


@lru_cache(maxsize=16)
def _all_runs(runs: tuple[tuple[Release, ...], ...]) -> Any:
    return _composed(list(map(_dearer_side, runs)))


@lru_cache(maxsize=256)
def _dearer_side(releases: tuple[Release, ...]) -> Any:
    """A privacy loss whose delta is, at every epsilon, the larger of the two sides'."""
    from dp_accounting.pld import pld_pmf, privacy_loss_distribution

    sides = list(map(_loss_of_unit, _sides(releases)))
    if not any(release.held_out for release in releases):
        return sides[0]
    reach = max(side.get_epsilon_for_delta(_NEGLIGIBLE) for side in sides)
    last = math.ceil(min(reach, 100) / _GRID) + 1
    epsilons = np.arange(-last, last + 1) * _GRID
    deltas = np.max([side.get_delta_for_epsilon(epsilons) for side in sides], axis=0).clip(0, 1)
    masses = pld_pmf.create_pmf_pessimistic_connect_dots_fixed_gap(_GRID, -last, last, deltas)
    return privacy_loss_distribution.PrivacyLossDistribution(masses)


@lru_cache(maxsize=64)
def _loss(multiplier: float, rate: float, times: int) -> Any:
    once = _loss_of_one(multiplier, rate)
    return once.self_compose(times) if times > 1 else once


@lru_cache(maxsize=16)
def _loss_of_one(multiplier: float, rate: float) -> Any:
    from dp_accounting.pld import privacy_loss_distribution

    return privacy_loss_distribution.from_gaussian_mechanism(
        multiplier, sampling_prob=rate, value_discretization_interval=_GRID
    )


def _composed(losses: Sequence[Any]) -> Any:
    from dp_accounting.pld import privacy_loss_distribution

    if not losses:
        return privacy_loss_distribution.identity(_GRID)
    return reduce(lambda total, loss: total.compose(loss), losses)
