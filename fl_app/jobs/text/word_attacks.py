"""Attacks that tell from a run's messages which hash buckets of words a site has used.

A word's weights get a gradient only where the word occurs: Melis et al., Exploiting Unintended
Feature Leakage in Collaborative Learning (IEEE S&P 2019).

The attacker has a dictionary, and knows how common words are from texts outside training.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Self, cast

import numpy as np
from scipy.stats import median_abs_deviation
from torch import nn

from fl_app.data.splits import Split
from fl_app.inference.saved_model import Model, build_module
from fl_app.jobs.text.disguises import Undisguiser
from fl_app.jobs.text.ngrams import NgramEncoder, hashed_words, word_buckets
from fl_app.jobs.text.vocabulary import FIRST_WORD, PADDING, WordEncoder, hashed_texts, padded
from fl_app.learners.linear.gradients import Gradient
from fl_app.learners.linear.private_linear import ClippedGradient
from fl_app.learners.network.local_training import TrainingQuery
from fl_app.learners.network.private_rounds import ClippedGradients, ClippedUpdates
from fl_app.learners.network.weights import Layout
from fl_app.protocol.messages import Plan
from fl_app.protocol.query import Arrays
from fl_app.randomness import generator
from fl_app.studies.audit.wiretap import Exchange, counts_words
from fl_app.tasks.population import Population
from fl_app.tasks.task import build

_NOISE_DEVIATIONS = 3  # of the noise, that a value must reach
_COUNT_ROUNDING = 1e-6  # for the secure sum's rounding of a count
_SQUARED_ROUNDING = 1e-10  # the squared change of an embedding that float32 weights can fake


class Claim(NamedTuple):
    """What one observer concludes from one kind of evidence."""

    observer: str
    evidence: str
    buckets: list[np.ndarray]  # those that it ascribes to each site


class WordAttacks:
    """All attacks on the words of one run."""

    def __init__(self, sites: int) -> None:
        self._sites = sites
        self._attacks = _UpdateAttack(sites), _GradientAttack(), _CountAttack()

    def hear(self, exchange: Exchange) -> None:
        """Pass an exchange on to each attack."""
        for attack in self._attacks:
            attack.hear(exchange)

    def recoveries(
        self, model: Model, population: Population, length: int | None
    ) -> list[dict[str, Any]]:
        """The metrics of each attack, on each text's first `length` words or on all of them."""
        dictionary = _Dictionary.of(model, population, length)
        in_vocabulary = np.isin(dictionary.buckets, vocabulary_of(model))
        claims = self.claims(model)
        return [_recovery(claim, dictionary, in_vocabulary, population) for claim in claims]

    def claims(self, model: Model) -> Iterator[Claim]:
        """The conclusions of the attacks that apply to this model."""
        vocabulary = vocabulary_of(model)
        for attack in self._attacks:
            yield from attack.claims(vocabulary)
        if model.spec.agreed.encoder.keys() & {"idf", "vocabulary"}:
            yield Claim("model holder", "vocabulary", [vocabulary] * self._sites)
        else:  # every bucket is a feature
            weights = model.module.state_dict()["weights"].numpy()[: len(vocabulary)]
            yield Claim("model holder", "weights", [_clear_of_noise(weights)] * self._sites)


def vocabulary_of(model: Model) -> np.ndarray:
    """The buckets that have weights in a text model, in their order."""
    if isinstance(model.encoder, NgramEncoder):
        return np.flatnonzero(model.encoder.vocabulary(model.spec.agreed).columns >= 0)
    return np.array(model.spec.agreed.encoder["vocabulary"], np.int64)


class _CountAttack:
    """The server reads the counts. A site knows that words too rare in its own are another's."""

    def __init__(self) -> None:
        self._by_server: list[np.ndarray] = []
        self._common_at_site: list[np.ndarray] = []

    def hear(self, exchange: Exchange) -> None:
        if not counts_words(exchange):
            return
        settings, exact = exchange.plan.settings, exchange.plan.protection.exact
        sites = len(exchange.replies)
        # DP scales counts down, so they no longer say how many sites may share a word.
        sharing = sites if exchange.masked and exact else 1
        self._by_server = [_likely_used(seen["0"], sharing) for seen in exchange.seen_by_server]
        if exact:
            own_counts = (exchange.own(site)["0"] for site in range(sites))
            least = settings.task.min_count
            self._common_at_site = [np.flatnonzero(counts >= least) for counts in own_counts]

    def claims(self, vocabulary: np.ndarray) -> Iterator[Claim]:
        if self._by_server:
            yield Claim("server", "word counts", self._by_server)
        if self._common_at_site:
            foreign = [np.setdiff1d(vocabulary, own) for own in self._common_at_site]
            yield Claim("another site", "vocabulary less its own words", _of_neighbours(foreign))


