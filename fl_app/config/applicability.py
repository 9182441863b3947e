"""Which model a run uses, and which settings apply to its task, model and runtime.

A run points out a setting that does nothing beside the others, and a sweep leaves it out. The
tasks that use a `data.*` setting are declared with it, in data.py, and a model's keys in its file.
"""

import inspect
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from fl_app.config import nested
from fl_app.config.data import used_by
from fl_app.config.loading import (
    chooses_option,
    load_with_hydra_node,
    no_such_setting,
    read_base,
    read_group,
)
from fl_app.config.nested import Values
from fl_app.config.overrides import by_key, is_within, key_of
from fl_app.config.settings import NETWORK_LEARNER, Settings, is_built_in, resolve
from fl_app.errors import UserError

# Giving one of these, or a key below it, selects the task's network unless `model=` is given.
NETWORK_ONLY = (
    "strategy",
    "client",
    "clients_per_round",
    "stragglers",
    "dropouts",
    "attack",
    "dp.sample_rate",
    "task.max_words",
    "task.max_vocabulary",
)

# For each group, the settings that only some of its options use.
_USED_BY = {
    "strategy": {
        "strategy.mu": ["fedprox"],
        "strategy.lr": ["fedavgm", "fedadam", "fedrmsprop", "scaffold"],
        "strategy.momentum": ["fedavgm", "fedadam"],
        "strategy.beta2": ["fedadam", "fedrmsprop"],
        "strategy.tau": ["fedadam", "fedrmsprop"],
        "strategy.bad_share": ["trimmed_mean", "multikrum"],
        "strategy.personal": ["fedper"],
    },
    "partition": {"partition.alpha": ["dirichlet", "quantity", "custom"]},
    "dp": {
        "dp.sample_rate": ["record"],
        "client.batch_size": ["none", "client"],
        "client.steps_per_epoch": ["none", "client"],
        "client.clip": ["none", "client"],
        "task.min_count": ["none"],
    },
}

_SELECT_THE_NETWORK = (*NETWORK_ONLY, "task.scale", "experiment", "model._target_", "model.learner")

_ALWAYS_KNOWN = ("name", "_target_")
_GIVEN_BY_THE_RUN = ("features", "classes")


def why_unused(key: str, settings: Settings) -> str | None:
    """The choice, such as `strategy=fedavg`, that has no use for a setting."""
    section, _, name = key.partition(".")
    if section == "data" and not used_by(name, settings.task.name):
        return f"task={settings.task.name}"
    if not _model_uses(key, settings):
        return f"model={settings.model.name}"
    if section == "strategy" and settings.strategy.target:
        return None  # its constructor decides
    for group, users in _USED_BY.items():
        chosen = getattr(settings, group).name or "iid"  # only a partition may have no name
        if key in users and chosen not in users[key]:
            return f"{group}={chosen}"
    if key in ("attack.kind", "attack.scale") and not settings.attack.share:
        return "attack.share=0"
    if key == "attack.scale" and settings.attack.kind != "scale":
        return f"attack.kind={settings.attack.kind}"
    if section == "dp" and name not in ("", "name") and not settings.dp.on:
        return "dp=none"
    return None


def _model_uses(key: str, settings: Settings) -> bool:
    model = settings.model
    if key.startswith("model."):
        return key.split(".")[1] in model.model_dump()
    if model.is_network or not is_built_in(model.learner):  # a user's learner may use any setting
        return True
    if key == "device":
        return settings.device == "cpu"
    if key == "task.scale":
        return model.name != "trees"
    return not is_within(key, NETWORK_ONLY)


