"""The workloads on fl-app, stock Flower and pfl."""

import atexit
import json
import os
import shlex
import shutil
import subprocess
import sys
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from statistics import median
from tempfile import mkdtemp

import numpy as np
import pandas as pd
import torch
from safetensors.numpy import load_file

from benchmarks.measuring import (
    BIN,
    ROOT,
    Cost,
    flwr_run,
    measure,
    milliseconds,
    note,
    show,
)
from benchmarks.workloads import WORKLOADS, Workload

PEERS = ROOT / "benchmarks" / "peers"
PFL = ROOT / "benchmarks" / ".venv"
OURS, ON_RAY, FLOWER, APPLE = "fl-app", "fl-app by `flwr run`", "stock Flower", "pfl"
SYSTEMS = {"local": OURS, "flwr": ON_RAY, "flower": FLOWER, "pfl": APPLE}

ON_RAY_TOO = ("A", "B")  # the workloads that also run under `flwr run`
LEARNING_TOLERANCE = 0.1  # of the most that any system gains over guessing


@dataclass(frozen=True)
class Trial:
    """One run of a workload on one system."""

    cost: Cost
    rounds: list[float]  # seconds
    parameters: int
    loss: float  # on the test rows


@dataclass(frozen=True)
class Medians:
    """Of one system's trials on one workload."""

    round: float  # milliseconds
    process: float  # seconds
    start_and_end: float  # seconds
    megabytes: float
    loss: float


def main(scratch: Path, only: list[str], repeats: int, rounds: int | None) -> None:
    """Print the tables. `only` may name workloads and systems."""
    systems = [SYSTEMS[name] for name in only if name in SYSTEMS] or list(SYSTEMS.values())
    results, guessing = {}, {}
    for workload in [w for w in WORKLOADS if w.name in only] or WORKLOADS:
        workload = replace(workload, rounds=rounds or workload.rounds)
        folder = scratch / workload.name
        folder.mkdir()
        workload.write(folder)
        guessing[workload.name] = _guessing_loss(folder)
        results[workload.name] = {
            system: _medians(workload, system, _trials(workload, system, folder, repeats))
            for system in systems
            if _takes_part(system, workload)
        }
    measured = [
        (name, system, found)
        for name, result in results.items()
        for system, found in result.items()
    ]
    show(
        "Measurements",
        ["workload", "system", "round, ms", "whole process, s", "peak memory, MB", "test loss"],
        (
            [name, system, found.round, found.process, found.megabytes, found.loss]
            for name, system, found in measured
        ),
    )
    show(
        "Starting and ending a run on Ray",
        ["workload", "system", "seconds"],
        (
            [name, system, found.start_and_end]
            for name, system, found in measured
            if system in (ON_RAY, FLOWER) and name in ON_RAY_TOO
        ),
    )
    show(
        "Times faster",
        ["workload", "measure", "times faster"],
        (row for name, result in results.items() for row in _ratios(name, result)),
    )
    print()
    for name, result in results.items():
        if result:
            _check_learning(name, [guessing[name] - found.loss for found in result.values()])


def _takes_part(system: str, workload: Workload) -> bool:
    if system == FLOWER:
        return workload.strategy == "fedavg"  # Flower has no SCAFFOLD
    return system != ON_RAY or workload.name in ON_RAY_TOO


def _trials(workload: Workload, system: str, folder: Path, repeats: int) -> list[Trial]:
    if system in (FLOWER, ON_RAY) and workload.name != "A":
        repeats = 1  # a run on Ray takes up to a minute
    if system == APPLE:
        choices = {1, torch.get_num_threads()}
        threads = min(choices, key=lambda threads: median(_on_pfl(folder, threads, 3).rounds))
        return [_on_pfl(folder, threads) for _ in range(repeats)]
    if system == FLOWER:
        return [_on_flower(folder) for _ in range(repeats)]
    return [_ours(workload, folder, on_ray=system == ON_RAY) for _ in range(repeats)]


def _ours(workload: Workload, folder: Path, on_ray: bool) -> Trial:
    run = Path(mkdtemp(dir=folder))
    overrides = [*workload.overrides(folder), f"output={run}"]
    if on_ray:
        cost = flwr_run(_app_alone(), {"overrides": shlex.join(overrides)})
    else:
        cost = measure([BIN / "fl-app", "train", *overrides])
    rounds = pd.read_csv(run / "metrics.csv")["seconds"].tolist()
    weights = load_file(run / "model" / "weights.safetensors").values()
    loss = json.loads((run / "result.json").read_text())["test"]["loss"]
    return Trial(cost, rounds, sum(array.size for array in weights), loss)


