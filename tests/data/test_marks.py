"""How a column's dates are written, as its contract tells the site's owner."""

import pandas as pd
import pytest

from fl_app.config.column_contract import Contract
from fl_app.data.marks import CLOCK, DAY, marks_in


@pytest.mark.parametrize("dtype", ["str", object])
@pytest.mark.parametrize(
    ("cell", "mark"),
    [
        ("2024-01-01 13:00:00", CLOCK),
        ("01/Jan/2024:13:00:00", CLOCK),
        ("2024-01-01 00:00:00", DAY),
        ("01/Jan/2024:00:00:00", DAY),
    ],
)
def test_a_whole_hour_is_a_time_of_day_and_midnight_is_none(cell, mark, dtype):
    assert marks_in(pd.Series([cell], dtype=dtype), Contract(key="time", kind="date")) == (mark,)
