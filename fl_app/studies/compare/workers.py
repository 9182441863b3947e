"""A comparison's jobs, on all cores. Light to import, as every worker starts here."""

import atexit
import gc
import logging
import warnings
from collections.abc import Iterator, Sequence
from pkgutil import resolve_name
from typing import Any

import joblib

from fl_app.log import log


def side_by_side(jobs: Sequence[tuple[str, Any]], here: bool) -> Iterator[Any]:
    """What each "module:function" returns for its argument, in no set order."""
    workers = 1 if here else min(joblib.cpu_count(), len(jobs))
    # joblib replaces a worker that has grown by 300 MB. That loses no job, so it is no news.
    warnings.filterwarnings("ignore", "A worker stopped while some jobs")
    parallel = joblib.Parallel(
        workers, return_as="generator_unordered", batch_size=1, initializer=_start
    )
    return parallel(joblib.delayed(_work)(*job) for job in jobs)


def _start() -> None:
    """Collecting what PyTorch's import makes would cost each worker two seconds."""
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)


def _work(name: str, argument: Any) -> Any:
    level = log.level
    log.setLevel(logging.ERROR)  # the remarks on the data have been made once already
    try:
        return resolve_name(name)(argument)
    finally:
        log.setLevel(level)
