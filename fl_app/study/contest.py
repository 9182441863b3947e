"""The rules of a comparison, settled before anything trains."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from fl_app.configuration import compose
from fl_app.data.labels import class_indices, is_yes_or_no
from fl_app.data.splits import Part
from fl_app.errors import UserError
from fl_app.log import log
from fl_app.randomness import generator
from fl_app.settings import Settings
from fl_app.tasks.population import Population, load_population

CAP = 300  # rounds, unless the user names another number
PATIENCE = 10
MAX_ALONE = 20  # clients that train alone; of more, a sample does
_MAX_STRETCH = 4


@dataclass(frozen=True)
class Contest:
    federated: Settings  # as the user chose them, but trained until validation stops improving
    plain: Settings  # for the other arms, which need no privacy mechanism
    alone: tuple[int, ...]  # the clients that train alone
    arguments: tuple[str, ...]  # of the command that repeats it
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
        if chosen.dp.on:
            # Composed anew, since dp brings defaults of its own and fixes the rounds.
            kept = [o for o in overrides if _key(o).partition(".")[0] not in ("dp", "rounds")]
            plain = compose([*kept, "dp=none", "dp.epsilon=null"], config_dir)
            plain = plain.but(rounds=max(CAP, chosen.rounds))
        elif {"rounds", "experiment"} & set(map(_key, overrides)):
            plain = chosen
        else:
            plain = chosen.but(rounds=max(CAP, chosen.rounds))
        here = {"runtime": "local", "num_nodes": None, "output": None, "eval_every": 1}
        plain = plain.but(**here, patience=plain.patience or PATIENCE)

        population = load_population(plain)
        for part in Part:
            if not len(population.span(part)):
                raise UserError(f"The data is too small to compare: no {part.name.lower()} rows.")
        trainers = np.flatnonzero(np.diff(population.bounds[Part.TRAIN]))
        plain = plain.but(data=plain.data.but(positive=plain.data.positive or _rarer(population)))
        if chosen.dp.on:
            federated = chosen.but(**here, data=plain.data)
        else:
            # A round of some clients is less than a pass over the data, and so is noisier.
            stretch = math.ceil(len(trainers) / (plain.clients_per_round or len(trainers)))
            federated = plain.but(patience=(plain.patience or 0) * min(stretch, _MAX_STRETCH))
        folder = ["--config-dir", config_dir] if config_dir else []
        alone = _sample(population, trainers, chosen.seed)
        return cls(federated, plain, alone, (*folder, *overrides), chosen.output)

    @property
    def seeds(self) -> list[int]:
        return [(self.plain.seed + step) % 2**32 for step in range(self.plain.seeds)]

    def seeded(self, seed: int) -> Self:
        return replace(
            self, federated=self.federated.but(seed=seed), plain=self.plain.but(seed=seed)
        )


def _key(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def _rarer(population: Population) -> str | None:
    """The positive class, where counting in each seed could settle on different ones."""
    classes = population.pool.classes
    if len(classes) != 2 or population.task.own_classes or is_yes_or_no(classes):
        return None
    labels = class_indices(population.rows.labels[population.span(Part.TRAIN)], classes)
    return classes[0] if (labels == 0).sum() < 0.8 * (labels == 1).sum() else classes[1]


def _sample(population: Population, trainers: np.ndarray, seed: int) -> tuple[int, ...]:
    if population.cases_are_clients:
        return ()
    return tuple(sorted(generator(seed, "alone").permutation(trainers)[:MAX_ALONE].tolist()))
