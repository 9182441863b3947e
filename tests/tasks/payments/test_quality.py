"""Average precision on the latest rows of six banks, on public simulated payments."""

import numpy as np
import pytest
from lightgbm import LGBMClassifier, early_stopping
from sklearn.metrics import average_precision_score

import fl_app
from fl_app.config.compose import compose
from fl_app.data.splits import Split
from fl_app.tasks.encoders.column_cells import Kind
from fl_app.tasks.population import load_population

pytestmark = pytest.mark.slow

CARDS = "data.entity=card", "data.amount=amount"
SPARKOV = *CARDS, "data.counterparty=merchant"
HANDBOOK = *CARDS, "data.counterparty=terminal", "data.label_delay=7d"


def lightgbm_at_each_bank(settings):
    """Each bank scores its own test rows, from the same features as the federation."""
    population = load_population(compose(settings))
    rows = population.rows
    columns = [rows[name] for name in rows.columns]
    inputs = np.column_stack(
        [np.where(c["kind"] == Kind.BLANK, np.nan, c["value"]) for c in columns]
    )
    categories = [place for place, name in enumerate(rows.columns) if name in ("category", "state")]
    for place in categories:
        inputs[:, place] = np.unique(inputs[:, place], return_inverse=True)[1]
    labels, scores = np.asarray(rows.labels) == "1", []
    for bank in range(population.clients):
        train, validation, test = (population.span(s, range(bank, bank + 1)) for s in Split)
        model = LGBMClassifier(
            n_estimators=500, learning_rate=0.05, reg_lambda=1, n_jobs=1, verbose=-1
        )
        model.fit(
            inputs[train],
            labels[train],
            eval_X=inputs[validation],
            eval_y=labels[validation],
            categorical_feature=categories,
            callbacks=[early_stopping(30, verbose=False)],
        )
        scores.append(model.predict_proba(inputs[test])[:, 1])
    return average_precision_score(labels[population.span(Split.TEST)], np.concatenate(scores))


@pytest.mark.parametrize(
    ("name", "roles", "least"),
    [
        ("sparkov", (), 0.85),
        ("sparkov", SPARKOV, 0.95),
        ("handbook", HANDBOOK, 0.43),
        ("handbook", (*HANDBOOK, "share_risk=true"), 0.60),
    ],
    ids=["time alone", "sparkov", "own counts", "shared counts"],
)
def test_average_precision(real_data, federate, name, roles, least):
    path = real_data / "transactions" / name
    settings = f"data.path={path}", "data.label=fraud", "data.time=ts", *roles
    found = [federate(*settings, f"seed={seed}").result["test"] for seed in range(3)]
    mean = np.mean([test["average_precision"] for test in found])
    print(f"{name} {roles}: {mean:.3f}")
    assert mean >= least
    if roles in (SPARKOV, HANDBOOK):
        alone = lightgbm_at_each_bank(settings)
        print(f"LightGBM at each bank: {alone:.3f}")
        assert mean > alone


def test_compare_shows_what_sharing_adds(tmp_path):
    settings = "dataset=transactions", "share_risk=true", "seeds=2", "rounds=30"
    result = fl_app.compare(*settings, f"output={tmp_path / 'out'}").result
    assert result["differences"]["federated-unshared"]["average_precision"]["mean"] > 0.03
    assert any("sharing adds" in sentence for sentence in result["verdict"])
