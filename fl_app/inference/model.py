"""A trained model and its folder: `weights.safetensors` and `schema.json`."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal, Self

import numpy as np
import safetensors
import safetensors.torch
import torch
from torch import nn

from fl_app.config.settings import Data, Frozen, ModelSettings, Settings, TaskSettings
from fl_app.errors import UserError
from fl_app.learners.network.trainer import Trainer
from fl_app.learners.network.weights import Layout
from fl_app.tasks.task import Schema, Task, build

BUILT_IN = {
    "fl_app.tasks.spam.Spam",
    "fl_app.tasks.fraud.Fraud",
    "fl_app.tasks.journey.Journey",
    "fl_app.tasks.models.MLP",
    "fl_app.tasks.models.TextGRU",
}


class ModelSpec(Frozen):
    """All that scoring new rows takes, beside the weights."""

    format: Literal[1] = 1
    task: TaskSettings
    model: ModelSettings
    roles: Data
    agreed: Schema
    margin: float  # the second of two classes is predicted from this difference of logits up

    @classmethod
    def of(cls, settings: Settings, roles: Data, schema: Schema, margin: float) -> Self:
        roles = roles.but(path=None)
        return cls(
            task=settings.task, model=settings.model, roles=roles, agreed=schema, margin=margin
        )

    @classmethod
    def load(cls, folder: Path) -> Self:
        try:
            return cls.model_validate_json((folder / "schema.json").read_bytes())
        except (OSError, ValueError):
            raise UserError(
                f"{folder} holds no model that can be read; give the folder of a finished `train`."
            ) from None


def build_network(task: Task, model: ModelSettings, schema: Schema, seed: int = 0) -> nn.Module:
    """The untrained network, whose weights depend on the seed alone."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        network = build(model, features=task.features(schema), classes=len(schema.classes))
    if not isinstance(network, nn.Module):
        raise UserError(f"model._target_={model.target} is not a torch.nn.Module.")
    return network


@dataclass(frozen=True, eq=False)
class Model:
    spec: ModelSpec
    weights: np.ndarray

    @cached_property
    def task(self) -> Task:
        return build(self.spec.task)

    @cached_property
    def network(self) -> nn.Module:
        network = build_network(self.task, self.spec.model, self.spec.agreed)
        Layout(network).load(network, self.weights)
        return network.eval()

    @cached_property
    def trainer(self) -> Trainer:
        return Trainer(self.network)

    def save(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        # Copies, because safetensors refuses tied weights.
        state = {
            key: value.clone().contiguous() for key, value in self.network.state_dict().items()
        }
        (folder / "weights.safetensors").write_bytes(safetensors.torch.save(state))
        (folder / "schema.json").write_text(self.spec.model_dump_json(), "utf-8")

    @classmethod
    def load(cls, folder: Path, *, trusted: Collection[str] = ()) -> Self:
        """A folder that names code other than fl-app's own or the `trusted` is refused."""
        spec = ModelSpec.load(folder)
        for target in (spec.task.target, spec.model.target):
            if target not in BUILT_IN and target not in trusted:
                raise UserError(
                    f"This model needs the code {target}; if you trust it, add trust={target}"
                )
        network = build_network(build(spec.task), spec.model, spec.agreed)
        try:
            network.load_state_dict(safetensors.torch.load_file(folder / "weights.safetensors"))
        except (OSError, RuntimeError, safetensors.SafetensorError):
            raise UserError(f"The weights in {folder} are missing or damaged.") from None
        return cls(spec, Layout(network).flatten(network))
