"""The two shapes of a command line: Hydra overrides, or a few `name=value` options."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from fl_app.config.settings import Settings
from fl_app.errors import UserError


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
            listed = ", ".join(f"{option}=" for option in known)
            raise UserError(f'There is no option "{name}"; this command takes {listed}.')
        given[name] = value
    missing = [f"{name}=" for name in required if not given.get(name)]
    if missing:
        raise UserError(f"This command needs {' and '.join(missing)}.")
    return given


def path_of(text: str) -> Path:
    """The absolute path. Not every shell expands a `~` that follows `name=`."""
    return Path(text).expanduser().absolute()
