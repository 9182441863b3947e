import csv

import numpy as np
import pandas as pd
import pytest

import fl_app
from fl_app.jobs.text.disguises import Undisguiser, counting_undisguiser
from fl_app.jobs.text.vocabulary import fold
from fl_app.tasks.encoders.encoder import Schema

CYRILLIC = str.maketrans("aceopxyijsABCEHIKMOPTX", "асеорхуіјѕАВСЕНІКМОРТХ")
GREEK = str.maketrans("aiopuvABEHIKMNOPTXYZ", "αιορυνΑΒΕΗΙΚΜΝΟΡΤΧΥΖ")
DISGUISES = [
    "\u200b".join,
    lambda text: text.translate(CYRILLIC),
    lambda text: text.translate(GREEK),
    lambda text: "\xad\u2060".join(text.translate(CYRILLIC)),
    lambda text: "\ufe0f\U000e0041".join(text),
]


def read(text):
    return fold(counting_undisguiser()(text))


def trained(tmp_path, frame, *settings):
    roles = "task=spam", "data.label=label", "data.text=text", f"output={tmp_path / 'run'}"
    return fl_app.load(fl_app.train(*roles, *settings, data=frame).folder)


@pytest.mark.parametrize("settings", ["model=linear", "dp=record", "model=gru"])
def test_a_disguised_text_scores_as_the_plain_one(tmp_path, samples, settings):
    frame = pd.read_csv(samples / "messages.tsv", sep="\t")
    model = trained(tmp_path, frame, settings, "rounds=2")
    plain = ["Claim YOUR prize Now, Voilà", *frame["text"][:5]]
    expected = model.predict(plain)["p_spam"]
    assert expected.nunique() > 3
    for disguise in DISGUISES:
        assert model.predict(list(map(disguise, plain)))["p_spam"].equals(expected)


def test_reasons_quote_a_disguised_word_as_it_was_written(tmp_path, samples):
    model = trained(tmp_path, pd.read_csv(samples / "messages.tsv", sep="\t"), "rounds=3")
    words = ["claim", "your", "prize"]
    disguised = list(map(DISGUISES[3], words))
    plain, found = (model.contributions([" ".join(text)]) for text in (words, disguised))
    np.testing.assert_allclose(found[disguised], plain[words])


@pytest.mark.parametrize(
    ("alphabet", "merged"),
    [
        ("абвгдеёжзийклмнопрстуфхцчшщъыьэюя", 1),
        ("αβγδεζηθικλμνξοπρστυφχψωάέήίόύώ", 1),
        ("ابپتثجچحخدذرزژسشصضطظعغفقکگلمنوهی", 0),
        ("🙂🙁❤👍💰⭕❌", 0),
    ],
)
def test_the_letters_of_other_scripts_stay_apart(alphabet, merged):
    assert len(set(map(read, alphabet))) == len(alphabet) - merged


def test_a_russian_word_is_one_word_in_any_case_and_with_latin_letters():
    assert (
        len(set(map(read, ["выигрыш всё", "ВЫИГРЫШ ВСЁ", "Bыигpыш вcë", "выигрыш все\u0308"]))) == 1
    )


def test_a_model_without_a_table_reads_texts_as_they_stand():
    text = DISGUISES[3]("prize")
    assert Undisguiser.of(Schema(columns=(), classes=("a", "b"), encoder={}))(text) == text


@pytest.mark.slow
@pytest.mark.parametrize("settings", ["dp=none", "dp=record"])
def test_disguised_sms_spam_is_caught_as_often_as_plain(tmp_path, real_data, settings):
    options = {"sep": "\t", "names": ["label", "text"], "quoting": csv.QUOTE_NONE}
    sms = pd.read_csv(real_data / "SMSSpamCollection", **options).drop_duplicates("text")
    model = trained(tmp_path, sms[1400:], settings)
    spam = sms[:1400].query("label == 'spam'")["text"]
    plain, *disguised = (
        (model.predict(spam.map(disguise))["prediction"] == "spam").sum()
        for disguise in (str, *DISGUISES)
    )
    assert plain > 0.7 * len(spam) and min(disguised) >= 0.98 * plain
