"""The rules of a comparison, settled before anything trains."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from fl_app.config.alone import MAX_ROUNDS_ALONE, PATIENCE, until_no_gain
from fl_app.config.compose import compose, for_classes
from fl_app.config.overrides import by_key, is_within, key_of
from fl_app.config.settings import Settings
from fl_app.data.labels import class_indices, merge_classes
from fl_app.data.splits import Split
from fl_app.errors import UserError
from fl_app.folder import choose_folder
from fl_app.log import log
from fl_app.randomness import generator
from fl_app.studies.compare.trial import MAX_ALONE
from fl_app.targets.classes import positive_last
from fl_app.tasks.numeric_labels import has_quantity
from fl_app.tasks.population import Population, load_population

# If every client has this many training rows, half the patience finds as good a round.
_MANY_ROWS = 10_000
# With fewer in all, a round is only a few steps, and an early one may stay the best by luck.
_FEW_ROWS = 1000
_MAX_STRETCH = 4  # of the federation's patience


@dataclass(frozen=True)
class Setup:
    """The settings of each arm, and what all seeds have in common."""

    federated: Settings  # as the user chose them, but a network trains until it stops improving
    plain: Settings  # for the other arms, which need no privacy mechanism
    # With no `dp` given: the settings of a default deployment, or why it would refuse these.
    deployed: Settings | str | None
    classes: tuple[str, ...]
    alone: tuple[int, ...]  # the clients that train alone
    folder: Path
    is_capped: bool  # whether the user has set the rounds of the chosen model in every arm
    saves_models: bool = False  # whether this seed's best model of each client is kept

    @classmethod
    def of(cls, overrides: Sequence[str], config_dir: str | None = None) -> Self:
        """From the command line. This reads the data."""
        chosen = compose(overrides, config_dir)
        _check_settings(chosen)
        folder = choose_folder(chosen.output, f"compare-{chosen.task.name}")
        plain = _without_dp(overrides, config_dir) if chosen.dp.on else chosen
        population = load_population(plain)
        classes = _classes(plain, population)
        _check_data(population, classes)
        chosen = for_classes(chosen, len(classes))
        plain = for_classes(plain, len(classes))

        positive = plain.data.positive or (classes[1] if len(classes) == 2 else None)
        shared = {
            "data": plain.data.but(positive=positive),
            "runtime": "local",
            "num_nodes": None,
            "output": None,
            "eval_every": 1,
            "refit": False,  # which changes no test metric
        }
        federated = chosen.but(**shared)
        plain = plain.but(**shared)

        sizes = np.diff(population.bounds[Split.TRAIN])
        trainers = np.flatnonzero(sizes)
        given = by_key(overrides)
        is_capped = not chosen.dp.on and ("rounds" in given or "experiment" in given)
        if plain.model.is_network:
            plain = _network_schedule(plain, sizes[trainers], is_capped, "patience" in given)
        if plain.model.is_network and not chosen.dp.on:
            stretched = (plain.patience or 0) * _stretch(plain, len(trainers))
            federated = plain.but(patience=max(stretched, chosen.patience or 0))
        alone = _sample(population, trainers, chosen.seed)
        saves_models = not population.artificial
        deployed = None
        if alone and not (chosen.dp.on or "dp" in given):
            deployed = _as_deployed(overrides, config_dir, len(classes), shared)
        return cls(federated, plain, deployed, classes, alone, folder, is_capped, saves_models)

    @property
    def population(self) -> Population:
        """The rows, as the arms without privacy read them."""
        return load_population(self.plain)

    @property
    def seeds(self) -> list[int]:
        """Consecutive seeds, from `seed` on."""
        return [(self.plain.seed + step) % 2**32 for step in range(self.plain.seeds)]

    def seeded(self, seed: int) -> Self:
        """The setup of one seed."""
        deployed = self.deployed
        return replace(
            self,
            federated=self.federated.but(seed=seed),
            plain=self.plain.but(seed=seed),
            deployed=deployed.but(seed=seed) if isinstance(deployed, Settings) else deployed,
            saves_models=self.saves_models and seed == self.plain.seed,
        )

    def for_one_client(self, settings: Settings, rows: int) -> Settings:
        """The chosen model's settings at a client with so many training rows."""
        is_scheduled = settings.model.is_network and not settings.dp.on
        return settings if self.is_capped or is_scheduled else until_no_gain(settings, rows)

    def best_folder(self, client: int) -> Path:
        """Where a client's best model goes. A client's name may be no valid name of a folder."""
        return self.folder / "best" / str(client + 1)


