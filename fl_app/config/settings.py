"""The validated, frozen form of a run's settings. Their defaults live in conf/.

They share one light module so that a mistake is reported before PyTorch is imported.
"""

from collections.abc import Mapping
from datetime import date
from pathlib import Path
from pkgutil import resolve_name
from typing import Annotated, Any, Literal, Self, TypeVar

import yaml
from pydantic import ConfigDict, Field, ValidationError, model_validator

from fl_app.config.data import Data, used_by
from fl_app.config.fields import Count, Decay, Fraction, Frozen, Positive, Share, Whole
from fl_app.config.older_formats import ClassName, upgraded_dp
from fl_app.errors import UserError

Metric = Literal["loss", "accuracy", "macro_f1", "auc", "average_precision"]
MAX_HIDDEN = 16_384  # a square layer of this width already takes 1 GB
NETWORK_LEARNER = "fl_app.learners.network.network_learner.NetworkLearner"

T = TypeVar("T", bound=Frozen)


def is_built_in(target: str) -> bool:
    """Whether a dotted name points into this package. This is no check of trust."""
    return target.startswith("fl_app.")


def resolve(target: str) -> Any:
    """The class or function that a dotted name such as a `_target_` stands for."""
    try:
        return resolve_name(target)
    except (ImportError, AttributeError, ValueError) as error:
        raise UserError(
            f"Cannot import {target} ({error}); its package must be installed on the "
            "server and on every node."
        ) from None


class Component(Frozen):
    """A class named by `_target_`; the other keys are offered to its constructor."""

    model_config = ConfigDict(extra="allow")
    target: ClassName = Field(alias="_target_")


class TaskSettings(Component):
    """The task's class. The other keys are those of its file in conf/task/."""

    name: str
    min_count: Count

    @property
    def question(self) -> dict[str, str]:
        """Those of its settings that decide what a label is."""
        values = self.model_dump(include={"name", "predict", "outcome"})
        return {name: str(value) for name, value in values.items() if value}

    def with_usual_ends(self) -> Self:
        """Without the run's own rule for which of a log's cases have ended."""
        usual = {"ends": (), "idle_days": None, "find_open": True}
        return self.but(**usual) if usual.keys() <= self.model_dump().keys() else self


class ModelSettings(Component):
    """The model's module and its learner. The other keys are those of its file in conf/model/."""

    name: str = "network"  # the file's name; a task's own file and older runs have none
    learner: ClassName = NETWORK_LEARNER
    hidden: Whole | None = Field(None, le=MAX_HIDDEN, exclude_if=lambda value: value is None)
    dropout: Decay | None = Field(None, exclude_if=lambda value: value is None)

    @property
    def is_network(self) -> bool:
        """Whether clients train it locally, under a strategy."""
        return self.learner == NETWORK_LEARNER


class FoundDates(Frozen):
    """What a private run has found from noised counts, in days. A date counts from 1970."""

    starts: tuple[float, ...] = Field(default=(), max_length=2)  # of validation and of the test
    first: float | None = None  # of the data
    end: float | None = None
    idle_days: Positive | None = None  # after which a log's case has most likely ended


class SplitShares(Frozen):
    """Which rows validate and which test."""

    validation: Fraction
    test: Fraction
    hold_out: bool = True  # not for users; `refit` turns it off for its second training
    # Not for users. With `init=`, the file that lists the earlier runs' training rows. A server
    # gives the earlier run's name here, and each site puts its own file in its place.
    earlier_rows: str | None = Field(default=None, exclude_if=lambda source: not source)
    # With `data.time`, where each split starts: a date, or a number for a column of numbers.
    validation_from: float | date | None = None
    test_from: float | date | None = None
    # Not for users. A private run fills it in.
    found: FoundDates | None = Field(default=None, exclude_if=lambda found: not found)

    @property
    def train(self) -> float:
        """The share of the rows that is left for training."""
        return 1 - self.test - self.validation

    @property
    def is_declared(self) -> bool:
        """Whether declared or found times take the place of the shares."""
        return self.test_from is not None or bool(self.found and self.found.starts)

    @property
    def starts(self) -> list[float]:
        """The declared times, with a date as days since 1970."""
        given = [start for start in (self.validation_from, self.test_from) if start is not None]
        return [(s - date(1970, 1, 1)).days if isinstance(s, date) else s for s in given]

    @property
    def is_in_order(self) -> bool:
        """Whether both times are declared and the test's is the later, or neither is."""
        starts = self.starts
        return not starts or (len(starts) == 2 and starts[0] < starts[1])


