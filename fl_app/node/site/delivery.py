"""What a site makes of a delivered model: its own blend, a scorecard, a card and a decision.

None of it leaves the site, so all of it may use the site's exact rows.
"""

import json
import logging
import shutil
from dataclasses import replace
from datetime import date
from pathlib import Path

import numpy as np

from fl_app.config.alone import candidates_alone, until_no_gain, without_dp
from fl_app.config.settings import Settings, SplitShares
from fl_app.data.splits import Split
from fl_app.folder import write_json
from fl_app.inference.evaluation import evaluate
from fl_app.inference.saved_model import Model, ModelSpec
from fl_app.learners.node_evaluation import learner_at
from fl_app.log import log, log_event
from fl_app.node.own_models import model_for_site
from fl_app.node.site import promotions, scorecard, site_contract
from fl_app.node.site.challenge import ROWS_FILE, TESTED, Challenger, Verdict, copy_learnt_rows
from fl_app.node.site.ledger import Ledger
from fl_app.node.site.policy import Site
from fl_app.node.site.promotions import SHARED, Decision
from fl_app.node.site.site_contract import SiteContract
from fl_app.node.site.stored import read_stored
from fl_app.protocol.messages import Plan
from fl_app.protocol.query import Arrays
from fl_app.protocol.shard import Shard
from fl_app.server import one_party
from fl_app.server.card import copy_card_to_refit, with_own_scores, write_card
from fl_app.server.party import Party, all_classes
from fl_app.server.run_hooks import RunHooks
from fl_app.server.training import RUN_SUFFIX
from fl_app.server.trivial import ranks_backwards
from fl_app.tasks.dataset import Dataset
from fl_app.tasks.population import Population, load_population
from fl_app.tasks.task import build

_SCORECARD = "scorecard.json"
_SHRUNKEN = 0.5  # of its earlier rows, below which a file has shrunk sharply


def keep_shared_model(site: Site, shard: Shard, state: Arrays, margin: float) -> Model:
    """Save the federation's model, whole or not at all."""
    plan = shard.plan
    spec = ModelSpec.of(plan.settings, shard.population.dataset.roles, plan.schema, margin)
    model = Model(spec, learner_at(shard).model(state))
    if plan.protection.exact:  # a private model holds nothing that is exact
        model = with_own_scores(model, shard.population)
    model.save(site.run_folder(plan.run) / SHARED / "model")
    log.info("%s", Ledger.load(site).describe(site.delta))
    return model


def make_site_model(site: Site, shard: Shard, shared: Model) -> None:
    """Blend, test, refit and perhaps promote."""
    folder = site.run_folder(shard.plan.run)
    if not shard.plan.settings.split.hold_out:
        _follow_refit(site, shard, shared)
        return

    own = _own_settings(site, shard)
    whole = load_population(own, site.name)
    classes = all_classes(whole, shared)
    own = own.but(split=_shares_of_paid_months(own.split, whole.dataset, shard.population.dataset))
    everything = load_population(own.but(split=own.split.but(hold_out=False)), site.name, classes)
    population = load_population(own, site.name, classes)
    rows = len(population.span(Split.TRAIN))
    candidates = [until_no_gain(one, rows) for one in candidates_alone(own, len(classes), rows)]
    party = Party(_as_one_client(population), candidates)
    exact = until_no_gain(own, rows) if shard.plan.protection.exact else None
    made = party.model_with(model_for_site(shard, shared), exact)

    challenger = Challenger(made, own, party.population, _as_one_client(everything))
    usual_scores = with_own_scores(made.model, party.population).spec.usual_scores
    served = made.refitted(challenger.everything)
    served = replace(served, spec=served.spec.but(usual_scores=usual_scores))
    card = scorecard.scorecard(party, made, own)
    own_shard = Shard(site.name, shard.plan, population, range(population.clients))
    entries, task_lines = RunHooks.of(served.task).scorecard(own_shard, made.model, site.alert_rate)
    for line in [*scorecard.lines(card), *task_lines]:
        log.info("%s", line)

    with promotions.lock(site.folder):
        decision = _decision(site, folder, challenger)
        # A resumed run may be the current one, and its model is then in use.
        if decision.promoted or folder != promotions.current_run(site.folder):
            challenger.keep(folder, served)
            write_json(folder / _SCORECARD, card | entries)
            served.save(folder / "model")
            _write_card(site, shard, made.model, shared, population)
        _decide(site, decision)