class _GradientAttack:
    """The server reads which features have a gradient."""

    def __init__(self) -> None:
        self._sums: Any = None  # (sites, features, outputs), over all rounds
        self._noised = False

    def hear(self, exchange: Exchange) -> None:
        if not isinstance(exchange.query, Gradient | ClippedGradient):
            return
        self._noised = not exchange.plan.protection.exact
        gradients = np.stack([seen["gradient"][:-1] for seen in exchange.seen_by_server])
        if not self._noised:
            gradients = np.abs(gradients).max(axis=2, keepdims=True)  # so that none cancel
        self._sums = gradients if self._sums is None else self._sums + gradients

    def claims(self, vocabulary: np.ndarray) -> Iterator[Claim]:
        if self._sums is None:
            return
        find = _clear_of_noise if self._noised else np.flatnonzero
        of_words = self._sums[:, : len(vocabulary)]  # any columns' features follow
        yield Claim("server", "updates", [vocabulary[find(sums)] for sums in of_words])


class _UpdateAttack:
    """The server reads which embeddings a site moves, and a site which ones the others move."""

    def __init__(self, sites: int) -> None:
        self._places: np.ndarray | None = None  # (words, width) in the flat weights
        self._last_round: tuple[np.ndarray, list[np.ndarray]] | None = None
        # For each site, each embedding's squared change over all rounds.
        self._sent: list[Any] = [0.0] * sites
        self._foreign: list[Any] = [0.0] * sites  # in the model, apart from the site's own update
        self._rounds = 0

    def hear(self, exchange: Exchange) -> None:
        if not isinstance(exchange.query, TrainingQuery | ClippedGradients | ClippedUpdates):
            return
        if exchange.request.round == 1:
            self._places = _embedding_places(exchange.plan)
        if self._places is None:
            return
        self._rounds += 1
        embeddings = exchange.query.weights[self._places]
        if self._last_round:
            before, own_updates = self._last_round
            for site, own in enumerate(own_updates):
                self._foreign[site] += _squares_apart_from(own, embeddings - before)
        for site, seen in enumerate(exchange.seen_by_server):
            self._sent[site] += (self._update(seen) ** 2).sum(axis=1)
        sites = range(len(self._sent))
        self._last_round = embeddings, [self._update(exchange.own(site)) for site in sites]

    def claims(self, vocabulary: np.ndarray) -> Iterator[Claim]:
        if self._rounds:
            yield Claim(
                "server", "updates", [vocabulary[_moved_embeddings(s, 0)] for s in self._sent]
            )
        if self._rounds > 1:
            foreign = [
                vocabulary[_moved_embeddings(squares, _SQUARED_ROUNDING)]
                for squares in self._foreign
            ]
            yield Claim("another site", "each round's model", _of_neighbours(foreign))

    def _update(self, answer: Arrays) -> np.ndarray:
        return answer["update" if "update" in answer else "gradient"][self._places]


def _of_neighbours(findings: list[np.ndarray]) -> list[np.ndarray]:
    """Each site is attacked by the one before it."""
    return [findings[-1], *findings[:-1]]


def _likely_used(counts: np.ndarray, sites: int) -> np.ndarray:
    """The buckets that one of these sites has more likely used than not, given their total."""
    negative = counts[counts < 0]  # which only noise can be
    noise = np.sqrt((negative**2).mean()) if len(negative) else 0.0
    least = _COUNT_ROUNDING
    if sites > 1:
        # From this count on, the chance that a given site has none of the rows is at most a half.
        least = np.log(0.5) / np.log(1 - 1 / sites) - _COUNT_ROUNDING
    return np.flatnonzero(counts > max(least, _NOISE_DEVIATIONS * noise))


