"""The part of a comparison's report that says how it was measured."""

from fl_app.reports.page import Block, Table
from fl_app.server.summary import LABELS, Result
from fl_app.studies.compare.entries import ARMS
from fl_app.studies.intervals import NEGLIGIBLE
from fl_app.studies.wording import counted, number


def method(result: Result) -> list[Block]:
    """Paragraphs on training, on the lone models and on intervals, then a table of the models."""
    return [_training(result), _alone(result), _intervals(result), _models(result)]


def _training(result: Result) -> str:
    training = result["training"]
    limit = f"for {counted(training['cap'], 'round')} at most"
    if training["patience"]:
        limit += f", or until {training['patience']} of them have brought no gain"
    text = (
        f"Within a seed, every model has the same split. The chosen model trains {limit}. It "
        f"keeps the round with the best validation {LABELS[training['select']]}, and is scored "
        "on test rows that no model trained on."
    )
    if result["privacy"]:
        text += (
            " The private federated model is the exception: it has a noisy schema and settings "
            "of its own, trains for a fixed number of rounds and keeps the last."
        )
    return text


def _alone(result: Result) -> str:
    text = (
        "The federation's settings may not suit one party, so a network that trains alone or on "
        "pooled data also tries Adam, and keeps whichever validates better."
    )
    if "best" in result["arms"]:  # which older comparisons lack
        text += (
            " A client alone has its own vocabulary and scaling, tries the task's default model "
            "beside the chosen one, and validates on its own rows only."
        )
    return text


def _intervals(result: Result) -> str:
    if result["training"]["by_time"]:
        source = "Every seed is tested on the same rows, so intervals come from resampling them."
    else:
        source = "Seeds split one data set anew, so intervals carry Nadeau and Bengio's correction."
    return (
        f"{source} A difference is clear if its interval excludes zero and it is at least "
        f"{NEGLIGIBLE}."
    )


def _models(result: Result) -> Table:
    rows = []
    for arm, trained in result["training"]["arms"].items():
        methods = "; ".join(f"{name} ({count})" for name, count in trained["methods"].items())
        cut_short = f"{trained['capped']} of {trained['models']}"
        rows.append([ARMS[arm], methods, number(trained["best_round"], ".0f"), cut_short])
    return Table(["Model", "Trained as (how often)", "Median round kept", "Cut short"], rows)
