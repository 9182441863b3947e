"""What the server does for payments: gather shared risk, renew it, and sum the alerts."""

import json
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from flwr.serverapp import Grid

from fl_app.config.data import Data
from fl_app.config.settings import Settings
from fl_app.errors import UserError
from fl_app.inference.saved_model import Model, ModelSpec
from fl_app.jobs.payments.alert_metrics import describe_alerts, own_thresholds
from fl_app.jobs.payments.alerts import CountAlerts
from fl_app.jobs.payments.features import has_payments
from fl_app.jobs.payments.renewal import renew_risk
from fl_app.jobs.payments.risk_queries import gather_risk
from fl_app.jobs.payments.risk_table import RiskTable
from fl_app.log import log
from fl_app.protocol.messages import Ask, Plan, Request
from fl_app.server.checkpoint import load_checkpoint
from fl_app.server.federation import Federation
from fl_app.server.handshake import handshake
from fl_app.server.outcome import Outcome
from fl_app.server.rounds import Choice
from fl_app.tasks.population import load_population


def shared_risk(federation: Federation) -> RiskTable | None:
    """The federation's table, if the run asks for one."""
    if not federation.plan.settings.share_risk:
        return None
    delays = {hello.roles.label_delay for hello in federation.nodes.hellos.values()}
    if len(delays) > 1:
        raise UserError("share_risk needs the same data.label_delay at every site.")
    return gather_risk(lambda query, node=None: federation.ask([query])[0], _roles(federation))


def refresh(grid: Grid, settings: Settings, sites: Mapping[int, str]) -> Outcome:
    """Renew the shared risk of the run in `settings.resume`, there and at its sites.

    The outcome has the renewed model and the run's result, but no history or scores.
    """
    folder = Path(str(settings.resume))
    schema = ModelSpec.load(folder / "model").agreed
    if schema.risk is None:
        raise UserError(f"The run in {folder} has no share_risk, so there is nothing to refresh.")
    agreement, _ = load_checkpoint(folder)
    if sites:  # a site that joined since has no model to renew
        sites = {node: name for node, name in sites.items() if name in agreement.trainers} or sites
    run = f"{agreement.run}-refresh-{time.strftime('%Y%m%d-%H%M%S')}"
    federation = Federation(grid, Plan(settings=settings, run=run), sites)
    handshake(federation)
    risk = shared_risk(federation)
    assert risk
    if risk.names != schema.risk.names or risk.until < schema.risk.until:
        raise UserError("The data has other roles than this run's, or ends earlier than its table.")

    trusted = settings.task.target, settings.model.target
    renew_risk(folder, risk, trusted)
    nodes = federation.nodes
    if nodes.deployed:
        federation.announce(federation.plan.but(agreed=schema.but(risk=risk)))
        replies = nodes.send(nodes.hellos, Ask.DELIVER, Request(renews=agreement.run), {})
        missed = [n for n in nodes.hellos if n not in replies or replies[n].has_error()]
        if missed:
            raise UserError(f"The new table did not reach {', '.join(missed)}; refresh again.")
    log.info("The shared risk now has the labels of all days before %s.", risk.end)
    result = json.loads((folder / "result.json").read_bytes())
    no_scores = schema.target.no_scores()
    return Outcome(settings, Model.load(folder / "model", trusted=trusted), result, (), no_scores)


def alert_results(federation: Federation, choice: Choice, model: Model) -> dict[str, Any] | None:
    """The `payments` entry of result.json. Under DP only each site's scorecard has one."""
    settings = federation.plan.settings
    if (
        not federation.protection.exact
        or len(model.spec.agreed.classes) != 2
        or not has_payments(_roles(federation))
    ):
        return None
    (sums,) = federation.ask([CountAlerts(choice.arrays, choice.margin)])
    results = describe_alerts(sums, settings.threshold)
    if settings.runtime == "local" and not (
        federation.nodes.deployed or federation.protection.masked
    ):
        population = load_population(settings)
        results["thresholds"] = own_thresholds(population, model, settings.threshold)
    return results


def _roles(federation: Federation) -> Data:
    return next(iter(federation.nodes.hellos.values())).roles
