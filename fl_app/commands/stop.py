"""fl-app stop [KIT] [run=FOLDER] [--json]

At the server: stop every run, or the one that writes to FOLDER. Each leaves a checkpoint, and the
server and the sites stay up. At a site: end the site's process.
Without KIT it is the kit in this folder, or else the server that was last started here.

  fl-app stop
  fl-app stop kits/alder
"""

import json
from pathlib import Path

from fl_app.commands import terminal
from fl_app.commands.arguments import KitTarget, parse_kit, path_of
from fl_app.errors import UserError


def main(arguments: list[str]) -> None:
    """Stop a server's runs, or a site."""
    target = parse_kit(arguments, ["run"])
    if target.role == "server":
        _stop_runs(target)
    else:
        _stop_site(target)


def _stop_runs(target: KitTarget) -> None:
    from fl_app.deployment.server_status import stop

    folder = None
    if "run" in target.options:
        folder = path_of(target.options["run"])
    runs = stop(target.kit, folder)
    if folder and not runs:
        raise UserError(f"No run is going on in {folder}; fl-app status lists those that are.")
    if target.as_json:
        print(json.dumps({"stopped": runs}, indent=2))
        return
    if not runs:
        terminal.say("No run is going on.")
    for run in runs:
        if run["folder"] and Path(run["folder"], "config.yaml").exists():
            terminal.say(f"Stopped; go on with: fl-app train resume={run['folder']}")
        else:
            terminal.say("Stopped a run that had not begun to train.")


def _stop_site(target: KitTarget) -> None:
    from fl_app.deployment.site_status import stop

    if target.options:
        raise UserError("Only the server can stop a run; leave out run= to stop this site.")
    stopped = stop(target.kit)
    if target.as_json:
        print(json.dumps({"stopped": stopped}))
    else:
        terminal.say("The site has stopped." if stopped else "The site is not running.")
