"""From every model's figures in every seed to the means and paired differences of result.json."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from fl_app.studies.compare.entries import ALL, ARMS, OWN
from fl_app.studies.intervals import direction, interval

_PAIRS = (
    ("federated", "local"),
    ("centralized", "local"),
    ("federated", "centralized"),
    ("fine_tuned", "local"),
    ("fine_tuned", "federated"),
    ("scikit_learn", "centralized"),
    ("federated", "successor"),
    ("federated", "majority"),
)
_OWNED = ("local", "fine_tuned")  # the arms with a model per client
_FEWEST_ROWS = 10  # on fewer, the seeds often agree exactly by luck, and an interval has no width


@dataclass(frozen=True)
class Statistics:
    """`figures` has the columns seed, arm, client, scored_on and resampled, and one per metric."""

    metrics: pd.DataFrame
    overlap: float  # test rows over training rows

    def overall(self, scored_on: str) -> dict[str, Any]:
        """Per arm and per pair of arms, every metric. Each client counts the same."""
        table = self._wide(scored_on)
        metrics = table.columns.unique("metric")

        def over_clients(values: pd.DataFrame) -> dict[str, Any]:
            means = values.groupby(["resampled", "seed"]).mean()
            return {metric: self._interval(means[metric]) for metric in metrics}

        arms = table.columns.unique("arm")
        return {
            "arms": {arm: over_clients(table[arm]) for arm in ARMS if arm in arms},
            "differences": {
                f"{first}-{second}": over_clients(table[first] - table[second])
                for first, second in _PAIRS
                if first in arms and second in arms
            },
        }

    def alerts(self) -> dict[str, Any]:
        """As `overall`, of the clients' alerts on their own rows added up."""
        own = self.metrics[self.metrics["scored_on"] == OWN]
        sums = own.groupby(["seed", "arm", "resampled"])[["alerts", "caught", "missed"]].sum()
        sums["recall"] = sums["caught"] / (sums["caught"] + sums["missed"])
        sums["precision"] = sums["caught"] / sums["alerts"]
        return Statistics(sums.reset_index().assign(client=0, scored_on=OWN), self.overlap).overall(
            OWN
        )

    def per_client(self, clients: Sequence[int], metric: str) -> list[dict[str, Any]]:
        """One metric, with intervals that hold for all the clients together."""
        found: list[dict[str, Any]] = [{} for _ in clients]
        for scored_on in (ALL, OWN) if clients else ():
            wide = self._wide(scored_on)
            table, rows = wide.xs(metric, axis=1, level="metric"), wide["federated", "rows"]
            for client, metrics in zip(clients, found, strict=True):
                own = table.xs(client, level="client")
                arms = [arm for arm in ("federated", "centralized", *_OWNED) if arm in own]
                metrics[scored_on] = {arm: self._interval(own[arm]) for arm in arms} | {
                    f"{arm}-local": self._interval(own[arm] - own["local"], len(clients))
                    for arm in ("federated", "fine_tuned")
                }
                # A figure that some seeds lack rests on a row or two of the rarer class.
                tiny = not rows.xs(client, level="client").fillna(0).mean() >= _FEWEST_ROWS
                if tiny or own["federated"].isna().any():
                    for figure in metrics[scored_on].values():
                        figure.update(low=None, high=None)
        return found

    def _wide(self, scored_on: str) -> pd.DataFrame:
        """Columns (arm, metric) and rows (resampled, seed, client)."""
        rows = self.metrics[self.metrics["scored_on"] == scored_on].drop(columns="scored_on")
        shared, owned = rows[rows["client"].isna()], rows[rows["client"].notna()]
        # A shared model's figure on all rows stands beside each client's own model.
        holders = pd.DataFrame({"client": owned["client"].unique() if len(owned) else [-1]})
        rows = pd.concat([owned, shared.drop(columns="client").merge(holders, how="cross")])
        table = rows.set_index(["resampled", "seed", "client", "arm"]).astype(float).unstack("arm")
        return table.rename_axis(columns=["metric", "arm"]).swaplevel(axis=1).sort_index(axis=1)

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
    if direction(gap) <= 0:
        return None
    return differences["federated-local"][metric]["mean"] / gap["mean"]
