"""Flower's client mods around each client's local training.

A mod sees one client at a time, as in a ClientApp of its own: a message with the weights and a
config, and a reply with the trained weights and metrics. What it returns is what enters the sums.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from flwr.app import ConfigRecord, Context, Message, RecordDict

from fl_app.config.settings import resolve
from fl_app.errors import UserError
from fl_app.learners.network import flower_records
from fl_app.learners.network.weights import Layout

_A_MOD = "A mod of client.mods"


class Trained(NamedTuple):
    """One client's result."""

    weights: np.ndarray  # (size,)
    rows: float
    loss: float


def find_mods(names: Sequence[str]) -> list[Callable[..., Message]]:
    """What `client.mods` names."""
    mods = [resolve(name) for name in names]
    for name, mod in zip(names, mods, strict=True):
        if isinstance(mod, type) or not callable(mod):
            raise UserError(
                f"client.mods: {name} is not a mod; name a function, or a variable of your own "
                "module that holds an instance of a mod's class."
            )
    return mods


def through_mods(
    names: Sequence[str],
    train: Callable[[np.ndarray], Trained],
    weights: np.ndarray,
    layout: Layout,
    config: dict[str, Any],
    client: int,
) -> Trained:
    """`train(weights)` as the mods leave it. The first mod is the outermost."""

    def app(message: Message, context: Context) -> Message:
        trained = train(_weights_in(message, layout))
        content = flower_records.reply(
            layout.unflatten(trained.weights), trained.rows, trained.loss
        )
        return Message(content, reply_to=message)

    call: Callable[[Message, Context], Message] = app
    for mod in reversed(find_mods(names)):
        call = partial(_call_mod, mod, call)

    arrays = flower_records.array_record(layout.unflatten(weights))
    content = RecordDict({"arrays": arrays, "config": ConfigRecord(config)})
    message = flower_records.message(content, client)
    context = Context(0, flower_records.node_id(client), {"partition-id": client}, RecordDict(), {})
    with flower_records.without_flowers_log():
        reply = call(message, context)

    if not isinstance(reply, Message):
        raise UserError(f"{_A_MOD} must return the reply, a Message.")
    if reply.has_error():
        raise UserError(f"{_A_MOD} replied with an error: {reply.error.reason}")
    if len(context.state):
        raise UserError(
            f"{_A_MOD} writes to context.state, which is not kept; a strategy's client half can "
            "keep state (docs/extending.md)."
        )
    metrics: Any = next(iter(reply.content.metric_records.values()), {})
    if flower_records.ROWS_METRIC not in metrics:
        raise UserError(
            f'{_A_MOD} must leave "{flower_records.ROWS_METRIC}" in the metrics of the reply.'
        )
    return Trained(
        _weights_in(reply, layout),
        metrics[flower_records.ROWS_METRIC],
        metrics.get(flower_records.LOSS_METRIC, 0),
    )


def _call_mod(mod: Callable[..., Message], inner: Any, message: Message, context: Context) -> Any:
    return mod(message, context, inner)


def _weights_in(message: Message, layout: Layout) -> np.ndarray:
    return flower_records.flat_weights(message.content, layout, _A_MOD)
