"""A run's life at a site: approved, given its budget and its rows, and closed at delivery."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import date, timedelta

from filelock import FileLock

from fl_app.config.settings import Settings
from fl_app.data.columns import column_key
from fl_app.data.conventions import UnclearCell
from fl_app.errors import UserError
from fl_app.node.site import approvals, ledger, limits, run_records, site_contract, snapshots
from fl_app.node.site.charges import month_of
from fl_app.node.site.identity import signing_key
from fl_app.node.site.ledger import Ledger
from fl_app.node.site.policy import Site
from fl_app.node.site.site_contract import SiteContract, contract_for, keep_contract
from fl_app.node.site.stored import read_stored, write_stored
from fl_app.privacy import signing
from fl_app.protocol.manifest import Manifest
from fl_app.protocol.messages import Ask, Plan, Refusal, Request
from fl_app.protocol.shard import CLIENTS_FOLDER, Shard
from fl_app.tasks.periods import cutoff_day, today
from fl_app.tasks.population import load_population, remember
from fl_app.tasks.task import build

_MANIFEST = "manifest.json"  # in a run's folder
_RESUMABLE_SECONDS = 7 * 24 * 3600  # for so long an unfinished run keeps its copy of the rows


def try_run(site: Site, plan: Plan) -> None:
    """What a site can check before it has seen the roster, so that `fl-app check` can tell."""
    site.apply(plan.settings)
    if site.approve_runs or plan.peers or approvals.is_stopped(site):
        return
    with stopping_on_failure(site, plan):
        calendar = _calendar(contract_for(site, plan.settings))
        ledger.offer(site, plan, calendar, _cutoff(site, plan) or today())


def admitted_shard(site: Site, plan: Plan, ask: Ask, request: Request) -> Shard:
    """The site's rows for a message, if its limits, its owner and its ledger allow the run.

    A greeting settles nothing, since the server may still choose the model. The run begins with
    the first message after that.
    """
    limits.check_settings(site, plan.settings)
    limits.check_peers(site, plan, signing.public_key(signing_key(site)))
    approvals.check_not_stopped(site)
    begins = ask != Ask.HELLO
    is_ended = is_closed(site, plan)
    # An exact run may get more rounds. A private one can only be greeted and delivered again.
    reopens = is_ended and plan.protection.exact and ask != Ask.DELIVER
    goes_on = reopens or not is_ended
    with stopping_on_failure(site, plan):
        contract = _approved_contract(site, plan, begins, reopens)
        settings = contract.apply(site, plan.settings)
        if not begins:
            contract.check_classes(build(settings.task), settings.data.classes)
        greeting_costs = not plan.protection.exact and request.clients
        book = ledger.reserve if goes_on and (begins or greeting_costs) else ledger.offer
        cutoff = _cutoff(site, plan)
        months = book(site, plan, _calendar(contract), cutoff or today()).months
        period = (months.first, months.cutoff) if months.calendar else None
        data = settings.data.but(cutoff=cutoff and cutoff.isoformat(), period=period)
        settings = settings.but(data=data)
        if goes_on:
            settings = _with_first_rows(site, plan, settings, begins)
        return _shard(site, plan, settings)


def contract_of(site: Site, plan: Plan) -> SiteContract:
    """The contract of a run that has been admitted."""
    begun = read_stored(site.run_folder(plan.run) / site_contract.FILE, SiteContract)
    contract = begun or read_stored(site.folder / site_contract.FILE, SiteContract)
    assert contract
    return contract


def is_closed(site: Site, plan: Plan) -> bool:
    """Whether the run's model has been delivered."""
    run = Ledger.load(site).runs.get(plan.run)
    return bool(run and run.closed)


def close(site: Site, plan: Plan) -> None:
    """End a run. It gives back what it has not spent, and its copy of the rows is deleted."""
    ledger.free(site, plan.run, close=True)
    with _locked(site):
        _drop_unused_snapshots(site)