@dataclass(frozen=True)
class ModelChoice:
    """The model of a run. `name` is None where the task's own file defines it."""

    name: str | None
    by_default: bool  # whether nothing that the user gave has asked for it
    files: dict[str, Values]  # the content of every model's file

    @classmethod
    def of(cls, overrides: Sequence[str], config_dir: str | None, earlier: Values | None) -> Self:
        """The user's choice, else that of the `earlier` run, else the task's default.

        A setting that only a network uses turns the task's default into its network.
        """
        given = by_key(overrides)
        files = read_group("model", config_dir)
        options, defaults = _options_and_default_models(overrides, config_dir)
        network = defaults.get("network")
        if options.get("model"):
            return cls(options["model"], by_default=False, files=files)
        if earlier:
            stored = earlier["model"]["name"]
            return cls(stored if stored in files else network, by_default=False, files=files)

        dp = options.get("dp", "none")
        default = defaults.get("plain" if dp == "none" else f"dp_{dp}", network)
        keys = {name: _model_keys(file) for name, file in files.items()}
        network_keys = keys.get(network or "", set()) - keys.get(default or "", set())
        selecting = [*_SELECT_THE_NETWORK, *network_keys]
        in_braces = re.findall(r"(\w+) *:", given.get("model", ""))  # as in `model={hidden:8}`
        typed = [*given, *(f"model.{key}" for key in in_braces)]
        if any(is_within(key, selecting) for key in typed) or "cuda" in given.get("device", ""):
            return cls(network, by_default=False, files=files)
        return cls(default, by_default=True, files=files)

    @property
    def about(self) -> dict[str, Any]:
        """The `about_model` section of the model's file."""
        return self._file.get("about_model", {})

    def applied_to(self, overrides: Sequence[str]) -> list[str]:
        """The overrides that Hydra gets: with the model named, and without other models' keys."""
        if self.name is None:
            return list(overrides)
        foreign = self._foreign_keys
        kept = [o for o in overrides if o.startswith("+") or key_of(o) not in foreign]
        is_named = any(key_of(o) == "model" and chooses_option(o) for o in kept)
        return kept if is_named else [f"model={self.name}", *kept]

    def clear_unused(self, values: Values) -> None:
        """Undo what only networks use, in place, so that it cannot affect another model's run."""
        if self._file.get("model", {}).get("learner", NETWORK_LEARNER) == NETWORK_LEARNER:
            return
        base = read_base()
        for key in NETWORK_ONLY:
            if key.partition(".")[0] != "task":  # a task's own keys have no value there
                nested.put(values, key, nested.get(base, key))
        for key in self._foreign_keys:
            values["model"].pop(key.removeprefix("model."), None)

    def check_suits(self, task: str) -> None:
        """Refuse a model that cannot read the input of a built-in task."""
        if task in read_group("task") and task not in self.about.get("tasks", [task]):
            suited = [
                name
                for name, file in self.files.items()
                if task in file.get("about_model", {}).get("tasks", [])
            ]
            raise UserError(
                f"model={self.name} does not suit task={task}; choose from {', '.join(suited)}."
            )

    @property
    def _file(self) -> Values:
        return self.files.get(self.name or "", {})

    @property
    def _foreign_keys(self) -> set[str]:
        """The `model.*` keys of other models that this one lacks."""
        every = {key for file in self.files.values() for key in _model_keys(file)}
        return every - _model_keys(self._file) - {"model.learner"}


def _model_keys(file: Values) -> set[str]:
    return {f"model.{key}" for key in file.get("model", {})}


def _options_and_default_models(
    overrides: Sequence[str], config_dir: str | None
) -> tuple[dict[str, str], dict[str, Any]]:
    """The option chosen in each group, and the `default_model` section of the task's file."""
    choosing = [override for override in overrides if chooses_option(override)]
    options = {group: option.strip("'\"") for group, option in by_key(choosing).items()}
    if config_dir or "experiment" in options:
        # Such files may choose options themselves, which only a composition shows.
        config = load_with_hydra_node(choosing, config_dir)
        return dict(config.hydra.runtime.choices), dict(config.get("default_model", {}))
    task = read_group("task").get(options.get("task", "fraud"), {})
    return options, task.get("default_model", {})


def refuse_mistyped(values: Values) -> None:
    """Refuse a key that neither conf/ nor the class's constructor knows."""
    _refuse_in("task", values["task"])
    # A learner of the user's own may read any key.
    if is_built_in(str(values["model"].get("learner"))):
        _refuse_in("model", values["model"])


def _refuse_in(section: str, values: Values) -> None:
    known = _declared(section, values)
    if set(values) <= known:
        return  # the usual case, in which nothing is imported
    target = str(values.get("_target_"))
    try:
        component = resolve(target)
    except UserError:
        return  # the class may be installed on the server alone
    if hasattr(component, "make_encoder") and not is_built_in(target):
        return  # that method is handed every key
    known |= set(inspect.signature(component).parameters) - set(_GIVEN_BY_THE_RUN)
    for key in values:
        if key not in known:
            raise no_such_setting(key, known, prefix=f"{section}.")


def _declared(section: str, values: Values) -> set[str]:
    """The keys that conf/ has for this task or model."""
    declared = {*_ALWAYS_KNOWN, *read_base()[section]}
    for file in read_group(section).values():
        own = file[section]
        if own["name"] == values.get("name") or own["_target_"] == values.get("_target_"):
            declared |= set(own)
    return declared
