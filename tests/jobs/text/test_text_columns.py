"""A text with further columns. The messages are generated."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

import fl_app
from fl_app.errors import UserError
from fl_app.inference.endpoint.service import Service
from fl_app.inference.predictor import Predictor
from fl_app.inference.scorer import BadRow

JOINT = "task=spam", "data.text=text", "data.columns=country,links"


def messages(count, seed):
    """Spam makes an offer, and also comes from abroad or has many links."""
    random = np.random.default_rng(seed)
    filler = ["".join(random.choice(list("abdegiklmnorstu"), 5)) for _ in range(300)]
    offers = random.random(count) < 0.5
    texts = [
        " ".join([*random.choice(filler, 6), random.choice(["offer", "deal"]) if offer else "hi"])
        for offer in offers
    ]
    country, links = random.choice(["DE", "FR", "XX"], count), random.poisson(1.5, count)
    is_spam = offers & ((country == "XX") | (links > 3))
    labels = np.where(is_spam ^ (random.random(count) < 0.01), "spam", "ham")
    return pd.DataFrame({"text": texts, "country": country, "links": links, "label": labels})


TRAINING, FRESH = messages(4000, 0), messages(1000, 1)


def trained(folder, *settings):
    return fl_app.train(
        "data.label=label", "num_clients=3", *settings, f"output={folder}", data=TRAINING
    )


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return trained(tmp_path_factory.mktemp("joint") / "run", *JOINT)


@pytest.mark.slow
@pytest.mark.parametrize("dp", ["dp=none", "dp=record"])
def test_the_joint_model_beats_the_text_and_the_columns_alone(tmp_path, dp):
    def auc(name, *settings):
        scores = fl_app.load(trained(tmp_path / name, dp, *settings).folder).predict(FRESH)
        return roc_auc_score(FRESH["label"], scores["p_spam"])

    text, columns = auc("a", *JOINT[:2]), auc("b", "task=fraud", JOINT[2])
    joint = auc("c", *JOINT)
    print(f"{dp}: text {text:.3f}, columns {columns:.3f}, both {joint:.3f}")
    assert joint > max(text, columns) + 0.08


def test_reasons_name_words_and_columns_and_add_up(run):
    model = fl_app.load(run.folder)
    row = {"text": "an offer links", "country": "XX", "links": 1}
    result, parts = model.predict(row, explain=2).iloc[0], model.contributions(row).iloc[0]
    reasons = {result[f"reason_{rank}"].rpartition(" (")[0] for rank in (1, 2)}
    assert reasons == {'"offer"', "country = XX"}
    assert {"links", "(links)"} < set(parts.index)
    assert parts.sum() == pytest.approx(np.log(result["p_spam"] / result["p_ham"]), abs=1e-4)


def test_the_columns_have_contracts_and_drift(run, caplog):
    model = fl_app.load(run.folder)
    model.predict(FRESH)
    assert '"links"' not in caplog.text
    model.predict(FRESH.assign(links=FRESH["links"] + 20))
    assert '"links"' in caplog.text
    misfit = model.predict({"text": "hi", "country": "DE", "links": "many"})
    assert 'links: "many" is not a number' in misfit["problem"][0]
    with pytest.raises(UserError, match='no column "country"'):
        model.predict(["only a text"])


def test_a_later_run_inherits_the_columns(run, tmp_path):
    new_words = messages(1500, 3)
    settings = f"init={run.folder}", "rounds=1", f"output={tmp_path / 'later'}"
    model = fl_app.load(fl_app.train(*settings, data=new_words).folder)
    assert model.model.spec.agreed.columns == ("country", "links")
    assert roc_auc_score(FRESH["label"], model.predict(FRESH)["p_spam"]) > 0.95


def test_the_endpoint_takes_the_text_and_the_columns(run):
    service, row = (
        Service(run.folder, (), {}, None),
        {"text": "a deal", "country": "XX", "links": 1},
    )
    expected = fl_app.load(run.folder).predict(row)["p_spam"][0]
    assert service.predict([row], 0)[0]["p_spam"] == pytest.approx(expected)
    with pytest.raises(BadRow, match="links"):
        service.predict([{"text": "a deal", "country": "XX"}], 0)


def test_a_model_that_reads_only_the_text_says_so(tmp_path):
    with pytest.raises(UserError, match="model=linear"):
        trained(tmp_path / "run", *JOINT, "model=gru")


@pytest.mark.slow
def test_sites_train_on_text_and_columns_under_dp(federate, recorder, banks, tmp_path):
    for number, site in enumerate(banks):
        TRAINING[number::3].to_csv(tmp_path / f"{number}.csv", index=False)
        site.update({"data.path": str(tmp_path / f"{number}.csv"), "data.label": "label"})
    outcome = federate(*JOINT, "runtime=deployment", "rounds=10", grid=recorder(3, banks))
    assert outcome.settings.dp.on
    scores = Predictor(outcome.model).predict(FRESH)["p_spam"]
    assert roc_auc_score(FRESH["label"], scores) > 0.9
