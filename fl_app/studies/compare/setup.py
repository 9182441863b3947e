"""The rules of a comparison, settled before anything trains."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from fl_app.config.compose import compose
from fl_app.config.settings import Settings
from fl_app.data.labels import class_indices, is_yes_or_no, rarer_last
from fl_app.data.splits import Split
from fl_app.errors import UserError
from fl_app.log import log
from fl_app.randomness import generator
from fl_app.server.alone import CAP, PATIENCE
from fl_app.studies.sweep.points import key_of
from fl_app.tasks.population import Population, load_population

_MANY_ROWS = 10_000  # if every client trains on as many, half the patience finds as good a round
_FEW_ROWS = 1000  # in all; rounds are then a few steps, and the first may lead by luck for long
MAX_ALONE = 20  # clients that train alone; of more, a sample does
_MAX_STRETCH = 4


@dataclass(frozen=True)
class Setup:
    federated: Settings  # as the user chose them, but trained until validation stops improving
    plain: Settings  # for the other arms, which need no privacy mechanism
    alone: tuple[int, ...]  # the clients that train alone
    output: str | None

    @classmethod
    def of(cls, overrides: Sequence[str], config_dir: str | None = None) -> Self:
        chosen = compose(overrides, config_dir)
        if chosen.runtime == "deployment":
            raise UserError("compare pools the data on one machine, which a deployment cannot do.")
        if chosen.resume:
            raise UserError("A comparison cannot be resumed; leave out resume=.")
        if chosen.runtime != "local":
            log.info("Every runtime trains the same model, so compare uses runtime=local.")
        plain = chosen
        if chosen.dp.on:
            # Composed anew, since dp brings defaults of its own and fixes the rounds.
            kept = [o for o in overrides if key_of(o).partition(".")[0] not in ("dp", "rounds")]
            plain = compose([*kept, "dp=none"], config_dir, sweep=True)
        capped = not chosen.dp.on and {"rounds", "experiment"} & set(map(key_of, overrides))
        here = {"runtime": "local", "num_nodes": None, "output": None, "eval_every": 1}
        plain = plain.but(**here, rounds=chosen.rounds if capped else max(CAP, chosen.rounds))

        population = _dealt(plain, chosen)
        for part in Split:
            if not len(population.span(part)):
                raise UserError(f"The data is too small to compare: no {part.name.lower()} rows.")
        sizes = np.diff(population.bounds[Split.TRAIN])
        trainers = np.flatnonzero(sizes)
        long_rounds = not capped and sizes[trainers].min() >= _MANY_ROWS
        usual = PATIENCE * 4 if sizes.sum() < _FEW_ROWS and not capped else PATIENCE
        patience = plain.patience or (PATIENCE // 2 if long_rounds else usual)
        data = plain.data.but(positive=plain.data.positive or _rarer(population))
        plain = plain.but(patience=patience, data=data)
        if chosen.dp.on:
            federated = chosen.but(**here, data=plain.data)
        else:
            federated = plain.but(patience=patience * _stretch(plain, len(trainers)))
        return cls(federated, plain, _sample(population, trainers, chosen.seed), chosen.output)

    @property
    def patience(self) -> int:
        assert self.plain.patience
        return self.plain.patience

    @property
    def population(self) -> Population:
        return _dealt(self.plain, self.federated)

    @property
    def seeds(self) -> list[int]:
        return [(self.plain.seed + step) % 2**32 for step in range(self.plain.seeds)]

    def seeded(self, seed: int) -> Self:
        return replace(
            self, federated=self.federated.but(seed=seed), plain=self.plain.but(seed=seed)
        )


def _dealt(plain: Settings, federated: Settings) -> Population:
    """dp=record cuts clients in a way of its own, and every arm must have the same ones."""
    return load_population(plain.but(dp=federated.dp))


def _stretch(settings: Settings, trainers: int) -> int:
    """A round that hears from only some clients is less than a pass over the data, and noisier."""
    late = settings.stragglers * (settings.strategy.name != "fedprox")
    heard = min(settings.clients_per_round or trainers, trainers) * (1 - settings.dropouts)
    return math.ceil(trainers / max(heard * (1 - late), trainers / _MAX_STRETCH))


def _rarer(population: Population) -> str | None:
    """The positive class, where counting in each seed could settle on different ones."""
    classes = population.dataset.classes
    if len(classes) != 2 or population.task.own_classes or is_yes_or_no(classes):
        return None
    labels = class_indices(population.rows.labels[population.span(Split.TRAIN)], classes)
    return rarer_last(classes, np.bincount(labels[labels >= 0], minlength=2))[1]


def _sample(population: Population, trainers: np.ndarray, seed: int) -> tuple[int, ...]:
    if population.cases_are_clients:
        return ()
    return tuple(sorted(generator(seed, "alone").permutation(trainers)[:MAX_ALONE].tolist()))
