"""fl-app predict run=RUN_DIR input=FILE output=FILE.csv [option=value ...]

Score new rows. The output has a row for each input row, with prediction and a p_<class> for each
class; a journey's time comes as prediction, low and high, in days. A row with a doubtful cell gets
a note in the column problem. Columns that have drifted since training are named, and if the input
has labels, the metrics for them are shown. docs/predicting.md has the details.

  keep=COLUMN,...    columns of the input to copy to the output
  explain=N          each row's N strongest reasons
  history=FILE       earlier payments or events, for a model that uses them
  trust=CLASS,...    your own classes, which the model may import
  data.rename=A:B    the input's column A is the one that training called B
  data.header=...    and the like (docs/files.md), to read the input otherwise than in training
  latest=true        a journey: one row for each case
  top=N, steps=N     a journey: the N likeliest next steps; the likely path of up to N steps

  fl-app predict run=outputs/fraud input=new.csv output=scored.csv keep=payment_id
"""

import re
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from fl_app.commands import terminal
from fl_app.commands.arguments import MODEL_OPTIONS, ModelOptions, options, path_of
from fl_app.config.fields import names
from fl_app.data.columns import NoColumn
from fl_app.errors import UserError
from fl_app.log import log

if TYPE_CHECKING:
    from fl_app.inference.file_scoring import Written
    from fl_app.inference.scorer import Scorer
    from fl_app.inference.totals import Totals

_JOURNEY_OPTIONS = ("latest", "steps", "top")
_OWN_HEADER = re.compile(rb'"prediction","(p_|low"|top_1")')


def main(arguments: list[str]) -> None:
    """Score a file, and say what was found."""
    optional = ["keep", "explain", *_JOURNEY_OPTIONS, *MODEL_OPTIONS]
    given = options(arguments, ["run", "input", "output"], optional)
    model = ModelOptions.of(given)
    source, target = path_of(given["input"]), path_of(given["output"])
    if not source.exists():
        raise UserError(f"There is no file {source}.")
    _check_target(target, source)

    from fl_app.folder import drafted
    from fl_app.inference.file_scoring import score_file, write_results
    from fl_app.inference.predictor import Predictor
    from fl_app.inference.reasons import reason_count
    from fl_app.inference.totals import Totals

    explain = reason_count(given.get("explain") or 0)
    predictor = Predictor.load(model.run, model.trusted)
    questions = {name: given[name] for name in _JOURNEY_OPTIONS if name in given}
    keep = names(given.get("keep", ""))
    spelling = model.reading | questions
    usual = predictor.scorer(**spelling)
    untold = {*model.reading, "code_page"}
    inherited = usual.reading.model_dump(exclude_defaults=True, exclude=untold)

    def score(scorer: "Scorer") -> tuple["Written", Totals]:
        totals = Totals(predictor.model)
        with drafted(target) as file:
            tables = score_file(scorer, source, keep, totals, model.history, explain)
            return write_results(tables, file), totals

    with terminal.progress(), _suggesting_a_remedy(predictor.model.spec.roles.text):
        for key, value in inherited.items():
            log.info("Reading with data.%s=%s, as in training.", key, _as_typed(value))
        written, totals = predictor.with_scorer(score, spelling)
        totals.warn(source.name)
        if written.problems:
            log.warning(
                "%s rows have a note in the column problem. The first is %s.",
                f"{written.problems:,}",
                written.first_problem,
            )
    terminal.show_table(_summary(written, totals, usual.label_note).items())
    terminal.say(f"Predictions: {target}")


@contextmanager
def _suggesting_a_remedy(text: str | None) -> Iterator[None]:
    """The model fixes which columns it reads, so the setting that named one is no remedy here."""
    try:
        yield
    except NoColumn as error:
        if error.setting == "keep":
            raise
        remedy = shlex.quote(f"data.rename=ITS_NAME={error.wanted}")
        lone = " If it is the only column, add data.delimiter=tab." if error.wanted == text else ""
        raise UserError(
            f"{error.finding}. The model needs it.{lone} If it has another name there, add {remedy}"
        ) from None


def _as_typed(value: object) -> str:
    if isinstance(value, dict):
        return ",".join(f"{old}={new}" for old, new in value.items())
    if isinstance(value, tuple):
        return ",".join(value)
    return str(value).lower() if isinstance(value, bool) else str(value)


def _summary(written: "Written", totals: "Totals", label_note: str) -> dict[str, str]:
    from fl_app.server.summary import metric_lines

    lines = {"rows": f"{written.rows:,}"}
    if written.unscored:
        lines["rows"] += f", of which {written.unscored:,} are not scored"
    if totals.values:
        lines["unseen"] = f"{totals.unseen / totals.values:.1%} of the words or categories"
    metrics = totals.metrics()
    if metrics:
        lines["labelled rows"] = f"{metrics['rows']:,.0f}"
        if label_note:
            lines["labelled rows"] += f", {label_note}"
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
