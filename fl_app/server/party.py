"""A party's model: its own, improved by the shared one. Sites and comparisons both make it here.

What a party does with the shared model on its own rows costs no privacy.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd

from fl_app.config.settings import Settings
from fl_app.data.labels import class_indices, merge_classes, stray_labels
from fl_app.data.splits import Split
from fl_app.inference.blend import aligned
from fl_app.inference.evaluation import evaluate
from fl_app.inference.saved_model import Model
from fl_app.server import one_party
from fl_app.server.blend_fitting import NumericValidation, Validation, choose_margin, fit_blend
from fl_app.server.one_party import Fit
from fl_app.tasks.population import Population
from fl_app.tasks.task import Rows

# Of the summed validation loss, in nats. The round was chosen on those rows, so less may be luck.
_GAIN_FROM_FINE_TUNING = 3.0


@dataclass(frozen=True, eq=False)
class PartyModel:
    """A party's model, which has trained on no validation or test row, and what went into it."""

    model: Model
    shared: Model  # as the federation gave it
    own: Fit | None  # None if the party's rows are too few; `model` is then the shared one
    fine_tuned: Fit | None  # the shared model trained further, where the sums were exact

    @property
    def fine_tuning_rounds(self) -> int:
        """For how many rounds the blend's shared part was trained further at the party."""
        is_used = self.fine_tuned and self.model.shared is self.fine_tuned.model
        return self.fine_tuned.choice.round if self.fine_tuned and is_used else 0

    def refitted(self, population: Population) -> Model:
        """The model after the same training on other rows. Its weights and threshold stay."""
        spec = self.model.spec
        if not (self.own and spec.blend):
            return self.model
        partner = self.shared
        if self.fine_tuned and self.fine_tuning_rounds:
            settings, rounds = self.fine_tuned.settings, self.fine_tuning_rounds
            partner = one_party.fine_tune(settings, population, partner, rounds).model
        blend = one_party.train_again(self.own, population).blended_with(partner, spec.blend)
        return replace(blend, spec=blend.spec.but(margin=spec.margin))


@dataclass(frozen=True, eq=False)
class Party:
    """One party with all that it has. It trains each lone model once, however often it blends.

    >>> party = Party(population, candidates_alone(settings, classes, rows))
    >>> party.model_with(shared).model.logits(rows)
    """

    population: Population  # read without protection, as the rows of one client
    candidates: Sequence[Settings]  # the ways in which it tries to train alone
    _alone: dict[tuple[str, ...], Fit | None] = field(default_factory=dict, init=False)

    def alone(self, classes: tuple[str, ...]) -> Fit | None:
        """The best that it can do with nothing from the others. None if its rows are too few."""
        if classes not in self._alone:
            self._alone[classes] = one_party.train_alone(self.candidates, self.population, classes)
        return self._alone[classes]

    def model_with(self, shared: Model, exact: Settings | None = None) -> PartyModel:
        """Its own model blended with the shared one, and calibrated.

        Where the sums were exact, `exact` has the settings for training the shared one further.
        """
        fine_tuned = one_party.fine_tune(exact, self.population, shared) if exact else None
        own = self._own_part(shared)
        if own is None:
            return PartyModel(shared, shared, None, fine_tuned)

        rows = self._validation_rows(own.model)
        weights = np.ones(len(rows)) if rows.weights is None else _with_mean_of_one(rows.weights)
        kind = NumericValidation if shared.spec.agreed.quantity else Validation
        validation = kind(own.model.task.targets(rows, own.model.spec.agreed), weights)
        own_logits, places = own.model.logits(rows), own.model.places_of(shared)
        factor, offset = own.model.units_of(shared)
        partner = shared
        own_part, shared_part = aligned(own_logits, factor * shared.logits(rows) + offset, places)
        if fine_tuned:
            tuned_logits = factor * fine_tuned.model.logits(rows) + offset
            _, tuned_part = aligned(own_logits, tuned_logits, places)
            if validation.loss(shared_part) - validation.loss(tuned_part) > _GAIN_FROM_FINE_TUNING:
                partner, shared_part = fine_tuned.model, tuned_part

        blend = fit_blend(own_part, shared_part, validation, exact=exact is not None)
        model = own.model.blended_with(partner, blend)
        scores = evaluate(model, self.population.rows_of(Split.VALIDATION)).scores
        margin = choose_margin(scores, own.settings.threshold)
        model = replace(model, spec=model.spec.but(margin=margin))
        return PartyModel(model, shared, own, fine_tuned)

    def _own_part(self, shared: Model) -> Fit | None:
        """The lone model, or with shared risk one that reads that too."""
        schema = shared.spec.agreed
        classes = all_classes(self.population, shared)
        if schema.risk:
            own = one_party.train_alone(self.candidates, self.population, classes, schema.risk)
        else:
            own = self.alone(classes)
        if own is None or (own.model.places_of(shared) < 0).any():
            return None
        return own if _has_two_labels(own.model, self.population.rows_of(Split.TRAIN)) else None

    def _validation_rows(self, own: Model) -> Rows:
        """No rows unless they hold two classes, or a model that knows only one would win."""
        rows = self.population.rows_of(Split.VALIDATION)
        return rows if _has_two_labels(own, rows) else rows.take(np.zeros(0, np.int64))


def all_classes(population: Population, shared: Model) -> tuple[str, ...]:
    """The shared model's classes, and those that only this party has or was allowed to name."""
    classes, task, rows = shared.spec.agreed.classes, population.task, population.rows
    if population.dataset.roles.classes or not classes:
        return classes
    held = {*_held(rows.labels), *_held(task.names(rows))}
    held -= {*task.own_classes, *stray_labels([rows.labels])}
    names = pd.Categorical(sorted(held))
    further = names[class_indices(names, classes) < 0]
    return merge_classes([*classes, *further]) if len(further) else classes


def _held(names: pd.Categorical) -> list[str]:
    return names.remove_unused_categories().categories.tolist()


def _has_two_labels(model: Model, rows: Rows) -> bool:
    return len(np.unique(model.task.targets(rows, model.spec.agreed))) > 1


def _with_mean_of_one(weights: np.ndarray) -> np.ndarray:
    return weights / weights.mean() if weights.any() else weights
