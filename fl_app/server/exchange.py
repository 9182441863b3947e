"""One message to each node and the wait for the replies."""

import time
from collections.abc import Iterable
from datetime import UTC, datetime

from flwr.app import Array, ArrayRecord, ConfigRecord, Message, RecordDict
from flwr.serverapp import Grid

from fl_app.protocol.messages import Ask, Request, code_hash
from fl_app.protocol.query import Arrays

_CHECK_SECONDS = 2


def exchange(
    grid: Grid,
    nodes: Iterable[int],
    ask: Ask,
    plan: str,
    request: Request,
    arrays: Arrays,
    timeout: float,
    pause: float = 0.0,
) -> dict[int, Message]:
    """The replies by node. Flower's own `send_and_receive` looks for them only every 3 s."""
    asked = ConfigRecord({"code": code_hash(), "plan": plan, "request": request.model_dump_json()})
    content = RecordDict({"ask": asked})
    if arrays:
        content["arrays"] = ArrayRecord({key: Array(array) for key, array in arrays.items()})
    nodes, sent_at = list(nodes), datetime.now(UTC)
    ids = grid.push_messages([Message(content, node, ask.value, ttl=timeout) for node in nodes])
    # The reply for a lost node comes from the SuperLink, so only the message id tells whose it is.
    waiting = {sent: node for sent, node in zip(ids, nodes, strict=False) if sent}
    replies, started, checked = {}, time.monotonic(), 0.0
    while waiting:
        for reply in grid.pull_messages(list(waiting)):
            replies[waiting.pop(reply.metadata.reply_to_message_id)] = reply
        waited = time.monotonic() - started
        if waiting and waited > checked + _CHECK_SECONDS:
            checked, lost = waited, _restarted(grid, sent_at)
            waiting = {sent: node for sent, node in waiting.items() if node not in lost}
        if not waiting or waited > timeout:
            break
        time.sleep(min(pause + waited / 20, 0.25))
    return replies


def _restarted(grid: Grid, since: datetime) -> set[int]:
    """Such a node has lost its message, which Flower notices only if it stays away for long."""
    return {
        node.node_id
        for node in grid.get_nodes()
        if node.last_activated_at and datetime.fromisoformat(node.last_activated_at) > since
    }
