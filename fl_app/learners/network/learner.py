"""The learner of PyTorch networks: clients train locally, and a strategy combines their updates."""

import math
from functools import cached_property

import numpy as np
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from fl_app.config.settings import Settings
from fl_app.errors import UserError
from fl_app.learners.learner import Learner, Sampling
from fl_app.learners.network import schedule
from fl_app.learners.network.local_training import TrainEach, TrainInTurn, TrainSums, trainer_at
from fl_app.learners.network.optimizers import FlatOptimizer
from fl_app.learners.network.private import COUNT_SHARE, ClippedGradients, ClippedUpdates
from fl_app.learners.network.strategies import Strategy, strategy_for
from fl_app.learners.network.weights import Layout
from fl_app.log import log
from fl_app.protocol.query import Arrays, Sum
from fl_app.protocol.shard import Shard

# What one party would try by itself, whatever the federation's settings are.
_USUAL_ALONE = {"optimizer": "adam", "lr": 0.003, "batch_size": 128, "clip": 5.0}
_MIN_STEPS_ALONE = 8  # between two validations; fewer would starve a small party under the cap


class NetworkLearner(Learner):
    """The state has the flat `weights` and the `moments` of the server's optimiser."""

    model_keys = ("weights",)
    remedy = "lower client.lr or strategy.lr"

    @cached_property
    def strategy(self) -> Strategy:
        """How the clients' updates are combined."""
        return strategy_for(self.settings)

    def start(self, init: nn.Module | None) -> Arrays:
        schedule.check(self.settings, self._trainers)
        network = self.new_module() if init is None else init
        if self.settings.dp.on and any(isinstance(m, _BatchNorm) for m in network.modules()):
            raise UserError("BatchNorm mixes rows, which voids dp; use LayerNorm or GroupNorm.")
        nodes = len(self.plan.trainers)
        if self.settings.secure_sum and (self.settings.clients_per_round or nodes) < nodes:
            log.warning("Under the secure sum each of the %s nodes trains every round.", nodes)
        layout = Layout(network)
        moments = self.strategy.first_moments(layout.trainable)
        return {"weights": layout.flatten(network), "moments": moments}

    def round(self, state: Arrays, sum: Sum, number: int) -> Arrays:
        if self.settings.dp.on:
            return self._private_round(state, sum, number)
        totals, update = self._train(state["weights"], sum, number)
        if totals["diverged"]:
            if 2 * totals["diverged"] >= totals["clients"]:
                raise self.diverged(number, "the clients' updates are not finite")
            left_out = totals["diverged"]
            log.warning("Round %s leaves out %.0f updates that are not finite.", number, left_out)
        state = state | {name: totals[name] for name in ("clients", "loss", "weight")}
        return state if update is None else self._stepped(state, update, number)

    def model(self, state: Arrays) -> nn.Module:
        network = self.new_module()
        Layout(network).load(network, state["weights"])
        return network

    def logits(self, state: Arrays, shard: Shard, rows: np.ndarray) -> np.ndarray:
        return trainer_at(shard).logits(state["weights"], shard.examples.inputs, rows)

    def progress(self, state: Arrays) -> dict[str, float | None]:
        if self.settings.dp.on:
            return {}
        loss = float(state["loss"] / state["weight"]) if state["weight"] else None
        return {"clients": float(state["clients"]), "train_loss": loss}

    def sampling(self) -> Sampling:
        settings = self.settings
        if settings.dp.name == "record":
            rate = settings.dp.sample_rate
            return Sampling(math.ceil(settings.client.epochs / rate - 1e-6), rate)
        # Whether a node's only client trained shows in how long the node takes.
        if min(self.plan.trainers.values()) == 1:
            return Sampling()
        return Sampling(1, schedule.cohort_size(settings, self._trainers) / self._trainers)

    @classmethod
    def recipes_alone(cls, settings: Settings, rows: int) -> list[Settings]:
        """`client.*` was chosen for a federation, and must not make a party look weak alone."""
        usual = settings.client.but(**_USUAL_ALONE)
        steps = math.ceil(rows / usual.batch_size)
        usual = usual.but(epochs=math.ceil(_MIN_STEPS_ALONE / steps))
        plain = settings.but(strategy=settings.strategy.but(name="fedavg"))
        return [plain.but(client=usual), plain]

    @property
    def _trainers(self) -> int:
        return sum(self.plan.trainers.values())

    def _train(
        self, weights: np.ndarray, sum: Sum, number: int
    ) -> tuple[Arrays, np.ndarray | None]:
        """The totals of `TrainSums`, and the update to apply if any client has one."""
        if self.strategy.sequential:
            totals: Arrays = {}
            for node in self.plan.trainers:
                handed = (weights + totals.get("update", 0)).astype(np.float32)
                answer = sum(TrainInTurn(handed, number), node)
                totals = {name: totals.get(name, 0) + answer[name] for name in answer}
            return {name: np.asarray(total) for name, total in totals.items()}, totals["update"]
        kind = TrainSums if self.strategy.summable else TrainEach
        totals = sum(kind(weights, number))
        if totals["weight"] <= 0:
            return totals, None
        if self.strategy.summable:
            return totals, totals["update"] / totals["weight"]
        return totals, self.strategy.combine(totals["each"])

    def _stepped(self, state: Arrays, update: np.ndarray, number: int) -> Arrays:
        """The state after the server's step. Buffers, such as BatchNorm's, are simply averaged."""
        trainable = state["moments"].shape[1]
        with np.errstate(all="ignore"):
            change = update.astype(np.float32)
            change[:trainable], moments = self.strategy.step(change[:trainable], state["moments"])
            if self.settings.dp.on:
                change[:trainable] *= taper(number, self.settings.rounds)
                change[trainable:] = 0  # only noise
            weights = state["weights"] + change
        if not np.isfinite(weights).all():
            raise self.diverged(number, "the model's weights are not finite")
        return state | {"weights": weights, "moments": moments}

    def _private_round(self, state: Arrays, sum: Sum, number: int) -> Arrays:
        steps, rate = self.sampling()
        weights = state["weights"]
        if self.settings.dp.name == "client":
            total = sum(ClippedUpdates(weights, rate))["update"]
            return self._stepped(state, total / (rate * self._trainers), number)

        # DP-SGD over the whole federation, with one exchange for each step.
        trainable = state["moments"].shape[1]
        current = weights.copy()
        optimizer = FlatOptimizer(current[:trainable], self.settings.client)
        counted = state.get("counted", np.zeros(2))  # the sampled units, and the steps so far
        for _ in range(steps):
            query = ClippedGradients(current.copy(), rate)
            answer = sum(query)
            scale = COUNT_SHARE * self.settings.dp.clip
            counted = counted + np.array([answer["count"] / scale, 1])
            # A batch size that the noise could have faked would make the step far too large.
            doubt = self.plan.deviation(query.sensitivity(self.plan).norm) / scale
            batch_size = max(counted[0] / counted[1], doubt / math.sqrt(counted[1]))
            gradient = answer["gradient"] / batch_size
            gradient += self.strategy.proximal * (current - weights)
            optimizer.step(gradient[:trainable].astype(np.float32))
        return self._stepped(state | {"counted": counted}, current - weights, number)


def taper(number: int, rounds: int) -> float:
    """The last round is the model, so steps shrink over the second half and the noise evens out."""
    return min(1.0, 2 * (rounds - number + 1) / rounds)
