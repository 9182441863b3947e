"""Less work for Python's garbage collector."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_NEW_OBJECTS = 1_000_000  # between two collections; Python's own number is 700


@contextmanager
def collecting_seldom() -> Iterator[None]:
    """Python would spend a third of PyTorch's import on searching it for garbage."""
    thresholds = gc.get_threshold()
    gc.set_threshold(_NEW_OBJECTS)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
