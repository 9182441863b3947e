"""The built-in models. Each maps a batch of rows to (rows, classes) logits."""

import torch
from torch import Tensor, nn

from fl_app.errors import UserError

ACTIVATIONS = {"relu": nn.ReLU, "silu": nn.SiLU, "none": nn.Identity}
POOLINGS = ("max", "last")


class MLP(nn.Module):
    """A multilayer perceptron; with `hidden=0`, multinomial logistic regression."""

    def __init__(
        self,
        features: int,
        classes: int,
        hidden: int,
        dropout: float,
        layers: int = 1,
        activation: str = "relu",
    ) -> None:
        super().__init__()
        if activation not in ACTIVATIONS:
            raise UserError(
                f"model.activation must be one of {', '.join(ACTIVATIONS)}, not {activation!r}"
            )
        depth = layers if hidden else 0
        widths = [features] + [hidden] * depth
        self.hidden = nn.ModuleList(nn.Linear(width, hidden) for width in widths[:-1])
        self.activation = ACTIVATIONS[activation]()
        self.dropout = nn.Dropout(dropout)
        self.output = nn.Linear(widths[-1], classes)

    def forward(self, rows: Tensor) -> Tensor:
        """From (rows, features) to (rows, classes)."""
        for layer in self.hidden:
            rows = self.activation(layer(rows))
            rows = self.dropout(rows)
        return self.output(rows)


class TextGRU(nn.Module):
    """A GRU (Cho et al., 2014) over word embeddings, pooled over each text's real tokens.

    Texts are padded on the right with id 0, and the amount of padding does not matter.
    """

    def __init__(
        self,
        features: int,
        classes: int,
        hidden: int,
        dropout: float,
        embedding: int,
        pooling: str = "max",
    ) -> None:
        super().__init__()
        if pooling not in POOLINGS:
            raise UserError(f"model.pooling must be one of {', '.join(POOLINGS)}, not {pooling!r}")
        if min(hidden, embedding) < 1:
            raise UserError("the text model needs model.hidden and model.embedding of at least 1")
        self.pooling = pooling
        self.embedding = nn.Embedding(features, embedding, padding_idx=0)
        self.gru = nn.GRU(embedding, hidden, batch_first=True)
        self.dropout = nn.Dropout(dropout)
        self.output = nn.Linear(hidden, classes)
        with torch.no_grad():
            # At unit scale a rare word's random start would outweigh what it learns.
            self.embedding.weight *= 0.1

    def forward(self, ids: Tensor) -> Tensor:
        """From word ids (rows, length) to (rows, classes)."""
        lengths = (ids != 0).sum(1)
        ids = ids[:, : int(lengths.max())]
        states, _ = self.gru(self.embedding(ids))  # (rows, length, hidden)
        if self.pooling == "max":
            padding = (ids == 0)[..., None]
            pooled = states.masked_fill(padding, -torch.inf).amax(1)
        else:
            rows = torch.arange(len(ids), device=ids.device)
            pooled = states[rows, lengths - 1]
        return self.output(self.dropout(pooled))
