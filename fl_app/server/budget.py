"""How a run divides what is left of its budget between the final scores and the rounds."""

import math

from fl_app.learners.learner import Learner
from fl_app.privacy.protection import ClientPrivacy
from fl_app.server.checkpoint import Agreement
from fl_app.server.federation import Federation

# Under dp=client, the deviations of noise by which the clients could move a weight over a run.
_CLEAR_OF_NOISE = 50


def with_noise(agreement: Agreement, federation: Federation, learner: Learner) -> Agreement:
    """The agreement with the noise of the scores and of the rounds, if the run has any."""
    protection, rounds = federation.protection, learner.settings.rounds
    # A simulation has exact metrics, and needs noised scores only for a threshold.
    needs_scores = federation.nodes.deployed or len(learner.schema.classes) == 2
    scoring = protection.scoring_release(agreement.spent) if needs_scores else None
    if scoring:
        spent = (*agreement.spent, scoring)
        agreement = agreement.but(spent=spent, scoring_noise=scoring.multiplier)

    steps, rate = learner.sampling()
    noise = protection.training_noise(agreement.spent, rate, steps, rounds)
    if noise and isinstance(protection, ClientPrivacy):  # no other unit's number is known
        signal = rate * sum(agreement.trainers.values()) * math.sqrt(rounds)
        if signal < _CLEAR_OF_NOISE * noise.multiplier:
            protection.warn_of_noise()
    return agreement.but(noise=noise)
