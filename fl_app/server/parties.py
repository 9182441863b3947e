"""Whom a run asks its queries: a federation, or one party alone."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from fl_app.privacy.accounting import Release
from fl_app.protocol.messages import Plan
from fl_app.protocol.query import Arrays, Query


class SpentAttempt(Exception):
    """A noised sum failed. It has been charged, so only the caller can decide to repeat it."""


class Parties(ABC):
    """The schema agreement and the round loop know no more of the nodes than this."""

    plan: Plan
    # So far, the array bytes that a client on a node of its own has received and sent.
    traffic: np.ndarray

    @property
    def weighted(self) -> bool:
        """Whether any party's rows may have a `data.weight`."""
        return True

    @abstractmethod
    def announce(self, plan: Plan) -> None:
        """Let this plan hold from now on."""

    @abstractmethod
    def ask(
        self, queries: Sequence[Query], node: str | None = None, round: int = 0
    ) -> list[Arrays]:
        """The totals of each query, in one exchange. With `node`, only that one answers."""

    def total(self, query: Query, node: str | None = None) -> Arrays:
        """As `ask`, for a single query."""
        return self.ask([query], node)[0]


class Survey:
    """Asks for counts over the rows of all splits, and keeps track of what they cost under DP."""

    def __init__(self, parties: Parties, share: float, queries: int) -> None:
        """So many queries together would spend this `share` of epsilon, if they stood alone."""
        self.noise = parties.plan.protection.multiplier(share, queries)
        self._parties = parties
        self._asked = 0
        parties.announce(parties.plan.but(noise=self.noise))

    @property
    def spent(self) -> list[Release]:
        """So far, with any attempt that has failed."""
        if not self.noise:
            return []
        return self._parties.plan.protection.on_all_splits(Release(self.noise, times=self._asked))

    def deviation(self, norm: float = 1.0) -> float:
        """The noise in each count, where a unit adds this norm."""
        return self._parties.plan.deviation(norm)

    def floor(self, norm: float) -> float:
        """The count that the noise could reach by itself, where a unit adds this norm."""
        return self._parties.plan.protection.floor(self.deviation(norm))

    def count(self, query: Query) -> np.ndarray:
        """The query's summed `counts`."""
        self._asked += 1
        return self._parties.total(query)["counts"]
