"""The validated, frozen form of a run's settings. Their defaults live in conf/.

They share one light module so that a mistake is reported before PyTorch is imported.
"""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

Count = Annotated[int, Field(ge=1, strict=True)]
Whole = Annotated[int, Field(ge=0, strict=True)]
Positive = Annotated[float, Field(gt=0)]
Share = Annotated[float, Field(ge=0, le=1)]
Fraction = Annotated[float, Field(gt=0, lt=1)]
Decay = Annotated[float, Field(ge=0, lt=1)]
Metric = Literal["loss", "accuracy", "macro_f1", "auc", "average_precision"]


class Frozen(BaseModel):
    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        serialize_by_alias=True,
        defer_build=True,
    )

    def but(self, **changes: Any) -> Self:
        """A copy with some values changed."""
        return self.model_copy(update=changes)


class Reading(Frozen):
    """How a file is spelled. None leaves the matter to the reader."""

    header: bool = True
    encoding: str | None = None
    delimiter: str | None = None
    quoted: bool | None = None
    decimal: Literal[".", ","] | None = None
    dayfirst: bool | None = None
    sheet: str | None = None


class Data(Reading):
    """Which file is read and what its columns mean."""

    path: str | None = None
    size: Count | None = None
    label: str | None = None
    positive: str | None = None
    classes: tuple[str, ...] = ()
    text: str | None = None
    case: str | None = None
    activity: str | None = None
    order: str | None = None
    attributes: tuple[str, ...] = ()
    client: str | None = None
    time: str | None = None
    group: str | None = None
    columns: tuple[str, ...] = ()
    drop: tuple[str, ...] = ()
    categories: tuple[str, ...] = ()


class Component(Frozen):
    """A class named by `_target_`; the other keys are offered to its constructor."""

    model_config = ConfigDict(extra="allow")
    target: str = Field(alias="_target_")


class TaskSettings(Component):
    name: str
    min_count: Count


class ModelSettings(Component):
    hidden: Whole
    dropout: Decay


class SplitShares(Frozen):
    validation: Fraction
    test: Fraction


class Partition(Frozen):
    name: Literal["iid", "dirichlet", "quantity"] | None
    alpha: Positive


class Client(Frozen):
    epochs: Count
    batch_size: Count
    lr: Positive
    optimizer: Literal["sgd", "adam", "rmsprop"]
    clip: Positive | None


class Strategy(Frozen):
    name: Literal[
        "fedavg",
        "fedprox",
        "fedavgm",
        "fedadam",
        "fedrmsprop",
        "cyclic",
        "median",
        "trimmed_mean",
        "multikrum",
    ]
    mu: Annotated[float, Field(ge=0)]
    lr: Positive
    momentum: Decay
    beta2: Decay
    tau: Positive
    bad_share: Annotated[float, Field(gt=0, lt=0.5)]

    @property
    def robust(self) -> bool:
        return self.name in ("median", "trimmed_mean", "multikrum")

    @property
    def proximal(self) -> float:
        return self.mu if self.name == "fedprox" else 0.0


class Attack(Frozen):
    share: Share
    kind: Literal["scale", "flip"]
    scale: float


class Threshold(Frozen):
    alert_rate: Fraction | None
    false_positive_rate: Fraction | None


class Dp(Frozen):
    name: Literal["none", "record", "client"]
    epsilon: Positive | None
    delta: Annotated[float, Field(gt=0, le=0.01)]
    clip: Positive
    sample_rate: Annotated[float, Field(gt=0, le=1)]
    schema_share: Fraction
    floor: Positive

    @property
    def on(self) -> bool:
        return self.name != "none"


class Settings(Frozen):
    task: TaskSettings
    dataset: str
    data: Data
    split: SplitShares
    partition: Partition
    num_clients: Count | None
    model: ModelSettings
    client: Client
    strategy: Strategy
    rounds: Count
    clients_per_round: Count | None
    eval_every: Count
    select: Metric
    patience: Count | None
    target: float | None
    threshold: Threshold
    stragglers: Share
    dropouts: Decay
    attack: Attack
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
    tracking: Literal["none", "tensorboard"]
    overrides: tuple[str, ...]  # as the user typed them, for the command that reports show

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        strategy, dp = self.strategy.name, self.dp
        unsummed = strategy == "cyclic" or self.strategy.robust
        rules = {
            "split.validation and split.test leave no training rows; lower them": (
                self.split.validation + self.split.test >= 1
            ),
            "give threshold.alert_rate or threshold.false_positive_rate, not both": (
                self.threshold.alert_rate and self.threshold.false_positive_rate
            ),
            f"strategy={strategy} needs each client's own update, which the secure sum hides; "
            "choose another strategy or secure_sum=false": self.secure_sum and unsummed,
            "a secure sum covers every node, so dropping clients needs secure_sum=false": (
                self.secure_sum and (self.dropouts or (self.stragglers and strategy != "fedprox"))
            ),
            "dp.epsilon protects nothing without dp=record or dp=client": dp.epsilon and not dp.on,
            f"dp={dp.name} needs a budget, such as dp.epsilon=2": dp.on and not dp.epsilon,
            f"the privacy accounting does not cover strategy={strategy}; choose fedavg": (
                dp.on and unsummed
            ),
            "the privacy accounting does not cover stragglers, dropouts or attack.share": (
                dp.on and (self.stragglers or self.dropouts or self.attack.share)
            ),
            "patience and threshold.* are tuned on exact validation figures, which dp forbids": (
                dp.on
                and (
                    self.patience or self.threshold.alert_rate or self.threshold.false_positive_rate
                )
            ),
            "with data.time one row moves others between splits, which voids dp": (
                dp.on and self.data.time
            ),
            "init already brings a schema; leave out public_schema": (
                self.init and self.public_schema not in (None, self.init)
            ),
            "dp does not cover what the model in init has learnt; if its data was public, say so "
            "by giving the same folder as public_schema": (
                dp.on and self.init and not self.public_schema
            ),
        }
        if broken := [rule for rule, applies in rules.items() if applies]:
            raise ValueError("; ".join(broken))
        return self
