"""The checkpoint file: all that a run needs to go on."""

import json
from pathlib import Path
from typing import Any, Literal

import numpy as np
import safetensors
import safetensors.numpy
from pydantic import Field

from fl_app.config.fields import Frozen
from fl_app.config.older_formats import upgraded_checkpoint
from fl_app.errors import UserError
from fl_app.folder import write_atomically
from fl_app.privacy.accounting import Noise, Release
from fl_app.protocol.counting import Census
from fl_app.protocol.query import Arrays
from fl_app.server.state import Best, Row, State
from fl_app.tasks.task import Schema

CHECKPOINT = "checkpoint.safetensors"
_STATE, _BEST, _SCORES = "state/", "best/", "scores/"


class Agreement(Frozen):
    """What was settled before the first round."""

    run: str
    trainers: dict[str, int]
    peers: dict[str, str] = Field(default={})
    census: Census
    agreed: Schema
    spent: tuple[Release, ...]  # outside the rounds
    noise: Noise | None
    scoring_noise: float | None = None  # the multiplier of the final scores, which are in `spent`
    map: dict[str, Any] | None = None  # of an event log; under DP it is paid for only once


class _Header(Frozen):
    format: Literal[2, 3] = 3
    agreement: Agreement
    history: tuple[Row, ...]
    best: Best | None
    traffic: tuple[float, float]


def save_checkpoint(agreement: Agreement, state: State, folder: Path) -> None:
    """Replace the folder's checkpoint in one step."""
    header = _Header.model_construct(
        agreement=agreement, history=state.history, best=state.best, traffic=state.traffic
    )
    arrays = {"header": np.frombuffer(header.model_dump_json().encode(), np.uint8)}
    parts = {_STATE: state.arrays, _BEST: state.best_arrays, _SCORES: state.noised_scores}
    for prefix, named in parts.items():
        arrays |= {prefix + name: np.asarray(array, order="C") for name, array in named.items()}
    write_atomically(folder / CHECKPOINT, safetensors.numpy.save(arrays))


def load_checkpoint(folder: Path) -> tuple[Agreement, State]:
    """From a checkpoint of any format."""
    try:
        arrays = safetensors.numpy.load_file(folder / CHECKPOINT)
        stored = json.loads(arrays.pop("header").tobytes())
        stored, arrays = upgraded_checkpoint(stored, arrays)
        header = _Header.model_validate(stored)
    except (OSError, KeyError, ValueError, safetensors.SafetensorError):
        raise UserError(f"{folder} has no checkpoint that this version can resume.") from None
    state = State(
        arrays=_under(_STATE, arrays),
        history=header.history,
        best=header.best,
        best_arrays=_under(_BEST, arrays),
        traffic=header.traffic,
        noised_scores=_under(_SCORES, arrays),
    )
    return header.agreement, state


def _under(prefix: str, arrays: Arrays) -> Arrays:
    return {key.removeprefix(prefix): arrays[key] for key in arrays if key.startswith(prefix)}
