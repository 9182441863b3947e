"""fl-app site KIT [FILE] [key=value ...]

Check a site's file, key, certificate and connection, then take part in the server's runs until
stopped. The keys are those of the kit's site.toml. The kit's `start` runs this command.

  fl-app site kits/alder payments.csv
  fl-app site kits/alder payments.csv data.label=fraud max-epsilon=8
"""

import re
from pathlib import Path

from fl_app.deployment import kits
from fl_app.errors import UserError
from fl_app.log import print_log

_KEY = re.compile(r"[a-z._-]+=")


def main(arguments: list[str]) -> None:
    """Run the site."""
    if not arguments:
        raise UserError("Give the site's kit and file, as in: fl-app site kits/alder payments.csv")
    kit = Path(arguments[0]).expanduser().resolve()
    config = kits.node_config(kit) | _overrides(arguments[1:])
    if not config.get("data.path"):
        raise UserError(f"Give the path of this site's file, as in: {kit / 'start'} payments.csv")
    from fl_app.deployment.site_process import run_site

    print_log()
    run_site(kit, config)


def _overrides(arguments: list[str]) -> dict[str, str]:
    """A file's name may look like a key and a value, as year=2024.csv does."""
    files = [text for text in arguments if Path(text).exists() or not _KEY.match(text)]
    if len(files) > 1:
        raise UserError("Give one file or folder; put a pattern such as '*.csv' in quotes.")
    overrides = {}
    for argument in arguments:
        if argument in files:
            overrides["data.path"] = argument
        else:
            key, _, value = argument.partition("=")
            overrides[key] = value
    return overrides
