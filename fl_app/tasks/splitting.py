"""Which of a dataset's rows train, which validate and which test."""

import numpy as np

from fl_app.config.settings import Settings, SplitShares
from fl_app.data.splits import Split, split_by_hash, split_by_time
from fl_app.tasks.dataset import Dataset


def split_rows(dataset: Dataset, settings: Settings) -> np.ndarray:
    """(rows,) the `Split` of each row."""
    if dataset.splits is None:
        return _by_shares(dataset, np.ones(len(dataset.rows), bool), settings.split, settings)

    # Many published sets have no validation rows, so some training rows take that part.
    # Under DP this always happens, since one row must not decide where the others go.
    parts = dataset.splits.copy()
    if settings.dp.on or Split.VALIDATION not in parts:
        training = parts == Split.TRAIN
        parts[training] = _by_shares(dataset, training, settings.split.but(test=0.0), settings)
    return parts


def _by_shares(
    dataset: Dataset, chosen: np.ndarray, shares: SplitShares, settings: Settings
) -> np.ndarray:
    """The `Split` of each row that the (rows,) mask `chosen` selects."""
    keys = dataset.rows.keys
    if dataset.times is None:
        return split_by_hash(keys[chosen], shares, settings.seed)

    if not settings.data.group:
        # A row that recurs at a later time is a new observation, and must not drag the old along.
        keys = np.arange(len(keys))
    parts = []
    for file in dataset.files:
        rows = file.start + np.flatnonzero(chosen[file])
        parts.append(split_by_time(dataset.times[rows], keys[rows], shares))
    return np.concatenate(parts)
