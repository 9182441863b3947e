"""What a task adds to an exported graph: its inputs, its features, and rows to test them with."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fl_app.data.cells import Kind
from fl_app.data.columns import column_key, find_column
from fl_app.data.values import SECONDS_A_DAY, texts
from fl_app.export.generated_cells import generated_column
from fl_app.export.graph import Graph, Value, concatenate
from fl_app.export.module_graphs import Features
from fl_app.export.table_features import table_features
from fl_app.export.table_inputs import Cells, Form, InputColumn, input_column
from fl_app.inference.saved_model import Model
from fl_app.inference.scorer import Batch, Scorer
from fl_app.learners.trees.tree_model import BoostedTrees
from fl_app.tasks.encoders.table import TableEncoder

Feed = dict[str, np.ndarray]  # a graph's inputs by name


class Output(NamedTuple):
    """One output of a graph."""

    value: Value
    columns: Sequence[str]  # of `predict`, that it holds. With only one its shape is (N,)
    tolerance: float = 1e-5  # as a share of the value, or of `unit` if that is larger
    unit: float = 1.0


class TaskExport(ABC):
    """The class that `Task.export_class` names. A subclass adds its inputs when it is made."""

    def __init__(self, scorer: Scorer, graph: Graph) -> None:
        self.scorer = scorer
        self.graph = graph
        self.roles = scorer.roles
        self.model = scorer.model
        self.schemas = [part.spec.agreed for _, part in self.model.parts]

    @abstractmethod
    def features(self, part: Model) -> Features:
        """What the module of the model, or of one part of a blend, reads."""

    @abstractmethod
    def generated_rows(self, random: np.random.Generator, count: int) -> pd.DataFrame:
        """Made-up rows, oldest first, that reach much of the model."""

    @abstractmethod
    def feed(self, batch: Batch) -> Feed:
        """What a caller would give the graph for `batch.rows`."""

    def outputs(self, logits: Value) -> dict[str, Output]:
        """From (N, width) logits."""
        quantity = self.model.spec.agreed.quantity
        if quantity:
            numbers = logits.astype(np.float64) * quantity.deviation + quantity.mean
            if quantity.never_negative:
                numbers = numbers.apply("Relu")
            return {
                "prediction": Output(numbers.reshape(-1), ["prediction"], unit=quantity.deviation)
            }
        columns = [f"p_{name}" for name in self.scorer.classes]
        return {"probabilities": Output(logits.apply("Softmax").astype(np.float32), columns)}

    def duties(self) -> list[str]:
        """What the caller must do, beyond what each input's description says."""
        return []

    def facts(self) -> dict[str, Any]:
        """Further entries of the file's metadata."""
        return {}

    def side_files(self) -> dict[str, bytes]:
        """Further files that the caller needs, by what follows the stem of the graph's name."""
        return {}

    # For tasks that read columns of cells.

    def input_columns(self, derived: Collection[str] = ()) -> list[InputColumn]:
        """How the caller gives the columns that the model reads, but for the `derived` ones."""
        names = {column_key(name): name for schema in self.schemas for name in schema.columns}
        as_written = {
            column_key(name): name for name in (*self.roles.columns, *self.roles.attributes)
        }
        given = [as_written.get(key, name) for key, name in names.items() if name not in derived]
        return [input_column(name, self.roles, self.schemas) for name in given]

    def cell_features(self, part: Model, cells: Cells) -> Features:
        """What a module reads of a table."""
        if isinstance(part.module, BoostedTrees):
            return cells
        assert isinstance(part.task, TableEncoder)
        return concatenate(table_features(cells, part.spec.agreed, part.task.scale))

    def generated_cells(
        self, columns: Sequence[InputColumn], random: np.random.Generator, count: int
    ) -> pd.DataFrame:
        """Made-up cells for these columns."""
        cells = {one.name: generated_column(one, self.schemas, random, count) for one in columns}
        # The task also reads any column that the parties then left out.
        names = [*self.roles.columns, *self.roles.attributes]
        return pd.DataFrame(cells, range(count), names, dtype=object)


def fed_cells(column: InputColumn, batch: Batch, positions: np.ndarray | None = None) -> np.ndarray:
    """(N,) a column as its `Form` asks. Its words are those at `positions` of the table."""
    cells = batch.rows[column.key]
    numbers = np.where(cells["kind"] == column.kind, cells["value"], np.nan)
    if column.kind == Kind.DATE:
        numbers = np.round(numbers * SECONDS_A_DAY, 6)
    if not column.is_string:
        return numbers
    positions = batch.rows.positions if positions is None else positions
    strings = fed_strings(batch, column.name)[positions]
    if column.form != Form.CATEGORY:
        strings[~np.isnan(numbers)] = list(map(repr, numbers[~np.isnan(numbers)].tolist()))
    return strings


def fed_strings(batch: Batch, name: str) -> np.ndarray:
    """A column of the batch's whole table as it is written, with "" for a blank."""
    cells = batch.frame[find_column(batch.frame.columns, name, "features", "the input")]
    return np.array(texts(cells).to_numpy(object, na_value=""))
