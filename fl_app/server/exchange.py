"""One message to each node and the wait for the replies."""

import time
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime

from flwr.app import ConfigRecord, Message, RecordDict
from flwr.serverapp import Grid

from fl_app.protocol import wire
from fl_app.protocol.messages import Ask, Request, code_hash
from fl_app.protocol.query import Arrays
from fl_app.server.waiting import Wait

_CHECK_SECONDS = 1  # between looks at which nodes are still there
_QUIET_SECONDS = 10
_PAUSE_SECONDS = 0.002, 0.25  # between looks for replies, at first and at most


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
