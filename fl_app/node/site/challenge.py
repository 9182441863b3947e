"""Whether a site's new model may take the place of its current one.

The current model has trained on all rows of its day, so only rows that came since can test it. The
new one is tested on the newest of those, after it has trained on all the others. Where too few rows
are new, both are tested as they were before they trained on all rows.
"""

import shutil
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors.numpy

from fl_app.config.data import Tag, tagged
from fl_app.config.settings import Settings
from fl_app.data.columns import column_key
from fl_app.data.splits import Split
from fl_app.errors import UserError
from fl_app.folder import write_atomically
from fl_app.inference.evaluation import Bootstrap, Evaluation, paired_difference
from fl_app.inference.saved_model import Model
from fl_app.log import log
from fl_app.node.site.policy import Site
from fl_app.node.site.promotions import Comparison
from fl_app.randomness import mix
from fl_app.server.party import PartyModel
from fl_app.server.trivial import ranks_backwards, verdict_metric
from fl_app.targets.metrics import LABELS, LOWER_IS_BETTER
from fl_app.targets.significance import NEGLIGIBLE, advantage
from fl_app.tasks.encoders.column_cells import hash_rows
from fl_app.tasks.population import Population, load_population

TESTED = "tested"  # in a run's folder: a run folder with the model before it trained on all rows
ROWS_FILE = "rows.safetensors"  # in a run's folder: hashes of the rows that it has learnt from
_RARE_SHARE = 1 / 3
_ENOUGH_ROWS = 10  # beside those of the commonest class


class Verdict(NamedTuple):
    """Whether to promote, and why."""

    promoted: bool
    reason: str
    comparison: Comparison | None = None


@dataclass(frozen=True, eq=False)
class Challenger:
    """A site's new model, with the site's file as it reads it."""

    made: PartyModel
    settings: Settings
    population: Population  # split into training, validation and test rows
    everything: Population  # the same file, with all rows as training rows

    def keep(self, run: Path, served: Model) -> None:
        """Write what a later challenger needs to know of this run, whose model is `served`."""
        self.made.model.save(run / TESTED / "model")
        held_out = _row_hashes(served, self.population)[self.population.span(Split.TEST)]
        learnt = np.unique(_row_hashes(served, self.everything))
        hashes = {"all": learnt, "before_test": np.setdiff1d(learnt, held_out)}
        schema = served.spec.agreed
        if schema.target.positive:
            labels = self.everything.task.targets(self.everything.rows, schema)
            hashes["positive_share"] = np.array([np.mean(labels == 1)])
        write_atomically(run / ROWS_FILE, safetensors.numpy.save(hashes))

    def judged(self, site: Site, run: Path, has_shrunk: bool) -> Verdict:
        """Against the model of the current `run`. If the file `has_shrunk`, doubt withholds."""
        try:
            current = Model.load(run / "model", trusted=site.trust)
            if _question(current) != _question(self.made.model):
                return Verdict(False, "it predicts something else than the current model")
            contest = self._contest(site, run, current)
        except UserError as error:
            log.warning("%s", error)  # it may quote a row, and the reason goes to auditors
            cause = error.public or "the site's log says why"
            return Verdict(False, f"it cannot be compared with the current model: {cause}")
        if contest is None:
            return Verdict(False, "too few labelled rows are new to both it and the current model")
        verdict = contest.verdict(self.settings, has_shrunk)
        swap = verdict.promoted and _swapped_shares(run, current, contest.rows)
        return Verdict(False, swap, verdict.comparison) if swap else verdict

    def _contest(self, site: Site, run: Path, current: Model) -> "_Contest | None":
        theirs = self._as_read_by(current, site)
        test = self.population.span(Split.TEST)
        _, ours, numbers = np.intersect1d(
            self.population.origins()[test], theirs.origins(), return_indices=True
        )
        order = np.argsort(ours)  # the events of a case stay in their order
        rows = _PairedRows(self.population, test[ours[order]], theirs, numbers[order])
        rows = rows.known_to(current)

        hashes = _row_hashes(current, theirs)[rows.their_numbers]
        learnt = _learnt_rows(run)
        fresh = rows.take(~np.isin(hashes, learnt["all"]))
        held_out = rows.take(~np.isin(hashes, learnt["before_test"]))
        if fresh.evidence(current) < min(_ENOUGH_ROWS, held_out.evidence(current)):
            before = Model.load(run / TESTED / "model", trusted=site.trust)
            return _Contest(self.made.model, before, held_out, before_refit=True)
        if not fresh.evidence(current):
            return None
        is_tested = np.isin(self.everything.origins(), self.population.origins()[fresh.numbers])
        new = self.made.refitted(self.everything.only_rows(~is_tested))
        return _Contest(new, current, fresh, before_refit=False)

    def _as_read_by(self, model: Model, site: Site) -> Population:
        """All rows of the file, with the features that a model of other settings needs."""
        needed = {name: getattr(model.spec.roles, name) for name in tagged(Tag.MODEL)}
        ours = self.everything.dataset.roles
        same_roles = ours.but(**needed).but(columns=ours.columns) == ours
        has_columns = set(model.spec.roles.columns) <= set(ours.columns)
        if same_roles and has_columns and model.spec.task == self.settings.task:
            return self.everything
        settings = self.settings.but(
            task=model.spec.task,
            data=self.settings.data.but(**needed, drop=()),
            split=self.settings.split.but(hold_out=False),
        )
        return load_population(settings, site.name).for_target(model.spec.agreed.target)


