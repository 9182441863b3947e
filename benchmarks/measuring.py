"""The time and memory of a command, and tables of them."""

import os
import subprocess
import sys
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from tempfile import TemporaryFile
from threading import Event, Thread

import pandas as pd
import psutil

ROOT = Path(__file__).parents[1]
BIN = Path(sys.executable).parent
SAMPLE_SECONDS = 0.05


@dataclass(frozen=True)
class Cost:
    seconds: float
    memory: list[int]  # bytes, sampled while the command ran
    output: str

    @property
    def megabytes(self) -> float:
        return max(self.memory) / 1e6


def measure(command: Sequence[object], environment: Mapping[str, str] = os.environ) -> Cost:
    """Run a command. The memory is that of all our descendants, so a SuperLink's counts too."""
    memory, done = [0], Event()

    def watch() -> None:
        while not done.wait(SAMPLE_SECONDS):
            memory.append(_memory())

    watcher = Thread(target=watch, daemon=True)
    with TemporaryFile("w+") as log:
        watcher.start()
        started = time.perf_counter()
        code = subprocess.call(list(map(str, command)), env=environment, stdout=log, stderr=log)
        seconds = time.perf_counter() - started
        done.set()
        log.seek(0)
        output = log.read()
    if code:
        raise SystemExit(f"{' '.join(map(str, command))} failed:\n{output[-3000:]}")
    return Cost(seconds, memory, output)


def _memory() -> int:
    """What each process holds alone, and the libraries that they share once."""
    own = shared = 0
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            used = process.memory_info()
            own, shared = own + used.rss - used.shared, max(shared, used.shared)
    return own + shared


def round_seconds(run: Path) -> list[float]:
    return pd.read_csv(run / "metrics.csv")["seconds"].tolist()


def milliseconds(rounds: Iterable[float]) -> float:
    return 1000 * median(rounds)


def figure(value: float) -> str:
    """Three significant digits, or all those before the point."""
    return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}".removesuffix(".")


def show(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a Markdown table under its heading."""
    print(f"\n### {title}\n")
    for row in [header, ["---"] * len(header), *rows]:
        cells = (figure(cell) if isinstance(cell, float) else str(cell) for cell in row)
        print("|", " | ".join(cells), "|", flush=True)


def note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
