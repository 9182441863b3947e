"""A deployment's site: the installed ClientApp in one process, which keeps its data loaded."""

import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from flwr.app import Context, Error, Message, RecordDict

from fl_app import client_app
from fl_app.deployment import authority, kits
from fl_app.errors import UserError
from fl_app.folder import write_json
from fl_app.log import log, log_event, log_facts
from fl_app.node.site import ledger, promotions, site_contract
from fl_app.node.site.identity import own_fingerprint
from fl_app.node.site.policy import Site
from fl_app.protocol import wire
from fl_app.protocol.messages import Ask, Fault, code_hash
from fl_app.runtimes import latest_facts, services
from fl_app.runtimes.flower.fleet import FleetNode, TooLarge

_ENDINGS = {"completed": "has completed", "stopped": "was stopped", "failed": "has failed"}


def run_site(kit: Path, config: dict[str, Any]) -> None:
    """Check the kit and the file, then answer the server until stopped or revoked."""
    site = Site.from_config(config, 0)
    code = code_hash()  # now, before an upgrade can change the files under this process
    with kits.in_use(kit) as state:
        authority.check_certificate(kit / "ca.crt")
        key = authority.read_private_key(kit / "site.key")
        log.info("%s", site_contract.try_file(site))
        log.info("%s", site.describe())
        ledger.open_ledger(site)
        log.info("%s", ledger.Ledger.load(site).describe(site.delta))
        log.info("Its fingerprint, for the other sites' owners, is %s.", own_fingerprint(site))
        promotions.link_current(site.folder)
        latest_facts.keep(latest_facts.of_site(state))
        log_facts(config=config | {"folder": str(site.folder.absolute())})
        services.bypass_proxy()
        node = FleetNode(str(site.server), kit / "ca.crt", key, state / "node-id")
        try:
            node.join()
            log_event(
                f"{site.name} is connected to {site.server} with code {code}, and waits for runs."
            )
            _MessageLoop(node, site, config).run()
        finally:
            node.leave()


@dataclass
class _Run:
    """A run that goes on. A resumed run is a new one to Flower, but keeps its folder."""

    folder: Path | None  # unknown if the server's fl-app is not ours
    state: RecordDict = field(default_factory=RecordDict)


class _MessageLoop:
    def __init__(self, node: FleetNode, site: Site, config: dict[str, Any]) -> None:
        self._node = node
        self._site = site
        self._config = config
        self._runs: dict[int, _Run] = {}  # by Flower's id

    def run(self) -> None:
        message = None
        while True:
            if message is None:
                self._close_ended_runs()
                message = self._node.receive(None)
            else:
                message = self._reply_to(message)

    def _reply_to(self, message: Message) -> Message | None:
        """Returns the next message, if one comes soon."""
        kind = message.metadata.message_type
        if kind not in set(Ask):
            return self._node.receive(_refusal(message, "This site runs only fl-app."))
        run_id = message.metadata.run_id
        if run_id not in self._runs:
            self._close_ended_runs()
            self._runs[run_id] = self._open_run(message)
        context = Context(run_id, self._node.id, self._config, self._runs[run_id].state, {})
        reply = client_app.app(message, context)
        try:
            return self._node.receive(reply)
        except TooLarge:
            refusal = _refusal(message, "The answer is too large; choose a smaller model.")
            return self._node.receive(refusal)

    def _open_run(self, message: Message) -> _Run:
        try:
            plan, _, _ = wire.read(message)
        except (KeyError, TypeError, ValueError):
            return _Run(None)
        log_event(f"Run {plan.run} has started, for task={plan.settings.task.name}.", run=plan.run)
        return _Run(self._site.run_folder(plan.run))

    def _close_ended_runs(self) -> None:
        for run_id, run in list(self._runs.items()):
            outcome = self._node.outcome(run_id)
            if outcome not in _ENDINGS:
                continue
            del self._runs[run_id]
            if run.folder is None:
                continue
            if run.folder.exists():  # a run that was only greeted has left nothing
                ending = {"outcome": outcome, "time": time.strftime("%Y-%m-%dT%H:%M:%S%z")}
                with suppress(UserError):  # the log has it too
                    ledger.free(self._site, run.folder.name)
                    write_json(run.folder / "outcome.json", ending)
            log_event(f"Run {run.folder.name} {_ENDINGS[outcome]}.", run=None)


def _refusal(message: Message, reason: str) -> Message:
    return Message(Error(Fault.REFUSED, reason), reply_to=message)
