"""What a site's greeting costs under DP."""

from fl_app.config.settings import Dp
from fl_app.privacy.accounting import Release, multiplier_for

_EPSILON_SHARE = 0.2  # what it would spend alone; composed, it costs 3% more noise


def clients_release(dp: Dp) -> Release:
    """The cost of a site's noised number of clients."""
    assert dp.epsilon
    return Release(multiplier_for(dp.epsilon * _EPSILON_SHARE, dp.delta))
