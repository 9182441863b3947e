"""A kit's site as a node of the SuperLink.

Flower's own SuperNode runs whatever code the server sends, starts a new process for each message
and looks for messages every 3 s. This one fetches no code, opens no port and uses the mailbox.
"""

import logging
import secrets
import ssl
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from email.utils import parsedate_to_datetime
from pathlib import Path
from typing import TypeVar
from urllib.parse import urlencode

import httpx
from cryptography.hazmat.primitives.asymmetric.ec import EllipticCurvePrivateKey
from flwr.app import Message
from flwr.common.serde import message_from_proto, message_to_proto
from flwr.proto import fleet_pb2 as api
from flwr.proto.heartbeat_pb2 import SendNodeHeartbeatRequest
from flwr.proto.node_pb2 import Node
from flwr.proto.run_pb2 import GetRunRequest, RunStatus
from flwr.supercore.primitives.asymmetric import public_key_to_bytes
from flwr.supernode.fleet_http_client import FleetHttpClient
from flwr.supernode.node_auth_http_interceptor import NodeAuthHttpInterceptor
from google.protobuf.message import Message as Protobuf

from fl_app.errors import TurnedAway, UserError
from fl_app.log import log_event
from fl_app.runtimes.flower import mailbox_wire

Result = TypeVar("Result")
Answer = TypeVar("Answer", bound=Protobuf)

_TIMEOUT_SECONDS = 15  # of silence on a connection; the mailbox answers within 5
_HEARTBEAT_EVERY_SECONDS = 4
_RETRY_SECONDS = 1
_REMINDER_SECONDS = 25


class TooLarge(Exception):
    """The server's proxy does not take a reply of this size."""


