"""From the entries of all seeds to a comparison's result.json."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from fl_app.data import sources
from fl_app.server.summary import Result
from fl_app.server.trivial import verdict_metric
from fl_app.studies.compare.setup import Setup
from fl_app.studies.compare.trial import ALL, ARMS, OWN, Entry, client_name
from fl_app.studies.compare.verdict import details, first_screen
from fl_app.studies.intervals import interval, within
from fl_app.targets.significance import advantage
from fl_app.tasks.population import Population, describe

_PAIRS = (
    ("deployed", "local"),
    ("best", "local"),
    ("federated", "local"),
    ("federated", "unshared"),
    ("unshared", "local"),
    ("centralized", "local"),
    ("federated", "centralized"),
    ("fine_tuned", "local"),
    ("fine_tuned", "federated"),
    ("scikit_learn", "centralized"),
    ("federated", "scikit_learn"),
    ("deployed", "baseline"),
    ("best", "baseline"),
    ("federated", "baseline"),
    ("federated", "successor"),
    ("deployed", "majority"),
    ("best", "majority"),
    ("federated", "majority"),
)
_BY_CLIENT = ("deployed", "federated", "centralized", "local", "fine_tuned", "best")
_AGAINST_ALONE = ("deployed", "federated", "centralized", "fine_tuned", "best")
_COUNTS = ("alerts", "caught", "missed", "fraud_value", "value_caught", "money_saved")
# On fewer test rows the seeds often agree exactly by luck, and an interval would have no width.
_FEWEST_ROWS = 10
# These lie between 0 and 1. The other metrics, such as losses and counts, have no upper bound.
_SHARES = (
    *("auc", "average_precision", "accuracy", "top3_accuracy", "macro_f1"),
    *("precision", "recall", "false_positive_rate", "coverage"),
)


@dataclass(frozen=True)
class Statistics:
    """`metrics` has the columns seed, arm, client, scored_on and resampled, and one per metric."""

    metrics: pd.DataFrame
    overlap: float  # test rows over training rows

    def overall(self, scored_on: str) -> dict[str, Any]:
        """Per arm and per pair of arms, every metric. Each client counts the same."""
        table = self._wide(scored_on)
        metrics = table.columns.unique("metric")

        def over_clients(values: pd.DataFrame, estimate: Callable[..., Any]) -> dict[str, Any]:
            means = values.groupby(["resampled", "seed"]).mean()
            return {metric: estimate(means[metric], metric) for metric in metrics}

        arms = table.columns.unique("arm")
        return {
            "arms": {arm: over_clients(table[arm], self._level) for arm in ARMS if arm in arms},
            "differences": {
                f"{first}-{second}": over_clients(table[first] - table[second], self._difference)
                for first, second in _PAIRS
                if first in arms and second in arms
            },
        }

    def alerts(self) -> dict[str, Any]:
        """As `overall`, of the clients' alerts on their own rows added up."""
        own = self.metrics[self.metrics["scored_on"] == OWN]
        counts = [name for name in _COUNTS if name in own]
        sums = own.groupby(["seed", "arm", "resampled"])[counts].sum()
        sums["recall"] = sums["caught"] / (sums["caught"] + sums["missed"])
        sums["precision"] = sums["caught"] / sums["alerts"]
        as_one_client = sums.reset_index().assign(client=0, scored_on=OWN)
        return Statistics(as_one_client, self.overlap).overall(OWN)

    def per_client(self, clients: Sequence[int], metric: str) -> list[dict[str, Any]]:
        """One metric, with intervals that hold for all the clients together."""
        if not clients:
            return []
        tables = {scored_on: self._wide(scored_on) for scored_on in (ALL, OWN)}

        def estimates(client: int, scored_on: str) -> dict[str, Any]:
            table = tables[scored_on].xs(client, level="client")
            return self._of_client(table, metric, len(clients))

        return [{ALL: estimates(client, ALL), OWN: estimates(client, OWN)} for client in clients]

    def _of_client(self, table: pd.DataFrame, metric: str, clients: int) -> dict[str, Any]:
        values = table.xs(metric, axis=1, level="metric")
        estimates = {arm: self._level(values[arm], metric) for arm in _BY_CLIENT if arm in values}
        for arm in values.columns.intersection(_AGAINST_ALONE):
            gains = values[arm] - values["local"]
            estimates[f"{arm}-local"] = self._difference(gains, metric, clients)
        too_few = table["federated", "rows"].fillna(0).mean() < _FEWEST_ROWS
        # A metric that some seeds lack rests on a row or two of the rarer class.
        if too_few or values["federated"].isna().any():
            for estimate in estimates.values():
                estimate.update(low=None, high=None)
        return estimates

    def _wide(self, scored_on: str) -> pd.DataFrame:
        """Columns (arm, metric) and rows (resampled, seed, client)."""
        rows = self.metrics[self.metrics["scored_on"] == scored_on].drop(columns="scored_on")
        shared = rows[rows["client"].isna()].drop(columns="client")
        owned = rows[rows["client"].notna()]
        # A shared model's metric on all rows stands beside each client's own model.
        clients = pd.DataFrame({"client": owned["client"].unique() if len(owned) else [-1]})
        rows = pd.concat([owned, shared.merge(clients, how="cross")])
        table = rows.set_index(["resampled", "seed", "client", "arm"]).astype(float).unstack("arm")
        return table.rename_axis(columns=["metric", "arm"]).swaplevel(axis=1).sort_index(axis=1)

    def _level(self, values: pd.Series, metric: str) -> dict[str, Any]:
        if metric == "r2":  # a poor model's has no lower bound
            return within(self._interval(values), -math.inf, 1.0)
        return within(self._interval(values), 0.0, _largest(metric))

    def _difference(self, values: pd.Series, metric: str, tests: int = 1) -> dict[str, Any]:
        return within(self._interval(values, tests), -_largest(metric), _largest(metric))

    def _interval(self, values: pd.Series, tests: int = 1) -> dict[str, Any]:
        resampled = values.index.get_level_values("resampled").to_numpy(bool)
        numbers = values.to_numpy()
        if resampled.any():
            # The seeds share their test rows, whose luck no number of seeds averages out.
            return interval(numbers[~resampled], 1.0, tests, numbers[resampled])
        return interval(numbers, self.overlap, tests)


