"""Settings that come from an earlier run: `resume=`, `init=` and `public_schema=`."""

import copy
import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

from fl_app.config import nested
from fl_app.config.data import Tag, tagged
from fl_app.config.loading import NAMED_GROUPS
from fl_app.config.nested import Values
from fl_app.config.settings import NETWORK_LEARNER, validate
from fl_app.errors import UserError
from fl_app.log import log

TRAINED_ROWS = "clients/trained_rows.npy"  # in a run's folder, or in a site's for that run

_FREE_ON_RESUME = (
    "resume", "output", "data.path", "rounds", "refit", "target", "tracking", "device",
    "runtime", "num_nodes", "connection", "timeout", "deadline", "quorum",
)  # fmt: skip
# A run folder may come from anyone, so the classes that it names are never taken over.
_MODEL_CODE = ("task._target_", "model._target_", "model.learner")
_TRAINING_CODE = ("strategy._target_", "client.loss", "client.mods", "partition._target_")
# These say which cases of a log are open, on which no schema depends.
_FREE_TASK_KEYS = ("ends", "find_open", "idle_days")


def resumed(stored: Values, values: Values, given: Collection[str]) -> Values:
    """The stored settings. The command may repeat any, and change those that shape no weight."""
    _check_same_model(stored, values, "The run to resume")
    _check_same_code(stored, values, _MODEL_CODE + _TRAINING_CODE, "The run to resume")
    for typed in given:
        if typed in ("experiment", "model") or typed.startswith("hydra"):
            continue
        key = f"{typed}.name" if typed in NAMED_GROUPS else typed
        old = nested.get(stored, key)
        new = nested.get(values, key)
        spends_more_privacy = key == "rounds" and stored["dp"]["name"] != "none"
        if key in _FREE_ON_RESUME and not spends_more_privacy:
            nested.put(stored, key, new)
        elif old != _as_stored(stored, key, new):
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
    # New rows must not turn classes into a quantity. A site's contract sees to that by itself.
    if values["task"].get("predict", "") is None and values["runtime"] != "deployment":
        is_quantity = _stored_spec(values).get("agreed", {}).get("quantity")
        values["task"]["predict"] = "number" if is_quantity else "class"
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
    _check_same_code(earlier, values, _MODEL_CODE, "The earlier run")
    # Building on what DP has released costs nothing.
    was_exact = earlier["dp"]["name"] == "none"
    if values["dp"]["name"] != "none" and was_exact and not values["public_schema"]:
        raise UserError(
            "dp does not cover what the model in init has learnt; if its data was public, say so "
            "by giving the same folder as public_schema."
        )
    _inherit_section("model", earlier, values, given, free)
    _inherit_roles(tagged(Tag.SPLIT), earlier, values, given)
    _find_earlier_rows(earlier, values)
    client = earlier["data"]["client"]
    if client and "data.client" not in given:
        log.warning('If the new data names its clients too, add "data.client=%s".', client)
    for name, rule in earlier["threshold"].items():
        if rule and not any(key.startswith("threshold.") for key in given):
            log.warning(
                'To decide alerts as the earlier run did, add "threshold.%s=%g".', name, rule
            )
    if values["task"]["name"] in ("fraud", "spam") and not values["data"]["columns"]:
        # The new data may then have further columns.
        values["data"]["columns"] = _stored_roles(values).get("columns", [])


def _find_earlier_rows(earlier: Values, values: Values) -> None:
    """Under DP the earlier run's rows must be public, and so are none of this run's."""
    if values["dp"]["name"] != "none":
        return
    folder = Path(values["init"]).resolve()
    if values["runtime"] == "deployment":
        source = _stored_result(folder).get("run")
    else:
        source = str(folder / TRAINED_ROWS) if (folder / TRAINED_ROWS).exists() else None
    values["split"]["earlier_rows"] = source
    if source is None and (earlier["refit"] or earlier["seed"] != values["seed"]):
        log.warning(
            "The earlier run has no list of its training rows. If the new data holds any of them, "
            "the test figures are too good; train without init to have true ones."
        )


def _stored_result(folder: Path) -> Values:
    try:
        return json.loads((folder / "result.json").read_bytes())
    except (OSError, ValueError):
        return {}


def _as_stored(stored: Values, key: str, typed: Any) -> Any:
    """A typed value as a run folder would record it: `a:b` becomes `{"a": "b"}`, for example."""
    changed = copy.deepcopy(stored)
    nested.put(changed, key, typed)
    try:
        return nested.get(validate(changed).model_dump(mode="json"), key)
    except UserError:
        return typed


def _stored_spec(values: Values) -> Values:
    """The earlier model's schema.json. Empty if it is damaged, which loading it reports later."""
    file = Path(values["init"] or values["public_schema"], "model", "schema.json")
    try:
        return json.loads(file.read_bytes())
    except (OSError, ValueError):
        return {}


def _stored_roles(values: Values) -> Values:
    return _stored_spec(values).get("roles", {})


def _inherit_categories(values: Values) -> None:
    """A column of codes stays one, even if all that the new data has in it look like numbers."""
    if values["data"]["raw"]:
        return
    roles = _stored_roles(values)
    columns = [*roles.get("columns", ()), *roles.get("attributes", ())]
    name_of = {name.casefold(): name for name in columns}
    categories = list(values["data"]["categories"])
    for contract in roles.get("contracts", ()):
        name = name_of.get(contract["key"])
        if contract["kind"] in ("category", "text") and name and name not in categories:
            categories.append(name)
    values["data"]["categories"] = categories


def _check_same_model(earlier: Values, values: Values, whose: str) -> None:
    old = earlier["model"]
    new = values["model"]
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
        elif name not in free and _as_stored(earlier, key, values[section].get(name)) != old:
            raise UserError(f"The earlier run has {key}={old}; give the same here.")


def _inherit_roles(
    roles: Collection[str], earlier: Values, values: Values, given: Collection[str]
) -> None:
    for role in roles:
        # A data set's file may have named the role. The windows are never empty, even by default.
        is_unset = role.endswith("windows") or not values["data"].get(role)
        if f"data.{role}" not in given and is_unset:
            values["data"][role] = earlier["data"][role]
