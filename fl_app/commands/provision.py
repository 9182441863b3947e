"""fl-app provision server=HOST[:PORT] [sites=NAME,...] [output=kits] [task=...] [data.label=...]
fl-app provision add=NAME [key=FILE.pub] [kit=kits/server]
fl-app provision revoke=NAME [kit=kits/server]

Write a kit for the server and one for each site, or add or revoke a site later. task, data.*,
share_risk=COLUMN, require-dp=false, max-epsilon=20, approve-runs=true and approve-models=true go
into each site's config. With key=, the site keeps its own private key. docs/deployment.md is the
walk-through.

  fl-app provision server=fl.example.org sites=alder,birch,cedar task=fraud data.label=fraud
"""

from pathlib import Path
from typing import Any

from pydantic import Field

from fl_app.commands import terminal
from fl_app.commands.arguments import options, path_of
from fl_app.config.data import SHARED_ROLES, Tag, tagged
from fl_app.config.fields import Frozen, Positive, names
from fl_app.config.settings import checked
from fl_app.deployment import kits

_ROLES = dict.fromkeys([*SHARED_ROLES, *tagged(Tag.NARROWS)])
_PRESET = "task", "share_risk", *(f"data.{role}" for role in _ROLES)
_POLICY = "require-dp", "max-epsilon", "approve-runs", "approve-models"


class _Policy(Frozen):
    require_dp: bool | None = Field(None, alias="require-dp")
    max_epsilon: Positive | None = Field(None, alias="max-epsilon")
    approve_runs: bool | None = Field(None, alias="approve-runs")
    approve_models: bool | None = Field(None, alias="approve-models")


def main(arguments: list[str]) -> None:
    """Do the one of the three things that the options ask for."""
    asked = {argument.partition("=")[0] for argument in arguments}
    if "add" in asked:
        _add(options(arguments, ["add"], ["key", "kit"]))
    elif "revoke" in asked:
        _revoke(options(arguments, ["revoke"], ["kit"]))
    else:
        _provision(options(arguments, ["server"], ["sites", "output", *_PRESET, *_POLICY]))


def _provision(given: dict[str, str]) -> None:
    output = path_of(given.get("output") or "kits")
    sites = names(given.get("sites", ""))
    preset: dict[str, Any] = {key: given[key] for key in _PRESET if key in given}
    policy = {key: given[key] for key in _POLICY if key in given}
    preset |= checked(_Policy, policy).model_dump(exclude_none=True)
    kits.provision(output, given["server"], sites, preset)
    terminal.say(f"The kits are in {output}. Each holds a private key, so send it securely.")
    starts = [(f"{name}:", f"{name}/start FILE") for name in sites]
    terminal.show_table([("server:", "server/start"), *starts])


def _add(given: dict[str, str]) -> None:
    key = path_of(given["key"]) if "key" in given else None
    kit = kits.add(_server_kit(given), given["add"], key)
    missing = " It has no key: the site puts its own in it as site.key." if key else ""
    terminal.say(f"Send {kit} to {given['add']}.{missing}")


def _revoke(given: dict[str, str]) -> None:
    server = _server_kit(given)
    kits.revoke(server, given["revoke"])
    terminal.say(f"{given['revoke']} is revoked in {server}.")


def _server_kit(given: dict[str, str]) -> Path:
    return path_of(given.get("kit") or "kits/server")
