"""The command line of the commands that look at a kit: `[KIT] [name=value ...] [--json]`."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from fl_app.commands.arguments import options
from fl_app.errors import UserError


class KitTarget(NamedTuple):
    """A kit, and what is asked of it."""

    kit: Path
    role: str  # server or site
    as_json: bool
    options: dict[str, str]


def parse_kit(arguments: Sequence[str], optional: Sequence[str] = ()) -> KitTarget:
    """The kit may also be given as kit=, as `provision` takes it."""
    named = []
    for argument in arguments:
        is_folder = Path(argument).is_dir() or not ("=" in argument or argument.startswith("-"))
        if is_folder:
            named.append(f"kit={argument}")
        elif argument != "--json":
            named.append(argument)
    given = options(named, [], ["kit", *optional])
    kit = Path(given.pop("kit")).expanduser().resolve() if "kit" in given else _default_kit()
    role = _role(kit)
    if role is None:
        raise UserError(f"{kit} is not a kit: it has no server.toml or site.toml.")
    return KitTarget(kit, role, "--json" in arguments, given)


def _role(folder: Path) -> str | None:
    for role in ("server", "site"):
        if (folder / f"{role}.toml").exists():
            return role
    return None


def _default_kit() -> Path:
    if _role(Path.cwd()):
        return Path.cwd()
    from fl_app.runtimes.flower.control import CONNECTION, Connection

    try:
        certificate = Connection.named(CONNECTION).certificate
    except UserError:
        certificate = None
    if certificate is None:
        raise UserError("No server has been started here; give a kit, such as kits/alder.")
    return certificate.parent
