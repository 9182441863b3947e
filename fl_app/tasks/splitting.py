"""Which of a dataset's rows train, which validate and which test."""

from dataclasses import replace

import numpy as np
import pandas as pd

from fl_app.config.fields import seconds
from fl_app.config.settings import Settings, SplitShares
from fl_app.data.splits import Split, split_by_hash, split_by_time
from fl_app.errors import UserError
from fl_app.jobs.payments.windows import export_time
from fl_app.log import log
from fl_app.randomness import mix
from fl_app.tasks.dataset import Dataset

UNUSED = len(Split)


def split_rows(dataset: Dataset, settings: Settings) -> np.ndarray:
    """(rows,) the `Split` of each row, or `UNUSED`."""
    if not settings.split.hold_out:
        return _all_training(dataset, settings)
    if settings.dp.on and dataset.roles.entity:
        return _by_entity(dataset, settings)
    if dataset.roles.label_delay and dataset.payments:
        return _with_label_delay(dataset, settings)
    return _plain_split(dataset, settings)


def _all_training(dataset: Dataset, settings: Settings) -> np.ndarray:
    """Every row trains, but for the latest ones, whose labels are still to come."""
    parts = np.full(len(dataset.rows), Split.TRAIN, np.uint8)
    if dataset.roles.label_delay and dataset.payments:
        # With splits that are given, no gaps are left between them.
        is_pending = _with_label_delay(replace(dataset, splits=parts), settings) == UNUSED
        parts[is_pending] = UNUSED
    return parts


def _plain_split(dataset: Dataset, settings: Settings) -> np.ndarray:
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
        return _by_declared_times(dataset.times, keys, settings)[chosen]
    if not settings.data.group:
        # A row that recurs at a later time is a new observation, and must not drag the old along.
        keys = np.arange(len(keys))
    parts = []
    for file in _periods(dataset, settings):
        rows = file.start + np.flatnonzero(chosen[file])
        parts.append(split_by_time(dataset.times[rows], keys[rows], shares))
    return np.concatenate(parts)


def _by_declared_times(times: np.ndarray, keys: np.ndarray, settings: Settings) -> np.ndarray:
    """No row depends on another, which suits DP. A group goes where its latest row does."""
    if settings.data.group and not settings.dp.on:
        times = pd.Series(times).groupby(keys).transform("max").to_numpy()
    return np.searchsorted(settings.split.starts, times, side="right").astype(np.uint8)


def _periods(dataset: Dataset, settings: Settings) -> list[slice]:
    """The rows that are cut by time together: each file's, if the files are the clients."""
    files_are_clients = not (dataset.roles.client or settings.runtime == "deployment")
    if files_are_clients or dataset.roles.raw:
        return list(dataset.files.values())
    return [slice(0, len(dataset.rows))]


def _by_entity(dataset: Dataset, settings: Settings) -> np.ndarray:
    """Under DP an entity stays within one split, with at most `dp.max_rows` of its rows."""
    assert dataset.payments and dataset.labelled is not None
    payments = dataset.payments.take(dataset.labelled)
    parts = split_by_hash(payments.entities, settings.split, settings.seed)
    if dataset.splits is not None or settings.split.is_declared:
        parts[parts != _plain_split(dataset, settings)] = UNUSED
    else:
        log.info("Under dp the split is by entity, not by time; split.test_from adds a date.")
    lots = pd.Series(mix(settings.seed, payments.times.view(np.uint64)))
    ranks = lots.where(parts != UNUSED).groupby(payments.entities).rank(method="first")
    parts[ranks > settings.dp.max_rows] = UNUSED
    return parts


def _with_label_delay(dataset: Dataset, settings: Settings) -> np.ndarray:
    """Without the rows whose labels are still to come, at the end or when the next split starts."""
    assert dataset.payments and dataset.labelled is not None
    delay = seconds(dataset.roles.label_delay)
    times = dataset.payments.times[dataset.labelled]
    parts = None
    if dataset.splits is not None or settings.split.is_declared:
        parts = _plain_split(dataset, settings)
    if dataset.splits is None and parts is not None:
        for split in (Split.VALIDATION, Split.TEST):
            start = times[parts == split].min(initial=np.inf)
            parts[(times < start) & (times >= start - delay)] = UNUSED
    result = np.full(len(times), UNUSED, np.uint8)
    for period in _periods(dataset, settings):
        # The latest payments may have no label, but they still say when the export was made.
        owners = np.unique(dataset.payments.owners[dataset.labelled[period]])
        is_theirs = np.isin(dataset.payments.owners, owners)
        exported = export_time(dataset.payments.times[is_theirs])
        rows = period.start + np.flatnonzero(times[period] <= exported - delay)
        if parts is None:
            result[rows] = _with_gaps(times[rows], settings.split, delay)
        else:
            result[rows] = parts[rows]
    if dataset.roles.group:  # a group stays only in the last split that it reaches
        used = pd.Series(np.where(result == UNUSED, -1, result.astype(np.int64)))
        result[used != used.groupby(dataset.rows.keys).transform("max")] = UNUSED
    if Split.TRAIN not in result:
        raise UserError(
            f"data.label_delay={dataset.roles.label_delay} leaves no training rows: the data must "
            "span more than three times as long."
        )
    log.info(
        "%s rows are left out, as their labels take %s to arrive.",
        f"{np.count_nonzero(result == UNUSED):,}",
        dataset.roles.label_delay,
    )
    return result


def _with_gaps(times: np.ndarray, shares: SplitShares, delay: float) -> np.ndarray:
    """Each split of these (N,) times ends `delay` before the next one starts."""
    parts = np.full(len(times), UNUSED, np.uint8)
    earlier = np.arange(len(times))
    for split, share in ((Split.TEST, shares.test), (Split.VALIDATION, shares.validation)):
        if len(earlier):
            count = min(max(1, round(share * len(times))), len(earlier))
            start = np.partition(times[earlier], -count)[-count]
            parts[earlier[times[earlier] >= start]] = split
            earlier = earlier[times[earlier] < start - delay]
    parts[earlier] = Split.TRAIN
    return parts
