"""Flower's `Grid` inside this process: no services and nothing to start."""

from collections.abc import Callable, Iterable
from itertools import count
from typing import Any

from flwr.app import Context, Message, RecordDict
from flwr.serverapp import Grid
from flwr.supercore.task_identity import TaskIdentity

from fl_app import client_app, server_app
from fl_app.config.settings import Settings
from fl_app.node.handler import IN_PROCESS
from fl_app.tasks.population import load_population

MAX_SITES = 64  # masking costs the square of the number of nodes


class LocalGrid(Grid):
    """Each pushed message is answered at once. `watch` sees every message and its reply."""

    def __init__(self, nodes: int, watch: Callable[[Message, Message], None] | None = None) -> None:
        TaskIdentity.run_id = TaskIdentity.node_id = TaskIdentity.task_id = 1  # for Message()
        self.contexts = {
            node: Context(1, node, _node_config(index, nodes), RecordDict(), {})
            for index, node in enumerate(range(2, nodes + 2))
        }
        self._watch = watch
        self._replies: dict[str, Message] = {}
        self._numbers = count()

    def get_node_ids(self) -> list[int]:
        return list(self.contexts)

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        ids = []
        for message in messages:
            ids.append(str(next(self._numbers)))
            message.metadata.__dict__["_message_id"] = ids[-1]  # as Flower's own grids do
            reply = client_app.app(message, self.contexts[message.metadata.dst_node_id])
            if self._watch:
                self._watch(message, reply)
            self._replies[ids[-1]] = reply
        return ids

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        return [self._replies.pop(sent) for sent in message_ids if sent in self._replies]

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> list[Message]:
        return self.pull_messages(self.push_messages(messages))

    def _not_needed(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError("only a SuperLink has runs")

    set_run = create_message = _not_needed
    run = property(_not_needed)


def grid_for(settings: Settings) -> LocalGrid:
    """One node is fastest. Under the secure sum each site needs its own."""
    if settings.num_nodes or not settings.secure_sum:
        return LocalGrid(settings.num_nodes or 1)
    population = load_population(settings)
    return LocalGrid(2 if population.cases_are_clients else min(population.clients, MAX_SITES))


def run(settings: Settings) -> None:
    config = {"settings": settings.model_dump_json()}
    server_app.app(grid_for(settings), Context(1, 1, {}, RecordDict(), dict(config)))


def _node_config(index: int, nodes: int) -> dict[str, Any]:
    return {"partition-id": index, "num-partitions": nodes, IN_PROCESS: True}
