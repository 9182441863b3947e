"""Gradient boosting with one exchange a round."""

import numpy as np
from torch import nn

from fl_app.config.settings import Settings
from fl_app.data.columns import column_key, find_column
from fl_app.errors import UserError
from fl_app.learners.learner import Learner
from fl_app.learners.loss import ClassTotals, class_factors
from fl_app.learners.trees.forest import FOREST_KEYS, Forest
from fl_app.learners.trees.grower import Grower, OpenNodes
from fl_app.learners.trees.histograms import Histograms, draw_features, merge_bins
from fl_app.learners.trees.margins import margins_at
from fl_app.learners.trees.tree_model import BoostedTrees
from fl_app.learners.trees.tree_options import TreeSettings
from fl_app.protocol.messages import LONE_RUN, Plan
from fl_app.protocol.query import Arrays, Sum
from fl_app.protocol.shard import Shard
from fl_app.randomness import generator
from fl_app.targets.losses import as_logits, prior_margins
from fl_app.tasks.encoders.bins import features_of
from fl_app.tasks.encoders.column_cells import Kind
from fl_app.tasks.encoders.encoder import Schema
from fl_app.tasks.task import Task

# The rate starts low, which suits small or noisy data, and rises for data that has more to give.
_FIRST_RATE_SHARE = 0.1
_RISING_ROUNDS = 135
_SAMPLED_ROWS = 200_000  # a round sums at most about so many, unless `subsample` says otherwise


class TreeLearner(Learner):
    """The state is a forest, its open nodes, and a few totals of the training rows."""

    model_keys = FOREST_KEYS
    remedy = "lower model.learning_rate"
    private_learners = dict.fromkeys(
        ("record", "client"), "fl_app.learners.trees.private_trees.PrivateTreeLearner"
    )

    def __init__(self, plan: Plan, task: Task) -> None:
        super().__init__(plan, task)
        self.trees = TreeSettings.of(self.settings.model)

    @classmethod
    def check(cls, settings: Settings) -> None:
        TreeSettings.of(settings.model)

    def start(self, init: nn.Module | None) -> Arrays:
        module = self.new_module() if init is None else init
        if not isinstance(module, BoostedTrees):
            raise UserError("model=trees can only continue from a run that trained trees.")
        return module.forest.arrays() | OpenNodes.root(module.forest).arrays()

    def round(self, state: Arrays, ask: Sum, number: int) -> Arrays:
        if self.plan.run != LONE_RUN:  # at one party, a column may well be constant or blank
            _check_constraints(self.trees, self.schema)
        directions = _monotone_directions(self.trees, self.task, self.schema)
        if "factors" not in state:
            state = state | self._first_totals(state, ask)
        query = self._query(state, number)
        answer = ask(query)
        ordered = np.array([feature.ordered for feature in features_of(self.schema)])
        grower = Grower(self.trees, ordered, directions, self._learning_rate(number))
        histograms = query.by_block(answer["histograms"])
        forest, nodes = grower.grow(Forest.of(state), OpenNodes.of(state), histograms)
        totals = {"error": answer["error"], "loss": answer["loss"]}
        return state | forest.arrays() | nodes.arrays() | totals

    def model(self, state: Arrays) -> nn.Module:
        module = self.new_module()
        assert isinstance(module, BoostedTrees)
        module.set_forest(Forest.of(state))
        return module

    def logits(self, state: Arrays, shard: Shard, rows: np.ndarray) -> np.ndarray:
        return as_logits(margins_at(shard, rows, Forest.of(state)).values, self.schema.target.width)

    def progress(self, state: Arrays) -> dict[str, float | None]:
        if "loss" not in state:
            return {}
        return {"train_loss": state["loss"].item() / state["rows"].item()}

    def _first_totals(self, state: Arrays, ask: Sum) -> Arrays:
        """What is asked once. A new forest starts at the classes' shares."""
        totals = ask(ClassTotals())
        factors = class_factors(self.trees.class_weight, totals, self.schema.classes)
        weights = factors * totals["weights"]
        found = {
            "factors": factors,
            "rows": totals["rows"].sum(keepdims=True),
            "error": np.array([weights @ (1 - weights / weights.sum())]),
        }
        if not len(Forest.of(state)):
            found["bias"] = Forest.empty(prior_margins(weights)).bias
        return found

    def _query(self, state: Arrays, number: int) -> Histograms:
        forest, nodes = Forest.of(state), OpenNodes.of(state)
        features = features_of(self.schema)
        random = generator(self.settings.seed, "histograms", number)
        uses = draw_features(nodes.tree, len(features), self.trees.feature_fraction, random)
        return Histograms(
            number=number,
            forest=forest.arrays(),
            nodes=nodes.node,
            trees=nodes.tree,
            uses=uses,
            merged=merge_bins(features, int(uses[0].sum()) * forest.outputs, random),
            factors=state["factors"],
            certain_from=self._certain_from(state),
        )

    def _certain_from(self, state: Arrays) -> float:
        """See `Histograms`. Zero means that every row counts."""
        rows = state["rows"].item()
        wanted = _SAMPLED_ROWS if self.trees.subsample is None else self.trees.subsample * rows
        return state["error"].item() / wanted if wanted < rows else 0.0

    def _learning_rate(self, number: int) -> float:
        remaining = max(0.0, 1 - number / _RISING_ROUNDS)
        rate = self.trees.learning_rate * _FIRST_RATE_SHARE**remaining
        # All growing trees step at once, and together they would overshoot beyond this.
        return min(rate, 2 / self.trees.max_depth)


def _check_constraints(settings: TreeSettings, schema: Schema) -> None:
    for name in settings.monotone_constraints or {}:
        if len(schema.classes) > 2:
            raise UserError("model.monotone_constraints needs labels of two classes.")
        find_column(schema.columns, name, "model.monotone_constraints", "the model's input")
        if not _number_features(schema, name):
            raise UserError(f'model.monotone_constraints: "{name}" holds no numbers.')


def _monotone_directions(settings: TreeSettings, task: Task, schema: Schema) -> np.ndarray:
    """(features,): the monotone constraint on each."""
    directions = np.zeros(len(features_of(schema)), np.int64)
    for name, direction in (settings.monotone_constraints or {}).items():
        for column in name, *task.derived_columns(name, schema):
            directions[_number_features(schema, column)] = direction
    return directions


def _number_features(schema: Schema, column: str) -> list[int]:
    """The places of the features that read a column's numbers."""
    key = column_key(column)
    columns = [place for place, name in enumerate(schema.columns) if column_key(name) == key]
    return [
        place
        for place, feature in enumerate(features_of(schema))
        if feature.kind == Kind.NUMBER and feature.column in columns
    ]
