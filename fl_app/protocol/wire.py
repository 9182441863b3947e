"""Queries and their answers in the form in which they travel."""

import hashlib
import json
import math
from collections.abc import Sequence
from dataclasses import fields
from functools import cache
from pkgutil import resolve_name
from typing import Any, cast, get_type_hints

import numpy as np
from flwr.app import Array, ArrayRecord, Message
from pydantic import ConfigDict, TypeAdapter, ValidationError

from fl_app.protocol.messages import Plan, QueryCall, Refusal, Request, parse_plan
from fl_app.protocol.query import Arrays, Query, Shapes


def encode(queries: Sequence[Query]) -> tuple[tuple[QueryCall, ...], Arrays]:
    """The calls, and the arrays that they refer to. An array that recurs is sent once."""
    arrays: Arrays = {}

    def key_of(array: np.ndarray) -> str:
        for key, known in arrays.items():
            if known is array:
                return key
        key = str(len(arrays))
        arrays[key] = array
        return key

    calls = []
    for query in queries:
        values: dict[str, Any] = {}
        keys: dict[str, str | dict[str, str]] = {}
        for field in fields(query):
            value = getattr(query, field.name)
            if isinstance(value, np.ndarray):
                keys[field.name] = key_of(value)
            elif _holds_arrays(value):
                keys[field.name] = {name: key_of(array) for name, array in value.items()}
            else:
                values[field.name] = value
        target = f"{type(query).__module__}:{type(query).__qualname__}"
        calls.append(QueryCall(target=target, values=values, arrays=keys))
    return tuple(calls), arrays


def decode(call: QueryCall, arrays: Arrays) -> Query:
    """The query that `encode` was given. This imports its module, so a site checks that first."""
    kind = resolve_name(call.target)
    if not (isinstance(kind, type) and issubclass(kind, Query)):
        raise Refusal(f"{call.target} is not a query")
    values = dict(call.values)
    for field, keys in call.arrays.items():
        if isinstance(keys, str):
            values[field] = arrays[keys]
        else:
            values[field] = {name: arrays[key] for name, key in keys.items()}
    return kind(**{name: _checked(kind, name, value) for name, value in values.items()})


def _checked(kind: type[Query], field: str, value: object) -> object:
    """A field's value in its declared type. An array in place of a number could single out rows."""
    try:
        return _adapters(kind)[field].validate_python(value)
    except (KeyError, ValidationError):
        raise Refusal(f"{kind.__name__} does not declare {field[:40]} with such a type") from None


@cache
def _adapters(kind: type[Query]) -> dict[str, TypeAdapter[Any]]:
    hints, config = get_type_hints(kind), ConfigDict(arbitrary_types_allowed=True)
    return {field.name: TypeAdapter(hints[field.name], config=config) for field in fields(kind)}


def read(message: Message) -> tuple[Plan, Request, Arrays]:
    """What a message of the server holds."""
    # Not by `config_records` or `array_records`: these views refer to themselves, and so would
    # keep every message in memory until Python next looks for garbage.
    asked = message.content["ask"]
    plan = parse_plan(cast(str, asked["plan"]))
    request = Request.model_validate_json(cast(str, asked["request"]))
    record = cast(ArrayRecord, message.content.get("arrays", ArrayRecord()))
    return plan, request, from_record(record)


def to_record(arrays: Arrays) -> ArrayRecord:
    """Arrays as Flower carries them."""
    return ArrayRecord({key: Array(np.asarray(array, order="C")) for key, array in arrays.items()})


def from_record(record: ArrayRecord) -> Arrays:
    """The arrays that `to_record` was given.

    Flower's own decoding parses each array's header, which takes a tenth of a small round.
    """
    arrays = {}
    for key, array in record.items():
        dtype, count = np.dtype(array.dtype), math.prod(array.shape)
        header = len(array.data) - count * dtype.itemsize
        arrays[key] = np.frombuffer(array.data, dtype, count, header).reshape(array.shape).copy()
    return arrays


def digest(plan: Plan, request: Request, arrays: Arrays) -> bytes:
    """A hash of all that a message asks. The plan holds the manifest, and the arrays the model."""
    hashed = hashlib.sha256(plan.digest)
    layout = [(key, array.dtype.str, array.shape) for key, array in sorted(arrays.items())]
    hashed.update(json.dumps([request.model_dump_json(), layout]).encode())
    for key in sorted(arrays):
        hashed.update(arrays[key].tobytes())
    return hashed.digest()


def size(shapes: Shapes) -> int:
    """The length of a packed answer."""
    return sum(math.prod(shape) for shape in shapes.values())


def pack(answer: Arrays, shapes: Shapes) -> np.ndarray:
    """An answer's summed arrays, end to end in one float64 vector."""
    for name, shape in shapes.items():
        if np.shape(answer[name]) != tuple(shape):
            raise ValueError(f'"{name}" has the shape {np.shape(answer[name])}, not {shape}')
    pieces = [np.ravel(answer[name]) for name in shapes]
    return np.concatenate(pieces, dtype=np.float64) if pieces else np.empty(0)


def unpack(vector: np.ndarray, shapes: Sequence[Shapes]) -> list[Arrays]:
    """The answers of several queries, from their packed vectors end to end."""
    answers = []
    start = 0
    for shapes_of_query in shapes:
        answer = {}
        for name, shape in shapes_of_query.items():
            stop = start + math.prod(shape)
            answer[name] = vector[start:stop].reshape(shape)
            start = stop
        answers.append(answer)
    return answers


def _holds_arrays(value: object) -> bool:
    return isinstance(value, dict) and any(isinstance(item, np.ndarray) for item in value.values())
