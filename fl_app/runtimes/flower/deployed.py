"""The ServerApp's grid in a deployment."""

import secrets
import threading
import time
from collections.abc import Iterable
from contextlib import closing, suppress
from queue import Empty, SimpleQueue
from typing import TypeVar

import psutil
from flwr.app import Error, Message
from flwr.common.constant import ErrorCode
from flwr.common.serde import message_from_proto, message_to_proto
from flwr.proto import message_pb2
from flwr.proto import runtime_pb2 as api
from flwr.proto.node_pb2 import NodeInfo
from flwr.serverapp import Grid
from flwr.supercore.utils import get_flwr_home
from flwr.superlink.grid import HttpGrid
from google.protobuf.message import Message as Protobuf

from fl_app.errors import UserError
from fl_app.runtimes import latest_facts, services
from fl_app.runtimes.flower import mailbox_wire
from fl_app.runtimes.flower.control import Control
from fl_app.runtimes.flower.local_ids import set_message_id

Answer = TypeVar("Answer", bound=Protobuf)

# Listing the nodes costs as much as a whole exchange. It is also how we learn of `fl-app stop`.
_NODES_SECONDS = 0.25
_SUPERNODE_POLL_SECONDS = 0.25


def is_deployment(grid: Grid) -> bool:
    """Whether Flower has given the ServerApp real nodes, not simulated ones."""
    return isinstance(grid, HttpGrid)


def open_grid(grid: Grid, command: int) -> "DeployedGrid":
    """Our grid in place of Flower's. From now on `fl-app status` can see the run."""
    if not isinstance(grid, HttpGrid):
        raise UserError("This SuperLink only simulates; name another with connection=.")
    latest_facts.keep(latest_facts.of_run(get_flwr_home(), grid.run.run_id))
    return DeployedGrid(grid, command)


class DeployedGrid(HttpGrid):
    """Reaches the kits' sites through the mailbox, and SuperNodes in Flower's own way.

    It serves one exchange at a time: a push gives up on the messages before it. No call waits for
    more than a moment, whatever a node does.
    """

    def __init__(self, grid: HttpGrid, command: int) -> None:
        """The run ends when the process with the id `command` does. With 0 it is detached."""
        super().__init__(grid._addr, grid._insecure, grid._cert, token=grid._token)
        self.set_run(grid.run)
        self._detached = not command
        self._command: psutil.Process | None = None
        with suppress(psutil.NoSuchProcess):
            self._command = psutil.Process(command or None)
        self._nodes: list[NodeInfo] = []
        self._listed_at = -_NODES_SECONDS
        self._kit_sites: set[int] = set()
        self._posted: dict[str, Message] = {}  # to the mailbox, by id
        self._supernode_replies: SimpleQueue[Message] = SimpleQueue()

    def registered(self) -> dict[int, str]:
        """The names of all admitted nodes by id, whether they are online or not."""
        if self._insecure:  # nodes then register themselves, and may never come back
            return {}
        with closing(Control(self._addr, self._insecure, self._cert)) as control:
            return {node.id: node.name for node in control.nodes()}

    def get_nodes(self) -> list[NodeInfo]:
        """The nodes that were online a moment ago."""
        self._end_with_command()
        if time.monotonic() > self._listed_at + _NODES_SECONDS:
            self._nodes = list(super().get_nodes())
            self._listed_at = time.monotonic()
            for node in self._nodes:
                if node.heartbeat_interval == mailbox_wire.HEARTBEAT_SECONDS:
                    self._kit_sites.add(node.node_id)
                else:
                    self._kit_sites.discard(node.node_id)
        return self._nodes

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        """Send the messages of one exchange, and return their ids."""
        self.get_nodes()
        messages = list(messages)
        self._posted = {}
        self._supernode_replies = SimpleQueue()
        others = []
        for message in messages:
            if message.metadata.dst_node_id in self._kit_sites:
                set_message_id(message, secrets.token_hex(16))
                self._posted[message.metadata.message_id] = message
            else:
                others.append(message)
        if self._posted:
            protos = [message_to_proto(message) for message in self._posted.values()]
            request = api.PushAppMessagesRequest(messages_list=protos)
            self._call(mailbox_wire.POST, request, api.PushAppMessagesResponse)
        for message_id in filter(None, super().push_messages(others)):
            arguments = message_id, self._supernode_replies
            threading.Thread(target=self._await_supernode, args=arguments, daemon=True).start()
        return [message.metadata.message_id for message in messages]

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        """The replies that have come, after a short wait for them."""
        self._end_with_command()
        wanted = set(message_ids)
        replies: list[Message] = []
        posted = [message_id for message_id in self._posted if message_id in wanted]
        if posted:
            request = api.PullAppMessagesRequest(message_ids=posted)
            response = self._call(mailbox_wire.COLLECT, request, api.PullAppMessagesResponse)
            replies += map(self._read_reply, response.messages_list)
        with suppress(Empty):
            if not posted:
                replies.append(self._supernode_replies.get(timeout=_SUPERNODE_POLL_SECONDS))
            while True:
                replies.append(self._supernode_replies.get_nowait())
        return [reply for reply in replies if reply.metadata.reply_to_message_id in wanted]

    def _read_reply(self, proto: message_pb2.Message) -> Message:
        try:
            return message_from_proto(proto)
        except (TypeError, ValueError):
            error = Error(ErrorCode.REPLY_MESSAGE_UNAVAILABLE, "The reply is malformed.")
            return Message(error, reply_to=self._posted[proto.metadata.reply_to_message_id])

    def _await_supernode(self, message_id: str, replies: SimpleQueue[Message]) -> None:
        """In a thread, since Flower waits for minutes for the rest of a broken upload."""
        while replies is self._supernode_replies:
            time.sleep(_SUPERNODE_POLL_SECONDS)
            for reply in super().pull_messages([message_id]):
                replies.put(reply)
                return

    def _call(self, path: str, request: Protobuf, answer: type[Answer]) -> Answer:
        return self._runtime_client._unary_unary(
            path=path, rpc_method=path, request=request, response_type=answer
        )

    def _end_with_command(self) -> None:
        if self._detached or (self._command and services.is_alive(self._command)):
            return
        raise UserError("The command that started this run has ended, so the run ends too.")
