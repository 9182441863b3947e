"""The attributes of one of Flower's strategies as named arrays, so that a checkpoint holds them.

Flower's strategies have no `state_dict`. What is kept here is every attribute that consists of
arrays, numbers and texts, in lists, dicts, records or an inner strategy. Nothing is pickled.
"""

import json
from contextlib import suppress
from typing import Any

import numpy as np
from flwr.app import ArrayRecord
from flwr.serverapp.strategy import Strategy

from fl_app.learners.network.flower_records import array_record
from fl_app.protocol.query import Arrays

_STRUCTURE = "structure"  # JSON, in which each value is a pair of its kind and its content


class _CannotKeep(Exception):
    """A value such as a function, which stays as it is."""


def save(strategy: Strategy) -> Arrays:
    """A copy of the strategy's attributes."""
    arrays: Arrays = {}
    structure = json.dumps(_encode_attributes(strategy, arrays))
    return arrays | {_STRUCTURE: np.frombuffer(structure.encode(), np.uint8)}


def restore(strategy: Strategy, state: Arrays) -> None:
    """Set the strategy's attributes to what `save` gave."""
    _restore_attributes(strategy, json.loads(state[_STRUCTURE].tobytes()), state)


def _encode_attributes(strategy: Strategy, arrays: Arrays) -> dict[str, Any]:
    encoded = {}
    for name, value in vars(strategy).items():
        if isinstance(value, Strategy):
            encoded[name] = ["strategy", _encode_attributes(value, arrays)]
        else:
            with suppress(_CannotKeep):
                encoded[name] = _encode(value, arrays)
    return encoded


def _encode(value: Any, arrays: Arrays) -> list[Any]:
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
        key = str(len(arrays))
        arrays[key] = np.array(value, order="C")
        return ["array" if isinstance(value, np.ndarray) else "scalar", key]
    if value is None or type(value) in (bool, int, float, str):
        return ["plain", value]
    if isinstance(value, ArrayRecord):
        return ["record", _encode({name: array.numpy() for name, array in value.items()}, arrays)]
    if type(value) is dict:
        return ["dict", [_encode(pair, arrays) for pair in value.items()]]
    if type(value) in (list, tuple):
        return [type(value).__name__, [_encode(item, arrays) for item in value]]
    raise _CannotKeep


def _restore_attributes(strategy: Strategy, encoded: dict[str, Any], arrays: Arrays) -> None:
    for name, (kind, content) in encoded.items():
        if kind == "strategy":
            _restore_attributes(getattr(strategy, name), content, arrays)
        else:
            setattr(strategy, name, _decode(kind, content, arrays))


def _decode(kind: str, content: Any, arrays: Arrays) -> Any:
    if kind == "plain":
        return content
    if kind == "array":
        return arrays[content].copy()
    if kind == "scalar":
        return arrays[content][()]
    if kind == "record":
        return array_record(_decode(content[0], content[1], arrays))
    container = {"dict": dict, "list": list, "tuple": tuple}[kind]
    return container(_decode(item[0], item[1], arrays) for item in content)
