"""The payments that a run trains on: who sees each, and which have a label in time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self, cast

import numpy as np
import pandas as pd

from fl_app.config.fields import seconds
from fl_app.config.settings import Settings, SplitShares
from fl_app.data.labels import class_indices
from fl_app.data.repeats import has_seconds
from fl_app.data.splits import Split
from fl_app.errors import UserError
from fl_app.jobs.payments.features import has_history, history_columns, with_history
from fl_app.jobs.payments.windows import DAY, UNKNOWN, Payments, export_time
from fl_app.log import log
from fl_app.tasks.dataset import Dataset
from fl_app.tasks.periods import cutoff_day, day_lengths, end_of
from fl_app.tasks.rows import Rows
from fl_app.tasks.source import SourceFile
from fl_app.tasks.splitting import UNUSED, periods, plain_split
from fl_app.tasks.timeline import Timeline

_DEVIATIONS = 4  # of a count, for a fall to be no chance
_SHORT_STRETCHES = 100


@dataclass(frozen=True, eq=False)
class PaymentTimeline(Timeline):
    """All payments, labelled or not. Once they are dealt, their `owners` are client numbers."""

    payments: Payments
    labelled: np.ndarray  # where each training row stands among the payments

    @classmethod
    def distinct(cls, files: list[SourceFile]) -> list[SourceFile]:
        """A payment that several files have counts in the last, which may have a newer label."""
        roles = files[0].roles
        if not has_history(roles):
            return files
        later, kept = np.zeros(0, np.uint64), []
        for file in reversed(files):
            payments = cast(Self, file.timeline).payments
            identities = payments.identities() + payments.owners
            again = np.isin(identities, later) & has_seconds(payments.times, roles.private)
            is_counted = (payments.entities | payments.counterparties) != UNKNOWN
            places = np.flatnonzero(again & is_counted)
            if len(places):
                log.warning(
                    "%s: %s payments are in a later file too, as in overlapping exports. Each "
                    "counts once.",
                    file.name,
                    f"{len(places):,}",
                )
            kept.append(without_payments(file, places))
            later = np.concatenate([later, identities])
        return kept[::-1]

    @classmethod
    def join(cls, files: Sequence[SourceFile], dataset: Dataset) -> Self:
        parts, places, start = [], [], 0
        for number, file in enumerate(files):
            own = cast(Self, file.timeline).payments
            owners = own.owners + np.uint64(0 if file.roles.client else number)
            parts.append(replace(own, owners=owners))
            places.append(start + file.rows.positions)
            start += len(own)
        roles = dataset.roles
        classes = len(roles.classes or dataset.classes)
        if roles.counterparty and classes > 2 and not roles.positive:
            raise UserError(
                f"data.counterparty counts frauds, but the label has {classes} classes; "
                "map them to two with data.relabel."
            )
        return cls(Payments.join(parts), np.concatenate(places))

    def split(self, dataset: Dataset, settings: Settings) -> np.ndarray:
        if settings.dp.on:
            return _private_split(dataset, settings)
        if not dataset.roles.label_delay:
            return plain_split(dataset, settings)
        if not settings.split.hold_out:  # with splits that are given, no gaps are left between them
            dataset = replace(dataset, splits=plain_split(dataset, settings))
        return _with_label_delay(self, dataset, settings)

    def deal(
        self, dataset: Dataset, owners: np.ndarray, clients: int, cut: bool
    ) -> tuple[Rows, Self]:
        payments = _deal_payments(self.payments, self.labelled, owners, clients, cut)
        if dataset.roles.counterparty and dataset.roles.positive:
            frauds = np.zeros(len(payments), bool)
            places = class_indices(dataset.rows.labels, dataset.roles.classes)
            frauds[self.labelled] = places == 1
            payments = replace(payments, frauds=frauds)
        columns = history_columns(payments, dataset.roles)
        rows = with_history(dataset.rows, payments, columns, self.labelled)
        return rows, replace(self, payments=payments)


def without_payments(file: SourceFile, places: np.ndarray) -> SourceFile:
    """The file without the payments at these positions, as rows and as history."""
    if not len(places):
        return file
    payments = cast(PaymentTimeline, file.timeline).payments.uncounted(places)
    file = file.take(np.flatnonzero(~np.isin(file.rows.positions, places)))
    return replace(file, timeline=PaymentTimeline(payments, file.rows.positions))


def late_labels(dataset: Dataset, settings: Settings) -> Iterator[str]:
    """A warning where the rarer of two classes all but vanishes towards an export's end."""
    timeline = dataset.timeline
    if not isinstance(timeline, PaymentTimeline) or len(dataset.classes) != 2:
        return
    labels = class_indices(dataset.rows.labels, dataset.classes)
    rarer = int(np.bincount(labels, minlength=2).argmin())
    times = timeline.payments.times[timeline.labelled]
    delay = dataset.roles.label_delay
    for period in periods(dataset, settings):
        own = times[period]
        is_settled = own <= export_time(own) - seconds(delay)
        order = np.argsort(own[is_settled], kind="stable")
        fall = _fall_at_the_end((labels[period] == rarer)[is_settled][order])
        if fall:
            remedy = f"raise data.label_delay={delay}" if delay else "set data.label_delay"
            yield (
                f'"{dataset.classes[rarer]}" is {fall[0]:.2%} of the earlier rows but '
                f"{fall[1]:.2%} of the latest, so recent labels look incomplete, which spoils the "
                f"threshold and the test. If labels arrive late, {remedy}."
            )
            return


