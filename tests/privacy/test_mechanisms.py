import logging

import numpy as np
import pytest
import torch
from opacus import GradSampleModule
from opacus.accountants import PRVAccountant
from opacus.layers import DPGRU
from opacus.optimizers import DPOptimizer
from scipy import stats
from torch import nn

from fl_app.config.compose import compose
from fl_app.errors import UserError
from fl_app.learners.network.cohort import Cohort
from fl_app.learners.network.private_rounds import clipped_sum
from fl_app.learners.network.trainer import Trainer
from fl_app.privacy import accounting, noise
from fl_app.privacy import noise as clipping
from fl_app.tasks.models import MLP, TextGRU
from fl_app.tasks.rows import Examples

ROWS = 24


class OwnModel(MLP):
    """A user's class, which takes the trainer's other path."""


def example(kind):
    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    if kind is TextGRU:
        model = TextGRU(30, 3, hidden=5, dropout=0, embedding=4)
        inputs = rng.integers(1, 30, (ROWS, 6)) * (np.arange(6) < rng.integers(1, 7, (ROWS, 1)))
    else:
        model = kind(6, 3, hidden=5, dropout=0)
        inputs = (rng.normal(size=(ROWS, 6)) * rng.uniform(0, 4, (ROWS, 1))).astype(np.float32)
    return model, Examples(inputs, rng.integers(0, 3, ROWS))


def one_step(model, examples, bounds, clip):
    """The sum of the units' clipped gradients. Unit i owns rows bounds[i] to bounds[i + 1]."""
    trainer, sizes = Trainer(model), np.diff(bounds)
    weights = trainer.layout.flatten(model)
    units = Cohort(np.arange(len(sizes)), bounds[:-1], sizes, np.ones_like(sizes))
    chunks = trainer.gradients(weights, examples, units, seed=0, round=0)
    return clipped_sum(chunks, clip, len(weights))


def opacus_sum(model, examples):
    """A clipping norm that cuts half of the rows, and Opacus's sum of the clipped gradients."""
    names = [name for name, _ in model.named_parameters()]
    if isinstance(model, TextGRU):
        stacked = DPGRU(4, 5, batch_first=True)
        stacked.load_state_dict(model.gru.state_dict(), strict=False)
        model.gru = stacked
    parameters = [model.get_parameter(name) for name in names]
    logits = GradSampleModule(model, loss_reduction="sum")(torch.as_tensor(examples.inputs))
    nn.functional.cross_entropy(
        logits, torch.as_tensor(examples.labels), reduction="sum"
    ).backward()
    clip = torch.cat([p.grad_sample.flatten(1) for p in parameters], 1).norm(dim=1).median().item()
    DPOptimizer(
        torch.optim.SGD(parameters), noise_multiplier=0, max_grad_norm=clip, expected_batch_size=1
    ).clip_and_accumulate()
    return clip, torch.cat([p.summed_grad.flatten() for p in parameters]).numpy()


@pytest.mark.filterwarnings("ignore:Full backward hook")
@pytest.mark.parametrize("kind", [MLP, TextGRU, OwnModel])
def test_clipped_gradients_match_opacus(kind):
    clip, expected = opacus_sum(*example(kind))
    assert one_step(*example(kind), np.arange(ROWS + 1), clip) == pytest.approx(expected, abs=2e-5)


def test_a_case_is_clipped_as_a_whole():
    (model, examples), bounds, expected = example(MLP), np.array([0, 1, 4, 15, ROWS]), 0
    for rows in np.split(np.arange(ROWS), bounds[1:-1]):
        model.zero_grad()
        logits = model(torch.as_tensor(examples.inputs[rows]))
        nn.functional.cross_entropy(logits, torch.as_tensor(examples.labels[rows])).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        expected += torch.cat([p.grad.flatten() for p in model.parameters()]).numpy()
    assert one_step(model, examples, bounds, 0.5) == pytest.approx(expected, abs=2e-5)


