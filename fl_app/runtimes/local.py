"""Flower's `Grid` inside this process: no services and nothing to start."""

from collections.abc import Callable, Iterable
from itertools import count
from typing import Any

from flwr.app import Context, Message, RecordDict, UserConfig
from flwr.serverapp import Grid

from fl_app import client_app, server_app
from fl_app.config.settings import Settings
from fl_app.node.handler import IN_PROCESS
from fl_app.privacy.protection import protection_of
from fl_app.runtimes.flower.local_ids import SERVER_ID, act_as_server, set_message_id
from fl_app.tasks.population import load_population

MAX_SITES = 64  # masking costs the square of the number of nodes
_DP_SITES = 16  # with more, the sum would have at most 3% less noise


class LocalGrid(Grid):
    """Each pushed message is answered at once. `watch` sees every message and its reply."""

    def __init__(self, nodes: int, watch: Callable[[Message, Message], None] | None = None) -> None:
        act_as_server()
        self.contexts: dict[int, Context] = {}
        for index in range(nodes):
            node = SERVER_ID + 1 + index
            config: UserConfig = {"partition-id": index, "num-partitions": nodes, IN_PROCESS: True}
            self.contexts[node] = Context(SERVER_ID, node, config, RecordDict(), {})
        self._watch = watch
        self._replies: dict[str, Message] = {}
        self._numbers = count()

    def get_node_ids(self) -> list[int]:
        """Every node is always online."""
        return list(self.contexts)

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        """Have the ClientApp answer each message, and return the messages' ids."""
        ids = []
        for message in messages:
            message_id = str(next(self._numbers))
            set_message_id(message, message_id)
            reply = client_app.app(message, self.contexts[message.metadata.dst_node_id])
            if self._watch:
                self._watch(message, reply)
            self._replies[message_id] = reply
            ids.append(message_id)
        return ids

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        """The replies to these messages. Each is given out once."""
        return [self._replies.pop(sent) for sent in message_ids if sent in self._replies]

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> list[Message]:
        """Push, then pull."""
        return self.pull_messages(self.push_messages(messages))

    def _not_needed(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError("only a SuperLink has runs")

    set_run = create_message = _not_needed
    run = property(_not_needed)


def grid_for(settings: Settings) -> LocalGrid:
    """One node is fastest. Under the secure sum each site needs its own."""
    if settings.num_nodes:
        return LocalGrid(settings.num_nodes)
    masked_by_dp = settings.secure_sum is None and not protection_of(settings).exact
    if not (settings.secure_sum or masked_by_dp):
        return LocalGrid(1)
    population = load_population(settings)
    if population.cases_are_clients:
        return LocalGrid(1 if masked_by_dp else 2)
    return LocalGrid(min(population.clients, _DP_SITES if masked_by_dp else MAX_SITES))


def run(settings: Settings) -> None:
    """Run the ServerApp here, to its end."""
    config: UserConfig = {"settings": settings.model_dump_json()}
    server_app.app(grid_for(settings), Context(SERVER_ID, SERVER_ID, {}, RecordDict(), config))
