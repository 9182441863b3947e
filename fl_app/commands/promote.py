"""fl-app promote KIT run=RUN

At a site: make a run's model the current one, which `KIT/latest` names and a running endpoint
follows. This accepts a model that the site has withheld, and is also the way back to an earlier
one. `fl-app status KIT` lists the runs. For a SuperNode started by hand, KIT is its `folder`.

  fl-app promote kits/alder run=20270104-093000-1f2e3d4c
"""

from pathlib import Path

from fl_app.commands import terminal
from fl_app.commands.arguments import options
from fl_app.errors import UserError


def main(arguments: list[str]) -> None:
    """Promote the run's model, if it can be loaded."""
    if not arguments or arguments[0].startswith("run="):
        raise UserError("Name the site's kit, as in: fl-app promote kits/alder run=RUN")
    kit = Path(arguments[0]).expanduser()
    run = Path(options(arguments[1:], ["run"])["run"]).name  # its folder will do too

    from fl_app.deployment import kits
    from fl_app.node.site import promotions

    config = kits.node_config(kit) if (kit / "site.toml").exists() else {"folder": kit}
    folder = Path(config["folder"])
    if not folder.is_dir():
        raise UserError(f"{kit} is not a site's kit or folder.")
    decision = promotions.promote(folder, run)
    before = f", in place of that of run {decision.previous}" if decision.previous else ""
    terminal.say(f"The model of run {run} is now current{before}.")
