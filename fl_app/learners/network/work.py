"""A node's part of one training round."""

import time
from collections.abc import Iterator

import numpy as np

from fl_app.data.splits import Split
from fl_app.learners.network import schedule
from fl_app.learners.network.cohort import Cohort
from fl_app.learners.network.trainer import Updates
from fl_app.privacy.accounting import Noise
from fl_app.privacy.mechanisms import clipped_sum, private_sgd
from fl_app.privacy.noise import noised, secret_seed
from fl_app.protocol.messages import Request, TrainSums
from fl_app.protocol.shard import Shard
from fl_app.randomness import mix, uniform
from fl_app.tasks.examples import Examples


def work(shard: Shard, weights: np.ndarray, request: Request) -> tuple[TrainSums, list[np.ndarray]]:
    """The sums and, only for a robust strategy, rows of [id, weight, update] per client."""
    scores, seconds = np.empty(0), 0.0
    if request.evaluate is not None:
        started = time.perf_counter()
        scores = shard.score(weights, request.evaluate, request.sample).vector
        seconds = time.perf_counter() - started
    plan, round_ = shard.plan, request.step
    cohort, sizes = _cohort(shard, schedule.turns(plan, shard.name, round_))
    if plan.noise:
        private = _record_dp if plan.noise.steps else _client_dp
        weight, update = private(shard, weights, cohort, plan.noise)
        return TrainSums(weight, 0, 0, 0, seconds, update, scores), []

    strategy, attack = plan.settings.strategy, plan.settings.attack
    factors = np.where(_attackers(shard, cohort, "scale"), attack.scale, 1.0)
    head, update, each = np.zeros(4), np.zeros(len(weights)), []
    cyclic = strategy.name == "cyclic"
    for members, chunk in (_cycle if cyclic else _train)(shard, weights, cohort, round_):
        finite = np.isfinite(chunk.norms()) & np.isfinite(chunk.losses)
        weight = sizes[members] * finite
        head += weight.sum(), weight[finite] @ chunk.losses[finite], len(finite), (~finite).sum()
        if strategy.robust:
            sent = chunk.dense()[finite] * factors[members[finite], None]
            each.append(np.column_stack([cohort.ids[members[finite]], weight[finite], sent]))
        else:
            update += chunk.weighted_sum((finite if cyclic else weight) * factors[members])
    return TrainSums._make([*head, seconds, update, scores]), each


def _cohort(shard: Shard, turns: schedule.Turns) -> tuple[Cohort, np.ndarray]:
    """The training to do, and each member's number of training rows."""
    clients = shard.trainers[turns.ids - shard.plan.first_trainer(shard.name)]
    bounds, epochs = shard.population.bounds[Split.TRAIN], shard.plan.settings.client.epochs
    starts, sizes = bounds[clients], bounds[clients + 1] - bounds[clients]
    if epochs > 1:
        late = np.ceil(turns.effort * (epochs - 1)).astype(np.int64)
        return Cohort(turns.ids, starts, sizes, np.where(turns.effort < 1, late, epochs)), sizes
    # Part of a single epoch is a stretch of the client's rows.
    done = np.ceil(turns.effort * sizes).astype(np.int64)
    skipped = uniform(mix(turns.effort.view(np.int64))) * (sizes - done + 1)
    return Cohort(turns.ids, starts + skipped.astype(np.int64), done, np.ones_like(done)), sizes


def _attackers(shard: Shard, cohort: Cohort, kind: str) -> np.ndarray:
    settings = shard.plan.settings
    if settings.attack.kind != kind or not settings.attack.share:
        return np.zeros(len(cohort), bool)
    trainers = sum(shard.plan.trainers.values())
    return schedule.bad_clients(settings.attack.share, trainers, settings.seed)[cohort.ids]


def _train(
    shard: Shard, weights: np.ndarray, cohort: Cohort, round_: int
) -> Iterator[tuple[np.ndarray, Updates]]:
    """Chunks of updates, each with its members' places in the cohort."""
    settings, examples = shard.plan.settings, shard.examples
    flippers = _attackers(shard, cohort, "flip")
    for flip in (False, True):
        members = np.flatnonzero((flippers == flip) & (cohort.sizes > 0))
        if not len(members):
            continue
        if flip:
            examples = Examples(examples.inputs, (examples.labels + 1) % len(shard.schema.classes))
        for chunk in shard.trainer.train(
            weights,
            examples,
            cohort[members],
            settings.client,
            seed=settings.seed,
            round=round_,
            mu=settings.strategy.proximal,
        ):
            yield members[chunk.members], chunk


def _cycle(
    shard: Shard, weights: np.ndarray, cohort: Cohort, round_: int
) -> Iterator[tuple[np.ndarray, Updates]]:
    """Each client starts where the one before it ended."""
    for member in np.arange(len(cohort))[:, None]:
        for _, chunk in _train(shard, weights, cohort[member], round_):
            yield member, chunk
            scaled = _attackers(shard, cohort[member], "scale")
            factor = np.where(scaled, shard.plan.settings.attack.scale, 1.0)
            weights = weights + chunk.weighted_sum(factor * np.isfinite(chunk.norms()))


def _client_dp(
    shard: Shard, weights: np.ndarray, cohort: Cohort, noise: Noise
) -> tuple[float, np.ndarray]:
    settings, trainable = shard.plan.settings, shard.trainer.layout.trainable
    chunks = shard.trainer.train(
        weights,
        shard.examples,
        cohort[np.flatnonzero(cohort.sizes)],
        settings.client,
        seed=secret_seed(),
        round=0,
        mu=settings.strategy.proximal,
    )
    total = clipped_sum(chunks, settings.dp.clip, len(weights))
    deviation = noise.multiplier * settings.dp.clip * shard.plan.noise_share**0.5
    total[:trainable], total[trainable:] = noised(total[:trainable], deviation), 0
    return noise.rate * len(shard.trainers), total


def _record_dp(
    shard: Shard, weights: np.ndarray, cohort: Cohort, noise: Noise
) -> tuple[float, np.ndarray]:
    weight, total = 0.0, np.zeros(len(weights))
    settings, cases = shard.plan.settings, shard.population.rows.cases
    for start, stop in zip(cohort.starts, cohort.starts + cohort.sizes, strict=True):
        bounds = np.arange(start, stop + 1)
        if cases is not None:
            bounds = bounds[np.diff(cases[start:stop], prepend=-1, append=-2) != 0]
        update, size = private_sgd(shard.trainer, weights, shard.examples, bounds, settings, noise)
        weight, total = weight + size, total + size * update
    return weight, total
