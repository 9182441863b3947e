"""A simulated run's sums, as the server and each site see them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol, cast

import numpy as np
from flwr.app import Context, Message

from fl_app.privacy import masking
from fl_app.protocol import wire
from fl_app.protocol.counting import CountCells, encoder_of
from fl_app.protocol.messages import Ask, Plan, Request
from fl_app.protocol.query import Arrays, Query
from fl_app.runtimes.local import LocalGrid


@dataclass(frozen=True, eq=False)
class Exchange:
    """The first query of one message, and what every site sent back."""

    plan: Plan
    request: Request
    digest: bytes  # of the message
    query: Query
    replies: list[np.ndarray]  # by site, as on the wire
    contexts: list[Context]  # by site; each is known to that site alone

    @property
    def masked(self) -> bool:
        """Whether the secure sum hides each site's answer."""
        return bool(self.request.roster)

    @cached_property
    def total(self) -> Arrays:
        """The sum of the answers."""
        if self.masked:
            return self._answer(masking.unmask(self.replies))
        return self._answer(np.sum(self.replies, axis=0))

    @cached_property
    def seen_by_server(self) -> list[Arrays]:
        """The most that the server sees of each site: its answer, or else the total."""
        if self.masked:
            return [self.total] * len(self.replies)
        return [self._answer(reply) for reply in self.replies]

    def own(self, site: int) -> Arrays:
        """A site's answer as that site knows it."""
        reply = self.replies[site]
        if not self.masked:
            return self._answer(reply)
        key = cast(bytes, self.contexts[site].state.config_records["masks"]["key"])
        roster = [bytes.fromhex(public) for public in self.request.roster]
        masks = masking.mask(np.zeros(len(reply)), key, roster, self.digest)
        return self._answer(masking.unmask([reply - masks]))

    def _answer(self, vector: np.ndarray) -> Arrays:
        return wire.unpack(vector, [self.query.shapes(self.plan)])[0]


class Listener(Protocol):
    """An attack that follows a run. It never sees the data or another party's key."""

    def hear(self, exchange: Exchange) -> None:
        """Take note of one exchange."""


def tapped_grid(sites: int, listeners: Sequence[Listener]) -> LocalGrid:
    """A grid with a node for each site, which passes each complete exchange to the listeners."""
    replies: dict[int, np.ndarray] = {}

    def watch(message: Message, reply: Message) -> None:
        if reply.has_error() or message.metadata.message_type != Ask.SUM:
            return
        replies[message.metadata.dst_node_id] = reply.content.array_records["arrays"]["sum"].numpy()
        if len(replies) < sites:
            return
        plan, request, arrays = wire.read(message)
        query = wire.decode(request.queries[0], arrays)
        digest = wire.digest(plan, request, arrays)
        by_site = [replies.pop(node) for node in grid.contexts]
        exchange = Exchange(plan, request, digest, query, by_site, list(grid.contexts.values()))
        for listener in listeners:
            listener.hear(exchange)

    grid = LocalGrid(sites, watch)
    return grid


def counts_words(exchange: Exchange) -> bool:
    """Whether a text model's buckets are counted here, as they are in its encoder's last step."""
    if not isinstance(exchange.query, CountCells):
        return False
    return exchange.query.step == encoder_of(exchange.plan.settings).steps - 1
