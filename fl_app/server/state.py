"""What the round loop carries from one round to the next."""

from dataclasses import dataclass, field, replace
from typing import Self

from fl_app.config.fields import Frozen
from fl_app.protocol.query import Arrays
from fl_app.targets.metrics import Metrics

Row = dict[str, float | None]  # of metrics.csv


class Best(Frozen):
    """The round with the best validation metric so far."""

    round: int
    metrics: Metrics


@dataclass(frozen=True, eq=False)
class State:
    """A run between two rounds."""

    arrays: Arrays  # the learner's state
    history: tuple[Row, ...] = ()  # a row per finished round
    best: Best | None = None
    best_arrays: Arrays = field(default_factory=dict)  # the learner's `model_keys` in that round
    traffic: tuple[float, float] = (0.0, 0.0)  # a client's bytes in the rounds: received, sent
    # Under DP, the `Scores.vector` of the final model's validation and test rows, once paid for.
    noised_scores: Arrays = field(default_factory=dict)
    saved_rounds: tuple[int, ...] = ()  # the `kept_rounds` of the checkpoint on disk

    @property
    def round(self) -> int:
        """How many rounds are finished."""
        return len(self.history)

    @property
    def kept_rounds(self) -> tuple[int, ...]:
        """The rounds whose models a run needs to go on from this state."""
        return (self.round, self.best.round) if self.best else (self.round,)

    def skipped(self) -> Self:
        """The state after a round that changed nothing."""
        row: Row = {"round": self.round + 1, "seconds": 0.0, "clients": 0}
        return replace(self, history=(*self.history, row))
