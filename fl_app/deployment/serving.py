"""A deployment's server: the SuperLink on loopback, and nginx to publish its Fleet API.

Flower's other APIs ask for no credentials, and would let any caller start runs and enrol nodes.
"""

import os
import re
import shutil
import socket
import sqlite3
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import httpx

from fl_app.deployment import authority, kits
from fl_app.errors import UserError
from fl_app.log import log
from fl_app.runtimes import latest_facts, services
from fl_app.runtimes.flower import mailbox_wire
from fl_app.runtimes.flower.control import Connection, Control
from fl_app.runtimes.services import LOOPBACK

# Paths start at the kit's state folder. Nothing that passes through is written to disk.
_NGINX_CONFIG = r"""
daemon off;
pid nginx.pid;
error_log stderr;
events { worker_connections 4096; }
http {
  access_log off;
  server_tokens off;
  client_body_temp_path unused; proxy_temp_path unused; fastcgi_temp_path unused;
  uwsgi_temp_path unused; scgi_temp_path unused;
  upstream superlink { server %(superlink)s; keepalive 256; keepalive_timeout 2s; }
  server {
    listen %(listen)s ssl;
    ssl_protocols TLSv1.3;
    ssl_certificate ../server.crt;
    ssl_certificate_key ../server.key;
    client_max_body_size 16m;  # SuperNodes send arrays in pieces of 5 MiB
    client_body_buffer_size 256k;
    proxy_http_version 1.1;
    proxy_set_header Connection "";
    proxy_request_buffering off;
    proxy_max_temp_file_size 0;
    proxy_buffers 8 64k;
    proxy_ssl_protocols TLSv1.2 TLSv1.3;
    proxy_ssl_verify on;
    proxy_ssl_trusted_certificate ../ca.crt;
    proxy_ssl_name localhost;
    location = %(swap)s {
      client_max_body_size 1g;  # a whole reply, which is read only if its signature holds
      proxy_pass https://superlink$uri$is_args$args;
    }
    location ~ ^/v1/fleet/[a-z-]+\z { proxy_pass https://superlink$uri$is_args$args; }
    location / { return 404; }
  }
}
"""

_OLDEST_NGINX = 1, 15, 3  # the first with keepalive_timeout for an upstream
_DATABASE = "superlink.db"
_ADDRESS_FILE = "superlink.address"


def serve(kit: Path) -> None:
    """Run until stopped, or until the SuperLink or the proxy ends."""
    config = kits.read_config(kit, "server")
    listen = config["listen"]
    task = config.get("site", {}).get("task", "TASK")
    authority.check_server(kit)
    with kits.in_use(kit) as state:
        services.check_disk(state)
        _discard_if_damaged(state / _DATABASE)
        public = _check_port_is_free(listen)
        port = services.free_port()
        (state / _ADDRESS_FILE).write_text(f"{services.LOOPBACK}:{port}")
        link = connection(kit)
        nginx = _nginx_command(state, listen, link.address)
        # At its usual level the SuperLink would log a line each time that we list the sites.
        environment = {"FLWR_LOG_LEVEL": "WARNING"} | services.flower_environment(state)
        superlink_log = state / "superlink.log"
        with (
            services.superlink(
                _superlink_command(kit), port, environment, superlink_log
            ) as superlink,
            link.open() as control,
        ):
            for run in control.runs():
                if not run.ended:  # a crash has left it behind
                    control.stop(run.id)
            watch = _SiteRegistry(kit, control)
            watch.update()  # first, so that a site revoked in the meantime never gets in
            with services.service(nginx, public, environment, state / "nginx.log") as proxy:
                link.publish()
                command = f"fl-app train task={task} runtime=deployment"
                log.info("Sites can connect at %s. Train with: %s", listen, command)
                while superlink.poll() is None and proxy.poll() is None:
                    watch.update()
                    time.sleep(1)
                ended = "superlink" if proxy.poll() is None else "nginx"
    raise UserError(f"The server has stopped, because {ended} ended; see {state / ended}.log")


def connection(kit: Path) -> Connection:
    """To the SuperLink of a server's kit that is running."""
    return Connection((kit / "state" / _ADDRESS_FILE).read_text(), kit / "ca.crt")


def _nginx_command(state: Path, listen: str, superlink: str) -> list[str]:
    """Write nginx's config into the kit's state folder, and return the command that runs it."""
    program = shutil.which("nginx", path=os.pathsep.join([*os.get_exec_path(), "/usr/sbin"]))
    if program is None:
        raise UserError("The server needs nginx; install it, as with: apt install nginx")
    _check_nginx_version(program)
    config = _NGINX_CONFIG % {"superlink": superlink, "listen": listen, "swap": mailbox_wire.SWAP}
    (state / "nginx.conf").write_text(config)
    return [program, "-p", str(state), "-c", "nginx.conf"]


