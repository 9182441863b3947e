"""What fl-app's models are held against: trivial guesses, the model in use and scikit-learn."""

from dataclasses import replace

import numpy as np

from fl_app.data.splits import Split
from fl_app.inference.evaluation import Evaluation
from fl_app.randomness import generator
from fl_app.server import one_party
from fl_app.server.trivial import baseline_logits
from fl_app.studies.compare import scikit_learn
from fl_app.studies.compare.setup import Setup
from fl_app.studies.compare.trial import Entry, Trial
from fl_app.targets.metrics import Scores
from fl_app.tasks.task import Schema

_ANY_NETWORK = "fl_app.tasks.models.MLP"  # whose input is the task's own encoding


def baselines(setup: Setup) -> list[Entry]:
    """Every arm that no learner of ours trains."""
    trial = Trial(setup.plain, setup.population, setup.alone)
    settings = setup.plain.but(model=setup.plain.model.but(target=_ANY_NETWORK), init=None)
    schema = one_party.own_schema(settings, trial.party(), setup.classes)
    if schema is None:
        return []  # the federation fails too, and says why
    pooled = _Baselines(trial, schema)
    rows = trial.population.rows
    if schema.quantity:
        return [pooled.mean(), pooled.other_tool()]
    entries = [pooled.commonest("majority", groups=np.zeros(len(rows), np.int64))]
    steps = trial.population.task.current_steps(rows)
    if steps is not None:
        _, groups = np.unique(steps, return_inverse=True)
        entries.append(pooled.commonest("successor", groups))
        entries.append(pooled.chance())
    if rows.baseline is not None:
        entries.append(pooled.model_in_use(rows.baseline))
    if len(np.unique(pooled.labels[trial.span(Split.TRAIN)])) > 1:
        entries.append(pooled.other_tool())
    return entries


class _Baselines:
    """Makes the entries of one seed, from the pooled rows."""

    def __init__(self, trial: Trial, schema: Schema) -> None:
        self.trial = trial
        self.schema = schema
        self.labels = trial.population.task.targets(trial.population.rows, schema)
        self.train, self.validation, self.test = map(trial.span, Split)
        weights = trial.population.rows.weights
        self.weights = np.ones(len(self.train)) if weights is None else weights[self.train]

    def commonest(self, arm: str, groups: np.ndarray) -> Entry:
        """Each row is given the class shares among the training rows of its group (N,)."""
        classes = len(self.schema.classes)
        counts = np.zeros((groups.max() + 1, classes))
        np.add.at(counts, (groups[self.train], self.labels[self.train]), self.weights)
        prior = (counts.sum(axis=0) + 1) / (counts.sum() + classes)
        table = np.log(counts + prior)
        metrics = self._validated(table[groups[self.validation]]).metrics()
        history = [{f"validation_{name}": value for name, value in metrics.items()}]
        return self.trial.enter(arm, table[groups[self.test]], self.schema, 0.0, history=history)

    def mean(self) -> Entry:
        """Each row is given the mean of a quantity."""
        mean = np.average(self.labels[self.train], weights=self.weights)
        logits = np.full((len(self.labels), 1), mean)
        return self._enter("majority", logits[self.validation], logits[self.test])

    def chance(self) -> Entry:
        """A random class for each row, with all but equal probabilities."""
        random = generator(self.trial.settings.seed, "chance")
        logits = 1e-3 * random.random((len(self.test), len(self.schema.classes)))
        return self.trial.enter("chance", logits, self.schema, 0.0)

    def model_in_use(self, scores: np.ndarray) -> Entry:
        """The scores (N,) of `data.baseline`, with a threshold that is set like the others'."""
        logits = baseline_logits(scores)
        entry = self._enter("baseline", logits[self.validation], logits[self.test])
        # A score need not be a probability.
        metrics = [row | {"loss": None} for row in entry.metrics]
        return replace(entry, metrics=metrics, curves=None)

    def other_tool(self) -> Entry:
        """What scikit-learn makes of the pooled rows."""
        model = scikit_learn.fit(self.trial.population, self.schema, self.trial.settings.seed)
        entry = self._enter("scikit_learn", model.logits(self.validation), model.logits(self.test))
        return replace(entry, method=model.method)

    def _enter(self, arm: str, validation: np.ndarray, test: np.ndarray) -> Entry:
        margin = self._validated(validation).choose_margin(self.trial.settings.threshold)
        return self.trial.enter(arm, test, self.schema, margin)

    def _validated(self, logits: np.ndarray) -> Scores:
        population = self.trial.population
        rows = population.rows.take(self.validation)
        return Evaluation.of(population.task, self.schema, rows, logits).scores
