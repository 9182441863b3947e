"""The linear model on 50,000 generated messages, beside scikit-learn's pooled pipeline."""

import json
import sys
from pathlib import Path
from statistics import median

import numpy as np

from benchmarks.measuring import ROOT, Cost, measure, note, show
from benchmarks.workloads import messages

CLIENTS = 5


def main(scratch: Path, repeats: int) -> None:
    """Time both as whole processes, on the same training and test rows."""
    frame = messages(CLIENTS, each=7000)
    tenths = np.array(["train"] * 7 + ["validation"] + ["test"] * 2)
    frame["split"] = tenths.repeat(len(frame) // 10)
    file = scratch / "messages.parquet"
    frame.to_parquet(file)

    note("text: fl-app")
    roles = ["data.text=text", "data.label=label", "data.client=client", "data.split=split"]
    train = [sys.executable, "-m", "fl_app", "train", f"data.path={file}", *roles]
    ours = [measure([*train, f"output={scratch}/text-{number}"]) for number in range(repeats)]
    our_metrics = json.loads((scratch / "text-0" / "result.json").read_text())["test"]

    note("text: scikit-learn")
    pipeline = [sys.executable, ROOT / "benchmarks" / "peers" / "text_pipeline.py", file]
    theirs = [measure(pipeline) for _ in range(repeats)]
    their_metrics = json.loads(theirs[0].output.splitlines()[-1])

    header = ["system", "whole process, s", "CPU, s", "memory, MB", "test AUC", "test accuracy"]
    rows = [
        _row(f"fl-app, {CLIENTS} clients", ours, our_metrics),
        _row("scikit-learn, pooled", theirs, their_metrics),
    ]
    show(f"Text, {len(frame):,} generated messages", header, rows)


def _row(system: str, costs: list[Cost], metrics: dict[str, float]) -> list[object]:
    return [
        system,
        median(cost.seconds for cost in costs),
        median(cost.cpu_seconds or 0.0 for cost in costs),
        max(cost.megabytes for cost in costs),
        f"{metrics['auc']:.4f}",
        f"{metrics['accuracy']:.4f}",
    ]
