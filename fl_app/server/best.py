"""So that no party ends up worse off: the best of three models for its own rows."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np

from fl_app.config.settings import Settings
from fl_app.data.splits import Split
from fl_app.folder import write_config
from fl_app.inference.evaluation import evaluate
from fl_app.inference.saved_model import Model
from fl_app.server import one_party
from fl_app.server.card import with_own_scores
from fl_app.server.one_party import Fit
from fl_app.server.outcome import Outcome, describe_training
from fl_app.tasks.population import Population, describe

FEDERATED, FINE_TUNED, ALONE = "federated", "fine_tuned", "alone"
# With fewer validation rows of a class, a party's own threshold is worse than the federation's.
_ROWS_FOR_A_THRESHOLD = 50


@dataclass(frozen=True, eq=False)
class Options:
    """The models that one party can choose from, each scored on its own rows."""

    population: Population  # the party's rows, as one client's
    fits: dict[str, Fit]  # by origin

    @classmethod
    def of(cls, settings: Settings, population: Population, shared: Model, own: Fit | None) -> Self:
        """From the federation's model, which is trained further here, and the party's `own`."""
        unchanged = one_party.train(settings, population, shared.spec.agreed, shared, limit=0)
        tuned = one_party.fine_tune(settings, population, shared)
        if _rarest_validation_class(population) < _ROWS_FOR_A_THRESHOLD:
            tuned = _with_margin(tuned, shared.spec.margin)
        fits = {FEDERATED: _with_margin(unchanged, shared.spec.margin), FINE_TUNED: tuned}
        if own:
            fits[ALONE] = own
        return cls(population, fits)

    @property
    def best(self) -> str:
        """The origin of the best model on the validation rows. In doubt it is the federation's."""
        if not _rarest_validation_class(self.population):
            return FEDERATED  # a model that knows one class only would win
        return max(self.fits, key=lambda origin: self.fits[origin].merit)

    def save_best(self, folder: Path) -> None:
        """Write the best model as a run folder."""
        fit = self.fits[self.best]
        classes = fit.model.spec.agreed.classes
        party = describe(self.population, 0, classes)
        result = describe_training(fit.settings, classes, fit.history, fit.choice)
        result |= {
            "origin": self.best,
            "data": f"the rows of {party['name']}",
            "rows": party["rows"],
            "clients": 1,
            "per_client": [party],
        }
        if result["test"]:
            test = self.population.rows.take(self.population.span(Split.TEST))
            result["test"] |= evaluate(fit.model, test).own_metrics()
        write_config(fit.settings.but(output=str(folder)), folder)
        model = with_own_scores(fit.model, self.population)
        Outcome(fit.settings, model, result, fit.history, fit.choice.test).save(folder)


def _rarest_validation_class(population: Population) -> int:
    """Its rows among the validation rows. Zero unless these hold two classes or more."""
    codes = population.rows.labels.codes[population.span(Split.VALIDATION)]
    _, counts = np.unique(codes, return_counts=True)
    return int(counts.min()) if len(counts) > 1 else 0


def _with_margin(fit: Fit, margin: float) -> Fit:
    model = replace(fit.model, spec=fit.model.spec.but(margin=margin))
    return replace(fit, model=model, choice=replace(fit.choice, margin=margin))
