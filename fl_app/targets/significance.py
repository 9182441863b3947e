"""The one rule for calling a model clearly better than another."""

from collections.abc import Mapping
from typing import Any

from fl_app.targets.metrics import IN_UNITS, LOWER_IS_BETTER

CONFIDENCE = 0.95  # of every interval
NEGLIGIBLE = 0.005  # a smaller difference is not called a gain or a loss, however steady


def advantage(difference: Mapping[str, Any], metric: str) -> int:
    """1 if a difference in this metric is clearly for the better, -1 for the worse, or else 0.

    `difference` has a `mean`, and the `low` and `high` end of its interval, which are None where
    the rows are too few for one.
    """
    negligible = 0.0 if metric in IN_UNITS else NEGLIGIBLE
    if difference["low"] is None or abs(difference["mean"]) < negligible:
        return 0
    direction = int(difference["low"] > 0) - int(difference["high"] < 0)
    return -direction if metric in LOWER_IS_BETTER else direction
