"""Building a model's graph, checking it against `predict`, and writing its files."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import onnx
import onnxruntime
import pandas as pd

from fl_app.config.own_classes import is_own_class
from fl_app.config.settings import resolve
from fl_app.errors import UserError
from fl_app.export.graph import Graph, NotExportable
from fl_app.export.module_graphs import check_exportable, model_logits
from fl_app.export.task_export import Feed, Output, TaskExport
from fl_app.folder import write_atomically
from fl_app.inference.predictor import Predictor, model_folder
from fl_app.inference.saved_model import Model, ModelSpec
from fl_app.log import silenced

UNSURE = "unsure"
_GENERATED_ROWS = 400
_HISTORY_ROWS = 200  # of these, the ones that only serve as history if the model has one
_GENERAL_DUTY = (
    f"Where {UNSURE} is true, fl-app would give another score or none. Apply NFKC to the row's "
    "strings and try again; if it stays true, do not rely on the score."
)


@dataclass(frozen=True)
class Exported:
    """A model's graph, with the means to run it here.

    >>> exported = Exported.of(fl_app.load("outputs/fraud"))
    >>> positions, feed = exported.feed(payments)
    >>> exported.run(feed)["probabilities"]
    """

    predictor: Predictor
    task: TaskExport
    outputs: dict[str, Output]
    content: bytes  # the ONNX file
    session: onnxruntime.InferenceSession

    @classmethod
    def of(cls, predictor: Predictor) -> Self:
        """Raises `NotExportable` for a model or a task that has no graph."""
        model = predictor.model
        # Not inherited, since a subclass may read its rows in any way.
        export_class = vars(type(model.task)).get("export_class")
        if not export_class:
            raise NotExportable(model.spec.task.target)
        check_exportable(model)
        graph = Graph()
        task: TaskExport = resolve(export_class)(predictor.scorer(), graph)
        outputs = task.outputs(model_logits(model, task.features))

        shaped = {name: (output.value, _shape(output)) for name, output in outputs.items()}
        proto = graph.model(shaped | {UNSURE: (graph.unsure(), ())})
        onnx.helper.set_model_props(proto, _metadata(model, task))
        content = proto.SerializeToString()
        return cls(predictor, task, outputs, content, _session(content))

    def feed(self, rows: pd.DataFrame) -> tuple[np.ndarray, Feed]:
        """The ascending positions of the rows that `predict` scores, and the graph's inputs."""
        frame, _ = self.predictor.table(rows)
        batch = self.task.scorer.read(frame, "the input")
        order = np.argsort(batch.rows.positions)
        feed = {name: values[order] for name, values in self.task.feed(batch).items()}
        return batch.rows.positions[order], feed

    def run(self, feed: Feed) -> dict[str, np.ndarray]:
        """The graph's outputs by name."""
        names = [*self.outputs, UNSURE]
        return dict(zip(names, self.session.run(names, feed), strict=True))

    def checked_vectors(self) -> dict[str, Any]:
        """Generated rows with their inputs and scores. Fails if the graph gives other scores."""
        table = self.task.generated_rows(np.random.default_rng(0), _GENERATED_ROWS)
        first = _HISTORY_ROWS if self.task.scorer.history() else 0
        with silenced():  # made-up rows have drifted, of course
            predicted = self.predictor.predict(table)
            positions, feed = self.feed(table)
        feed = {name: values[positions >= first] for name, values in feed.items()}
        positions = positions[positions >= first]
        found = self.run(feed)
        is_sure = ~found[UNSURE]
        expected = {UNSURE: found[UNSURE]}
        for name, output in self.outputs.items():
            values = predicted[list(output.columns)].to_numpy()[positions]
            expected[name] = values.reshape(found[name].shape)
            _check_equal(name, found[name][is_sure], expected[name][is_sure], output)
        return {
            "history": _records(table[:first]),
            "rows": _records(table.iloc[positions]),
            "inputs": {name: _listed(values) for name, values in feed.items()},
            "expected": {name: _listed(values) for name, values in expected.items()},
        }


def load_exportable(run: Path) -> Predictor:
    """A run's model. One that names other code than fl-app's is refused without importing it."""
    spec = ModelSpec.load(model_folder(run))
    for target in spec.task.target, spec.model.target:
        if not is_own_class(target):
            raise NotExportable(target)
    return Predictor.load(run)


def export(predictor: Predictor, path: Path) -> list[Path]:
    """Write the graph and the files beside it, or nothing if the graph fails its check."""
    exported = Exported.of(predictor)
    vectors = json.dumps(exported.checked_vectors(), ensure_ascii=False, allow_nan=False)
    beside = exported.task.side_files() | {"vectors.json": vectors.encode()}
    files = {path.with_suffix(f".{ending}"): content for ending, content in beside.items()}
    files[path] = exported.content  # last, so that it is never there without the others
    for file, content in files.items():
        write_atomically(file, content)
    return list(files)[::-1]


def _shape(output: Output) -> tuple[int, ...]:
    return (len(output.columns),) if len(output.columns) > 1 else ()


def _metadata(model: Model, task: TaskExport) -> dict[str, str]:
    """Each value is JSON."""
    spec = model.spec
    has_strings = any(given.value.dtype == object for given in task.graph.inputs.values())
    general = _GENERAL_DUTY if has_strings else f"Where {UNSURE} is true, do not rely on the score."
    terms = model.task.decision_terms(spec.agreed)
    has_threshold = spec.agreed.target.positive is not None and not terms
    facts = {
        "classes": spec.agreed.classes,
        "threshold": float(np.exp(-np.logaddexp(0, -spec.margin))) if has_threshold else None,
        **terms,
        "checksum": spec.checksum or model.fingerprint,  # the first release stored none
        "inputs": {name: given.meaning for name, given in task.graph.inputs.items()},
        "caller_must": [*task.duties(), general],
        **task.facts(),
    }
    return {name: json.dumps(fact, ensure_ascii=False) for name, fact in facts.items()}


def _session(content: bytes) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])


def _check_equal(name: str, found: np.ndarray, expected: np.ndarray, output: Output) -> None:
    if not len(found):
        raise UserError("The graph is unsure of every generated row, so nothing is written.")
    difference = np.max(abs(found - expected) / np.maximum(output.unit, abs(expected)))
    if not difference <= output.tolerance:
        raise UserError(
            f"On generated rows the graph's {name} differ from those of predict by up to "
            f"{difference:.2g}, so nothing is written."
        )


def _listed(values: np.ndarray) -> list[Any]:
    """JSON has no NaN, so null stands for it."""
    if values.dtype.kind == "f":
        return np.ma.masked_invalid(values).tolist()
    return values.tolist()


def _records(table: pd.DataFrame) -> list[dict[str, Any]]:
    return table.astype(object).where(table.notna(), None).to_dict("records")
