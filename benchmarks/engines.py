"""The stacked trainer against our own plain loop, where stacking has least to offer."""

import time
from functools import partial

import numpy as np
from torch import nn

from benchmarks.measuring import show
from fl_app.config.settings import Client
from fl_app.learners.network.cohort import Cohort
from fl_app.learners.network.trainer import Trainer
from fl_app.tasks.models import MLP, TextGRU
from fl_app.tasks.rows import Examples

FEATURES, WORDS_IN_A_TEXT = 60, 30
SGD = Client(epochs=1, batch_size=32, lr=0.01, optimizer="sgd", clip=None)
ADAM = SGD.but(optimizer="adam", clip=5.0)
table = partial(MLP, FEATURES, classes=2, dropout=0.1)
text = partial(TextGRU, classes=2, dropout=0.2, embedding=32)

CASES = {
    "256 units, one client": (partial(table, hidden=256), [4000], SGD),
    "256 units, one client, Adam": (partial(table, hidden=256), [4000], ADAM),
    "256 units, batches of 1,024": (partial(table, hidden=256), [20_000], SGD.but(batch_size=1024)),
    "3 layers of 256, 20 clients, Adam": (partial(table, hidden=256, layers=3), [100] * 20, ADAM),
    "2 layers of 1,024, 10 tiny clients": (partial(table, hidden=1024, layers=2), [3] * 10, SGD),
    "48 units, skewed sizes": (partial(table, hidden=48), [5000] + [5] * 300, SGD),
    "GRU of 16, 50,000 words, Adam": (partial(text, 50_000, hidden=16), [1000] * 2, ADAM),
    "GRU of 16, skewed sizes": (partial(text, 8000, hidden=16), [1000] + [4] * 50, SGD),
    "GRU of 256, one client, Adam": (partial(text, 8000, hidden=256), [300], ADAM),
}


def main() -> None:
    """Print the table."""
    rows = []
    for name, (build, sizes, client) in CASES.items():
        model = build()
        examples = _examples(model, sum(sizes))
        # Wrapped, it is no longer a built-in model, and so takes the plain loop.
        stacked, plain = (
            _round(form, examples, np.array(sizes), client)
            for form in (model, nn.Sequential(model))
        )
        rows.append([name, stacked, plain, plain / stacked])
    show("Stacked against plain", ["model", "stacked, ms", "plain, ms", "times faster"], rows)


def _examples(model: nn.Module, rows: int) -> Examples:
    rng = np.random.default_rng(0)
    inputs = rng.normal(size=(rows, FEATURES)).astype(np.float32)
    if isinstance(model, TextGRU):
        words = model.embedding.num_embeddings ** rng.random((rows, WORDS_IN_A_TEXT))
        lengths = rng.integers(1, WORDS_IN_A_TEXT + 1, (rows, 1))
        inputs = words.astype(np.int32) * (np.arange(WORDS_IN_A_TEXT) < lengths)
    return Examples(inputs, rng.integers(2, size=rows))


def _round(model: nn.Module, examples: Examples, sizes: np.ndarray, client: Client) -> float:
    """The median milliseconds to train every client and sum the updates."""
    trainer = Trainer(model)
    ones = np.ones_like(sizes)
    cohort = Cohort(np.arange(len(sizes)), sizes.cumsum() - sizes, sizes, ones)
    weights = trainer.layout.flatten(model)
    times = []
    for round_ in range(5):
        started = time.perf_counter()
        for chunk in trainer.train(weights, examples, cohort, client, seed=0, round=round_):
            chunk.weighted_sum(ones[chunk.members])
        times.append(time.perf_counter() - started)
    return 1000 * np.median(times)
