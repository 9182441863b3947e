"""Keys that the user adds to `task.*` or `model.*`. One that nothing takes is a mistake."""

import inspect

from fl_app.config.files import read_base, read_group
from fl_app.config.loading import no_such_setting
from fl_app.config.nested import Values
from fl_app.config.settings import is_built_in, resolve
from fl_app.errors import UserError

_ALWAYS_KNOWN = ("name", "_target_")
_GIVEN_BY_THE_RUN = ("features", "classes")


def refuse_mistyped(values: Values) -> None:
    """Refuse a key that neither conf/ nor the class's constructor knows."""
    _refuse_in("task", values["task"])
    # A learner of the user's own may read any key.
    if is_built_in(str(values["model"].get("learner"))):
        _refuse_in("model", values["model"])


def _refuse_in(section: str, values: Values) -> None:
    known = _declared(section, values)
    if set(values) <= known:
        return  # the usual case, in which nothing is imported
    target = str(values.get("_target_"))
    try:
        component = resolve(target)
    except UserError:
        return  # the class may be installed on the server alone
    if hasattr(component, "make_encoder") and not is_built_in(target):
        return  # that method is handed every key
    known |= set(inspect.signature(component).parameters) - set(_GIVEN_BY_THE_RUN)
    for key in values:
        if key not in known:
            raise no_such_setting(key, known, prefix=f"{section}.")


def _declared(section: str, values: Values) -> set[str]:
    """The keys that conf/ has for this task or model."""
    declared = {*_ALWAYS_KNOWN, *read_base()[section]}
    for file in read_group(section).values():
        own = file[section]
        if own["name"] == values.get("name") or own["_target_"] == values.get("_target_"):
            declared |= set(own)
    return declared
