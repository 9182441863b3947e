"""What payments add to a run: shared risk, its renewal, and results in a fraud team's terms."""

import json
import secrets
import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from flwr.serverapp import Grid

from fl_app.config.settings import Settings
from fl_app.data.splits import Split
from fl_app.errors import UserError
from fl_app.inference.evaluation import evaluate
from fl_app.inference.saved_model import Model, ModelSpec
from fl_app.jobs.payments.alert_metrics import (
    CountAlerts,
    SumReviews,
    alert_sums,
    describe_alerts,
    own_thresholds,
    scorer_of,
)
from fl_app.jobs.payments.features import has_payments
from fl_app.jobs.payments.money import ALERT_METRICS, payment_lines, review_cost, review_metrics
from fl_app.jobs.payments.noised_risk import extend_noised_risk, gather_noised_risk
from fl_app.jobs.payments.payment_timeline import all_payments
from fl_app.jobs.payments.risk_queries import gather_risk
from fl_app.jobs.payments.risk_table import RiskTable
from fl_app.log import log
from fl_app.protocol.messages import Ask, Plan, Refusal, Request
from fl_app.protocol.shard import Shard
from fl_app.server.checkpoint import load_checkpoint
from fl_app.server.federation import Federation
from fl_app.server.handshake import handshake, shared_roles
from fl_app.server.outcome import Outcome
from fl_app.server.rounds import Choice
from fl_app.server.run_hooks import Entries, RunHooks, Trained
from fl_app.tasks.population import Population, load_population


class PaymentHooks(RunHooks):
    """For a table without times these add nothing."""

    def share(self, federation: Federation) -> Entries | None:
        risk = _shared_risk(federation)
        return risk.stored if risk else None

    def results(self, trained: Trained) -> Entries:
        payments = _alert_results(trained.federation, trained.choice, trained.model)
        entries: Entries = {"payments": payments, "task_facts": payment_lines(payments or {})}
        risk = RiskTable.of_schema(trained.model.spec.agreed)
        if risk and risk.epsilon:
            spent = f"epsilon {risk.epsilon:g} more for a single payment, and no bound for a card"
            entries["shared_risk_epsilon"] = risk.epsilon
            entries["task_facts"]["shared risk"] = spent
        cost = review_cost(trained.model.spec.agreed)
        if cost:
            entries |= _by_review_cost(trained)
            entries["task_facts"]["alerts from"] = f"an expected loss over {cost:g}"
            if payments and entries["test"]:
                payments["money_saved"] = entries["test"]["money_saved"]
        return entries

    def refresh(self, grid: Grid, settings: Settings, sites: Mapping[int, str]) -> Outcome:
        return _refresh(grid, settings, sites)

    def share_alone(self, settings: Settings, population: Population) -> Entries | None:
        """A party that holds several clients' payments counts them together."""
        payments = all_payments(population.timeline)
        if not (settings.share_risk and payments):
            return None
        owners = np.unique(population.rows["OWNERS"])
        if len(owners) < 2:
            return None
        own = payments.take(np.isin(payments.owners, owners))
        return RiskTable.count(own, population.dataset.roles).stored

    def renew(self, plan: Plan, runs: Sequence[Path], trusted: Collection[str]) -> None:
        risk = RiskTable.of_schema(plan.schema)
        if not (risk and sum(_renew_risk(run, risk, trusted) for run in runs)):
            raise Refusal("it has no model of that run")
        log.info("Run %s now has the shared risk of all days before %s.", runs[0].name, risk.end)

    def scorecard(
        self, shard: Shard, model: Model, alert_rate: float | None
    ) -> tuple[Entries, list[str]]:
        card = _card(shard, model, alert_rate)
        return {"payments": card} if card else {}, _card_lines(card)


def _shared_risk(federation: Federation, held: RiskTable | None = None) -> RiskTable | None:
    """The federation's table, if the run asks for one. Under DP one that is `held` is extended."""
    if not federation.plan.settings.share_risk:
        return None
    delays = {hello.roles.label_delay for hello in federation.nodes.hellos.values()}
    if len(delays) > 1:
        raise UserError("share_risk needs the same data.label_delay at every site.")
    if not federation.protection.exact:
        if held:
            return extend_noised_risk(federation, shared_roles(federation), held)
        return gather_noised_risk(federation, shared_roles(federation))
    return gather_risk(federation.total, shared_roles(federation))


