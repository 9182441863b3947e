"""Settings that come from an earlier run: `resume=`, `init=` and `public_schema=`."""

import json
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from fl_app.config import nested
from fl_app.config.data import Tag, tagged
from fl_app.config.loading import NAMED_GROUPS
from fl_app.config.nested import Values
from fl_app.config.settings import NETWORK_LEARNER
from fl_app.errors import UserError
from fl_app.log import log

_FREE_ON_RESUME = (
    *("resume", "output", "data.path", "rounds", "refit", "target", "tracking", "device"),
    *("runtime", "num_nodes", "connection", "timeout", "deadline", "quorum"),
)
# A run folder may come from anyone, so the classes that it names are never taken over.
_CODE = ("task._target_", "model._target_", "model.learner")
_TRAINING_CODE = ("strategy._target_", "client.loss", "client.mods", "partition._target_")
# These say which cases of a log are open, on which no schema depends.
_FREE_TASK_KEYS = ("ends", "find_open", "idle_days")


def resumed(stored: Values, values: Values, given: Collection[str]) -> Values:
    """The stored settings, which the command may repeat but hardly change."""
    _check_same_model(stored, values, "The run to resume")
    _check_same_code(stored, values, _CODE + _TRAINING_CODE, "The run to resume")
    for typed in given:
        if typed in ("experiment", "model") or typed.startswith("hydra"):
            continue
        key = f"{typed}.name" if typed in NAMED_GROUPS else typed
        old = nested.get(stored, key)
        new = nested.get(values, key)
        spends_more_privacy = key == "rounds" and stored["dp"]["name"] != "none"
        if key in _FREE_ON_RESUME and not spends_more_privacy:
            nested.put(stored, key, new)
        elif old != (list(new) if isinstance(new, tuple) else new):
            raise UserError(f"The run to resume has {key}={old}; it cannot go on with {new}.")
    return stored | {"output": values["output"] or values["resume"]}


def inherit_schema(earlier: Values, values: Values, given: Collection[str]) -> None:
    """Take over, in place, what the earlier run's schema depends on."""
    _check_same_model(earlier, values, "The earlier run")
    _check_same_code(earlier, values, ["task._target_"], "The earlier run")
    _inherit_section("task", earlier, values, given, _FREE_TASK_KEYS)
    # A setting that the earlier run lacks is left to the class, whose default is what it had.
    for name in values["task"].keys() - earlier["task"].keys() - set(_FREE_TASK_KEYS):
        if f"task.{name}" in given:
            raise UserError(f"The earlier run has no task.{name}; leave it out here.")
        del values["task"][name]
    if "share_risk" not in given:
        values["share_risk"] = earlier["share_risk"]
    # The schema itself holds the columns.
    roles = [role for role in tagged(Tag.MODEL) if role != "columns"]
    _inherit_roles(roles, earlier, values, given)
    _inherit_categories(values)


def inherit_model(
    earlier: Values, values: Values, given: Collection[str], free: Collection[str]
) -> None:
    """Take over, in place, what its weights depend on too. The `free` model keys may change."""
    inherit_schema(earlier, values, given)
    _check_same_code(earlier, values, _CODE, "The earlier run")
    _inherit_section("model", earlier, values, given, free)
    _inherit_roles(tagged(Tag.SPLIT), earlier, values, given)
    client = earlier["data"]["client"]
    if client and "data.client" not in given:
        log.warning('If the new data names its clients too, add "data.client=%s".', client)
    if values["task"]["name"] == "fraud" and not values["data"]["columns"]:
        with suppress(OSError, ValueError, KeyError):  # loading the model says what is wrong
            spec = json.loads(Path(values["init"], "model", "schema.json").read_bytes())
            values["data"]["columns"] = spec["roles"]["columns"]  # so that extra ones do no harm


def _inherit_categories(values: Values) -> None:
    """A column of codes stays one, even if all that the new data has in it look like numbers."""
    if values["data"]["raw"]:
        return
    with suppress(OSError, ValueError, KeyError):  # loading the model says what is wrong
        folder = Path(values["init"] or values["public_schema"])
        roles = json.loads((folder / "model" / "schema.json").read_bytes())["roles"]
        used = {name.casefold(): name for name in (*roles["columns"], *roles["attributes"])}
        codes = [c["key"] for c in roles["contracts"] if c["kind"] in ("category", "text")]
        inherited = [used[key] for key in codes if key in used]
        values["data"]["categories"] = list(
            dict.fromkeys([*values["data"]["categories"], *inherited])
        )


def _check_same_model(earlier: Values, values: Values, whose: str) -> None:
    old, new = earlier["model"], values["model"]
    # Networks share their task's encoding, and older runs do not name theirs.
    both_networks = old["learner"] == new["learner"] == NETWORK_LEARNER
    if not both_networks and old["name"] != new["name"]:
        raise UserError(
            f"{whose} has model={old['name']}, which model={new['name']} cannot go on from; "
            "leave out model=."
        )


def _check_same_code(earlier: Values, values: Values, keys: Collection[str], whose: str) -> None:
    for key in keys:
        old = nested.get(earlier, key)
        if old != nested.get(values, key):
            raise UserError(f"{whose} has {key}={old}; give the same here.")


def _inherit_section(
    section: str, earlier: Values, values: Values, given: Collection[str], free: Collection[str]
) -> None:
    for name, old in earlier[section].items():
        key = f"{section}.{name}"
        if key == "model.name":
            continue
        if key not in given:
            values[section][name] = old
        elif name not in free and values[section].get(name) != old:
            raise UserError(f"The earlier run has {key}={old}; give the same here.")


def _inherit_roles(
    roles: Collection[str], earlier: Values, values: Values, given: Collection[str]
) -> None:
    for role in roles:
        is_open = role.endswith("windows") or not values["data"].get(role)
        if f"data.{role}" not in given and is_open:
            values["data"][role] = earlier["data"][role]
