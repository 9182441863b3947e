"""A site's bounds on all that bears on a guarantee, whatever the server asks."""

from fl_app.config.settings import Settings
from fl_app.data.splits import Split
from fl_app.node.site.policy import Site
from fl_app.privacy import signing
from fl_app.privacy.accounting import LEAST_NOISE
from fl_app.protocol.manifest import Manifest
from fl_app.protocol.messages import Plan, Refusal, Request
from fl_app.protocol.query import PeriodCounts, Sensitivity
from fl_app.protocol.shard import Shard
from fl_app.tasks.periods import end_of, today

MIN_SITES_FOR_EXACT_SUMS = 3  # of two, each could subtract itself from the total
# Within these, neither float32 gradients nor the secure sum's fixed point lose the bound.
_LEAST_NORM, _MOST_NORM = 1e-3, 1e4
_LEAST_TABLE_EPSILON, _MOST_PERIODS = 0.1, 64
_UNMASKED = "it sends nothing unmasked unless its config has allow-unmasked = true"


def check_settings(site: Site, settings: Settings) -> None:
    """Refuse a run whose settings fall below the site's bounds."""
    if not (settings.secure_sum or site.allow_unmasked):
        raise Refusal(_UNMASKED)
    if settings.dp.on:
        if not _LEAST_NORM <= settings.dp.clip <= _MOST_NORM:
            raise Refusal(f"dp.clip must lie between {_LEAST_NORM:g} and {_MOST_NORM:g}")
    elif settings.task.min_count < site.min_count:
        raise Refusal(f"its config has min-count = {site.min_count}; raise task.min_count")


def check_peers(site: Site, plan: Plan, identity: str) -> None:
    """Refuse a roster that no approval could make right. `identity` is the site's public key."""
    if plan.peers.get(site.name) != identity:
        raise Refusal("the run's roster does not list its own key")
    if len(set(plan.peers.values())) < len(plan.peers):
        # One site under many names would thin the noise that each of the others adds.
        raise Refusal("the run's roster lists one key under several names")
    if not all(name.isprintable() for name in plan.peers):
        raise Refusal("the run's roster has a name that cannot be shown")
    others = {signing.fingerprint(key) for key in plan.peers.values() if key != identity}
    if site.peers and not others <= {fingerprint.upper() for fingerprint in site.peers}:
        raise Refusal("the run's roster has a site whose fingerprint is not among its `peers`")


def check_encoder(site: Site, shard: Shard) -> None:
    """A pretrained model must be the latest that the site finds, or one that its config trusts."""
    chosen = shard.plan.agreed and shard.encoder.chosen_revision(shard.plan.schema)
    if chosen and chosen not in site.trust:
        raise Refusal(f"its config does not trust the pretrained model {chosen}")


def check_exact_sums(site: Site, shard: Shard) -> None:
    """Without DP, refuse a run in which the site's part would be of few rows, clients or sites."""
    plan = shard.plan
    if not plan.protection.exact:
        return
    if len(plan.peers) < MIN_SITES_FOR_EXACT_SUMS and not site.allow_unmasked:
        raise Refusal(
            f"without dp it needs at least {MIN_SITES_FOR_EXACT_SUMS} sites, since each of two "
            "could subtract itself from a total"
        )
    if len(shard.rows(Split.TRAIN)) < site.min_rows:
        raise Refusal(f"the run leaves it fewer training rows than its min-rows = {site.min_rows}")
    own = len(shard.trainers)
    everyone = max(own, sum(plan.trainers.values()))
    # A round draws only from as many of the site's clients as the plan says that it has.
    listed = min(own, plan.trainers.get(site.name, own))
    sampled = min(plan.settings.clients_per_round or everyone, everyone) * listed / everyone
    # Each site trains at least one client a round.
    if max(1, round(sampled)) < min(own, site.min_cohort):
        raise Refusal(
            f"a round would train fewer of its clients than its min-cohort = {site.min_cohort}; "
            "raise clients_per_round"
        )


def check_roster(site: Site, plan: Plan, request: Request) -> None:
    """Refuse a sum unless each of its masking keys is signed by an admitted site for this run.

    The share of the noise that this site adds rests on `plan.trainers`, so that is the roster.
    """
    if not request.roster:
        if not site.allow_unmasked:
            raise Refusal(_UNMASKED)
        return
    names = list(plan.trainers)
    if not len(names) == len(request.roster) == len(request.signatures) or site.name not in names:
        raise Refusal("the sum does not cover the sites of the run")
    if not plan.protection.survives_departures and set(names) != plan.peers.keys():
        raise Refusal("an exact sum must cover every site of the run")
    manifest = Manifest.of(plan)
    for name, key, signature in zip(names, request.roster, request.signatures, strict=True):
        statement = manifest.statement(plan.run, name, key)
        if not signing.is_signed(plan.peers.get(name, ""), signature, statement):
            raise Refusal("a masking key is not signed by a site of this run")


def check_noise(multiplier: float, sensitivity: Sensitivity) -> None:
    """Refuse a mechanism that the ledger could not account for rightly."""
    if multiplier < LEAST_NOISE:
        raise Refusal("the run asks for a sum with hardly any noise")
    if not (_LEAST_NORM <= sensitivity.norm <= 2 * _MOST_NORM and 0 < sensitivity.rate <= 1):
        raise Refusal("a query's sensitivity or sampling rate is out of bounds")


def check_periods(query: PeriodCounts, plan: Plan) -> None:
    """Refuse counts that the site has not consented to, or that no honest run asks for."""
    if not (plan.settings.share_risk and plan.agreed):
        raise Refusal("the run asks for counterparties' counts without share_risk")
    if (plan.settings.dp.epsilon or 0) < _LEAST_TABLE_EPSILON:
        raise Refusal(f"share_risk needs a dp.epsilon of at least {_LEAST_TABLE_EPSILON:g}")
    are_whole = all(type(number) is int for number in (query.first, query.periods))
    if not (are_whole and 0 < query.periods <= _MOST_PERIODS and query.first >= 0):
        raise Refusal("the periods of a query are out of bounds")
    # A period is told once, so one that has not passed would stay empty for good.
    if query.numbers.stop * query.days > end_of(today()):
        raise Refusal("the run asks for the counts of days to come")
