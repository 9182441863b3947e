"""The nodes of a run: finding them, greeting them, and waiting for those that are away."""

import logging
import time
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
from typing import Self, cast

from flwr.app import ConfigRecord, Message, RecordDict
from flwr.serverapp import Grid

from fl_app.data.labels import natural
from fl_app.errors import UserError
from fl_app.log import log_event, log_facts
from fl_app.privacy.protection import protection_of
from fl_app.protocol import wire
from fl_app.protocol.messages import Ask, Fault, Hello, Plan, Request, code_hash
from fl_app.protocol.query import Arrays

_STATUS_SECONDS = 0.5  # a shorter wait is not even worth showing in `fl-app status`
_REMINDER_SECONDS = 30

_CHECK_SECONDS = 1  # between looks at which nodes are still there
_QUIET_SECONDS = 10
_PAUSE_SECONDS = 0.002, 0.25  # between looks for replies, at first and at most

_SETTLE_SECONDS = 5  # how long sites get to appear when nobody says how many there are
_REJOIN_SECONDS = 0.5  # between looks for a site that is away
_CRASHES = (1, 2)  # Flower's error codes for a ClientApp that failed to load, or raised


class Wait:
    """One wait, as a context manager. It is logged after `quiet_seconds`, and then repeatedly."""

    def __init__(self, quiet_seconds: float = 0.0) -> None:
        self._started_at = time.monotonic()
        self._next_line = quiet_seconds
        self._shown: list[str] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        if self._shown:
            log_facts(waiting_for=[])

    @property
    def seconds(self) -> float:
        """How long it has lasted."""
        return time.monotonic() - self._started_at

    def on(self, sites: Iterable[str]) -> None:
        """Note that these sites are still missing."""
        names = sorted(sites)
        if names != self._shown and self.seconds >= _STATUS_SECONDS:
            self._shown = names
            log_facts(waiting_for=names)
        if names and self.seconds >= self._next_line:
            self._next_line = self.seconds + _REMINDER_SECONDS
            so_far = f" It has been {self.seconds:.0f} s." if self.seconds >= 1 else ""
            log_event(f"Waiting for {', '.join(names)}.{so_far}")


def exchange(
    grid: Grid,
    nodes: Iterable[int],
    ask: Ask,
    plan: str,
    request: Request,
    arrays: Arrays,
    timeout: float,
    sites: Mapping[int, str] = {},
) -> dict[int, Message]:
    """The replies by node. There is none from a node that leaves, restarts or takes too long.

    A long wait is logged with the names in `sites`. Flower's own `send_and_receive` says nothing,
    and looks for replies only every 3 s.
    """
    nodes = list(nodes)
    content = _content(plan, request, arrays)
    sent_at = datetime.now(UTC)
    ids = grid.push_messages([Message(content, node, ask.value, ttl=timeout) for node in nodes])
    # The reply for a lost node comes from the SuperLink, so only the message id tells whose it is.
    waiting = {sent: node for sent, node in zip(ids, nodes, strict=False) if sent}
    replies = {}
    checked_at = 0.0
    with Wait(_QUIET_SECONDS) as wait:
        while waiting and wait.seconds <= timeout:
            looked_at = wait.seconds
            for reply in grid.pull_messages(list(waiting)):
                replies[waiting.pop(reply.metadata.reply_to_message_id)] = reply
            if waiting and wait.seconds > checked_at + _CHECK_SECONDS:
                checked_at = wait.seconds
                present = _present_since(grid, sent_at)
                waiting = {sent: node for sent, node in waiting.items() if node in present}
            if waiting:
                wait.on(sites[node] for node in waiting.values() if node in sites)
                _pause(wait, looked_at)
    return replies


def _content(plan: str, request: Request, arrays: Arrays) -> RecordDict:
    asked = ConfigRecord({"code": code_hash(), "plan": plan, "request": request.model_dump_json()})
    content = RecordDict({"ask": asked})
    if arrays:
        content["arrays"] = wire.to_record(arrays)
    return content


