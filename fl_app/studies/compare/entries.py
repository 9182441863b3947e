"""What one model in one seed hands in to a comparison."""

from dataclasses import dataclass, field
from typing import Any

from fl_app.server.summary import Result

MAX_ALONE = 20  # clients that train alone; of more, a sample does
ALL, OWN = "all", "own"  # whose test rows a metric is of

# The arms, by their keys in result.json and as readers are shown them.
ARMS = {
    "federated": "Federated",
    "unshared": "Without shared risk",
    "centralized": "Pooled data",
    "local": "Each client alone",
    "fine_tuned": "Fine-tuned",
    "best": "Each client's best",
    "scikit_learn": "scikit-learn",
    "baseline": "Model in use",
    "successor": "Most frequent successor",
    "majority": "Majority class",
    "chance": "Chance",
}


@dataclass(frozen=True)
class Entry:
    """One model's test metrics, and how it was trained."""

    seed: int
    arm: str
    client: int | None  # the model's owner, if it is one client's
    metrics: list[dict[str, Any]]  # rows of figures.csv
    curves: dict[str, list[Any]] | None
    method: str = ""
    history: list[dict[str, float | None]] = field(default_factory=list)  # a row per round
    best_round: int | None = None
    capped: bool = False  # whether it was still improving at the last round
    notes: dict[str, Any] = field(default_factory=dict)  # from a federated run's result.json


def client_name(client: Result) -> str:
    """How a sentence calls an item of `per_client`."""
    return f"client {client['name']}" if client["name"].isdigit() else client["name"]
