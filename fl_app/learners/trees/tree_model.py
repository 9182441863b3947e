"""The trained trees as a module."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fl_app.config.settings import ModelSettings
from fl_app.errors import UserError
from fl_app.learners.trees import loops
from fl_app.learners.trees.forest import FOREST_KEYS, Forest
from fl_app.learners.trees.tree_options import TreeSettings
from fl_app.targets.losses import as_logits, output_count
from fl_app.tasks.encoders.encoder import Encoder
from fl_app.tasks.encoders.exact_bins import ExactBinner
from fl_app.tasks.encoders.table import TableEncoder
from fl_app.tasks.task import Task


class BoostedTrees(nn.Module):
    """Maps (N, features) bins to (N, classes) logits. Its buffers are the arrays of a `Forest`."""

    def __init__(self, features: int, classes: int) -> None:
        super().__init__()
        self.features = features
        self.width = classes
        self.outputs = output_count(classes)
        self.set_forest(Forest.empty(np.zeros(self.outputs)))

    @staticmethod
    def make_encoder(task: Encoder, model: ModelSettings) -> Encoder:
        """Trees read the bins of a table's columns, or those that the task offers."""
        max_bin = TreeSettings.of(model).max_bin
        offered = task.tree_encoder(max_bin) if isinstance(task, Task) else None
        if offered:
            return offered
        if not isinstance(task, TableEncoder) or type(task).encode is not TableEncoder.encode:
            raise UserError("model=trees needs a table, as in task=fraud; choose another model.")
        return ExactBinner(task, max_bin)

    def set_forest(self, forest: Forest) -> None:
        """Replace the trees."""
        forest.check(self.features, self.outputs)
        self.forest = forest
        self.depth = forest.depth()
        self._explainer: Any = None
        for name, array in forest.arrays().items():
            self.register_buffer(name, torch.tensor(array))

    def forward(self, bins: Tensor) -> Tensor:
        return torch.from_numpy(self.logits(bins.cpu().numpy()))

    def logits(self, bins: np.ndarray) -> np.ndarray:
        """As `forward`, for arrays."""
        by_feature = np.ascontiguousarray(bins.T, np.uint8)
        return as_logits(loops.margins_of(self.forest, by_feature, self.depth), self.width)

    def contributions(self, bins: np.ndarray, classes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """TreeSHAP's values (N, features) and bases (N,) for the logit of `classes` (N,).

        With two classes they add up to the log-odds of the class that is asked for.
        """
        from fl_app.learners.trees.shap import Explainer  # Numba takes a second to start

        if self._explainer is None:
            self._explainer = Explainer(self.forest)
        if self.width != 2:
            return self._explainer.contributions(np.asarray(bins), classes)
        values, bases = self._explainer.contributions(np.asarray(bins), np.zeros_like(classes))
        signs = np.where(classes == 0, -1, 1)
        return signs[:, None] * values, signs * bases

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *args: Any) -> None:
        # The buffers must first take the sizes of the stored forest.
        if all(prefix + name in state for name in FOREST_KEYS):
            self.set_forest(Forest.of({name: state[prefix + name].numpy() for name in FOREST_KEYS}))
        super()._load_from_state_dict(state, prefix, *args)