def _present_since(grid: Grid, moment: datetime) -> set[int]:
    """The nodes that are online and have not restarted, and so may still answer."""
    return {
        node.node_id
        for node in grid.get_nodes()
        if not node.last_activated_at or datetime.fromisoformat(node.last_activated_at) <= moment
    }


def _pause(wait: Wait, looked_at: float) -> None:
    """Longer as the wait grows. The time that the grid has itself waited for replies counts."""
    shortest, longest = _PAUSE_SECONDS
    pause = min(shortest + looked_at / 20, longest)
    time.sleep(max(0.0, looked_at + pause - wait.seconds))


class Nodes:
    """Nodes go by name. Their ids are Flower's, and change when a node registers anew."""

    def __init__(self, grid: Grid, plan: Plan, registered: Mapping[int, str]) -> None:
        """With `registered`, the sites' names by node id, no other node takes part."""
        self._grid = grid
        self._registered = registered
        self._ids: dict[str, int] = {}
        self.hellos: dict[str, Hello] = {}
        self._logged_reasons: set[str | None] = set()  # why sites wait for their owners
        self.announce(plan)

    def announce(self, plan: Plan) -> None:
        """Send this plan with every message from now on."""
        self._settings = plan.settings
        self._plan_text = plan.for_nodes()

    @property
    def deployed(self) -> bool:
        """Whether the nodes hold their own data."""
        return any(hello.nodes is None for hello in self.hellos.values())

    def gather(self) -> None:
        """Wait for the nodes, and keep those that host a client."""
        with Wait() as wait:
            greeted = self._greet_all(wait)
        for node, hello in sorted(greeted.items(), key=lambda item: natural(item[1].name)):
            if hello.name in self.hellos:
                raise UserError(f"Two sites are named {hello.name}; give each its own name.")
            if hello.clients:
                self._ids[hello.name] = node
                self.hellos[hello.name] = hello

    def introduce(self, request: Request, wait: bool = True) -> None:
        """Show the sites the run's manifest, and wait until each has accepted it."""
        away = list(self.hellos)
        unapproved: list[str] = []
        with Wait() as waiting:
            while True:
                replies = self.send(self.online(away), Ask.HELLO, request, {})
                for name, reply in replies.items():
                    raise_if_final(reply)
                    if not reply.has_error():
                        self.hellos[name] = _hello(reply)
                        away.remove(name)
                held = [name for name, reply in replies.items() if _is_held(reply)]
                if held != unapproved:
                    unapproved = held
                    log_facts(unapproved=held)
                if not away:
                    return
                reasons = [replies[name].error.reason for name in held]
                if not wait or waiting.seconds > self._settings.deadline:
                    late = f"{', '.join(away)} did not answer"
                    deadline = f"within deadline={self._settings.deadline:g} s."
                    raise UserError(" ".join(map(str, reasons or [late, deadline])))
                for reason in set(reasons) - self._logged_reasons:
                    log_event(str(reason), logging.WARNING)
                self._logged_reasons.update(reasons)
                waiting.on(away)
                time.sleep(min(_REJOIN_SECONDS, self._settings.deadline))

    def drop(self, names: Iterable[str]) -> None:
        """Go on without these sites."""
        for name in names:
            del self.hellos[name], self._ids[name]

    def online(self, names: Iterable[str]) -> list[str]:
        """Those of these nodes that can be reached now."""
        if not self.deployed:
            return list(names)
        online = self._online_ids()
        return [name for name in names if self._ids[name] in online]

    def send(
        self, names: Iterable[str], ask: Ask, request: Request, arrays: Arrays
    ) -> dict[str, Message]:
        """The replies that came in time, by name."""
        by_id = {self._ids[name]: name for name in names}
        replies = self._exchange(list(by_id), ask, request, arrays)
        return {name: replies[node] for node, name in by_id.items() if node in replies}

    def rejoin(self, names: list[str], needed: int, deadline: float) -> list[str]:
        """Wait until `needed` of these sites have new keys. Those still away at `deadline`."""
        with Wait() as wait:
            while True:
                back = set(self.online(names))
                online = self._online_ids()
                if len(online) >= needed:
                    back = self._greet_again(online)
                    if len(back.intersection(names)) >= needed:
                        return []
                away = [name for name in names if name not in back]
                if time.monotonic() > deadline:
                    return away
                wait.on(away)
                time.sleep(_REJOIN_SECONDS)

    def objections(self) -> dict[str, str | None]:
        """Greet every site once. By name: why it would not take part, or None if it would."""
        online = self._online_ids()
        replies = self._exchange(sorted(online), Ask.HELLO, Request(), {})
        names = self._registered or {node: f"node {node}" for node in online}
        objections: dict[str, str | None] = {}
        for node, name in sorted(names.items(), key=lambda item: natural(item[1])):
            if node not in replies:
                objections[name] = f"{name} is offline."
            elif replies[node].has_error():
                objections[name] = str(replies[node].error.reason)
            else:
                objections[name] = None
        return objections

    def _greet_all(self, wait: Wait) -> dict[int, Hello]:
        expected = self._settings.num_nodes or len(self._registered)
        greeted: dict[int, Hello] = {}
        while True:
            online = self._online_ids()
            if len(online) >= max(expected, 1):
                greeted |= self._greet(online - greeted.keys())
            simulated = [hello.nodes for hello in greeted.values() if hello.nodes]
            expected = max(simulated, default=expected)
            waited = wait.seconds
            if expected and len(greeted) >= expected:
                return greeted
            if not expected and len(greeted) >= 2 and waited > _SETTLE_SECONDS:
                return greeted

            came = greeted.keys() or online
            away = sorted(self._registered[node] for node in self._registered.keys() - came)
            deadline = self._settings.deadline
            may_start = protection_of(self._settings).survives_departures and len(came) >= 2
            if waited > deadline and may_start and away and len(came) < expected:
                log_event(f"The run starts without {', '.join(away)}.", logging.WARNING)
                expected = len(came)
                continue
            if waited > deadline:
                few = f"Only {len(came)} of {expected or 'at least 2'} nodes came"
                who = f"{', '.join(away)} did not come" if away else few
                raise UserError(f"{who} within deadline={deadline:g} s.")
            wait.on(away)
            time.sleep(0.05 + min(waited / 20, 1))

    def _greet_again(self, nodes: set[int]) -> set[str]:
        back = set()
        for node, hello in self._greet(nodes).items():
            if hello.name in self._ids:
                self._ids[hello.name] = node
                known = self.hellos[hello.name]
                self.hellos[hello.name] = known.but(key=hello.key, signature=hello.signature)
                back.add(hello.name)
        return back

    def _greet(self, nodes: set[int]) -> dict[int, Hello]:
        hellos = {}
        for node, reply in self._exchange(sorted(nodes), Ask.HELLO, Request(), {}).items():
            if reply.has_error():
                raise_if_final(reply)
            else:
                hellos[node] = _hello(reply)
        return hellos

    def _online_ids(self) -> set[int]:
        online = set(self._grid.get_node_ids())
        return online & self._registered.keys() if self._registered else online

    def _exchange(
        self, nodes: list[int], ask: Ask, request: Request, arrays: Arrays
    ) -> dict[int, Message]:
        sites = dict(self._registered)
        if self.deployed:
            sites |= {node: name for name, node in self._ids.items()}
        timeout = self._settings.timeout
        return exchange(self._grid, nodes, ask, self._plan_text, request, arrays, timeout, sites)


def _hello(reply: Message) -> Hello:
    return Hello.model_validate_json(cast(str, reply.content.config_records["hello"]["json"]))


def _is_held(reply: Message) -> bool:
    return reply.has_error() and reply.error.code == Fault.UNAPPROVED


def is_final(reply: Message) -> bool:
    """A refusal or a crash of the ClientApp would only happen again; an outage may pass."""
    return reply.has_error() and reply.error.code in (Fault.REFUSED, *_CRASHES)


def raise_if_final(reply: Message) -> None:
    """End the run with the node's reason, if asking again would not help."""
    if is_final(reply):
        raise UserError(str(reply.error.reason))
