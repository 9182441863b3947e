"""How what earlier releases stored is read today."""

from typing import Annotated

from pydantic import AfterValidator

# The classes that stored runs and models name, and where each is now.
_MOVED = {
    "fl_app.tasks.fraud.Fraud": "fl_app.jobs.table.table_task.Fraud",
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
    return _MOVED.get(stored, stored)


ClassName = Annotated[str, AfterValidator(_present_name)]
