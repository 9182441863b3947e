"""A default deployment, from `train` to every site's promoted model."""

import json
import os
from collections.abc import Sequence
from contextlib import ExitStack
from itertools import cycle, islice
from pathlib import Path
from statistics import mean

from benchmarks.deployed import FILES, Deployment
from benchmarks.measuring import children_cpu, note, show
from fl_app.runtimes.signals import exit_on_sigterm

_PAYMENTS = {
    "task": "fraud",
    "data.label": "fraud",
    "data.time": "ts",
    "data.entity": "card",
    "data.amount": "amount",
    "data.counterparty": "merchant",
}
# By name: the folder in FL_APP_DATA_DIR that has a file for each site, and the sites' config.
_PUBLIC = {
    "municipalities": ("logs/municipalities", {"task": "journey"}),
    "sparkov": ("transactions/sparkov", _PAYMENTS),
}
_CASES = [*_PUBLIC, "5", "20"]  # a number stands for as many kits on the sample files
_HEADER = ["case", "train, s", "CPU, s", "of the server", "of a site", "sites' mean"]


def main(only: list[str]) -> None:
    """`only` names some of the cases."""
    rows = []
    for name in only or _CASES:
        note(name)
        with exit_on_sigterm(), ExitStack() as stack:
            rows.append(_measure(stack, name))
    show("A default deployment", _HEADER, rows)


def _measure(stack: ExitStack, name: str) -> list[object]:
    if name in _PUBLIC:
        folder, policy = _PUBLIC[name]
        files = sorted(Path(os.environ["FL_APP_DATA_DIR"], folder).iterdir())
    else:
        policy = {"task": "fraud", "data.label": "fraud"}
        files = list(islice(cycle(FILES), int(name)))
    task = f"task={policy['task']}"
    deployment = Deployment(stack, files, policy)
    sites = deployment.start_kits()
    deployment.approve(task)

    def used() -> tuple[float, float]:
        server = deployment.server.cpu_seconds() + children_cpu()  # which has `train`
        return server, sum(site.cpu_seconds() for site in sites)

    before = used()
    seconds = deployment.train(task)
    at_server, at_sites = (now - then for now, then in zip(used(), before, strict=True))
    times = seconds, at_server + at_sites, at_server, at_sites / len(sites)
    return [f"{name}, {len(sites)} sites", *times, _quality(deployment.kits)]


def _quality(kits: Sequence[Path]) -> str:
    """Of the promoted models, on each site's own test rows."""
    cards = [json.loads((kit / "latest" / "scorecard.json").read_bytes()) for kit in kits]
    metric = cards[0]["metric"]
    return f"{metric} {mean(card['figures'][metric]['blend'] for card in cards):.3f}"
