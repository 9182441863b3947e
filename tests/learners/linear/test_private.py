"""The linear model under DP."""

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fl_app.config.compose import compose
from fl_app.data.splits import Split
from fl_app.jobs.text.ngrams import NgramEncoder, encode_texts
from fl_app.learners.linear.private_linear import ClippedGradient
from fl_app.protocol import wire
from fl_app.protocol.counting import CountCells
from fl_app.protocol.messages import Plan
from fl_app.protocol.shard import Shard
from fl_app.targets.losses import output_count
from fl_app.tasks.encoders.encoder import Schema
from fl_app.tasks.population import Population, load_population

RECORD = "dp=record", "dp.epsilon=4"


def holding(population, rows):
    """The population with only these ascending rows."""
    bounds = np.searchsorted(rows, population.bounds)
    kept = population.rows.take(rows)
    return Population(population.task, population.dataset, kept, bounds, population.names, False)


def answer(query, plan, population):
    shard = Shard("all", plan, population, range(population.clients))
    return wire.pack(query.compute(shard), query.shapes(plan))


@pytest.fixture(
    scope="module",
    params=["spam record", "spam client", "fraud record", "fraud client", "journey record"],
)
def run(request):
    """A plan under DP and its rows. The schema is exact, so that it has many features."""
    from fl_app.runtimes.local import LocalGrid
    from fl_app.server.coordinator import coordinate

    task, unit = request.param.split()
    overrides = f"task={task}", "model=linear", "data.size=150", "rounds=1", "task.min_count=1"
    schema = coordinate(LocalGrid(1), compose(overrides)).model.spec.agreed
    private = compose([*overrides[:-1], f"dp={unit}", "dp.epsilon=1"])
    return Plan(settings=private, run="test", agreed=schema), load_population(private)


@settings(max_examples=12, deadline=None)
@given(
    seed=st.integers(0, 2**32),
    scale=st.sampled_from([0, 1, 1e3, 1e38, np.inf, np.nan]),
    clip=st.sampled_from([1e-30, 0.01, 0.5, 100]),
)
def test_a_unit_moves_the_answer_by_at_most_the_declared_sensitivity(run, seed, scale, clip):
    plan, population = run
    plan = plan.but(settings=plan.settings.but(dp=plan.settings.dp.but(clip=clip)))
    shard = Shard("all", plan, population, range(population.clients))
    random = np.random.default_rng(seed)
    shape = shard.encoder.features(plan.schema) + 1, output_count(len(plan.schema.classes))
    query = ClippedGradient((scale * random.uniform(-1, 1, shape)).astype(np.float32))

    rows = shard.rows(Split.TRAIN)
    units = shard.units(rows)
    neighbour = holding(population, rows[units != random.choice(units)])
    change = answer(query, plan, population) - answer(query, plan, neighbour)
    declared = query.sensitivity(plan).norm
    assert np.linalg.norm(change) <= declared * (1 + 1e-9)
    if scale <= 1 and clip <= 1e-30:  # every unit is clipped, so the bound is reached
        assert np.linalg.norm(change) == pytest.approx(declared, rel=1e-6, abs=0)


def test_unclipped_it_is_pytorch_s_gradient():
    settings = compose(["task=spam", "data.size=60", "task.buckets=64", *RECORD, "dp.clip=100"])
    schema = Schema(columns=(), classes=("ham", "spam"), encoder={})
    population = load_population(settings)
    plan = Plan(settings=settings, run="test", agreed=schema)
    shard = Shard("all", plan, population, range(population.clients))
    rows = shard.rows(Split.TRAIN)

    weights = torch.randn(65, 1, requires_grad=True)
    scores = torch.tensor(shard.examples.inputs[rows].toarray()) @ weights[:-1] + weights[-1]
    labels = torch.tensor(shard.examples.labels[rows, None]).float()
    torch.nn.BCEWithLogitsLoss(reduction="sum")(scores, labels).backward()
    found = ClippedGradient(weights.detach().numpy()).compute(shard)["gradient"]
    assert found[:-1] == pytest.approx(weights.grad[:-1].numpy(), abs=1e-4)


def test_texts_are_not_counted_and_no_vocabulary_is_kept(federate, recorder):
    grid = recorder(2)
    outcome = federate("task=spam", "data.size=200", "rounds=2", *RECORD, grid=grid)
    assert outcome.model.spec.model.name == "linear"
    assert outcome.model.spec.agreed.encoder.keys() == {"lean", "look_alikes"}
    plan = grid.heard[-1].plan
    assert CountCells(step=0).shapes(plan) == {}


@pytest.mark.slow
@pytest.mark.parametrize(("epsilon", "least"), [(1, 0.965), (4, 0.985)])
def test_private_spam_filters_stay_useful(federate, real_data, epsilon, least):
    run = "dataset=sms", "num_clients=5", "dp=record", f"dp.epsilon={epsilon}"
    results = [federate(*run, f"seed={seed}").result for seed in range(5)]
    assert pd.DataFrame(result["test"] for result in results)["auc"].mean() >= least
    assert max(result["privacy"]["epsilon"] for result in results) <= epsilon


def test_a_long_private_text_is_its_words_alone_and_a_short_one_is_also_spelled():
    encoder = NgramEncoder(2**15).under_dp()
    schema = Schema(columns=(), classes=("a", "b"), encoder={})
    vocabulary = encoder.vocabulary(schema.but(encoder=encoder.agree(schema, 0, [], 0)))
    texts = np.array(["win big " * 50, "win big " * 50 + "!"], object)
    short, long = (np.flatnonzero(row) for row in encode_texts(texts, vocabulary).toarray())
    assert len(long) == 3 and max(long) < 2**14
    assert np.count_nonzero(short < 2**14) == 2 and len(short) > 10


@pytest.mark.slow
def test_long_private_texts_are_learnt(federate, real_data):
    run = "task=spam", f"data.path={real_data / 'film_reviews.parquet'}", "data.label=label"
    results = [federate(*run, "num_clients=5", *RECORD, f"seed={seed}").result for seed in range(3)]
    assert np.mean([result["test"]["auc"] for result in results]) > 0.81
