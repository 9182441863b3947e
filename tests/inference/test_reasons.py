"""Contributions add up to the score, and a planted cause comes first. All data is generated."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from scipy.special import logit

import fl_app
from fl_app.errors import UserError

WORDS = ["see", "you", "at", "lunch", "today", "call", "me", "later", "thanks", "meeting"]


def table(rows=1500, seed=0):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "amount": rng.lognormal(4, 1, rows).round(2),
            "age": rng.integers(18, 90, rows),
            "channel": rng.choice(["shop", "web", "phone"], rows, p=[0.5, 0.4, 0.1]),
        }
    )
    return frame.assign(y=((frame["channel"] == "phone") ^ (rng.random(rows) < 0.02)).astype(int))


def messages(rows=500):
    rng = np.random.default_rng(0)
    texts = [rng.choice(WORDS, 6).tolist() for _ in range(rows)]
    for words in texts[::4]:
        words[rng.integers(6)] = "Jackpot"
    return pd.DataFrame({"text": map(" ".join, texts), "y": (np.arange(rows) % 4 == 0) * 1})


def trained(folder, frame, *overrides):
    frame.to_csv(folder / "rows.csv", index=False)
    run = fl_app.train(f"data.path={folder / 'rows.csv'}", f"output={folder / 'run'}", *overrides)
    return fl_app.load(run)


@pytest.mark.parametrize(
    ("make", "settings", "cause"),
    [
        (table, "model=trees rounds=40", "channel = phone (+"),
        (table, "model=linear", "channel = phone (+"),
        (table, "model=mlp rounds=8", "channel = phone (+"),
        (messages, "data.text=text model=linear", '"Jackpot" (+'),
        (messages, "data.text=text model=gru rounds=6", '"Jackpot" (+'),
    ],
)
def test_contributions_add_up_and_the_cause_comes_first(cli, tmp_path, make, settings, cause):
    frame = make()
    model = trained(tmp_path, frame, "data.label=y", *settings.split())
    frame = frame[:60]
    found = model.predict(frame, explain=2)
    scores = np.log(found["p_1"].astype(float)) - np.log(found["p_0"].astype(float))
    np.testing.assert_allclose(model.contributions(frame).sum(axis=1), scores, atol=1e-3)
    alerts = found[found["prediction"] == "1"]
    assert len(alerts) > 3
    assert alerts["reason_1"].str.lower().str.startswith(cause.lower()).all()

    frame.to_csv("new.csv", index=False)
    cli("predict", "run=run", "input=new.csv", "output=out.csv", "explain=2")
    assert pd.read_csv("out.csv")["reason_1"].tolist() == found["reason_1"].tolist()
    with ThreadPoolExecutor(4) as pool:
        alone = pd.concat(
            pool.map(lambda row: model.predict(row, explain=1), frame.to_dict("records"))
        )
    np.testing.assert_allclose(alone["p_1"], found["p_1"], atol=1e-5)
    assert alone["reason_1"].str[:-6].tolist() == found["reason_1"].str[:-6].tolist()


def test_a_linear_networks_contributions_are_its_weights_times_its_inputs(tmp_path):
    model = trained(tmp_path, table(), "data.label=y", "model.hidden=0", "rounds=3")
    rows = table(5, seed=1)
    inputs = model.model.encode(model.scorer().read(rows, "").rows)[np.arange(5)]
    weights = model.model.module.output.weight.detach().numpy()
    sources = model.model.encoder.sources(model.model.spec.agreed)
    expected = pd.DataFrame(inputs * (weights[1] - weights[0]), columns=sources).T.groupby(level=0)
    found = model.contributions(rows)
    np.testing.assert_allclose(found[["age", "amount", "channel"]], expected.sum().T, atol=1e-5)
    np.testing.assert_allclose(found.sum(axis=1), logit(model.predict(rows)["p_1"]), atol=1e-4)


@pytest.mark.parametrize("kind", ["model=mlp", "model=trees"])
def test_a_journeys_reasons_name_its_history(tmp_path, kind):
    rng = np.random.default_rng(0)
    cases = [["open", middle, "end " + middle] for middle in rng.choice(["a", "b"], 200)]
    events = [(case, name) for case, names in enumerate(cases) for name in names]
    frame = pd.DataFrame(events, columns=["case", "do"])
    model = trained(tmp_path, frame, "data.case=case", "data.activity=do", "rounds=30", kind)
    found = model.predict(frame[:3], explain=3)
    assert found["prediction"][1] == cases[0][2]
    assert "activity" in found["reason_1"][1] or cases[0][1] in found["reason_1"][1].split()
    with pytest.raises(UserError, match="explain"):
        model.predict(frame[:3], explain=-1)
