"""What the server and its nodes say to each other."""

import hashlib
from enum import IntEnum, StrEnum
from functools import cache, lru_cache
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from pydantic import Field

from fl_app.config.settings import Data, Frozen, Settings
from fl_app.data.splits import Split
from fl_app.errors import UserError
from fl_app.privacy.accounting import Noise
from fl_app.tasks.task import Schema


class Ask(StrEnum):
    """Flower message types. Every answer but that to HELLO is a part of a sum."""

    HELLO = "query.hello"
    CENSUS = "query.census"
    COUNT = "query.count"
    TRAIN = "train"
    EVALUATE = "evaluate"


class Fault(IntEnum):
    """Our error codes, beyond Flower's own."""

    REFUSED = 1001  # asking again would not help
    NO_KEY = 1002  # the node has restarted, or has seen this counter before


class Refusal(UserError):
    """A site's rule stands against the run. Its text goes to the server, so it quotes no data."""


class Hello(Frozen):
    """All that a node tells in the clear."""

    name: str
    nodes: int | None  # how many nodes a simulation has; None from a site with its own data
    clients: int
    trainers: int  # the clients that can be sampled
    columns: tuple[str, ...]
    classes: tuple[str, ...]
    roles: Data
    key: str  # public, in hex


class Plan(Frozen):
    """What stays the same from one message to the next. Nodes keep none of it."""

    settings: Settings
    run: str = Field(pattern=r"^\w[\w-]*$")  # names a folder at each site, and survives a resume
    trainers: dict[str, int] = Field(default={})  # by node; clients are numbered in this order
    agreed: Schema | None = None
    schema_noise: float | None = None
    noise: Noise | None = None

    def for_nodes(self) -> str:
        """As JSON, without what concerns the server alone."""
        settings, data = self.settings, self.settings.data
        if settings.runtime == "deployment":
            asked = {"positive", "classes", "categories", "attributes", "columns", "drop"}
            data = Data(**data.model_dump(include=asked))
        private = dict.fromkeys(["output", "resume", "init", "public_schema", "connection"])
        return self.but(settings=settings.but(data=data, overrides=(), **private)).model_dump_json()

    def first_trainer(self, node: str) -> int:
        names = list(self.trainers)
        return sum(self.trainers[name] for name in names[: names.index(node)])

    @property
    def noise_share(self) -> float:
        """The part of the noise's variance that one node adds to a sum over clients.

        Under the secure sum the others' shares add up to the whole, even for a curious site.
        """
        return 1 / (len(self.trainers) - 1) if self.settings.secure_sum else 1.0


class Request(Frozen):
    step: int = 0  # the round, or the step of the schema
    evaluate: Split | None = None  # rows on which to score the incoming model
    sample: float = 1.0  # the share of those rows to score
    margin: float | None = None  # set when the incoming model is the final one
    roster: tuple[str, ...] = ()  # the public keys of a secure sum
    counter: int = 0


class Census(NamedTuple):
    read: float
    train: float
    validation: float
    test: float
    fingerprint: float  # changes with any row


class TrainSums(NamedTuple):
    """One round's training, summed over clients."""

    weight: float
    loss: float  # times the weight, like the update
    clients: float
    diverged: float
    scoring_seconds: float
    update: np.ndarray
    scores: np.ndarray  # of the incoming model, if asked for

    def pack(self) -> np.ndarray:
        return np.concatenate([self[:-2], self.update, self.scores])

    @classmethod
    def packed_size(cls, weights: int, scores: int) -> int:
        return len(cls._fields) - 2 + weights + scores

    @classmethod
    def unpack(cls, vector: np.ndarray, weights: int) -> Self:
        head = len(cls._fields) - 2
        return cls._make([*vector[:head].tolist(), *np.split(vector[head:], [weights])])


@cache
def code_hash() -> str:
    """Of the package's source, which must be the same on the server and at every site."""
    package, digest = Path(__file__).parents[1], hashlib.sha256()
    for path in sorted(package.rglob("*.py")):
        digest.update(f"{path.relative_to(package).as_posix()}\0".encode() + path.read_bytes())
    return digest.hexdigest()[:16]


@lru_cache(maxsize=1)
def parse_plan(text: str) -> Plan:
    return Plan.model_validate_json(text)
