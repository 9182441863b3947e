"""Which words a site used, as told by the messages of a run.

A word's embedding row changes only if the word occurs: Melis et al., Exploiting Unintended
Feature Leakage in Collaborative Learning (IEEE S&P 2019).
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any, cast

import numpy as np
from flwr.app import Message
from torch import nn

from fl_app.data.splits import Split
from fl_app.inference.model import Model, build_module
from fl_app.learners.network.local_training import TrainSums
from fl_app.learners.network.private import ClippedGradients, ClippedUpdates
from fl_app.learners.network.weights import Layout
from fl_app.privacy import masking
from fl_app.protocol.counting import CountCells
from fl_app.protocol.messages import Ask, Plan, Request
from fl_app.protocol.wire import decode, read, unpack
from fl_app.randomness import generator
from fl_app.runtimes.local import LocalGrid
from fl_app.tasks.encoders.vocabulary import FIRST_WORD, PADDING
from fl_app.tasks.encoders.words import padded
from fl_app.tasks.population import Population
from fl_app.tasks.spam import Spam
from fl_app.tasks.task import build

_DEVIATIONS = 3  # of the noise, that a count must reach
_ROUNDING = 1e-10  # the squared change of a row that float32 weights can fake


class Wiretap:
    """A grid with a node for each site, and what its messages tell the server and the sites.

    An attack ascribes hash buckets to a site. It never sees the data or another party's key.
    """

    def __init__(self, sites: int) -> None:
        self.grid = LocalGrid(sites, self._hear)
        self._nodes = self.grid.get_node_ids()
        self._replies: dict[int, np.ndarray] = {}
        self._rows: np.ndarray | None = None  # (words, width) places in the flat weights
        self._before: tuple[np.ndarray, dict[int, np.ndarray]] | None = None
        self._counted: dict[int, np.ndarray] = {}
        # By node, each row's squared change over all rounds: as the server sees the node's
        # update, and in the part of the model's change that is not the node's own.
        self._sent: dict[int, Any] = defaultdict(float)
        self._foreign: dict[int, Any] = defaultdict(float)

    def attacks(self, model: Model) -> Iterator[tuple[str, str, list[np.ndarray]]]:
        """Each observer and its evidence, with the buckets that it ascribes to each site."""
        vocabulary, nodes = np.array(model.spec.agreed.encoder["vocabulary"], np.int64), self._nodes
        if self._sent:
            yield "server", "updates", [vocabulary[_moved(self._sent[n], 0)] for n in nodes]
        if self._counted:
            yield "server", "word counts", [self._counted[node] for node in nodes]
        if self._foreign:
            spies = np.roll(nodes, 1)
            found = [vocabulary[_moved(self._foreign[spy], _ROUNDING)] for spy in spies]
            yield "another site", "each round's model", found
        yield "model holder", "vocabulary", [vocabulary] * len(nodes)

    def _hear(self, message: Message, reply: Message) -> None:
        if reply.has_error() or message.metadata.message_type != Ask.SUM:
            return
        sent = reply.content.array_records["arrays"]["sum"].numpy()
        self._replies[message.metadata.dst_node_id] = sent
        if len(self._replies) < len(self._nodes):
            return
        replies, self._replies = self._replies, {}
        plan, request, arrays = read(message)
        query = decode(request.queries[0], arrays)  # whose answer starts each reply
        seen = replies
        if request.roster:
            seen = dict.fromkeys(replies, masking.unmask(replies.values()))
        if isinstance(query, CountCells):
            task = build(plan.settings.task)
            if query.step == task.steps - 1:  # an earlier step counts the texts' lengths
                # DP scales counts down, so they no longer say how many sites may share a word.
                sites = len(seen) if request.roster and not plan.settings.dp.on else 1
                self._counted = {n: _used(sums[: task.buckets], sites) for n, sums in seen.items()}
            return
        if not isinstance(query, TrainSums | ClippedGradients | ClippedUpdates):
            return
        if request.round == 1:
            self._rows = _embedding(plan)
        rows = self._rows
        if rows is None:
            return
        if self._before:
            start, updates = self._before
            for node, own in updates.items():
                self._foreign[node] += _apart(query.weights[rows] - start, own)

        def change(vector: np.ndarray) -> np.ndarray:
            (answer,) = unpack(vector, [query.shapes(plan)])
            return answer.get("update", answer.get("gradient"))[rows]  # type: ignore[index]

        updates = {}
        for node, sent in replies.items():
            self._sent[node] += (change(seen[node]) ** 2).sum(1)
            updates[node] = change(self._own(node, sent, request))
        self._before = query.weights[rows], updates

    def _own(self, node: int, sent: np.ndarray, request: Request) -> np.ndarray:
        """What a site knows of its own reply."""
        if not request.roster:
            return sent
        key = cast(bytes, self.grid.contexts[node].state.config_records["masks"]["key"])
        roster = [bytes.fromhex(public) for public in request.roster]
        masks = masking.mask(np.zeros(len(sent)), key, roster, request.counter)
        return masking.unmask([sent - masks])


def _embedding(plan: Plan) -> np.ndarray | None:
    """None for a user's model that keeps no row for each word."""
    assert plan.agreed
    task = build(plan.settings.task)
    network = build_module(task, plan.settings.model, plan.agreed)
    for name, module in network.named_modules():
        if isinstance(module, nn.Embedding) and module.num_embeddings == task.features(plan.agreed):
            return np.r_[Layout(network).spans[f"{name}.weight"]].reshape(module.weight.shape)
    return None


