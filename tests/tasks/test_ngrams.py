"""The n-gram encoder, against scikit-learn's vectoriser."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.preprocessing import normalize

from fl_app.config.settings import Data
from fl_app.errors import UserError
from fl_app.jobs.text import ngrams
from fl_app.jobs.text.ngrams import NgramEncoder
from fl_app.jobs.text.text_task import Spam
from fl_app.jobs.text.vocabulary import FIRST_WORD, UNKNOWN
from fl_app.learners.linear.linear_model import Linear
from fl_app.tasks.encoders.encoder import Schema

TASK = Spam(max_words=None, buckets=2**20, max_vocabulary=1)
ENCODER = NgramEncoder(2**22)
EMPTY = Schema(columns=(), classes=("ham", "spam"), encoder={})


def rows_of(*texts):
    return TASK.rows(pd.DataFrame({"text": pd.Series(texts, dtype=object)}), Data(text="text"), "")


def agreed(rows, min_count=1, schema=EMPTY):
    present, every_row = ENCODER.cells(rows, schema, 0)
    counts = [present.sum(axis=0), np.bincount(every_row)]
    return schema.but(encoder=ENCODER.agree(schema, 0, counts, min_count))


def encoded(*texts):
    return ENCODER.encode(rows_of(*texts), EMPTY)


def same(first, second):
    return (encoded(first) != encoded(second)).nnz == 0


@pytest.mark.parametrize("min_count", [1, 2])
def test_texts_are_as_alike_as_under_scikit_learn_s_tf_idf(min_count):
    rng = np.random.default_rng(0)
    words = ["".join(rng.choice(list("abcde"), rng.integers(1, 8))) for _ in range(40)]
    texts = [" ".join(rng.choice(words, rng.integers(1, 9))) for _ in range(50)]
    shared = {"binary": True, "norm": None, "min_df": min_count}
    by_word = TfidfVectorizer(token_pattern=r"\w+", ngram_range=(1, 2), **shared)
    by_character = TfidfVectorizer(analyzer="char_wb", ngram_range=(3, 5), **shared)
    parts = [by_word.fit_transform(texts), 0.5 * by_character.fit_transform(texts)]
    expected = normalize(sparse.hstack(parts))

    rows = rows_of(*texts)
    found = ENCODER.encode(rows, agreed(rows, min_count))
    assert found.shape == expected.shape
    # The schema rounds each IDF to a sixteenth.
    assert (found @ found.T).toarray() == pytest.approx((expected @ expected.T).toarray(), abs=0.01)


def test_spelling_that_means_the_same_is_encoded_alike():
    assert same("Call 0800 NOW", "call\t1234   ｎｏｗ\n")
    assert same("code ٤٥", "code 45")
    assert not same("call 0800 now", "call 08000 now")
    assert not same("not good", "good not")


def test_the_end_of_a_long_text_is_read():
    start = "so it goes on " * 2000
    assert not same(start + "well", start + "badly")


def test_scripts_without_spaces_share_features_by_character():
    first, second, other = encoded("今日免费领取", "免费", "明天开会").toarray()
    assert first @ second > 0.2 and first @ other == 0


@settings(max_examples=50, deadline=None)
@given(st.lists(st.text(max_size=30), min_size=1, max_size=5))
def test_a_row_depends_on_its_own_text_alone(texts):
    together = encoded(*texts)
    assert (together != sparse.vstack([encoded(text) for text in texts])).nnz == 0
    norms = (together**2).sum(axis=1)
    assert np.allclose(norms, np.diff(together.indptr) > 0, atol=1e-5)


def test_blocks_do_not_change_the_result(monkeypatch):
    texts = [f"message {'ab' * number}" for number in range(30)]
    whole = encoded(*texts)
    monkeypatch.setattr(ngrams, "_CHARACTERS_AT_ONCE", 50)
    assert (encoded(*texts) != whole).nnz == 0


def test_the_hashes_that_saved_models_rest_on_stay_the_same():
    features = [1511, 4062, 5636, 7108, 11090, 17013, 21899, 23871, 24120, 26386, 26713]
    assert encoded("Hi 5!").indices.tolist() == features


def test_an_ngram_counts_once_for_each_row():
    rows = rows_of("jo jo jo", "the cat", "the dog")
    schema = agreed(rows, min_count=2)
    assert ENCODER.encode(rows_of("jo"), schema).nnz == 0
    assert ENCODER.unseen(rows_of("jo the cat"), schema) == (2, 3)


def test_many_classes_get_the_commonest_features_only(monkeypatch):
    monkeypatch.setattr(ngrams, "_MAX_WEIGHTS", 8)
    rows = rows_of("a", "a other", "a third")
    schema = agreed(rows, schema=EMPTY.but(classes=tuple("wxyz")))
    assert ENCODER.features(schema) == ENCODER.encode(rows_of("a"), schema).nnz == 2


@pytest.mark.parametrize("named", ["subject,body", "[Subject, body]"])
def test_several_text_columns_are_read_as_one(named):
    frame = pd.DataFrame({"subject": ["Hello", None], "body": ["you won", "see you"], "y": [1, 0]})
    rows = TASK.rows(frame, Data(text=named), "")
    assert (ENCODER.encode(rows, EMPTY) != encoded("Hello you won", "see you")).nnz == 0
    with pytest.raises(UserError, match="same column"):
        TASK.roles(frame, Data(text="body,y", label="y"), "")


def test_a_column_s_own_name_may_hold_a_comma():
    frame = pd.DataFrame({"text, raw": ["hello"]})
    assert TASK.rows(frame, Data(text="text, raw"), "")["text"].tolist() == ["hello"]


def test_words_contributions_add_up_and_name_the_word_as_written():
    rows = rows_of("Hello, you WON! Straße 免费", "", "  won  won ")
    inputs = ENCODER.encode(rows, EMPTY)
    model = Linear(inputs.shape[1], classes=2).requires_grad_(False)
    model.weights.normal_(std=0.01)
    model.weights[encoded("won").indices] = 5
    values, bias = model.contributions(inputs, np.array([1, 1, 0]))
    by_word = ENCODER.word_contributions(rows, EMPTY, values)

    weights = model.weights.numpy()[:, 0]
    log_odds = (inputs @ weights[:-1] + weights[-1]) * [1, 1, -1]
    assert [sum(words.values()) for words in by_word] + bias == pytest.approx(log_odds, abs=1e-5)
    assert set(by_word[0]) == {"Hello", "you", "WON", "Straße", "免", "费"}
    assert max(by_word[0], key=by_word[0].get) == "WON"
    assert by_word[1] == {} and list(by_word[2]) == ["won"]


def test_the_gru_s_vocabulary_also_counts_a_word_once_for_each_row():
    task = Spam(max_words=8, buckets=2**20, max_vocabulary=100)
    [cells] = task.cells(rows_of("jo jo jo", "the cat", "the dog"), EMPTY, 0)
    schema = EMPTY.but(encoder=task.agree(EMPTY, 0, [np.bincount(cells[cells >= 0])], 2))
    assert task.encode(rows_of("jo the"), schema)[0, :2].tolist() == [UNKNOWN, FIRST_WORD]


@pytest.mark.parametrize(("words", "has_characters"), [(20, True), (1000, False)])
def test_a_vocabulary_of_long_texts_has_no_character_ngrams(words, has_characters):
    letters = np.random.default_rng(0).choice(list("abcdefghij"), (3, words, 5))
    rows = rows_of(*(" ".join(map("".join, text)) for text in letters))
    columns = ENCODER.vocabulary(agreed(rows)).columns
    assert (columns[len(columns) // 2 :] >= 0).any() == has_characters