def record_failure(site: Site, run: str) -> None:
    """Let the record and `status` say why a run has left the current model as it was."""
    reason = "the site could not make its own part, and its log says why"
    with promotions.lock(site.folder):
        promotions.decide(site.folder, Decision(run=run, promoted=False, by="site", reason=reason))
    log.error("This site has no model of its own from this run, and its current one stays.")


def renew(site: Site, plan: Plan, run: str) -> None:
    """Put the plan's shared risk into the models of an earlier run.

    That changes their scores. So with `approve-models` the current model stays as it is, and a
    renewed copy of it waits for the owner.
    """
    hooks = RunHooks.of(build(plan.settings.task))
    folders = {site.run_folder(name) for name in (run, run + RUN_SUFFIX)}
    with promotions.lock(site.folder):
        current = promotions.current_run(site.folder)
        if current and current.name.startswith(f"{run}-refresh-"):  # such a copy
            folders.add(current)
        if not (site.approve_models and current and current in folders):
            hooks.renew(plan, sorted(folders), site.trust)
            return
        copy = site.run_folder(plan.run)
        _copy_models(current, copy)
        hooks.renew(plan, [copy], site.trust)
        reason = f"approve-models leaves it to the owner; it renews the shared risk of run {run}"
        rows = _rows_by_run(site).get(current.name)
        _decide(site, Decision(run=copy.name, promoted=False, by="site", reason=reason, rows=rows))


def _copy_models(run: Path, copy: Path) -> None:
    """With their cards and what a later comparison needs, but not what the run has spent."""
    for name in ("model", SHARED, TESTED, ROWS_FILE, _SCORECARD, "card.json"):
        if (run / name).is_dir():
            shutil.copytree(run / name, copy / name, dirs_exist_ok=True)
        elif (run / name).exists():  # a run of an earlier release lacks some
            shutil.copy(run / name, copy / name)


def _rows_by_run(site: Site) -> dict[str, int]:
    """How many labelled rows the file had in each run, the oldest first."""
    return {one.run: one.rows for one in promotions.decisions(site.folder) if one.rows}


def _own_settings(site: Site, shard: Shard) -> Settings:
    """They read all the rows that the run began with, whatever its budget allowed."""
    contract = read_stored(site.run_folder(shard.plan.run) / site_contract.FILE, SiteContract)
    assert contract
    settings = without_dp(contract.apply(site, shard.plan.settings))
    read, positive = shard.population.dataset.roles, shard.plan.schema.target.positive
    data = settings.data.but(path=read.path, cutoff=read.cutoff, positive=positive)
    return settings.but(data=data)


def _shares_of_paid_months(shares: SplitShares, whole: Dataset, paid: Dataset) -> SplitShares:
    """The shares of a split by time that hold out as many rows as the shared model did.

    That has read only the `paid` months. The same shares of all months would reach back into its
    training rows, and so overrate it.
    """
    has_spent_months = paid.roles.period and paid.roles.period[0] > date.min
    if not (has_spent_months and len(paid.rows)) or whole.times is None or whole.splits is not None:
        return shares
    part = min(1.0, len(paid.rows) / len(whole.rows))
    return shares.but(validation=part * shares.validation, test=part * shares.test)


def _as_one_client(population: Population) -> Population:
    return population.only(range(population.clients))


def _decision(site: Site, folder: Path, challenger: Challenger) -> Decision:
    rows = len(challenger.everything.dataset.rows)
    earlier = _rows_by_run(site)
    current = promotions.current_run(site.folder)
    if current:
        has_shrunk = rows < _SHRUNKEN * earlier.get(current.name, 0)
        verdict = challenger.judged(site, current, has_shrunk)
    else:
        verdict = Verdict(True, "it is this site's first model")
    promoted, reason = verdict.promoted, verdict.reason
    if promoted and site.approve_models:
        promoted, reason = False, f"approve-models leaves it to the owner; {reason}"
    return Decision(
        run=folder.name,
        promoted=promoted,
        by="site",
        reason=reason,
        comparison=verdict.comparison,
        rows=rows,
        notices=_notices(challenger, rows, before=next(reversed(earlier.values()), 0)),
    )


