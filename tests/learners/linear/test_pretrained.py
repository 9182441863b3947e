"""A head on a frozen sentence encoder. These tests download all-MiniLM-L6-v2."""

import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.special import expit

import fl_app
from fl_app.errors import UserError
from fl_app.jobs.text import sentences

pytestmark = pytest.mark.slow
NAME = "sentence-transformers/all-MiniLM-L6-v2"
RUN = "task=spam", "model=pretrained", "data.path=texts.csv", "data.label=topic"


@pytest.fixture(scope="module")
def encoder():
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(NAME)


@pytest.fixture(autouse=True)
def texts(tmp_path, monkeypatch):
    """Sixty sentences on two topics, and an empty cache."""
    monkeypatch.setattr(sentences, "cache_folder", lambda: tmp_path / "cache")
    topics = {"animal": "dog cat horse cow sheep goat", "vehicle": "car bus train tram van bike"}
    openings = "I saw a", "There is a", "We like the", "Look at this", "Where is my"
    rows = [
        {"text": f"{opening} {word}", "topic": topic}
        for topic, words in topics.items()
        for word in words.split()
        for opening in openings
    ]
    pd.DataFrame(rows).to_csv(tmp_path / "texts.csv", index=False)


def pinned(run):
    return json.loads(Path(run, "model", "schema.json").read_text())["agreed"]["encoder"]


def test_the_head_alone_is_saved_and_knows_words_that_it_never_saw(cli, encoder):
    cli("train", *RUN, "data.positive=vehicle", "secure_sum=true", "output=run")
    assert re.fullmatch("[0-9a-f]{40}", pinned("run")["revision"])
    assert Path("run/model/weights.safetensors").stat().st_size < 2000

    new = ["A rabbit ran by", "A truck drove by"]
    predictor = fl_app.load("run")
    found = predictor.predict(new)
    assert found["prediction"].tolist() == ["animal", "vehicle"]
    weights = predictor.model.weights
    expected = expit(encoder.encode(new) @ weights[:-1] + weights[-1])
    assert found["p_vehicle"].to_numpy() == pytest.approx(expected, abs=1e-4)


def test_a_training_text_is_encoded_once_and_a_new_one_is_not_kept(cli, tmp_path, monkeypatch):
    embed, embedded = sentences.SentenceEncoder._embed, []

    def counted(self, texts, revision):
        embedded.extend(texts)
        return embed(self, texts, revision)

    monkeypatch.setattr(sentences.SentenceEncoder, "_embed", counted)
    cli("train", *RUN, "output=first")
    cli("train", *RUN, "seed=1", "dp=record", "dp.epsilon=4", "output=second")
    assert sorted(filter(None, embedded)) == sorted(pd.read_csv("texts.csv")["text"])

    cache = tmp_path / "cache" / "embeddings" / "cache.sqlite"
    before = cache.read_bytes()
    fl_app.load("first").predict(["something new"])
    assert cache.read_bytes() == before and b"horse" not in before
    assert cache.parent.stat().st_mode & 0o077 == 0


def test_an_encoder_in_a_folder_is_pinned_by_its_files(cli, encoder, tmp_path, monkeypatch):
    encoder.save("my encoder")
    cli("train", *RUN, "model.encoder=my encoder", "output=by-folder")
    cli("train", *RUN, "output=by-name")
    monkeypatch.chdir("by-name")
    runs = tmp_path / "by-folder", tmp_path / "by-name"
    by_folder, by_name = (fl_app.load(run).predict(["a pig"])["p_animal"] for run in runs)
    assert np.allclose(by_folder, by_name, atol=1e-4)

    (tmp_path / "my encoder" / "README.md").write_text("changed")
    with pytest.raises(UserError, match="not those of the run's encoder"):
        fl_app.load(runs[0]).predict(["a pig"])


@pytest.mark.parametrize("name", ["no/such/folder", "empty"])
def test_what_is_no_encoder_gets_a_sentence(cli, name):
    Path("empty").mkdir()
    assert "Cannot load model.encoder" in cli("train", *RUN, f"model.encoder={name}", fails=True)


def test_no_module_of_an_encoder_falls_back_on_a_pickle(cli, encoder):
    from sentence_transformers import SentenceTransformer, models

    dense = models.Dense(384, 8)
    SentenceTransformer(modules=[*encoder, dense]).save("pickled")
    (weights,) = Path("pickled").glob("*Dense/model.safetensors")
    weights.unlink()
    torch.save(dense.state_dict(), weights.with_name("pytorch_model.bin"))
    assert "safetensors format" in cli("train", *RUN, "model.encoder=pickled", fails=True)


def test_the_server_cannot_pick_a_site_s_revision_of_the_encoder(
    federate, recorder, banks, tmp_path, monkeypatch
):
    older = "1" * 40
    monkeypatch.setattr(sentences, "_pin", lambda name, revision: revision or "2" * 40)
    monkeypatch.setattr(
        sentences.SentenceEncoder,
        "_embed",
        lambda _, texts, revision: np.ones((len(texts), 4), "f"),
    )
    own = {"data.path": str(tmp_path / "texts.csv"), "data.label": "topic"}
    sites = [bank | own for bank in banks]
    run = *RUN[:2], "runtime=deployment", "num_nodes=3", "rounds=1", f"model.revision='{older}'"
    with pytest.raises(UserError, match=f"alder refuses: .* trust the pretrained model .*@{older}"):
        federate(*run, grid=recorder(3, sites))
    federate(*run, grid=recorder(3, [site | {"trust": f"{NAME}@{older}"} for site in sites]))
