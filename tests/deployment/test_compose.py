"""compose.yaml against the commands that it runs. No container is started."""

import shlex
from pathlib import Path

import yaml

from fl_app.deployment import kits

ROOT = Path(__file__).parents[2]


def test_each_service_gets_its_own_kit_and_file_and_finds_the_server(cli):
    services = yaml.safe_load((ROOT / "compose.yaml").read_text())["services"]
    provision = services.pop("provision")["command"]
    cli(*shlex.split(provision.replace("output=/kits", "output=kits")))
    assert {kit.name for kit in Path("kits").iterdir()} == set(services)
    for name, service in services.items():
        command, kit, *file = shlex.split(service["command"])
        assert service["restart"].startswith("on-failure:")  # `fl-app stop` ends with status 0
        own, other = service["volumes"]
        assert (own["target"], own["volume"]["subpath"]) == (kit, name)
        assert f"exec fl-app {command} " in Path("kits", name, "start").read_text()
        if command == "site":
            source, target, _ = other.split(":")
            assert (ROOT / source).is_file() and [target] == file
            assert kits.read_config(Path("kits", name), "site")["server"] == "server:8443"
    assert kits.read_config(Path("kits/server"), "server")["listen"] == "0.0.0.0:8443"
