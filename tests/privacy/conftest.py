from typing import NamedTuple

import numpy as np
import pytest

from fl_app.protocol.messages import Ask, Plan, Request, parse_plan
from fl_app.runtimes.local import LocalGrid


class Heard(NamedTuple):
    node: int
    ask: Ask
    plan: Plan
    request: Request
    weights: np.ndarray | None
    reply: object

    @property
    def sent(self):
        return self.reply.content["arrays"]["sum"].numpy()


class Recorder(LocalGrid):
    """A grid that keeps every message. With `configs`, its nodes hold their own files."""

    def __init__(self, nodes, configs=()):
        super().__init__(nodes, self._keep)
        self.heard = []
        for context, config in zip(self.contexts.values(), configs, strict=False):
            context.node_config = config

    def of(self, ask):
        return [heard for heard in self.heard if heard.ask == ask]

    def _keep(self, message, reply):
        asked, model = message.content["ask"], message.content.get("model")
        self.heard.append(
            Heard(
                message.metadata.dst_node_id,
                Ask(message.metadata.message_type),
                parse_plan(asked["plan"]),
                Request.model_validate_json(asked["request"]),
                model["weights"].numpy() if model else None,
                reply,
            )
        )


@pytest.fixture
def recorder():
    return Recorder


@pytest.fixture
def banks(tmp_path, samples, monkeypatch):
    """The node configs of three sites with their own files."""
    monkeypatch.setattr("fl_app.node.handler.print_log", lambda: None)
    monkeypatch.setattr("fl_app.node.site.scorecard.train_alone", lambda *_: None)
    return [
        {
            "name": name,
            "data.path": str(samples / "banks" / f"{name}.csv"),
            "data.label": "fraud",
            "folder": str(tmp_path / name),
        }
        for name in ("alder", "birch", "cedar")
    ]
