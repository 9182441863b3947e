"""How a run divides what is left of its budget between the final scores and the rounds."""

import math

from fl_app.learners.learner import Learner
from fl_app.privacy.protection import Protection
from fl_app.server.checkpoint import Agreement
from fl_app.server.federation import Federation
from fl_app.tasks.task import Task

_NORMS_SHARE = 0.25  # of what the scores may spend


def needs_scores(federation: Federation, learner: Learner) -> bool:
    """A simulation has exact metrics, and needs noised scores only for a margin."""
    return federation.nodes.deployed or learner.schema.target.width <= 2


def scoring_multipliers(whole: float, protection: Protection, task: Task) -> list[float]:
    """The noise of the sums behind the scores, which together cost as much as one of `whole`.

    Where a unit has several rows, a first sum finds out how many.
    """
    if protection.is_one_row and not task.has_cases:
        return [whole]
    return [whole / math.sqrt(share) for share in (_NORMS_SHARE, 1 - _NORMS_SHARE)]


def paid_scoring(agreement: Agreement, federation: Federation, task: Task) -> tuple[float, ...]:
    """The `scoring_multipliers` that the agreement has paid for."""
    protection = federation.protection
    # A run of format 2 counted on keeping each entity in one split.
    for_held_out = any(
        release.held_out and release.multiplier == agreement.scoring_noise
        for release in agreement.spent
    )
    if not agreement.scoring_noise or (for_held_out and not protection.in_one_split):
        return ()
    return tuple(scoring_multipliers(agreement.scoring_noise, protection, task))


def with_noise(agreement: Agreement, federation: Federation, learner: Learner) -> Agreement:
    """The agreement with the noise of the scores and of the rounds, if the run has any."""
    protection, rounds = federation.protection, learner.settings.rounds
    is_scored = needs_scores(federation, learner)
    scoring = protection.scoring_release(agreement.spent) if is_scored else None
    if scoring:
        multipliers = scoring_multipliers(scoring.multiplier, protection, learner.task)
        releases = [scoring._replace(multiplier=multiplier) for multiplier in multipliers]
        spent = (*agreement.spent, *releases)
        agreement = agreement.but(spent=spent, scoring_noise=scoring.multiplier)

    steps, rate = learner.sampling()
    noise = protection.training_noise(agreement.spent, rate, steps, rounds)
    if noise:
        protection.check_signal(noise, sum(agreement.trainers.values()), rounds)
    return agreement.but(noise=noise)
