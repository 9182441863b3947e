"""LightGBM on the pooled rows of a table, with its defaults. Prints the test AUC.

It may grow as many trees as fl-app has rounds, and stops with the same patience.
"""

import sys

import lightgbm
import pandas as pd
from sklearn.metrics import roc_auc_score


def main(table: str) -> None:
    frame = pd.read_parquet(table).drop(columns="client")
    frame = frame.astype(dict.fromkeys(frame.select_dtypes("str"), "category"))
    splits, labels = frame.pop("split"), frame.pop("label")
    train, validation, test = (splits == name for name in ("train", "validation", "test"))
    training = lightgbm.Dataset(frame[train], labels[train])
    booster = lightgbm.train(
        {"objective": "binary", "early_stopping_rounds": 20, "verbose": -1},
        training,
        num_boost_round=135,
        valid_sets=[training.create_valid(frame[validation], labels[validation])],
    )
    print("test AUC", roc_auc_score(labels[test], booster.predict(frame[test])))


if __name__ == "__main__":
    main(sys.argv[1])
