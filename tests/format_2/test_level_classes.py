"""Models of release 0.2.0, on generated payments of which about half are frauds."""

from pathlib import Path

import pandas as pd

STORED = Path(__file__).parent / "level_classes"
FILES = f"input={STORED / 'rows.csv'}", "output=found.csv"


def test_a_model_with_an_inverted_history_is_refused(cli):
    printed = cli("predict", f"run={STORED / 'inverted'}", *FILES, fails=True)
    assert 'a history that counted "fraud"' in " ".join(printed.split())


def test_a_model_with_the_right_history_scores_as_it_did(cli):
    cli("predict", f"run={STORED / 'level'}", *FILES)
    expected = pd.read_csv(STORED / "expected.csv")
    pd.testing.assert_frame_equal(pd.read_csv("found.csv")[expected.columns], expected, atol=1e-5)
