"""What the server and its nodes say to each other."""

import hashlib
from enum import IntEnum, StrEnum
from functools import cache, cached_property, lru_cache
from pathlib import Path
from typing import Any

from pydantic import Field

from fl_app.config.data import SHARED_ROLES, Data, Tag, tagged
from fl_app.config.fields import Frozen, Positive
from fl_app.config.settings import Settings
from fl_app.data.profiles import Profiles
from fl_app.errors import UserError
from fl_app.privacy.protection import Protection, protection_of
from fl_app.tasks.task import Schema

LONE_RUN = "alone"  # the `Plan.run` of a party that trains by itself
_SERVER_PATHS = ("output", "resume", "init", "public_schema", "connection")


class Ask(StrEnum):
    """Flower's message types."""

    HELLO = "query.hello"  # who are you?
    SUM = "query.sum"  # your part of the sums of these queries
    DELIVER = "query.deliver"  # keep this final model


class Fault(IntEnum):
    """Our error codes, beyond Flower's own."""

    REFUSED = 1001  # asking again would not help
    NO_KEY = 1002  # the node has restarted, or has seen this counter before
    UNAPPROVED = 1003  # the site waits for its owner


class Refusal(UserError):
    """A site's rule stands against the run.

    Its text, or else its `public` wording, goes to the server and must quote no data.
    """


class Hello(Frozen):
    """All that a node tells in the clear.

    A site fills in only the first four fields until it has accepted the run's manifest.
    """

    name: str
    nodes: int | None  # how many nodes a simulation has; None from a site with its own data
    identity: str = ""  # a site's public signing key, in hex
    min_count: int = 1  # the least `task.min_count` that a site accepts without DP
    clients: int = 1
    trainers: int = 1  # the clients that can be sampled
    columns: tuple[str, ...] = ()
    classes: tuple[str, ...] = ()
    roles: Data = Data()
    # The `column_key`s of the identifiers and trends that it does not use.
    left_out: tuple[str, ...] = Field(default=(), exclude_if=lambda keys: not keys)
    profiles: Profiles = Field(default={})
    key: str = ""  # the public masking key, in hex
    signature: str = ""  # of that key and the manifest


class Plan(Frozen):
    """What the parties have settled so far. It comes with every message."""

    settings: Settings
    run: str = Field(pattern=r"^\w[\w-]*$")  # names a folder at each site, and survives a resume
    trainers: dict[str, int] = Field(default={})  # by node; clients are numbered in this order
    folder: str | None = None  # in a simulation, the `Shard.folder` of every node
    peers: dict[str, str] = Field(default={})  # in a deployment, each site's public signing key
    agreed: Schema | None = None
    noise: Positive | None = None  # under DP, the noise's deviation over a query's sensitivity

    @property
    def schema(self) -> Schema:  # type: ignore[override]
        """The schema, once there is one."""
        assert self.agreed
        return self.agreed

    @property
    def protection(self) -> Protection:
        """The run's. A node's own, in `Shard.protection`, also knows the site's entity."""
        return protection_of(self.settings)

    def for_nodes(self) -> str:
        """As JSON, without what concerns the server alone."""
        data = self.settings.data
        if self.settings.runtime == "deployment":
            data = Data(
                **data.model_dump(include={*tagged(Tag.SERVER, Tag.NARROWS), *SHARED_ROLES})
            )
        settings = self.settings.but(data=data, overrides=(), **dict.fromkeys(_SERVER_PATHS))
        folder = None if self.settings.runtime == "deployment" else self.folder
        return self.but(settings=settings, folder=folder).model_dump_json()

    @cached_property
    def digest(self) -> bytes:
        """A hash of a plan that a node has received."""
        return hashlib.sha256(self.model_dump_json().encode()).digest()

    def first_trainer(self, node: str) -> int:
        """The federation-wide number of a node's first client."""
        names = list(self.trainers)
        return sum(self.trainers[name] for name in names[: names.index(node)])

    @property
    def noise_share(self) -> float:
        """The part of the noise's variance that one node adds."""
        return self.protection.noise_share(len(self.trainers))

    def deviation(self, norm: float) -> float:
        """The noise in each entry of the total of a query with this sensitivity; 0 without DP."""
        if self.noise is None:
            return 0.0
        return self.noise * norm * (len(self.trainers) * self.noise_share) ** 0.5


class QueryCall(Frozen):
    """A query as it travels. Its arrays lie beside it in the message, each under a key."""

    target: str  # the class, as module:name
    values: dict[str, Any] = Field(default={})
    arrays: dict[str, str | dict[str, str]] = Field(default={})


class Request(Frozen):
    """What one message asks."""

    queries: tuple[QueryCall, ...] = ()
    names: bool = False  # whether a greeted site should name its common classes
    clients: bool = False  # and, under dp=client, its noised number of clients
    round: int = 0  # for the node's log; 0 outside training
    margin: float = 0.0  # the threshold of a delivered model
    # The run that gets new shared risk.
    renews: str | None = Field(default=None, pattern=r"^\w[\w-]*$")
    roster: tuple[str, ...] = ()  # the public keys of a secure sum
    signatures: tuple[str, ...] = ()  # of each of those keys, by its site
    counter: int = 0  # rises with each sum, so that no mask is used twice


@cache
def code_hash() -> str:
    """Of the package's source, which must be the same on the server and at every site."""
    package = Path(__file__).parents[1]
    digest = hashlib.sha256()
    for path in sorted(package.rglob("*.py")):
        digest.update(f"{path.relative_to(package).as_posix()}\0".encode())
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


@lru_cache(maxsize=1)
def parse_plan(text: str) -> Plan:
    """The same object for the same text, so that what depends on it can be cached."""
    return Plan.model_validate_json(text)
