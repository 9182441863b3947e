"""The history features under the names that models, reports and reasons show."""

from collections.abc import Iterable, Iterator
from dataclasses import fields, replace

import numpy as np

from fl_app.config.data import Data
from fl_app.config.fields import seconds
from fl_app.data.cells import cells_of
from fl_app.data.columns import column_key
from fl_app.jobs.payments.money import AMOUNTS
from fl_app.jobs.payments.risk_table import RiskTable
from fl_app.jobs.payments.windows import DAY, DailyCounts, Payments, entity_features, first_open_day
from fl_app.tasks.rows import Rows

# Names with their (N,) float32 values. They come one at a time, which keeps memory low.
Columns = Iterator[tuple[str, np.ndarray]]
# Beside the features of scored rows: whether a payment's history has a hole, or is too short.
HAS_GAP, IS_SHORT = "HAS_GAP", "IS_SHORT"
LONGEST_SILENCE = 30  # days without any payment, beyond which earlier ones are no history
_latest_shared: dict[str, tuple[np.ndarray, RiskTable, dict[str, np.ndarray]]] = {}


def has_history(roles: Data) -> bool:
    """Whether a row's features depend on earlier rows."""
    return bool(roles.entity or roles.counterparty)


def has_payments(roles: Data) -> bool:
    """Whether a table's rows are read as payments, which takes their time."""
    with_roles = has_history(roles) or roles.amount or roles.label_delay
    return bool(with_roles or (roles.time and roles.columns and not roles.raw))


def history_columns(payments: Payments, roles: Data) -> Columns:
    """The history features of each payment, from the others among `payments`."""
    yield from entity_columns(payments, roles)
    if roles.counterparty:
        counterparties = payments.own(payments.counterparties)
        counts = DailyCounts.count(counterparties, payments.times, payments.frauds)
        yield from counterparty_columns(payments, roles, counts)


def entity_columns(payments: Payments, roles: Data) -> Columns:
    """What each payment's card or account did before it."""
    if not roles.entity:
        return
    windows = list(map(seconds, roles.windows))
    entities = payments.own(payments.entities)
    features = entity_features(entities, payments.times, payments.amounts, windows)
    for name, values in zip(entity_names(roles), features, strict=True):
        if name:
            yield name, values


def counterparty_columns(payments: Payments, roles: Data, counts: DailyCounts) -> Columns:
    """What a client's own `counts` say of each payment's counterparty."""
    ends = first_open_day(payments.times, seconds(roles.label_delay))
    windows = list(map(seconds, roles.counterparty_windows))
    features = counts.features(payments.own(payments.counterparties), ends, windows)
    return zip(counterparty_names(roles), features, strict=True)


def entity_names(roles: Data) -> list[str | None]:
    """The names of `entity_features`, with None for what needs an amount if there is none."""
    if not roles.entity:
        return []
    names = []
    for window in roles.windows:
        names += [f"payments in {window}", roles.amount and f"mean amount in {window}"]
    names += [roles.amount and f"amount over its mean in {roles.windows[-1]}"]
    names += ["hours since last payment"]
    return [name and f"{roles.entity}: {name}" for name in names]


def amount_names(roles: Data) -> list[str]:
    """Those of an entity's features that come from amounts. The last is a ratio to their mean."""
    others = entity_names(roles.but(amount=None))
    return [name for name in entity_names(roles) if name and name not in others]


def with_rising_ratio(rows: Rows, name: str) -> Rows:
    """The ratio with the amount's own sign, so that it rises with it over any mean."""
    cells = rows.inputs[column_key(name)].copy()
    cells["value"] = np.copysign(cells["value"], rows.inputs[AMOUNTS]) + 0.0  # and not -0.0
    return replace(rows, inputs=rows.inputs | {column_key(name): cells})


def counterparty_names(roles: Data) -> list[str]:
    """The names of `DailyCounts.features`."""
    return [
        f"{roles.counterparty}: {what} in {window}"
        for window in (roles.counterparty_windows if roles.counterparty else ())
        for what in ("payments", "frauds", "fraud rate")
    ]


def reaches(roles: Data) -> dict[str, float]:
    """By the key of the entity's and the counterparty's column, the seconds that it looks back."""
    spans = {
        roles.entity: seconds(roles.windows[-1]),
        roles.counterparty: seconds(roles.counterparty_windows[-1]) + seconds(roles.label_delay),
    }
    return {column_key(name): span for name, span in spans.items() if name}


def is_short(times: np.ndarray, known: np.ndarray, roles: Data) -> np.ndarray:
    """(N,): whether the times of the `known` payments fail to reach back as far as a window.

    They do reach if one lies on the window's first day or shortly before, which a stray date
    from long ago does not.
    """
    days = np.unique(np.floor(known[~np.isnan(known)] / DAY))
    short = np.zeros(len(times), bool)
    for reach in reaches(roles).values():
        first = np.floor((times - reach) / DAY)
        short |= days.searchsorted(first, "right") == days.searchsorted(first - LONGEST_SILENCE)
    return short & ~np.isnan(times)


def with_history(
    rows: Rows, payments: Payments, columns: Iterable[tuple[str, np.ndarray]], places: np.ndarray
) -> Rows:
    """The rows with their history `columns`, and with what `payments_of` gives back.

    Row i is the payment at `places[i]`.
    """
    rows = rows.with_columns(columns, places)
    places = rows.for_inputs(places)
    own = {name.upper(): values[places] for name, values in vars(payments).items()}
    return replace(rows, inputs=rows.inputs | own)


def payments_of(rows: Rows) -> Payments | None:
    """The payment of each row, if the rows went through `with_history`."""
    if "TIMES" not in rows.inputs:
        return None
    return Payments(*(rows[field.name.upper()] for field in fields(Payments)))


def with_shared_risk(rows: Rows, risk: RiskTable | None) -> Rows:
    """The rows with the columns of `risk`. They must have gone through `with_history`."""
    if risk is None or column_key(risk.names[0]) in rows.inputs:
        return rows
    # `inputs` hold a whole population, of which training and scoring pick rows many times over.
    times, counterparties = rows.inputs["TIMES"], rows.inputs["COUNTERPARTIES"]
    latest = _latest_shared.get("")
    if not (latest and latest[0] is times and latest[1] == risk):
        columns = risk.columns(counterparties, times)
        latest = times, risk, {column_key(name): cells_of(values) for name, values in columns}
        _latest_shared[""] = latest
    return replace(rows, inputs=rows.inputs | latest[2])
