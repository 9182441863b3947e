"""Train under each protection, and attack what every observer saw."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fl_app.config.settings import Settings, SplitShares, resolve
from fl_app.data import sources
from fl_app.errors import UserError
from fl_app.folder import write_config, write_json
from fl_app.inference.saved_model import Model
from fl_app.learners.learner import learner_class
from fl_app.learners.trees.boosting import TreeLearner
from fl_app.log import log
from fl_app.privacy.protection import protection_of
from fl_app.protocol.counting import encoder_of
from fl_app.runtimes.local import MAX_SITES, LocalGrid, grid_for
from fl_app.server.coordinator import coordinate
from fl_app.studies.audit.differencing import Differencing
from fl_app.studies.audit.label_attack import LabelReading
from fl_app.studies.audit.members import memberships
from fl_app.studies.audit.wiretap import Listener, tapped_grid
from fl_app.tasks.population import load_population

REFERENCE_MODELS = 4  # models without DP, and as many with it
_HALF_FOR_TRAINING = SplitShares(validation=0.1, test=0.4)


def run(runs: Sequence[Settings], folder: Path, overrides: Sequence[str]) -> dict[str, Any]:
    """Audit `runs`, which differ only in protection, and write the result into `folder`."""
    _check(runs[0])
    for settings in runs:
        learner_class(settings).check(settings)
    references: dict[str, list[Model]] = {}  # the first run of each kind of dp sets them
    arms: list[dict[str, Any]] = []
    for settings in runs:
        settings = settings.but(output=None, tracking="none")
        log.info("Attacking %s.", _arm_name(settings))
        if settings.dp.name not in references:
            references[settings.dp.name] = _reference_models(settings)
        length = arms[0]["words_per_text"] if arms else None
        arms.append(_attack_one_run(settings, references[settings.dp.name], length))
    shared = {key: arms[0]["run"][key] for key in ("task", "data", "generated", "rows", "clients")}
    result = {"format": 2, "kind": "audit", **shared, "overrides": list(overrides), "arms": arms}
    write_config(runs[0], folder)
    write_json(folder / "result.json", result)
    return result


def _arm_name(settings: Settings) -> str:
    """A run's name in the report."""
    protection = protection_of(settings)
    unmasked = protection.hides_parties and not protection.masked
    return f"{protection}, no secure sum" if unmasked else str(protection)


def _check(settings: Settings) -> None:
    if load_population(settings).clients < 2:
        raise UserError("An audit needs at least two clients, as the secure sum does.")
    if sources.identity(settings) != sources.identity(settings.but(seed=settings.seed + 1)):
        raise UserError(
            f"dataset={settings.dataset} is drawn anew for each seed, so an audit's reference "
            "models would train on unrelated data; choose another."
        )


def _reference_models(settings: Settings) -> list[Model]:
    """Models that an attacker trains on random halves of the data, with as much noise."""
    models = []
    for number in range(1, REFERENCE_MODELS + 1):
        other = settings.but(
            seed=(settings.seed + number) % 2**32, split=_HALF_FOR_TRAINING, secure_sum=False
        )
        models.append(coordinate(LocalGrid(1), other).model)
    return models


def _attack_one_run(
    settings: Settings, references: list[Model], length: int | None
) -> dict[str, Any]:
    """One protection's run and attacks. A network's words are scored up to `length` in a text."""
    population = load_population(settings)
    attacks_class = encoder_of(settings).attacks_class
    differencing = Differencing(population)
    label_reading = LabelReading(population)
    listeners: list[Listener] = [differencing, label_reading]
    by_site = attacks_class or issubclass(learner_class(settings), TreeLearner)
    sites = min(population.clients, MAX_SITES) if by_site else len(grid_for(settings).contexts)
    if attacks_class:
        word_attacks = resolve(attacks_class)(sites)
        listeners.append(word_attacks)
    outcome = coordinate(tapped_grid(sites, listeners), settings)
    model = outcome.model
    length = length or model.spec.agreed.encoder.get("length")
    return {
        "protection": _arm_name(settings),
        "epsilon": settings.dp.epsilon,
        "unit": "row" if population.rows.cases is None else "case",
        "cases_are_clients": population.cases_are_clients,
        "sites": sites if by_site else None,
        "words_per_text": length,
        "run": outcome.result,
        "words": word_attacks.recoveries(model, population, length) if attacks_class else [],
        "differencing": differencing.result(),
        "labels": label_reading.result(model),
        "membership": memberships(model, references, population),
    }
