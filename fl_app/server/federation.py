"""The server's one primitive: the sum of queries over the nodes.

Ordering, validation, unmasking, the quorum and retries are handled here and nowhere else.
"""

import logging
import math
import time
from collections.abc import Mapping, Sequence

import numpy as np
from flwr.app import ArrayRecord, Message
from flwr.serverapp import Grid

from fl_app.errors import UserError
from fl_app.log import log_event, log_facts
from fl_app.privacy.masking import unmask
from fl_app.privacy.protection import Protection, protection_of
from fl_app.protocol import wire
from fl_app.protocol.messages import Ask, Plan, Request
from fl_app.protocol.query import Arrays, Query
from fl_app.server.nodes import Nodes, is_final
from fl_app.server.parties import Parties, SpentAttempt

_RETRY_SECONDS = 1  # between failed attempts, after the first


class Federation(Parties):
    """The nodes of a Flower grid."""

    def __init__(self, grid: Grid, plan: Plan, sites: Mapping[int, str] = {}) -> None:
        """With `sites`, the registered nodes' names by id, no other node takes part."""
        self.plan = plan
        self.nodes = Nodes(grid, plan, sites)
        self.traffic = np.zeros(2)
        self.model_at: list[str] = []  # the sites that have saved the final model
        self._sums_sent = 0  # each has masks of its own
        self._absent: list[str] = []  # from the last attempt

    @property
    def protection(self) -> Protection:
        """The run's, for the largest unit that any node protects."""
        all_roles = (hello.roles for hello in self.nodes.hellos.values())
        with_entity = next((roles for roles in all_roles if roles.entity), None)
        return protection_of(self.plan.settings, with_entity)

    @property
    def weighted(self) -> bool:
        return any(hello.roles.weight for hello in self.nodes.hellos.values())

    def announce(self, plan: Plan) -> None:
        self.plan = plan
        self.nodes.announce(plan)

    def ask(
        self, queries: Sequence[Query], node: str | None = None, round: int = 0
    ) -> list[Arrays]:
        """Try until it works or the deadline passes. A noised sum is sent only once."""
        settings = self.plan.settings
        noised = not (self.protection.exact or all(query.diagnostic for query in queries))
        deadline = None
        while True:
            names = [node] if node else list(self.nodes.hellos)
            needed = self._needed(queries, names)
            sent_before = self._sums_sent
            answers = self._attempt(queries, names, needed, round)
            if answers is not None:
                return answers
            if deadline:
                time.sleep(_RETRY_SECONDS)
            deadline = deadline or time.monotonic() + settings.deadline
            away = self.nodes.rejoin(names, needed, deadline)
            if away or time.monotonic() > deadline:
                self._go_on_without(away or self._absent)
                deadline = None
            if noised and self._sums_sent > sent_before:
                raise SpentAttempt

    def _go_on_without(self, names: list[str]) -> None:
        """Under DP the other sites make up for the noise. An exact total would betray the gap."""
        settings = self.plan.settings
        who = ", ".join(names)
        late = f"{who} did not answer within deadline={settings.deadline:g} s."
        staying = {name: count for name, count in self.plan.trainers.items() if name not in names}
        if not (self.protection.survives_departures and self.nodes.deployed and len(staying) >= 2):
            raise UserError(late)
        log_event(f"{late} The run goes on with {', '.join(staying)}.", logging.WARNING)
        self.nodes.drop(names)
        self.announce(self.plan.but(trainers=staying))
        # New keys, while what the sites said in their greetings stands.
        self.nodes.rejoin(list(staying), len(staying), time.monotonic() + settings.deadline)

    def deliver(self, state: Arrays, margin: float) -> None:
        """Give the sites the final model. One site's trouble does not cost the others their run."""
        names = list(self.nodes.hellos)
        request = Request(margin=margin)
        replies: dict[str, Message] = {}
        # Where every sum has needed every site, one that is away now has only just left.
        patient = self.protection.hides_parties
        pending = names if patient else self.nodes.online(names)
        deadline = time.monotonic() + self.plan.settings.deadline
        while pending:
            for name, reply in self.nodes.send(pending, Ask.DELIVER, request, state).items():
                if is_final(reply) or not reply.has_error():
                    replies[name] = reply
            pending = [name for name in pending if name not in replies]
            if not patient or time.monotonic() > deadline:
                break
            if pending and self.nodes.rejoin(pending, len(pending), deadline):
                break
        self.model_at = [name for name in names if name in replies and replies[name].has_content()]
        log_facts(model_at=self.model_at)
        lacking = [name for name in names if name not in self.model_at]
        if lacking:
            log_event(
                f"The final model did not reach {', '.join(lacking)}.{_reasons(replies)} To "
                f"deliver it again: fl-app train resume={self.plan.settings.output}",
                logging.WARNING,
            )

    def _needed(self, queries: Sequence[Query], names: list[str]) -> int:
        """How many of these nodes must answer."""
        settings = self.plan.settings
        # Sampling among sites that come and go is not what the masks or the accounting assume.
        lenient = all(query.accepts_quorum for query in queries)
        if self.nodes.deployed and lenient and not self.protection.hides_parties:
            return max(1, math.ceil(settings.quorum * len(names)))
        return len(names)

    def _attempt(
        self, queries: Sequence[Query], names: list[str], needed: int, round: int
    ) -> list[Arrays] | None:
        """One exchange. None if too few nodes answered."""
        calls, arrays = wire.encode(queries)
        request = Request(queries=calls, round=round)
        online = self.nodes.online(names)
        if len(online) < needed:
            self._note_absence([name for name in names if name not in online], {})
            return None

        self._sums_sent += 1
        if self.protection.masked:
            hellos = self.nodes.hellos.values()
            request = request.but(
                roster=tuple(hello.key for hello in hellos),
                signatures=tuple(hello.signature for hello in hellos),
                counter=self._sums_sent,
            )
        replies = self.nodes.send(online, Ask.SUM, request, arrays)
        final = {name: str(one.error.reason) for name, one in replies.items() if is_final(one)}
        if len(names) - len(final) < needed:
            raise UserError(next(iter(final.values())))
        shapes = [query.shapes(self.plan) for query in queries]
        size = sum(map(wire.size, shapes))
        parts = {name: _part(reply, size, bool(request.roster)) for name, reply in replies.items()}
        self._note_absence([name for name in names if not parts.get(name)], replies)
        usable = [part for part in parts.values() if part]
        if len(usable) < needed:
            return None

        vectors = [part["sum"] for part in usable]
        total = unmask(vectors) if request.roster else sum(vectors[1:], vectors[0])
        answers = wire.unpack(total, shapes)
        unsummed_bytes = 0
        for number, query in enumerate(queries):
            for name in query.unsummed:
                rows = np.concatenate([part[f"{number}.{name}"] for part in usable])
                answers[number][name] = rows
                unsummed_bytes += rows.nbytes
        self._count_traffic(arrays, total.nbytes, unsummed_bytes, len(names))
        return answers

    def _note_absence(self, absent: list[str], replies: Mapping[str, Message]) -> None:
        self._absent = absent
        if not absent:
            return
        who = ", ".join(absent)
        if not self.nodes.deployed:
            raise UserError(
                f"No usable answer came from {who}: training has diverged (lower the learning "
                f"rate) or takes longer than timeout={self.plan.settings.timeout:g} s."
            )
        log_event(f"No usable answer from {who}.{_reasons(replies)}", logging.WARNING)

    def _count_traffic(self, arrays: Arrays, summed: int, unsummed: int, asked: int) -> None:
        share = asked / len(self.nodes.hellos)
        clients = max(1, sum(self.plan.trainers.values()))
        received = sum(array.nbytes for array in arrays.values())
        self.traffic = self.traffic + np.array([received, summed]) * share
        self.traffic[1] += unsummed / clients


def _reasons(replies: Mapping[str, Message]) -> str:
    return "".join(f" {reply.error.reason}" for reply in replies.values() if is_final(reply))


def _part(reply: Message, size: int, masked: bool) -> Arrays:
    """A node's part of the sum with its unsummed arrays, or nothing if they are unfit."""
    # Not by `array_records`; see `wire.read`.
    record = reply.content.get("arrays") if reply.has_content() else None
    if not isinstance(record, ArrayRecord):
        return {}
    try:
        arrays = wire.from_record(record)
        vector = arrays["sum"]
    except (KeyError, TypeError, ValueError):
        return {}
    fits = vector.shape == (size,) and vector.dtype == (np.uint64 if masked else np.float64)
    return arrays if fits and all(np.isfinite(array).all() for array in arrays.values()) else {}
