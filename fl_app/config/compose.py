"""From what the user types to `Settings`."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from fl_app.config import nested
from fl_app.config.applicability import ModelChoice, refuse_mistyped, why_unused
from fl_app.config.earlier import inherit_model, inherit_schema, resumed
from fl_app.config.loading import load, read_base, read_group
from fl_app.config.nested import Values
from fl_app.config.overrides import (
    PATHS,
    by_key,
    command_line,
    is_within,
    key_of,
    split_off_literals,
)
from fl_app.config.settings import Settings, is_built_in, read_config, validate
from fl_app.errors import UserError
from fl_app.log import log

# The settings whose defaults depend on the model.
_MODEL_DEFAULTS = ("model", "client", "strategy", "rounds", "patience", "clients_per_round", "dp")
_FOR_OWN_MODELS = ("data.weight", "data.counterparty", "model.class_weight", "patience")
# The time and traffic of trees grow with the classes.
_DEFAULT_TREES_CLASSES = 20
MOST_TREES_CLASSES = 100


def compose(
    overrides: Sequence[str],
    config_dir: str | None = None,
    *,
    base: Path | None = Path(),
    sweep: bool = False,
) -> Settings:
    """The settings of one run. Relative paths start at `base`, or are refused without one.

    In a `sweep`, settings that do nothing at this point are expected and pass in silence.

    >>> compose(["task=spam", "strategy=fedprox", "client.epochs=3"]).client.epochs
    3
    """
    for_hydra, literals = split_off_literals(overrides)
    typed = by_key(for_hydra)
    _refuse_typed_names(typed)
    for key in PATHS:
        if literals.get(key):
            literals[key] = _absolute(key, literals[key], base)
    if literals.get("data.path") and typed.get("dataset", "demo") != "demo":
        raise UserError("Give dataset or data.path, not both.")

    folder = literals.get("resume") or literals.get("init") or literals.get("public_schema")
    earlier = read_config(Path(folder)) if folder else None
    for_hydra = _with_implied_task(for_hydra, literals, earlier)
    if not literals.get("resume"):
        for_hydra = _with_implied_dp(for_hydra)
    model = ModelChoice.of(for_hydra, config_dir, earlier)
    values = _composed_values(model, for_hydra, literals, config_dir)
    encoder = values["model"].get("encoder")  # a name on Hugging Face, or a folder
    if base and isinstance(encoder, str) and (base / encoder).is_dir():
        values["model"]["encoder"] = _absolute("model.encoder", encoder, base)
    values["overrides"] = command_line(overrides, config_dir)
    if sweep and "dp" in typed and values["dp"]["name"] == "none":
        values["dp"]["epsilon"] = None  # it is meant for the sweep's other points

    given = [*typed, *literals]
    if earlier and literals.get("resume"):
        values = resumed(earlier, values, given)
    elif earlier and literals.get("init"):
        inherit_model(earlier, values, given, model.about.get("free_on_init", ["dropout"]))
    elif earlier:
        inherit_schema(earlier, values, given)

    settings = validate(values)
    if not sweep:
        filled = [key for key, value in literals.items() if value]
        _warn_of_unused([*typed, *filled], settings)
    return settings


def for_classes(settings: Settings, classes: int) -> Settings:
    """The settings once the classes are known. Too many turn the default trees into a network."""
    if settings.model.name != "trees" or classes <= _DEFAULT_TREES_CLASSES:
        return settings
    tuned = any(is_within(key_of(override), ["model"]) for override in settings.overrides)
    if settings.model_by_default and not (tuned or settings.data.weight):
        log.info("With %s classes the default is model=mlp.", classes)
        return _with_model(settings, "mlp")
    if classes > MOST_TREES_CLASSES:
        raise UserError(
            f"model=trees takes up to {MOST_TREES_CLASSES} classes, not {classes}; use model=mlp."
        )
    return settings


def task_of_roles(text: str | None, activity: str | None) -> str | None:
    """The task that a text column or an activity column implies."""
    if text:
        return "spam"
    if activity:
        return "journey"
    return None


def _with_model(settings: Settings, name: str) -> Settings:
    """The same run with `model=<name>` and that model's training defaults.

    What the user gave for `rounds`, `patience` and `dp.*` stays.
    """
    kept = [o for o in settings.overrides if is_within(key_of(o), ["rounds", "patience", "dp"])]
    if settings.dp.on:
        kept += [f"dp={settings.dp.name}", f"dp.epsilon={settings.dp.epsilon}"]
    if settings.task.name in read_group("task"):
        kept.append(f"task={settings.task.name}")
    other = compose([*kept, f"model={name}"], sweep=True)
    return settings.but(**{key: getattr(other, key) for key in _MODEL_DEFAULTS})


def _absolute(key: str, text: str, base: Path | None) -> str:
    path = Path(text).expanduser()
    if base is not None:
        return str((base / path).absolute())
    if not path.is_absolute():
        raise UserError(
            f"{key}={text} is a relative path, which would be looked for in the SuperLink's "
            "folder; give the absolute path."
        )
    return str(path)


def _refuse_typed_names(typed: dict[str, str]) -> None:
    """A group's `name` only records the choice. Set alone, it would lack that choice's defaults."""
    for group in ("model", "strategy", "partition", "dp"):
        name = typed.get(f"{group}.name")
        if name:
            raise UserError(f"Write {group}={name} in place of {group}.name={name}.")


def _with_implied_task(
    overrides: list[str], literals: dict[str, Any], earlier: Values | None
) -> list[str]:
    """Unless the user does, an earlier run, a role, an XES file or a data set names the task."""
    typed = by_key(overrides)
    if "task" in typed:
        return overrides
    if earlier:
        task = earlier["task"]["name"]
    else:
        task = task_of_roles(literals.get("data.text"), literals.get("data.activity"))
    if not task and str(literals.get("data.path")).lower().endswith((".xes", ".xes.gz")):
        task = "journey"
    if not task and "dataset" in typed:
        task = read_group("dataset").get(typed["dataset"], {}).get("suits")
    return [f"task={task}", *overrides] if task else overrides


def _with_implied_dp(overrides: list[str]) -> list[str]:
    """A deployment protects each record unless the user chooses otherwise."""
    typed = by_key(overrides)
    if typed.get("runtime") != "deployment" or "dp" in typed:
        return overrides
    return ["dp=record", *overrides]


def _composed_values(
    model: ModelChoice, overrides: list[str], literals: dict[str, Any], config_dir: str | None
) -> Values:
    """What the files and the command line say together."""
    overrides = model.applied_to(overrides)
    values = load(overrides, config_dir)
    task = values["task"].get("name")
    suits = values.pop("suits", task)
    if literals.get("data.path") and values["dataset"] != "demo":
        # The user's file replaces an experiment's data set, and with it the column names.
        values["dataset"] = "demo"
        values["data"] = load([*overrides, "dataset=demo"], config_dir)["data"]
    elif suits != task:
        raise UserError(f"dataset={values['dataset']} is for task={suits}.")

    model.check_suits(task)
    model.clear_unused(values)
    values["model_by_default"] = model.by_default
    for section in ("default_model", "about_model"):  # these describe files, and are no settings
        values.pop(section, None)
    for key, value in literals.items():
        nested.put(values, key, value)
    typed = by_key(overrides)
    if task == "journey":
        _settle_journey(values, typed)
    _leave_defaults_to_own_strategy(values["strategy"], typed)
    refuse_mistyped(values)
    return values


def _leave_defaults_to_own_strategy(strategy: Values, typed: Collection[str]) -> None:
    """The defaults in conf/ suit our strategies, not a class that the command line names."""
    if strategy["_target_"] and "strategy._target_" in typed:
        for key in read_base()["strategy"]:
            if f"strategy.{key}" not in typed:
                strategy[key] = None


def _settle_journey(values: Values, typed: dict[str, str]) -> None:
    """A label or an activity to reach implies the question."""
    task = values["task"]
    if (values["data"]["label"] or task.get("outcome")) and "task.predict" not in typed:
        task["predict"] = "outcome"
    if task.get("inputs") == "sequence" and is_built_in(str(values["model"]["_target_"])):
        raise UserError("task.inputs=sequence is for a model of your own, named in model._target_.")


def _warn_of_unused(keys: list[str], settings: Settings) -> None:
    for key in keys:
        choice = why_unused(key, settings)
        if choice:
            log.warning("%s does not use %s.", choice, key)
        elif settings.dp.on and key in _FOR_OWN_MODELS and nested.get(settings.model_dump(), key):
            log.warning("Under dp the shared model does not use %s; each site's own does.", key)