def _refresh(grid: Grid, settings: Settings, sites: Mapping[int, str]) -> Outcome:
    """Renew the shared risk of the run in `settings.resume`, there and at its sites.

    The outcome has the renewed model and the run's result, but no history or scores.
    """
    folder = Path(str(settings.resume))
    schema = ModelSpec.load(folder / "model").agreed
    held = RiskTable.of_schema(schema)
    if held is None:
        raise UserError(f"The run in {folder} has no share_risk, so there is nothing to refresh.")
    agreement, _ = load_checkpoint(folder)
    if sites:  # a site that joined since has no model to renew
        sites = {node: name for node, name in sites.items() if name in agreement.trainers} or sites
    run = f"{agreement.run}-refresh-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
    federation = Federation(grid, Plan(settings=settings, run=run), sites)
    handshake(federation)
    federation.announce(federation.plan.but(agreed=schema.but(risk=None)))  # for its positive class
    risk = _shared_risk(federation, held)
    assert risk
    if risk.names != held.names or risk.until < held.until:
        raise UserError("The data has other roles than this run's, or ends earlier than its table.")

    trusted = settings.task.target, settings.model.target
    _renew_risk(folder, risk, trusted)
    nodes = federation.nodes
    if nodes.deployed:
        federation.announce(federation.plan.but(agreed=schema.but(risk=risk.stored)))
        replies = nodes.send(nodes.hellos, Ask.DELIVER, Request(renews=agreement.run), {})
        missed = [n for n in nodes.hellos if n not in replies or replies[n].has_error()]
        if missed:
            raise UserError(f"The new table did not reach {', '.join(missed)}; refresh again.")
    log.info("The shared risk now has the labels of all days before %s.", risk.end)
    result = json.loads((folder / "result.json").read_bytes())
    no_scores = schema.target.no_scores()
    return Outcome(settings, Model.load(folder / "model", trusted=trusted), result, (), no_scores)


def _alert_results(federation: Federation, choice: Choice, model: Model) -> dict[str, Any] | None:
    """The `payments` entry of result.json. Under DP only each site's scorecard has one."""
    settings, protection = federation.plan.settings, federation.protection
    target = model.spec.agreed.target
    if not (protection.exact and target.positive and has_payments(shared_roles(federation))):
        return None
    sums = federation.total(CountAlerts(choice.arrays, choice.margin))
    results = describe_alerts(sums, settings.threshold)
    if settings.runtime == "local" and not (federation.nodes.deployed or protection.hides_parties):
        population = load_population(settings).for_target(target)
        results["thresholds"] = own_thresholds(population, model, settings.threshold)
    return results


def _by_review_cost(trained: Trained) -> Entries:
    """The run's metrics, without any that assume one threshold for all payments."""
    choice, unknown = trained.choice, dict.fromkeys([*ALERT_METRICS, "money_saved"])
    test = choice.test.metrics(choice.margin)
    own = unknown
    if test and trained.scored:
        own = review_metrics(trained.federation.total(SumReviews(choice.arrays))["sums"])
    return {
        "threshold": None,
        "validation": choice.validation | unknown if choice.validation else None,
        "test": test | own if test else None,
    }


def _renew_risk(run: Path, risk: RiskTable, trusted: Collection[str]) -> int:
    """Put the table into each model below a run's folder that uses it, and say how many do."""
    renewed = 0
    for folder in sorted(path.parent for path in run.rglob("model/schema.json")):
        held = RiskTable.of_schema(ModelSpec.load(folder).agreed)
        if held and held.names == risk.names:
            _with_risk(Model.load(folder, trusted=trusted), risk).save(folder)
            renewed += 1
    return renewed


def _with_risk(model: Model, risk: RiskTable) -> Model:
    spec = model.spec.but(agreed=model.spec.agreed.but(risk=risk.stored))
    return replace(model, spec=spec, shared=model.shared and _with_risk(model.shared, risk))


def _card(shard: Shard, model: Model, alert_rate: float | None) -> dict[str, Any]:
    """As `payments` in result.json, for this site and its own `alert_rate` if it has one."""
    population, budget = shard.population, shard.plan.settings.threshold
    if not (population.timeline and model.spec.agreed.target.positive):
        return {}
    if alert_rate:
        budget = budget.but(alert_rate=alert_rate, false_positive_rate=None)
    score = scorer_of(population, model)
    sums = alert_sums(population, shard.clients, score, model.spec.margin, budget)
    card = describe_alerts(sums, budget) | {"thresholds": own_thresholds(population, model, budget)}
    if budget.review_cost:
        test = population.rows.take(shard.rows(Split.TEST))
        card["money_saved"] = evaluate(model, test).own_metrics().get("money_saved")
    return card


def _card_lines(card: dict[str, Any]) -> list[str]:
    """A `_card` for the site's log."""
    lines = [f"{name}: {text}" for name, text in payment_lines(card).items()]
    if card.get("money_saved") is not None:
        lines.append(f"money saved: {card['money_saved']:,.0f}, after the cost of the reviews")
    for month in card.get("months", ()):
        lines.append(
            "{month}: {caught:,} of {frauds:,} frauds caught, {alerts:,} alerts".format(**month)
        )
    for own in card.get("thresholds", ()):
        lines.append(
            "{name}: for {budget}, alert from p = {threshold:.4g}; on the test rows that gives "
            "{alerts:,.0f} alerts and catches {caught:,.0f} frauds".format(**own)
        )
    return lines
