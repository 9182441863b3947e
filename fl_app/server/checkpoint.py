"""All that a run needs to go on, and its checkpoint file."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

import numpy as np
import safetensors
import safetensors.numpy

from fl_app.config.settings import Frozen
from fl_app.errors import UserError
from fl_app.folder import write_atomically
from fl_app.privacy.accounting import Noise, Release
from fl_app.protocol.messages import Census
from fl_app.tasks.task import Schema

CHECKPOINT = "checkpoint.safetensors"
Row = dict[str, float | None]


class Agreement(Frozen):
    """What was settled before the first round."""

    run: str
    trainers: dict[str, int]
    census: Census
    agreed: Schema
    spent: tuple[Release, ...]
    noise: Noise | None


class Best(Frozen):
    """The round with the best validation figure so far."""

    round: int
    margin: float
    figures: Row


class _Header(Frozen):
    format: Literal[1] = 1
    terms: Agreement
    history: tuple[Row, ...]
    best: Best | None


@dataclass(frozen=True, eq=False)
class State:
    weights: np.ndarray
    moments: np.ndarray
    history: tuple[Row, ...]  # a row per finished round
    best: Best | None
    best_weights: np.ndarray

    @property
    def round(self) -> int:
        return len(self.history)

    def save(self, terms: Agreement, folder: Path) -> None:
        header = _Header.model_construct(terms=terms, history=self.history, best=self.best)
        arrays = {"weights": self.weights, "moments": self.moments, "best": self.best_weights}
        arrays["header"] = np.frombuffer(header.model_dump_json().encode(), np.uint8)
        write_atomically(folder / CHECKPOINT, safetensors.numpy.save(arrays))

    @classmethod
    def load(cls, folder: Path) -> tuple[Agreement, Self]:
        try:
            arrays = safetensors.numpy.load_file(folder / CHECKPOINT)
            header = _Header.model_validate_json(arrays["header"].tobytes())
        except (OSError, KeyError, ValueError, safetensors.SafetensorError):
            raise UserError(f"{folder} has no checkpoint that this version can resume.") from None
        state = cls(
            arrays["weights"], arrays["moments"], header.history, header.best, arrays["best"]
        )
        return header.terms, state
