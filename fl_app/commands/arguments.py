"""The shapes of a command line: Hydra overrides, a few `name=value` options, a model or a kit."""

import socket
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

from fl_app.config.data import Reading
from fl_app.config.fields import names
from fl_app.config.settings import Settings
from fl_app.errors import UserError

_READING_OPTIONS = list(Reading().model_dump())  # without the fields that are not for users
MODEL_OPTIONS = ["history", "trust", *(f"data.{key}" for key in _READING_OPTIONS)]


@dataclass(frozen=True)
class Invocation:
    """A command line of Hydra overrides."""

    overrides: list[str]
    multirun: bool
    config_dir: str | None

    def settings(self) -> Settings:
        """The settings of the one run that it describes."""
        from fl_app.config.compose import compose  # here, so that predicting needs no Hydra

        if self.multirun:
            raise UserError("Only train sweeps with -m; give this command one value per setting.")
        return compose(self.overrides, self.config_dir)


def parse(arguments: Sequence[str]) -> Invocation:
    """`-m` and `--config-dir` may stand anywhere among the overrides."""
    overrides = []
    multirun = False
    config_dir = None
    remaining = iter(arguments)
    for argument in remaining:
        flag, _, value = argument.partition("=")
        if argument in ("-m", "--multirun"):
            multirun = True
        elif flag in ("--config-dir", "-cd"):
            config_dir = value or next(remaining, "")
            if not Path(config_dir).is_dir():
                raise UserError(f'--config-dir "{config_dir}" is not a folder.')
        elif argument.startswith("-"):
            raise UserError(f"There is no option {flag}; settings are written name=value.")
        else:
            overrides.append(argument)
    return Invocation(overrides, multirun, config_dir)


def options(
    arguments: Sequence[str], required: Sequence[str], optional: Sequence[str] = ()
) -> dict[str, str]:
    """Values exactly as the shell passed them."""
    known = [*required, *optional]
    given = {}
    for argument in arguments:
        name, _, value = argument.partition("=")
        if name not in known:
            listed = ", ".join(f"{option}=" for option in known) or "none"
            raise UserError(f'There is no option "{name}"; this command takes {listed}.')
        given[name] = value
    missing = [f"{name}=" for name in required if not given.get(name)]
    if missing:
        raise UserError(f"This command needs {' and '.join(missing)}.")
    return given


def path_of(text: str) -> Path:
    """The absolute path. Not every shell expands a `~` that follows `name=`."""
    return Path(text).expanduser().absolute()


def listening(host: str, port: str) -> socket.socket:
    """The socket for a command's `port=`."""
    if not (port.isdecimal() and int(port) < 2**16):
        raise UserError(f"port={port} must be a number up to 65535; 0 takes any free one.")
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, int(port)), family=family)
    except OSError as error:
        raise UserError(f"Cannot listen on {host}:{port}: {error.strerror}.") from None


@dataclass(frozen=True)
class ModelOptions:
    """A run's model, and what it needs to score rows."""

    run: Path
    trusted: tuple[str, ...]  # the classes of others that may be imported
    reading: dict[str, str | None]  # the `data.*` options, without that prefix
    history: Path | None

    @classmethod
    def of(cls, given: dict[str, str]) -> Self:
        """From a command's options."""
        typed = [key for key in _READING_OPTIONS if f"data.{key}" in given]
        return cls(
            run=path_of(given["run"]),
            trusted=names(given.get("trust", "")),
            reading={key: given[f"data.{key}"] or None for key in typed},
            history=path_of(given["history"]) if given.get("history") else None,
        )


class KitTarget(NamedTuple):
    """A kit, and what is asked of it."""

    kit: Path
    role: str  # server or site
    as_json: bool
    options: dict[str, str]


def parse_kit(arguments: Sequence[str], optional: Sequence[str] = ()) -> KitTarget:
    """A command line of a kit's folder, `name=value` options and `--json`, each optional."""
    folders, named = [], []
    for argument in arguments:
        if Path(argument).is_dir() or not ("=" in argument or argument.startswith("-")):
            folders.append(argument)
        elif argument != "--json":
            named.append(argument)
    if len(folders) > 1:
        raise UserError(f"Give one kit, not {' and '.join(folders)}.")
    given = options(named, [], optional)
    kit = Path(folders[0]).expanduser().resolve() if folders else _default_kit()
    role = role_of(kit)
    if role is None:
        raise UserError(f"{kit} is not a kit: it has no server.toml or site.toml.")
    return KitTarget(kit, role, "--json" in arguments, given)


def role_of(folder: Path) -> str | None:
    """Whether it is the kit of a "server" or of a "site", or None if it is no kit."""
    for role in ("server", "site"):
        if (folder / f"{role}.toml").exists():
            return role
    return None


def _default_kit() -> Path:
    if role_of(Path.cwd()):
        return Path.cwd()
    from fl_app.runtimes.flower.control import CONNECTION, Connection

    try:
        certificate = Connection.named(CONNECTION).certificate
    except UserError:
        certificate = None
    if certificate is None:
        raise UserError("No server has been started here; give a kit, such as kits/alder.")
    return certificate.parent