class FleetNode:
    """Each call outlasts outages and a wrong clock, and says what it waits for.

    Only what waiting cannot mend, such as a revoked key, raises a `UserError`.
    """

    def __init__(
        self, server: str, authority: Path, key: EllipticCurvePrivateKey, id_file: Path
    ) -> None:
        """`authority` is the certificate to trust. `id_file` keeps the node's id over a crash."""
        trust = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        trust.load_verify_locations(authority)
        self._client = FleetHttpClient(
            f"https://{server}",
            interceptors=[NodeAuthHttpInterceptor(key, key.public_key())],
            verify=trust,
            timeout=_TIMEOUT_SECONDS,
        )
        self._server = server
        self._public_key = public_key_to_bytes(key.public_key())
        self._id_file = id_file
        self.id = 0
        with suppress(FileNotFoundError, ValueError):
            self.id = int(id_file.read_text())
        self._process = secrets.token_hex(8)  # by which the mailbox notices a restart
        self._plan = ""
        self._joining = threading.Lock()
        self._joined = False
        self._left = threading.Event()

    def join(self) -> None:
        """Go online, and stay so until `leave`."""
        self._retry_until_answered(self._activate)
        self._joined = True
        threading.Thread(target=self._send_heartbeats, daemon=True).start()

    def leave(self) -> None:
        """Go offline, so that the server need not wait to find out."""
        self._left.set()
        if self._joined:
            with self._joining, suppress(httpx.HTTPError):
                self._deactivate()

    def receive(self, reply: Message | None) -> Message | None:
        """Hand in the last reply, if any, and wait a few seconds for the next message."""
        messages = self._swap_messages(reply).messages_list
        if not messages:
            return None
        plan = mailbox_wire.plan_of(messages[0])
        if plan:
            self._plan = plan.string or self._plan  # it is left out if we have it
            plan.string = self._plan
        return message_from_proto(messages[0])

    def outcome(self, run_id: int) -> str:
        """How a run has ended: completed, failed or stopped. Empty while it goes on."""
        request = GetRunRequest(run_id=run_id)
        return self._retry_until_answered(
            lambda: self._call(mailbox_wire.RUN_STATUS, request, RunStatus)
        ).sub_status

    def _swap_messages(self, reply: Message | None) -> api.PullMessagesResponse:
        request = api.PushMessagesRequest(messages_list=[message_to_proto(reply)] if reply else [])
        query = {"process": self._process, "plan": mailbox_wire.plan_hash(self._plan)}
        return self._retry_until_answered(
            lambda: self._call(mailbox_wire.SWAP, request, api.PullMessagesResponse, **query)
        )

    def _call(self, route: str, request: Protobuf, answer: type[Answer], **query: str) -> Answer:
        path = f"{route}?{urlencode({'node': self.id, **query})}"
        return self._client._unary_unary(
            path=path, rpc_method=route, request=request, response_type=answer
        )

    def _retry_until_answered(self, call: Callable[[], Result]) -> Result:
        """Repeat a call until it works. A single failure is not worth a line in the log."""
        with suppress(httpx.HTTPError):
            return call()
        told = None
        told_at = 0.0
        while True:
            try:
                if self._joined:
                    self._rejoin_if_dropped()
                result = call()
            except httpx.HTTPError as error:
                reason = self._explain_or_raise(error)
                if type(error) is not told or time.monotonic() > told_at + _REMINDER_SECONDS:
                    text = f"{reason} This site waits and tries again."
                    log_event(text, logging.WARNING, trouble=reason)
                    told = type(error)
                    told_at = time.monotonic()
                time.sleep(_RETRY_SECONDS)
            else:
                if told:
                    log_event("The server answers.", trouble=None)
                return result

    def _rejoin_if_dropped(self) -> None:
        try:
            self._send_heartbeat()
        except httpx.HTTPStatusError as error:
            if _status(error) != httpx.codes.UNAUTHORIZED:
                raise
            self._activate()  # tells a wrong clock from a revoked key, or gives us a new id

    def _activate(self) -> None:
        request = api.ActivateNodeRequest(
            public_key=self._public_key, heartbeat_interval=mailbox_wire.HEARTBEAT_SECONDS
        )
        with self._joining:
            self._deactivate()  # after a crash we would count as online, and be turned away
            self.id = self._client.ActivateNode(request).node_id
        with suppress(OSError):  # it only saves time after a crash
            self._id_file.write_text(str(self.id))

    def _deactivate(self) -> None:
        if self.id:
            with suppress(httpx.HTTPStatusError):  # we were not online
                self._client.DeactivateNode(api.DeactivateNodeRequest(node_id=self.id))

    def _send_heartbeats(self) -> None:
        while not self._left.wait(_HEARTBEAT_EVERY_SECONDS):
            with suppress(httpx.HTTPError):
                self._send_heartbeat()

    def _send_heartbeat(self) -> None:
        request = SendNodeHeartbeatRequest(
            node=Node(node_id=self.id), heartbeat_interval=mailbox_wire.HEARTBEAT_SECONDS
        )
        with self._joining:
            if not self._left.is_set():
                self._client.SendNodeHeartbeat(request)

    def _explain_or_raise(self, error: httpx.HTTPError) -> str:
        """Why a call has failed. Raises if waiting would not help."""
        server = f"The server at {self._server}"
        status = _status(error)
        if status == httpx.codes.REQUEST_ENTITY_TOO_LARGE:
            raise TooLarge from None
        if status == httpx.codes.PRECONDITION_FAILED:
            raise TurnedAway(
                f"{server} does not accept this site's key: it is not registered, was revoked, "
                "or is in use on another machine."
            ) from None
        if "CERTIFICATE_VERIFY_FAILED" in str(error):
            raise UserError(
                f"{server} has a certificate that ca.crt does not vouch for: {error}"
            ) from None
        if status == httpx.codes.UNAUTHORIZED:
            return f"{server} refuses our signature: {_clock_error(error)}; set it right."
        if status == httpx.codes.NOT_FOUND:
            return f"{server} runs another version of fl-app; install the same on both."
        reason = f"status {status}" if status else str(error)
        return f"{server} does not answer ({reason})."


def _status(error: httpx.HTTPError) -> int | None:
    return error.response.status_code if isinstance(error, httpx.HTTPStatusError) else None


def _clock_error(error: httpx.HTTPError) -> str:
    assert isinstance(error, httpx.HTTPStatusError)
    try:
        theirs = parsedate_to_datetime(error.response.headers["date"]).timestamp()
    except (KeyError, ValueError):
        return "this machine's clock differs from the server's"
    ahead = time.time() - theirs
    side = "ahead of" if ahead > 0 else "behind"
    return f"this machine's clock is {abs(ahead):.0f} s {side} the server's"
