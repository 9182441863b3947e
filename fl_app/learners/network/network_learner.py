"""The learner of PyTorch networks: clients train locally, and a strategy combines their updates."""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
from torch import nn

from fl_app.config.settings import Client, Settings
from fl_app.errors import UserError
from fl_app.learners.learner import Learner
from fl_app.learners.network import schedule, strategies
from fl_app.learners.network.client_half import STRATEGY_PREFIX
from fl_app.learners.network.mods import find_mods
from fl_app.learners.network.network_scoring import personal_logits, personal_weights, shared_logits
from fl_app.learners.network.plain import find_loss
from fl_app.learners.network.strategies import Aggregate, Replies, Round, Strategy, strategy_for
from fl_app.learners.network.strategies.cyclic import TrainInTurn, in_turn
from fl_app.learners.network.strategies.fedavg import TrainCohort, weighted_mean
from fl_app.learners.network.strategies.robust import TrainEach, each_update
from fl_app.learners.network.weights import Layout
from fl_app.log import log
from fl_app.privacy.protection import protection_of
from fl_app.protocol.query import Arrays, RoundSum
from fl_app.protocol.shard import Shard

# What one party would try by itself, whatever the federation's settings are.
_USUAL_ALONE = Client(optimizer="adam", lr=0.003, batch_size=128, epochs=1, clip=5.0)
_MIN_STEPS_ALONE = 8  # between two validations; fewer would starve a small party under the cap


