"""fl-app predict run=RUN_DIR input=FILE output=FILE.csv [keep=COLUMN,...] [trust=CLASS,...]

Score new rows. The output has a row for each input row: the columns in keep, then prediction and
a p_<class> for each class. If the input has labels, the figures for them are shown. The input is
read with the training run's data.header= and the like (docs/files.md), unless you give others.

  fl-app predict run=outputs/fraud input=new.csv output=scored.csv keep=payment_id
"""

from pathlib import Path

from fl_app.commands import terminal
from fl_app.commands.arguments import options
from fl_app.config.compose import names
from fl_app.config.settings import Reading
from fl_app.errors import UserError
from fl_app.log import log

_SPELLING = [f"data.{key}" for key in Reading.model_fields]


def main(arguments: list[str]) -> None:
    given = options(arguments, ["run", "input", "output"], ["keep", "trust", *_SPELLING])
    source, target = (Path(given[key]).expanduser().absolute() for key in ("input", "output"))
    if not source.is_file():
        raise UserError(f"There is no file {source}.")
    _check_target(target, source)

    from fl_app.data.writing import write_csv
    from fl_app.folder import drafted
    from fl_app.inference.predictor import Predictor, ScoringTotals
    from fl_app.protocol.metrics import Scores
    from fl_app.server.summary import metric_lines

    predictor = Predictor.load(Path(given["run"]), names(given.get("trust", "")))
    changes = {key.removeprefix("data."): given[key] or None for key in _SPELLING if key in given}
    reading, classes = predictor.reading(changes), len(predictor.classes)
    totals, rows, blank = ScoringTotals(), 0, 0
    with terminal.progress(), drafted(target) as file:
        for key, value in reading.model_dump(exclude_defaults=True, exclude=set(changes)).items():
            log.info("Reading with data.%s=%s, as in training.", key, str(value).lower())
        for table in predictor.score_file(source, reading, names(given.get("keep", "")), totals):
            write_csv(table, file, header=not rows)
            rows, blank = rows + len(table), blank + table.iloc[:, -1].isna().sum()

    lines = {"rows": f"{rows:,}"}
    if blank:
        lines["rows"] += (
            f", of which {blank:,} lack a case, activity or order and get no prediction"
        )
    if totals.values:
        lines["unseen"] = f"{totals.unseen / totals.values:.1%} of the words or categories"
    if metrics := Scores(totals.scores, classes).metrics(predictor.model.spec.margin):
        lines["labelled rows"] = f"{metrics['rows']:,.0f}"
        if predictor.model.task.has_cases:
            lines["labelled rows"] += ", taking every case as ended; open cases spoil the figures"
    if strange := totals.strange_labels:
        lines["other labels"] = f"{strange:,} rows have a label that is not one of the classes"
    terminal.show_table((lines | metric_lines(metrics)).items())
    terminal.say(f"Predictions: {target}")


def _check_target(target: Path, source: Path) -> None:
    """Earlier predictions may be replaced, but no other file."""
    if target.suffix.lower() != ".csv":
        raise UserError(f"output must be a .csv file, not {target.name}.")
    if target.is_file() and not target.samefile(source):
        with target.open("rb") as file:
            header = file.readline(2**20)
        if not header or b'"prediction","p_' in header:
            return
    if target.exists():
        raise UserError(f"{target} already exists; choose another output.")
