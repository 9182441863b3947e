"""A model's card: what a risk review needs to know of it. Reports show it."""

import json
import platform
import time
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from fl_app.config.data import ROLES, Data
from fl_app.data.columns import column_key
from fl_app.data.splits import Split
from fl_app.folder import write_json
from fl_app.inference.drift import TRAINING_ROWS
from fl_app.inference.evaluation import evaluate
from fl_app.inference.importance import drawn_rows, importance
from fl_app.inference.input_contracts import roles_for
from fl_app.inference.saved_model import Model, ModelSpec
from fl_app.privacy.protection import protection_of
from fl_app.protocol.messages import code_hash
from fl_app.randomness import generator
from fl_app.server.outcome import Outcome
from fl_app.server.summary import facts, intervals_of
from fl_app.targets.class_scores import ClassScores, chance
from fl_app.targets.metrics import Metrics, Scores
from fl_app.tasks.encoders.column_cells import CELL, Kind
from fl_app.tasks.population import MOST_SHOWN, Population, load_population

_PACKAGES = ("fl-app", "flwr", "torch", "numpy", "pandas")


def write_run_card(folder: Path, tested: Outcome, saved: Model) -> None:
    """The card of a run folder. It tells of rows only if the run is local and unprotected."""
    settings, result = tested.settings, tested.result
    protected = protection_of(settings).hides_parties
    population = None
    if settings.runtime == "local" and not protected:
        population = load_population(settings).for_target(tested.model.spec.agreed.target)
    parties = ", ".join(result["sites"] or ()) or f"{result['clients']:,} simulated clients"
    sums = "a secure sum" if result["secure_sum"] else "no secure sum"
    write_card(
        folder,
        tested.model,
        tested.test,
        result["test"] or {},
        population,
        refit=settings.refit,
        intervals=intervals_of(result),
        shared_hash=saved.fingerprint,
        parties=parties,
        data=result["data"],
        data_hash=f"{population.fingerprint:08x}" if population else None,
        privacy=f"{facts(result).get('privacy', 'no differential privacy')}; {sums}",
    )


def write_card(
    folder: Path,
    model: Model,
    test: Scores,
    metrics: Metrics,
    population: Population | None,
    **known: Any,
) -> None:
    """Write card.json beside the saved model.

    `test` and `metrics` are of the test rows. `population` is given where this machine holds the
    rows and may tell of them. `known` has `parties`, `data`, `data_hash` and `privacy` in words,
    `refit`, the shared model's fingerprint as `shared_hash`, and `intervals` for noised metrics.
    Those have no calibration, whose tenths the noise would drown.
    """
    spec = model.spec
    terms = model.task.decision_terms(spec.agreed)
    has_threshold = spec.agreed.target.positive and not terms
    card = {
        "format": 3,
        "written": time.strftime("%Y-%m-%d"),
        "purpose": model.task.purpose() or _purpose(spec),
        "model": _kind(model),
        **known,
        "classes": spec.agreed.classes,
        "columns": _columns(spec),
        "threshold": chance(spec.margin) if has_threshold else None,
        **terms,
        "results": metrics,
        "calibration": [] if known.get("intervals") else _calibration(test),
        "versions": {"python": platform.python_version()} | {p: version(p) for p in _PACKAGES},
        "code_hash": code_hash(),
        "model_hash": ModelSpec.load(folder / "model").checksum,
    }
    if population:
        card |= _from_rows(model, population)
    elif not model.task.has_cases:
        rows = drawn_rows(spec.agreed)
        card["importance"] = importance(model, rows) if rows else {}
    write_json(folder / "card.json", card)


def copy_card_to_refit(tested: Path, folder: Path, shared: Model) -> None:
    """A model that was trained anew on all rows has the results of the one that was tested."""
    card = json.loads((tested / "card.json").read_bytes())
    checksum = ModelSpec.load(folder / "model").checksum
    hashes = {"model_hash": checksum, "shared_hash": shared.fingerprint}
    write_json(folder / "card.json", card | {"refit": True} | hashes)


def with_own_scores(model: Model, population: Population) -> Model:
    """The model, knowing how it scores the test rows and the training rows of this population."""
    training = population.span(Split.TRAIN)
    sample = generator(0, "usual scores").permutation(training)[:TRAINING_ROWS]
    test = evaluate(model, population.rows_of(Split.TEST))
    trained_on = evaluate(model, population.rows.take(sample))
    return model.with_usual_scores(test.scores, trained_on.scores)


