import numpy as np
import pytest
import torch
from torch import nn

from fl_app.config.settings import Client
from fl_app.learners.network.optimizers import FlatOptimizer, with_scheduled_rate
from fl_app.learners.network.weights import Layout


def tied_frozen_and_buffered():
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Linear(2, 2, bias=False))
    model[2].weight = model[0].weight
    model[0].bias.requires_grad_(False)
    return model


def test_trainable_parameters_come_first_and_tied_ones_once():
    model = tied_frozen_and_buffered()
    assert Layout(model).size == 8 + 2 + 2 + 1
    layout = Layout(model, with_frozen=True)
    assert (layout.trainable, layout.size) == (4 + 2 + 2, 8 + 2 + 2 + 2 + 1)
    layout.load(model, 1.0 * (np.arange(layout.size) < layout.trainable))
    for tensor in model.state_dict(keep_vars=True).values():
        assert (tensor == tensor.requires_grad).all()


def test_weights_survive_a_round_trip_and_integers_are_rounded():
    model = tied_frozen_and_buffered()
    layout = Layout(model)
    weights = np.arange(layout.size, dtype=np.float32) + 0.75
    layout.load(model, weights)
    assert model[1].num_batches_tracked.dtype == torch.int64
    weights[-1] += 0.25
    np.testing.assert_array_equal(layout.flatten(model), weights, strict=True)


@pytest.mark.parametrize("name", ["SGD", "Adam", "RMSprop"])
def test_flat_optimizer_steps_a_vector_as_torch_optim_does(name):
    random = np.random.default_rng(0)
    weights = random.normal(size=37).astype(np.float32)
    expected = torch.tensor(weights, requires_grad=True)
    client = Client(epochs=1, batch_size=1, lr=0.05, optimizer=name.lower(), clip=None)
    ours, theirs = FlatOptimizer(weights, client), getattr(torch.optim, name)([expected], lr=0.05)
    for gradient in random.normal(size=(20, 37)):
        ours.step(gradient)
        expected.grad = torch.tensor(gradient, dtype=torch.float32)
        theirs.step()
    np.testing.assert_allclose(weights, expected.detach(), atol=1e-5)


@pytest.mark.parametrize(
    ("schedule", "scheduler"),
    [
        ("cosine", lambda sgd: torch.optim.lr_scheduler.CosineAnnealingLR(sgd, 8)),
        ("linear", lambda sgd: torch.optim.lr_scheduler.LinearLR(sgd, 1, 0, total_iters=8)),
    ],
)
def test_the_rate_follows_torchs_scheduler_from_round_to_round(schedule, scheduler):
    client = Client(epochs=1, batch_size=1, lr=0.3, optimizer="sgd", clip=None, schedule=schedule)
    sgd = torch.optim.SGD([torch.zeros(1)], lr=0.3)
    theirs = scheduler(sgd)
    for number in range(1, 9):
        assert with_scheduled_rate(client, number, 8).lr == pytest.approx(theirs.get_last_lr()[0])
        sgd.step()
        theirs.step()
