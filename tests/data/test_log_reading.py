"""What spares a site from reading its log again."""

import numpy as np
import pandas as pd

from fl_app.config.data import Reading
from fl_app.data.reading import read_table
from fl_app.data.repeats import Repeats, row_hashes

LOG = '<log><trace><event><string key="concept:name" value="{}"/></event></trace></log>'


def test_a_kept_log_follows_its_file_and_no_caller_changes_it(tmp_path):
    path = tmp_path / "log.xes"
    path.write_text(LOG.format("open"))
    first = read_table(path, Reading())
    first["concept:name"] = "changed"
    first.attrs.clear()
    second = read_table(path, Reading())
    assert second["concept:name"].tolist() == ["open"]
    assert "layout" in second.attrs
    path.write_text(LOG.format("shut"))
    assert read_table(path, Reading())["concept:name"].tolist() == ["shut"]


def test_repeats_in_a_frame_are_the_rows_with_equal_hashes():
    random = np.random.default_rng(0)
    choices = {
        "a": pd.Series(["x", "y", None], dtype="category"),
        "b": pd.Series(["x", "y", None], dtype="str"),
        "number": pd.Series([1.0, 2.5, np.nan]),
        "time": pd.Series(pd.to_datetime(["2024-01-01 10:00:01", None, None], utc=True)),
        "mixed": pd.Series([1, True, [1]], dtype=object),
    }
    frame = pd.DataFrame({n: own.array[random.integers(3, size=300)] for n, own in choices.items()})
    repeats = Repeats.among([frame[:100], frame[100:]], np.arange(300), np.ones(300, bool))
    expected = np.flatnonzero(pd.Series(row_hashes(frame)).duplicated())
    assert 0 < len(expected) < 290
    assert repeats.places.tolist() == expected.tolist()
