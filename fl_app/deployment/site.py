"""A deployment's site: the installed ClientApp in one process, which keeps its data loaded."""

from pathlib import Path
from typing import Any

from flwr.app import Context, Error, Message, RecordDict

from fl_app import client_app
from fl_app.deployment import authority, kits
from fl_app.log import log
from fl_app.node.site.ledger import Ledger
from fl_app.node.site.policy import Site
from fl_app.protocol.messages import Ask, Fault, code_hash
from fl_app.runtimes import services
from fl_app.runtimes.flower.fleet import FleetNode, TooLarge


def run_site(kit: Path, config: dict[str, Any]) -> None:
    """Check the kit and the file, then answer the server until stopped or revoked."""
    site = Site.from_config(config, 0)
    code = code_hash()  # now, before an upgrade can change the files under this process
    with kits.in_use(kit) as state:
        authority.check_certificate(kit / "ca.crt")
        key = authority.read_private_key(kit / "site.key")
        log.info("%s", site.try_file())
        log.info("%s", Ledger.load(site).describe(site.delta))
        services.bypass_proxy()
        node = FleetNode(str(site.server), kit / "ca.crt", key, state / "node-id")
        try:
            node.join()
            log.info(
                "%s is connected to %s with code %s, and waits for runs.",
                *(site.name, site.server, code),
            )
            _Answerer(node, config).run()
        finally:
            node.leave()


class _Answerer:
    def __init__(self, node: FleetNode, config: dict[str, Any]) -> None:
        self._node = node
        self._config = config
        self._states: dict[int, RecordDict] = {}  # of the runs that go on, by Flower's run id

    def run(self) -> None:
        message = None
        while True:
            if message is None:
                self._close_ended_runs()
                message = self._node.receive(None)
                continue
            message = self._reply_to(message)

    def _reply_to(self, message: Message) -> Message | None:
        """Returns the next message, if one comes soon."""
        try:
            return self._node.receive(self._answer(message))
        except TooLarge:
            refusal = _refusal(message, "The answer is too large; choose a smaller model.")
            return self._node.receive(refusal)

    def _answer(self, message: Message) -> Message:
        if message.metadata.message_type not in set(Ask):
            return _refusal(message, "This site runs only fl-app.")
        run_id = message.metadata.run_id
        state = self._states.setdefault(run_id, RecordDict())
        return client_app.app(message, Context(run_id, self._node.id, self._config, state, {}))

    def _close_ended_runs(self) -> None:
        for run_id in list(self._states):
            outcome = self._node.outcome(run_id)
            if outcome:
                del self._states[run_id]
                log.info("The run has %s.", outcome)


def _refusal(message: Message, reason: str) -> Message:
    return Message(Error(Fault.REFUSED, reason), reply_to=message)