def _check_nginx_version(program: str) -> None:
    banner = subprocess.run([program, "-v"], capture_output=True, text=True).stderr
    found = re.search(r"/(\d+)\.(\d+)\.(\d+)", banner)
    if found and tuple(map(int, found.groups())) < _OLDEST_NGINX:
        needed = ".".join(map(str, _OLDEST_NGINX))
        raise UserError(f"The server needs nginx {needed} or later; {program} is {found[0][1:]}.")


def _check_port_is_free(listen: str) -> tuple[str, int]:
    """Check that the proxy can listen here, and say where to reach it from this machine."""
    host, _, port = listen.rpartition(":")
    family = socket.AF_INET6 if host.startswith("[") else socket.AF_INET
    host = host.strip("[]")
    try:
        socket.create_server((host, int(port)), family=family).close()
    except OSError as error:
        reason = os.strerror(error.errno or 0)
        raise UserError(f"Cannot listen at {listen} ({reason}); see server.toml.") from None
    loopback = {"0.0.0.0": LOOPBACK, "::": "::1"}
    return loopback.get(host, host), int(port)


def _superlink_command(kit: Path) -> list[str]:
    return [
        *(sys.executable, "-P", "-m", "fl_app.runtimes.flower.superlink"),
        f"--ssl-ca-certfile={kit}/ca.crt",
        f"--ssl-certfile={kit}/server.crt",
        f"--ssl-keyfile={kit}/server.key",
        "--enable-supernode-auth",
        f"--database={_DATABASE}",
    ]


def _discard_if_damaged(database: Path) -> None:
    """The kit's sites/ has the keys and the run folders have the results, so little is lost."""
    if not database.exists():
        return
    try:
        with closing(sqlite3.connect(database)) as opened:
            intact = opened.execute("PRAGMA quick_check").fetchone() == ("ok",)
    except sqlite3.OperationalError as error:
        raise UserError(f"Cannot open {database}: {error}.") from None
    except sqlite3.DatabaseError:
        intact = False
    if intact:
        return
    for file in list(database.parent.glob(f"{database.name}*")):
        file.replace(file.with_name(f"damaged-{file.name}"))
    log.warning("%s was damaged and is made anew; only the list of past runs is lost.", database)


class _SiteRegistry:
    """Keeps the SuperLink's nodes those of the kit, and logs what changes."""

    def __init__(self, kit: Path, control: Control) -> None:
        self._kit = kit
        self._control = control
        self._last_logged: dict[object, str] = {}
        self._past_runs = latest_facts.run_ids(kit / "state")

    def update(self) -> None:
        try:
            services.check_disk(self._kit)
            self._last_logged.pop("/disk", None)
        except UserError as error:
            self._log_change("/disk", str(error))
        try:
            self._update_sites()
            self._update_runs()
            self._last_logged.pop("/superlink", None)
        except httpx.HTTPError as error:
            self._log_change("/superlink", f"Cannot update the list of sites: {error}")

    def _update_sites(self) -> None:
        keys = kits.site_keys(self._kit)
        nodes = self._control.nodes()
        for node in nodes:
            if node.key not in keys.values() and not self._only_damaged(node.name, keys):
                self._control.unregister(node)
                self._log_change(node.name, f"{node.name} is revoked.")
        for name, key in keys.items():
            statuses = [node.status for node in nodes if node.key == key]
            if key is None:
                self._log_change(
                    name, f"Cannot read sites/{name}.pub; restore it or revoke the site."
                )
            elif statuses:
                self._log_change(name, f"{name} is {statuses[0]}.")
            else:
                self._control.register(name, key)
                self._log_change(name, f"{name} is registered.")

    def _only_damaged(self, name: str, keys: kits.SiteKeys) -> bool:
        """Unregistering is for ever, so a damaged file alone is no reason for it."""
        damaged = name in keys and keys[name] is None
        return damaged and not any(self._kit.glob(f"sites/{name}.pub.*.revoked"))

    def _update_runs(self) -> None:
        state = self._kit / "state"
        for run_id in latest_facts.run_ids(state) - self._past_runs:
            run = self._control.run(run_id)
            known = latest_facts.read(latest_facts.of_run(state, run_id))
            name = f"The run in {known['folder']}" if known.get("folder") else "A check"
            if run.ended:
                self._past_runs.add(run.id)
                self._log_change(
                    run.id, f"{name} has ended as {run.status}. {known.get('fatal', '')}".strip()
                )
            else:
                self._log_change(run.id, f"{name} has started.")

    def _log_change(self, subject: object, news: str) -> None:
        if self._last_logged.get(subject) != news:
            self._last_logged[subject] = news
            log.info("%s", news)
