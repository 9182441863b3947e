"""A model's state as one flat vector, the form in which it is sent, summed and optimised."""

import numpy as np
import torch
from torch import Tensor, nn


class Layout:
    """Where each tensor lies in the float32 vector. Tied weights appear once.

    The first `trainable` entries are the trainable parameters; buffers and frozen ones follow.
    A buffer that holds an infinity, such as a causal mask, cannot be averaged. It is left out,
    and so stays as the model's constructor made it.
    """

    def __init__(self, model: nn.Module) -> None:
        state = model.state_dict(keep_vars=True)
        # Keyed by identity, so that a tied tensor keeps one of its names.
        names = {id(entry): name for name, entry in state.items() if _can_be_averaged(entry)}
        trainable = [name for name in names.values() if state[name].requires_grad]
        others = [name for name in names.values() if not state[name].requires_grad]

        self.spans: dict[str, slice] = {}
        self.size = 0
        for name in trainable + others:
            self.spans[name] = slice(self.size, self.size + state[name].numel())
            self.size += state[name].numel()
        self.trainable = sum(state[name].numel() for name in trainable)

    def tensors(self, model: nn.Module) -> list[Tensor]:
        """The model's own tensors, in the vector's order."""
        state = model.state_dict(keep_vars=True)
        return [state[name] for name in self.spans]

    def flatten(self, model: nn.Module) -> np.ndarray:
        """(size,) a copy of the model's weights."""
        pieces = [tensor.detach().reshape(-1).float() for tensor in self.tensors(model)]
        return torch.cat(pieces).cpu().numpy()

    def load(self, model: nn.Module, weights: np.ndarray) -> None:
        """Copy (size,) weights into the model. Those of integer buffers are rounded."""
        lengths = [span.stop - span.start for span in self.spans.values()]
        pieces = torch.tensor(weights).split(lengths)
        for tensor, piece in zip(self.tensors(model), pieces, strict=True):
            values = piece if tensor.is_floating_point() else piece.round()
            tensor.detach().copy_(values.view_as(tensor))


def _can_be_averaged(entry: object) -> bool:
    return isinstance(entry, Tensor) and (entry.requires_grad or not entry.isinf().any())
