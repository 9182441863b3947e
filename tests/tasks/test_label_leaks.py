"""A column is named also where only a part of it gives the label away. The rows are generated."""

import numpy as np
import pandas as pd
import pytest

from fl_app.config.compose import compose
from fl_app.tasks.population import load_population


def warnings_for(tmp_path, caplog, make_column, rows=4000, share=0.08):
    random = np.random.default_rng(0)
    frauds = random.random(rows) < share
    marked = frauds & (random.random(rows) < 0.4)
    numbers = random.integers(2, 3000, rows)
    frame = pd.DataFrame({"amount": random.lognormal(frauds), "fraud": frauds})
    frame.assign(suspect=make_column(marked, numbers)).to_csv(tmp_path / "t.csv", index=False)
    load_population(compose([f"data.path={tmp_path / 't.csv'}", "data.label=fraud"]))
    return [message for message in caplog.messages if "label away" in message]


@pytest.mark.parametrize(
    ("make_column", "told"),
    [
        (lambda marked, numbers: np.where(marked, numbers, np.nan), "where it is filled"),
        (lambda marked, numbers: np.where(marked, np.nan, numbers), "where it is blank"),
        (lambda marked, numbers: np.where(marked, 1, numbers), "where it is 1:"),
        (lambda marked, numbers: np.where(marked, "held", numbers % 5), "one of its values"),
        (lambda marked, numbers: np.where(marked, numbers, 0), "where it is not 0:"),
    ],
)
@pytest.mark.parametrize(("rows", "share"), [(4000, 0.08), (60_000, 0.001)])
def test_a_partial_leak_is_named(tmp_path, caplog, make_column, told, rows, share):
    (warning,) = warnings_for(tmp_path, caplog, make_column, rows, share)
    assert '"suspect"' in warning and told in warning


def test_a_value_that_is_merely_risky_is_not(tmp_path, caplog):
    def risky(marked, numbers):
        return np.where(marked | (numbers < 30), "abroad", "home")

    assert not warnings_for(tmp_path, caplog, risky)
