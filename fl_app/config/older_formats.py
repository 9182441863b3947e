"""How what earlier releases stored is read today.

Release 0.1.0 wrote format 1 and release 0.2.0 format 2. The functions here take plain values as
they were stored, and give those that today's code would have stored.
"""

import math
from typing import Annotated, Any

import numpy as np
from pydantic import AfterValidator, BaseModel

Stored = dict[str, Any]
NamedArrays = dict[str, np.ndarray]

# The classes that stored runs and models name, and where each is now.
_MOVED_CLASSES = {
    "fl_app.tasks.fraud.Fraud": "fl_app.jobs.payments.payment_task.Fraud",
    "fl_app.tasks.spam.Spam": "fl_app.jobs.text.text_task.Spam",
    "fl_app.tasks.journey.Journey": "fl_app.jobs.journeys.journey_task.Journey",
    "fl_app.learners.linear.learner.LinearLearner": "fl_app.learners.linear.logistic.LinearLearner",
    "fl_app.learners.linear.model.Linear": "fl_app.learners.linear.linear_model.Linear",
    "fl_app.learners.linear.model.PretrainedHead": (
        "fl_app.learners.linear.linear_model.PretrainedHead"
    ),
    "fl_app.learners.network.learner.NetworkLearner": (
        "fl_app.learners.network.network_learner.NetworkLearner"
    ),
    "fl_app.learners.trees.learner.TreeLearner": "fl_app.learners.trees.boosting.TreeLearner",
    "fl_app.learners.trees.model.BoostedTrees": "fl_app.learners.trees.tree_model.BoostedTrees",
}
# What a site's fingerprint of its data covered in format 1.
_READING_OF_FORMAT_1 = {
    *("header", "encoding", "delimiter", "quoted", "decimal", "dayfirst", "sheet", "path", "size"),
    *("label", "positive", "classes", "text", "case", "activity", "order", "attributes", "client"),
    *("time", "group", "columns", "drop", "categories"),
}


def _present_name(stored: str) -> str:
    return _MOVED_CLASSES.get(stored, stored)


ClassName = Annotated[str, AfterValidator(_present_name)]


def reads_cells_by_look(model_format: int) -> bool:
    """Whether a model is from before columns had contracts.

    It stored no conventions, so new rows may show them. It may know `02` or `n/a` as a word even
    among numbers, and it took every spelling of yes, and of no, for the same.
    """
    return model_format == 1


def fingerprinted_reading(data: BaseModel, record_format: int) -> str:
    """The `data` settings as they enter the fingerprint in a site's record of a run."""
    if record_format == 1:
        return data.model_dump_json(include=_READING_OF_FORMAT_1)
    return data.model_dump_json(exclude_defaults=True)  # so that a later release may add settings


def upgraded_dp(stored: Stored) -> Stored:
    """A run's `dp` settings. Format 2 kept at most `max_rows` of an entity's rows."""
    return {key: value for key, value in stored.items() if key != "max_rows"}


def upgraded_checkpoint(header: Stored, arrays: NamedArrays) -> tuple[Stored, NamedArrays]:
    """A checkpoint's header and arrays. Format 1 held a network, and counted no traffic."""
    if header["format"] > 1:
        return header, arrays
    agreement, history, best = header["terms"], header["history"], header["best"]
    noise = agreement["noise"]
    if noise and noise["steps"]:
        # Each of its rounds of DP-SGD also released a noised number of rows.
        multiplier = 10 * noise["multiplier"] / (noise["rate"] * math.sqrt(noise["steps"]))
        agreement["spent"].append((multiplier, 1.0, len(history)))
    elif noise:
        noise["steps"] = 1
    received = arrays["weights"].nbytes * len(history)
    header = {
        "agreement": agreement,
        "history": history,
        "best": best and {"round": best["round"], "metrics": best["figures"]},
        "traffic": (received, 2 * received),
    }
    return header, {
        "state/weights": arrays["weights"],
        "state/strategy/moments": arrays["moments"],
        "best/weights": arrays["best"],
    }


def upgraded_approvals(stored: Stored) -> Stored:
    """A site's approvals.json. Format 2 pinned a roster, and knew no contract."""
    if stored.get("format") != 2:
        return stored
    return {"terms": {"peers": stored["peers"]}}
