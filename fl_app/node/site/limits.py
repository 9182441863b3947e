"""A site's bounds on all that bears on a guarantee, whatever the server asks."""

from fl_app.config.settings import Settings
from fl_app.data.splits import Split
from fl_app.node.site.policy import Site
from fl_app.privacy import signing
from fl_app.privacy.accounting import LEAST_NOISE
from fl_app.protocol.manifest import Manifest
from fl_app.protocol.messages import Plan, Refusal, Request
from fl_app.protocol.query import Sensitivity
from fl_app.protocol.shard import Shard

MIN_SITES_FOR_EXACT_SUMS = 3  # of two, each could subtract itself from the total
# Within these, neither float32 gradients nor the secure sum's fixed point lose the bound.
_LEAST_NORM, _MOST_NORM = 1e-3, 1e4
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


def check_exact_sums(site: Site, shard: Shard) -> None:
    """Without DP, refuse a run in which the site's part would be of few rows, clients or sites."""
    plan = shard.plan
    if plan.settings.dp.on:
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
    if not plan.settings.dp.on and set(names) != plan.peers.keys():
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