def _on_flower(folder: Path) -> Trial:
    nodes = json.loads((folder / "plan.json").read_text())["cohort"]
    return _peer(flwr_run(PEERS, {"folder": str(folder)}, nodes), folder)


def _on_pfl(folder: Path, *threads_and_rounds: int) -> Trial:
    command = [_pfl_python(), PEERS / "on_pfl.py", folder, *threads_and_rounds]
    return _peer(measure(command, os.environ | {"PYTHONPATH": str(ROOT)}), folder)


def _peer(cost: Cost, folder: Path) -> Trial:
    result = json.loads((folder / "peer.json").read_text())
    (folder / "peer.json").unlink()
    return Trial(cost, **result)


def _pfl_python() -> Path:
    """pfl's pins conflict with ours, so it has an environment of its own, with the same PyTorch."""
    if not (PFL / ".installed").exists():
        note(f"Installing pfl in {PFL}")
        subprocess.check_call([sys.executable, "-m", "venv", PFL])
        pip = [PFL / "bin" / "pip", "install", "--quiet", "--constraint", ROOT / "constraints.txt"]
        subprocess.check_call([*pip, "pfl[pytorch]==0.6.*"], stdout=sys.stderr)
        (PFL / ".installed").touch()
    return PFL / "bin" / "python"


def _medians(workload: Workload, system: str, trials: list[Trial]) -> Medians:
    for trial in trials:
        if (trial.parameters, len(trial.rounds)) != (workload.parameters, workload.rounds):
            raise SystemExit(
                f"{system} trained {trial.parameters} parameters for {len(trial.rounds)} rounds, "
                f"but workload {workload.name} has {workload.parameters} and {workload.rounds}."
            )
    found = Medians(
        milliseconds(seconds for trial in trials for seconds in trial.rounds),
        median(trial.cost.seconds for trial in trials),
        # Stock Flower's first round waits for its workers to start.
        median(trial.cost.seconds - sum(trial.rounds[1:]) for trial in trials),
        median(trial.cost.megabytes for trial in trials),
        median(trial.loss for trial in trials),
    )
    note(f"{workload.name} on {system}: {found.round:.1f} ms a round, {found.process:.1f} s in all")
    return found


def _ratios(name: str, result: dict[str, Medians]) -> list[list[object]]:
    ratios: list[list[object]] = []
    peers = {peer: result[peer] for peer in (FLOWER, APPLE) if peer in result}
    ours = result.get(OURS)
    if peers and ours:
        best = min(peers, key=lambda peer: peers[peer].round)
        ratios.append([name, f"round, against {best}", peers[best].round / ours.round])
        for peer, found in peers.items():
            ratios.append([name, f"whole process, against {peer}", found.process / ours.process])
    if ON_RAY in result and FLOWER in result:
        ratio = result[FLOWER].round / result[ON_RAY].round
        ratios.append([name, f"round by `flwr run`, against {FLOWER}", ratio])
    return ratios


def _guessing_loss(folder: Path) -> float:
    """The test loss of a model that knows only how common each class is."""
    with np.load(folder / "rows.npz") as rows:
        shares = np.bincount(rows["train_y"]) / len(rows["train_y"])
        return -np.log(shares[rows["test_y"]]).mean()


def _check_learning(name: str, gains: list[float]) -> None:
    spread = f"{name}: the test loss is {min(gains):.3f} to {max(gains):.3f} below guessing"
    if min(gains) <= max(0, (1 - LEARNING_TOLERANCE) * max(gains)):
        raise SystemExit(f"{spread}, so the systems have not learned equally well.")
    print(f"- {spread}.")


@cache
def _app_alone() -> Path:
    """A copy of the app with no virtual environment inside, as the stock app has none.

    `flwr run` looks at every file below an app's folder, even at those that git ignores.
    """
    folder = Path(mkdtemp(prefix="fl-app-"))
    atexit.register(shutil.rmtree, folder)
    for name in ("fl_app", "conf"):
        shutil.copytree(ROOT / name, folder / name)
    shutil.copy(ROOT / "pyproject.toml", folder)
    return folder
