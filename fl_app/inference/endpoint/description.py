"""The columns that a model takes and gives, as JSON Schema for the OpenAPI description."""

import re
from typing import Any

import numpy as np

from fl_app.data.columns import column_key
from fl_app.inference.scorer import PROBLEM, Scorer

MOST_ROWS = 1000  # of one request
MOST_BYTES = 2**22
MOST_FURTHER_COLUMNS = 1000  # of one request, beside the model's
MOST_NAME_BYTES = 2**10  # of a column's name, and of a cell that a history holds or looks up
_PLACE_IN_VECTOR = re.compile(r"\[[0-9]+\]$")
_NEEDED_ROLES = ("case", "activity", "order", "entity", "counterparty", "amount")
_TYPES = {
    "number": ["number", "string", "null"],
    "flag": ["boolean", "number", "string", "null"],
    "date": ["string", "null"],
}
_ANY_CELL = ["string", "number", "boolean", "null"]


def input_columns(scorer: Scorer) -> dict[str, bool]:
    """The columns as a request names them, and whether every row must have each."""
    roles = scorer.roles
    needed = [*roles.columns, *(getattr(roles, role) for role in _NEEDED_ROLES)]
    if roles.time and not (roles.raw or roles.order):
        needed.append(roles.time)
    for time in {roles.time, roles.order}.intersection(needed):
        if time and time.count(",") == 1:  # a date and a clock
            needed.remove(time)
            needed += [part.strip() for part in time.split(",")]
    needed += roles.texts
    columns = dict.fromkeys(roles.attributes, False)  # an event need not repeat them
    columns |= {_PLACE_IN_VECTOR.sub("", name): True for name in needed if name}
    own_names = {column_key(new): old for old, new in scorer.reading.rename}
    lacking = set(map(column_key, scorer.reading.lacks))
    return {
        own_names.get(column_key(name), name): required
        for name, required in columns.items()
        if column_key(name) not in lacking
    }


def vector_columns(scorer: Scorer) -> set[str]:
    """The columns that hold a list of numbers, which the model knows as x[0], x[1] and so on."""
    parts = filter(_PLACE_IN_VECTOR.search, scorer.roles.columns)
    return {_PLACE_IN_VECTOR.sub("", name) for name in parts}


def rows_schema(scorer: Scorer) -> dict[str, Any]:
    """Of a request's body."""
    kinds = {contract.key: contract.kind or "" for contract in scorer.roles.contracts}
    columns = input_columns(scorer)
    properties: dict[str, Any] = {}
    for name in columns:
        kind = kinds.get(column_key(name), "")
        properties[name] = {"type": _TYPES.get(kind, _ANY_CELL), "description": kind}
    for name in vector_columns(scorer):
        properties[name] = {"type": "array", "items": {"type": "number"}}
    required = [name for name in columns if columns[name]]
    row = {"type": "object", "properties": properties, "required": required}
    return {"type": "array", "items": row, "maxItems": MOST_ROWS}


def results_schema(scorer: Scorer) -> dict[str, Any]:
    """Of the answer to POST /predict."""
    results = scorer.predictions(np.empty((0, scorer.model.spec.agreed.target.width), np.float32))
    properties = {
        name: {"type": ["string" if values.dtype == object else "number", "null"]}
        for name, values in results.items()
    }
    properties[PROBLEM] = {"type": ["string", "null"]}
    reasons = {"^reason_[0-9]+$": {"type": ["string", "null"]}}
    row = {"type": "object", "properties": properties, "patternProperties": reasons}
    return {"type": "array", "items": row}
