"""Work on many rows or clients, a block at a time, so that memory does not grow with them."""

import numpy as np


def in_blocks(items: np.ndarray, size: int) -> list[np.ndarray]:
    """Consecutive views of `size` items each, and of at least one. The last may be shorter."""
    size = max(1, size)
    return [items[start : start + size] for start in range(0, len(items), size)]
