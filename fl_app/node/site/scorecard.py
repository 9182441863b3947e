"""Did federating help this site? The final model against one trained alone, on its test rows."""

from dataclasses import replace
from typing import Any

import numpy as np

from fl_app.config.compose import compose
from fl_app.config.files import CONF
from fl_app.config.settings import Settings
from fl_app.data.splits import Split
from fl_app.inference.model import Model
from fl_app.protocol.metrics import Scores
from fl_app.protocol.shard import Shard
from fl_app.randomness import generator, mix
from fl_app.server.alone import at_leisure, train_alone
from fl_app.server.summary import LABELS
from fl_app.tasks.task import Rows, build

_GROUPS = 256
_RESAMPLES = 400


def scorecard(shard: Shard, federated: Model) -> dict[str, Any]:
    """The content of scorecard.json. Its intervals are of 95%, from a paired bootstrap."""
    population, settings = shard.population, shard.plan.settings
    rows = population.span(Split.TEST, shard.clients)
    card: dict[str, Any] = {"format": 1, "test_rows": len(rows), "figures": {}}
    plain = at_leisure(_without_dp(settings), len(shard.rows(Split.TRAIN)))
    own = replace(population.only(shard.clients), task=build(plain.task))
    if not len(rows) or not len(shard.rows(Split.VALIDATION)):
        return card
    fit = train_alone(plain, own, shard.plan.schema.classes)
    if fit is None:
        return card
    # Scores add up, so random groups of rows are resampled, whatever the file's size.
    # Repeated rows and the events of one case share a key, and with it a group.
    group = mix(population.rows.keys[rows], _GROUPS) % np.uint64(_GROUPS)
    groups = [np.flatnonzero(group == number) for number in np.unique(group)]
    even = np.ones(len(groups))
    random = generator(settings.seed, "scorecard")
    draws = [even, *random.multinomial(len(groups), even / len(groups), _RESAMPLES)]
    test = population.rows.take(rows)
    ours = _metrics(federated, test, groups, draws)
    alone = _metrics(fit.model, test, groups, draws)
    for name in LABELS:
        if ours[0].get(name) is not None:
            pairs = [(a[name], b[name]) for a, b in zip(ours, alone, strict=True)]
            gaps = [a - b for a, b in pairs if a is not None]
            card["figures"][name] = {
                "federated": ours[0][name],
                "alone": alone[0][name],
                "difference": gaps[0],
                "interval": np.quantile(gaps, [0.025, 0.975]).tolist(),
            }
    return card


def lines(card: dict[str, Any]) -> list[str]:
    if not card["figures"]:
        return ["This site has too few rows for a scorecard."]
    told = [f"Federated against alone, on this site's {card['test_rows']:,} test rows:"]
    for name, figure in card["figures"].items():
        low, high = figure["interval"]
        better = (low > 0) != (name == "loss")
        verdict = "no clear difference" if low <= 0 <= high else "better" if better else "worse"
        told.append(
            f"  {LABELS[name]} {figure['federated']:.3f} against {figure['alone']:.3f}: {verdict} "
            f"(95% interval {low:+.3f} to {high:+.3f})"
        )
    return told


def _without_dp(settings: Settings) -> Settings:
    """A site alone needs no noise, so it would not train with the defaults that suit noise."""
    built_in = (CONF / "task" / f"{settings.task.name}.yaml").exists()
    if not (settings.dp.on and built_in):
        return settings
    plain = compose([f"task={settings.task.name}"])
    model = plain.model if plain.model.target == settings.model.target else settings.model
    # The rows stay as they were read, so of the task only what the schema takes in can change.
    task = settings.task.but(**plain.task.model_dump(include={"bins", "buckets", "max_words"}))
    return settings.but(task=task, client=plain.client, model=model)


def _metrics(
    model: Model, rows: Rows, groups: list[np.ndarray], draws: list[np.ndarray]
) -> list[dict[str, Any]]:
    """For each draw, which says how often each group of the rows counts."""
    from scipy import sparse  # slow to import, and only sites come here

    classes = len(model.spec.agreed.classes)
    logits = model.logits(rows)
    labels = model.task.targets(rows, model.spec.agreed)
    parts = (Scores.of(logits[group], labels[group]) for group in groups)
    vectors = sparse.vstack([sparse.csr_array(part.vector[None]) for part in parts])
    return [Scores(draw @ vectors, classes).metrics(model.spec.margin) for draw in draws]
