"""How clients train, and how their updates become the next weights.

Read fedavg.py first, which has a whole round. base.py lists what a strategy can change in it.
"""

import inspect

from flwr.serverapp.strategy import Strategy as FlowersBaseClass

from fl_app.config.settings import Component, Settings, resolve
from fl_app.errors import UserError
from fl_app.learners.network import flower_records
from fl_app.learners.network.strategies.base import Aggregate, Clients, Replies, Round, Strategy
from fl_app.learners.network.strategies.flower import FlowerStrategy
from fl_app.tasks.task import build

__all__ = ["Aggregate", "Clients", "Replies", "Round", "Strategy", "check", "strategy_for"]

# By the `name` in each file of conf/strategy/.
BUILT_IN = {
    "fedavg": "fedavg.FedAvg",
    "fedprox": "fedavg.FedProx",
    "cyclic": "cyclic.Cyclic",
    "fedavgm": "server_optimizers.FedAvgM",
    "fedadam": "server_optimizers.FedAdam",
    "fedrmsprop": "server_optimizers.FedRMSprop",
    "median": "robust.Median",
    "trimmed_mean": "robust.TrimmedMean",
    "multikrum": "robust.MultiKrum",
    "scaffold": "scaffold.Scaffold",
    "fedper": "fedper.FedPer",
}


def strategy_for(settings: Settings) -> Strategy:
    """A new instance of the strategy that a run's settings name."""
    chosen = settings.strategy
    target = chosen.target or _built_in_class(chosen.name)
    unknown = set(chosen.model_extra or ()) - set(inspect.signature(_callable(target)).parameters)
    if unknown:
        raise UserError(f"strategy={chosen.name} takes no strategy.{min(unknown)}; leave it out.")
    values = chosen.model_dump(exclude={"name"}, exclude_none=True) | (chosen.model_extra or {})
    with flower_records.without_flowers_log():
        built = build(Component.model_validate(values | {"_target_": target}))
    if isinstance(built, FlowersBaseClass):
        return FlowerStrategy(built)
    if not isinstance(built, Strategy):
        raise _not_a_strategy(target)
    return built


def check(strategy: Strategy, settings: Settings) -> None:
    """Refuse what the strategy's declared properties rule out."""
    name = f"strategy={settings.strategy.name}"
    reads_each_update = strategy.sequential or not strategy.summable
    if settings.secure_sum and reads_each_update:
        raise UserError(
            f"{name} needs each client's own update, which the secure sum hides; choose another "
            "strategy or secure_sum=false."
        )
    if strategy.keeps_partial_work:
        return
    if settings.stragglers == 1:
        raise UserError(
            f"{name} drops stragglers' work, so stragglers=1 trains nothing; lower it, or choose "
            "strategy=fedprox."
        )
    if settings.stragglers and settings.secure_sum:
        raise UserError(
            f"{name} drops stragglers, but a secure sum covers every node; choose "
            "strategy=fedprox or secure_sum=false."
        )


def _built_in_class(name: str) -> str:
    if name not in BUILT_IN:
        raise UserError(f"There is no strategy={name}; choose from {', '.join(BUILT_IN)}.")
    return f"{__name__}.{BUILT_IN[name]}"


def _callable(target: str) -> type:
    found = resolve(target)
    if not callable(found):
        raise _not_a_strategy(target)
    return found


def _not_a_strategy(target: str) -> UserError:
    return UserError(
        f"strategy._target_={target} is no subclass of {__name__}.Strategy or of "
        "flwr.serverapp.strategy.Strategy."
    )
