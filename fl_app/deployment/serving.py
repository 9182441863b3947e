"""A deployment's server: the SuperLink on loopback, behind a proxy that publishes one API.

Flower's other APIs ask for no credentials, and would let any caller start runs and enrol nodes.
"""

import os
import shutil
import socket
import time
from contextlib import closing
from pathlib import Path

import httpx
from flwr.cli.flower_config import write_superlink_connection
from flwr.cli.typing import SuperLinkConnection
from flwr.proto.control_pb2 import ListNodesRequest, RegisterNodeRequest, UnregisterNodeRequest
from flwr.supercore.control import ControlHttpClient
from flwr.supercore.primitives.asymmetric import public_key_to_bytes

from fl_app.deployment import authority, kits
from fl_app.errors import UserError
from fl_app.log import log
from fl_app.runtimes import services
from fl_app.runtimes.flower.superlink import CONNECTION, control_client
from fl_app.runtimes.services import HOST

# Paths start at the kit's state folder. Nothing that passes through is written to disk.
_NGINX = r"""
daemon off;
pid nginx.pid;
error_log stderr;
events { worker_connections 4096; }
http {
  access_log off;
  server_tokens off;
  client_body_temp_path unused; proxy_temp_path unused; fastcgi_temp_path unused;
  uwsgi_temp_path unused; scgi_temp_path unused;
  upstream superlink { server %(superlink)s; keepalive 32; keepalive_timeout 2s; }
  server {
    listen %(listen)s ssl;
    ssl_protocols TLSv1.3;
    ssl_certificate ../server.crt;
    ssl_certificate_key ../server.key;
    client_max_body_size 16m;  # Flower sends arrays in pieces of 5 MiB
    location ~ ^/v1/fleet/[a-z-]+\z {
      proxy_pass https://superlink$uri;
      proxy_http_version 1.1;
      proxy_set_header Connection "";
      proxy_request_buffering off;
      proxy_max_temp_file_size 0;
      proxy_ssl_protocols TLSv1.2 TLSv1.3;
      proxy_ssl_verify on;
      proxy_ssl_trusted_certificate ../ca.crt;
      proxy_ssl_name localhost;
    }
    location / { return 404; }
  }
}
"""


def serve(kit: Path) -> None:
    """Run until stopped, or until the SuperLink or the proxy ends."""
    listen = kits.read_config(kit, "server")["listen"]
    authority.check_certificate(kit / "server.crt")
    with services.exit_on_sigterm(), kits.in_use(kit) as state:
        public, port = _claim(listen), services.free_port()
        link = SuperLinkConnection(CONNECTION, f"{HOST}:{port}", str(kit / "ca.crt"))
        (state / "nginx.conf").write_text(_NGINX % {"superlink": link.address, "listen": listen})
        options = [f"--ssl-ca-certfile={kit}/ca.crt", f"--ssl-certfile={kit}/server.crt"]
        options += [f"--ssl-keyfile={kit}/server.key", "--enable-supernode-auth"]
        options += ["--database=superlink.db"]
        proxy = [_nginx(), "-p", str(state), "-c", "nginx.conf", "-e", "stderr"]
        # At its usual level the SuperLink would log a line each time that we list the sites.
        environment = {"FLWR_LOG_LEVEL": "WARNING"} | services.flower_environment(state)
        with (
            services.superlink(options, port, environment, state / "superlink.log") as superlink,
            closing(control_client(link)) as client,
        ):
            roll = _Roll(kit, client)
            roll.update()  # first, so that a site revoked in the meantime never gets in
            with services.service(proxy, public, environment, state / "nginx.log") as door:
                write_superlink_connection(link)
                log.info(
                    "Sites can connect at %s. Train with: fl-app train runtime=deployment", listen
                )
                while superlink.poll() is None and door.poll() is None:
                    roll.update()
                    time.sleep(1)
                ended = "superlink" if door.poll() is None else "nginx"
    raise UserError(f"The server has stopped, because {ended} ended; see {state / ended}.log")


def _nginx() -> str:
    if path := shutil.which("nginx", path=os.pathsep.join([*os.get_exec_path(), "/usr/sbin"])):
        return path
    raise UserError("The server needs nginx; install it, as with: apt install nginx")


def _claim(listen: str) -> tuple[str, int]:
    """Check that the proxy can listen here, and say where to reach it from this machine."""
    host, _, port = listen.rpartition(":")
    host, family = host.strip("[]"), socket.AF_INET6 if host.startswith("[") else socket.AF_INET
    try:
        socket.create_server((host, int(port)), family=family).close()
    except OSError as error:
        reason = os.strerror(error.errno or 0)
        raise UserError(f"Cannot listen at {listen} ({reason}); see server.toml.") from None
    return {"0.0.0.0": HOST, "::": "::1"}.get(host, host), int(port)


class _Roll:
    """Keeps the SuperLink's nodes those of the kit, and logs who comes and goes."""

    def __init__(self, kit: Path, client: ControlHttpClient) -> None:
        self._kit, self._client = kit, client
        self._told: dict[str, str] = {}

    def update(self) -> None:
        try:
            self._update()
        except httpx.HTTPError as error:
            self._tell("", f"Cannot update the list of sites: {error}")

    def _update(self) -> None:
        keys = kits.site_keys(self._kit)
        names = {public_key_to_bytes(key): name for name, key in keys.items() if key}
        spared = set()
        for name in keys.keys() - names.values():
            self._tell(name, f"Cannot read the key in sites/{name}.pub; restore it or revoke it.")
            # Unregistering is for ever, so damage alone is no reason for it.
            if not any(self._kit.glob(f"sites/{name}.pub.*.revoked")):
                spared.add(name)
        nodes = {n.public_key: n for n in self._client.ListNodes(ListNodesRequest()).nodes_info}
        for key, node in nodes.items():
            if key not in names and node.name not in spared and node.status != "unregistered":
                self._client.UnregisterNode(UnregisterNodeRequest(node_id=node.node_id))
                self._tell(node.name, f"{node.name or node.node_id} is revoked.")
        for key, name in names.items():
            if key not in nodes:
                self._client.RegisterNode(RegisterNodeRequest(public_key=key, name=name))
            self._tell(name, f"{name} is {nodes[key].status if key in nodes else 'registered'}.")

    def _tell(self, subject: str, news: str) -> None:
        if self._told.get(subject) != news:
            self._told[subject] = news
            log.info("%s", news)