@contextmanager
def stopping_on_failure(site: Site, plan: Plan) -> Iterator[None]:
    """Under DP, stop the site at an error in this block that may depend on its rows."""
    try:
        yield
    except (Refusal, approvals.AwaitsApproval):
        raise
    except Exception as error:
        is_public = isinstance(error, UserError) and bool(error.public)
        is_public = is_public and not isinstance(error, UnclearCell)  # which one cell can cause
        if not (plan.protection.exact or is_public):
            approvals.stop(site, plan.run, error)
        raise


def _approved_contract(site: Site, plan: Plan, begins: bool, reopens: bool) -> SiteContract:
    """A run that has begun keeps its manifest and its contract, and needs no further approval."""
    folder = site.run_folder(plan.run)
    manifest = read_stored(folder / _MANIFEST, Manifest)
    if manifest and not manifest.describes(plan):
        raise Refusal("the run's settings or roster have changed since it began")
    kept = read_stored(folder / site_contract.FILE, SiteContract)
    if kept and not reopens:
        return kept
    contract = contract_for(site, plan.settings)
    approvals.require(site, plan, contract, begin=begins)
    keep_contract(site.folder, contract)  # its owner may have deleted it, to see a new draft
    if begins:
        write_stored(folder / _MANIFEST, Manifest.of(plan))
        write_stored(folder / site_contract.FILE, contract)
    return contract


def _calendar(contract: SiteContract) -> str | None:
    return column_key(contract.calendar) if contract.calendar else None


def _cutoff(site: Site, plan: Plan) -> date | None:
    """The earlier of the site's and the run's, if either has one."""
    given = filter(None, (site.data.cutoff, plan.settings.data.cutoff))
    cutoff = min(map(cutoff_day, given), default=None)
    tomorrow = today() + timedelta(days=1)  # which has begun in some time zones
    is_ahead = cutoff and month_of(cutoff) > tomorrow and not site.data.cutoff
    if is_ahead and not plan.protection.exact:
        raise Refusal("the run's data.cutoff would spend the budget of months that have not begun")
    return cutoff


def _with_first_rows(site: Site, plan: Plan, settings: Settings, begins: bool) -> Settings:
    """The settings that read the rows as they were when the run began."""
    with _locked(site):
        copy = run_records.snapshot_of(site.run_folder(plan.run))
        path = snapshots.path_in(site.folder, *copy) if copy else None
        if not path and begins:
            _drop_unused_snapshots(site)
            own = str(settings.data.path)
            copy = snapshots.take(site.folder, own), own
            path = snapshots.path_in(site.folder, *copy)
        if path:
            settings = settings.but(data=settings.data.but(path=path))
        if begins:
            assert copy
            given = site.apply(plan.settings)
            run_records.enter(site, plan, given.but(data=given.data.but(path=path)), copy)
    return settings


def _drop_unused_snapshots(site: Site) -> None:
    needed = []
    for name, run in Ledger.load(site).runs.items():
        folder = site.run_folder(name)
        copy = None if run.closed else run_records.snapshot_of(folder)
        if copy and time.time() - folder.stat().st_mtime < _RESUMABLE_SECONDS:
            needed.append(copy[0])
    snapshots.keep_only(site.folder, needed)


def _shard(site: Site, plan: Plan, settings: Settings) -> Shard:
    population = load_population(settings, site.name, plan.agreed.classes if plan.agreed else ())
    clients = range(population.clients)
    key = plan, population, site.folder
    folder = site.run_folder(plan.run) / CLIENTS_FOLDER
    shard = remember(
        f"shard of {site.name}", key, lambda: Shard(site.name, plan, population, clients, folder)
    )
    limits.check_exact_sums(site, shard)
    shard.cached("encoder checked", lambda: limits.check_encoder(site, shard))
    return shard


def _locked(site: Site) -> FileLock:
    return FileLock(site.folder / ".snapshots.lock")
