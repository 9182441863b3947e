"""Train under each protection, and attack what every observer saw."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fl_app.config.settings import Settings, SplitShares
from fl_app.data import sources
from fl_app.errors import UserError
from fl_app.folder import write_config, write_json
from fl_app.inference.model import Model
from fl_app.log import log
from fl_app.runtimes.local import MAX_SITES, grid_for
from fl_app.server.run import coordinate
from fl_app.studies.audit.members import memberships
from fl_app.studies.audit.words import Wiretap, recoveries
from fl_app.tasks.population import load_population
from fl_app.tasks.spam import Spam

REFERENCES = 4  # models without DP, and as many with it
_HALF = SplitShares(validation=0.1, test=0.4)


def run(runs: Sequence[Settings], folder: Path, overrides: Sequence[str]) -> dict[str, Any]:
    """`runs` differ only in protection. The first of each kind of dp sets its references."""
    if load_population(runs[0]).clients < 2:
        raise UserError("An audit needs at least two clients, as the secure sum does.")
    if sources.identity(runs[0]) != sources.identity(runs[0].but(seed=runs[0].seed + 1)):
        raise UserError(
            f"dataset={runs[0].dataset} is drawn anew for each seed, so an audit's reference "
            "models would train on unrelated data; choose another."
        )
    references: dict[str, list[Model]] = {}
    arms: list[dict[str, Any]] = []
    for settings in (settings.but(output=None, tracking="none") for settings in runs):
        log.info("Attacking %s.", protection(settings))
        if settings.dp.name not in references:
            references[settings.dp.name] = _references(settings)
        length = arms[0]["words_per_text"] if arms else None
        arms.append(_arm(settings, references[settings.dp.name], length))
    shared = {key: arms[0]["run"][key] for key in ("task", "data", "generated", "rows", "clients")}
    result = {"format": 1, "kind": "audit", **shared, "overrides": list(overrides), "arms": arms}
    write_config(runs[0], folder)
    write_json(folder / "result.json", result)
    return result


def protection(settings: Settings) -> str:
    if not settings.dp.on:
        return "secure sum" if settings.secure_sum else "no protection"
    masked = " and secure sum" if settings.secure_sum else ""
    return f"dp={settings.dp.name} at epsilon {settings.dp.epsilon:g}{masked}"


def _references(settings: Settings) -> list[Model]:
    models = []
    for number in range(1, REFERENCES + 1):
        other = settings.but(seed=(settings.seed + number) % 2**32, split=_HALF, secure_sum=False)
        models.append(coordinate(grid_for(other), other).model)
    return models


def _arm(settings: Settings, references: list[Model], length: int | None) -> dict[str, Any]:
    """Word attacks are scored on each text's first `length` words; by default on those read."""
    population = load_population(settings)
    sites = min(population.clients, MAX_SITES)
    tap = Wiretap(sites) if isinstance(population.task, Spam) else None
    outcome = coordinate(tap.grid if tap else grid_for(settings), settings)
    length = length or (outcome.model.spec.agreed.encoder["length"] if tap else None)
    return {
        "protection": protection(settings),
        "epsilon": settings.dp.epsilon,
        "unit": "row" if population.rows.cases is None else "case",
        "cases_are_clients": population.cases_are_clients,
        "sites": sites if tap else None,
        "words_per_text": length,
        "run": outcome.result,
        "words": recoveries(tap, outcome.model, population, length) if tap and length else [],
        "membership": memberships(outcome.model, references, population),
    }
