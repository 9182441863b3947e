"""A site's contract in the words that its owner reads."""

from typing import TYPE_CHECKING

from fl_app.config.column_contract import Contract
from fl_app.config.data import Data, Layout
from fl_app.data.columns import column_key
from fl_app.data.marks import CLOCK, DAY, OFFSET, PLAIN
from fl_app.data.profiles import Profile
from fl_app.tasks.numeric_labels import (
    has_quantity,
)

if TYPE_CHECKING:
    from fl_app.node.site.site_contract import SiteContract

_KINDS = {
    "number": "numbers",
    "flag": "yes or no",
    "date": "dates",
    "category": "categories",
    "text": "ids or free text",
    None: "whatever each cell looks like",
}
_DECIMALS = {".": "with a decimal point", ",": "with a decimal comma"}
_DAY_ORDERS = {True: "with the day first", False: "with the month first"}
_MARKS = {DAY: "without times", CLOCK: "with times", OFFSET: "with time zones"}
_SHOWN_BY_COLUMN = {"columns", "attributes", "categories", "contracts"}
_IN_WORDS = {
    "last_year",
    "key",
    "kind",
    "decimal",
    "dayfirst",
    "words",
    "width",
    "clocks",
    "is_time",
    "marks",
}


def facts(contract: "SiteContract") -> dict[str, str]:
    """Plain words by subject, so that two contracts can be compared line by line."""
    roles = contract.roles
    found = {"task": _task(contract.task), "protected unit": _unit(roles)}
    if _layout(contract.layout):
        found["file"] = _layout(contract.layout)
    settings = roles.model_dump(exclude_defaults=True, exclude=_SHOWN_BY_COLUMN | {"raw"})
    found |= {f"data.{name}": _setting(value) for name, value in settings.items()}
    if roles.raw:
        found["data.raw"] = "true"
    names = {column_key(name): name for name in (*roles.columns, *roles.attributes)}
    for column in roles.contracts:
        if column.key not in contract.left_out:
            profile = contract.profiles.get(column.key, Profile())
            found[f"column {names.get(column.key, column.key)}"] = _column(column, profile)
    if contract.left_out:
        found["left out, but named"] = ", ".join(contract.left_out)
    if has_quantity(roles):
        found["label"] = "a quantity"
    elif contract.classes:
        subject = "activities" if roles.activity and not roles.label else "classes"
        found[subject] = ", ".join(
            f'"{name}" (rare)' if name in contract.rare_classes else f'"{name}"'
            for name in contract.classes
        )
    return found


def _task(task: dict[str, str]) -> str:
    words = [task["name"]]
    words += [f"{name}={task[name]}" for name in ("predict", "outcome") if name in task]
    if not task["_target_"].startswith("fl_app."):
        words.append(f"by the code {task['_target_']}")
    return ", ".join(words)


def _unit(roles: Data) -> str:
    unit = "a row"
    if roles.entity:
        unit = f'all rows of one "{roles.entity}"'
    elif roles.activity:
        unit = f'all events of one "{roles.case}"'
    return f'{unit}; under dp=client, all of one "{roles.client}"' if roles.client else unit


def _layout(layout: Layout) -> str:
    words = [f"{layout.encoding} text"] if layout.encoding else []
    if layout.delimiter:
        words.append(f"separated by {layout.delimiter!r}")
    if layout.quotes_span_lines:
        words.append("with quoted cells of several lines")
    if layout.traces_share_names:
        words.append("traces without names of their own")
    return ", ".join(words)


def _setting(value: object) -> str:
    return ", ".join(map(str, value)) if isinstance(value, tuple | list) else str(value)


def _column(column: Contract, profile: Profile) -> str:
    words = [_KINDS[column.kind]]
    if profile.holds and not column.kind:
        words.append(f"nearly all {profile.holds}")
    if profile.sizes:
        low, high = map(_size, profile.sizes)
        words.append(f"about {low}" if low == high else f"mostly from about {low} to {high}")
    if profile.sign:
        words.append(f"nearly all {profile.sign}")
    if column.decimal and (column.kind == "number" or profile.sizes):
        words.append(_DECIMALS[column.decimal])
    if column.kind == "date" and column.dayfirst is not None:
        words.append(_DAY_ORDERS[column.dayfirst])
    if column.kind == "number" and column.clocks:
        words.append("or times such as 9:50")
    words += [_MARKS.get(mark, f"with {mark}") for mark in column.marks if mark != PLAIN]
    if column.last_year != Contract().last_year:
        words.append(f"with two-digit years up to {column.last_year}")
    if column.width:
        words.append(f"filled up with zeros to {column.width} digits")
    elif profile.digits:
        words.append(f"of {'up to ' if profile.ragged else ''}{profile.digits} digits")
    words += [f'or "{word}"' for word in column.words]
    others = column.model_dump(exclude_defaults=True, exclude=_IN_WORDS)
    words += [f"{name}: {_setting(value)}" for name, value in others.items()]
    return ", ".join(words)


def _size(half_powers: int) -> str:
    """1, 3, 10, 30 and so on."""
    power, half = divmod(half_powers, 2)
    return f"{float(f'{3 if half else 1}e{power}'):,.15g}"
