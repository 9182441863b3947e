"""What a task is: the class through which the rest of the package reaches a job."""

import inspect
from abc import abstractmethod
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import pandas as pd

from fl_app.config.data import Data
from fl_app.config.settings import Component, Settings, resolve
from fl_app.data.columns import column
from fl_app.data.labels import categorical, class_indices, read_labels
from fl_app.errors import UserError
from fl_app.log import log
from fl_app.tasks.encoders.encoder import Encoder, Schema
from fl_app.tasks.rows import Rows

if TYPE_CHECKING:
    from fl_app.tasks.dataset import Dataset
    from fl_app.tasks.source import SourceFile

__all__ = ["Rows", "Schema", "Task", "build", "column", "labels_of"]


class Task(Encoder):
    """Reads one kind of table. It is also the encoder of any model that names no other.

    Only `roles`, `rows` and an encoder's methods must be written; docs/extending.md has examples.
    """

    # A job's other parts, by dotted name, so that prediction imports no server and no charts.
    scorer_class: ClassVar[str | None] = None  # a `Scorer`: notes, output columns and history
    run_hooks_class: ClassVar[str | None] = None  # a `RunHooks`: further sums and results
    report_function: ClassVar[str | None] = None  # from result.json to sections; built-in jobs only
    export_class: ClassVar[str | None] = None  # a `TaskExport`; subclasses do not inherit it

    has_cases: ClassVar[bool] = False  # whether a row depends on others of its case
    has_entities: ClassVar[bool] = False  # whether `Rows.keys` follow `data.entity`
    has_texts: ClassVar[bool] = False  # whether the model reads `rows["text"]`
    is_table: ClassVar[bool] = False  # whether every column without a role is a feature
    takes_records: ClassVar[bool] = False  # whether `rows` also reads `Records`, which is faster

    @property
    def own_classes(self) -> tuple[str, ...]:
        """The classes that no file spells out."""
        return ()

    @property
    def needs_found(self) -> tuple[str, ...]:
        """The fields of `FoundDates` that reading needs under DP. The class then takes `found`."""
        return ()

    # Reading.

    @abstractmethod
    def roles(self, frame: pd.DataFrame, data: Data, where: str) -> Data:
        """`data` with every column that the task needs named. `where` names the table."""

    def settled_roles(self, frame: pd.DataFrame, data: Data, where: str) -> Data:
        """The roles of a training file, once `data.contracts` say what its columns hold."""
        return data

    @abstractmethod
    def rows(self, frame: pd.DataFrame, data: Data, where: str) -> Rows:
        """Normalise a table. `data.label` is None when there is only something to predict."""

    def training_rows(self, frame: pd.DataFrame, data: Data, where: str, private: bool) -> Rows:
        """The rows to learn from. With `private`, as under DP, none may depend on another."""
        rows = self.rows(frame, data, where).labelled()
        if len(rows) < len(frame):
            dropped = len(frame) - len(rows)
            log.warning(
                "%s: %s of %s rows have no label and are left out.", where, dropped, len(frame)
            )
        return rows

    def with_timeline(self, frame: pd.DataFrame, file: "SourceFile") -> "SourceFile":
        """The training file with a `Timeline`, if its rows depend on those of other files."""
        return file

    def identifying_inputs(self, rows: Rows) -> list[np.ndarray]:
        """The inputs by which a resumed run knows its data again."""
        return list(rows.inputs.values())

    def final_classes(self, schema: Schema) -> tuple[str, ...]:
        """The model's classes, once a step's counts are in `schema.encoder`."""
        return schema.classes

    def targets(self, rows: Rows, schema: Schema) -> np.ndarray:
        """(N,): each row's place among the final classes, or -1; or its standardised quantity."""
        return class_indices(rows.labels, schema.classes)

    def own_decisions(self, rows: Rows, logits: np.ndarray, schema: Schema) -> np.ndarray | None:
        """(N,): each row's predicted class, if that takes more than its logits and a threshold."""
        return None

    def decision_terms(self, schema: Schema) -> dict[str, Any]:
        """For the card and the export: what `own_decisions` go by, in place of a threshold."""
        return {}

    def own_sums(self, rows: Rows, logits: np.ndarray, schema: Schema) -> np.ndarray:
        """A vector that adds up over rows, for metrics that classes alone do not give."""
        return np.zeros(0)

    def own_metrics(self, sums: np.ndarray) -> dict[str, float | None]:
        """The metrics from a total of `own_sums`."""
        return {}

    # Encoding.

    def terms(self, settings: Settings, roles: Data) -> dict[str, Any]:
        """JSON values for `Schema.terms`: what the model must know of the run and the roles."""
        return {}

    def derived_columns(self, column: str, schema: Schema) -> list[str]:
        """The features that the task computes from a column with a monotone constraint."""
        return []

    def shared_columns(self, table: dict[str, Any]) -> tuple[str, ...]:
        """The features that a table from `RunHooks.share` adds."""
        return ()

    def with_shared(self, rows: Rows, schema: Schema) -> Rows:
        """The rows with what the schema adds to them, such as the features of `schema.risk`."""
        return rows

    def linear_encoder(self) -> Encoder:
        """What gives a linear model its input."""
        return self

    def tree_encoder(self, max_bin: int) -> Encoder | None:
        """What gives the trees their bins, if they read more than a table's columns."""
        return None

    def pretrained_encoder(self, name: str, revision: str | None) -> Encoder:
        """What embeds the rows with a pretrained model."""
        raise UserError("model=pretrained reads texts; choose task=spam or another model.")

    def needs_clock(self, schema: Schema) -> bool:
        """Whether the model has learnt from dates, so that a bare number is no time to it."""
        return False

    # What users are told.

    def finds_roles(self, frame: pd.DataFrame) -> bool:
        """Whether the table can be read although no setting names a column."""
        return False

    def advice(self, frame: pd.DataFrame, data: Data) -> list[str]:
        """What `inspect` suggests, from a table's first rows."""
        return []

    def warnings(self, dataset: "Dataset", settings: Settings) -> Iterable[str]:
        """Before training: what about the rows of all files would make the results mislead."""
        return ()

    def check_all_rows(self, rows: Rows) -> None:
        """Refuse a simulation's rows. A site is not checked, as others may have what it lacks."""

    def purpose(self) -> str | None:
        """For the model card: what is predicted, unless that is simply a row's label."""
        return None

    def days(self, dataset: "Dataset") -> np.ndarray | None:
        """For the model card: the days since 1970 of the rows, if only the task can tell."""
        return None

    def current_steps(self, rows: Rows) -> np.ndarray | None:
        """(N,): where each row of a sequence stands. `compare` guesses what usually follows."""
        return None

    def names(self, rows: Rows) -> pd.Categorical:
        """The class name that each row spells out, of which a site tells the common ones."""
        return rows.labels


def labels_of(frame: pd.DataFrame, data: Data, where: str) -> pd.Categorical:
    """Each row's label; all are blank if the table has no label column."""
    if data.label is None:
        return categorical(np.full(len(frame), -1), ())
    return read_labels(column(frame, data, "label", where), data)


def build(component: Component, **known: Any) -> Any:
    """Call the class that `_target_` names with those of the settings that it takes."""
    target = resolve(component.target)
    signature = inspect.signature(target)
    offered = component.model_dump() | known
    arguments = {name: value for name, value in offered.items() if name in signature.parameters}
    try:
        return target(**arguments)
    except (TypeError, ValueError) as error:
        reason = " ".join(str(error).split()).partition(" [type=")[0]
        raise UserError(f"Cannot build {component.target}: {reason}.") from None