def _fall_at_the_end(is_rare: np.ndarray) -> tuple[float, float] | None:
    """Of (N,) rows in the order of time: the earlier and the latest rate, if that is clearly less.

    The end must have under half the rate of the quietest earlier stretch of its length.
    """
    if len(is_rare) < _SHORT_STRETCHES:
        return None
    # Frauds come in bursts, so counts vary more than those of independent rows would.
    counts = [part.sum() for part in np.array_split(is_rare, _SHORT_STRETCHES)]
    counts = counts[: _SHORT_STRETCHES * 3 // 5]
    dispersion = max(1.0, np.var(counts) / max(np.mean(counts), 1e-9))
    for stretches in 5, 10, 20:
        parts = np.array_split(is_rare, stretches)
        earlier = [part.sum() for part in parts[: stretches * 3 // 5]]
        usual, latest = np.mean(earlier), parts[-1].sum()
        if 2 * latest < min(earlier) and usual - latest > _DEVIATIONS * np.sqrt(dispersion * usual):
            return usual / len(parts[0]), parts[-1].mean()
    return None


def all_payments(timeline: Timeline | None) -> Payments | None:
    """The payments of a dataset's or a population's timeline, if its rows are payments."""
    return timeline.payments if isinstance(timeline, PaymentTimeline) else None


def _deal_payments(
    payments: Payments, labelled: np.ndarray, owners: np.ndarray, clients: int, cut: bool
) -> Payments:
    """The payments with client numbers as `owners`, given those of the `labelled` ones.

    A payment without a label goes with its client's others or, in a `cut` of ours, its entity's.
    """
    dealt = np.zeros(len(payments), np.int64)
    if clients > 1:
        units, distinct = pd.factorize(payments.entities if cut else payments.owners)
        owner_of_unit = np.full(len(distinct), clients)
        owner_of_unit[units[labelled]] = owners
        dealt = owner_of_unit[units]
        dealt[labelled] = owners
    return replace(payments, owners=dealt.astype(np.uint64))


def _private_split(dataset: Dataset, settings: Settings) -> np.ndarray:
    """Under DP only public dates decide which labels are still to come."""
    parts = plain_split(dataset, settings)
    delay = seconds(dataset.roles.label_delay) / DAY
    if not delay or dataset.times is None:
        return parts
    day = day_lengths(dataset.times, dataset.roles)
    labelled_at = dataset.times + delay * day
    at_arrival = plain_split(replace(dataset, times=labelled_at), settings)
    parts[at_arrival != plain_split(dataset, settings)] = UNUSED
    found, cutoff = settings.split.found, settings.data.cutoff
    end = end_of(cutoff_day(cutoff)) if cutoff else found and found.end
    if end is not None:
        parts[labelled_at / day > end] = UNUSED
    return parts


def _with_label_delay(
    timeline: PaymentTimeline, dataset: Dataset, settings: Settings
) -> np.ndarray:
    """Without the rows whose labels are still to come, at the end or when the next split starts."""
    delay = seconds(dataset.roles.label_delay)
    times = timeline.payments.times[timeline.labelled]
    parts = None
    if dataset.splits is not None or settings.split.is_declared:
        parts = plain_split(dataset, settings)
    if dataset.splits is None and parts is not None:
        for split in (Split.VALIDATION, Split.TEST):
            start = times[parts == split].min(initial=np.inf)
            parts[(times < start) & (times >= start - delay)] = UNUSED
    result = np.full(len(times), UNUSED, np.uint8)
    for period in periods(dataset, settings):
        # The latest payments may have no label, but they still say when the export was made.
        owners = np.unique(timeline.payments.owners[timeline.labelled[period]])
        is_theirs = np.isin(timeline.payments.owners, owners)
        exported = export_time(timeline.payments.times[is_theirs])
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
