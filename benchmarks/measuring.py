"""The time and memory of a command, and tables of them."""

import json
import os
import shlex
import subprocess
import sys
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median
from tempfile import TemporaryFile
from threading import Event, Thread

import psutil

from fl_app.runtimes.simulation import own_superlink

ROOT = Path(__file__).parents[1]
BIN = Path(sys.executable).parent
SAMPLE_SECONDS = 0.05


@dataclass(frozen=True)
class Cost:
    """What one command took, and what it printed."""

    seconds: float
    cpu_seconds: float | None  # unknown where others' processes do the work
    megabytes: float
    output: str


def measure(
    command: Sequence[object], environment: Mapping[str, str] = os.environ, code: int = 0
) -> Cost:
    """Run a command that must exit with `code`. Memory counts all our descendants."""
    words = list(map(str, command))
    memory = [0]
    done = Event()

    def watch() -> None:
        while not done.wait(SAMPLE_SECONDS):
            if len(memory) % 10 == 1:  # listing them is costly, and would slow what we measure
                processes = psutil.Process().children(recursive=True)
            memory.append(_memory(processes))

    with TemporaryFile("w+") as log:
        Thread(target=watch, daemon=True).start()
        cpu_before = children_cpu()
        started = time.perf_counter()
        exited = subprocess.call(words, env=environment, stdout=log, stderr=log)
        seconds = time.perf_counter() - started
        done.set()
        log.seek(0)
        output = log.read()
    if exited != code:
        raise SystemExit(f"{shlex.join(words)} failed:\n{output[-3000:]}")
    return Cost(seconds, children_cpu() - cpu_before, max(memory) / 1e6, output)


def flwr_run(app: Path, config: dict[str, str], nodes: int = 2) -> Cost:
    """On a SuperLink that is already up. One CPU a client gives Ray a worker on every core."""
    values = " ".join(f"{key}={json.dumps(value)}" for key, value in config.items())
    federation = f"num-supernodes={nodes} client-resources-num-cpus=1"
    with own_superlink() as link:
        command = [BIN / "flwr", "run", app, "--stream", "-c", values]
        cost = measure([*command, "--federation-config", federation], link.environment)
    # A run exits with 0 even if it failed, and Flower's FedAvg goes on without failed clients.
    if "Traceback" in cost.output or "Error: " in cost.output:
        raise SystemExit(f"flwr run {app} failed:\n{cost.output[-3000:]}")
    return replace(cost, cpu_seconds=None)


def children_cpu() -> float:
    """The CPU seconds of all our descendants that have ended."""
    return os.times().children_user + os.times().children_system


def _memory(processes: list[psutil.Process]) -> int:
    """What each process holds alone, and the libraries that they share once."""
    own = shared = 0
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            used = process.memory_info()
            own += used.rss - used.shared
            shared = max(shared, used.shared)
    return own + shared


def milliseconds(rounds: Iterable[float]) -> float:
    """The median of rounds that are given in seconds."""
    return 1000 * median(rounds)


def _figure(value: float) -> str:
    """Three significant digits, or all those before the point."""
    return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}".removesuffix(".")


def show(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a Markdown table under its heading."""
    print(f"\n### {title}\n")
    for row in [header, ["---"] * len(header), *rows]:
        cells = (_figure(cell) if isinstance(cell, float) else str(cell) for cell in row)
        print("|", " | ".join(cells), "|", flush=True)


def note(text: str) -> None:
    """Say what is going on, apart from the tables."""
    print(text, file=sys.stderr, flush=True)
