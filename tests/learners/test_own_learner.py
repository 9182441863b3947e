"""A learner and a query from outside the package."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch
from sklearn.linear_model import Ridge

from fl_app.config.compose import compose
from fl_app.data.splits import Split
from fl_app.errors import UserError
from fl_app.learners.learner import Learner
from fl_app.protocol.query import Query
from fl_app.tasks.population import load_population


@dataclass(frozen=True, eq=False)
class NormalEquations(Query):
    """X'X and X'r, where r is what the coefficients (features + 1, classes) leave unexplained."""

    coefficients: np.ndarray

    def shapes(self, plan):
        width = len(self.coefficients)
        return {"gram": (width, width), "moments": self.coefficients.shape}

    def compute(self, shard):
        rows = shard.rows(Split.TRAIN)
        x = np.column_stack([shard.examples.inputs[rows], np.ones(len(rows))])
        y = np.eye(len(shard.plan.schema.classes))[shard.examples.labels[rows]]
        return {"gram": x.T @ x, "moments": x.T @ (y - x @ self.coefficients)}


class RidgeLearner(Learner):
    """Ridge regression on the classes' indicators. Each round goes half of the remaining way."""

    model_keys = ("coefficients",)

    def start(self, init):
        shape = self.task.features(self.schema) + 1, len(self.schema.classes)
        return {"coefficients": np.zeros(shape)}

    def round(self, state, sum, number):
        coefficients = state["coefficients"]
        totals = sum(NormalEquations(coefficients))
        curvature = totals["gram"] + np.eye(len(coefficients))
        step = np.linalg.solve(curvature, totals["moments"] - coefficients)
        return {"coefficients": coefficients + step / 2}

    def model(self, state):
        coefficients = torch.tensor(state["coefficients"])
        module = self.new_module()
        module.load_state_dict(
            {"output.weight": coefficients[:-1].T, "output.bias": coefficients[-1]}
        )
        return module


OWN = "task=fraud", "data.size=600", "model.hidden=0", f"model.learner={__name__}.RidgeLearner"


@pytest.mark.parametrize("secure", [False, True])
def test_it_resumes_from_its_checkpoint_to_scikit_learn_s_solution(federate, tmp_path, secure):
    federate(*OWN, f"secure_sum={secure}", "rounds=2", "eval_every=99", f"output={tmp_path}")
    outcome = federate(f"resume={tmp_path}", OWN[-1], "rounds=30")
    assert outcome.result["secure_sum"] == secure and outcome.result["rounds"] == 30

    population = load_population(compose(OWN))
    examples, rows = population.examples(outcome.model.spec.agreed), population.span(Split.TRAIN)
    x = np.column_stack([examples.inputs[rows], np.ones(len(rows))])
    expected = Ridge(fit_intercept=False).fit(x, np.eye(2)[examples.labels[rows]]).coef_
    output = outcome.model.module.output
    found = torch.column_stack([output.weight, output.bias]).detach().numpy()
    assert found == pytest.approx(expected, abs=1e-5)


def test_its_query_cannot_run_under_dp_as_it_declares_no_sensitivity(federate, recorder):
    grid = recorder(2)
    with pytest.raises(UserError, match="NormalEquations declares no sensitivity"):
        federate(*OWN, "dp=record", "dp.epsilon=4", grid=grid)
    replies = [heard.reply for heard in grid.of(NormalEquations)]
    assert replies and not any(reply.has_content() for reply in replies)
