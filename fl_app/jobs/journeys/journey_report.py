"""The parts of a run's report that only a journey has: the map, and the quality by progress.

Sugiyama, Tagawa and Toda, "Methods for Visual Understanding of Hierarchical System Structures",
1981. An arrow gets a point in every layer that it crosses, which keeps it clear of the boxes.
"""

import textwrap
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from graphlib import TopologicalSorter
from itertools import pairwise
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import FancyBboxPatch
from scipy.interpolate import PchipInterpolator
from scipy.optimize import isotonic_regression

from fl_app.jobs.journeys.event_log import END, START
from fl_app.reports.page import COLOURS, Block, Chart, Section, Table, chart, label
from fl_app.studies.wording import number

Arrow = tuple[str, str]
# Widths in inches.
BOX = 1.75
_LABEL = 0.72  # of an arrow
_LINE = 0.16  # an arrow that passes by
_SWEEPS = 12

Path = dict[str, Any]  # an entry of a map's `paths`

# Limits that apply before each box gets its main way in and out.
_BOXES = 26
_ARROWS = 32
_ARROWS_AT_A_BOX = 8
_FAINTEST = 0.02  # of the count of the most frequent arrow
_LAYER = 0.52  # inches, as the next two
_BOX_HEIGHT = 0.5
_HEAD = 0.08  # of an arrow
_LINE_CHARACTERS = 24
_UNITS = {"d": 1, "h": 24, "min": 1440, "s": 86_400}  # in a day

_PATHS_LISTED = 20
_HEADINGS = {
    "mae": "Mean absolute error (days)",
    "trivial_mae": "Of the trivial guess",
    "coverage": "Within the 80% interval",
    "auc": "AUC",
    "accuracy": "Accuracy",
    "top3_accuracy": "Top-3 accuracy",
}


@dataclass(frozen=True)
class Layout:
    """Places as (inches across, layer). Boxes lie in even layers and labels in odd ones."""

    boxes: dict[str, tuple[float, int]]
    routes: dict[Arrow, np.ndarray]  # (points, 2) from box to box; the label is at the second


def lay_out(arrows: Sequence[Arrow], top: str, bottom: str) -> Layout:
    """`arrows` come in order of importance, and the first ones are the likeliest to point down."""
    layers: dict[Hashable, int] = {name: 2 * rank for name, rank in _ranks(arrows, top, bottom)}
    names = list(map(str, layers))
    widths: dict[Hashable, float] = dict.fromkeys(names, BOX)
    chains = {}
    for source, target in arrows:
        step = 1 if layers[target] > layers[source] else -1
        points: list[Hashable] = []
        for layer in range(layers[source] + step, layers[target], step):
            point = source, target, layer
            layers[point] = layer
            widths[point] = _LINE if points else _LABEL
            points.append(point)
        chains[source, target] = [source, *points, target]

    across = _spread(layers, widths, list(chains.values()))
    return Layout(
        boxes={name: (across[name], layers[name]) for name in names},
        routes={
            arrow: np.array([(across[point], layers[point]) for point in chain])
            for arrow, chain in chains.items()
        },
    )


def _ranks(arrows: Sequence[Arrow], top: str, bottom: str) -> list[tuple[str, int]]:
    """Each box lies below all that point to it, but for the arrows that would close a cycle."""
    above: dict[str, set[str]] = {name: set() for arrow in arrows for name in arrow}
    for source, target in _from_the_top(arrows, top):
        if target in above[source]:
            continue
        for name, others in above.items():
            if name == target or target in others:
                others |= above[source] | {source}
    for name, others in above.items():
        if name == bottom:
            others |= above.keys() - {bottom}
        elif name != top and top in above:
            others.add(top)
    ranks: dict[str, int] = {}
    for name in TopologicalSorter(above).static_order():
        ranks[name] = 1 + max((ranks[other] for other in above[name]), default=-1)
    return sorted(ranks.items())


def _from_the_top(arrows: Sequence[Arrow], top: str) -> Iterator[Arrow]:
    """The arrows in their order, but each only once its source has been reached, if it can be."""
    waiting = list(arrows)
    reached = {top}
    while waiting:
        arrow = next((arrow for arrow in waiting if arrow[0] in reached), waiting[0])
        waiting.remove(arrow)
        reached.update(arrow)
        yield arrow


