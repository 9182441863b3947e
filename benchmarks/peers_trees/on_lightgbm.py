"""LightGBM on the pooled rows of a table. Prints its best round and its test AUC or accuracy.

It has fl-app's leaves, rate and patience, and up to 100 rounds.
"""

import sys

import lightgbm
import pandas as pd
from sklearn.metrics import accuracy_score, roc_auc_score

SETTINGS = {"num_leaves": 128, "learning_rate": 0.2, "early_stopping_rounds": 20, "verbose": -1}


def main(table: str) -> None:
    frame = pd.read_parquet(table).drop(columns="client")
    frame = frame.astype(dict.fromkeys(frame.select_dtypes("str"), "category"))
    splits, labels = frame.pop("split"), frame.pop("label").astype("category").cat.codes
    train, validation, test = (splits == name for name in ("train", "validation", "test"))
    classes = int(labels.max()) + 1
    objective = {"objective": "binary"}
    if classes > 2:
        objective = {"objective": "multiclass", "num_class": classes}
    training = lightgbm.Dataset(frame[train], labels[train])
    booster = lightgbm.train(
        SETTINGS | objective,
        training,
        num_boost_round=100,
        valid_sets=[training.create_valid(frame[validation], labels[validation])],
    )
    probabilities = booster.predict(frame[test])
    if classes > 2:
        score = accuracy_score(labels[test], probabilities.argmax(axis=1))
    else:
        score = roc_auc_score(labels[test], probabilities)
    print("rounds", booster.best_iteration, "test score", score)


if __name__ == "__main__":
    main(sys.argv[1])
