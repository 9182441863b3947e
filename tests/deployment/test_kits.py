"""`fl-app provision`, and the checks that the start commands make before they connect."""

import json
import shutil
import signal
import socket
import ssl
import stat
import threading
import time
from contextlib import suppress
from pathlib import Path

import pytest

from fl_app.deployment import authority, kits
from fl_app.errors import TurnedAway
from fl_app.runtimes.services import free_port
from fl_app.runtimes.signals import exit_on_sigterm


@pytest.fixture
def port(cli, samples, tmp_path, monkeypatch):
    """Provisions the kits, for a port on which nothing listens."""
    monkeypatch.setenv("FLWR_HOME", str(tmp_path / ".flwr"))  # `serve` writes its address there
    monkeypatch.setattr("fl_app.commands.site.print_log", lambda: None)
    monkeypatch.setattr("fl_app.commands.serve.print_log", lambda: None)
    shutil.copy(samples / "banks" / "alder.csv", "year=2024.csv")
    port = free_port()
    cli("provision", f"server=127.0.0.1:{port}", "sites=alder,birch", "data.label=fraud")
    return port


def contents():
    return {path: path.read_bytes() for path in Path("kits").rglob("*") if path.is_file()}


def test_only_its_owner_can_read_a_kit_and_no_key_is_in_two(port):
    for kit in Path("kits").iterdir():
        private = [path for path in [kit, *kit.rglob("*")] if path.suffix != ".pub"]
        assert not any(stat.S_IMODE(path.stat().st_mode) & 0o077 for path in private)
    private = {str(path): text for path, text in contents().items() if b"PRIVATE KEY" in text}
    assert set(private) == {"kits/server/server.key", "kits/alder/site.key", "kits/birch/site.key"}
    assert len(set(private.values())) == 3


@pytest.mark.parametrize("host", ["fl.example.org", "192.0.2.7", "[2001:db8::7]"])
def test_the_certificate_passes_strict_verification_for_its_host_only(cli, host):
    cli("provision", f"server={host}", "sites=alder")
    server = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    server.load_cert_chain("kits/server/server.crt", "kits/server/server.key")
    client = ssl.create_default_context(cafile="kits/alder/ca.crt")
    client.verify_flags |= ssl.VERIFY_X509_STRICT

    def accept(end):
        with end, suppress(OSError):
            server.wrap_socket(end, server_side=True).close()

    def shake_hands(name):
        ours, theirs = socket.socketpair()
        threading.Thread(target=accept, args=[theirs]).start()
        client.wrap_socket(ours, server_hostname=name).close()

    shake_hands(host.strip("[]"))
    with pytest.raises(ssl.SSLCertVerificationError):
        shake_hands("other.example.org")
    assert kits.read_config(Path("kits/alder"), "site")["server"] == f"{host}:8443"


def test_a_later_site_gets_the_same_config_and_a_revoked_key_never_returns(cli):
    label = 'Schadenhöhe "x" \\ 😀'
    cli("provision", "server=fl.example.org", "sites=alder", f"data.label={label}")
    Path("elm.pub").write_bytes(authority.openssh(authority.new_node_key()[1]))
    cli("provision", "add=elm", "key=elm.pub")
    assert kits.read_config(Path("kits/elm"), "site")["data"] == {"label": label}
    cli("provision", "revoke=elm")
    assert list(kits.site_keys(Path("kits/server"))) == ["alder"]
    assert "was revoked" in cli("provision", "add=fir", "key=elm.pub", fails=True)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ("server=localhost sites=fir", "already exists"),
        ("server=a;b output=kits/new", "is not a host name"),
        ("server=a:70000 output=kits/new", "is not a host name"),
        ("server=a sites=fir,Fir output=kits/new", "is taken"),
        ("add=../fir", "cannot name a site"),
        ("add=Alder", "is taken"),
        ("add=server", "is taken"),
        ("add=fir key=kits/alder/site.key", "not the public half"),
        ("add=fir kit=kits/alder", "not a server's kit"),
        ("revoke=fir", "these are alder, birch"),
    ],
)
def test_a_mistake_changes_no_kit(cli, port, options, complaint):
    before = contents()
    assert complaint in cli("provision", *options.split(), fails=True)
    assert contents() == before


@pytest.mark.parametrize(
    ("arguments", "damaged", "complaint"),
    [
        ("", None, "Give the path of this site's file"),
        ("absent.csv", None, "no data file at"),
        ("year=2024.csv data.label=froud", None, 'no column "froud"'),
        ("year=2024.csv require-pd=true", None, "require_pd"),
        ("year=2024.csv", "ca.crt", "ca.crt is not a certificate"),
        ("year=2024.csv", "site.key", "site.key is not an ECDSA key"),
        ("year=2024.csv", "site.toml", "Cannot read"),
        ("year=2024.csv", "ledger.json", "ledger.json; restore it"),
    ],
)
def test_a_site_names_what_is_wrong(cli, port, arguments, damaged, complaint):
    if damaged:
        Path("kits/alder", damaged).write_text("damaged")
    assert complaint in cli("site", "kits/alder", *arguments.split(), fails=True)


def test_a_kit_of_a_later_format_or_in_use_is_refused(cli, port):
    with kits.in_use(Path("kits/alder")):
        assert "already running" in cli("site", "kits/alder", "year=2024.csv", fails=True)
    config = Path("kits/server/server.toml")
    config.write_text(config.read_text().replace("format = 2", "format = 3"))
    assert "has format 3" in cli("serve", "kits/server", fails=True)


def test_a_server_names_a_port_that_is_taken(cli, port):
    with socket.create_server(("127.0.0.1", port)):
        assert f"Cannot listen at 127.0.0.1:{port}" in cli("serve", "kits/server", fails=True)


@pytest.mark.parametrize("file", ["server.key", "server.crt", "ca.crt"])
def test_a_server_names_its_damaged_file(cli, port, file):
    Path("kits/server", file).write_text("damaged")
    assert f"{file} is " in cli("serve", "kits/server", fails=True)


def test_status_and_stop_work_on_kits_that_are_not_running(cli, port):
    server = json.loads(cli("status", "kits/server", "--json"))
    assert not server["running"] and [site["name"] for site in server["sites"]] == [
        "alder",
        "birch",
    ]
    assert "No run is going on" in cli("stop", "kits/server")
    with Path("kits/alder/site.toml").open("a") as config:
        config.write("max-epsilon = 3\n")
    assert "0 default runs left; spent nothing; the limit is 3" in cli("status", "kits/alder")
    assert "not running" in cli("stop", "kits/alder")
    assert "is not a kit" in cli("status", "kits", fails=True)


def test_training_without_a_server_says_how_to_start_one(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("FLWR_HOME", str(tmp_path))
    assert "start the server's kit" in cli("train", "runtime=deployment", fails=True)


def test_a_unit_restarts_neither_a_stopped_site_nor_one_that_is_turned_away(port):
    unit = Path("kits/alder/fl-app.service").read_text().splitlines()
    assert {"Restart=on-failure", f"RestartPreventExitStatus={TurnedAway.exit_status}"} <= set(unit)
    kit = Path("kits/alder")
    with exit_on_sigterm(), kits.in_use(kit):  # which ends without an error
        kits.request_stop(kit)
        time.sleep(60)
    with pytest.raises(SystemExit, match="143"), exit_on_sigterm(), kits.in_use(kit):
        signal.raise_signal(signal.SIGTERM)  # as at a reboot, after which it must come back
