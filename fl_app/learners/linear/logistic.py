"""Logistic regression by L-BFGS on summed gradients.

The loss is convex and the server sees all of its gradient, so the model is the one that pooled
rows would give, whoever holds which rows.
"""

from functools import partial

import numpy as np
import torch
from torch import nn

from fl_app.config.fields import Positive
from fl_app.config.settings import Settings
from fl_app.learners.learner import ClassWeight, Learner, Options
from fl_app.learners.linear.gradients import FeatureMoments, Gradient
from fl_app.learners.linear.lbfgs import Search
from fl_app.learners.linear.linear_model import logits
from fl_app.learners.loss import ClassTotals, class_factors
from fl_app.protocol.messages import Plan
from fl_app.protocol.query import Arrays, Sum
from fl_app.protocol.shard import Shard
from fl_app.targets.losses import prior_margins
from fl_app.tasks.task import Task

# Added to each variance. Scaling up rare features, such as most n-grams, would slow L-BFGS down.
_VARIANCE_FLOOR = 0.02


class FitOptions(Options):
    """What the learner minimises. The defaults are in conf/model/."""

    l2: Positive
    class_weight: ClassWeight


class LinearLearner(Learner):
    """Minimises the summed cross-entropy plus `model.l2` / 2 times the squared weights.

    After `init=` the penalty is on the distance from that model, so that it is not forgotten.
    """

    model_keys = ("weights",)
    remedy = "raise model.l2"
    private_learners = dict.fromkeys(
        ("record", "client"), "fl_app.learners.linear.private_linear.PrivateLinearLearner"
    )

    def __init__(self, plan: Plan, task: Task) -> None:
        super().__init__(plan, task)
        self.options = FitOptions.of(self.settings.model)

    @classmethod
    def check(cls, settings: Settings) -> None:
        FitOptions.of(settings.model)

    def start(self, init: nn.Module | None) -> Arrays:
        weights = (init or self.new_module()).state_dict()["weights"].numpy().copy()
        return {"weights": weights, "init": weights} if init else {"weights": weights}

    def round(self, state: Arrays, ask: Sum, number: int) -> Arrays:
        if "point" not in state:
            state = self._first_search_state(state, ask)
        total = ask(Gradient(state["weights"], state["class_factors"]))

        distance = state["weights"].astype(np.float64) - state.get("init", 0)
        distance[-1] = 0  # the bias is free
        loss = total["loss"] + self.options.l2 / 2 * np.vdot(distance, distance)
        gradient = total["gradient"] + self.options.l2 * distance
        precondition = partial(_precondition, state["means"], state["curvatures"])
        search = _search(state).advance(float(loss), gradient, precondition)
        train_loss = np.array(total["loss"] / state["rows"])
        return state | search._asdict() | {"train_loss": train_loss}

    def model(self, state: Arrays) -> nn.Module:
        module = self.new_module()
        module.load_state_dict({"weights": torch.tensor(state["weights"])})
        return module

    def logits(self, state: Arrays, shard: Shard, rows: np.ndarray) -> np.ndarray:
        return logits(shard.examples.inputs[rows], state["weights"], self.schema.target.width)

    def progress(self, state: Arrays) -> dict[str, float | None]:
        if "train_loss" not in state:
            return {}
        clients = sum(self.plan.trainers.values())
        return {"clients": clients, "train_loss": state["train_loss"].item()}

    def converged(self, state: Arrays) -> bool:
        return "point" in state and _search(state).converged

    def _first_search_state(self, state: Arrays, ask: Sum) -> Arrays:
        """Weigh the classes, measure the features, and start from the classes' shares."""
        totals = ask(ClassTotals())
        factors = class_factors(self.options.class_weight, totals, self.schema.classes)
        rows = totals["rows"].sum()

        moments = ask(FeatureMoments())
        means = moments["sums"] / rows
        variances = np.maximum(moments["squares"] / rows - means**2, 0)
        even_share = 1 / max(2, self.schema.target.width)
        bias_curvature = rows * even_share * (1 - even_share)
        curvatures = bias_curvature * (variances + _VARIANCE_FLOOR) + self.options.l2

        weights = state["weights"]
        if "init" not in state:
            weights = weights.copy()
            weights[-1] = prior_margins(factors * totals["weights"])
        measured = {
            "rows": np.array(rows),
            "class_factors": factors,
            "means": means.astype(np.float32),
            "curvatures": np.append(curvatures, bias_curvature).astype(np.float32),
        }
        return state | measured | Search.start(weights)._asdict()


def _search(state: Arrays) -> Search:
    return Search(*(state[name] for name in Search._fields))


def _precondition(means: np.ndarray, curvatures: np.ndarray, gradient: np.ndarray) -> np.ndarray:
    """The step that centred and scaled features would take. Centring them would undo sparsity."""
    step = gradient.copy()
    step[:-1] -= np.outer(means, gradient[-1])
    step /= curvatures[:, None]
    step[-1] -= means @ step[:-1]
    return step
