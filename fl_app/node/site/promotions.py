"""Which run's model is the site's current one, and the record of how each came to be or not."""

from datetime import datetime
from pathlib import Path
from typing import Literal

from filelock import FileLock
from pydantic import Field

from fl_app.config.fields import Frozen
from fl_app.errors import UserError
from fl_app.folder import write_error
from fl_app.node.site.stored import now, read_stored, write_stored

LATEST = "latest"  # in the site's folder: a link to the current run
FILE = "promotions.json"
SHARED = "shared"  # in a run's folder: a run folder with the shared model as it was delivered


class Comparison(Frozen):
    """A new model against the current one, on rows that neither has trained on."""

    metric: str
    rows: int
    new: float
    current: float
    low: float  # with `high`, the 95% interval of new less current
    high: float
    before_refit: bool  # whether both were taken as they were before they trained on all rows


class Decision(Frozen):
    """That a run's model became the current one, or was withheld."""

    time: datetime = Field(default_factory=now)
    run: str
    promoted: bool
    by: Literal["site", "owner"]
    reason: str
    previous: str | None = None  # the run that was current
    comparison: Comparison | None = None
    rows: int | None = None  # the labelled rows of the site's file in this run
    notices: tuple[str, ...] = ()  # for the owner


class Record(Frozen):
    """The content of promotions.json."""

    format: Literal[3] = 3
    decisions: tuple[Decision, ...] = ()  # the oldest first


def decisions(folder: Path) -> tuple[Decision, ...]:
    """All that were taken in a site's folder, the oldest first."""
    return (read_stored(folder / FILE, Record) or Record()).decisions


def current_run(folder: Path) -> Path | None:
    """The folder of the run whose model the site uses."""
    link = folder / LATEST
    if link.exists():
        return folder / "runs" / link.resolve().name
    # Release 0.1.0 kept no link, and its runs only the shared model.
    runs = [model.parent for model in folder.glob("runs/*/model")]
    return max((run for run in runs if not (run / SHARED).exists()), default=None)


def lock(folder: Path) -> FileLock:
    """Held from reading the current run until `decide`, since the owner may promote meanwhile."""
    return FileLock(folder / f".{FILE}.lock")


def decide(folder: Path, decision: Decision) -> Decision:
    """Record a decision with the run that was current, and carry it out."""
    current = current_run(folder)
    decision = decision.but(previous=current and current.name)
    write_stored(folder / FILE, Record(decisions=(*decisions(folder), decision)))
    if decision.promoted:
        _link(folder, decision.run)
    return decision


def promote(folder: Path, run: str) -> Decision:
    """The owner's decision for any run whose model is whole."""
    from fl_app.inference.saved_model import Model, ModelSpec  # slow to import

    runs = sorted(model.parent.name for model in folder.glob("runs/*/model"))
    if run not in runs:
        known = f"the latest with one are {', '.join(runs[-5:])}" if runs else "no run has one yet"
        raise UserError(f'This site has no model of a run "{run}"; {known}.')
    model = folder / "runs" / run / "model"
    # The site trusted this code when it joined the run.
    specs = [ModelSpec.load(file.parent) for file in model.rglob("schema.json")]
    Model.load(model, trusted=[part.target for spec in specs for part in (spec.task, spec.model)])
    with lock(folder):
        reason = "the owner chose it"
        return decide(folder, Decision(run=run, promoted=True, by="owner", reason=reason))


def link_current(folder: Path) -> None:
    """Give a kit of release 0.1.0 the link to its last model."""
    current = current_run(folder)
    if current and not (folder / LATEST).exists():
        _link(folder, current.name)


def _link(folder: Path, run: str) -> None:
    """In one step, so that a reader always finds a model."""
    draft = folder / f".{LATEST}.part"
    try:
        draft.unlink(missing_ok=True)
        draft.symlink_to(Path("runs", run))
        draft.replace(folder / LATEST)
    except OSError as error:
        raise write_error(folder / LATEST, error) from None