@pytest.mark.parametrize("value", [1e6, 3e38, np.nan])
def test_a_wild_row_moves_the_sum_by_no_more_than_the_clipping_norm(value):
    model, examples = example(MLP)
    examples.inputs[-1] = value
    without, whole = (one_step(model, examples, np.arange(n + 1), 1) for n in (ROWS - 1, ROWS))
    assert np.linalg.norm(whole - without) <= 1 + 1e-4


@pytest.mark.secret_noise
def test_noise_is_normal_and_independent():
    drawn = noise.noised(np.full(200_001, 7.0), 2.5)
    assert stats.kstest(drawn, "norm", (7, 2.5)).pvalue > 1e-9
    cosines, sines = drawn[:100_000] - 7, drawn[100_001:] - 7
    assert abs(np.corrcoef(cosines**2, sines**2)[0, 1]) < 0.02


def test_sampling_is_poisson():
    sizes = [len(noise.poisson_sample(400, 0.1)) for _ in range(4000)]
    assert (np.mean(sizes), np.var(sizes)) == (pytest.approx(40, abs=0.6), pytest.approx(36, abs=5))


def test_a_unit_adds_a_norm_of_one_to_a_histogram():
    cells, units = (
        np.array([[0, 0, 2], [2, -1, -1], [1, 1, 1], [-1, -1, -1]]),
        np.array([5, 5, 8, 9]),
    )
    expected = np.array([1, 0, 2, 0]) / 5**0.5 + [0, 1, 0, 0]
    assert clipping.bounded_histogram(cells, units, 4) == pytest.approx(expected)
    assert not clipping.bounded_histogram(cells[:0], units[:0], 4).any()
    assert clipping.bounded_histogram(cells, units, 4, norm=3).tolist() == [1, 1, 2, 0]


def test_a_cell_beyond_the_histogram_ties_no_units_together():
    # Each row's second cell would fall into the histogram of the row a hundred further on.
    kinds = np.arange(400) % 2
    cells = np.column_stack([kinds, 100 * 2 + kinds])
    whole = clipping.bounded_histogram(cells, np.arange(400), 2)
    less = clipping.bounded_histogram(np.delete(cells, 200, axis=0), np.arange(399), 2)
    assert np.linalg.norm(whole - less) <= 1


@pytest.mark.filterwarnings("ignore:Optimal order", "ignore::RuntimeWarning")
@pytest.mark.parametrize(("kind", "epsilon"), [("record", 1), ("record", 8), ("client", 2)])
def test_opacus_s_accountant_confirms_a_run_s_epsilon(federate, kind, epsilon):
    run = "task=journey", "data.size=3000", "rounds=4", f"dp={kind}", f"dp.epsilon={epsilon}"
    privacy = federate(*run).result["privacy"]
    assert 0.99 * epsilon < privacy["epsilon"] <= epsilon and privacy["delta"] == 1e-5
    assert privacy["unit"] == {"record": "case", "client": "client"}[kind]
    # A case is either trained on or held out, and the dearer of the two counts.
    sides = {}
    for release in privacy["releases"]:
        side = sides.setdefault(release["held_out"], PRVAccountant())
        side.history.append((release["multiplier"], release["rate"], release["times"]))
    # Opacus adds its own bound on the error.
    found = max(side.get_epsilon(1e-5, eps_error=0.01 * epsilon) for side in sides.values())
    assert found == pytest.approx(privacy["epsilon"], rel=0.015)


@pytest.mark.parametrize("epsilon", [0.05, 1, 1000])
def test_calibration_logs_nothing(caplog, epsilon):
    dp = compose(["dp=record", f"dp.epsilon={epsilon}"]).dp
    with caplog.at_level(logging.INFO):
        found = accounting.training_noise(dp, (), 0.3, 7, 11)
    assert accounting.epsilon([found.release(11)], dp.delta) <= epsilon and not caplog.records


def test_an_impossible_budget_is_one_sentence():
    with pytest.raises(UserError, match="No amount of noise"):
        accounting.multiplier_for(3e-7, 1e-5)
