"""A site's node: Flower's Fleet protocol and the installed ClientApp, in one process.

Flower's own SuperNode runs whatever code the server sends, starts a new process for each message
and looks for messages every 3 s. This one fetches no code, keeps its data loaded and opens no port.
"""

import threading
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import httpx
from flwr.app import Context, Error, Message, RecordDict, UserConfig
from flwr.app.message import remove_content_from_message
from flwr.common.serde import message_to_proto
from flwr.proto import fleet_pb2 as fleet
from flwr.proto.heartbeat_pb2 import SendNodeHeartbeatRequest
from flwr.proto.node_pb2 import Node
from flwr.supercore.inflatable import inflatable_protobuf_utils as objects
from flwr.supercore.inflatable.inflatable_object import (
    get_all_nested_objects,
    get_object_tree,
    no_object_id_recompute,
)
from flwr.supercore.inflatable.inflatable_utils import (
    ObjectPullError,
    pull_and_inflate_object_from_tree,
    push_objects,
)
from flwr.supercore.primitives.asymmetric import public_key_to_bytes
from flwr.supernode.fleet_http_client import FleetHttpClient
from flwr.supernode.node_auth_http_interceptor import NodeAuthHttpInterceptor

from fl_app.client_app import app
from fl_app.deployment import authority
from fl_app.errors import UserError
from fl_app.log import log
from fl_app.protocol.messages import Ask, Fault

HEARTBEAT_SECONDS = 15  # the SuperLink counts a node as gone after twice this
POLL_SECONDS = 0.25  # looking more often only keeps the SuperLink from its work
RETRY_SECONDS = 2


class Unreachable(UserError):
    """The server may come back."""


class FleetNode:
    def __init__(self, server: str, kit: Path) -> None:
        authority.check_certificate(kit / "ca.crt")
        key = authority.read_private_key(kit / "site.key")
        signer = NodeAuthHttpInterceptor(key, key.public_key())
        self._client = FleetHttpClient.from_server_address(
            server, False, (kit / "ca.crt").read_bytes(), [signer]
        )
        self._server, self._public = server, public_key_to_bytes(key.public_key())
        self._id_file = kit / "state" / "node-id"
        self._node = Node()
        with suppress(FileNotFoundError, ValueError):
            self._node.node_id = int(self._id_file.read_text())
        self._joining, self._left = threading.Lock(), threading.Event()

    def join(self) -> None:
        """Go online anew, which also tells the server to give up on any answer that we owe."""
        request = fleet.ActivateNodeRequest(
            public_key=self._public, heartbeat_interval=HEARTBEAT_SECONDS
        )
        with self._joining:
            self._deactivate()  # after a crash we would count as online, and be turned away
            try:
                self._node.node_id = self._client.ActivateNode(request).node_id
            except httpx.HTTPError as error:
                raise self._explain(error) from None
        self._id_file.write_text(str(self._node.node_id))

    def run(self, config: UserConfig) -> None:
        """Answer messages until stopped or revoked, and outlast the server's absences."""
        threading.Thread(target=self._beat, daemon=True).start()
        states, busy = defaultdict[int, RecordDict](RecordDict), -float("inf")
        try:
            while True:
                try:
                    if message := self._receive():
                        run = message.metadata.run_id
                        context = Context(run, self._node.node_id, config, states[run], {})
                        self._send(_answer(message, context))
                        busy = time.monotonic()
                except (httpx.HTTPError, ObjectPullError) as error:
                    if _status(error) != httpx.codes.FORBIDDEN:  # which means the run has ended
                        self._rejoin()
                time.sleep(min(POLL_SECONDS + (time.monotonic() - busy) / 20, 1))
        finally:
            self._left.set()
            with self._joining:
                self._deactivate()

    def _receive(self) -> Message | None:
        client, node = self._client, self._node
        waiting = client.PullMessages(fleet.PullMessagesRequest(node=node))
        if not waiting.messages_list:
            return None
        run, tree = waiting.messages_list[0].metadata.run_id, waiting.message_object_trees[0]
        message = pull_and_inflate_object_from_tree(
            tree,
            objects.make_pull_object_fn_protobuf(client.PullObject, node, run),
            objects.make_confirm_message_received_fn_protobuf(
                client.ConfirmMessageReceived, node, run
            ),
            return_type=Message,
            initial_backoff=POLL_SECONDS / 2,  # a message is announced before its parts are there
        )
        message.metadata.__dict__["_message_id"] = tree.object_id  # as Flower's own node does
        return message

    def _send(self, reply: Message) -> None:
        reply.metadata.__dict__["_message_id"] = reply.object_id
        with no_object_id_recompute():
            wanted = self._client.PushMessages(
                fleet.PushMessagesRequest(
                    node=self._node,
                    messages_list=[message_to_proto(remove_content_from_message(reply))],
                    message_object_trees=[get_object_tree(reply)],
                )
            )
            push = objects.make_push_object_fn_protobuf(
                self._client.PushObject, self._node, reply.metadata.run_id, wanted.session_id
            )
            parts = get_all_nested_objects(reply)
            push_objects(parts, push, object_ids_to_push=set(wanted.objects_to_push))

    def _rejoin(self) -> None:
        told = False
        while True:
            try:
                self.join()
            except Unreachable as error:
                if not told:
                    log.warning("%s Trying again until it is back.", error)
                told = True
                time.sleep(RETRY_SECONDS)
            else:
                return log.info("Connected again.")

    def _beat(self) -> None:
        while not self._left.wait(HEARTBEAT_SECONDS / 2):
            beat = SendNodeHeartbeatRequest(node=self._node, heartbeat_interval=HEARTBEAT_SECONDS)
            with self._joining, suppress(httpx.HTTPError):
                self._client.SendNodeHeartbeat(beat)

    def _deactivate(self) -> None:
        if self._node.node_id:
            with suppress(httpx.HTTPError):
                self._client.DeactivateNode(fleet.DeactivateNodeRequest(node_id=self._node.node_id))

    def _explain(self, error: httpx.HTTPError) -> UserError:
        server = f"The server at {self._server}"
        if _status(error) == httpx.codes.PRECONDITION_FAILED:
            return UserError(
                f"{server} does not accept this site's key: it is not registered, was revoked, "
                "or is in use on another machine."
            )
        if _status(error) == httpx.codes.UNAUTHORIZED:
            return UserError(f"{server} refuses our signature; set this machine's clock right.")
        if "CERTIFICATE_VERIFY_FAILED" in str(error):
            return UserError(f"{server} has a certificate that ca.crt does not vouch for: {error}")
        reason = f"status {_status(error)}" if _status(error) else str(error)
        return Unreachable(f"{server} does not answer ({reason}).")


def _answer(message: Message, context: Context) -> Message:
    if message.metadata.message_type in set(Ask):
        return app(message, context)
    return Message(Error(Fault.REFUSED, "This site runs only fl-app."), reply_to=message)


def _status(error: Exception) -> int | None:
    return error.response.status_code if isinstance(error, httpx.HTTPStatusError) else None
