import logging
import re

import numpy as np
import pandas as pd
import pytest

import fl_app
from fl_app.data.generated import demo
from fl_app.inference.drift import stability_index


@pytest.fixture(scope="module")
def payments():
    return demo("fraud", 16_000)[0].sample(frac=1, random_state=0)


@pytest.fixture(scope="module", params=["rounds=30", "dp=record dp.epsilon=4 rounds=3"])
def model(request, payments, tmp_path_factory):
    folder = tmp_path_factory.mktemp("drift")
    payments[:8000].to_csv(folder / "rows.csv", index=False)
    paths = f"data.path={folder / 'rows.csv'}", f"output={folder / 'run'}"
    return fl_app.load(fl_app.train(*paths, "data.label=fraud", *request.param.split()))


@pytest.fixture
def moved(model, caplog):
    def moved(rows):
        caplog.clear()
        with caplog.at_level(logging.WARNING, "fl_app"):
            model.predict(rows)
        told = [message for message in caplog.messages if message.startswith("Drift")]
        return re.findall(r'"(\w+)" \(|(scores) \(', " ".join(told))

    return lambda rows: ["".join(found) for found in moved(rows)]


def test_the_index_is_the_textbooks():
    before, now = np.array([0.5, 0.3, 0.2]), np.array([0.3, 0.3, 0.4])
    expected = 0.2 * np.log(5 / 3) + 0.2 * np.log(2)
    assert stability_index(1e7 * before, 1e6 * now) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("rows", [60, 300, 8000])
def test_fresh_rows_have_not_moved(moved, payments, rows):
    for start in range(8000, min(16_000, 8000 + 10 * rows), rows):
        assert moved(payments[start : start + rows]) == []


def test_cents_and_blanks_are_named(moved, payments):
    fresh = payments[8000:9000]
    columns = [
        name for name in moved(fresh.assign(amount=fresh["amount"] * 100)) if name != "scores"
    ]
    assert columns == ["amount"]
    blank = np.arange(len(fresh)) % 10 < 3
    assert moved(fresh.assign(amount=fresh["amount"].mask(blank)))[0] == "amount"
    assert moved(fresh.assign(channel="web"))[0] == "channel"


@pytest.mark.parametrize("dp", ["record", "client"])
def test_what_noise_hid_in_training_is_not_taken_for_a_change(cli, samples, dp):
    rows = samples / "payments.csv"
    roles = "data.label=fraud", "data.client=bank"
    cli("train", f"data.path={rows}", *roles, f"dp={dp}", "rounds=2", "output=run")
    printed = cli("predict", "run=run", f"input={rows}", "output=scored.csv")
    # The noise may hide the few blanks too, and rows that have one then get a note.
    assert printed.count("Warning") == printed.count("blank, unlike in training")


@pytest.mark.parametrize("seed", range(4))
def test_noise_on_few_rows_is_no_drift(payments, tmp_path, caplog, seed):
    rows = payments[600 * seed : 600 * (seed + 1)].drop(columns="bank")
    settings = "data.label=fraud", "dp=record", "num_clients=3", "rounds=2", f"output={tmp_path}"
    model = fl_app.load(fl_app.train(*settings, data=rows))
    model.predict(rows)
    assert "Drift" not in caplog.text
    model.predict(rows.assign(channel="by post"))
    assert '"channel" (' in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("setting", ["refit=false", "refit=true"])
def test_memorised_rows_have_not_moved_but_unknown_words_have(tmp_path, caplog, setting):
    random = np.random.default_rng(0)
    words = ["".join(letters) for letters in random.choice(list("abcdefghijklmnop"), (3000, 6))]
    labels = random.integers(2, size=2400)
    # The classes use slightly different words, so that a model learns much of its rows by heart.
    texts = [" ".join(random.choice(words[150 * label :][:2850], 40)) for label in labels]
    rows = pd.DataFrame({"label": labels, "text": texts})
    roles = "task=spam", "data.label=label", "data.text=text", "num_clients=2", "rounds=15"
    model = fl_app.load(fl_app.train(*roles, setting, f"output={tmp_path}", data=rows[:1200]))
    for some in rows[:1200], rows[1200:], rows:
        model.predict(some)
    assert "Drift" not in caplog.text
    model.predict(rows.assign(text="xyz zyx"))
    assert "the scores (" in caplog.text


def test_the_shared_model_is_not_held_to_the_scores_of_personal_ones(cli, samples):
    rows = samples / "payments.csv"
    roles = "data.label=fraud", "data.client=bank"
    cli("train", f"data.path={rows}", *roles, "strategy=fedper", "output=run")
    assert "Drift" not in cli("predict", "run=run", f"input={rows}", "output=scored.csv")
