"""How a run protects its parties: not at all, by the secure sum, or by differential privacy (DP).

Learners, queries and the server are handed one of these objects, and leave to it the unit that is
protected, the clipping, the noise, and what may be inferred from the rows.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Protocol, Self, TypeVar

import numpy as np

from fl_app.config.data import Data
from fl_app.config.settings import Dp, Settings
from fl_app.log import log
from fl_app.privacy import accounting
from fl_app.privacy.accounting import Noise, Release
from fl_app.privacy.noise import bounded_histogram, clip_factors


class Adaptable(Protocol):
    """Something that works in another way when sums are noised, such as an encoder."""

    def under_dp(self) -> Self:
        """What takes its place."""


class Membership(Protocol):
    """What rows belong to. Each method maps (N,) row numbers to (N,) integers."""

    def owners(self, rows: np.ndarray) -> np.ndarray:
        """Each row's client."""

    def keys(self, rows: np.ndarray) -> np.ndarray:
        """Each row's key, which with `data.entity` is its entity's."""

    def cases(self, rows: np.ndarray) -> np.ndarray:
        """Each row's case. Outside an event log each row is a case of its own."""


A = TypeVar("A", bound=Adaptable)

_GREETING_SHARE = 0.2  # of epsilon, if it stood alone; beside training it adds 3% to the noise
# Under dp=client, the deviations of noise by which the clients could move a weight over a run.
_CLEAR_OF_NOISE = 50


@dataclass(frozen=True)
class Protection:
    """No protection: the server reads each node's exact sums. The subclasses add to this.

    A query counts in the same words under any protection:

        rows = shard.rows(Split.TRAIN)
        counts = shard.protection.histogram(cells, shard.units(rows), size)
    """

    # Whether the nodes mask their answers, so that the server sees only the total.
    masked: bool = False

    # Whether sums are exact. They are then free to repeat, and anything may be inferred from them.
    exact: ClassVar[bool] = True
    # Whether the other sites can go on when one has left. An exact total would betray its part.
    survives_departures: ClassVar[bool] = False
    # Whether a unit lies inside a client. No unit may then move another to a different client.
    within_clients: ClassVar[bool] = False
    # Whether a unit is either trained on or held out, so that each side has the whole budget.
    in_one_split: ClassVar[bool] = True
    # Whether a unit is a single row, outside an event log.
    is_one_row: ClassVar[bool] = True
    # What a user can do if no input is common enough to learn from.
    remedy: ClassVar[str] = "more rows or a lower task.min_count"

    def __str__(self) -> str:
        return "no protection"

    @property
    def hides_parties(self) -> bool:
        """Whether only totals over all nodes may be told, and nothing of one client or site."""
        return False

    @property
    def clip(self) -> float:
        """The largest L2 norm of what one unit adds to a sum of training."""
        return math.inf

    def clip_factors(self, norms: np.ndarray) -> np.ndarray:
        """What shortens contributions of these norms to at most `clip`."""
        return np.ones_like(norms)

    def adapt(self, part: A) -> A:
        """The encoder, or other part, that does this one's work under this protection."""
        return part

    def units(self, membership: Membership, rows: np.ndarray) -> np.ndarray:
        """(N,) the number of each row's unit. Within a split, a unit's rows lie together."""
        return rows

    def in_unit_order(self, rows: np.ndarray, keys: np.ndarray) -> np.ndarray:
        """The (N,) numbers of a file's rows, with each unit's together. `keys` are of all rows."""
        return rows

    def trainers(self, clients: np.ndarray, training_rows: np.ndarray) -> np.ndarray:
        """Those of the (C,) clients that can be sampled, given their (C,) numbers of rows."""
        return clients[training_rows > 0]

    def divides_site(self, data: Data) -> bool:
        """Whether the clients that a site's data names stay apart, or the site is one client."""
        return True

    def histogram(
        self, cells: np.ndarray, units: np.ndarray, size: int, norm: float = 1.0
    ) -> np.ndarray:
        """(size,) counts of (N,) or (N, k) cells, of which -1 is none.

        Under DP the rows of each of the (N,) units add an L2 norm of at most `norm`.
        """
        return np.bincount(cells[cells >= 0], minlength=size)

    def multiplier(self, share: float, times: int = 1) -> float | None:
        """The noise at which so many sums alone would spend this share of epsilon, if any."""
        return None

    def noise_share(self, nodes: int) -> float:
        """The part of the noise's variance that one node adds.

        Under the secure sum the others' shares add up to the whole, even for a curious site.
        """
        return 1 / (nodes - 1) if self.masked else 1.0

    def min_count(self, configured: int) -> int:
        """The fewest rows that a value needs to be named, given `task.min_count`."""
        return configured

    def floor(self, deviation: float) -> float:
        """The count that noise of this deviation could reach by itself."""
        return 0.0

    def warn_of_noise(self) -> None:
        """Say that the budget is too small for this much data."""
        log.warning("The noise drowns this data; a useful model takes %s.", self.remedy)

    def check_signal(self, noise: Noise, clients: int, rounds: int) -> None:
        """Warn if the units are known to be too few to stand out from the noise of training."""

    def affords(self, releases: Sequence[Release]) -> bool:
        """Whether the run's budget pays for all of these."""
        return True

    def on_all_splits(self, release: Release) -> list[Release]:
        """The cost of sums that read training and held-out rows alike."""
        return [release, release._replace(held_out=True)] if self.within_clients else [release]

    def greeting_release(self) -> Release | None:
        """The cost of telling a site's number of clients, if that number must be noised."""
        return None

    def scoring_release(self, spent: tuple[Release, ...]) -> Release | None:
        """The cost of one noised sum over the validation and test rows."""
        return None

    def training_noise(
        self, spent: tuple[Release, ...], rate: float, steps: int, rounds: int
    ) -> Noise | None:
        """The noise of rounds of `steps` sums each, from what `spent` leaves of the budget."""
        return None


