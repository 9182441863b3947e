"""The two shapes of a command line: Hydra overrides, or a few `name=value` options."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from fl_app.config.compose import compose
from fl_app.config.settings import Settings
from fl_app.errors import UserError


@dataclass(frozen=True)
class Invocation:
    overrides: list[str]
    multirun: bool
    config_dir: str | None

    def settings(self) -> Settings:
        if self.multirun:
            raise UserError("Only train sweeps with -m; give this command one value per setting.")
        return compose(self.overrides, self.config_dir)


def parse(arguments: Sequence[str]) -> Invocation:
    """`-m` and `--config-dir` may stand anywhere among the overrides."""
    overrides, multirun, config_dir = [], False, None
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
    given = {name: value for name, _, value in (a.partition("=") for a in arguments)}
    if unknown := [name for name in given if name not in (*required, *optional)]:
        known = ", ".join(f"{name}=" for name in (*required, *optional))
        raise UserError(f'There is no option "{unknown[0]}"; this command takes {known}.')
    if missing := [name for name in required if not given.get(name)]:
        raise UserError(f"This command needs {' and '.join(f'{name}=' for name in missing)}.")
    return given
