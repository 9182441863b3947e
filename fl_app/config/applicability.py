"""Settings that do nothing beside the others. A run points them out; a sweep leaves them out."""

from fl_app.config.data import used_by
from fl_app.config.settings import Settings

_USED_BY = {
    "strategy": {
        "strategy.mu": ["fedprox"],
        "strategy.lr": ["fedavgm", "fedadam", "fedrmsprop"],
        "strategy.momentum": ["fedavgm", "fedadam"],
        "strategy.beta2": ["fedadam", "fedrmsprop"],
        "strategy.tau": ["fedadam", "fedrmsprop"],
        "strategy.bad_share": ["trimmed_mean", "multikrum"],
    },
    "partition": {"partition.alpha": ["dirichlet", "quantity"]},
    "dp": {
        "dp.sample_rate": ["record"],
        "client.batch_size": ["none", "client"],
        "client.clip": ["none", "client"],
        "task.min_count": ["none"],
    },
}


def why_unused(key: str, settings: Settings) -> str | None:
    """The choice, such as `strategy=fedavg`, that has no use for a setting."""
    if key.startswith("data.") and not used_by(key.removeprefix("data."), settings.task.name):
        return f"task={settings.task.name}"
    for group, users in _USED_BY.items():
        chosen = getattr(settings, group).name or "iid"
        if chosen not in users.get(key, [chosen]):
            return f"{group}={chosen}"
    if key in ("attack.kind", "attack.scale") and not settings.attack.share:
        return "attack.share=0"
    if key == "attack.scale" and settings.attack.kind != "scale":
        return f"attack.kind={settings.attack.kind}"
    if key.startswith("dp.") and key != "dp.name" and not settings.dp.on:
        return "dp=none"
    return None
