"""The charts that the reports of runs and of comparisons share."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, StrMethodFormatter

from fl_app.reports.page import COLOURS, GREY, Chart, chart, label
from fl_app.studies.compare.trial import ARMS
from fl_app.studies.curves import GRID
from fl_app.studies.wording import heading
from fl_app.targets.metrics import LABELS

Curves = Mapping[str, Mapping[str, Any]]  # by arm, what `curves_of` gives

COLOUR = dict.fromkeys(ARMS, GREY) | {
    "federated": COLOURS[0],
    "centralized": COLOURS[1],
    "local": COLOURS[2],
    "deployed": COLOURS[6],
    "best": COLOURS[5],
    "scikit_learn": COLOURS[3],
    "baseline": COLOURS[4],
    "successor": COLOURS[4],
}
_PALE = "#c3cbd4"
_DASHED: dict[str, Any] = {"ls": "--", "lw": 1.2}
_UNIT_SQUARE = {"xlim": (-0.02, 1.02), "ylim": (-0.02, 1.02)}
_MIN_ROWS = 5  # in a calibration bin


def learning_chart(
    metric: str, runs: Mapping[str, Sequence[Sequence[float | None]]], caption: str
) -> Chart:
    """For each arm, each seed's metric by round. An arm that does not train is a level line."""
    with chart(f"Validation {LABELS[metric]} by round", caption) as drawn:
        for arm, seeds in runs.items():
            curves = [np.array(seed, float) for seed in seeds]
            if arm in ("majority", "successor"):
                level = float(np.mean(curves))
                drawn.axes.axhline(level, color=COLOUR[arm], label=ARMS[arm], **_DASHED)
                continue
            _plot_by_round(drawn.axes, curves[0], **_style(arm))
            for curve in curves[1:]:
                _plot_by_round(drawn.axes, curve, color=COLOUR[arm], lw=0.9, alpha=0.3)
        drawn.axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        drawn.axes.set(xlabel="Round", ylabel=heading(LABELS[metric]))
    return drawn


def score_charts(curves: Curves, positive: str) -> list[Chart]:
    """ROC, precision-recall and calibration for each arm."""
    if not curves:
        return []
    name = f'"{label(positive)}"'
    return [_roc(curves, name), _precision(curves, name), _calibration(curves, name)]


def mix_chart(clients: Sequence[Mapping[str, Any]], classes: Sequence[str]) -> Chart:
    """A stacked bar of each client's rows by class."""
    counts = np.array([client["labels"] or [client["rows"]] for client in clients])
    totals = counts.sum(axis=1)
    caption = "Rows by class." if classes else ""
    if len(classes) == 2:
        caption = f'Rows by class, and the share that are "{label(classes[1])}".'
    title = "Each client's size and label mix" if classes else "Each client's size"
    with chart(title, caption, height_for(clients)) as drawn:
        left = np.zeros(len(clients))
        for name, rows, colour in _segments(counts, classes or ["rows"]):
            bars = drawn.axes.barh(range(len(clients)), rows, 0.62, left, color=colour, label=name)
            left = left + rows
        if len(classes) == 2:
            shares = [f"{share:.1%}" for share in counts[:, 1] / totals.clip(1)]
            drawn.axes.bar_label(bars, shares, padding=3, fontsize=8)
        name_rows(drawn.axes, [client["name"] for client in clients])
        drawn.axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
        drawn.axes.set(xlim=(0, 1.18 * totals.max()), xlabel="Rows")
    return drawn


def name_rows(axes: Axes, names: list[str], longest: int = 24) -> None:
    """Label the rows of a chart of horizontal bars or dots, the first at the top."""
    axes.set_yticks(range(len(names)), [label(name, longest) for name in names])
    axes.set_ylim(len(names) - 0.5, -0.5)
    axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 2.5, 5, 10]))
    axes.tick_params(axis="y", length=0)
    axes.grid(False, axis="y")


def height_for(clients: Sequence[object]) -> float:
    """The inches that a chart with a row for each client needs."""
    return max(2.8, 0.6 + 0.22 * len(clients))


def _plot_by_round(axes: Axes, curve: np.ndarray, **style: Any) -> None:
    scored = np.flatnonzero(~np.isnan(curve))
    line = "o" if len(scored) == 1 else "-"
    axes.plot(scored + 1, curve[scored], line, **style)


def _style(arm: str) -> dict[str, Any]:
    style = {"color": COLOUR[arm], "label": ARMS[arm], "zorder": 3}
    if arm == "federated":
        return style | {"zorder": 4}
    if arm == "centralized":  # often the very same line, so it is dotted and on top
        return style | {"zorder": 5, "dashes": (1.5, 2)}
    return style


def _roc(curves: Curves, positive: str) -> Chart:
    with chart("ROC curve", "Nearer the top left is better.") as drawn:
        for arm, points in curves.items():
            drawn.axes.plot([0, *GRID], [0, *points["roc"]], **_style(arm))
        drawn.axes.plot([0, 1], [0, 1], color=GREY, label="Trivial guess", **_DASHED)
        drawn.axes.set(xlabel="False-positive rate", ylabel=f"Share of {positive} caught")
        drawn.axes.set(**_UNIT_SQUARE)
    return drawn


def _precision(curves: Curves, positive: str) -> Chart:
    with chart("Precision and recall", "Nearer the top right is better.") as drawn:
        for arm, points in curves.items():
            drawn.axes.plot(GRID[1:], points["precision"][1:], **_style(arm))
        rows, _, positives = np.sum(curves["federated"]["calibration"], axis=1)
        drawn.axes.axhline(positives / rows, color=GREY, label="Trivial guess", **_DASHED)
        drawn.axes.set(xlabel=f"Share of {positive} caught")
        drawn.axes.set(ylabel="Share of alerts that are right", **_UNIT_SQUARE)
    return drawn


def _calibration(curves: Curves, positive: str) -> Chart:
    with chart("Calibration", "On the diagonal, probabilities mean what they say.") as drawn:
        for arm, points in curves.items():
            bins = np.array(points["calibration"])
            rows, predicted, positives = bins[:, bins[0] >= _MIN_ROWS]
            drawn.axes.plot(predicted / rows, positives / rows, "o-", ms=3, **_style(arm))
        drawn.axes.plot([0, 1], [0, 1], color=GREY, label="Perfect", **_DASHED)
        drawn.axes.set(xlabel="Predicted probability", ylabel=f"Share that are {positive}")
        drawn.axes.set(**_UNIT_SQUARE)
    return drawn


def _segments(counts: np.ndarray, classes: Sequence[str]) -> list[tuple[str, np.ndarray, str]]:
    """From counts (clients, classes), the name, rows (clients,) and colour of each segment."""
    if len(classes) == 2:
        return [
            (label(classes[1]), counts[:, 1], COLOURS[4]),
            (label(classes[0]), counts[:, 0], _PALE),
        ]
    by_frequency = np.argsort(-counts.sum(axis=0), kind="stable")
    colours = COLOURS[:-1]  # the last is too like the grey of the other classes
    segments = [
        (label(classes[index]), counts[:, index], colour)
        for index, colour in zip(by_frequency, colours, strict=False)
    ]
    others = by_frequency[len(colours) :]
    if len(others):
        segments.append(("other classes", counts[:, others].sum(axis=1), GREY))
    return segments
