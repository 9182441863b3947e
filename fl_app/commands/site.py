"""fl-app site KIT [FILE] [key=value ...]

Check a site's file, key, certificate and connection, then take part in the server's runs until
stopped. The keys are those of the kit's site.toml. The kit's `start` runs this command.

  fl-app site kits/alder payments.csv
  fl-app site kits/alder payments.csv data.label=fraud max-epsilon=8
"""

import re
from pathlib import Path
from typing import Any

from fl_app.deployment import kits
from fl_app.errors import UserError
from fl_app.log import log, print_log
from fl_app.runtimes import services


def main(arguments: list[str]) -> None:
    if not arguments:
        raise UserError("Give the site's kit and file, as in: fl-app site kits/alder payments.csv")
    kit = Path(arguments[0]).expanduser().resolve()
    config = _config(kit, arguments[1:])
    from fl_app.node.site.ledger import Ledger
    from fl_app.node.site.policy import Site
    from fl_app.protocol.messages import code_hash
    from fl_app.runtimes.flower.fleet import FleetNode

    print_log()
    site, code = Site.from_config(config, 0), code_hash()
    with services.exit_on_sigterm(), kits.in_use(kit):
        services.bypass_proxy()
        node = FleetNode(str(site.server), kit)
        log.info("%s", site.try_file())
        log.info("%s", Ledger.load(site).describe(site.delta))
        node.join()
        log.info(
            "%s is connected to %s with code %s, and waits for runs.", site.name, site.server, code
        )
        node.run(config)


def _config(kit: Path, arguments: list[str]) -> dict[str, Any]:
    """The flat node config. A relative path in site.toml starts at the kit."""
    config = kits.read_config(kit, "site")
    config |= {f"data.{key}": value for key, value in dict(config.pop("data", {})).items()}
    config.setdefault("folder", ".")
    for key in config.keys() & {"data.path", "folder"}:
        config[key] = str(kit / Path(str(config[key])).expanduser())
    files = [a for a in arguments if Path(a).exists() or not re.match(r"[a-z._-]+=", a)]
    if len(files) > 1:
        raise UserError("Give one file or folder; put a pattern such as '*.csv' in quotes.")
    for argument in arguments:
        key, value = ("data.path", argument) if argument in files else argument.split("=", 1)
        config[key] = value
    if not config.get("data.path"):
        raise UserError(f"Give the path of this site's file, as in: {kit / 'start'} payments.csv")
    return config
