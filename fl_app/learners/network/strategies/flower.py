"""One of Flower's `Strategy` classes as the server half of a strategy."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from flwr.app import ConfigRecord, Message, RecordDict
from flwr.serverapp import strategy as flower
from flwr.serverapp.exception import AggregationError, InconsistentMessageReplies

from fl_app.errors import UserError
from fl_app.learners.network import flower_records
from fl_app.learners.network.strategies import flower_state
from fl_app.learners.network.strategies.base import Aggregate, Round, Strategy
from fl_app.learners.network.weights import Layout
from fl_app.protocol.query import Arrays

# These read nothing of the replies but their weighted mean.
_AGGREGATE_THE_MEAN = {
    kind.aggregate_train
    for kind in (flower.FedAvg, flower.FedAvgM, flower.FedAdam, flower.FedYogi, flower.FedAdagrad)
}


class FlowerStrategy(Strategy):
    """Calls `configure_train` and `aggregate_train` as Flower's own loop does.

    A strategy that needs only the weighted mean is shown one reply, which holds that mean. A
    subclass with its own `aggregate_train` says so with the attribute `summable = True`.
    """

    def __init__(self, inner: flower.Strategy) -> None:
        self._inner = inner
        self._name = f"strategy._target_={type(inner).__name__}"
        needs_only_the_mean = type(inner).aggregate_train in _AGGREGATE_THE_MEAN
        self.summable = getattr(inner, "summable", needs_only_the_mean)
        self.keeps_partial_work = isinstance(inner, flower.FedProx)

    def first_state(self, layout: Layout) -> Arrays:
        return flower_state.save(self._inner)

    def broadcast(self, round: Round, state: Arrays) -> Arrays:
        """The numbers in the config that the strategy sends."""
        flower_state.restore(self._inner, state)
        arrays = flower_records.array_record(round.layout.unflatten(round.weights))
        grid: Any = _CohortGrid(round.clients, self._name)
        with flower_records.without_flowers_log():
            messages = list(self._inner.configure_train(round.number, arrays, ConfigRecord(), grid))
        self._check_alike(messages, round)
        numbers = {}
        for config in messages[0].content.config_records.values():
            for key, value in config.items():
                if isinstance(value, int | float):
                    numbers[key] = np.array(value)
        return numbers

    def proximal(self, broadcast: Arrays) -> float:
        return float(broadcast.get("proximal-mu", 0.0))

    def step(self, round: Round, state: Arrays, aggregate: Aggregate) -> tuple[np.ndarray, Arrays]:
        sent: Iterable[Any] = [(0, aggregate.update, aggregate.rows, aggregate.loss)]
        if aggregate.replies:
            each = aggregate.replies
            sent = zip(each.ids, each.updates, each.rows, each.losses, strict=True)
        replies = []
        for client, update, rows, loss in sent:
            trained = round.layout.unflatten(round.weights + update.astype(np.float32))
            asked = flower_records.message(RecordDict(), client)
            replies.append(Message(flower_records.reply(trained, rows, loss), reply_to=asked))
        try:
            with flower_records.without_flowers_log():
                arrays, _ = self._inner.aggregate_train(round.number, replies)
        except (AggregationError, InconsistentMessageReplies) as error:
            raise UserError(f"{self._name} cannot aggregate the replies: {error}") from None
        if arrays is None:
            raise UserError(
                f"{self._name} gave no weights for round {round.number}; it may need more than "
                f"{len(replies)} replies."
            )
        weights = flower_records.flat_weights(
            RecordDict({"arrays": arrays}), round.layout, self._name
        )
        return weights - round.weights, flower_state.save(self._inner)

    def _check_alike(self, messages: list[Message], round: Round) -> None:
        """Every client of a round is sent the same weights, and the seed decides who they are."""
        if len(messages) != round.clients:
            raise UserError(
                f"{self._name} picks {len(messages)} of the round's {round.clients} clients; let "
                "it take all, and set clients_per_round instead."
            )
        content = messages[0].content
        weights = flower_records.flat_weights(content, round.layout, self._name)
        alike = all(other.content is content or other.content == content for other in messages)
        if not (alike and np.array_equal(weights, round.weights)):
            raise UserError(
                f"{self._name} changes the weights that it sends, or sends each client something "
                "else; write that as the client half of a strategy (docs/extending.md)."
            )


class _CohortGrid:
    """Of Flower's `Grid`, what `configure_train` uses: a node for each of the round's clients."""

    # A strategy that wants more nodes asks again every second, for ever.
    _MOST_QUESTIONS = 4

    def __init__(self, clients: int, strategy: str) -> None:
        self._clients = clients
        self._strategy = strategy
        self._questions = 0

    def get_node_ids(self) -> list[int]:
        self._questions += 1
        if self._questions > self._MOST_QUESTIONS:
            raise UserError(
                f"{self._strategy} waits for more than the round's {self._clients} clients; lower "
                "its min_train_nodes and min_available_nodes."
            )
        return [flower_records.node_id(client) for client in range(self._clients)]
