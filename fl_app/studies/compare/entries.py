"""What one model in one seed hands in to a comparison."""

from dataclasses import dataclass, field
from typing import Any

ALL, OWN = "all", "own"  # whose test rows a figure is of

# The arms, by their keys in result.json and as readers are shown them.
ARMS = {
    "federated": "Federated",
    "centralized": "Pooled data",
    "local": "Each client alone",
    "fine_tuned": "Fine-tuned",
    "scikit_learn": "scikit-learn",
    "successor": "Most frequent successor",
    "majority": "Majority class",
    "chance": "Chance",
}


@dataclass(frozen=True)
class Entry:
    seed: int
    arm: str
    client: int | None  # the model's owner, if it is one client's
    metrics: list[dict[str, Any]]  # rows of figures.csv
    curves: dict[str, list[Any]] | None
    method: str = ""
    history: list[dict[str, float | None]] = field(default_factory=list)  # a row per round
    best_round: int | None = None
    capped: bool = False  # whether the cap stopped it before patience ran out
    notes: dict[str, Any] = field(default_factory=dict)  # from a federated run's result.json
