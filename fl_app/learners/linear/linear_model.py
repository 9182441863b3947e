"""The saved form of the linear models."""

from typing import TypeAlias

import numpy as np
import torch
from scipy import sparse
from torch import Tensor, nn

from fl_app.config.settings import ModelSettings
from fl_app.learners.learner import Options
from fl_app.targets.losses import output_count
from fl_app.tasks.encoders.encoder import Encoder
from fl_app.tasks.task import Task

Matrix: TypeAlias = np.ndarray | sparse.csr_array


def logits(inputs: Matrix, weights: np.ndarray, width: int) -> np.ndarray:
    """(N, width) from inputs (N, features) and the weights of `Linear`."""
    scores = inputs @ weights[:-1] + weights[-1]
    if weights.shape[1] < width:
        return np.hstack([np.zeros_like(scores), scores])
    return scores


class Linear(nn.Module):
    """Logistic regression. `weights` is (features + 1, outputs), with the bias in the last row."""

    def __init__(self, features: int, classes: int) -> None:
        super().__init__()
        self.width = classes
        self.weights = nn.Parameter(torch.zeros(features + 1, output_count(classes)))

    @staticmethod
    def make_encoder(task: Task, model: ModelSettings) -> Encoder:
        """N-grams for texts, and otherwise the task's own features."""
        return task.linear_encoder()

    def forward(self, inputs: Tensor) -> Tensor:
        """(N, classes) logits from dense or sparse inputs (N, features)."""
        scores = inputs @ self.weights[:-1] + self.weights[-1]
        if self.width == 2:
            return nn.functional.pad(scores, (1, 0))
        return scores

    def logits(self, inputs: Matrix) -> np.ndarray:
        """As `forward`, from the encoder's own arrays, which is faster."""
        return logits(inputs, self.weights.detach().numpy(), self.width)

    def contributions(self, inputs: Matrix, classes: np.ndarray) -> tuple[Matrix, np.ndarray]:
        """What each feature (N, features) and the bias (N,) add to the logit of `classes` (N,).

        With two classes they add up to the log-odds of the class that is asked for.
        """
        weights = self.weights.detach().numpy()
        if self.width == 2:
            weights = np.hstack([-weights, weights])
        bias = weights[-1, classes]
        if isinstance(inputs, np.ndarray):
            return inputs * weights[:-1, classes].T, bias
        values = inputs.copy()
        values.data *= weights[inputs.indices, np.repeat(classes, np.diff(inputs.indptr))]
        return values, bias


class PretrainedOptions(Options):
    """Which sentence encoder embeds the texts."""

    encoder: str
    revision: str | None


class PretrainedHead(Linear):
    """Logistic regression on the embeddings of a frozen sentence encoder, which is not saved."""

    @staticmethod
    def make_encoder(task: Task, model: ModelSettings) -> Encoder:
        """The sentence encoder that `model.encoder` names."""
        options = PretrainedOptions.of(model)
        return task.pretrained_encoder(options.encoder, options.revision)
