"""A trained model and its folder: `weights.safetensors` and `schema.json`.

A party's blend is its own model, with the shared part as a further model in `shared/`.
"""

import hashlib
import json
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import pandas as pd
import safetensors
import safetensors.torch
import torch
from pydantic import Field
from torch import nn

from fl_app.config.data import Data
from fl_app.config.fields import Frozen
from fl_app.config.own_classes import OWN_PACKAGES, is_own_class
from fl_app.config.settings import ModelSettings, Settings, TaskSettings, resolve
from fl_app.data.columns import column_key
from fl_app.data.labels import class_indices
from fl_app.errors import UserError
from fl_app.folder import drafted_folder, write_atomically
from fl_app.inference.blend import Blend
from fl_app.inference.drift import UsualScores
from fl_app.targets.classes import predicted_classes
from fl_app.targets.metrics import Scores
from fl_app.tasks.encoders.encoder import Encoder, encoder_for
from fl_app.tasks.rows import Inputs
from fl_app.tasks.task import Rows, Schema, Task, build

SHARED = "shared"  # the folder of a blend's shared part
_ROWS_AT_ONCE = 4096
_ROWS_AT_ONCE_AS_ARRAYS = 100_000


class ModelSpec(Frozen):
    """All that scoring new rows takes, beside the weights."""

    format: Literal[1, 2, 3] = 3
    task: TaskSettings
    model: ModelSettings
    roles: Data
    agreed: Schema
    # The second of two classes is predicted from this difference of logits up. For a quantity it
    # is the half-width of the interval, in normal scores.
    margin: float
    usual_scores: UsualScores | None = None  # to notice drift
    blend: Blend | None = Field(default=None, exclude_if=lambda blend: not blend)  # from format 3
    checksum: str | None = None  # SHA-256 of the weights' file and all other fields, from format 2

    @classmethod
    def of(cls, settings: Settings, roles: Data, schema: Schema, margin: float) -> Self:
        """The spec of a model that was trained with these settings."""
        roles = roles.but(path=None, positive=schema.target.positive)
        if resolve(settings.task.target).is_table:  # another site may have left out a column
            agreed = set(map(column_key, schema.columns))
            roles = roles.but(columns=tuple(c for c in roles.columns if column_key(c) in agreed))
        return cls(
            task=settings.task, model=settings.model, roles=roles, agreed=schema, margin=margin
        )

    @classmethod
    def load(cls, folder: Path) -> Self:
        """From a model's folder. This imports none of the code that it names."""
        try:
            return cls.model_validate_json((folder / "schema.json").read_bytes())
        except (OSError, ValueError):
            raise UserError(
                f"{folder} holds no model that can be read; give the folder of a finished `train`."
            ) from None