class Partition(Frozen):
    """How to cut one party's data into clients. Further keys are for the `_target_`."""

    model_config = ConfigDict(extra="allow")
    name: Literal["iid", "dirichlet", "quantity", "custom"] | None
    alpha: Positive
    target: str | None = Field(None, alias="_target_")  # a partitioner of flwr-datasets

    @model_validator(mode="before")
    @classmethod
    def _name_the_target(cls, values: Any) -> Any:
        return values | {"name": "custom"} if values.get("_target_") else values

    @model_validator(mode="after")
    def _needs_target(self) -> Self:
        if not self.target and (self.model_extra or self.name == "custom"):
            raise ValueError("these settings need a partition._target_")
        return self


class Client(Frozen):
    """How each client trains a network."""

    epochs: Count
    batch_size: Count
    lr: Positive
    optimizer: Literal["sgd", "adam", "adamw", "rmsprop"]
    clip: Positive | None
    steps_per_epoch: Count | None = None  # the most batches that an epoch has
    momentum: Decay = 0.0
    weight_decay: Annotated[float, Field(ge=0)] = 0.0
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    loss: str | None = None  # the dotted name of a function of logits and labels
    mods: tuple[str, ...] = ()  # the dotted names of Flower's client mods, the outermost first


class Strategy(Frozen):
    """A built-in strategy by `name`, or a `_target_`. Its constructor gets the keys it names."""

    model_config = ConfigDict(extra="allow")
    name: str
    target: str | None = Field(None, alias="_target_")
    # None leaves a value to the constructor.
    mu: Annotated[float, Field(ge=0)] | None = None
    lr: Positive | None = None
    momentum: Decay | None = None
    beta2: Decay | None = None
    tau: Positive | None = None
    bad_share: Annotated[float, Field(gt=0, lt=0.5)] | None = None
    personal: Annotated[tuple[str, ...], Field(min_length=1)] | None = None

    @model_validator(mode="before")
    @classmethod
    def _fill_in(cls, values: Any) -> Any:
        values = dict(values)
        if values.get("_target_"):
            values["name"] = str(values["_target_"]).replace(":", ".").rpartition(".")[2]
        if isinstance(values.get("personal"), str | int):
            values["personal"] = [values["personal"]]
        return values

    def as_fedavg(self) -> Self:
        """Plain averaging in its place."""
        values = self.model_dump(include=set(type(self).model_fields))
        return self.model_validate(values | {"name": "fedavg", "_target_": None})


class Attack(Frozen):
    """Which simulated clients are bad, and what they do."""

    share: Share
    kind: Literal["scale", "flip"]
    scale: float


class Threshold(Frozen):
    """The alert budget that sets the threshold between two classes, if there is one."""

    alert_rate: Fraction | None
    false_positive_rate: Fraction | None
    review_cost: Positive | None = None  # with it, each payment's amount sets its own threshold


class Dp(Frozen):
    """Differential privacy: the unit that is protected, the budget, and how it is spent."""

    name: Literal["none", "record", "client"]
    epsilon: Positive | None
    delta: Annotated[float, Field(gt=0, le=0.01)]
    clip: Positive
    sample_rate: Annotated[float, Field(ge=1e-4, le=1)]  # a round takes 1 / sample_rate steps
    schema_share: Fraction
    floor: Positive

    _upgraded = model_validator(mode="before")(upgraded_dp)

    @property
    def on(self) -> bool:
        """Whether the run is private."""
        return self.name != "none"


