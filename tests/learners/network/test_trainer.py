"""The trainer against the obvious way to do the same: a torch.optim loop, and Opacus."""

import copy
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
import torch
from opacus import GradSampleModule
from opacus.layers import DPGRU
from torch import nn
from torch.nn.functional import cross_entropy

from fl_app.config.settings import Client
from fl_app.errors import UserError
from fl_app.learners.network import plain
from fl_app.learners.network.cohort import Cohort
from fl_app.learners.network.stacked import engine as stacked
from fl_app.learners.network.trainer import Trainer
from fl_app.learners.network.weights import Layout
from fl_app.tasks.models import MLP, TextGRU
from fl_app.tasks.rows import Examples, Features

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

FEATURES, WORDS, CLASSES = 6, 40, 3
ROUND = {"seed": 3, "round": 2}
OPTIMIZERS = {
    "sgd": torch.optim.SGD,
    "adam": torch.optim.Adam,
    "adamw": torch.optim.AdamW,
    "rmsprop": torch.optim.RMSprop,
}


class OwnText(nn.Module):
    """A convolution with BatchNorm, a frozen layer and an unused one."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(WORDS, 4)
        self.body = nn.Sequential(nn.Conv1d(4, 5, 3, bias=False), nn.BatchNorm1d(5), nn.Tanh())
        self.frozen = nn.Linear(5, 5).requires_grad_(False)
        self.unused = nn.Linear(1, 1)
        self.output = nn.Linear(5, CLASSES)

    def forward(self, ids):
        assert ids.dtype == torch.int64
        return self.output(self.frozen(self.body(self.embedding(ids).mT)[..., 0]))


def frozen_mlp():
    model = MLP(FEATURES, CLASSES, 5, 0.0)
    model.hidden.requires_grad_(False)
    return model


BUILT_IN = {
    "logistic": lambda dropout=0.0: MLP(FEATURES, CLASSES, 0, dropout),
    "linear": lambda dropout=0.0: MLP(FEATURES, CLASSES, 5, dropout, activation="none"),
    "relu": lambda dropout=0.0: MLP(FEATURES, CLASSES, 5, dropout, layers=2),
    "silu": lambda dropout=0.0: MLP(FEATURES, CLASSES, 5, dropout, activation="silu"),
    "text_max": lambda dropout=0.0: TextGRU(WORDS, CLASSES, 4, dropout, 5),
    "text_last": lambda dropout=0.0: TextGRU(WORDS, CLASSES, 4, dropout, 5, pooling="last"),
}
MODELS = BUILT_IN | {"own_text": OwnText, "frozen": frozen_mlp}


def examples_for(model, rows=60):
    random = np.random.default_rng(0)
    if hasattr(model, "embedding"):
        inputs = random.integers(1, WORDS, (rows, 9), dtype=np.int32)
        inputs[np.arange(9) >= random.integers(1, 8, (rows, 1))] = 0
    else:
        numbers = random.normal(size=(rows, FEATURES - 2)).astype(np.float32)
        inputs = Features(numbers, random.integers(0, 3, (rows, 1), dtype=np.int32), 2)
    return Examples(inputs, random.integers(0, CLASSES, rows))


def cohort_of(sizes, epochs=1):
    sizes = np.array(sizes, np.int64)
    ids = 7 * np.arange(len(sizes)) + 5
    return Cohort(ids, sizes.cumsum() - sizes, sizes, np.zeros_like(sizes) + epochs)


UNEQUAL = cohort_of([3, 17, 1, 8, 9], epochs=[3, 1, 2, 2, 1])


def client_with(optimizer="sgd", clip=None, lr=None):
    lr = lr or (0.2 if optimizer == "sgd" else 0.01)
    return Client(epochs=1, batch_size=4, lr=lr, optimizer=optimizer, clip=clip)


def collect(chunks):
    """Vectors and losses in the cohort's order, once each chunk's three views are seen to agree."""
    chunks = list(chunks)
    for chunk in chunks:
        dense, factors = chunk.dense(), np.linspace(-1, 2, len(chunk.members))
        np.testing.assert_allclose(chunk.norms(), np.linalg.norm(dense, axis=1), rtol=1e-4)
        np.testing.assert_allclose(chunk.weighted_sum(factors), factors @ dense, 1e-5, 1e-5)
    members = np.concatenate([chunk.members for chunk in chunks])
    assert sorted(members) == list(range(len(members)))
    order = members.argsort()
    vectors = np.concatenate([chunk.dense() for chunk in chunks])
    return vectors[order], np.concatenate([chunk.losses for chunk in chunks])[order]


def train(model, cohort=UNEQUAL, client=None, examples=None, **options):
    trainer = Trainer(model)
    weights, examples = trainer.layout.flatten(model), examples or examples_for(model)
    return trainer.train(weights, examples, cohort, client or client_with(), **ROUND | options)


def gradients(model, cohort, examples=None):
    trainer = Trainer(model)
    weights = trainer.layout.flatten(model)
    return trainer.gradients(weights, examples or examples_for(model), cohort, **ROUND)


def tensors(examples, rows):
    inputs = torch.tensor(examples.inputs[rows])
    return inputs if inputs.is_floating_point() else inputs.long(), torch.tensor(
        examples.labels[rows]
    )


def torch_loop(start, one, client, mu, correction=None, loss_function=cross_entropy):
    model, examples, total = copy.deepcopy(start), examples_for(start), 0.0
    options = {"lr": client.lr, "weight_decay": client.weight_decay}
    if client.momentum:
        options["momentum"] = client.momentum
    optimizer = OPTIMIZERS[client.optimizer](model.parameters(), **options)
    trainable = [tensor for tensor in Layout(model).tensors(model) if tensor.requires_grad]
    steps = np.arange(one.steps(client.batch_size)[0])
    batches = one.batches(one.keys(**ROUND), client.batch_size, steps)
    for rows, real in zip(batches.rows, batches.mask, strict=True):
        inputs, labels = tensors(examples, rows[real])
        loss = loss_function(model(inputs), labels)
        total += loss.item() * len(labels)
        if correction is not None:
            loss = loss + nn.utils.parameters_to_vector(trainable) @ torch.tensor(correction)
        for now, before in zip(model.parameters(), start.parameters(), strict=True):
            loss = loss + mu / 2 * (now - before.detach()).square().sum()
        optimizer.zero_grad()
        loss.backward()
        if client.clip:
            nn.utils.clip_grad_norm_(model.parameters(), client.clip)
        optimizer.step()
    layout = Layout(model)
    return layout.flatten(model) - layout.flatten(start), total / batches.mask.sum()


@pytest.mark.parametrize(("clip", "mu"), [(None, 0), (0.6, 0), (0.6, 0.5)])
@pytest.mark.parametrize("optimizer", ["sgd", "adam", "rmsprop"])
@pytest.mark.parametrize(
    ("name", "library"),
    [(name, "numpy") for name in MODELS] + [("relu", "torch"), ("text_max", "torch")],
    indirect=["library"],
)
def test_training_equals_a_torch_optim_loop(name, optimizer, clip, mu, library):
    model, client = MODELS[name](), client_with(optimizer, clip)
    changes, losses = collect(train(model, client=client, mu=mu))
    for member in range(len(UNEQUAL)):
        change, loss = torch_loop(model, UNEQUAL[member : member + 1], client, mu)
        np.testing.assert_allclose(changes[member], change, atol=5e-5)
        assert losses[member] == pytest.approx(loss, rel=1e-4)


@pytest.mark.parametrize("name", ["logistic", "relu", "silu"])
def test_clients_that_take_one_step_equal_a_torch_optim_loop(name, library):
    model, client = MODELS[name](), client_with().but(momentum=0.9)
    cohort = cohort_of([3, 17, 1, 4, 2, 4], epochs=[1, 1, 1, 1, 1, 2])
    changes, losses = collect(train(model, cohort, client, mu=0.5))
    for member in range(len(cohort)):
        change, loss = torch_loop(model, cohort[member : member + 1], client, mu=0.5)
        np.testing.assert_allclose(changes[member], change, atol=5e-5)
        assert losses[member] == pytest.approx(loss, rel=1e-4)


def test_a_client_whose_one_step_diverges_is_noticed_and_kept_out(library):
    model, cohort = MODELS["relu"](), cohort_of([3, 4, 4])
    examples = examples_for(model)
    healthy, _ = collect(train(model, cohort, examples=examples))
    examples.inputs.numbers[cohort.starts[1], 0] = np.nan
    (chunk,) = train(model, cohort, examples=examples)
    np.testing.assert_array_equal(chunk.finite(), chunk.members != 1)
    total = chunk.weighted_sum(1.0 * chunk.finite())
    np.testing.assert_allclose(total, healthy[0] + healthy[2], atol=1e-6)


def test_one_step_has_the_same_dropout_with_or_without_weights_of_its_own():
    model, cohort = MODELS["relu"](0.5), cohort_of([3, 1, 4, 2])
    shared, _ = collect(train(model, cohort))
    stacked, _ = collect(train(model, cohort, client_with(clip=1e9)))
    np.testing.assert_allclose(shared, stacked, atol=1e-6)


@pytest.mark.parametrize(
    ("optimizer", "options"),
    [
        ("sgd", {"momentum": 0.9}),
        ("sgd", {"weight_decay": 0.1}),
        ("sgd", {"momentum": 0.5, "weight_decay": 0.1, "clip": 0.6}),
        ("adam", {"weight_decay": 0.1}),
        ("adamw", {"weight_decay": 0.5}),
        ("rmsprop", {"weight_decay": 0.1}),
    ],
)
@pytest.mark.parametrize("name", ["relu", "text_max", "own_text"])
def test_momentum_and_weight_decay_equal_those_of_torch_optim(name, optimizer, options):
    model, client = MODELS[name](), client_with(optimizer).but(**options)
    changes, _ = collect(train(model, client=client))
    for member in range(len(UNEQUAL)):
        change, _ = torch_loop(model, UNEQUAL[member : member + 1], client, mu=0)
        np.testing.assert_allclose(changes[member], change, atol=5e-5)


@pytest.mark.parametrize(("clip", "mu"), [(None, 0), (0.6, 0.5)])
@pytest.mark.parametrize("name", ["relu", "text_max", "frozen"])
def test_each_client_has_its_own_start_and_correction(name, clip, mu, library):
    model, client = MODELS[name](), client_with(clip=clip)
    trainer, random = Trainer(model), np.random.default_rng(1)
    layout = trainer.layout
    starts, corrections = random.normal(0, 0.2, (2, len(UNEQUAL), layout.size)).astype(np.float32)
    corrections = corrections[:, : layout.trainable]
    changes, _ = collect(
        trainer.train(
            starts, examples_for(model), UNEQUAL, client, **ROUND, mu=mu, corrections=corrections
        )
    )
    for member, correction in enumerate(corrections):
        layout.load(model, starts[member])
        change, _ = torch_loop(model, UNEQUAL[member : member + 1], client, mu, correction)
        np.testing.assert_allclose(changes[member], change, atol=5e-5)


@pytest.mark.parametrize(
    "loss", ["torch.nn.functional.multi_margin_loss", "torch.nn.MultiMarginLoss"]
)
def test_a_loss_of_ones_own_replaces_cross_entropy(loss):
    model, client = MODELS["relu"](), client_with().but(loss=loss)
    changes, losses = collect(train(model, client=client))
    change, mean = torch_loop(model, UNEQUAL[:1], client, 0, loss_function=nn.MultiMarginLoss())
    np.testing.assert_allclose(changes[0], change, atol=5e-5)
    assert losses[0] == pytest.approx(mean, rel=1e-4)

    trainer, examples = Trainer(model), examples_for(model)
    weights = trainer.layout.flatten(model)
    (found,), _ = collect(trainer.gradients(weights, examples, cohort_of([5]), **ROUND, loss=loss))
    inputs, labels = tensors(examples, np.arange(5))
    parts = torch.autograd.grad(nn.MultiMarginLoss()(model(inputs), labels), model.parameters())
    np.testing.assert_allclose(found, nn.utils.parameters_to_vector(parts), atol=1e-6)


def unreduced(logits, labels):
    return cross_entropy(logits, labels, reduction="none")


@pytest.mark.parametrize("loss", [f"{__name__}:unreduced", "math.pi", "absent.loss"])
def test_a_loss_that_is_none_is_refused(loss):
    with pytest.raises(UserError, match="loss"):
        list(train(MODELS["relu"](), client=client_with().but(loss=loss)))


@pytest.mark.parametrize("name", ["relu", "text_max"])
def test_results_depend_on_neither_chunks_nor_other_members(name, monkeypatch):
    model, client = MODELS[name](dropout=0.3), client_with("adam", clip=0.6)
    together, _ = collect(train(model, client=client))
    expected, _ = collect(gradients(model, UNEQUAL))
    chosen = np.array([4, 0])
    fewer, _ = collect(train(model, UNEQUAL[chosen], client))
    np.testing.assert_allclose(fewer, together[chosen], atol=1e-5)

    monkeypatch.setitem(stacked.NUMBERS_PER_CHUNK, "cpu", 1)
    monkeypatch.setattr(stacked, "INPUT_BLOCK", 1)
    chunks = list(train(model, client=client))
    assert len(chunks) == len(UNEQUAL)
    np.testing.assert_allclose(collect(chunks)[0], together, atol=1e-5)
    np.testing.assert_allclose(collect(gradients(model, UNEQUAL))[0], expected, atol=1e-6)


@pytest.mark.filterwarnings("ignore:Full backward hook")
@pytest.mark.parametrize("sizes", [[1] * 12, [2, 1, 5, 4]])
@pytest.mark.parametrize("name", BUILT_IN)
def test_gradients_equal_those_of_opacus(name, sizes, library):
    model, cohort = MODELS[name](), cohort_of(sizes, epochs=3)
    found, losses = collect(gradients(model, cohort))

    private = copy.deepcopy(model)
    if isinstance(model, TextGRU):
        private.gru = DPGRU(model.gru.input_size, model.gru.hidden_size, batch_first=True)
        private.gru.load_state_dict(model.gru.state_dict())
    inputs, labels = tensors(examples_for(model), np.arange(12))
    logits = GradSampleModule(private, loss_reduction="sum")(inputs)
    row_losses = cross_entropy(logits, labels, reduction="none")
    row_losses.sum().backward()
    parameters = dict(private.named_parameters())
    rows = torch.cat([parameters[key].grad_sample.flatten(1) for key in Layout(model).spans], 1)
    np.testing.assert_allclose(
        found, [part.mean(0).numpy() for part in rows.split(sizes)], atol=1e-6
    )
    expected = [part.mean().item() for part in row_losses.split(sizes)]
    np.testing.assert_allclose(losses, expected, rtol=1e-5)


@pytest.mark.parametrize("name", ["relu", "frozen"])
def test_gradient_of_a_member_too_large_for_one_pass(name):
    model, cohort = MODELS[name](), cohort_of([2, 2 * plain.ROWS_AT_ONCE + 5, 1])
    examples, layout = examples_for(model, cohort.sizes.sum()), Layout(model)
    found, _ = collect(gradients(model, cohort, examples))
    for gradient, start, size in zip(found, cohort.starts, cohort.sizes, strict=True):
        inputs, labels = tensors(examples, start + np.arange(size))
        trainable = [tensor for tensor in layout.tensors(model) if tensor.requires_grad]
        parts = torch.autograd.grad(cross_entropy(model(inputs), labels), trainable)
        expected = torch.cat([part.flatten() for part in parts])
        np.testing.assert_allclose(gradient[: layout.trainable], expected, atol=1e-6)
        assert not gradient[layout.trainable :].any()


@pytest.mark.parametrize("count", [0, 1, 1500])
@pytest.mark.parametrize("name", MODELS)
def test_logits_equal_the_model_in_evaluation_mode(name, count, library):
    model = BUILT_IN[name](dropout=0.5) if name in BUILT_IN else MODELS[name]()
    trainer, examples = Trainer(model), examples_for(model)
    rows = np.random.default_rng(0).integers(0, 60, count)
    found = trainer.logits(trainer.layout.flatten(model), examples.inputs, rows)
    expected = model.eval()(tensors(examples, np.arange(60))[0]).detach().numpy()[rows]
    np.testing.assert_allclose(found, expected, atol=1e-5, strict=True)


def test_dropout_drops_independently_at_its_rate_and_rescales(library):
    # Every hidden unit is 1, so the output matrix's gradient shows a row's mask.
    rate = 0.25
    model = MLP(FEATURES, CLASSES, 16, rate)
    nn.init.zeros_(model.hidden[0].weight)
    nn.init.ones_(model.hidden[0].bias)
    found, _ = collect(gradients(model, cohort_of([1] * 2000), examples_for(model, 2000)))
    spans = Layout(model).spans
    masks = found[:, spans["output.weight"]][:, :16] / found[:, spans["output.bias"]][:, :1]
    kept = masks != 0
    np.testing.assert_allclose(masks[kept], 1 / (1 - rate), rtol=1e-5)
    np.testing.assert_allclose(kept.mean(0), 1 - rate, atol=0.04)
    np.testing.assert_allclose(np.corrcoef(kept.T), np.eye(16), atol=0.1)
    np.testing.assert_array_equal(found[:, spans["hidden.0.bias"]] != 0, kept)


@pytest.mark.parametrize("name", ["relu", "text_max", "own"])
def test_dropout_is_repeatable_and_leaves_global_state_alone(name):
    own = nn.Sequential(nn.Dropout(0.5), nn.Linear(FEATURES, CLASSES))
    model = own if name == "own" else MODELS[name](dropout=0.5)
    cohort = cohort_of([4, 3], epochs=2)  # one batch each, so only the masks can differ
    state = torch.get_rng_state()
    torch.set_num_threads(2)
    first, _ = collect(train(model, cohort))
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.get_num_threads() == 2
    torch.manual_seed(1)
    np.testing.assert_array_equal(collect(train(model, cohort))[0], first)
    assert not np.allclose(collect(train(model, cohort, round=9))[0], first)


def test_own_model_with_batch_norm_survives_a_last_batch_of_one_row():
    model = nn.Sequential(nn.Linear(FEATURES, 4), nn.BatchNorm1d(4), nn.Linear(4, CLASSES))
    layout = Layout(model)
    weights = layout.flatten(model)
    (change,), _ = collect(train(model, cohort_of([9], epochs=2)))
    np.testing.assert_array_equal(layout.flatten(model), weights)
    assert np.isfinite(change).all()
    layout.load(model, weights + 0.9 * change)
    assert model[1].num_batches_tracked.dtype == torch.int64
    assert model[1].num_batches_tracked == 4
    assert model[1].running_mean.all()


@pytest.mark.parametrize("work", ["sgd", "adam", "gradients"])
@pytest.mark.parametrize("name", ["relu", "text_max", "frozen"])
def test_a_diverging_client_harms_no_other(name, work, library):
    model = MODELS[name]()
    examples = examples_for(model)
    cohort = cohort_of([1] * 5) if work == "gradients" else UNEQUAL

    def run():
        if work == "gradients":
            return list(gradients(model, cohort, examples))
        return list(train(model, cohort, client_with(work, clip=0.6), examples))

    if name == "text_max":
        examples.inputs[examples.inputs == 1] = 2
        model.embedding.weight.data[1, 0] = torch.nan
    healthy, _ = collect(run())
    poisoned = examples.inputs if name == "text_max" else examples.inputs.numbers
    poisoned[cohort.starts[1], 0] = 1 if name == "text_max" else np.nan
    total = 0
    for chunk in run():
        np.testing.assert_array_equal(np.isfinite(chunk.norms()), chunk.members != 1)
        total += chunk.weighted_sum(1.0 * (chunk.members != 1))
    np.testing.assert_allclose(total, np.delete(healthy, 1, axis=0).sum(0), atol=1e-5)


def test_memory_does_not_grow_with_the_cohort():
    model, peaks = MLP(FEATURES, CLASSES, 256, 0.0), []
    examples = examples_for(model)
    for clients in 1000, 8000:
        cohort = replace(cohort_of([2] * clients), starts=np.zeros(clients, np.int64))
        tracemalloc.start()
        assert sum(len(chunk.members) for chunk in train(model, cohort, None, examples)) == clients
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.5 * peaks[0]


@pytest.mark.parametrize("name", ["text_max", "own_text"])
def test_an_empty_cohort_gives_no_updates(name):
    model = MODELS[name]()
    assert [*train(model, cohort_of([])), *gradients(model, cohort_of([]))] == []


def test_a_missing_gpu_is_a_user_error():
    with pytest.raises(UserError, match="device=cpu"):
        Trainer(MODELS["relu"](), f"cuda:{torch.cuda.device_count()}")
