"""The report of a comparison."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from fl_app.reports.charts import (
    COLOUR,
    height_for,
    learning_chart,
    mix_chart,
    name_rows,
    score_charts,
)
from fl_app.reports.page import Chart, Page, Section, Table, chart, command
from fl_app.server.summary import LABELS
from fl_app.studies.compare.entries import ALL, ARMS, OWN
from fl_app.studies.intervals import NEGLIGIBLE, direction
from fl_app.studies.wording import MEANINGS, budget, counted, difference, heading, number, spread

Result = dict[str, Any]
_CURVED = ("federated", "centralized", "local", "scikit_learn")
_MARKS = {1: "▲ ", 0: "", -1: "▼ "}


def page(folder: Path, result: Result) -> Page:
    curves, metric = json.loads((folder / "curves.json").read_bytes()), result["metric"]
    tested = {arm: curves["test"][arm] for arm in _CURVED if arm in curves["test"]}
    learning = [_learning(curves["learning"], name) for name in (metric, "loss")]
    first = _gains(result, ALL) if result["per_client"] else learning.pop(0)
    tables = arms_table(result), _differences(result)
    sections = [
        Section("The models", [_bars(result), first, _terms(result), *tables]),
        Section("Alerts", _alerts(result)),
        Section("The clients", _clients(result)),
        Section("Curves", [*learning, *score_charts(tested, _class_names(result)[-1])]),
        Section("How this was measured", _method(result)),
    ]
    repeat = command("compare", result["overrides"])
    return Page("Would federating help?", subtitle(result), result["verdict"], sections, repeat)


def subtitle(result: Result) -> str:
    sizes = (result["rows"], "row"), (result["clients"], "client"), (len(result["seeds"]), "seed")
    return f"Task {result['task']} on {result['data']}: {', '.join(counted(*s) for s in sizes)}"


def arms_table(result: Result) -> Table:
    metrics = [name for name in LABELS if name in result["arms"]["federated"]]
    if len(result["classes"]) == 3:
        metrics.remove("top3_accuracy")
    return Table(
        ["Model", *(heading(LABELS[name]) for name in metrics)],
        [[ARMS[arm], *(spread(f[name]) for name in metrics)] for arm, f in result["arms"].items()],
        "Mean ± deviation over seeds, on everyone's test rows. " + MEANINGS[result["metric"]],
    )


def _terms(result: Result) -> str:
    terms = (
        "A client is one owner of data. Federated, the clients train one model and keep their "
        "data; pooled, they hand it all over. scikit-learn is another kind of model on pooled data."
    )
    return terms + bool(result["per_client"]) * (
        " Fine-tuned is the federated model after a client trains it further. A client's own rows "
        "are like what it sees today; everyone's rows add what the others see."
    )


def _bars(result: Result) -> Chart:
    metric, arms = result["metric"], result["arms"]
    name, metrics = heading(LABELS[metric]), [found[metric] for found in arms.values()]
    with chart(
        f"{name} on everyone's test rows", "Higher is better; lines are 95% intervals."
    ) as bars:
        means = [figure["mean"] or 0 for figure in metrics]
        bars.axes.barh(range(len(arms)), means, 0.62, color=[COLOUR[arm] for arm in arms])
        for place, figure in enumerate(metrics):
            if figure["low"] is not None:
                ends = np.clip([figure["low"], figure["high"]], 0, 1)
                bars.axes.plot(ends, [place] * 2, "|-", color="#1d2733", lw=1.1, ms=5)
            bars.axes.text(1.03, place, number(figure["mean"]), va="center")
        name_rows(bars.axes, [ARMS[arm] for arm in arms])
        bars.axes.set(xlim=(0, 1.01), xlabel=name)
    return bars


def _gains(result: Result, rows: str) -> Chart:
    clients, whose = result["per_client"], "its own" if rows == OWN else "everyone's"
    with chart(
        f"Each client's gain on {whose} test rows",
        "Right of the line is better than training alone.",
        height_for(clients),
    ) as gains:
        for shift, arm in (-0.14, "federated"), (0.14, "fine_tuned"):
            metrics = [client[rows][f"{arm}-local"] for client in clients]
            mean, low, high = (
                np.array([f[k] for f in metrics], float) for k in ("mean", "low", "high")
            )
            places = np.arange(len(clients)) + shift
            gains.axes.hlines(places, low.clip(-1), high.clip(max=1), COLOUR[arm], lw=1.4)
            gains.axes.plot(mean, places, "o", ms=5, color=COLOUR[arm], label=ARMS[arm])
        gains.axes.axvline(0, color=COLOUR["local"], lw=1.2)
        name_rows(gains.axes, [client["name"] for client in clients])
        gains.axes.set(xlabel=f"Change in {LABELS[result['metric']]}")
    return gains


def _differences(result: Result) -> Table:
    metric, own, rows = result["metric"], result["own_rows"], []
    for pair in result["differences"]:
        first, second = pair.split("-")
        metrics = [scope["differences"][pair][metric] for scope in (result, own) if scope]
        cells = [_marked(figure) for figure in metrics]
        rows.append([f"{ARMS[first]} − {ARMS[second].lower()}", *cells])
    header = [f"Difference in {LABELS[metric]}", "On everyone's rows", "On a client's own rows"]
    return Table(
        header[: len(rows[0])],
        rows,
        "Paired by seed, with 95% intervals; ▲ is clearly better and ▼ clearly worse.",
    )


def _alerts(result: Result) -> list[str | Table | Chart]:
    if len(result["classes"]) != 2:
        return []
    goal = budget(result["budget"]) if result["budget"] else "the best macro-F1"
    rates, counts = ("recall", "precision", "false_positive_rate"), ("alerts", "caught", "missed")
    rows = [
        [ARMS[arm]]
        + [number(metrics[name]["mean"]) for name in rates]
        + [number(metrics[name]["mean"], ",.0f") for name in counts]
        for arm, metrics in result["arms"].items()
        if arm not in ("majority", "successor", "chance")
    ]
    tested = result["arms"]["federated"]["rows"]["mean"]
    private = " Under privacy the federated threshold is 0.5." if result["privacy"] else ""
    return [
        f'An alert is a row predicted as "{_class_names(result)[1]}". Each threshold was set for '
        f"{goal} on the validation rows that the model's owner has.{private}",
        Table(
            ["Model", "Recall", "Precision", "False-positive rate", "Alerts", "Caught", "Missed"],
            rows,
            f"Means over seeds, on everyone's test rows (about {tested:,.0f}).",
        ),
    ]


def _clients(result: Result) -> list[str | Table | Chart]:
    if not (clients := result["per_client"]):
        return []
    tables = [
        Table(
            [
                f"On {whose} rows",
                "Alone",
                "Federated",
                "Fine-tuned",
                "Gain",
                "Gain after fine-tuning",
            ],
            [
                [client["name"]]
                + [number(client[rows][a]["mean"]) for a in ("local", "federated", "fine_tuned")]
                + [_marked(client[rows][f"{a}-local"]) for a in ("federated", "fine_tuned")]
                for client in clients
            ],
            f"{heading(LABELS[result['metric']])} by client. The 95% intervals are "
            f"widened to hold for {counted(len(clients), 'client')} at once.",
        )
        for rows, whose in ((OWN, "their own"), (ALL, "everyone's"))
    ]
    cut = ["Each seed cuts the clients anew; sizes are the first seed's."] * result["rehearsal"]
    return [*cut, mix_chart(clients, _class_names(result)), _gains(result, OWN), *tables]


def _learning(histories: list[Result], metric: str) -> Chart:
    runs: dict[str, list[Any]] = {}
    for run in histories:
        curve = [row.get(f"validation_{metric}") for row in run["history"]]
        runs.setdefault(run["arm"], []).append(curve)
    better = "Lower" if metric == "loss" else "Higher"
    return learning_chart(metric, runs, f"{better} is better. Faint lines are further seeds.")


def _method(result: Result) -> list[str | Table | Chart]:
    training = result["training"]
    rows = [
        [
            ARMS[arm],
            "; ".join(f"{method} ({count})" for method, count in trained["methods"].items()),
            number(trained["best_round"], ".0f"),
            f"{trained['capped']} of {trained['models']}",
        ]
        for arm, trained in training["arms"].items()
    ]
    private = (
        " The private federated model is the exception: it has a noisy schema and settings of its "
        "own, trains for a fixed number of rounds and keeps the last."
    )
    luck = (
        "Every seed is tested on the latest rows, so intervals come from resampling those rows."
        if training["by_time"]
        else "Seeds split one data set anew, so intervals carry Nadeau and Bengio's correction."
    )
    return [
        "Within a seed, every network has the same split and starting weights, and trains until "
        f"its validation {LABELS[training['select']]} has not improved for "
        f"{counted(training['patience'], 'round')} (longer if a round has only some clients), or "
        f"for {training['cap']:,} at most. It keeps its best round, and is scored on test rows "
        f"that no model trained on.{private * bool(result['privacy'])}",
        "The federation's settings may not suit one party, so the pooled model and each client "
        "alone also try Adam, and keep whichever validates better. A client alone validates on "
        "its own rows only.",
        f"{luck} A difference is clear if its interval excludes zero and it is at least "
        f"{NEGLIGIBLE}.",
        Table(["Model", "Trained by (how often)", "Median round kept", "Reached the cap"], rows),
    ]


def _class_names(result: Result) -> list[str]:
    """A class called 1 says little without its column."""
    column = result["label"]
    return [f"{column} = {c}" if column and len(c) == 1 else c for c in result["classes"]]


def _marked(figure: Result) -> str:
    return _MARKS[direction(figure)] + difference(figure)
