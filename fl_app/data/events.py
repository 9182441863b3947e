"""The columns that the XES standard names, in logs and in their exports to tables."""

import numpy as np
import pandas as pd

from fl_app.config.data import Data
from fl_app.data.columns import column, column_key
from fl_app.data.contracts import contracts_of
from fl_app.data.labels import categories
from fl_app.data.records import Cells
from fl_app.data.values import SHEET_ERRORS
from fl_app.errors import UserError
from fl_app.log import log

# As XES and pm4py name them, and as ProM exports them. R makes dots of colons.
STANDARD_NAMES = {
    "case": ("case:concept:name", "case concept:name"),
    "activity": ("concept:name", "event concept:name"),
    "order": ("time:timestamp", "event time:timestamp"),
    "transition": ("lifecycle:transition", "event lifecycle:transition", "lifecycle.transition"),
}
COMPLETE = "complete"
# As databases and spreadsheets write a missing id. `NA` may be a real one, between `MZ` and `NB`.
_NO_ID = frozenset(["NULL", "null", "\\N", "NaN", "nan", "n/a", "N/A", "#N/A", "<NA>", "None"])
NO_ACTIVITY = frozenset([*SHEET_ERRORS, "#N/A", "\\N"])
_NO_ID |= NO_ACTIVITY


def standard_roles(frame: pd.DataFrame, data: Data, where: str) -> Data:
    """`data` with the standard's columns in the roles left open, and `lifecycle` settled."""
    data = data.but(
        case=data.case or _standard_column(frame, "case"),
        activity=data.activity or _standard_column(frame, "activity"),
    )
    if not (data.order or data.time):
        data = data.but(order=_standard_column(frame, "order"))
    transitions = _transitions(frame)
    if transitions is None:
        if data.lifecycle == "complete":
            log.warning(
                '%s has no column "lifecycle:transition", so all events count as complete; if it '
                "has another name, set data.rename=NAME=lifecycle:transition",
                where,
            )
        return data
    if data.lifecycle is None:
        completes = COMPLETE in transitions.categories or transitions.categories.empty
        data = data.but(lifecycle="complete" if completes else "all")
    left_out = int(passed_over(frame, data).sum())
    if left_out == len(frame):
        raise UserError(
            f'No event of {where} is "complete"; set data.lifecycle=all.',
            public="its log needs data.lifecycle=all",
        )
    if left_out:
        log.warning(
            "%s: only complete events are used, and %s others left out; data.lifecycle=all "
            "keeps them.",
            where,
            f"{left_out:,}",
        )
    elif data.lifecycle == "all":
        log.info("%s: each activity is named with its lifecycle transition.", where)
    return data


def has_standard_names(frame: pd.DataFrame) -> bool:
    """Whether the case and the activity need no setting."""
    return bool(_standard_column(frame, "case") and _standard_column(frame, "activity"))


def transition_column(frame: pd.DataFrame) -> str | None:
    """The name of the column that says whether an event starts or completes its activity."""
    return _standard_column(frame, "transition")


def passed_over(frame: pd.DataFrame, data: Data) -> np.ndarray:
    """(rows,): whether `data.lifecycle` leaves the event out. One with no transition stays."""
    transitions = _transitions(frame) if data.lifecycle == "complete" else None
    if transitions is None:
        return np.zeros(len(frame), bool)
    others = [name != COMPLETE for name in transitions.categories]
    return np.array([*others, False])[transitions.codes]


def case_ids(frame: pd.DataFrame, data: Data, where: str) -> pd.Categorical:
    """Each event's case, or a blank."""
    return categories(column(frame, data, "case", where), _NO_ID)


def activities(frame: pd.DataFrame, data: Data, where: str) -> pd.Categorical:
    """Each event's activity under `data.lifecycle`, or a blank if the event is left out."""
    names = _activity_names(frame, data, where)
    if data.lifecycle != "all":
        left_out = passed_over(frame, data)
        if not left_out.any():
            return names
        names[left_out] = None
        return names.remove_unused_categories()
    transitions = _transitions(frame)
    if transitions is None:
        raise UserError(f'data.lifecycle=all: {where} has no column "lifecycle:transition".')
    starts, endings = list(names.categories), [*transitions.categories, COMPLETE]
    pairs = names.codes.astype(np.int64) * len(endings) + transitions.codes % np.int64(len(endings))
    distinct, index = np.unique(pairs, return_inverse=True)
    joined = [
        f"{starts[name]}+{endings[ending]}" if name >= 0 else None
        for name, ending in zip(*np.divmod(distinct, len(endings)), strict=True)
    ]
    return categories(Cells("activity", joined))[index]


def _activity_names(frame: pd.DataFrame, data: Data, where: str) -> pd.Categorical:
    """With the zeros that a spreadsheet drops, if training had codes such as `010`."""
    names = categories(column(frame, data, "activity", where), NO_ACTIVITY)
    (contract,) = contracts_of(data, [column_key(str(data.activity))])
    if not contract.width:
        return names
    padded = [name.zfill(contract.width) if name.isdigit() else name for name in names.categories]
    return categories(Cells("activity", [*padded, None]))[names.codes]


def _standard_column(frame: pd.DataFrame, role: str) -> str | None:
    found = (name for name in frame.columns if column_key(name) in STANDARD_NAMES[role])
    return next(found, None)


def _transitions(frame: pd.DataFrame) -> pd.Categorical | None:
    name = transition_column(frame)
    if name is None:
        return None
    spelled = categories(frame[name], {*_NO_ID, "NA"})
    lowered = [*(transition.lower() for transition in spelled.categories), None]
    return categories(Cells(name, lowered))[spelled.codes]