def _notices(challenger: Challenger, rows: int, before: int) -> tuple[str, ...]:
    """What the owner should look into. The file has `rows` labelled ones, and had `before`."""
    notices = []
    if rows < _SHRUNKEN * before:
        notices.append(
            f"This site's file has shrunk from {before:,} labelled rows in the last run to "
            f"{rows:,}; check that the export is complete."
        )
    population = challenger.population
    spans = [population.span(split) for split in (Split.VALIDATION, Split.TEST)]
    held_out = population.rows.take(np.concatenate(spans))
    if ranks_backwards(evaluate(challenger.made.shared, held_out).scores):
        notices.append(
            "The shared model ranks this site's rows backwards; check whether the labels are "
            "swapped, here or at the other sites."
        )
    return tuple(notices)


def _decide(site: Site, decision: Decision) -> None:
    promotions.decide(site.folder, decision)
    for notice in decision.notices:
        log_event(notice, logging.WARNING)
    if decision.promoted:
        log_event(f"The model of run {decision.run} is now current, as {decision.reason}.")
    else:
        log_event(
            f"The model of run {decision.run} is withheld, as {decision.reason}. To use it: "
            f"fl-app promote KIT run={decision.run}",
            logging.WARNING,
        )


def _follow_refit(site: Site, shard: Shard, shared: Model) -> None:
    """With `refit=true`, put the shared model of all rows into the blend of the tested run."""
    folder = site.run_folder(shard.plan.run)
    tested = folder.with_name(folder.name.removesuffix(RUN_SUFFIX))
    model = Model.load(tested / "model", trusted=site.trust)
    partner = model_for_site(shard, shared)
    card = json.loads((tested / _SCORECARD).read_bytes())
    rounds = card["fine_tuning_rounds"]
    if rounds:
        population = _as_one_client(shard.population)
        settings = until_no_gain(shard.plan.settings, len(population.rows))
        partner = one_party.fine_tune(settings, population, partner, rounds).model
    if not model.spec.blend:
        model = partner
    elif (model.places_of(partner) >= 0).all():  # all rows may have further classes
        model = model.blended_with(partner, model.spec.blend)

    with promotions.lock(site.folder):
        copy_learnt_rows(tested, folder)
        write_json(folder / _SCORECARD, card)
        model.save(folder / "model")
        copy_card_to_refit(tested, folder, shared)
        first = [one for one in promotions.decisions(site.folder) if one.run == tested.name][-1]
        follows = first.promoted and promotions.current_run(site.folder) == tested
        decision = Decision(
            run=folder.name, promoted=follows, by="site", reason=first.reason, rows=first.rows
        )
        _decide(site, decision.but(comparison=first.comparison, notices=first.notices))


def _write_card(
    site: Site, shard: Shard, tested: Model, shared: Model, population: Population
) -> None:
    folder, protection = site.run_folder(shard.plan.run), shard.plan.protection
    budget = "no differential privacy" if protection.exact else str(protection)
    privacy = f"The shared model was trained with {budget}."
    if tested.shared:
        privacy += " The own part has learnt from this site's exact rows, and is not for sharing."
    test = evaluate(tested, population.rows_of(Split.TEST))
    write_card(
        folder,
        tested,
        test.scores,
        test.metrics(tested.spec.margin),
        population,
        refit=bool(tested.shared),
        shared_hash=shared.fingerprint,
        parties=", ".join(shard.plan.trainers),
        data=f"{Path(str(site.data.path)).name} at {site.name}",
        data_hash=json.loads((folder / "run.json").read_bytes())["fingerprint"],
        privacy=f"{privacy} {Ledger.load(site).describe(site.delta)}",
    )
