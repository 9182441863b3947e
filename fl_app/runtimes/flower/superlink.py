"""Flower's SuperLink with a mailbox for the kits' sites. Run as a program, it takes the options of
`flower-superlink`.

Flower's own routes need a dozen requests and database writes for each message, and both ends poll.
Here one request hands in a site's reply and waits for its next message. Messages stay in memory
and travel whole. Each call can be repeated, so a broken connection loses nothing.
"""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from flwr.common.constant import ErrorCode
from flwr.proto.error_pb2 import Error
from flwr.proto.fleet_pb2 import PullMessagesRequest, PullMessagesResponse, PushMessagesRequest
from flwr.proto.message_pb2 import Message
from flwr.proto.node_pb2 import Node
from flwr.proto.run_pb2 import GetRunRequest, RunStatus
from flwr.proto.runtime_pb2 import (
    PullAppMessagesRequest,
    PullAppMessagesResponse,
    PushAppMessagesRequest,
    PushAppMessagesResponse,
)
from flwr.superlink import extensions
from flwr.superlink.cli.flower_superlink import flower_superlink
from flwr.superlink.dependencies.linkstate import get_linkstate
from flwr.superlink.routers.fleet.node_auth import authenticate_node
from google.protobuf.message import DecodeError
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from fl_app.runtimes.flower import mailbox_wire

_SITE_WAIT_SECONDS = 5
_SERVER_WAIT_SECONDS = 0.5
# Counted from when the ServerApp last asked for the reply. A run that has died asks no more, and
# no site should spend its budget on it.
_DELIVER_SECONDS = 3
_KEEP_SECONDS = 120


@dataclass
class _Letter:
    message: Message
    wanted_at: float
    reader: str | None = None  # the process of the site that has fetched it
    reply: Message | None = None

    @property
    def node(self) -> int:
        return self.message.metadata.dst_node_id


class Mailbox:
    """ASGI middleware that answers the routes of `mailbox_wire`, and leaves the rest to Flower."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._letters: dict[str, _Letter] = {}  # by message id
        self._change = asyncio.Event()
        self._routes = {
            mailbox_wire.POST: self._post,
            mailbox_wire.COLLECT: self._collect,
            mailbox_wire.SWAP: self._swap,
            mailbox_wire.RUN_STATUS: self._run_status,
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Handle one request."""
        route = self._routes.get(scope["path"]) if scope["type"] == "http" else None
        if route is None:
            await self._app(scope, receive, send)
            return
        try:
            answer = await route(Request(scope, receive))
            response = Response(answer.SerializeToString())
        except HTTPException as error:
            response = Response(status_code=error.status_code)
        except (DecodeError, ClientDisconnect, KeyError, ValueError):
            response = Response(status_code=400)
        await response(scope, receive, send)

    async def _post(self, request: Request) -> PushAppMessagesResponse:
        """Take the messages of one exchange, which replace the run's earlier ones."""
        messages = PushAppMessagesRequest.FromString(await request.body()).messages_list
        ids = [message.metadata.message_id for message in messages]
        runs = {message.metadata.run_id for message in messages}
        now = time.monotonic()
        for message_id, letter in list(self._letters.items()):
            if letter.message.metadata.run_id in runs and message_id not in ids:
                del self._letters[message_id]
        for message_id, message in zip(ids, messages, strict=True):
            self._letters.setdefault(message_id, _Letter(message, now))
        self._announce_change()
        return PushAppMessagesResponse(message_ids=ids)

    async def _collect(self, request: Request) -> PullAppMessagesResponse:
        """The replies to these messages: all of them, or those that are there after a moment."""
        ids = PullAppMessagesRequest.FromString(await request.body()).message_ids
        letters = [self._letters[message_id] for message_id in ids]
        for letter in letters:
            letter.wanted_at = time.monotonic()
        self._announce_change()
        await self._wait(lambda: all(letter.reply for letter in letters), _SERVER_WAIT_SECONDS)
        replies = [letter.reply for letter in letters if letter.reply]
        return PullAppMessagesResponse(messages_list=replies)

    async def _swap(self, request: Request) -> PullMessagesResponse:
        """Take a site's reply, if it has one, and give it its next message, if one comes."""
        node = await _authenticate(request)
        process = request.query_params["process"]
        for reply in PushMessagesRequest.FromString(await request.body()).messages_list:
            self._take_reply(node, reply)
        self._drop_lost(node, process)
        self._announce_change()

        await self._wait(lambda: self._next_letter(node) is not None, _SITE_WAIT_SECONDS)
        letter = self._next_letter(node)
        if letter is None or letter.reader not in (None, process):
            return PullMessagesResponse()
        letter.reader = process
        response = PullMessagesResponse(messages_list=[letter.message])  # which copies it
        plan = mailbox_wire.plan_of(response.messages_list[0])
        if plan and mailbox_wire.plan_hash(plan.string) == request.query_params["plan"]:
            plan.string = ""
        return response

    async def _run_status(self, request: Request) -> RunStatus:
        """How a run stands, without the details of a failure, which may concern other sites."""
        await _authenticate(request)
        run_id = GetRunRequest.FromString(await request.body()).run_id
        runs = await run_in_threadpool(get_linkstate(request).get_run_info, run_ids=[run_id])
        if not runs:
            return RunStatus(status="finished", sub_status="failed")
        return RunStatus(status=runs[0].status.status, sub_status=runs[0].status.sub_status)

    def _take_reply(self, node: int, reply: Message) -> None:
        """One that is late, repeated or meant for another node's message is ignored."""
        letter = self._letters.get(reply.metadata.reply_to_message_id)
        if letter and letter.node == node and letter.reply is None:
            letter.reply = reply

    def _drop_lost(self, node: int, process: str) -> None:
        """Forget what nobody wants, and fail what the site had fetched before it restarted."""
        for message_id, letter in list(self._letters.items()):
            if time.monotonic() > letter.wanted_at + _KEEP_SECONDS:
                del self._letters[message_id]
            elif letter.node == node and letter.reader not in (None, process):
                self._take_reply(node, _restart_notice(letter.message))

    def _next_letter(self, node: int) -> _Letter | None:
        for letter in self._letters.values():
            wanted = time.monotonic() < letter.wanted_at + _DELIVER_SECONDS
            if wanted and letter.reply is None and letter.node == node:
                return letter
        return None

    def _announce_change(self) -> None:
        self._change.set()
        self._change = asyncio.Event()

    async def _wait(self, ready: Callable[[], bool], seconds: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while not ready():
                    await self._change.wait()


async def _authenticate(request: Request) -> int:
    """The calling node's id, by Flower's own check. The body is not read before that passes."""
    node = int(request.query_params.get("node", 0))
    request.state.protobuf_request = PullMessagesRequest(node=Node(node_id=node))
    await run_in_threadpool(authenticate_node, request)
    return node


def _restart_notice(message: Message) -> Message:
    error = Error(code=ErrorCode.NODE_UNAVAILABLE, reason="The site has restarted.")
    notice = Message(metadata=message.metadata, error=error)
    notice.metadata.reply_to_message_id = message.metadata.message_id
    return notice


if __name__ == "__main__":
    extensions.get_middleware = lambda: (Middleware(Mailbox),)
    flower_superlink()