class NetworkLearner(Learner):
    """Runs the round of strategies/fedavg.py, with the hooks of the run's `Strategy`.

    The state has the flat `weights`, the `round` that they are from, and the strategy's own.
    """

    remedy = "lower client.lr or strategy.lr"
    private_learners: ClassVar = {
        "record": "fl_app.learners.network.private_rounds.DpSgdLearner",
        "client": "fl_app.learners.network.private_rounds.DpFedAvgLearner",
    }

    @cached_property
    def strategy(self) -> Strategy:
        """How the clients train, and how their updates are combined."""
        return strategy_for(self.settings)

    @property
    def model_keys(self) -> tuple[str, ...]:  # type: ignore[override]
        """A personal model also needs its client's state from the same round."""
        return ("weights", "round") if self.is_personal else ("weights",)

    @property
    def is_personal(self) -> bool:
        return self.strategy.is_personal

    @classmethod
    def check(cls, settings: Settings) -> None:
        if settings.data.weight and protection_of(settings).exact:  # else own models take it
            raise UserError("A network takes no data.weight; use model=trees or model=linear.")
        strategies.check(strategy_for(settings), settings)
        find_loss(settings.client.loss)
        find_mods(settings.client.mods)

    def start(self, init: nn.Module | None) -> Arrays:
        schedule.check(self.settings, self._trainers)
        network = self._untrained if init is None else init
        nodes = len(self.plan.trainers)
        if self.protection.masked and (self.settings.clients_per_round or nodes) < nodes:
            log.warning("Under the secure sum each of the %s nodes trains every round.", nodes)

        layout = Layout(network)
        if not layout.trainable:
            raise UserError(f"{self.settings.model.target} has no weights that can be trained.")
        # Frozen weights travel only if a node could not make the same from the seed.
        if layout.frozen_fingerprint:
            from_seed = Layout(self.new_module()).frozen_fingerprint
            layout = Layout(network, with_frozen=from_seed != layout.frozen_fingerprint)
        state = {"weights": layout.flatten(network), "round": np.array(0)}
        return state | _prefixed(STRATEGY_PREFIX, self.strategy.first_state(layout))

    def round(self, state: Arrays, ask: RoundSum, number: int) -> Arrays:
        weights = state["weights"]
        clients = schedule.cohort_size(self.settings, self._trainers)
        round = Round(number, self._layout(weights), weights, clients)
        strategy_state = _without_prefix(STRATEGY_PREFIX, state)
        broadcast = self.strategy.broadcast(round, strategy_state)

        aggregate, statistics = self._collect(round, broadcast, ask, state)
        if aggregate:
            weights, strategy_state = self._step(round, strategy_state, aggregate)
        state = {"weights": weights, "round": np.array(number), **statistics}
        return state | _prefixed(STRATEGY_PREFIX, strategy_state)

    def model(self, state: Arrays) -> nn.Module:
        network = self.new_module()
        Layout.of_size(network, len(state["weights"])).load(network, state["weights"])
        return network

    def logits(self, state: Arrays, shard: Shard, rows: np.ndarray) -> np.ndarray:
        weights = state["weights"]
        if self.is_personal:
            return personal_logits(shard, weights, int(state["round"]), rows)
        return shared_logits(shard, weights, rows)

    def personal_models(
        self, state: Arrays, shard: Shard, clients: Sequence[int]
    ) -> Iterator[nn.Module]:
        round = int(state["round"])
        for own in personal_weights(shard, state["weights"], round, np.array(clients)):
            yield self.model({"weights": own})

    def progress(self, state: Arrays) -> dict[str, float | None]:
        loss = float(state["loss"] / state["weight"]) if state["weight"] else None
        return {"clients": float(state["clients"]), "train_loss": loss}

    @classmethod
    def recipes_alone(cls, settings: Settings, rows: int) -> list[Settings]:
        """`client.*` was chosen for a federation, and must not make a party look weak alone."""
        steps = math.ceil(rows / _USUAL_ALONE.batch_size)
        usual = _USUAL_ALONE.but(epochs=math.ceil(_MIN_STEPS_ALONE / steps))
        whole_epochs = settings.client.but(steps_per_epoch=None)
        return [settings.but(client=usual), settings.but(client=whole_epochs)]

    @property
    def _trainers(self) -> int:
        return sum(self.plan.trainers.values())

    @cached_property
    def _untrained(self) -> nn.Module:
        return self.new_module()

    @cached_property
    def _layouts(self) -> dict[int, Layout]:
        return {}

    def _layout(self, weights: np.ndarray) -> Layout:
        size = len(weights)
        if size not in self._layouts:
            self._layouts[size] = Layout.of_size(self._untrained, size)
        return self._layouts[size]

    def _collect(
        self, round: Round, broadcast: Arrays, ask: RoundSum, state: Arrays
    ) -> tuple[Aggregate | None, Arrays]:
        """The clients' combined update, if any counts, and what else the next state holds."""
        totals, replies = self._train(round, broadcast, ask)
        self._check_divergence(totals, round.number)
        statistics = {name: totals[name] for name in ("clients", "loss", "weight")}
        rows = float(totals["weight"])
        if rows <= 0:
            return None, statistics
        aggregate = Aggregate(
            update=totals["update"].astype(np.float32),
            rows=rows,
            share=rows / float(totals["held"]),
            loss=float(totals["loss"]) / rows,
            sums=_without_prefix(STRATEGY_PREFIX, totals),
            replies=replies,
        )
        return aggregate, statistics

    def _applied(self, round: Round, change: np.ndarray) -> np.ndarray:
        """The part of the strategy's change that the weights take."""
        return change

    def _train(
        self, round: Round, broadcast: Arrays, ask: RoundSum
    ) -> tuple[Arrays, Replies | None]:
        """The totals of a `TrainingQuery`, and each client's reply if the strategy reads them."""
        strategy = self.strategy
        fields: dict[str, Any] = {
            "weights": round.weights,
            "frozen": round.layout.frozen_fingerprint,
            "round": round.number,
            "broadcast": broadcast,
            "sums": strategy.sums(round.layout),
            "kept_rounds": ask.kept_rounds if strategy.has_client_state else None,
        }
        if strategy.sequential:
            return in_turn(ask, TrainInTurn(**fields), self.plan.trainers), None
        if not strategy.summable:
            return each_update(ask, TrainEach(**fields))
        return weighted_mean(ask, TrainCohort(**fields)), None

    def _check_divergence(self, totals: Arrays, number: int) -> None:
        diverged = totals["diverged"]
        if diverged and 2 * diverged >= totals["clients"]:
            raise self.diverged(number, "the clients' updates are not finite")
        if diverged:
            log.warning("Round %s leaves out %.0f updates that are not finite.", number, diverged)

    def _step(self, round: Round, state: Arrays, aggregate: Aggregate) -> tuple[np.ndarray, Arrays]:
        """The next weights, and the strategy's next state."""
        with np.errstate(all="ignore"):
            change, state = self.strategy.step(round, state, aggregate)
            change = np.array(change, np.float32)
            if change.shape != round.weights.shape:
                raise UserError(
                    f"The strategy's step must give a change of shape {round.weights.shape}, "
                    f"but gave {change.shape}."
                )
            weights = round.weights + self._applied(round, change)
        if not np.isfinite(weights).all():
            raise self.diverged(round.number, "the model's weights are not finite")
        return weights, state


def _prefixed(prefix: str, arrays: Arrays) -> Arrays:
    return {prefix + name: np.asarray(array) for name, array in arrays.items()}


def _without_prefix(prefix: str, arrays: Arrays) -> Arrays:
    """Only those arrays whose names have the prefix."""
    return {name.removeprefix(prefix): arrays[name] for name in arrays if name.startswith(prefix)}
