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
        names = {id(tensor): name for name, tensor in state.items() if _is_shared(tensor)}
        self.spans: dict[str, slice] = {}
        self.size = self.trainable = 0
        for name in sorted(names.values(), key=lambda name: not state[name].requires_grad):
            self.spans[name] = slice(self.size, self.size + state[name].numel())
            self.size = self.spans[name].stop
            if state[name].requires_grad:
                self.trainable = self.size

    def tensors(self, model: nn.Module) -> list[Tensor]:
        """The model's own tensors, in the vector's order."""
        state = model.state_dict(keep_vars=True)
        return [state[name] for name in self.spans]

    def flatten(self, model: nn.Module) -> np.ndarray:
        pieces = [tensor.detach().reshape(-1).float() for tensor in self.tensors(model)]
        return torch.cat(pieces).cpu().numpy()

    def load(self, model: nn.Module, weights: np.ndarray) -> None:
        pieces = torch.tensor(weights).split([s.stop - s.start for s in self.spans.values()])
        for tensor, piece in zip(self.tensors(model), pieces, strict=True):
            values = piece if tensor.is_floating_point() else piece.round()
            tensor.detach().copy_(values.view_as(tensor))


def _is_shared(entry: object) -> bool:
    return isinstance(entry, Tensor) and (entry.requires_grad or not entry.isinf().any())