def _kind(model: Model) -> str:
    names = [part.spec.model.name or part.spec.model.target for _, part in model.parts]
    if not model.spec.blend:
        return names[0]
    weight = f"{model.spec.blend.share:.0%} of the weight"
    return f"{names[0]} trained here, blended with the shared {names[1]} ({weight})"


def _purpose(spec: ModelSpec) -> str:
    roles, classes = spec.roles, spec.agreed.classes
    if spec.agreed.quantity:
        return f'For each row, it predicts the number "{roles.label}", with an 80% interval.'
    unit = "text" if roles.text else "row"
    if len(classes) == 2:
        return f'For each {unit}, it gives the chance that "{roles.label}" is "{classes[1]}".'
    return f'For each {unit}, it predicts "{roles.label}" among {len(classes):,} classes.'


def _columns(spec: ModelSpec) -> dict[str, str]:
    """What the model reads, with each column's role or kind."""
    kinds = {contract.key: contract.kind for contract in roles_for(spec, spec.roles).contracts}
    used: dict[str, str] = {
        name: kinds.get(column_key(name)) or "mixed" for name in spec.agreed.columns
    }
    used |= dict.fromkeys(spec.roles.texts, "text")
    for role in ("case", "activity", "order", "entity", "counterparty"):
        name = getattr(spec.roles, role)
        if name:
            used.setdefault(name, role)
    return used


def _calibration(test: Scores) -> list[dict[str, float]]:
    """For each tenth of the scale of chances: its rows, their mean chance and their share."""
    if not (isinstance(test, ClassScores) and test.classes == 2):
        return []
    rows, expected, observed = test.calibration()
    return [
        {
            "rows": rows[at],
            "predicted": expected[at] / rows[at],
            "observed": observed[at] / rows[at],
        }
        for at in np.flatnonzero(rows >= 1)
    ]


def _from_rows(model: Model, population: Population) -> dict[str, Any]:
    dataset, test = population.dataset, population.span(Split.TEST)
    by, groups = _groups(population, test)
    results = {
        name: evaluate(model, population.rows.take(numbers)).metrics(model.spec.margin)
        for name, numbers in groups.items()
    }
    return {
        "rows": {split.name.lower(): len(population.span(split)) for split in Split},
        "period": _period(population),
        "left_out": _left_out(dataset.columns, model.spec, dataset.roles),
        "groups": {"by": by, "results": results},
        "importance": importance(model, population.rows.take(test)),
    }


def _groups(population: Population, test: np.ndarray) -> tuple[str, dict[str, np.ndarray]]:
    """The test rows of the largest segments if `data.segment` names some, or else clients."""
    segments = population.rows.segments
    if segments is not None:
        by, names = str(population.dataset.roles.segment), [*segments.categories, "(blank)"]
        owners = segments.codes[test] % len(names)
    elif population.names and len(population.names) > 1:
        by, names, owners = "client", list(population.names), population.owners(test)
    else:
        return "", {}
    sizes = np.bincount(owners, minlength=len(names))
    largest = np.argsort(-sizes, kind="stable")[:MOST_SHOWN]
    return by, {names[place]: test[owners == place] for place in largest if sizes[place]}


def _left_out(names: tuple[str, ...], spec: ModelSpec, roles: Data) -> list[str]:
    """The file's columns that the model does not read, each with any other role that it has."""
    used = set(map(column_key, _columns(spec)))
    role_of = {column_key(getattr(roles, role) or ""): role for role in ROLES}
    return [
        f"{name} ({role_of[column_key(name)]})" if column_key(name) in role_of else name
        for name in names
        if column_key(name) not in used
    ]


def _period(population: Population) -> list[str] | None:
    """The first and the last day, by the rows' times or else by their first column of dates."""
    dataset = population.dataset
    rows, roles = dataset.rows, dataset.roles
    kinds = {contract.key: contract.kind for contract in roles.contracts}
    days = population.task.days(dataset)
    if days is None and kinds.get(column_key(roles.time or "")) == "date":
        days = dataset.times
    if days is None:
        columns = (cells for cells in rows.inputs.values() if cells.dtype == CELL)
        dates = (cells["value"][cells["kind"] == Kind.DATE] for cells in columns)
        days = next((found for found in dates if len(found)), np.empty(0))
    days = days[np.isfinite(days)]
    if not len(days):
        return None
    return [str(np.datetime64(int(day // 1), "D")) for day in (days.min(), days.max())]
