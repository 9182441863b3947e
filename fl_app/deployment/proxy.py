"""The server's only door: nginx, which publishes Flower's Fleet API and nothing else.

Flower's other APIs ask for no credentials, and would let any caller start runs and enrol nodes.
"""

import os
import shutil
import socket
from pathlib import Path

from fl_app.errors import UserError
from fl_app.runtimes.flower import wire
from fl_app.runtimes.services import HOST

# Paths start at the kit's state folder. Nothing that passes through is written to disk.
_CONFIG = r"""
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


def prepare(state: Path, listen: str, superlink: str) -> list[str]:
    """Write nginx's config into the kit's state folder, and return the command that runs it."""
    program = shutil.which("nginx", path=os.pathsep.join([*os.get_exec_path(), "/usr/sbin"]))
    if program is None:
        raise UserError("The server needs nginx; install it, as with: apt install nginx")
    config = _CONFIG % {"superlink": superlink, "listen": listen, "swap": wire.SWAP}
    (state / "nginx.conf").write_text(config)
    return [program, "-p", str(state), "-c", "nginx.conf", "-e", "stderr"]


def claim(listen: str) -> tuple[str, int]:
    """Check that the proxy can listen here, and say where to reach it from this machine."""
    host, _, port = listen.rpartition(":")
    family = socket.AF_INET6 if host.startswith("[") else socket.AF_INET
    host = host.strip("[]")
    try:
        socket.create_server((host, int(port)), family=family).close()
    except OSError as error:
        reason = os.strerror(error.errno or 0)
        raise UserError(f"Cannot listen at {listen} ({reason}); see server.toml.") from None
    loopback = {"0.0.0.0": HOST, "::": "::1"}
    return loopback.get(host, host), int(port)