def _spread(
    layers: dict[Hashable, int], widths: dict[Hashable, float], chains: list[list[Hashable]]
) -> dict[Hashable, float]:
    """Move each point, layer by layer, as near to its neighbours as the others leave room for."""
    neighbours = defaultdict(list)
    members = defaultdict(list)
    for chain in chains:
        for first, second in pairwise(chain):
            neighbours[first].append(second)
            neighbours[second].append(first)
    for point, layer in layers.items():
        members[layer].append(point)

    across = dict.fromkeys(layers, 0.0)
    for sweep in range(2 * _SWEEPS):
        direction = -1 if sweep % 2 else 1
        for layer in sorted(members)[::direction]:
            wanted = {}
            for point in members[layer]:
                # Following one side alone untangles the arrows; following both straightens them.
                behind = [n for n in neighbours[point] if layers[n] == layer - direction]
                followed = behind if behind and sweep < _SWEEPS else neighbours[point]
                wanted[point] = float(np.mean([across[other] for other in followed]))
            row = sorted(members[layer], key=wanted.__getitem__)
            row_widths = np.array([widths[point] for point in row])
            packed = row_widths.cumsum() - row_widths / 2
            shifts = isotonic_regression([wanted[point] for point in row] - packed).x
            across.update(zip(row, (packed + shifts).tolist(), strict=True))
    return across


def duration(days: float) -> str:
    """In the largest unit of which there are at least two."""
    for unit, per_day in _UNITS.items():
        if days * per_day >= 2:
            return f"{days * per_day:,.0f} {unit}"
    return f"{days * _UNITS['s']:.0f} s"


def map_chart(found: dict[str, Any]) -> Chart | None:
    """From a result's `map`. None if no path leads from one activity to another."""
    arrows = _shown([path for path in found["paths"] if path["from"] != path["to"]])
    if not arrows:
        return None
    layout = lay_out([(path["from"], path["to"]) for path in arrows], START, END)
    loops = {path["to"]: path for path in found["paths"] if path["from"] == path["to"]}
    drawn_paths = [*arrows, *(loops[name] for name in loops if name in layout.boxes)]
    points = np.concatenate(list(layout.routes.values()))
    left = points[:, 0].min() - BOX / 2
    right = points[:, 0].max() + BOX / 2
    top = -_BOX_HEIGHT
    bottom = points[:, 1].max() * _LAYER + _BOX_HEIGHT

    caption = _caption(found, drawn_paths, len(layout.boxes.keys() - {START, END}))
    with chart("The most frequent paths", caption, bottom - top, width=right - left) as drawn:
        drawn.axes.set(xlim=(left, right), ylim=(bottom, top))
        drawn.axes.set_axis_off()
        for path in arrows:
            route = layout.routes[path["from"], path["to"]]
            _draw_arrow(drawn.axes, route, path, path["count"] / arrows[0]["count"])
        for name, (across, layer) in layout.boxes.items():
            note = f"{found['visits'][name]:,}" if found["visits"][name] else ""
            if name in loops:
                note += f"  ↻ {', '.join(_numbers(loops[name]))}"
            _draw_box(drawn.axes, across, layer * _LAYER, name, note)
    return drawn


def _shown(paths: list[Path]) -> list[Path]:
    """As many of the most frequent as stay readable, with a start, an end and few loose ends."""
    shown: list[Path] = []
    boxes: set[str] = set()

    def add_first(candidates: list[Path]) -> None:
        for path in candidates[:1]:
            boxes.update((path["from"], path["to"]))
            if path not in shown:
                shown.append(path)

    add_first([path for path in paths if path["from"] == START])
    add_first([path for path in paths if path["to"] == END])
    for path in paths:
        ends = {path["from"], path["to"]}
        busiest = max(sum(end in (p["from"], p["to"]) for p in shown) for end in ends)
        fits = len(shown) < _ARROWS and len(boxes | ends) <= _BOXES and busiest < _ARROWS_AT_A_BOX
        if fits and path["count"] >= _FAINTEST * paths[0]["count"]:
            add_first([path])
    among = [path for path in paths if {path["from"], path["to"]} <= boxes]
    for name in sorted(boxes):
        for side in ("from", "to"):
            add_first([path for path in among if path[side] == name])
    return [path for path in paths if path in shown]


def _caption(found: dict[str, Any], paths: list[Path], activities: int) -> str:
    share = sum(path["count"] for path in paths) / found["steps"]
    covered = "" if found["noised"] else f", and {share:.0%} of the steps"
    sentences = [
        f"{activities} of {found['activities']:,} activities{covered}.",
        "The numbers say how often each occurred. An orange arrow leads back.",
    ]
    if any(path["median_days"] is not None for path in paths):
        sentences.append("Times are median waits.")
    if any(path["from"] == path["to"] for path in paths):
        sentences.append("↻ is an activity that follows itself.")
    if found["noised"]:
        sentences.append(
            "The counts are estimates that carry noise, and paths that it could hide are left out."
        )
    return " ".join(sentences)


