"""fl-app export run=RUN_DIR output=FILE.onnx

Write a trained model as one ONNX file that takes raw columns by name, with generated test vectors
beside it. Nothing is written unless onnxruntime scores those as predict does. docs/export.md
describes the inputs and outputs.

  fl-app export run=outputs/fraud output=fraud.onnx
"""

from importlib.util import find_spec

from fl_app.commands import terminal
from fl_app.commands.arguments import options, path_of
from fl_app.errors import UserError


def main(arguments: list[str]) -> None:
    """Export a run's model."""
    given = options(arguments, ["run", "output"])
    output = path_of(given["output"])
    if output.suffix != ".onnx":
        raise UserError(f"output={given['output']} must end in .onnx.")
    if not (find_spec("onnx") and find_spec("onnxruntime")):
        raise UserError("export needs two packages: pip install onnx onnxruntime")
    from fl_app.export.exporting import export, load_exportable

    model, *beside = export(load_exportable(path_of(given["run"])), output)
    terminal.say(f"The model is in {model}, and beside it {' and '.join(f.name for f in beside)}.")
