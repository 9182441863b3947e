"""scikit-learn's pipeline on pooled texts, with the n-grams and the penalty of `model=linear`."""

import json
import sys

import pandas as pd
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import accuracy_score, roc_auc_score
from sklearn.pipeline import FeatureUnion, Pipeline, make_pipeline
from sklearn.preprocessing import Normalizer


def pipeline() -> Pipeline:
    """Words, word pairs and character 3- to 5-grams, weighted by IDF, into logistic regression."""
    shared = {"binary": True, "min_df": 2, "norm": None}
    words = TfidfVectorizer(token_pattern=r"\w+|\S", ngram_range=(1, 2), **shared)
    characters = TfidfVectorizer(analyzer="char_wb", ngram_range=(3, 5), **shared)
    both = [("words", words), ("characters", characters)]
    features = FeatureUnion(both, transformer_weights={"characters": 0.5})
    return make_pipeline(features, Normalizer(), LogisticRegression(C=50))


def main(path: str) -> None:
    """Fit on the file's training rows, and print the metrics of its test rows."""
    frame = pd.read_parquet(path)
    train, test = (frame[frame["split"] == name] for name in ("train", "test"))
    scores = pipeline().fit(train["text"], train["label"]).decision_function(test["text"])
    auc = roc_auc_score(test["label"], scores)
    print(json.dumps({"auc": auc, "accuracy": accuracy_score(test["label"], scores > 0)}))


if __name__ == "__main__":
    main(sys.argv[1])
