"""How a run under DP divides its budget."""

import math

from fl_app.learners.learner import Learner
from fl_app.privacy import accounting
from fl_app.privacy.accounting import Noise, Release
from fl_app.server.schema import warn_of_noise

# Under dp=client, the deviations of noise by which the clients could move a weight over a run.
_CLEAR_OF_NOISE = 50
# Of epsilon, for scoring under dp=client, where a client has both training and held-out rows.
_SCORING_SHARE = 0.2


def scoring_release(learner: Learner, spent: tuple[Release, ...], deployed: bool) -> Release | None:
    """The cost of the final model's noised scores, where the run needs them."""
    dp = learner.settings.dp
    # A simulation has exact metrics, and needs noised scores only for a threshold.
    if not dp.epsilon or not (deployed or len(learner.schema.classes) == 2):
        return None
    if dp.name == "record":
        # Training never reads the held-out rows, so they have a budget of their own.
        return Release(accounting.held_out_multiplier(dp, spent), held_out=True)
    return Release(accounting.multiplier_for(dp.epsilon * _SCORING_SHARE, dp.delta))


def training_noise(learner: Learner, spent: tuple[Release, ...]) -> Noise:
    """The noise of each round, from what the other releases leave of the budget."""
    settings = learner.settings
    steps, rate = learner.sampling()
    noise = accounting.training_noise(settings.dp, spent, rate, steps, settings.rounds)
    clients = sum(learner.plan.trainers.values())
    signal = rate * clients * math.sqrt(settings.rounds)
    if settings.dp.name == "client" and signal < _CLEAR_OF_NOISE * noise.multiplier:
        warn_of_noise(settings)
    return noise
