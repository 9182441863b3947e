"""Flat weights as the records that Flower's strategies and mods expect."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from flwr.app import Array, ArrayRecord, Message, MetricRecord, RecordDict

from fl_app.errors import UserError
from fl_app.learners.network.weights import Layout
from fl_app.protocol.query import Arrays

# The metrics of a reply, under the names that Flower's strategies look for.
ROWS_METRIC = "num-examples"
LOSS_METRIC = "train_loss"


def array_record(arrays: Arrays) -> ArrayRecord:
    """The arrays under their names."""
    return ArrayRecord({name: Array(np.asarray(values)) for name, values in arrays.items()})


def flat_weights(content: RecordDict, layout: Layout, author: str) -> np.ndarray:
    """(size,) from the record of the model's tensors that `author` has put in a message."""
    record = next(iter(content.array_records.values()), ArrayRecord())
    if {name: tuple(array.shape) for name, array in record.items()} != layout.shapes:
        raise UserError(f"{author} must give one ArrayRecord with the model's names and shapes.")
    pieces = [record[name].numpy().ravel() for name in layout.spans]
    return np.concatenate(pieces).astype(np.float32)


def reply(arrays: Arrays, rows: float, loss: float) -> RecordDict:
    """The content of a client's reply."""
    metrics = MetricRecord({ROWS_METRIC: float(rows), LOSS_METRIC: float(loss)})
    return RecordDict({"arrays": array_record(arrays), "metrics": metrics})


def node_id(client: int) -> int:
    """The node that stands for a client. Flower keeps 0 and 1 for itself."""
    return int(client) + 2


def message(content: RecordDict, client: int = 0) -> Message:
    """A train message to a client."""
    return Message(content, node_id(client), "train")


@contextmanager
def without_flowers_log() -> Iterator[None]:
    """Keep Flower from logging several lines for each round or client."""
    logger = logging.getLogger("flwr")
    was_disabled = logger.disabled
    logger.disabled = True
    try:
        yield
    finally:
        logger.disabled = was_disabled
