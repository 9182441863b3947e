"""One array interface for two libraries: NumPy on the CPU and PyTorch on a GPU.

Small models spend their time on the cost per call, and NumPy's is a third of PyTorch's. The
training code is written once, against the functions that the two spell alike.
"""

from types import ModuleType
from typing import Any, TypeAlias

import numpy as np
import torch

Array: TypeAlias = Any  # a NumPy array or a tensor


def library(array: Array) -> ModuleType:
    return np if isinstance(array, np.ndarray) else torch


def empty(like: Array, *shape: int) -> Array:
    return library(like).empty(shape, dtype=like.dtype, device=like.device)


def zeros(like: Array, *shape: int) -> Array:
    return library(like).zeros(shape, dtype=like.dtype, device=like.device)


def beside(like: Array, values: np.ndarray) -> Array:
    """The values in the library and on the device of `like`."""
    return library(like).asarray(values, device=like.device)


def to_numpy(array: Array) -> np.ndarray:
    return array if isinstance(array, np.ndarray) else array.cpu().numpy()


def squared_norms(rows: Array) -> Array:
    return library(rows).linalg.vecdot(rows, rows)
