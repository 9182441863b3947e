from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.ensemble import RandomForestClassifier
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

from fl_app.config.compose import compose
from fl_app.config.data import Data
from fl_app.data import sources
from fl_app.data.generated import PATHS, demo, fedprox_synthetic
from fl_app.errors import UserError

SAMPLES = Path(__file__).parents[2] / "data"


def held_out_auc(model, x, y, rows=True):
    test = np.arange(len(y)) % 4 == 0
    model.fit(x[rows & ~test], y[rows & ~test])
    return roc_auc_score(y[test], model.predict_proba(x[test])[:, 1])


@pytest.mark.parametrize("dp", ["none", "record"])
def test_generated_rows_are_read_under_dp_as_a_file_is(dp):
    settings = compose(["dataset=transactions", "data.size=2000", f"dp={dp}"])
    ((_, _, roles),) = sources.tables(settings)
    assert roles.private == (dp == "record")
    assert roles.client == "bank"


@pytest.mark.parametrize("task", ["spam", "fraud", "journey"])
@pytest.mark.parametrize("size", [1, 300])
def test_a_demo_is_a_fixed_draw_of_the_asked_size_whose_roles_name_its_columns(task, size):
    table, roles = demo(task, size)
    pd.testing.assert_frame_equal(table, demo(task, size)[0])
    data = Data(**roles)
    assert (table[data.case].nunique() if data.case else len(table)) == size
    assert set(np.hstack(list(roles.values()))) <= set(table)


def test_a_task_without_a_demo_is_pointed_to_data_path():
    with pytest.raises(UserError, match=r"task=images has no demo.*data\.path"):
        demo("images", None)


def test_spam_is_learnable_but_not_separable():
    table, _ = demo("spam", None)
    x, y = TfidfVectorizer().fit_transform(table.text), table.label.to_numpy() == "spam"
    assert 0.93 < held_out_auc(LogisticRegression(), x, y) < 0.99


def test_every_bank_alone_is_clearly_worse_than_pooled_training():
    table, _ = demo("fraud", None)
    x = pd.get_dummies(table.drop(columns=["bank", "fraud"])).to_numpy(float)
    y, banks = table.fraud.to_numpy(), table.bank.to_numpy()
    model = RandomForestClassifier(30, min_samples_leaf=5, random_state=0)
    pooled = held_out_auc(model, x, y)
    assert 0.06 < y.mean() < 0.08
    assert 0.88 < pooled < 0.96
    assert max(held_out_auc(model, x, y, banks == bank) for bank in set(banks)) < pooled - 0.02


def test_journeys_without_their_noise_are_the_five_paths():
    table, _ = demo("journey", None)
    assert (table.step == table.groupby("case").cumcount() + 1).all()
    activities = table.activity.astype(int)
    assert set(activities) == set(range(1, 16))
    paths = activities[activities <= 10].groupby(table.case).agg(tuple)
    assert dict(paths.value_counts(normalize=True).items()) == pytest.approx(PATHS, abs=0.02)
    assert set(table.income[table.case.map(paths) == (9, 4, 2)]) == {"high"}


def test_fedprox_synthetic_has_the_papers_shape_and_follows_the_seed():
    table, roles = fedprox_synthetic(0)
    clients, x = table[roles["client"]], table.drop(columns=list(roles.values()))
    assert clients.nunique() == 30 and clients.is_monotonic_increasing
    assert clients.value_counts().between(50, 2_000).all()
    assert set(table[roles["label"]]) <= set(range(10))
    variances = (x - x.groupby(clients).transform("mean")).var()
    np.testing.assert_allclose(variances, np.arange(1, 61) ** -1.2, rtol=0.1)
    assert table.equals(fedprox_synthetic(0)[0])
    assert not table.equals(fedprox_synthetic(1)[0])


@pytest.mark.parametrize(
    ("csv", "other", "read"),
    [
        ("messages.tsv", "messages.jsonl", lambda path: pd.read_json(path, lines=True)),
        ("payments.csv", "payments.parquet", pd.read_parquet),
        ("payments.csv", "payments.xlsx", lambda path: pd.read_excel(path, engine="calamine")),
        ("journeys.csv", "journeys.feather", pd.read_feather),
    ],
)
def test_a_sample_is_the_same_in_each_format(csv, other, read):
    written = read(SAMPLES / other).to_csv(sep="\t" if csv.endswith("tsv") else ",", index=False)
    assert written == (SAMPLES / csv).read_text()