def _check_settings(settings: Settings) -> None:
    if settings.runtime == "deployment":
        raise UserError("compare pools the data on one machine, which a deployment cannot do.")
    if settings.resume:
        raise UserError("A comparison cannot be resumed; leave out resume=.")
    if settings.runtime != "local":
        log.info("Every runtime trains the same model, so compare uses runtime=local.")


def _check_data(population: Population, classes: tuple[str, ...]) -> None:
    for split in Split:
        if not len(population.span(split)):
            raise UserError(f"The data is too small to compare: no {split.name.lower()} rows.")
    if population.rows.baseline is not None and len(classes) != 2:
        if has_quantity(population.dataset.roles):
            raise UserError("The label is a number, but data.baseline needs two classes.")
        raise UserError(f"There are {len(classes)} classes, but data.baseline needs two.")


def _without_dp(overrides: Sequence[str], config_dir: str | None) -> Settings:
    """Composed anew, since dp brings defaults of its own and fixes the rounds."""
    kept = [o for o in overrides if not is_within(key_of(o), ["dp", "rounds"])]
    return compose([*kept, "dp=none"], config_dir, sweep=True)


def _as_deployed(
    overrides: Sequence[str], config_dir: str | None, classes: int, shared: dict[str, Any]
) -> Settings | str:
    """What `train runtime=deployment` would run with the same command line, or its refusal."""
    kept = [o for o in overrides if not is_within(key_of(o), ["runtime", "refit", "tracking"])]
    try:
        settings = compose([*kept, "dp=record"], config_dir, sweep=True)
    except UserError as error:
        return str(error)
    settings = for_classes(settings, classes).but(**shared)
    return settings.but(eval_every=settings.rounds)  # real sites tell no metrics in between


def _classes(settings: Settings, population: Population) -> tuple[str, ...]:
    """In one order for all seeds, whose own counts could disagree on which of two is rarer."""
    earlier = settings.init or settings.public_schema
    if earlier:
        from fl_app.inference.saved_model import ModelSpec

        return ModelSpec.load(Path(earlier) / "model").agreed.classes
    named = settings.data.classes or population.dataset.classes
    classes = merge_classes([*named, *population.task.own_classes])
    labels = class_indices(population.rows.labels[population.span(Split.TRAIN)], classes)
    counts = np.bincount(labels[labels >= 0], minlength=2)
    return positive_last(classes, settings.data.positive, lambda: counts)


def _network_schedule(
    settings: Settings, sizes: np.ndarray, is_capped: bool, has_patience: bool
) -> Settings:
    """A network's rounds and patience, for clients with these numbers of training rows."""
    if has_patience and settings.patience:
        patience = settings.patience
    elif not is_capped and sizes.min() >= _MANY_ROWS:
        patience = PATIENCE // 2
    elif not is_capped and sizes.sum() < _FEW_ROWS:
        patience = PATIENCE * 4
    else:
        patience = PATIENCE
    rounds = settings.rounds if is_capped else max(MAX_ROUNDS_ALONE, settings.rounds)
    return settings.but(rounds=rounds, patience=patience)


def _stretch(settings: Settings, trainers: int) -> int:
    """How many times as long the federation waits, since a round hears from only some clients."""
    cohort = min(settings.clients_per_round or trainers, trainers)
    late = 0 if settings.strategy.name == "fedprox" else settings.stragglers
    heard = cohort * (1 - settings.dropouts) * (1 - late)
    return math.ceil(trainers / max(heard, trainers / _MAX_STRETCH))


def _sample(population: Population, trainers: np.ndarray, seed: int) -> tuple[int, ...]:
    if population.cases_are_clients:
        return ()
    drawn = generator(seed, "alone").permutation(trainers)[:MAX_ALONE]
    return tuple(sorted(drawn.tolist()))
