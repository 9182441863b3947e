import numpy as np
import pandas as pd
import pytest


@pytest.fixture(scope="session")
def table(tmp_path_factory):
    """A generated file with numbers, blanks, categories, dates, and two labels."""
    random = np.random.default_rng(0)
    rows = 1500
    amount, age = random.lognormal(3, 1, rows).round(2), random.integers(18, 80, rows)
    shop = random.integers(20, size=rows)
    blank = random.random(rows) < 0.2
    margins = np.where(blank, 2, 2 * np.sin(age / 5)) + 2 * (shop % 3 == 0) + np.log(amount) - 5
    noisy = margins + random.logistic(size=rows)
    frame = pd.DataFrame(
        {
            "amount": amount,
            "age": np.where(blank, np.nan, age),
            "shop": [f"shop {number}" for number in shop],
            "day": pd.Timestamp("2024-01-01")
            + pd.to_timedelta(random.integers(90, size=rows), "D"),
            "fraud": (noisy > 0).astype(int),
            "risk": pd.cut(noisy, [-99, -2, 0.5, 99], labels=["low", "middle", "high"]),
        }
    )
    path = tmp_path_factory.mktemp("trees") / "payments.csv"
    frame.to_csv(path, index=False)
    return path


@pytest.fixture
def two_classes(table):
    return [f"data.path={table}", "data.label=fraud", "data.drop=risk", "model=trees", "rounds=15"]


@pytest.fixture
def three_classes(table):
    return [f"data.path={table}", "data.label=risk", "data.drop=fraud", "model=trees", "rounds=15"]
