"""A model's state as one flat vector, the form in which it is sent, summed and optimised."""

from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

FINGERPRINT_SAMPLE = 4096  # numbers of each frozen tensor


class Layout:
    """Where each tensor lies in the float32 vector. Tied weights appear once.

    The first `trainable` entries are the trainable parameters, and buffers follow. What is left out
    stays as the model's constructor made it: frozen parameters, unless `with_frozen`, and a buffer
    that cannot be averaged because it holds an infinity, such as a causal mask.
    """

    def __init__(self, model: nn.Module, with_frozen: bool = False) -> None:
        state = model.state_dict(keep_vars=True)
        # Keyed by identity, so that a tied tensor keeps one of its names.
        names = {id(entry): name for name, entry in state.items() if _can_be_averaged(entry)}
        trainable, others, left_out = [], [], []
        for name in names.values():
            if state[name].requires_grad:
                trainable.append(name)
            elif with_frozen or not isinstance(state[name], nn.Parameter):
                others.append(name)
            else:
                left_out.append(name)

        self.spans: dict[str, slice] = {}
        self.shapes = {name: tuple(state[name].shape) for name in trainable + others}
        self.size = 0
        for name in self.shapes:
            self.spans[name] = slice(self.size, self.size + state[name].numel())
            self.size += state[name].numel()
        self.trainable = sum(state[name].numel() for name in trainable)
        # A number for each frozen parameter that is left out, by which two machines compare theirs.
        self.frozen_fingerprint = tuple(_fingerprint(state[name]) for name in left_out)

    @classmethod
    def of_size(cls, model: nn.Module, size: int) -> Self:
        """The layout of a vector of this size, which shows whether it has the frozen parameters."""
        layout = cls(model)
        return layout if layout.size == size else cls(model, with_frozen=True)

    def has_fingerprint(self, other: tuple[float, ...]) -> bool:
        """Whether the frozen parameters are the same, but for another processor's rounding."""
        own = self.frozen_fingerprint
        return len(own) == len(other) and np.allclose(own, other, rtol=0, atol=1e-4)

    def unflatten(self, weights: np.ndarray) -> dict[str, np.ndarray]:
        """Views of (size,) weights, named and shaped as in the model's `state_dict`."""
        return {name: weights[span].reshape(self.shapes[name]) for name, span in self.spans.items()}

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


def _fingerprint(tensor: Tensor) -> float:
    """The tensor's projection on a fixed direction, over its norm. Unlike a hash, it rounds."""
    values = tensor.detach().cpu().reshape(-1)
    sample = values[:: len(values) // FINGERPRINT_SAMPLE + 1].double().numpy()
    direction = np.cos(np.arange(len(sample)))
    return float(sample @ direction / (1 + np.linalg.norm(sample)))
