"""What the linear model and the networks share when they descend along noised gradients."""

import math

# A sum of clipped gradients also counts its units. Each adds this share of dp.clip to the count,
# which costs 0.5% more noise.
COUNT_SHARE = 0.1


def counted_norm(clip: float) -> float:
    """The most that one unit adds to the clipped gradient and the count together."""
    return clip * math.hypot(1, COUNT_SHARE)


def taper(number: int, rounds: int) -> float:
    """The factor of a round's step. It falls over the second half, so that the noise evens out."""
    return min(1.0, 2 * (rounds - number + 1) / rounds)
