"""What each setting applies to.

A run points out a setting that does nothing beside the others, and a sweep leaves it out. The
tasks that use a `data.*` setting are declared with it, in data.py, and a model's keys in its file.
"""

from fl_app.config.data import used_by
from fl_app.config.overrides import is_within
from fl_app.config.settings import Settings, is_built_in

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
