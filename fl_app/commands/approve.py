"""fl-app approve KIT [id=ID]

At a site: show the run that waits for its owner, with its settings and the fingerprints of its
sites. With the id that is shown, let that run start and accept its roster from now on. For a
SuperNode started by hand, KIT is its `folder`.

  fl-app approve kits/alder
  fl-app approve kits/alder id=K7Q2-MZ4A-B3XD-PL6E-5TRW-HC2N-YJ7F-QA4S-VE3K-GM6U
"""

import shlex
from pathlib import Path

from fl_app.commands import terminal
from fl_app.commands.arguments import options
from fl_app.errors import UserError


def main(arguments: list[str]) -> None:
    """Show what waits, or approve it."""
    if not arguments or arguments[0].startswith("id="):
        raise UserError("Name the site's kit, as in: fl-app approve kits/alder")
    kit = Path(arguments[0]).expanduser()
    given = options(arguments[1:], [], ["id"])

    from fl_app.deployment import kits

    folder = Path(kits.node_config(kit)["folder"]) if (kit / "site.toml").exists() else kit
    if not folder.is_dir():
        raise UserError(f"{kit} is not a site's kit or folder.")

    from fl_app.node.site import approvals

    if "id" in given:
        approvals.approve(folder, given["id"])
        terminal.say(
            "Approved. The run starts if its server still waits, or when it is next tried."
        )
        return
    waiting = approvals.pending(folder)
    if not waiting:
        terminal.say("No run waits for approval.")
        return
    terminal.say(f"A run waits, because {waiting.reason}.")
    terminal.show_table(waiting.manifest.lines())
    terminal.say("Check each fingerprint with that site's owner, and not through the server. Then:")
    terminal.say(f"  fl-app approve {shlex.quote(str(kit))} id={waiting.id}")
