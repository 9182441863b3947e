"""A SuperLink's Control API: its runs and its nodes.

This is the client behind the `flwr` command. That command costs over a second per call, and its
exit code does not tell whether a run failed.
"""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import httpx
from click import ClickException
from cryptography.hazmat.primitives.asymmetric.ec import EllipticCurvePublicKey
from flwr.app import UserConfig
from flwr.cli.flower_config import read_superlink_connection, write_superlink_connection
from flwr.cli.typing import SuperLinkConnection
from flwr.common.serde import user_config_to_proto
from flwr.proto import control_pb2 as api
from flwr.proto.fab_pb2 import Fab
from flwr.proto.federation_config_pb2 import SimulationConfig
from flwr.proto.run_pb2 import Run as RunProto
from flwr.supercore.control import ControlHttpClient
from flwr.supercore.primitives.asymmetric import bytes_to_public_key, public_key_to_bytes

from fl_app.errors import UserError
from fl_app.runtimes import services

CONNECTION = "deployment"  # the name under which `fl-app serve` tells Flower of its SuperLink


class RunLost(UserError):
    """The run, if it began, had no chance to say how to go on."""


class Node(NamedTuple):
    """A node that the SuperLink knows."""

    id: int
    name: str
    key: EllipticCurvePublicKey
    status: str  # registered, online or offline


class Run(NamedTuple):
    """A run that the SuperLink knows."""

    id: int
    status: str  # pending, starting or running, and then completed, failed or stopped
    details: str
    submitted: str  # in ISO 8601

    @property
    def ended(self) -> bool:
        """Whether the run is over, in whatever way."""
        return self.status not in ("pending", "starting", "running")


@dataclass(frozen=True)
class Connection:
    """How to reach a SuperLink."""

    address: str
    certificate: Path | None = None  # of its authority
    insecure: bool = False
    federation: str = ""

    @classmethod
    def named(cls, name: str) -> "Connection":
        """A connection to a deployment, from Flower's config."""
        try:
            found = read_superlink_connection(name)
        except ClickException as error:
            raise UserError(
                f"Flower has no usable connection named {name}; start the server's kit on this "
                "machine as this user, or give connection=."
            ) from error
        if not found.address or found.address.startswith(":"):
            raise UserError(f"connection={name} is a simulation; use runtime=simulation for that.")
        certificate = Path(found.root_certificates) if found.root_certificates else None
        return cls(found.address, certificate, found.insecure, found.federation or "")

    def publish(self) -> None:
        """Make this the connection that `runtime=deployment` and `flwr run . deployment` use."""
        entry = SuperLinkConnection(CONNECTION, self.address, str(self.certificate))
        try:
            write_superlink_connection(entry)
        except OSError as error:
            raise UserError(f"Cannot write Flower's config: {error}.") from None

    def check_disk(self) -> None:
        """A server's kit holds both its certificate and its database."""
        if self.certificate and self.certificate.exists():
            try:
                services.check_disk(self.certificate.parent)
            except UserError as error:
                raise RunLost(str(error)) from None

    @contextmanager
    def open(self) -> Iterator["Control"]:
        """A client whose failures leave the block as a `UserError`."""
        try:
            authority = self.certificate.read_bytes() if self.certificate else None
        except OSError as error:
            raise UserError(f"Cannot read {self.certificate}: {error.strerror}.") from None
        services.bypass_proxy()
        control = Control(self.address, self.insecure, authority)
        try:
            yield control
        except httpx.HTTPStatusError as error:
            raise RunLost(
                f"The SuperLink at {self.address} refused: {error.response.text}"
            ) from error
        except httpx.HTTPError as error:
            raise RunLost(
                f"There is no answer from the SuperLink at {self.address} ({error}); is it running?"
            ) from error
        finally:
            control.close()


class Control:
    """The calls that we make. They fail with `httpx.HTTPError`."""

    def __init__(self, address: str, insecure: bool, authority: bytes | None) -> None:
        self._client = ControlHttpClient.from_server_address(address, insecure, authority, [])

    def close(self) -> None:
        """Close the connection."""
        self._client.close()

    def nodes(self) -> list[Node]:
        """All but those that were unregistered."""
        listed = self._client.ListNodes(api.ListNodesRequest()).nodes_info
        return [
            Node(
                id=node.node_id,
                name=node.name or f"node {node.node_id}",
                key=bytes_to_public_key(node.public_key),
                status=node.status,
            )
            for node in listed
            if node.status != "unregistered"
        ]

    def register(self, name: str, key: EllipticCurvePublicKey) -> None:
        """Admit the node that has this key."""
        request = api.RegisterNodeRequest(public_key=public_key_to_bytes(key), name=name)
        self._client.RegisterNode(request)

    def unregister(self, node: Node) -> None:
        """Bar a node's key for ever."""
        self._client.UnregisterNode(api.UnregisterNodeRequest(node_id=node.id))

    def start(
        self,
        bundle: bytes,
        config: UserConfig,
        federation: str = "",
        simulation: SimulationConfig | None = None,
    ) -> int:
        """Submit a run, and return its id."""
        request = api.StartRunRequest(
            fab=Fab(hash_str=hashlib.sha256(bundle).hexdigest(), content=bundle),
            override_config=user_config_to_proto(config),
            federation=federation,
            override_federation_config=simulation,
        )
        return self._client.StartRun(request).run_id

    def stop(self, run_id: int) -> None:
        """Stop a run, unless it has ended."""
        with suppress(httpx.HTTPStatusError):
            self._client.StopRun(api.StopRunRequest(run_id=run_id))

    def run(self, run_id: int) -> Run:
        """One run, as it is now."""
        listed = self._client.ListRuns(api.ListRunsRequest(run_id=run_id))
        return _run(listed.run_dict[run_id])

    def runs(self) -> list[Run]:
        """The latest twenty runs, the oldest first."""
        listed = self._client.ListRuns(api.ListRunsRequest())
        return sorted(map(_run, listed.run_dict.values()), key=lambda run: run.submitted)

    def output(self, run_id: int) -> Iterator[str]:
        """All that the run prints, in pieces, until it ends."""
        for response in self._client.StreamLogs(api.StreamLogsRequest(run_id=run_id)):
            yield response.log_output


def _run(run: RunProto) -> Run:
    status = run.status.sub_status or run.status.status
    return Run(run.run_id, status, run.status.details, run.pending_at)
