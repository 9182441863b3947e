"""What a site's limits guarantee, in the words that its owner approves."""

from fl_app.node.site.policy import Site
from fl_app.node.site.site_contract import SiteContract

_MEANING = (
    "Beyond what is listed as public, the server and the other sites get only noised totals. "
    "Epsilon bounds how much it can matter to them whether one {unit} is in the file; the lower, "
    "the safer."
)
_BY_MONTH = {
    "row": (
        'Each calendar month of "{calendar}" has its own budget. A row counts to its month, so '
        "all runs together spend at most {budget} on it, and then no longer read it."
    ),
    "case": (
        'Each calendar month of "{calendar}" has its own budget. A case counts to the month in '
        "which it begins in the file, so all runs together spend at most {budget} on it, and then "
        "no longer read it."
    ),
    "card or account": (
        'Each calendar month of "{calendar}" has its own budget. The runs that read any one month '
        "together spend at most {budget} on a whole card. To take one payment from a card that "
        "stays is to swap one card for another, which can cost over twice that. A card that stays "
        "in use has no bound over its whole life."
    ),
}
_FOR_LIFE = (
    "The file has no column of dates, so it has one budget for life: all runs together spend at "
    "most {budget} on a {unit}."
)
_BY_CLIENT = (
    'A run may instead protect all of one "{client}" (dp=client). While every run does, the budget '
    "is for a whole client. To take one {unit} from a client that stays is to swap one client for "
    "another, which can cost over twice the budget."
)
_SHARED_RISK = (
    'With share_risk, noised counts of frauds and of other payments for each "{counterparty}" and '
    "every two days become public. That table protects a single payment, and not a whole card. It "
    "costs each month's budget the run's epsilon once more."
)
_EXACT = (
    "This site also joins runs WITHOUT differential privacy (require-dp = false). Nothing bounds "
    "what those reveal."
)


def guarantee(site: Site, contract: SiteContract) -> tuple[str, ...]:
    """A few sentences, for a row and for the unit that the site protects."""
    unit = "case" if contract.roles.activity else "row"
    if contract.roles.entity:
        unit = "card or account"
    sentences = [_MEANING, _BY_MONTH[unit] if contract.calendar else _FOR_LIFE]
    if contract.roles.client:
        sentences.append(_BY_CLIENT)
    if site.share_risk:
        sentences.append(_SHARED_RISK)
    if not site.require_dp:
        sentences.append(_EXACT)
    budget = f"epsilon {site.max_epsilon:g} (at delta {site.delta:g})"
    names = {"unit": unit, "calendar": contract.calendar, "counterparty": site.share_risk}
    names["client"] = contract.roles.client
    return tuple(sentence.format(budget=budget, **names) for sentence in sentences)
