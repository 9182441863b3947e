"""How what earlier releases stored is read today.

Release 0.1.0 wrote format 1 and release 0.2.0 format 2. The functions here take plain values as
they were stored, and give those that today's code would have stored.
"""

import math
from typing import Annotated, Any

import numpy as np
from pydantic import AfterValidator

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


def _present_name(stored: str) -> str:
    return _MOVED_CLASSES.get(stored, stored)


ClassName = Annotated[str, AfterValidator(_present_name)]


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
