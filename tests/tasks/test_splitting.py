import numpy as np
import pandas as pd
import pytest

from fl_app.config.compose import compose
from fl_app.data.splits import Split
from fl_app.errors import UserError
from fl_app.tasks.population import load_population


def rows_by_split(tmp_path, folds, *settings):
    """The file's row numbers in each split."""
    count = len(folds)
    frame = pd.DataFrame({"x": np.sin(np.arange(count)), "day": range(count), "fold": folds})
    frame.assign(y=np.arange(count) % 2).to_csv(tmp_path / "rows.csv", index=False)
    data = f"data.path={tmp_path / 'rows.csv'}", "data.label=y", "data.split=fold"
    population = load_population(compose([*data, *settings]))
    assert "fold" not in population.rows.columns
    return [sorted(population.rows.positions[population.span(part)]) for part in Split]


def test_the_column_decides_however_it_is_spelled(tmp_path):
    found = rows_by_split(tmp_path, ["Train", "dev", " TEST "] * 20)
    assert found == [list(range(first, 60, 3)) for first in range(3)]


def test_without_validation_rows_a_share_of_the_training_rows_validates(tmp_path):
    train, validation, test = rows_by_split(tmp_path, ["train"] * 1000 + ["test"] * 100)
    assert test == list(range(1000, 1100))
    assert sorted(train + validation) == list(range(1000))
    assert len(validation) == pytest.approx(100, abs=30)


def test_with_a_time_column_the_latest_training_rows_validate(tmp_path):
    found = rows_by_split(tmp_path, ["train"] * 100 + ["test"] * 50, "data.time=day")
    assert found == [list(range(90)), list(range(90, 100)), list(range(100, 150))]


def test_under_dp_one_validation_row_moves_no_other_row(tmp_path):
    folds, private = ["train"] * 200 + ["test"] * 50, ("dp=record", "dp.epsilon=1")
    before = rows_by_split(tmp_path, folds, *private)
    after = rows_by_split(tmp_path, [*folds, "validation"], *private)
    assert after == [before[0], [*before[1], 250], before[2]]


@pytest.mark.parametrize(("value", "said"), [("holdout", "holdout"), (None, "blank")])
def test_another_value_is_refused(tmp_path, value, said):
    with pytest.raises(UserError, match=said):
        rows_by_split(tmp_path, ["train", "test", value] * 20)
