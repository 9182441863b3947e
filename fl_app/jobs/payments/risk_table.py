"""The federation's daily counts for counterparties with a fraud, as a model stores them."""

import base64
import zlib
from collections.abc import Iterator
from functools import lru_cache
from itertools import compress, cycle
from typing import Any, Self

import numpy as np
from pydantic import Field

from fl_app.config.data import Data, Names
from fl_app.config.fields import Duration, Frozen, seconds
from fl_app.jobs.payments.windows import (
    DAY,
    UNKNOWN,
    DailyCounts,
    Payments,
    export_time,
    first_open_day,
)
from fl_app.tasks.encoders.encoder import Schema

HASH_BITS = 32
_MOST_BYTES = 2**30


class RiskTable(Frozen):
    """Shared risk. Counterparties appear only as `short_hashes`."""

    counterparty: str  # the column's name
    windows: Names
    label_delay: Duration | None
    until: int  # the first day since 1970 whose labels had not all arrived
    packed: str  # `DailyCounts.entries` as a (4, M) array of int64, deflated and in base 64
    # A noised table has fewer bits, begins on some day, and protects a payment with an epsilon.
    bits: int = Field(default=HASH_BITS, ge=1, le=HASH_BITS, exclude_if=lambda b: b == HASH_BITS)
    since: int | None = Field(default=None, exclude_if=lambda since: since is None)
    epsilon: float | None = Field(default=None, exclude_if=lambda epsilon: not epsilon)

    @classmethod
    def of(cls, counts: DailyCounts, until: int, roles: Data) -> Self:
        """The table of these counts."""
        entries = np.stack([column.astype("<i8") for column in counts.entries()])
        steps = np.diff(entries, prepend=0)  # mostly small, so they deflate well
        return cls(
            counterparty=str(roles.counterparty),
            windows=roles.counterparty_windows,
            label_delay=roles.label_delay,
            until=until,
            packed=base64.b64encode(zlib.compress(steps.tobytes())).decode(),
        )

    @classmethod
    def count(cls, payments: Payments, roles: Data) -> Self:
        """The table of payments that are all on one machine."""
        until = first_unsettled_day(export_time(payments.times), roles)
        hashes = short_hashes(payments.counterparties)
        return cls.of(DailyCounts.count(hashes, payments.times, payments.frauds), until, roles)

    @classmethod
    def of_schema(cls, schema: Schema) -> Self | None:
        """The table that a model holds, if it has one."""
        if schema.risk is None:
            return None
        return schema.cached("risk", lambda: cls.model_validate(schema.risk))

    @property
    def stored(self) -> dict[str, Any]:
        """As `Schema.risk` holds it."""
        return self.model_dump(mode="json")

    @property
    def counts(self) -> DailyCounts:
        """The table itself."""
        return _unpacked(self.packed)

    @property
    def names(self) -> tuple[str, ...]:
        """Of the features that the table gives."""
        return tuple(
            f"{self.counterparty}: {what} in {window} at all sites"
            for window in self.windows
            for what in ("frauds", "fraud rate")
        )

    @property
    def end(self) -> str:
        """`until` as a date."""
        return str(np.datetime64(self.until, "D"))

    def columns(
        self, counterparties: np.ndarray, times: np.ndarray
    ) -> Iterator[tuple[str, np.ndarray]]:
        """The features of (N,) payments, by name.

        After the table's end the windows stay at that end, so that a known risk does not fade.
        """
        ends = np.minimum(first_open_day(times, seconds(self.label_delay)), self.until)
        if self.since is not None:  # nothing is known of earlier days
            ends = np.where(ends > self.since, ends, np.nan)
        windows = list(map(seconds, self.windows))
        features = self.counts.features(short_hashes(counterparties, self.bits), ends, windows)
        # The number of payments is no feature: being listed at all may stem from a later fraud.
        wanted = compress(features, cycle([False, True, True]))
        return zip(self.names, wanted, strict=True)

    def days_behind(self, time: float) -> float:
        """How many days of labels the table lacks for a payment at this time."""
        return float(first_open_day(np.array(time), seconds(self.label_delay))) - self.until


def first_unsettled_day(exported: float, roles: Data) -> int:
    """`RiskTable.until` for payments that were exported at this time."""
    return int(first_open_day(np.array(exported + DAY), seconds(roles.label_delay)))


def short_hashes(counterparties: np.ndarray, bits: int = HASH_BITS) -> np.ndarray:
    """The leading bits of uint64 hashes. Only `UNKNOWN` gives `UNKNOWN`."""
    leading = np.maximum(counterparties >> np.uint64(64 - bits), np.uint64(1))
    return np.where(counterparties == UNKNOWN, UNKNOWN, leading)


@lru_cache(maxsize=2)
def _unpacked(packed: str) -> DailyCounts:
    content = zlib.decompressobj().decompress(base64.b64decode(packed), _MOST_BYTES)
    counterparties, days, payments, frauds = np.frombuffer(content, "<i8").reshape(4, -1).cumsum(1)
    return DailyCounts.of(counterparties.astype(np.uint64), days, payments, frauds)
