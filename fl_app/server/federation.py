"""The server's one primitive: the sum of a vector over the federation.

Ordering, validation, masking, deadlines and rejoining are handled here and nowhere else.
"""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np
from flwr.app import Message
from flwr.common.constant import ErrorCode
from flwr.serverapp import Grid

from fl_app.data.labels import natural
from fl_app.errors import UserError
from fl_app.log import log
from fl_app.privacy.masking import unmask
from fl_app.protocol.messages import Ask, Fault, Hello, Plan, Request
from fl_app.server.exchange import exchange

_SETTLE_SECONDS = 5  # how long sites get to appear when nobody says how many there are


@dataclass(frozen=True)
class Total:
    vector: np.ndarray
    nodes: int
    each: list[np.ndarray]  # the clients' own updates, for a robust strategy


class Federation:
    def __init__(self, grid: Grid, plan: Plan, sites: Mapping[int, str] = {}) -> None:
        """With `sites`, the registered nodes' names by id, no other node takes part."""
        self._grid, self._sites = grid, sites
        self._ids: dict[str, int] = {}
        self._absence = ""
        self.attempts = 0  # at a sum; each has its own masks and spends its own budget
        self.hellos: dict[str, Hello] = {}
        self.announce(plan)

    def announce(self, plan: Plan) -> None:
        """Send this plan with every message from now on."""
        self.plan, self._plan_text = plan, plan.for_nodes()

    @property
    def deployed(self) -> bool:
        return any(hello.nodes is None for hello in self.hellos.values())

    def gather(self) -> None:
        """Wait for the nodes, and keep those that host a client."""
        settings, started, told = self.plan.settings, time.monotonic(), ""
        expected, greeted = settings.num_nodes or len(self._sites), dict[int, Hello]()
        while True:
            if len(online := self._online()) >= (expected or 1):
                greeted |= self._greet(online - greeted.keys())
            expected = max([hello.nodes or 0 for hello in greeted.values()] + [0]) or expected
            waited = time.monotonic() - started
            if len(greeted) >= (expected or 2) and (expected or waited > _SETTLE_SECONDS):
                break
            came = greeted.keys() or online
            away = ", ".join(sorted(name for node, name in self._sites.items() if node not in came))
            if waited > settings.deadline:
                few = f"Only {len(came)} of {expected or 'at least 2'} nodes came"
                who = f"{away} did not come" if away else few
                raise UserError(f"{who} within deadline={settings.deadline:g} s.")
            if away != told and (told := away):
                log.info("Waiting for %s.", away)
            time.sleep(0.05 + min(waited / 20, 1))
        for node, hello in sorted(greeted.items(), key=lambda item: natural(item[1].name)):
            if hello.name in self.hellos:
                raise UserError(f"Two sites are named {hello.name}; give each its own name.")
            if hello.clients:
                self._ids[hello.name], self.hellos[hello.name] = node, hello

    def sum(
        self,
        ask: Ask,
        request: Request,
        size: int,
        weights: np.ndarray | None = None,
        only: Sequence[str] | None = None,
    ) -> Total:
        """Try until it works or the deadline passes."""
        deadline = None
        while (total := self.attempt(ask, request, size, weights, only)) is None:
            deadline = deadline or time.monotonic() + self.plan.settings.deadline
            self.rejoin(deadline)
        return total

    def attempt(
        self,
        ask: Ask,
        request: Request,
        size: int,
        weights: np.ndarray | None = None,
        only: Sequence[str] | None = None,
    ) -> Total | None:
        """One exchange. None if too few nodes answered; `rejoin` must then come next."""
        settings, names = self.plan.settings, list(only or self.hellos)
        self.attempts += 1
        if settings.secure_sum:
            roster = tuple(hello.key for hello in self.hellos.values())
            request = request.but(roster=roster, counter=self.attempts)
        # Sampling among sites that come and go is not what the masks or the accounting assume.
        everyone = settings.secure_sum or settings.dp.on or weights is None or not self.deployed
        needed = len(names) if everyone else max(1, settings.quorum * len(names))
        online = self._online() if self.deployed else set(self._ids.values())
        present = [self._ids[name] for name in names if self._ids[name] in online]
        replies = self._exchange(present if len(present) >= needed else [], ask, request, weights)

        parts, each, absent, refusals = [], [], [], []
        for name in names:
            reply = replies.get(self._ids[name])
            if reply and reply.has_error():
                if everyone or len(names) == 1:
                    self._raise_if_final(reply)
                if reply.error.code == Fault.REFUSED:
                    refusals.append(reply)
            if reply and (arrays := _checked(reply, size, bool(request.roster))):
                parts.append(arrays[0])
                each += arrays[1:]
            elif replies or self._ids[name] not in online or len(present) >= needed:
                absent.append(name)
        self._absence = ", ".join(absent)
        if absent and not self.deployed:
            raise UserError(
                f"No usable answer came from {self._absence}: training has diverged "
                f"(lower client.lr) or takes longer than timeout={settings.timeout:g} s."
            )
        if len(names) - len(refusals) < needed:
            self._raise_if_final(refusals[0])
        if absent:
            reasons = "".join(f" {reply.error.reason}" for reply in refusals)
            log.warning("No usable answer from %s.%s", self._absence, reasons)
        if len(parts) < needed:
            return None
        return Total(
            unmask(parts) if request.roster else sum(parts[1:], parts[0]), len(parts), each
        )

    def rejoin(self, deadline: float | None = None) -> None:
        """Wait for the sites to be back, and give all of them new keys."""
        settings = self.plan.settings
        deadline = deadline or time.monotonic() + settings.deadline
        whole = settings.secure_sum or settings.dp.on or not self.plan.agreed
        needed = len(self._ids) if whole else max(1, settings.quorum * len(self._ids))
        while time.monotonic() < deadline:
            if len(online := self._online()) >= needed:
                back = {hello.name: (node, hello) for node, hello in self._greet(online).items()}
                for name in back.keys() & self._ids.keys():
                    self._ids[name], self.hellos[name] = back[name]
                if len(back.keys() & self._ids.keys()) >= needed:
                    return
            away = [name for name, node in self._ids.items() if node not in online]
            self._absence = ", ".join(away) or self._absence
            time.sleep(1)
        raise UserError(f"{self._absence} did not answer within deadline={settings.deadline:g} s.")

    def _online(self) -> set[int]:
        return {
            node for node in self._grid.get_node_ids() if node in self._sites or not self._sites
        }

    def _greet(self, nodes: set[int]) -> dict[int, Hello]:
        hellos = {}
        for node, reply in self._exchange(sorted(nodes), Ask.HELLO, Request(), None).items():
            if reply.has_error():
                self._raise_if_final(reply)
            else:
                text = cast(str, reply.content.config_records["hello"]["json"])
                hellos[node] = Hello.model_validate_json(text)
        return hellos

    def _exchange(
        self, nodes: list[int], ask: Ask, request: Request, weights: np.ndarray | None
    ) -> dict[int, Message]:
        settings, plan = self.plan.settings, self._plan_text
        # A look costs nothing in a simulation, but keeps a deployment's SuperLink from its work.
        pause = 0.25 if settings.runtime == "deployment" else 0.002
        return exchange(self._grid, nodes, ask, plan, request, weights, settings.timeout, pause)

    @staticmethod
    def _raise_if_final(reply: Message) -> None:
        """A refusal or a crash of the ClientApp would only happen again; an outage may pass."""
        crashes = ErrorCode.LOAD_CLIENT_APP_EXCEPTION, ErrorCode.CLIENT_APP_RAISED_EXCEPTION
        if reply.error.code in (Fault.REFUSED, *crashes):
            raise UserError(str(reply.error.reason))


def _checked(reply: Message, size: int, masked: bool) -> list[np.ndarray]:
    """The node's part of the sum and any per-client rows, or nothing if they are unfit."""
    try:
        record = reply.content.array_records["arrays"]
        arrays = [record[key].numpy() for key in ("sum", "each") if key == "sum" or key in record]
    except (KeyError, TypeError, ValueError):
        return []
    fits = arrays[0].shape == (size,) and arrays[0].dtype == (np.uint64 if masked else np.float64)
    return arrays if fits and all(np.isfinite(array).all() for array in arrays) else []
