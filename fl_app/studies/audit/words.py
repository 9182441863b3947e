"""How many of a site's words each attack recovers, beside guessing as many.

The attacker has a dictionary, and knows how common words are from texts outside training.
"""

from dataclasses import dataclass
from typing import Any, Self, cast

import numpy as np

from fl_app.data.splits import Split
from fl_app.inference.model import Model
from fl_app.randomness import generator
from fl_app.studies.audit.word_attacks import Claim, WordAttacks, vocabulary_of
from fl_app.tasks.encoders.ngrams import NgramEncoder, hashed_words, word_buckets
from fl_app.tasks.encoders.vocabulary import WordEncoder
from fl_app.tasks.encoders.words import padded
from fl_app.tasks.population import Population


@dataclass(frozen=True)
class _Dictionary:
    """The data's distinct words, numbered from the commonest outside training to the rarest."""

    buckets: np.ndarray  # (words,)
    rows: np.ndarray  # (occurrences,) the row in which a word occurs
    words: np.ndarray  # (occurrences,) its number

    @classmethod
    def of(cls, model: Model, population: Population, length: int | None) -> Self:
        if length:
            table = padded(population.rows["words"], length)
            rows, _ = table.nonzero()
            hashes = table[table != 0]
        else:
            rows, hashes = hashed_words(population.rows["text"])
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


def recoveries(
    attacks: WordAttacks, model: Model, population: Population, length: int | None
) -> list[dict[str, Any]]:
    """The metrics of each attack, on each text's first `length` words or on all of them."""
    dictionary = _Dictionary.of(model, population, length)
    in_vocabulary = np.isin(dictionary.buckets, vocabulary_of(model))
    claims = attacks.claims(model)
    return [_recovery(claim, dictionary, in_vocabulary, population) for claim in claims]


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
        **_metrics(named, used, in_vocabulary),
        "guessing": _metrics(guessed, used, in_vocabulary),
    }


def _metrics(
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
