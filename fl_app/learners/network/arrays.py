"""One array interface for two libraries: NumPy on the CPU and PyTorch on a GPU.

Small models spend their time on the cost per call, and NumPy's is a third of PyTorch's. The
training code is written once, against the functions that the two spell alike.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from types import ModuleType
from typing import Any, TypeAlias

import numpy as np
import torch
from threadpoolctl import ThreadpoolController

Array: TypeAlias = Any  # a NumPy array or a tensor

# Work is a batch's rows times the model's weights. Below this much, more threads gain little on an
# idle machine, and on a busy one their waiting for each other makes training ten times slower.
PARALLEL_WORK = 10**9

# glibc hands large freed blocks back to the system, so every round would have to map them again.
# After it has freed one block of this size it keeps such blocks (mallopt(3), M_MMAP_THRESHOLD).
np.empty(30 * 2**20, np.uint8)


def namespace(array: Array) -> ModuleType:
    """`numpy` or `torch`, whichever the array belongs to. Callers name it `xp`."""
    return np if isinstance(array, np.ndarray) else torch


def to_device(values: np.ndarray, device: torch.device) -> Array:
    """The same array for the CPU, and a tensor for a GPU."""
    return values if device.type == "cpu" else torch.tensor(values, device=device)


def to_numpy(array: Array) -> np.ndarray:
    """The array on the CPU, copied only if it is on a GPU."""
    return array if isinstance(array, np.ndarray) else array.cpu().numpy()


def convert(values: np.ndarray, like: Array) -> Array:
    """The values in the library and on the device of `like`."""
    return values if isinstance(like, np.ndarray) else torch.tensor(values, device=like.device)


def empty(like: Array, *shape: int) -> Array:
    """An uninitialised array with the library, type and device of `like`."""
    return namespace(like).empty(shape, dtype=like.dtype, device=like.device)


def zeros(like: Array, *shape: int) -> Array:
    """Zeros with the library, type and device of `like`."""
    return namespace(like).zeros(shape, dtype=like.dtype, device=like.device)


def permuted(array: Array, *axes: int) -> Array:
    """A view with the axes in this order."""
    return array.transpose(axes) if isinstance(array, np.ndarray) else array.permute(axes)


def take(array: Array, indices: np.ndarray, axis: int = 0) -> Array:
    """As `np.take`: a copy in which the shape of `indices` replaces the axis."""
    if isinstance(array, np.ndarray):
        return array.take(indices, axis)
    selected = array.index_select(axis, convert(indices.ravel(), like=array))
    return selected.unflatten(axis, indices.shape)


def add_at(array: Array, indices: np.ndarray, values: Array, axis: int = 0) -> None:
    """Add in place at indices that may repeat. PyTorch does so far faster than NumPy."""
    target = torch.as_tensor(array)
    index = torch.as_tensor(indices, device=target.device)
    target.index_add_(axis, index, torch.as_tensor(values))


def squared_norms(rows: Array) -> Array:
    """From (..., n) to (...)."""
    return namespace(rows).linalg.vecdot(rows, rows)


@contextmanager
def limited_threads(numpy_work: float = 0, torch_work: float = 0) -> Iterator[None]:
    """Use one thread unless the work is large, and let numbers overflow without a warning.

    Each library has threads of its own, which spin while idle and so hold up the other's.
    """
    with ExitStack() as restore, np.errstate(all="ignore"):
        if torch_work < PARALLEL_WORK:
            restore.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(1)
        if numpy_work < PARALLEL_WORK:
            restore.enter_context(_blas().limit(limits=1))
        yield


@cache
def _blas() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")