@dataclass(frozen=True, eq=False)
class _PairedRows:
    """The same rows of a file, by their numbers in our reading and in the current model's."""

    ours: Population
    numbers: np.ndarray
    theirs: Population
    their_numbers: np.ndarray

    def take(self, mask: np.ndarray) -> "_PairedRows":
        return replace(self, numbers=self.numbers[mask], their_numbers=self.their_numbers[mask])

    def known_to(self, model: Model) -> "_PairedRows":
        """Without the rows of a class that the model has never heard of."""
        return self.take(model.spec.agreed.target.is_known(self.labels(model)))

    def evidence(self, model: Model) -> int:
        """How many rows have another label than the commonest."""
        _, counts = np.unique(self.labels(model), return_counts=True)
        return int(counts.sum() - counts.max(initial=0))

    def labels(self, model: Model) -> np.ndarray:
        """(N,): as that model's target reads them."""
        return self.ours.task.targets(self.ours.rows.take(self.numbers), model.spec.agreed)


@dataclass(frozen=True, eq=False)
class _Contest:
    new: Model
    current: Model
    rows: _PairedRows
    before_refit: bool

    def verdict(self, settings: Settings, has_shrunk: bool) -> Verdict:
        task, rows = self.rows.ours.task, self.rows.ours.rows.take(self.rows.numbers)
        current_logits = self.current.logits(self.rows.theirs.rows.take(self.rows.their_numbers))
        bootstrap = Bootstrap(task, rows, settings.seed)
        new, current = (
            bootstrap.metrics(logits, model.spec.agreed, model.spec.margin)
            for model, logits in [(self.new, self.new.logits(rows)), (self.current, current_logits)]
        )
        metric = verdict_metric(settings.select, current[0])
        lead = paired_difference(new, current, metric)
        if lead["mean"] is None:
            return Verdict(False, "it cannot be compared with the current model")
        levels = {"new": new[0][metric], "current": current[0][metric]}
        about = {"metric": metric, "rows": len(rows), "before_refit": self.before_refit}
        interval = {end: lead[end] for end in ("low", "high")}
        comparison = Comparison.model_validate(about | levels | interval)
        figures = (
            f"{LABELS[metric]} {comparison.new:.3f} against {comparison.current:.3f} on "
            f"{len(rows):,} rows that neither has trained on"
        )

        of_current = Evaluation.of(task, self.current.spec.agreed, rows, current_logits)
        if ranks_backwards(of_current.scores):
            reason = "the current model ranks the new rows backwards, as swapped labels cause"
            return Verdict(False, f"{reason} ({figures})", comparison)
        sign = advantage(lead, metric)
        if sign < 0:
            reason = "it is clearly worse than the current model"
            return Verdict(False, f"{reason}: {figures}", comparison)
        deficit = lead["mean"] if metric in LOWER_IS_BETTER else -lead["mean"]
        is_doubtful = deficit > NEGLIGIBLE or self.rows.evidence(self.current) < _ENOUGH_ROWS
        if has_shrunk and is_doubtful:
            reason = "it has learnt from far fewer rows, and is not shown to be as good"
            return Verdict(False, f"{reason}: {figures}", comparison)
        standing = "clearly better than" if sign else "not clearly worse than"
        return Verdict(True, f"it is {standing} the model before it: {figures}", comparison)


def copy_learnt_rows(tested: Path, run: Path) -> None:
    """A run that only refits the shared model has learnt from the rows of the `tested` one."""
    shutil.copytree(tested / TESTED, run / TESTED, dirs_exist_ok=True)
    write_atomically(run / ROWS_FILE, (tested / ROWS_FILE).read_bytes())


def _question(model: Model) -> tuple[object, ...]:
    """What a model predicts. Only models of one question can be compared."""
    asked = model.spec.task.question
    if model.task.is_table:  # the setting may have been left to the label
        asked["predict"] = "number" if model.spec.agreed.quantity else "class"
    return asked, column_key(model.spec.roles.label or ""), model.spec.agreed.target.positive


def _swapped_shares(run: Path, current: Model, rows: _PairedRows) -> str | None:
    """A reason to withhold, if the rare one of two classes has become the common one.

    Ranking need not show it: a counterparty's fraud rate is swapped along with the labels.
    """
    stored = _learnt_rows(run).get("positive_share")
    if stored is None:
        return None
    before, now = stored.item(), float(np.mean(rows.labels(current) == 1))
    if min(before, now) > _RARE_SHARE or max(before, now) < 1 - _RARE_SHARE:
        return None
    return (
        f'"{current.spec.agreed.target.positive}" was {before:.1%} of the rows and is {now:.1%} of '
        "the new ones, as swapped labels cause"
    )


def _learnt_rows(run: Path) -> dict[str, np.ndarray]:
    """Runs before format 3 kept no hashes. Their models did not train on the test rows."""
    if not (run / ROWS_FILE).exists():
        return dict.fromkeys(["all", "before_test"], np.zeros(0, np.uint64))
    try:
        return safetensors.numpy.load_file(run / ROWS_FILE)
    except (OSError, safetensors.SafetensorError):
        raise UserError(f"{run / ROWS_FILE} is damaged.") from None


def _row_hashes(model: Model, population: Population) -> np.ndarray:
    """(rows,) uint64 by which a row is known again in a later export, from what the model reads."""
    rows, roles = population.rows, model.spec.roles
    hashes = rows.keys
    if roles.columns and not (roles.text or roles.equal_rows == "events"):
        keys = map(column_key, roles.columns)
        hashes = hash_rows({key: rows[key] for key in keys if rows.has_cells(key)}, len(rows))
    times = population.times()
    if times is None:
        return hashes
    return mix(hashes, times.astype(np.float64).view(np.uint64))
