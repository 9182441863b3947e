"""The charts that the reports of runs and of comparisons share."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, PercentFormatter, StrMethodFormatter

from fl_app.reports.curves import GRID
from fl_app.reports.page import COLOURS, GREY, Chart, chart, label
from fl_app.reports.wording import heading
from fl_app.server.summary import LABELS
from fl_app.studies.compare.entries import ARMS

COLOUR = dict.fromkeys(ARMS, GREY) | {
    "federated": COLOURS[0],
    "centralized": COLOURS[1],
    "local": COLOURS[2],
    "fine_tuned": COLOURS[5],
    "scikit_learn": COLOURS[3],
    "successor": COLOURS[4],
}
_MIN_ROWS = 5  # in a calibration bin


def learning_chart(
    metric: str, runs: Mapping[str, Sequence[Sequence[float | None]]], caption: str
) -> Chart:
    """For each arm, each seed's figure by round. An arm that does not train is a level line."""
    with chart(f"Validation {LABELS[metric]} by round", caption) as drawn:
        for arm, seeds in runs.items():
            values = [np.array(seed, float) for seed in seeds]
            if arm in ("majority", "successor"):
                level = float(np.mean(values))
                drawn.axes.axhline(level, color=COLOUR[arm], ls="--", lw=1.2, label=ARMS[arm])
                continue
            for number, curve in enumerate(values):
                rounds = np.flatnonzero(~np.isnan(curve))
                style = {"lw": 0.9, "alpha": 0.3} if number else {"label": ARMS[arm], "zorder": 3}
                marker = "o" if len(rounds) == 1 else ""
                drawn.axes.plot(rounds + 1, curve[rounds], marker, color=COLOUR[arm], **style)
        drawn.axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        drawn.axes.set(xlabel="Round", ylabel=heading(LABELS[metric]))
    return drawn


def score_charts(curves: Mapping[str, Mapping[str, Any]], positive: str) -> list[Chart]:
    """ROC, precision-recall and calibration for each arm, from `curves.curves_of`."""
    if not curves:
        return []
    name, square = f'"{label(positive)}"', {"xlim": (-0.02, 1.02), "ylim": (-0.02, 1.02)}
    guess: dict[str, Any] = {"color": GREY, "ls": "--", "lw": 1.2, "label": "Trivial guess"}
    styles: dict[str, Any] = {arm: {"color": COLOUR[arm], "label": ARMS[arm]} for arm in curves}
    styles["federated"] |= {"zorder": 3}
    with chart("ROC curve", "Nearer the top left is better.") as roc:
        for arm, found in curves.items():
            roc.axes.plot([0, *GRID], [0, *found["roc"]], **styles[arm])
        roc.axes.plot([0, 1], [0, 1], **guess)
        roc.axes.set(xlabel="False-positive rate", ylabel=f"Share of {name} caught", **square)
    with chart("Precision and recall", "Nearer the top right is better.") as precision:
        for arm, found in curves.items():
            precision.axes.plot(GRID[1:], found["precision"][1:], **styles[arm])
        rows, _, positives = np.sum(curves["federated"]["calibration"], 1)
        precision.axes.axhline(positives / rows, **guess)
        precision.axes.set(
            xlabel=f"Share of {name} caught", ylabel="Share of alerts that are right", **square
        )
    with chart("Calibration", "On the diagonal, probabilities mean what they say.") as calibration:
        for arm, found in curves.items():
            bins = np.array(found["calibration"])
            rows, predicted, positives = bins[:, bins[0] >= _MIN_ROWS]
            calibration.axes.plot(predicted / rows, positives / rows, "o-", ms=3, **styles[arm])
        calibration.axes.plot([0, 1], [0, 1], color=GREY, ls="--", lw=1.2, label="Perfect")
        calibration.axes.set(
            xlabel="Predicted probability", ylabel=f"Share that are {name}", **square
        )
    return [roc, precision, calibration]


def mix_chart(clients: Sequence[Mapping[str, Any]], classes: Sequence[str]) -> Chart:
    counts = np.array([client["labels"] for client in clients])
    common = np.argsort(-counts.sum(0), kind="stable")
    shown, rest = common[: len(COLOURS) - 1], common[len(COLOURS) - 1 :]
    parts = [
        (label(classes[c]), counts[:, c], colour) for c, colour in zip(shown, COLOURS, strict=False)
    ]
    parts += [("other classes", counts[:, rest].sum(1), GREY)] * bool(len(rest))
    caption = "Rows by class."
    if len(classes) == 2:
        parts = [
            (label(classes[1]), counts[:, 1], COLOURS[4]),
            (label(classes[0]), counts[:, 0], "#c3cbd4"),
        ]
        caption = f'Rows by class, and the share that are "{label(classes[1])}".'
    with chart("Each client's size and label mix", caption, height_for(clients)) as mix:
        left = np.zeros(len(clients))
        for name, rows, colour in parts:
            last = mix.axes.barh(range(len(clients)), rows, 0.62, left, color=colour, label=name)
            left = left + rows
        if len(classes) == 2:
            shares = map(PercentFormatter(1, 1).format_pct, counts[:, 1] / left.clip(1), left)
            mix.axes.bar_label(last, list(shares), padding=3, fontsize=8)
        name_rows(mix.axes, [client["name"] for client in clients])
        mix.axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
        mix.axes.set(xlim=(0, 1.18 * left.max()), xlabel="Rows")
    return mix


def name_rows(axes: Axes, names: list[str], longest: int = 24) -> None:
    axes.set_yticks(range(len(names)), [label(name, longest) for name in names])
    axes.set_ylim(len(names) - 0.5, -0.5)
    axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 2.5, 5, 10]))
    axes.tick_params(axis="y", length=0)
    axes.grid(False, axis="y")


def height_for(clients: Sequence[object]) -> float:
    return max(2.8, 0.6 + 0.22 * len(clients))
