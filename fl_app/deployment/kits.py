"""The folders that set up a deployment: one for the server and one for each site."""

import json
import os
import re
import signal
import tomllib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import tomli_w
from cryptography.hazmat.primitives.asymmetric.ec import EllipticCurvePublicKey
from filelock import FileLock, Timeout

from fl_app.deployment import authority
from fl_app.errors import TurnedAway, UserError

FORMAT = 2
PORT = 8443
PROCESS_FILE = "process"  # in state/, with the id of the process that holds the kit
_STOP_FILE = "stop"  # in state/, once the owner has asked that process to end
_ADDRESS = re.compile(r"(?P<host>[a-z\d][a-z\d.-]*|\[[a-f\d:]+\])(:(?P<port>\d{1,5}))?", re.A)

SiteKeys = dict[str, EllipticCurvePublicKey | None]

_SERVER_TOML = """\
format = {format}
address = "{address}"  # as the sites know it; the certificate names its host
listen = "{listen}"  # where the proxy accepts them

# What a new site's config starts with.
[site]
{preset}"""

_SITE_TOML = """\
format = {format}
name = "{name}"
server = "{address}"

# What this site's file holds. Its path goes after `start`, or here as data.path.
{preset}
# Limits that the server cannot lift. docs/deployment.md explains every key.
# data.columns = "amount,hour"
# max-epsilon = 20  # the privacy budget of all runs together
# approve-runs = true  # every run waits for `fl-app approve`
# approve-models = true  # only `fl-app promote` makes a new model the current one
# require-dp = false  # also join runs without differential privacy
"""

_START_SCRIPT = """\
#!/bin/sh
exec fl-app {command} "$(dirname "$0")" "$@"
"""

_SYSTEMD_UNIT = """\
[Unit]
Description=fl-app {name}
After=network-online.target
Wants=network-online.target

[Service]
User=fl-app
Environment=PATH=/opt/fl-app/bin:/usr/sbin:/usr/bin:/bin
ExecStart=/var/lib/fl-app/{name}/start
Restart=on-failure
RestartPreventExitStatus={turned_away}
RestartSec=10
KillMode=mixed
SuccessExitStatus=143
NoNewPrivileges=true
ProtectSystem=full

[Install]
WantedBy=multi-user.target
"""


def provision(output: Path, address: str, sites: Sequence[str], preset: dict[str, Any]) -> None:
    """Write all kits. `preset` holds the keys that each site's config starts with."""
    host, port = _split_address(address)
    server = output / "server"
    _check_new(server, sites)
    if server.exists():
        raise UserError(f"{server} already exists; use add= for a new site, or another output.")
    config = _SERVER_TOML.format(
        format=FORMAT,
        address=f"{host}:{port}",
        listen=f"{_listening_address(host)}:{port}",
        preset=_dotted_toml(preset),
    )
    authority_certificate, certificate, key = authority.certify(host.strip("[]"))
    files = {
        "server.toml": config.encode(),
        "ca.crt": authority_certificate,
        "server.crt": certificate,
        "server.key": key,
    }
    _write_kit(server, "serve", files)
    for name in sites:
        add(server, name)


def add(server: Path, name: str, own_key: Path | None = None) -> Path:
    """Admit a site, and write its kit beside the server's. With `own_key` the kit has no key."""
    config = read_config(server, "server")
    _check_new(server, [name])
    kit = server.resolve().with_name(name)
    preset = _dotted_toml(config.get("site", {}))
    text = _SITE_TOML.format(format=FORMAT, name=name, address=config["address"], preset=preset)
    files = {"site.toml": text.encode(), "ca.crt": (server / "ca.crt").read_bytes()}
    files["ledger.json"] = json.dumps({"format": FORMAT, "runs": {}}).encode()
    if own_key:
        public = authority.read_public_key(own_key)
        if public in map(authority.read_public_key, server.glob("sites/*.pub*")):
            raise UserError(f"{own_key} is another site's key or was revoked; ask for a new one.")
    else:
        files["site.key"], public = authority.new_node_key()
    _write_kit(kit, "site", files)
    # Readable by the server's user even if root adds it, or no later revocation would be seen.
    draft = server / "sites" / f".{name}"
    _write(draft, authority.openssh(public), 0o644)
    draft.rename(server / "sites" / f"{name}.pub")  # a running server must never see half of it
    return kit


def revoke(server: Path, name: str) -> None:
    """Take a site off the server's list."""
    read_config(server, "server")
    admitted = site_keys(server)
    if name not in admitted:
        raise UserError(f"There is no site {name}; these are {', '.join(admitted) or 'none'}.")
    # Kept, because Flower never takes a revoked key again.
    number = len(list(server.glob("sites/*.revoked"))) + 1
    (server / "sites" / f"{name}.pub").rename(server / "sites" / f"{name}.pub.{number}.revoked")


def site_keys(server: Path) -> SiteKeys:
    """The admitted sites' keys by name. A damaged file gives None, and holds up no other site."""
    keys: SiteKeys = {}
    for file in sorted(server.glob("sites/*.pub")):
        try:
            keys[file.stem] = authority.read_public_key(file)
        except UserError:
            keys[file.stem] = None
    return keys


