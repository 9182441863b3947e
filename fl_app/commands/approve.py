"""fl-app approve KIT [id=ID | decline=ID]

At a site: show what waits for its owner. The first time that is what will become public, the sites
that it trains with, and the guarantee; later it is what has changed, or a failure. With the id that
is shown, agree to it or decline it. For a SuperNode started by hand, KIT is its `folder`.

  fl-app approve kits/alder
  fl-app approve kits/alder id=K7Q2-MZ4A-B3XD-PL6E-5TRW-HC2N-YJ7F-QA4S-VE3K-GM6U
"""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING

from fl_app.commands import terminal
from fl_app.commands.arguments import options
from fl_app.errors import UserError

if TYPE_CHECKING:
    from fl_app.node.site.approvals import Change, Review


def main(arguments: list[str]) -> None:
    """Show what waits, or approve or decline it."""
    if not arguments or arguments[0].startswith(("id=", "decline=")):
        raise UserError("Name the site's kit, as in: fl-app approve kits/alder")
    kit = Path(arguments[0]).expanduser()
    given = options(arguments[1:], [], ["id", "decline"])
    if len(given) > 1:
        raise UserError("Give id= to agree or decline= to refuse, but not both.")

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
    if "decline" in given:
        approvals.decline(folder, given["decline"])
        terminal.say("Declined. A run that asks for the same is refused.")
        return
    waiting = approvals.waiting(folder)
    review = waiting or approvals.declined(folder)
    if not review:
        terminal.say("No run waits for approval.")
        return
    state = "This site waits" if waiting else "You have declined this request. The site had waited"
    terminal.say(f"{state}, because {review.reason}.")
    _show(review)
    command = f"  fl-app approve {shlex.quote(str(kit))}"
    _section("To agree:")
    terminal.say(f"{command} id={review.id}")
    if waiting and not review.failure:
        terminal.say("To refuse:")
        terminal.say(f"{command} decline={review.id}")


def _show(review: "Review") -> None:
    if review.failure:
        _section(review.failure)
        terminal.say(
            "Whether a run fails can depend on a single row, so a server could use failures to ask "
            "about one. Go on only once you know the cause. The site's log has the details."
        )
    if review.public:
        _section("What the server and the other sites will know about its file:")
        terminal.show_table(map(_line, review.public))
    if review.roster:
        _section("The sites that it trains with:")
        terminal.show_table(map(_line, review.roster))
        terminal.say(f"The roster's code is {review.roster_code}.")
        terminal.say("Every owner must see the same code. Ask them, and not through the server.")
    if review.guarantee:
        _section("What is guaranteed:")
        for sentence in review.guarantee:
            terminal.say(f"  {sentence}")
    if review.settings:
        _section("The run:")
        terminal.show_table((f"  {name}", value) for name, value in review.settings)


def _section(title: str) -> None:
    print()
    terminal.say(title)


def _line(change: "Change") -> tuple[str, str]:
    return f"  {change.subject}", change.text
