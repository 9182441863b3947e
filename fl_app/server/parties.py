"""Whom a run asks its queries: a federation, or one party alone."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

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