def _numbers(path: Path) -> list[str]:
    waits = [] if path["median_days"] is None else [duration(path["median_days"])]
    return [f"{path['count']:,}", *waits]


def _draw_arrow(axes: Axes, route: np.ndarray, path: Path, weight: float) -> None:
    across = route[:, 0].copy()
    down = route[:, 1] * _LAYER
    direction = np.sign(down[-1] - down[0])
    # It meets each box on the side that it comes from.
    for end, beside, inward in (0, 1, direction), (-1, -2, -direction):
        across[end] += 0.4 * BOX * np.tanh((across[beside] - across[end]) / BOX)
        down[end] += inward * (_BOX_HEIGHT / 2 + 0.02)
    heights = direction * down
    fine = np.linspace(heights[0], heights[-1], 40 * len(route))
    curve = np.column_stack([PchipInterpolator(heights, across)(fine), direction * fine])

    colour = COLOURS[0] if direction > 0 else COLOURS[2]
    width = 0.6 + 2.4 * weight**0.5
    neck = np.flatnonzero(np.linalg.norm(curve - curve[-1], axis=1) > _HEAD)[-1]
    axes.plot(*curve[: neck + 2].T, color=colour, linewidth=width, solid_capstyle="butt", zorder=1)
    head = {"arrowstyle": "-|>", "color": colour, "shrinkA": 0, "shrinkB": 0, "linewidth": 0}
    axes.annotate("", curve[-1], curve[neck], arrowprops=head | {"mutation_scale": 14 + width})
    backing = {"facecolor": "white", "edgecolor": "none", "pad": 0.8, "alpha": 0.9}
    text = "\n".join(_numbers(path))
    axes.text(across[1], down[1], text, ha="center", va="center", fontsize=7, bbox=backing)


def _draw_box(axes: Axes, across: float, down: float, name: str, note: str) -> None:
    width = BOX - 0.14
    fill = "#e3e7ec" if name in (START, END) else "#eff6fb"
    corner = across - width / 2, down - _BOX_HEIGHT / 2
    rounded = "round,pad=0,rounding_size=0.08"
    axes.add_patch(FancyBboxPatch(corner, width, _BOX_HEIGHT, rounded, fc=fill, ec="#8a939e"))
    lines = textwrap.wrap(label(name, 2 * _LINE_CHARACTERS - 6), _LINE_CHARACTERS, max_lines=2)
    centred: dict[str, Any] = {"ha": "center", "va": "center", "linespacing": 1.0}
    axes.text(across, down - 0.07, "\n".join(lines), fontsize=7.5, **centred)
    axes.text(across, down + 0.16, note, fontsize=6.5, color="#4a5563", **centred)


def journey_sections(result: dict[str, Any]) -> list[Section]:
    """The map and the quality by progress, where the result has them."""
    journey = result.get("journey")
    if not journey:
        return []
    return [
        Section("The journeys", _map(journey["map"])),
        Section("By how far a case has come", _by_progress(journey["by_progress"])),
    ]


def _map(found: dict[str, Any] | None) -> list[Block]:
    if found is None:
        return []
    drawn = map_chart(found)
    if drawn is None:
        return ["No path between two activities is frequent enough to be shown."]
    listed = found["paths"][:_PATHS_LISTED]
    rows = []
    for path in listed:
        wait = "" if path["median_days"] is None else duration(path["median_days"])
        rows.append([f"{path['from']} → {path['to']}", f"{path['count']:,}", wait])
    columns = 3 if any(row[2] for row in rows) else 2
    header = ["Path", "Times taken", "Median wait"][:columns]
    return [drawn, Table(header, [row[:columns] for row in rows], "result.json has further paths.")]


def _by_progress(stages: list[dict[str, Any]]) -> list[Block]:
    if not stages:
        return []
    shown = [name for name in _HEADINGS if name in stages[0]]
    if "mae" in shown:
        shown = ["mae", "trivial_mae", "coverage"]
    rows = [
        [_events(*stage["events"]), f"{stage['rows']:,.0f}", *(number(stage[n]) for n in shown)]
        for stage in stages
    ]
    return [Table(["Events so far", "Test rows", *(_HEADINGS[name] for name in shown)], rows)]


def _events(first: int, last: int | None) -> str:
    if last is None:
        return f"{first} or more"
    return str(first) if first == last else f"{first} to {last}"