def gap_closed(differences: dict[str, Any], metric: str) -> float | None:
    """How much of the way from alone to pooled the federation goes, if that way is clear."""
    if "centralized-local" not in differences:
        return None
    gap = differences["centralized-local"][metric]
    if advantage(gap, metric) <= 0:
        return None
    return differences["federated-local"][metric]["mean"] / gap["mean"]


def _largest(metric: str) -> float:
    return 1.0 if metric in _SHARES else math.inf


def summarise(
    setup: Setup, population: Population, entries: list[Entry], metrics: pd.DataFrame
) -> Result:
    """`metrics` holds the entries' rows, with their seed and arm."""
    settings = setup.federated
    federated = next(entry for entry in entries if entry.arm == "federated")
    classes = federated.notes["classes"]
    split = settings.split
    statistics = Statistics(metrics, split.test / split.train)
    overall = statistics.overall(ALL)
    means = {name: estimate["mean"] for name, estimate in overall["arms"]["federated"].items()}
    metric = verdict_metric(settings.select, means)
    # A client trains alone unless its rows are too few for any input.
    clients = setup.alone if "local" in overall["arms"] else ()
    per_client = []
    for client, estimates in zip(clients, statistics.per_client(clients, metric), strict=True):
        about = describe(population, client, tuple(classes))
        per_client.append(about | _best_model(setup, client) | estimates)
    backwards = []
    if len(classes) == 2:
        for about, found in zip(per_client, statistics.per_client(clients, "auc"), strict=True):
            high = found[OWN]["federated"]["high"]
            if high is not None and high < 0.5:
                backwards.append(client_name(about))
    budget = {name: rate for name, rate in dict(settings.threshold).items() if rate}
    result = {
        "format": 3,
        "kind": "comparison",
        "task": settings.task.name,
        "data": sources.describe(settings),
        "payments": bool(population.dataset.roles.amount or population.dataset.roles.entity),
        "generated": sources.is_generated(settings),
        "rehearsal": population.artificial,
        "rows": population.dataset.read,
        "clients": population.clients,
        "label": population.dataset.roles.label,
        "classes": classes,
        "seeds": setup.seeds,
        "metric": metric,
        "budget": budget or None,
        "privacy": federated.notes["privacy"],
        "deployment": federated.notes["deployment"],
        "handicaps": _handicaps(setup),
        **overall,
        "gap_closed": gap_closed(overall["differences"], metric),
        "own_rows": statistics.overall(OWN) if clients else None,
        "own_alerts": statistics.alerts() if clients and len(classes) == 2 else None,
        "per_client": per_client,
        "ranked_backwards": backwards,
        "training": _training(setup, entries),
        "overrides": list(settings.overrides),
    }
    decision = first_screen(result)
    return {"verdict": [*decision, *details(result)], "decision": decision} | result


def _best_model(setup: Setup, client: int) -> dict[str, str | None]:
    folder = setup.best_folder(client)
    return {"best_model": folder.relative_to(setup.folder).as_posix() if folder.exists() else None}


def _handicaps(setup: Setup) -> list[str]:
    """The settings that burden the federated arm alone."""
    settings = setup.federated
    shares = {
        "stragglers": settings.stragglers,
        "dropouts": settings.dropouts,
        "attack.share": settings.attack.share,
    }
    handicaps = [f"{name}={share:g}" for name, share in shares.items() if share]
    if settings.dp.on:
        handicaps.insert(0, f"dp={settings.dp.name} at epsilon {settings.dp.epsilon:g}")
    return handicaps


def _training(setup: Setup, entries: list[Entry]) -> dict[str, Any]:
    plain = setup.plain
    trained = {arm: [e for e in entries if e.arm == arm and e.method] for arm in ARMS}
    return {
        "cap": plain.rounds,
        "patience": plain.patience,
        "select": plain.select,
        "init": bool(plain.init),
        "by_time": plain.data.fixes_test_rows,
        "arms": {arm: _how_trained(models) for arm, models in trained.items() if models},
    }


def _how_trained(models: list[Entry]) -> dict[str, Any]:
    rounds = [entry.best_round for entry in models if entry.best_round is not None]
    return {
        "models": len(models),
        "methods": dict(Counter(entry.method for entry in models).most_common()),
        "best_round": float(np.median(rounds)) if rounds else None,
        "capped": sum(entry.capped for entry in models),
    }
