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

# A batch's rows times the model's weights. Below this, more threads gain little on an idle
# machine, and on a busy one their waiting for each other makes training ten times slower.
PARALLEL_WORK = 10**9

# glibc hands large freed blocks back to the system, and every round would fault them in again.
# Once it has freed a block of this size, it keeps twice as much (mallopt(3), M_MMAP_THRESHOLD).
np.empty(30 * 2**20, np.uint8)


def library(array: Array) -> ModuleType:
    return np if isinstance(array, np.ndarray) else torch


def to_device(values: np.ndarray, device: torch.device) -> Array:
    return values if device.type == "cpu" else torch.tensor(values, device=device)


def to_numpy(array: Array) -> np.ndarray:
    return array if isinstance(array, np.ndarray) else array.cpu().numpy()


def beside(like: Array, values: np.ndarray) -> Array:
    """The values in the library and on the device of `like`."""
    return values if isinstance(like, np.ndarray) else torch.tensor(values, device=like.device)


def empty(like: Array, *shape: int) -> Array:
    return library(like).empty(shape, dtype=like.dtype, device=like.device)


def zeros(like: Array, *shape: int) -> Array:
    return library(like).zeros(shape, dtype=like.dtype, device=like.device)


def permuted(array: Array, *axes: int) -> Array:
    return array.transpose(axes) if isinstance(array, np.ndarray) else array.permute(axes)


def take(array: Array, indices: np.ndarray, axis: int = 0) -> Array:
    if isinstance(array, np.ndarray):
        return array.take(indices, axis)
    return array.index_select(axis, beside(array, indices.ravel())).unflatten(axis, indices.shape)


def add_at(array: Array, indices: np.ndarray, values: Array, axis: int = 0) -> Array:
    """Add in place at indices that may repeat. PyTorch does so far faster than NumPy."""
    target, source = torch.as_tensor(array), torch.as_tensor(values)
    index = torch.as_tensor(indices, device=target.device)
    target.index_add_(axis, index, source)
    return array


def squared_norms(rows: Array) -> Array:
    return library(rows).linalg.vecdot(rows, rows)


@contextmanager
def computing(numpy_work: float = 0, torch_work: float = 0) -> Iterator[None]:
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