def _clear_of_noise(values: np.ndarray) -> np.ndarray:
    """The word buckets that stand out in (buckets, outputs). Most show what noise alone does."""
    of_words = values[: len(values) // 2]
    noise = median_abs_deviation(of_words, axis=None, scale="normal")
    return np.flatnonzero(np.abs(of_words).max(axis=1) > _NOISE_DEVIATIONS * noise)


def _embedding_places(plan: Plan) -> np.ndarray | None:
    """None for a user's network that keeps no trained embedding for each word."""
    task = build(plan.settings.task)
    network = build_module(task, plan.settings.model, plan.schema)
    words = task.features(plan.schema)
    spans = Layout(network).spans
    for name, module in network.named_modules():
        span = spans.get(f"{name}.weight")
        if span and isinstance(module, nn.Embedding) and module.num_embeddings == words:
            return np.r_[span].reshape(module.weight.shape)
    return None


def _moved_embeddings(squares: np.ndarray, least: float) -> np.ndarray:
    """The embedding of padding is never trained, so it shows what noise alone does."""
    return squares[FIRST_WORD:] > max(squares[PADDING], least)


def _squares_apart_from(own: np.ndarray, change: np.ndarray) -> np.ndarray:
    """Each embedding's squared change at right angles to a site's own update."""
    along = (change * own).sum(axis=1) / np.maximum((own**2).sum(axis=1), 1e-300)
    return ((change - along[:, None] * own) ** 2).sum(axis=1)


@dataclass(frozen=True)
class _Dictionary:
    """The data's distinct words, numbered from the commonest outside training to the rarest."""

    buckets: np.ndarray  # (words,)
    rows: np.ndarray  # (occurrences,) the row in which a word occurs
    words: np.ndarray  # (occurrences,) its number

    @classmethod
    def of(cls, model: Model, population: Population, length: int | None) -> Self:
        texts = Undisguiser.of(model.spec.agreed).all(population.rows["text"])
        if length:
            table = padded(hashed_texts(texts, length), length)
            rows, _ = table.nonzero()
            hashes = table[table != 0]
        else:
            rows, hashes = hashed_words(texts)
        distinct, places = np.unique(hashes, return_inverse=True)
        outside_training = rows >= len(population.span(Split.TRAIN))
        commonness = np.bincount(places[outside_training], minlength=len(distinct))
        ranking = np.lexsort((generator(0, "ties").random(len(distinct)), -commonness))
        return cls(_buckets(model, distinct[ranking]), rows, np.argsort(ranking)[places])

    def used_in(self, rows: np.ndarray) -> np.ndarray:
        """(words,): whether each occurs in these rows."""
        used = np.zeros(len(self.buckets), bool)
        used[self.words[np.isin(self.rows, rows)]] = True
        return used

    def commonest_in(self, buckets: np.ndarray) -> np.ndarray:
        """The commonest word of each of these buckets that has one."""
        occupied, commonest = np.unique(self.buckets, return_index=True)
        return commonest[np.isin(occupied, buckets)]


def _buckets(model: Model, hashes: np.ndarray) -> np.ndarray:
    if isinstance(model.encoder, NgramEncoder):
        return word_buckets(hashes, model.encoder.vocabulary(model.spec.agreed).columns)
    return hashes % cast(WordEncoder, model.encoder).buckets


def _recovery(
    claim: Claim, dictionary: _Dictionary, in_vocabulary: np.ndarray, population: Population
) -> dict[str, Any]:
    sites = len(claim.buckets)
    used, named, guessed = np.zeros((3, sites, len(in_vocabulary)), bool)
    for site, buckets in enumerate(claim.buckets):
        rows = population.span(Split.TRAIN, population.hosted(site, sites))
        used[site] = dictionary.used_in(rows)
        words = dictionary.commonest_in(buckets)
        named[site, words] = True
        guessed[site, : len(words)] = True
    return {
        "observer": claim.observer,
        "evidence": claim.evidence,
        **_recovery_metrics(named, used, in_vocabulary),
        "guessing": _recovery_metrics(guessed, used, in_vocabulary),
    }


def _recovery_metrics(
    named: np.ndarray, used: np.ndarray, in_vocabulary: np.ndarray
) -> dict[str, float | None]:
    """From (sites, words) truth values, and (words,) for the vocabulary."""
    right = named & used
    return {
        "named": float(named.sum(axis=1).mean()),
        "precision": _share(right, named),
        "recall": _share(right & in_vocabulary, used & in_vocabulary),
        "recall_of_all_words": _share(right, used),
    }


def _share(part: np.ndarray, whole: np.ndarray) -> float | None:
    return float(part.sum() / whole.sum()) if whole.any() else None