@dataclass(frozen=True)
class SecureSum(Protection):
    """The server reads exact totals, but no single node's part of them."""

    masked: bool = True

    def __str__(self) -> str:
        return "secure sum"

    @property
    def hides_parties(self) -> bool:
        return True


@dataclass(frozen=True, kw_only=True)
class DifferentialPrivacy(Protection, ABC):
    """Every sum is noised, so that it hardly matters whether any one unit is in the data."""

    dp: Dp

    exact = False
    survives_departures = True
    remedy = "more rows, a larger dp.epsilon or, for many small clients, dp=client"

    unit: ClassVar[str]  # as result.json names it
    # Of epsilon, for the final scores, where one unit has both training and held-out rows.
    scoring_share: ClassVar[float] = 0.2

    def __str__(self) -> str:
        return f"dp={self.dp.name} at epsilon {self.epsilon:g}"

    @property
    def hides_parties(self) -> bool:
        return True

    @property
    def epsilon(self) -> float:
        """The budget of the run."""
        assert self.dp.epsilon
        return self.dp.epsilon

    @property
    def clip(self) -> float:
        return self.dp.clip

    def clip_factors(self, norms: np.ndarray) -> np.ndarray:
        return clip_factors(norms, self.clip)

    def adapt(self, part: A) -> A:
        return part.under_dp()

    @abstractmethod
    def units(self, membership: Membership, rows: np.ndarray) -> np.ndarray: ...

    def trainers(self, clients: np.ndarray, training_rows: np.ndarray) -> np.ndarray:
        return clients  # who has training rows stays secret

    def histogram(
        self, cells: np.ndarray, units: np.ndarray, size: int, norm: float = 1.0
    ) -> np.ndarray:
        return bounded_histogram(cells, units, size, norm)

    def multiplier(self, share: float, times: int = 1) -> float:
        return accounting.multiplier_for(self.epsilon * share, self.dp.delta, times)

    def min_count(self, configured: int) -> int:
        return 0  # `floor` takes its place

    def floor(self, deviation: float) -> float:
        return self.dp.floor * deviation

    def affords(self, releases: Sequence[Release]) -> bool:
        return accounting.epsilon(releases, self.dp.delta) <= self.epsilon

    def scoring_release(self, spent: tuple[Release, ...]) -> Release:
        if self.in_one_split:
            return Release(accounting.held_out_multiplier(self.dp, spent), held_out=True)
        return Release(self.multiplier(self.scoring_share))

    def training_noise(
        self, spent: tuple[Release, ...], rate: float, steps: int, rounds: int
    ) -> Noise:
        return accounting.training_noise(self.dp, spent, rate, steps, rounds)


class RecordPrivacy(DifferentialPrivacy):
    """DP for a row, or in an event log for a case."""

    unit = "record"
    within_clients = True

    def units(self, membership: Membership, rows: np.ndarray) -> np.ndarray:
        return membership.cases(rows)

    def divides_site(self, data: Data) -> bool:
        return False


class EntityPrivacy(RecordPrivacy):
    """DP for all the rows of one `data.entity`, such as a card."""

    unit = "entity"
    is_one_row = False
    in_one_split = False  # the split is by time
    scoring_share = 0.3

    def units(self, membership: Membership, rows: np.ndarray) -> np.ndarray:
        return np.unique(membership.keys(rows), return_inverse=True)[1]

    def in_unit_order(self, rows: np.ndarray, keys: np.ndarray) -> np.ndarray:
        return rows[np.argsort(keys[rows], kind="stable")]


class ClientPrivacy(DifferentialPrivacy):
    """DP for all the rows of one client."""

    unit = "client"
    is_one_row = False
    in_one_split = False
    remedy = "hundreds of clients, a larger dp.epsilon or dp=record"

    def units(self, membership: Membership, rows: np.ndarray) -> np.ndarray:
        return membership.owners(rows)

    def divides_site(self, data: Data) -> bool:
        return bool(data.client)  # its files are not its clients

    def check_signal(self, noise: Noise, clients: int, rounds: int) -> None:
        if noise.rate * clients * math.sqrt(rounds) < _CLEAR_OF_NOISE * noise.multiplier:
            self.warn_of_noise()

    def greeting_release(self) -> Release:
        return Release(self.multiplier(_GREETING_SHARE))


def protection_of(settings: Settings, roles: Data | None = None) -> Protection:
    """The protection of a run. `roles` are a party's own, which may name an entity."""
    dp, masked = settings.dp, bool(settings.secure_sum)
    if dp.name == "none":
        return SecureSum() if masked else Protection()
    if dp.name == "client":
        return ClientPrivacy(masked, dp=dp)
    has_entity = (roles or settings.data).entity
    return EntityPrivacy(masked, dp=dp) if has_entity else RecordPrivacy(masked, dp=dp)