class Settings(Frozen):
    """Everything that decides a run. docs/settings.md explains each field."""

    task: TaskSettings
    dataset: str
    data: Data
    split: SplitShares
    partition: Partition
    num_clients: Count | None
    model: ModelSettings
    model_by_default: bool = False  # nothing that the user gave asked for this model
    client: Client
    strategy: Strategy
    rounds: Count
    clients_per_round: Count | None
    eval_every: Count
    select: Metric
    patience: Count | None
    refit: bool = False
    target: float | None
    threshold: Threshold
    stragglers: Share
    dropouts: Decay
    attack: Attack
    share_risk: bool = False
    # Not for users. With it, `fl-app refresh` only renews the shared risk of the run in `resume`.
    refresh: bool = Field(False, exclude_if=lambda refresh: not refresh)
    secure_sum: bool | None
    dp: Dp
    runtime: Literal["local", "simulation", "deployment"]
    num_nodes: Count | None
    connection: str | None
    timeout: Positive
    deadline: Positive
    quorum: Share
    device: Annotated[str, Field(pattern=r"^(cpu|cuda(:\d+)?)$")]
    seed: Annotated[int, Field(ge=0, lt=2**32, strict=True)]
    seeds: Count
    output: str | None
    resume: str | None
    init: str | None
    public_schema: str | None
    tracking: Literal["none", "tensorboard", "mlflow"]
    overrides: tuple[str, ...]  # as the user typed them, for the command that reports show

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        dp = self.dp
        # Each message, and whether the settings deserve it.
        rules: dict[str, object] = {
            "split.validation and split.test leave no training rows; lower them": (
                self.split.validation + self.split.test >= 1
            ),
            "give threshold.alert_rate or threshold.false_positive_rate, not both": (
                self.threshold.alert_rate and self.threshold.false_positive_rate
            ),
            "a secure sum covers every node, so dropping clients needs secure_sum=false": (
                self.secure_sum and self.dropouts
            ),
            "refit would spend the budget again, and on the test rows too, which dp forbids": (
                self.refit and dp.on
            ),
            "dp.epsilon protects nothing without dp=record or dp=client": dp.epsilon and not dp.on,
            f"dp={dp.name} needs a budget, such as dp.epsilon=2": dp.on and not dp.epsilon,
            "the privacy accounting does not cover client.mods": dp.on and self.client.mods,
            "the privacy accounting does not cover stragglers, dropouts or attack.share": (
                dp.on and (self.stragglers or self.dropouts or self.attack.share)
            ),
            "give split.validation_from and split.test_from together, the earlier first": (
                not self.split.is_in_order
            ),
            "split.validation_from and split.test_from need data.time": (
                self.split.is_declared and not self.data.time and self.runtime != "deployment"
            ),
            "with partition._target_ one row moves others between clients, which voids dp": (
                dp.on and self.partition.target
            ),
            "client.momentum is for client.optimizer=sgd; the others have their own": (
                self.client.momentum and self.client.optimizer != "sgd"
            ),
            "init already brings a schema; leave out public_schema": (
                self.init and self.public_schema not in (None, self.init)
            ),
        }
        rules |= self._payment_rules()
        broken = [message for message, applies in rules.items() if applies]
        if broken:
            raise ValueError("; ".join(broken))
        return self

    def _payment_rules(self) -> dict[str, object]:
        data, cost = self.data, self.threshold.review_cost
        timed = data.entity or data.amount or data.counterparty or data.label_delay
        simulated = self.runtime != "deployment"  # sites may name their own roles
        return {
            "data.entity, data.amount, data.counterparty and data.label_delay need data.time": (
                timed and not data.time and simulated
            ),
            "threshold.review_cost needs the data.amount of task=fraud": (
                cost and ((simulated and not data.amount) or not used_by("amount", self.task.name))
            ),
            "threshold.review_cost decides the alerts by itself, so leave out the alert budget": (
                cost and (self.threshold.alert_rate or self.threshold.false_positive_rate)
            ),
            "threshold.review_cost needs true chances, which model.class_weight distorts": (
                cost and getattr(self.model, "class_weight", None)
            ),
            "share_risk needs data.counterparty": (
                self.share_risk and not data.counterparty and simulated
            ),
        }


def validate(values: dict[str, Any]) -> Settings:
    """A run's settings from plain values."""
    return checked(Settings, values)


def checked(kind: type[T], values: dict[str, Any], prefix: str = "") -> T:
    """Settings of some kind from plain values, or one sentence with every problem."""
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        problems = [_describe(problem, prefix) for problem in error.errors()]
        raise UserError("; ".join(problems) + ".") from None


def read_config(folder: Path) -> dict[str, Any]:
    """The settings that a run folder records, as plain values."""
    try:
        values = yaml.safe_load((folder / "config.yaml").read_text("utf-8"))
    except (OSError, ValueError, yaml.YAMLError):
        raise UserError(f"{folder} is not a run folder: it has no readable config.yaml.") from None
    return validate(values).model_dump(mode="json")


def _describe(problem: Mapping[str, Any], prefix: str) -> str:
    message = problem["msg"].removeprefix("Value error, ")
    if not problem["loc"]:  # a rule about several settings
        return message
    key = ".".join(map(str, problem["loc"]))
    if problem["type"] == "missing":
        return f"{prefix}{key} is missing"
    given = problem["input"]
    if isinstance(given, tuple):
        given = ",".join(map(str, given))
    return f"{prefix}{key}={given!s:.60}: {message[:1].lower()}{message[1:]}"
