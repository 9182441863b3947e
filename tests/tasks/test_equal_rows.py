"""Equal rows as copies and as different events. The tables are generated."""

from collections import Counter

import numpy as np
import pandas as pd
import pytest

from fl_app.config.compose import compose
from fl_app.data.splits import Split
from fl_app.tasks.population import load_population


def categories(columns, rows=4000):
    random = np.random.default_rng(0)
    cells = random.choice(["a", "b", "c"], (rows, columns), p=[0.7, 0.2, 0.1])
    table = pd.DataFrame(cells).add_prefix("x")
    return table.assign(y=(random.random(rows) < 0.2).astype(int))


def splits(tmp_path, table, *settings):
    """Each split's rows."""
    path = tmp_path / f"{len(table)}.csv"
    table.to_csv(path, index=False)
    population = load_population(compose([f"data.path={path}", "data.label=y", *settings]))
    return [table.iloc[population.rows.positions[population.span(part)]] for part in Split]


@pytest.mark.parametrize("dp", ["dp=none", "dp=record"])
@pytest.mark.parametrize("columns", [1, 3, 6])
def test_a_table_of_few_categories_is_split_by_its_shares(tmp_path, columns, dp):
    sizes = [len(part) / 4000 for part in splits(tmp_path, categories(columns), "task=fraud", dp)]
    assert sizes == pytest.approx([0.7, 0.1, 0.2], abs=0.025)


@pytest.mark.parametrize("kind", ["numbers", "many categories"])
def test_oversampled_rows_still_share_a_split(tmp_path, kind):
    table = categories(30, 1000)
    if kind == "numbers":
        table = table[["x0", "y"]].assign(a=np.sin(range(1000)), b=np.cos(range(1000)))
    table = pd.concat([table, *[table[table["y"] == 1][:50]] * 20])
    train, _, test = splits(tmp_path, table, "task=fraud")
    assert len(test) and set(train.index).isdisjoint(test.index)


def test_one_more_row_adds_one_row_to_one_split(tmp_path):
    table = categories(2, 600).assign(bank=np.resize(["p", "q"], 600))

    def held(rows):
        parts = enumerate(splits(tmp_path, rows, "task=fraud", "data.client=bank", "dp=record"))
        return Counter((number, *row) for number, part in parts for row in part.itertuples(False))

    before, after = held(table[1:]), held(table)
    assert (after - before).total() == 1 and not before - after