@dataclass(frozen=True, eq=False)
class Model:
    """A trained module, with what turns rows into its input.

    In a blend these are the own part, whose task and roles read the rows for both parts.
    """

    spec: ModelSpec
    module: nn.Module
    shared: "Model | None" = None  # given exactly if `spec.blend` is

    @cached_property
    def task(self) -> Task:
        """What reads a table for this model."""
        return build(self.spec.task)

    @cached_property
    def encoder(self) -> Encoder:
        """What turns the task's rows into the module's input."""
        return encoder_for(self.task, self.spec.model)

    @property
    def weights(self) -> np.ndarray:
        """All the module's numbers, end to end."""
        return np.concatenate(
            [value.numpy().ravel() for value in self.module.state_dict().values()]
        )

    @property
    def fingerprint(self) -> str:
        """Names the weights and what they mean, alike on every machine that holds them."""
        meaning = self.spec.agreed.model_dump_json(exclude={"risk"})
        return _checksum(self._weights_file(), meaning)

    @cached_property
    def parts(self) -> list[tuple[float, "Model"]]:
        """The plain models that make this one, each with its weight. The own part comes first."""
        blend = self.applied_blend
        if not (blend and self.shared):
            return [(1.0, self)]
        own = Model(self.spec.but(blend=None), self.module)
        return [(blend.own, own), (blend.shared, self.shared)]

    @cached_property
    def applied_blend(self) -> Blend | None:
        """`spec.blend` for the parts' logits as they are, which for a quantity differ in unit."""
        blend = self.spec.blend
        if not (blend and self.shared and self.spec.agreed.quantity):
            return blend
        factor, offset = self.units_of(self.shared)
        bias = blend.bias[0] + blend.shared * offset
        return blend.but(shared=blend.shared * factor, bias=(bias,))

    def units_of(self, other: "Model") -> tuple[float, float]:
        """The factor and the offset that turn another model's logits into this one's."""
        ours, theirs = self.spec.agreed.quantity, other.spec.agreed.quantity
        if not (ours and theirs):
            return 1.0, 0.0
        return theirs.deviation / ours.deviation, (theirs.mean - ours.mean) / ours.deviation

    def places_of(self, other: "Model") -> np.ndarray:
        """Where each of another model's classes stands among this one's, or -1."""
        if self.spec.agreed.quantity:
            return np.zeros(1, np.int64)
        return class_indices(pd.Categorical(other.spec.agreed.classes), self.spec.agreed.classes)

    def blended_with(self, shared: "Model", blend: Blend) -> "Model":
        """The blend of this own model with one that has no other columns or classes to read."""
        columns = {column_key(name): name for name in shared.spec.roles.columns}
        columns |= {column_key(name): name for name in self.spec.roles.columns}
        roles = self.spec.roles.but(columns=tuple(columns.values()))
        return Model(self.spec.but(roles=roles, blend=blend), self.module, shared)

    def logits(self, rows: Rows) -> np.ndarray:
        """(len(rows), classes)"""
        if not len(rows):
            return np.empty((0, self.spec.agreed.target.width), np.float32)
        logits = self._module_logits(rows)
        if self.shared and self.applied_blend:
            return self.applied_blend.logits(logits, self.shared.logits(rows), self._shared_places)
        return logits

    @cached_property
    def _shared_places(self) -> np.ndarray:
        assert self.shared
        return self.places_of(self.shared)

    def _module_logits(self, rows: Rows) -> np.ndarray:
        inputs = self.encode(rows)
        if len(rows) == 1 and hasattr(inputs, "shape"):  # picking rows of a sparse matrix is slow
            return _batch_logits(self.module, inputs)
        return module_logits(self.module, inputs, np.arange(len(rows)))

    def encode(self, rows: Rows) -> Inputs:
        """The module's input for these rows."""
        schema = self.spec.agreed
        return self.encoder.encode(self.task.with_shared(rows, schema), schema)

    def decide(self, rows: Rows, logits: np.ndarray) -> np.ndarray:
        """(N,): the predicted classes' places, from the rows' logits (N, classes)."""
        own = self.task.own_decisions(rows, logits, self.spec.agreed)
        return predicted_classes(logits, self.spec.margin) if own is None else own

    def with_usual_scores(self, test: Scores, training: Scores | None = None) -> "Model":
        """The model, knowing how its test rows and its training rows scored."""
        return replace(self, spec=self.spec.but(usual_scores=UsualScores.of(test, training)))

    def save(self, folder: Path) -> None:
        """Write the model's folder. A crash leaves the old model or the new one, never a mix."""
        with drafted_folder(folder) as draft:
            self._write(draft)

    def _write(self, folder: Path) -> str:
        """Returns the checksum."""
        spec = self.spec
        if self.shared and spec.blend:
            spec = spec.but(blend=spec.blend.but(checksum=self.shared._write(folder / SHARED)))
        weights = self._weights_file()
        checksum = _checksum(weights, spec.model_dump_json())
        write_atomically(folder / "weights.safetensors", weights)
        text = spec.but(checksum=checksum).model_dump_json()
        write_atomically(folder / "schema.json", text.encode())
        return checksum

    def _weights_file(self) -> bytes:
        # Copies, because safetensors refuses tied weights.
        state = {key: value.clone().contiguous() for key, value in self.module.state_dict().items()}
        return safetensors.torch.save(state)

    @classmethod
    def load(cls, folder: Path, *, trusted: Collection[str] = ()) -> Self:
        """A folder that names code other than fl-app's own or the `trusted` is refused."""
        spec = ModelSpec.load(folder)
        for target in (spec.task.target, spec.model.target):
            if not is_own_class(target) and target not in trusted:
                raise UserError(
                    f"This model needs the code {target}; if you trust it, add trust={target}"
                )
        damaged = UserError(f"The model in {folder} is incomplete, damaged or was changed.")
        try:
            weights = (folder / "weights.safetensors").read_bytes()
            text = (folder / "schema.json").read_bytes()
            if spec.format > 1 and spec.checksum != _checksum(weights, text):
                raise damaged
            module = build_module(build(spec.task), spec.model, spec.agreed)
            module.load_state_dict(safetensors.torch.load(weights))
        except (OSError, RuntimeError, safetensors.SafetensorError):
            raise damaged from None
        if not spec.blend:
            return cls(spec, module.eval())
        shared = cls.load(folder / SHARED, trusted=trusted)
        if shared.spec.checksum != spec.blend.checksum:
            raise damaged
        return cls(spec, module.eval(), shared)


def _checksum(weights: bytes, spec: str | bytes) -> str:
    """Of the stored fields, not of today's `ModelSpec`, which may have gained some."""
    fields = json.loads(spec)
    fields.pop("checksum", None)
    return hashlib.sha256(weights + json.dumps(fields, sort_keys=True).encode()).hexdigest()


def build_module(task: Task, model: ModelSettings, schema: Schema, seed: int = 0) -> nn.Module:
    """The untrained `model._target_`, whose weights depend on the seed alone."""
    features = encoder_for(task, model).features(schema)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        module = build(model, features=features, classes=schema.target.width)
    if not isinstance(module, nn.Module):
        raise UserError(f"model._target_={model.target} is not a torch.nn.Module.")
    return module


def module_logits(module: nn.Module, inputs: Inputs, rows: np.ndarray) -> np.ndarray:
    """(len(rows), classes) float32, in evaluation mode and in bounded memory."""
    size = _ROWS_AT_ONCE_AS_ARRAYS if _takes_arrays(module) else _ROWS_AT_ONCE
    starts = range(0, max(1, len(rows)), size)
    blocks = [_batch_logits(module, inputs[rows[at : at + size]]) for at in starts]
    return blocks[0] if len(blocks) == 1 else np.concatenate(blocks)


def _takes_arrays(module: nn.Module) -> bool:
    """The trees and the linear models do, which spares PyTorch's overhead."""
    return type(module).__module__.startswith(OWN_PACKAGES) and hasattr(type(module), "logits")


def _batch_logits(module: Any, batch: Any) -> np.ndarray:
    if _takes_arrays(module):
        return module.logits(batch)
    if module.training:
        module.eval()
    with torch.no_grad():
        return module(as_tensor(batch)).float().numpy()


def as_tensor(batch: Any) -> torch.Tensor:
    """From an array or a SciPy CSR matrix."""
    if not isinstance(batch, np.ndarray):
        starts, columns, values = map(torch.as_tensor, (batch.indptr, batch.indices, batch.data))
        return torch.sparse_csr_tensor(starts, columns, values, batch.shape, check_invariants=False)
    tensor = torch.as_tensor(batch)
    return tensor if tensor.is_floating_point() else tensor.long()
