"""A query: a question that every node answers with arrays, of which the server sees the sum."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Protocol

import numpy as np

from fl_app.protocol.messages import Plan
from fl_app.protocol.shard import Shard

Arrays = dict[str, np.ndarray]
Shapes = dict[str, tuple[int, ...]]


class Sensitivity(NamedTuple):
    """How far one protected unit (`Shard.units`) can move a node's answer."""

    norm: float  # the L2 norm over all the answer's arrays together
    rate: float = 1.0  # each unit's chance of being in the secret sample that `compute` draws
    held_out: bool = False  # whether it reads only units that have no training rows


@dataclass(frozen=True, eq=False)
class Query(ABC):
    """A subclass is a dataclass. Its fields travel to the nodes, so each is a JSON value, an
    array or a dict of arrays.

    `compute` returns exact values. The node adds the site's policy, ledger, noise and masks.

    >>> @dataclass(frozen=True, eq=False)
    ... class TrainingRows(Query):
    ...     def shapes(self, plan):
    ...         return {"rows": ()}
    ...
    ...     def compute(self, shard):
    ...         return {"rows": np.array(len(shard.rows(Split.TRAIN)))}
    >>> ask(TrainingRows())["rows"]  # in a learner's round
    """

    # Whether a deployment may go on with the sum over `quorum` of its sites.
    accepts_quorum: ClassVar[bool] = False
    # Whether the answer only informs the user and never shapes the model. Under DP a site then
    # answers with zeros, and a simulation with exact values that lie outside the budget.
    diagnostic: ClassVar[bool] = False
    # Whether a site under DP keeps its noised answer, so that asking again costs nothing.
    remembered: ClassVar[bool] = False
    # Whether it reads training and held-out rows alike, so that both pay for it.
    reads_all_splits: ClassVar[bool] = False
    # Arrays whose rows are passed on one by one, which neither the secure sum nor DP allows.
    unsummed: ClassVar[tuple[str, ...]] = ()

    @abstractmethod
    def shapes(self, plan: Plan) -> Shapes:
        """The shape of each summed array of the answer."""

    @abstractmethod
    def compute(self, shard: Shard) -> Arrays:
        """One node's answer, summed over the clients that it hosts."""

    def sensitivity(self, plan: Plan) -> Sensitivity | None:
        """The bound that `compute` keeps under DP. Without one the query cannot run under DP."""
        return None


@dataclass(frozen=True, eq=False)
class PeriodCounts(Query):
    """Under DP, `counts` (periods, cells) in which each row adds 1 to one cell of its own period.

    Period n starts n times `days` after 1970. The counts get noise for pure `dp.epsilon`, which
    protects a row and no larger unit. A site releases each period once, and keeps it.
    """

    first: int
    periods: int

    days: ClassVar[int]
    cells: ClassVar[int]

    @property
    def numbers(self) -> range:
        """Of the periods that are asked for."""
        return range(self.first, self.first + self.periods)

    @abstractmethod
    def subject(self, shard: Shard) -> str:
        """What is counted. Another subject is another table, and is paid for again."""

    def shapes(self, plan: Plan) -> Shapes:
        return {"counts": (self.periods, self.cells)}


class Sum(Protocol):
    """Asks a query and returns the float64 totals. Each call is one exchange."""

    def __call__(self, query: Query, node: str | None = None) -> Arrays:
        """With `node`, one of `Plan.trainers`, only that node answers."""


class RoundSum(Sum, Protocol):
    """The `Sum` of one round."""

    # The earlier rounds that the run may come back to, such as its best and its checkpoint's.
    kept_rounds: tuple[int, ...]