def _used(counts: np.ndarray, sites: int) -> np.ndarray:
    """The buckets that a site has more likely used than not, given the total of some sites."""
    below = counts[counts < 0]  # which only noise can be
    noise = np.sqrt((below**2).mean()) if len(below) else 0.0
    least = 1e-6 if sites == 1 else np.log(0.5) / np.log(1 - 1 / sites) - 1e-6
    return np.flatnonzero(counts > max(least, _DEVIATIONS * noise))


def _moved(squares: np.ndarray, least: float) -> np.ndarray:
    """The padding row is never trained, so it shows what noise alone does."""
    return squares[FIRST_WORD:] > max(squares[PADDING], least)


def _apart(change: np.ndarray, own: np.ndarray) -> np.ndarray:
    """Each row's squared change at right angles to a site's own update."""
    along = (change * own).sum(1) / np.maximum((own**2).sum(1), 1e-300)
    return ((change - along[:, None] * own) ** 2).sum(1)


def recoveries(
    tap: Wiretap, model: Model, population: Population, length: int
) -> list[dict[str, Any]]:
    """How each attack does on the texts' first `length` words, beside guessing as many words.

    The attacker has a dictionary, and knows how common words are from texts outside training.
    """
    task, texts = cast(Spam, model.task), padded(population.rows["words"], length)
    dictionary, ids = np.unique(texts, return_inverse=True)
    outside = ids[len(population.span(Split.TRAIN)) :]
    commonness = np.bincount(outside.ravel(), minlength=len(dictionary))
    ranked = np.lexsort((generator(0, "ties").random(len(dictionary)), -commonness))
    ranked = ranked[dictionary[ranked] != 0]
    buckets = dictionary % task.buckets
    occupied, first = np.unique(buckets[ranked], return_index=True)
    known = np.isin(buckets, model.spec.agreed.encoder["vocabulary"])

    found = []
    for observer, evidence, claims in tap.attacks(model):
        held, attack, guess = np.zeros(2), np.zeros(3), np.zeros(3)
        for node, claim in enumerate(claims):
            used = np.zeros(len(dictionary), bool)
            used[ids[population.span(Split.TRAIN, population.hosted(node, len(claims)))]] = True
            used &= dictionary != 0
            named = ranked[first[np.isin(occupied, claim)]]  # each bucket's commonest word
            held += used.sum(), (used & known).sum()
            for tally, words in (attack, named), (guess, ranked[: len(named)]):
                tally += len(words), used[words].sum(), (used & known)[words].sum()
        found.append(
            {"observer": observer, "evidence": evidence}
            | _metrics(attack, held, len(claims))
            | {"guessing": _metrics(guess, held, len(claims))}
        )
    return found


def _metrics(tally: np.ndarray, held: np.ndarray, sites: int) -> dict[str, float | None]:
    named, right, right_in_vocabulary = tally.tolist()
    words, in_vocabulary = held.tolist()
    return {
        "named": named / sites,
        "precision": right / named if named else None,
        "recall": right_in_vocabulary / in_vocabulary if in_vocabulary else None,
        "recall_of_all_words": right / words if words else None,
    }
