"""fl-app predict run=RUN_DIR input=FILE output=FILE.csv [keep=COLUMN,...] [history=FILE]
               [explain=N] [trust=CLASS,...] [latest=true] [steps=N] [top=N]

Score new rows. The output has a row for each input row: the columns in keep, then prediction and
a p_<class> for each class. A row with an unreadable cell is not scored, and gets a note in the
column problem. explain adds each row's strongest reasons. Columns that have drifted since training
are named, and if the input has labels, the metrics for them are shown. The input is read with the
training run's data.header= and the like (docs/files.md), unless you give others.
history holds earlier rows, for a model whose features need them (docs/payments.md).
For a journey, latest=true gives one row for each case, steps its likely path, and top the
likeliest next steps. A time comes as prediction, low and high, in days (docs/journeys.md).

  fl-app predict run=outputs/fraud input=new.csv output=scored.csv keep=payment_id
"""

import re
from pathlib import Path
from typing import TYPE_CHECKING

from fl_app.commands import terminal
from fl_app.commands.arguments import options
from fl_app.config.data import Reading
from fl_app.config.lists import names
from fl_app.errors import UserError
from fl_app.log import log

if TYPE_CHECKING:
    from fl_app.inference.files import Written
    from fl_app.inference.totals import Totals

SPELLING = [f"data.{key}" for key, field in Reading.model_fields.items() if not field.exclude]
_QUESTIONS = ("latest", "steps", "top")
_OWN_HEADER = re.compile(rb'"prediction","(p_|low"|top_1")')


def main(arguments: list[str]) -> None:
    """Score a file, and say what was found."""
    optional = ["keep", "explain", "trust", "history", *_QUESTIONS, *SPELLING]
    given = options(arguments, ["run", "input", "output"], optional)
    source, target = (Path(given[key]).expanduser().absolute() for key in ("input", "output"))
    if not source.exists():
        raise UserError(f"There is no file {source}.")
    history = Path(given["history"]).expanduser() if given.get("history") else None
    _check_target(target, source)

    from fl_app.folder import drafted
    from fl_app.inference.files import score_file, write_results
    from fl_app.inference.predictor import Predictor
    from fl_app.inference.reasons import reason_count
    from fl_app.inference.totals import Totals

    explain = reason_count(given.get("explain") or 0)
    predictor = Predictor.load(Path(given["run"]), names(given.get("trust", "")))
    spelling = spelling_in(given)
    questions = {name: given[name] for name in _QUESTIONS if name in given}
    scorer, totals = predictor.scorer(**spelling, **questions), Totals(predictor.model)
    with terminal.progress(), drafted(target) as file:
        inherited = scorer.reading.model_dump(exclude_defaults=True, exclude=set(spelling))
        for key, value in inherited.items():
            log.info("Reading with data.%s=%s, as in training.", key, str(value).lower())
        keep = names(given.get("keep", ""))
        tables = score_file(scorer, source, keep, totals, history, explain)
        written = write_results(tables, file)
        totals.warn(source.name)
        if written.problems:
            log.warning(
                "%s rows have a note in the column problem. The first is %s.",
                f"{written.problems:,}",
                written.first_problem,
            )
    terminal.show_table(_summary(written, totals).items())
    terminal.say(f"Predictions: {target}")


def spelling_in(given: dict[str, str]) -> dict[str, str | None]:
    """The `data.*` options, without that prefix."""
    return {key.removeprefix("data."): given[key] or None for key in SPELLING if key in given}


def _summary(written: "Written", totals: "Totals") -> dict[str, str]:
    from fl_app.server.summary import metric_lines

    lines = {"rows": f"{written.rows:,}"}
    if written.unscored:
        lines["rows"] += f", of which {written.unscored:,} are not scored"
    if totals.values:
        lines["unseen"] = f"{totals.unseen / totals.values:.1%} of the words or categories"
    metrics = totals.metrics()
    if metrics:
        lines["labelled rows"] = f"{metrics['rows']:,.0f}"
        if totals.model.task.has_cases:
            lines["labelled rows"] += ", taking a case as ended unless it is seen to be open"
    if totals.other_labels:
        lines["other labels"] = f"{totals.other_labels:,} rows have a label that is no class"
    return lines | metric_lines(metrics)


def _check_target(target: Path, source: Path) -> None:
    """Earlier predictions may be replaced, but no other file."""
    if target.suffix.lower() != ".csv":
        raise UserError(f"output must be a .csv file, not {target.name}.")
    if target.is_file() and not target.samefile(source):
        with target.open("rb") as file:
            header = file.readline(2**20)
        if not header or _OWN_HEADER.search(header):
            return
    if target.exists():
        raise UserError(f"{target} already exists; choose another output.")
