"""Exported models of generated texts."""

import unicodedata

import numpy as np
import pandas as pd
import pytest

WORDS = [
    *("free", "FREE!!", "frее", "fr\u200bee", "ＦＲＥＥ", "𝐟𝐫𝐞𝐞", "win", "£1,000", "0800-123", "a"),
    *(
        "don’t…",
        "Straße",
        "café",
        "cafe\u0301",
        "ΟΔΟΣ",
        "привет",
        "免费领取",
        "こんにちは",
        "ﷺ",
        "𠀋",
    ),
    *("สวัสดี๑๒", "नमस्ते", "مرحبا٣", "안녕", "👍🏽", "❤️", "\n", "\t\t", "\xa0", "x" * 70, "\0"),
]
RARE = ["cafe\u0301", "ﷺ", "𠀋", "\0"]  # the graph cannot read these


def texts(rng, rows):
    chances = np.array([0.02 if word in RARE else 1 for word in WORDS])
    words = np.array(WORDS, object)

    def text():
        chosen = rng.choice(words, int(2 ** rng.uniform(-1, 7)), p=chances / chances.sum())
        return "".join(word + rng.choice([" ", " ", ""]) for word in chosen)

    return np.array([text() for _ in range(rows)], object)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("classes", "columns", "settings"),
    [(2, "text", ""), (3, "subject,text", ""), (2, "text", "dp=record dp.epsilon=50")],
)
def test_the_graph_scores_as_predict_does(exported, agrees, classes, columns, settings):
    rng = np.random.default_rng(classes)
    names = columns.split(",")
    frame = pd.DataFrame({name: texts(rng, 600) for name in names})
    frame["y"] = frame["text"].str.count("free|免|สวั") % classes
    roles = "task=spam", "data.label=y", f"data.text={columns}", "num_clients=2", "rounds=15"
    graph = exported(frame, *roles, *settings.split())

    feed = {name: texts(rng, 500) for name in names}
    feed["text"][:5] = "", " ", "#NAME?", "free " * 80, "free " * 80 + "a"  # at the length limit
    unsure = agrees(graph, feed, graph.predictor.predict(pd.DataFrame(feed)))
    joined = pd.DataFrame(feed).sum(axis=1)
    assert not unsure[~joined.str.contains("|".join([*RARE, "#NAME"]))].any()
    for row in range(3):  # alone, a text may have no word at all
        alone = graph.run({name: cells[row : row + 1] for name, cells in feed.items()})
        assert alone["probabilities"][0] == pytest.approx(graph.run(feed)["probabilities"][row])

    apart = {name: np.array(["cafe\u0301 free"], object) for name in names}
    whole = {name: np.array([unicodedata.normalize("NFKC", apart[name][0])]) for name in names}
    assert graph.run(apart)["unsure"] and not graph.run(whole)["unsure"]


def test_a_text_with_columns_beside_it(exported, agrees):
    rng = np.random.default_rng(0)
    feed = {
        "text": texts(rng, 600),
        "links": np.where(rng.random(600) < 0.1, np.nan, rng.poisson(3, 600)),
        "sender": rng.choice(["known", "new", ""], 600).astype(object),
    }
    frame = pd.DataFrame(feed)
    labels = ((frame["links"] > 3) | (frame["sender"] == "new")).astype(int)
    roles = "task=spam", "data.label=y", "data.text=text", "data.columns=links,sender"
    graph = exported(frame.assign(y=labels), *roles, "num_clients=2", "rounds=15")
    assert agrees(graph, feed, graph.predictor.predict(frame)).mean() < 0.1
