"""A network's frozen weights stay where they are."""

import numpy as np
import pytest
import torch
from torch import nn

from fl_app.data.splits import Split
from fl_app.errors import UserError
from fl_app.learners.network import local_training
from fl_app.tasks.population import load_population

OWN = "task=fraud", "data.size=600", "rounds=3", "eval_every=9"


class RandomFeatures(nn.Sequential):
    def __init__(self, features, classes):
        frozen = nn.Linear(features, 500).requires_grad_(False)
        super().__init__(frozen, nn.BatchNorm1d(500, affine=False), nn.Linear(500, classes))


class Unseeded(RandomFeatures):
    def __init__(self, features, classes):
        super().__init__(features, classes)
        self[0].bias.copy_(torch.tensor(np.random.default_rng().normal(size=500)))


def train(federate, kind, *overrides, **options):
    return federate(*OWN, f"model._target_={__name__}.{kind}", *overrides, **options)


def received(outcome):
    return outcome.result["bytes_per_client"]["received_per_round"]


def check_nodes_had_the_saved_model(outcome):
    population = load_population(outcome.settings)
    rows = population.span(Split.TEST)
    examples = population.examples(outcome.model.spec.agreed)
    logits = outcome.model.module.eval()(torch.tensor(examples.inputs[rows]))
    loss = nn.functional.cross_entropy(logits, torch.tensor(examples.labels[rows]))
    assert outcome.result["test"]["loss"] == pytest.approx(loss.item(), rel=1e-4)


def test_they_do_not_travel(federate):
    outcome = train(federate, "RandomFeatures", "seed=3")
    assert received(outcome) == 4 * (501 * 2 + 2 * 500 + 1)
    check_nodes_had_the_saved_model(outcome)


def test_they_travel_if_the_seed_does_not_make_them(federate, tmp_path):
    first = train(federate, "RandomFeatures", f"output={tmp_path}")
    further = train(federate, "RandomFeatures", f"init={tmp_path}", "seed=1")
    assert torch.equal(further.model.module[0].weight, first.model.module[0].weight)
    check_nodes_had_the_saved_model(further)
    assert received(train(federate, "RandomFeatures", f"init={tmp_path}")) == received(first)

    unseeded = train(federate, "Unseeded")
    assert received(unseeded) == received(further) > 2 * received(first)
    check_nodes_had_the_saved_model(unseeded)


def test_a_node_with_other_frozen_weights_refuses(federate, monkeypatch):
    build = local_training.build_module
    monkeypatch.setattr(
        local_training, "build_module", lambda *arguments: build(*arguments[:3], 99)
    )
    with pytest.raises(UserError, match="other frozen weights"):
        train(federate, "RandomFeatures", "seed=5")
