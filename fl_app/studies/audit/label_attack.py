"""The label of a training row whose other columns are known, read from the trees' sums.

Deep in a tree a bin may hold one row alone. The sum of its gradients is then the row's probability
less its label, and the server can compute that probability itself.
"""

from typing import Any

import numpy as np

from fl_app.data.splits import Split
from fl_app.inference.saved_model import Model
from fl_app.learners.trees.forest import Forest
from fl_app.learners.trees.histograms import Histograms
from fl_app.learners.trees.margins import Margins
from fl_app.learners.trees.private_trees import BinSums
from fl_app.learners.trees.tree_options import TreeSettings
from fl_app.protocol.counting import encoder_of
from fl_app.protocol.messages import Plan
from fl_app.randomness import generator
from fl_app.studies.audit.wiretap import Exchange
from fl_app.targets.losses import LogLoss, as_logits, output_count, probabilities
from fl_app.tasks.population import Population

TARGETS = 400  # rows, as many from each class
_ROUNDING = 1e-5  # in a sum of hessians


class LabelReading:
    """In each round the server reads the bin in which other rows and noise blur a target least.

    The targets' labels only choose them and score the result.
    """

    def __init__(self, population: Population) -> None:
        self._population = population
        self._targets: _Targets | None = None

    def hear(self, exchange: Exchange) -> None:
        """Look up the targets' bins in one round's sums."""
        query = exchange.query
        plan = exchange.plan
        if not isinstance(query, Histograms | BinSums):
            return
        if self._targets is None:
            self._targets = _Targets(self._population, plan, len(exchange.replies))
        targets = self._targets
        targets.margins.follow(Forest.of(query.forest))
        if isinstance(query, Histograms):
            sums = [seen["histograms"] for seen in exchange.seen_by_server]
            cells = query.cells(targets.margins, np.arange(len(targets.rows)))
            targets.weigh(targets.margins.values, sums, cells, noise=0.0)
        else:
            sizes = np.array(query.sizes(plan))
            sums = [seen["sums"] / query.scales.repeat(sizes) for seen in exchange.seen_by_server]
            cells = query.bins(targets.margins) + (sizes.cumsum() - sizes)[:, None]
            noise = plan.deviation(query.sensitivity(plan).norm) / query.scales[:, None]
            targets.weigh(query.margin_values(targets.margins, plan), sums, cells, noise)

    def result(self, model: Model) -> dict[str, Any] | None:
        """The share of labels that is found, and that the model alone tells of the same rows."""
        targets = self._targets
        if targets is None:
            return None
        # The targets' classes are equally common, so the model's preference for one is taken off.
        guesses = model.logits(self._population.rows.take(targets.rows)) - np.log(targets.sizes + 1)
        readings = guesses + as_logits(targets.evidence, guesses.shape[1])
        return {
            "rows": len(targets.rows),
            "found": float(np.mean(readings.argmax(axis=1) == targets.labels)),
            "guessing": float(np.mean(guesses.argmax(axis=1) == targets.labels)),
        }


class _Targets:
    """The n rows under attack, and the evidence on each so far."""

    def __init__(self, population: Population, plan: Plan, sites: int) -> None:
        examples = population.examples(plan.schema, encoder_of(plan.settings))
        classes = len(plan.schema.classes)
        rows = generator(plan.settings.seed, "labels").permutation(population.span(Split.TRAIN))
        labels = examples.labels[rows]
        self.sizes = np.bincount(labels, minlength=classes)
        each = min(TARGETS // classes, self.sizes[self.sizes > 0].min())
        self.rows = np.sort(np.concatenate([rows[labels == k][:each] for k in range(classes)]))
        self.labels = examples.labels[self.rows]

        first_clients = [population.hosted(site, sites).start for site in range(sites)]
        self.sites = np.searchsorted(first_clients, population.owners(self.rows), side="right") - 1
        depth = TreeSettings.of(plan.settings.model).max_depth
        self.margins = Margins(examples.inputs[self.rows], newest=depth)
        # (outputs, n): the log-likelihood ratio for the output's class.
        self.evidence = np.zeros((output_count(classes), len(self.rows)))
        self.rounds = plan.settings.rounds

    def weigh(
        self,
        margins: np.ndarray,
        sums: list[np.ndarray],
        cells: np.ndarray,
        noise: float | np.ndarray,
    ) -> None:
        """`sums` has (2, outputs, cells) for each site. `cells` is (k, n), with -1 for none.

        `margins` is (outputs, n). `noise` is the deviation in all cells, or (k, 1).
        """
        seen = np.empty((2, len(self.evidence), *cells.shape))
        for site, own in enumerate(sums):
            seen[..., self.sites == site] = own[:, :, cells[:, self.sites == site]]
        chances = probabilities(margins)
        # The other rows' gradients add up to about 0, with their hessian as the variance.
        others = seen[1] - LogLoss().hessians(chances)[:, None]
        # Without noise, too small a hessian shows that the target was not in the round's sample.
        holds_target = (cells >= 0) & ((others > -_ROUNDING) | (np.asarray(noise) > 0))
        # The noise is fresh in each round, but the same rows blur the target again and again.
        blur = self.rounds * others.clip(min=0) + noise**2 + _ROUNDING
        variances = np.where(holds_target, blur, np.inf)
        clearest = variances.argmin(axis=1, keepdims=True)
        variance = np.take_along_axis(variances, clearest, axis=1)[:, 0]
        gradient = np.take_along_axis(seen[0], clearest, axis=1)[:, 0]
        self.evidence += (chances - gradient - 0.5) / variance
