"""The workloads, on generated data."""

import json
import string
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice, product
from pathlib import Path

import numpy as np
import pandas as pd

import fl_app
from fl_app.config.compose import compose
from fl_app.data.splits import Split
from fl_app.inference.saved_model import ModelSpec
from fl_app.learners.network.strategies.fedavg import FedAvg, draw_cohort
from fl_app.protocol.messages import Plan
from fl_app.tasks.population import load_population

TRAINING_SHARE = 0.7  # of a file's rows, under the default split


def journeys(clients: int) -> pd.DataFrame:
    """Each case takes 2 to 7 steps over 16 activities, mostly by its segment's usual path."""
    rng = np.random.default_rng(0)
    cases = round(clients / TRAINING_SHARE)
    segment = rng.integers(3, size=cases)
    steps = [rng.integers(16, size=cases)]
    for _ in range(6):
        usual = (5 * steps[-1] + 3 + segment * (steps[-1] % 4 == 0)) % 16
        steps.append(np.where(rng.random(cases) < 0.8, usual, rng.integers(16, size=cases)))
    case, step = np.nonzero(np.arange(7) < rng.integers(2, 8, size=(cases, 1)))
    activity = np.array(list(string.ascii_lowercase))[np.array(steps)[step, case]]
    segments = np.array(["new", "regular", "lapsed"])[segment[case]]
    return pd.DataFrame({"case": case, "step": step, "activity": activity, "segment": segments})


def payments(clients: int, each: int) -> pd.DataFrame:
    """60 columns of numbers, and a label that no straight line fits."""
    rng = np.random.default_rng(0)
    rows = round(clients * each / TRAINING_SHARE)
    values = rng.normal(size=(rows, 60))
    risk = np.maximum(values[:, :4].sum(1), values[:, 4:8].sum(1)) + 0.5 * rng.normal(size=rows)
    table = pd.DataFrame(values.round(4)).add_prefix("x")
    return table.assign(client=np.arange(rows) % clients, label=(risk > 2.5).astype(int))


def messages(clients: int, each: int, words: int = 20_000) -> pd.DataFrame:
    """Texts of about 16 words under Zipf's law. In spam, some common words swap with others."""
    rng = np.random.default_rng(0)
    rows = round(clients * each / TRAINING_SHARE)
    spelled = np.array([*map("".join, islice(product(string.ascii_lowercase, repeat=4), words))])
    spam = rng.random(rows) < 0.4
    lengths = rng.lognormal(2.6, 0.6, rows).astype(int).clip(1, 30)
    ranks = (words ** rng.random(lengths.sum())).astype(int) - 1
    ranks[spam.repeat(lengths) & (ranks < 4) & (rng.random(len(ranks)) < 0.9)] += 500
    texts = [" ".join(text) for text in np.split(spelled[ranks], lengths.cumsum()[:-1])]
    return pd.DataFrame({"client": np.arange(rows) % clients, "label": 1 * spam, "text": texts})


@dataclass(frozen=True)
class Workload:
    """What every system trains."""

    name: str
    table: Callable[[], pd.DataFrame]
    settings: str
    rounds: int
    parameters: int
    strategy: str = "fedavg"

    def overrides(self, folder: Path) -> list[str]:
        """With plain SGD. Like the peers, we score the model only after the last round."""
        return [
            *self.settings.split(),
            *(f"strategy={self.strategy}", "client.optimizer=sgd", "client.clip=null"),
            *("client.batch_size=32", f"rounds={self.rounds}", f"eval_every={self.rounds}"),
            f"data.path={folder / 'data.parquet'}",
        ]

    def write(self, folder: Path) -> None:
        """Our file, and for the peers our very cohorts and rows, ready encoded."""
        self.table().to_parquet(folder / "data.parquet")
        run = fl_app.train(*replace(self, rounds=1).overrides(folder), f"output={folder / 'probe'}")
        schema = ModelSpec.load(run.folder / "model").agreed
        settings = compose(self.overrides(folder))
        population = load_population(settings)
        examples = population.examples(schema)
        arrays = {}
        for name, part in ("train", Split.TRAIN), ("test", Split.TEST):
            rows = population.span(part)
            arrays |= {f"{name}_x": examples.inputs[rows], f"{name}_y": examples.labels[rows]}
        bounds = np.unique(population.bounds[Split.TRAIN])
        ours = Plan(settings=settings, run="peers", trainers={"all": len(bounds) - 1})
        cohorts = [draw_cohort(ours, "all", 1 + done, FedAvg()).ids for done in range(self.rounds)]
        np.savez(folder / "rows.npz", bounds=bounds, cohorts=cohorts, **arrays)
        shape = {"features": population.task.features(schema), "classes": len(schema.classes)}
        plan = {
            "model": settings.model.model_dump(exclude={"name", "learner"}) | shape,
            "strategy": self.strategy,
            "clients": len(bounds) - 1,
            "cohort": len(cohorts[0]),
            "rounds": settings.rounds,
            **settings.client.model_dump(include={"epochs", "batch_size", "lr"}),
        }
        (folder / "plan.json").write_text(json.dumps(plan))


_JOURNEY = (
    "task=journey data.case=case data.activity=activity data.order=step data.attributes=segment "
    "task.inputs=basic task.history=1 model.hidden=48 model.dropout=0 client.epochs=5 "
    "client.lr=0.5 patience=null"
)
_FRAUD = (
    "task=fraud data.label=label data.client=client model.hidden=7 model.dropout=0 "
    "client.epochs=1 client.lr=0.1"
)
_SPAM = (
    "task=spam data.label=label data.text=text data.client=client task.min_count=1 "
    "task.max_vocabulary=7998 task.max_words=30 model.embedding=50 model.hidden=10 "
    "model.dropout=0.2 client.epochs=1"
)
# How many parameters the models have.
_MLP = 21 * 48 + 49 * 17
_GRU = 8000 * 50 + 3 * 10 * (50 + 10 + 2) + 11 * 2

_A = Workload(
    "A", partial(journeys, 4000), f"{_JOURNEY} clients_per_round=32", rounds=50, parameters=_MLP
)
_D = Workload("D", partial(messages, 2, 2230), f"{_SPAM} client.lr=0.1", rounds=15, parameters=_GRU)

# docs/performance.md describes them.
WORKLOADS = [
    _A,
    replace(_A, name="B", settings=f"{_JOURNEY} clients_per_round=500", rounds=20),
    Workload("C", partial(payments, 2, 16_000), _FRAUD, rounds=10, parameters=61 * 7 + 8 * 2),
    _D,
    replace(
        _D,
        name="E",
        table=partial(messages, 200, 22),
        # At a rate of 2 the loss swings with the dropout masks, which differ between systems.
        settings=f"{_SPAM} client.lr=1.5 clients_per_round=50",
    ),
    replace(_A, name="F", strategy="scaffold"),
]
