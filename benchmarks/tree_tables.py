"""The tables of the trees' benchmark. All but `bank` are generated. Each has a column `label`."""

import numpy as np
import pandas as pd

from fl_app.config.compose import compose
from fl_app.data import sources


def bank() -> pd.DataFrame:
    """`bank_marketing`, with typed columns."""
    _, frame, _ = next(sources.tables(compose(["dataset=bank_marketing"])))
    frame.attrs.clear()  # which Parquet cannot hold
    labels = (frame.pop("y") == "yes").astype(int)
    for name, cells in frame.items():
        numbers = pd.to_numeric(cells, errors="coerce")
        frame[name] = numbers if numbers.notna().all() else cells.astype("str")
    return frame.assign(label=labels)


def mixed(rows: int, numbers: int = 34) -> pd.DataFrame:
    """Numbers, of which 20 matter, and six columns of 3 to 100 categories."""
    random = np.random.default_rng(0)
    x = random.standard_normal((numbers, rows), np.float32)
    frame = _numbers(x)
    margins = _margins(x)
    for count in 3, 5, 10, 20, 50, 100:
        frame[f"c{count}"], effects = _categories(count, rows, random)
        margins += effects / 4
    return frame.assign(label=_labels(margins, random))


def sparse() -> pd.DataFrame:
    """100,000 rows of 300 amounts, of which 97% are zero. A hundred columns matter."""
    random = np.random.default_rng(0)
    shape = 300, 100_000
    x = (random.random(shape) < 0.03) * random.lognormal(size=shape).astype(np.float32)
    margins = random.normal(size=100) @ np.log1p(x[:100]) - 2
    return _numbers(x).assign(label=_labels(margins, random))


def many_categories() -> pd.DataFrame:
    """300,000 rows of 20 numbers and of one of 8,000 towns, each with an effect of its own."""
    random = np.random.default_rng(0)
    x = random.standard_normal((20, 300_000), np.float32)
    towns, effects = _categories(8000, x.shape[1], random)
    return _numbers(x).assign(town=towns, label=_labels(_margins(x) + effects, random))


def many_classes() -> pd.DataFrame:
    """40,000 rows of 40 classes, which follow ten numbers and two columns of 40 categories."""
    random = np.random.default_rng(0)
    rows, classes = 40_000, 40
    x = random.standard_normal((10, rows), np.float32)
    frame = _numbers(x)
    margins = np.sin(2 * x.T) @ random.normal(0, 0.5, (len(x), classes))
    for name in "last", "before":
        frame[name], _ = _categories(classes, rows, random)
        margins += random.normal(0, 1.5, (classes, classes))[frame[name].cat.codes]
    labels = (margins + random.gumbel(size=margins.shape)).argmax(axis=1)
    return frame.assign(label=pd.Categorical.from_codes(labels, _names(classes)))


def _numbers(x: np.ndarray) -> pd.DataFrame:
    return pd.DataFrame(x.T).add_prefix("x")


def _margins(x: np.ndarray) -> np.ndarray:
    """Curves, products and steps of the first 20 of (numbers, rows)."""
    curves = np.sin(2 * x[:5]).sum(axis=0)
    products = (x[5:9] * x[9:13]).sum(axis=0) / 2
    steps = ((x[13:16] > 0.5) & (x[16:19] < 0)).sum(axis=0)
    return curves + products + steps + x[19] - 3


def _categories(
    count: int, rows: int, random: np.random.Generator
) -> tuple[pd.Categorical, np.ndarray]:
    """Each row's category, and that category's standard normal effect."""
    codes = random.integers(count, size=rows)
    return pd.Categorical.from_codes(codes, _names(count)), random.normal(size=count)[codes]


def _names(count: int) -> list[str]:
    return [f"kind {number:04}" for number in range(count)]


def _labels(margins: np.ndarray, random: np.random.Generator) -> np.ndarray:
    return (random.logistic(size=len(margins)) < margins).astype(int)