def read_config(kit: Path, role: str) -> dict[str, Any]:
    """The content of server.toml or site.toml."""
    path = kit / f"{role}.toml"
    try:
        config = tomllib.loads(path.read_text("utf-8-sig"))
    except OSError as error:
        raise UserError(f"{kit} is not a {role}'s kit ({path.name}: {error.strerror}).") from None
    except ValueError as error:
        raise UserError(f"Cannot read {path}: {error}.") from None
    if config.get("format") not in (1, FORMAT):
        raise UserError(
            f"{path} has format {config.get('format')}; this version reads 1 and {FORMAT}."
        )
    addresses = ["address", "listen"] if role == "server" else ["server"]
    for key in addresses:
        parts = _ADDRESS.fullmatch(str(config.get(key, "")).lower())
        if not (parts and parts["port"]):
            raise UserError(f'{path} needs a line such as {key} = "host:{PORT}".')
    return config


def node_config(kit: Path) -> dict[str, Any]:
    """site.toml with flat keys such as data.path. A relative path in it starts at the kit."""
    config = read_config(kit, "site")
    for key, value in dict(config.pop("data", {})).items():
        config[f"data.{key}"] = value
    config.setdefault("folder", ".")
    for key in config.keys() & {"data.path", "folder"}:
        config[key] = str(kit / Path(str(config[key])).expanduser())
    return config


@contextmanager
def in_use(kit: Path) -> Iterator[Path]:
    """The kit's folder for working files, which one process at a time may hold."""
    try:
        held = FileLock(kit / "state" / "lock").acquire(timeout=0.5)  # `is_running` may look
    except Timeout:
        raise UserError(f"{kit} is already running.") from None
    except OSError as error:
        raise UserError(f"Cannot write in {kit}: {error.strerror}.") from None
    with held:
        _write(kit / "state" / PROCESS_FILE, str(os.getpid()).encode())
        stop_request = kit / "state" / _STOP_FILE
        stop_request.unlink(missing_ok=True)
        try:
            yield kit / "state"
        except SystemExit:
            # After `fl-app stop` the status is 0, so that neither systemd nor Docker restarts it.
            if not stop_request.exists():
                raise


def request_stop(kit: Path) -> None:
    """Tell the process that holds the kit to end, and to stay down."""
    _write(kit / "state" / _STOP_FILE, b"")
    try:
        os.kill(int((kit / "state" / PROCESS_FILE).read_text()), signal.SIGTERM)
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot stop the process of {kit}: {error}.") from None


def is_running(kit: Path) -> bool:
    """Whether a process holds the kit."""
    lock = kit / "state" / "lock"
    if not lock.exists():
        return False
    try:
        with FileLock(lock).acquire(timeout=0):
            return False
    except Timeout:
        return True
    except OSError as error:
        raise UserError(f"Cannot look into {kit}: {error.strerror}.") from None


def _split_address(address: str) -> tuple[str, int]:
    parts = _ADDRESS.fullmatch(address.lower())
    port = int(parts["port"] or PORT) if parts else 0
    if not parts or not 0 < port < 2**16:
        raise UserError(
            f'server="{address}" is not a host name or address, such as fl.example.org.'
        )
    return parts["host"], port


def _listening_address(host: str) -> str:
    """Where the proxy listens: on loopback if the sites look for it there, or else everywhere."""
    if host == "localhost":
        return "127.0.0.1"
    if host == "[::1]" or host.startswith("127."):
        return host
    return "[::]" if host.startswith("[") else "0.0.0.0"


def _check_new(server: Path, names: Sequence[str]) -> None:
    taken = {"server", *map(str.casefold, site_keys(server))}
    for name in names:
        if not re.fullmatch(r"\w[\w-]{0,63}", name):
            raise UserError(f'"{name}" cannot name a site; use letters, digits, - and _.')
        if name.casefold() in taken:
            raise UserError(f"The name {name} is taken.")
        kit = server.resolve().with_name(name)
        if kit.exists():
            raise UserError(f"{kit} already exists; move it away first.")
        taken.add(name.casefold())


def _dotted_toml(values: dict[str, Any], prefix: str = "") -> str:
    """Lines such as data.label = "fraud". With no [table] above it, any line can be added below."""
    lines = []
    for key, value in values.items():
        if isinstance(value, dict):
            lines.append(_dotted_toml(value, f"{prefix}{key}."))
        else:
            *tables, name = key.split(".")
            path = "".join(f"{table}." for table in tables)
            lines.append(prefix + path + tomli_w.dumps({name: value}))
    return "".join(lines)


def _write_kit(kit: Path, command: str, files: dict[str, bytes]) -> None:
    _write(kit / "start", _START_SCRIPT.format(command=command).encode(), 0o700)
    unit = _SYSTEMD_UNIT.format(name=kit.name, turned_away=TurnedAway.exit_status)
    _write(kit / "fl-app.service", unit.encode())
    for name, content in files.items():
        _write(kit / name, content)


def _write(path: Path, content: bytes, mode: int = 0o600) -> None:
    try:
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        path.touch(mode)
        path.write_bytes(content)
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}.") from None
