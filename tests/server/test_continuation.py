"""`init=` on rows with words or categories that the earlier run never saw. All are generated."""

import numpy as np
import pandas as pd
import pytest

import fl_app

CANNOT = "this model cannot take them up"
TEXTS = "task=spam", "data.label=label", "data.text=text"


def messages(letters, rows=400):
    """In a language of these letters, where spam and ham each have words of their own."""
    random = np.random.default_rng(len(letters))
    words = ["".join(random.choice(list(letters), 5)) for _ in range(120)]
    is_spam = random.random(rows) < 0.3
    texts = [" ".join(random.choice(words[40 * spam :][:80], 8)) for spam in is_spam]
    return pd.DataFrame({"label": np.where(is_spam, "spam", "ham"), "text": texts})


@pytest.fixture
def languages(cli):
    latin, georgian = messages("abcdefghijklm"), messages("აბგდევზთიკლმნოპ", rows=700)
    latin.to_csv("latin.csv", index=False)
    georgian[:400].to_csv("georgian.csv", index=False)
    return latin, georgian[400:]


def accuracy(run, frame):
    return (fl_app.load(run).predict(frame)["prediction"] == frame["label"]).mean()


def test_the_linear_model_learns_a_new_language_and_keeps_the_old(cli, languages):
    latin, unseen = languages
    cli("train", *TEXTS, "data.path=latin.csv", "output=first")
    cli("train", *TEXTS, "data.path=georgian.csv", "output=fresh")
    assert CANNOT not in cli("train", "data.path=georgian.csv", "init=first", "output=next")
    assert accuracy("next", unseen) >= accuracy("fresh", unseen) - 0.01 > 0.9
    assert accuracy("next", latin) > 0.95


def test_a_network_says_that_it_cannot(cli, languages):
    cli("train", *TEXTS, "data.path=latin.csv", "model=gru", "rounds=1", "output=first")
    again = "train", "init=first", "rounds=1"
    assert CANNOT in " ".join(cli(*again, "data.path=georgian.csv").split())
    assert CANNOT not in " ".join(cli(*again, "data.path=latin.csv").split())


def test_many_small_new_categories_are_told(cli):
    random = np.random.default_rng(0)
    for name in "north", "south":
        towns = random.integers(200, size=4000)
        frame = pd.DataFrame({"town": [f"{name} {town}" for town in towns], "y": towns % 2})
        frame.assign(x=random.normal(size=4000)).to_csv(f"{name}.csv", index=False)
    cli("train", "data.path=north.csv", "data.label=y", "rounds=1", "output=first")
    assert CANNOT in " ".join(cli("train", "data.path=south.csv", "init=first", "rounds=1").split())
