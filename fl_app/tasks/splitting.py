"""Which of a dataset's rows train, which validate and which test."""

import numpy as np
import pandas as pd

from fl_app.config.settings import Settings, SplitShares
from fl_app.data.splits import Split, split_by_hash, split_by_time
from fl_app.log import log
from fl_app.tasks.dataset import Dataset
from fl_app.tasks.periods import day_lengths
from fl_app.tasks.trained_rows import trained_before

UNUSED = len(Split)


def split_rows(dataset: Dataset, settings: Settings) -> np.ndarray:
    """(rows,) the `Split` of each row, or `UNUSED`. No model is tested on rows that it knows."""
    parts = _usual_split(dataset, settings)
    if not (settings.split.earlier_rows and settings.split.hold_out):
        return parts
    is_known = trained_before(dataset, settings.split.earlier_rows)
    if not (is_known & _is_held_out(parts)).any():
        return parts
    log.info("Only new rows validate and test, since an earlier run has trained on the others.")
    shares = settings.split
    is_by_time = dataset.times is not None
    if is_by_time and dataset.splits is None and not shares.is_declared and not is_known.all():
        # The new rows are the latest, so they are divided by the usual shares.
        new = 1 - is_known.mean()
        shares = shares.but(validation=shares.validation * new, test=shares.test * new)
        parts = _usual_split(dataset, settings.but(split=shares))
    # By time, a row that trained again might be later than a test row.
    parts[is_known & _is_held_out(parts)] = UNUSED if is_by_time else Split.TRAIN
    return parts


def _is_held_out(parts: np.ndarray) -> np.ndarray:
    return (parts == Split.VALIDATION) | (parts == Split.TEST)


def _usual_split(dataset: Dataset, settings: Settings) -> np.ndarray:
    if dataset.timeline:
        return dataset.timeline.split(dataset, settings)
    return plain_split(dataset, settings)


def plain_split(dataset: Dataset, settings: Settings) -> np.ndarray:
    """(rows,) the `Split` of each row, if no row is left out."""
    if not settings.split.hold_out:
        return np.full(len(dataset.rows), Split.TRAIN, np.uint8)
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

    if shares.is_declared:
        return _by_declared_times(dataset, settings)[chosen]
    if settings.dp.on:  # until the dates are found; by exact shares one row would move others
        return split_by_hash(keys[chosen], shares, settings.seed)
    if not settings.data.group:
        # A row that recurs at a later time is a new observation, and must not drag the old along.
        keys = np.arange(len(keys))
    parts = []
    for file in periods(dataset, settings):
        rows = file.start + np.flatnonzero(chosen[file])
        parts.append(split_by_time(dataset.times[rows], keys[rows], shares))
    return np.concatenate(parts)


def _by_declared_times(dataset: Dataset, settings: Settings) -> np.ndarray:
    """No row depends on another, which suits DP. A group goes where its latest row does."""
    times, split = dataset.times, settings.split
    assert times is not None
    starts = split.starts
    if split.found and not starts:
        times, starts = times / day_lengths(times, dataset.roles), sorted(split.found.starts)
    if settings.data.group and not settings.dp.on:
        times = pd.Series(times).groupby(dataset.rows.keys).transform("max").to_numpy()
    return np.searchsorted(starts, times, side="right").astype(np.uint8)


def periods(dataset: Dataset, settings: Settings) -> list[slice]:
    """The rows that are cut by time together: each file's, if the files are the clients."""
    files_are_clients = not (dataset.roles.client or settings.runtime == "deployment")
    if files_are_clients or dataset.roles.raw:
        return list(dataset.files.values())
    return [slice(0, len(dataset.rows))]
