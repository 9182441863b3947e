"""Large arrays' work on all cores. NumPy and the compiled loops let other threads run."""

import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

MANY_ROWS = 45_000  # with fewer, handing work to a thread costs more than it saves
_MOST_THREADS = 8  # each holds arrays of its own, and all wait for Python between NumPy's calls


def map_in_threads(
    function: Callable[[Item], Result], items: Iterable[Item], rows: int
) -> list[Result]:
    """The function's result for each item, from several threads if the work has many `rows`."""
    if rows < MANY_ROWS or (threads := _thread_count()) == 1:
        return [function(item) for item in items]
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(function, items))


def _thread_count() -> int:
    """Ray and joblib give each of their workers its share of the cores in OMP_NUM_THREADS."""
    given = os.environ.get("OMP_NUM_THREADS", "")
    if given.isdecimal():
        return max(1, int(given))
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, _MOST_THREADS)
