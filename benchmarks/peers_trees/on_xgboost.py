"""Flower's FedXgbBagging: in each round every client adds one tree, grown on its own rows.

Five clients and 27 rounds make 135 trees, as many as fl-app grows at most. The best round on the
validation rows is tested.
"""

from functools import cache

import numpy as np
import pandas as pd
import xgboost
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedXgbBagging
from sklearn.metrics import roc_auc_score

ROUNDS = 27
# The rate and the depth are those of Flower's quickstart.
PARAMETERS = {"objective": "binary:logistic", "eta": 0.1, "max_depth": 8, "nthread": 1}

client = ClientApp()
server = ServerApp()


@cache
def rows(table: str, split: str, owner: int | None = None) -> xgboost.DMatrix:
    """Once for each of Ray's workers, not for each message."""
    frame = pd.read_parquet(table)
    features = pd.get_dummies(frame.drop(columns=["label", "client", "split"]))
    chosen = frame["split"] == split
    if owner is not None:
        chosen &= frame["client"] == owner
    return xgboost.DMatrix(features[chosen].to_numpy(float), frame["label"][chosen])


def booster_of(arrays: ArrayRecord) -> xgboost.Booster | None:
    saved = bytearray(arrays["0"].numpy())
    return xgboost.Booster(PARAMETERS, model_file=saved) if saved else None


@client.train()
def train(message: Message, context: Context) -> Message:
    own = rows(context.run_config["table"], "train", context.node_config["partition-id"])
    booster = xgboost.train(PARAMETERS, own, 1, xgb_model=booster_of(message.content["arrays"]))
    newest = booster[booster.num_boosted_rounds() - 1]
    arrays = ArrayRecord([np.frombuffer(newest.save_raw("json"), np.uint8)])
    metrics = MetricRecord({"num-examples": own.num_row()})
    return Message(RecordDict({"arrays": arrays, "metrics": metrics}), reply_to=message)


@server.main()
def main(grid: Grid, context: Context) -> None:
    def auc(booster: xgboost.Booster, split: str) -> float:
        scored = rows(context.run_config["table"], split)
        return roc_auc_score(scored.get_label(), booster.predict(scored))

    boosters = []
    FedXgbBagging(fraction_evaluate=0.0, min_train_nodes=5, min_available_nodes=5).start(
        grid,
        ArrayRecord([np.zeros(0, np.uint8)]),
        num_rounds=ROUNDS,
        evaluate_fn=lambda round_, arrays: boosters.append(booster_of(arrays)),
    )
    best = max(boosters[1:], key=lambda booster: auc(booster, "validation"))
    print("rounds", ROUNDS, "test score", auc(best, "test"))
