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
from fl_app.reports.page import Block, Chart, Page, Section, Table, chart, command
from fl_app.server.summary import Result
from fl_app.studies.compare.decision import party_arms
from fl_app.studies.compare.trial import ALL, ARMS, OWN
from fl_app.studies.wording import MEANINGS, budget, counted, difference, heading, number, spread
from fl_app.targets.metrics import IN_UNITS, LABELS, LOWER_IS_BETTER, OF_A_QUANTITY, labels_for
from fl_app.targets.significance import NEGLIGIBLE, advantage

_ARMS_WITH_CURVES = ("federated", "centralized", "local", "scikit_learn")
_ARMS_WITHOUT_ALERTS = ("majority", "successor", "chance")
_MARKS = {1: "▲ ", 0: "", -1: "▼ "}


def page(folder: Path, result: Result) -> Page:
    """The verdict, then the models, their alerts, the clients, curves and the method."""
    curves = json.loads((folder / "curves.json").read_bytes())
    tested = {arm: curves["test"][arm] for arm in _ARMS_WITH_CURVES if arm in curves["test"]}
    by_round = ["loss"] if result["metric"] == "mae" else [result["metric"], "loss"]
    if not result["classes"]:  # each model's loss is in a unit of its own
        by_round = ["r2", "rmse"]
    learning = [_learning(curves["learning"], name) for name in by_round]
    beside_bars = _gains(result, ALL) if result["per_client"] else learning.pop(0)
    models: list[Block] = [_bars(result), beside_bars, _glossary(result)]
    first: list[str] = result.get("decision") or result["verdict"]  # which format 2 lacks
    parties: list[Block] = [*party_tables(result)]
    further = {
        "The shared model by itself": result["verdict"][len(first) :],
        "The models": [*models, arms_table(result), _differences(result)],
        "Alerts": _alerts(result),
        "The clients": _clients(result),
        "Curves": [*learning, *(score_charts(tested, _class_names(result)[-1]) if tested else ())],
        "How this was measured": method(result),
    }
    sections = [Section("Each client, on its own rows", parties)]
    sections += [Section(title, blocks, folded=bool(parties)) for title, blocks in further.items()]
    repeat = command("compare", result["overrides"])
    return Page("Would federating help?", subtitle(result), first, sections, repeat)


def party_tables(result: Result) -> list[Table]:
    """What each client gets on its own rows, and with two classes what their alerts catch."""
    if not (result["own_rows"] and "decision" in result):
        return []
    own, metric = result["own_rows"], result["metric"]
    columns = {"local": "Alone"} | {arm: heading(how) for arm, how in party_arms(result).items()}
    if "centralized" in own["arms"]:
        columns["centralized"] = "Pooled"

    def cell(level: Result, gain: Result | None) -> str:
        return (_MARKS[advantage(gain, metric)] if gain else "") + number(level["mean"])

    gains = {arm: own["differences"].get(f"{arm}-local", {}).get(metric) for arm in columns}
    rows = [["Average client", *(cell(own["arms"][arm][metric], gains[arm]) for arm in columns)]]
    for client in result["per_client"]:
        found = client[OWN]
        cells = [cell(found[arm], found.get(f"{arm}-local")) for arm in columns]
        rows.append([client["name"], *cells])
    caption = f"▲ is clearly better than alone, and ▼ clearly worse. {MEANINGS[metric]}"
    if "deployed" in columns and result["deployment"]:
        caption += " A default deployment has differential privacy; exact sums have none."
    if "centralized" in columns:
        caption += " Pooled is one model for all, from everyone's rows."
    tables = [Table([heading(LABELS[metric]), *columns.values()], rows, caption)]
    return [*tables, _caught(result, columns)] if result["own_alerts"] else tables


def _caught(result: Result, columns: dict[str, str]) -> Table:
    sums = [result["own_alerts"]["arms"][arm] for arm in columns]
    means = [{name: estimate["mean"] for name, estimate in arm.items()} for arm in sums]
    alone = means[0]
    what = "Frauds" if result["payments"] else f'Rows of "{_class_names(result)[1]}"'
    names = {"caught": f"{what} caught, of {alone['caught'] + alone['missed']:,.0f}"}
    if alone.get("fraud_value"):
        names["value_caught"] = f"Money caught, of {alone['fraud_value']:,.0f}"
    if "money_saved" in alone:
        names["money_saved"] = "Money saved after reviews"
    names["alerts"] = "Alerts raised"
    rows = [[text, *(number(arm[name], ",.0f") for arm in means)] for name, text in names.items()]
    caption = f"Each threshold was set for {_goal(result)}."
    return Table(["These clients together", *columns.values()], rows, caption)


def _goal(result: Result) -> str:
    return budget(result["budget"]) if result["budget"] else "the best macro-F1"


def subtitle(result: Result) -> str:
    """What was compared, in a line."""
    sizes = [
        counted(result["rows"], "row"),
        counted(result["clients"], "client"),
        counted(len(result["seeds"]), "seed"),
    ]
    return f"Task {result['task']} on {result['data']}: {', '.join(sizes)}"


def arms_table(result: Result) -> Table:
    """A row for each arm and a column for each metric."""
    names = [name for name in LABELS if name in result["arms"]["federated"]]
    labels = labels_for(names)
    if "rmse" in names:
        names = list(OF_A_QUANTITY)
    elif "mae" in names:  # the other metrics are those of the classes that durations are cut into
        names = ["mae", "coverage"]
    elif len(result["classes"]) == 3:
        names.remove("top3_accuracy")
    header = ["Model", *(heading(labels[name]) for name in names)]
    rows = [
        [_arms(result)[arm], *(spread(metrics[name]) for name in names)]
        for arm, metrics in result["arms"].items()
    ]
    caption = f"Mean ± deviation over seeds, on everyone's test rows. {MEANINGS[result['metric']]}"
    return Table(header, rows, caption)


def _glossary(result: Result) -> str:
    text = (
        "A client is one owner of data. Federated, the clients train one model and keep their "
        "data; pooled, they hand it all over. scikit-learn is another tool's model on pooled data."
    )
    if result["per_client"]:
        text += (
            " Fine-tuned is the federated model after a client trains it further. A client's own "
            "rows are like what it sees today; everyone's rows add what the others see."
        )
    if "decision" in result and result["per_client"]:
        text += (
            " A client's blend mixes its own model with the federated one. After a deployment it "
            "has such a blend with a shared model that was trained under differential privacy."
        )
    elif "best" in result["arms"]:
        text += (
            " A client's best is the federated, the fine-tuned or its lone model, whichever does "
            "best on its own validation rows."
        )
    return text


def _bars(result: Result) -> Chart:
    arms = result["arms"]
    name = heading(LABELS[result["metric"]])
    estimates = [metrics[result["metric"]] for metrics in arms.values()]
    caption = f"{_better(result['metric'])} is better; lines are 95% intervals."
    with chart(f"{name} on everyone's test rows", caption) as drawn:
        means = [estimate["mean"] or 0 for estimate in estimates]
        end = 1.1 * max(means) if result["metric"] in IN_UNITS else 1.0
        drawn.axes.barh(range(len(arms)), means, 0.62, color=[COLOUR[arm] for arm in arms])
        for row, estimate in enumerate(estimates):
            if estimate["low"] is not None:
                ends = np.clip([estimate["low"], estimate["high"]], 0, end)
                drawn.axes.plot(ends, [row, row], "|-", color="#1d2733", lw=1.1, ms=5)
            drawn.axes.text(1.03 * end, row, number(estimate["mean"]), va="center")
        name_rows(drawn.axes, [_arms(result)[arm] for arm in arms])
        drawn.axes.set(xlim=(0, 1.01 * end), xlabel=name)
    return drawn


def _gains(result: Result, rows: str) -> Chart:
    clients = result["per_client"]
    whose = "its own" if rows == OWN else "everyone's"
    title = f"Each client's gain on {whose} test rows"
    side = "Left" if result["metric"] in LOWER_IS_BETTER else "Right"
    caption = f"{side} of the line is better than training alone."
    with chart(title, caption, height_for(clients)) as drawn:
        for shift, arm in (-0.14, "federated"), (0.14, _party_arm(result)):
            gains = [client[rows][f"{arm}-local"] for client in clients]
            values = [[gain["mean"], gain["low"], gain["high"]] for gain in gains]
            means, lows, highs = np.array(values, float).T
            places = np.arange(len(clients)) + shift
            drawn.axes.hlines(places, lows, highs, COLOUR[arm], lw=1.4)
            drawn.axes.plot(means, places, "o", ms=5, color=COLOUR[arm], label=_arms(result)[arm])
        drawn.axes.axvline(0, color=COLOUR["local"], lw=1.2)
        name_rows(drawn.axes, [client["name"] for client in clients])
        drawn.axes.set(xlabel=f"Change in {LABELS[result['metric']]}")
    return drawn


def _party_arm(result: Result) -> str:
    """What a client would use. Older comparisons lack the first of these, or two."""
    return next(arm for arm in ("deployed", "best", "fine_tuned") if arm in result["arms"])


def _differences(result: Result) -> Table:
    metric = result["metric"]
    scopes = {"On everyone's rows": result}
    if result["own_rows"]:
        scopes["On a client's own rows"] = result["own_rows"]
    rows = []
    for pair in result["differences"]:
        first, second = pair.split("-")
        cells = [_marked(scope["differences"][pair][metric], metric) for scope in scopes.values()]
        rows.append([f"{_arms(result)[first]} − {_arms(result)[second].lower()}", *cells])
    caption = "Paired by seed, with 95% intervals; ▲ is clearly better and ▼ clearly worse."
    return Table([f"Difference in {LABELS[metric]}", *scopes], rows, caption)


def _alerts(result: Result) -> list[Block]:
    if len(result["classes"]) != 2:
        return []
    text = (
        f'An alert is a row predicted as "{_class_names(result)[1]}". Each threshold was set for '
        f"{_goal(result)} on the validation rows that the model's owner has."
    )
    if result["privacy"]:
        text += " The private model's threshold rests on no exact count."
    rows = []
    for arm, metrics in result["arms"].items():
        if arm not in _ARMS_WITHOUT_ALERTS:
            means = {name: estimate["mean"] for name, estimate in metrics.items()}
            rates = [number(means[name]) for name in ("recall", "precision", "false_positive_rate")]
            counts = [number(means[name], ",.0f") for name in ("alerts", "caught", "missed")]
            rows.append([_arms(result)[arm], *rates, *counts])
    header = ["Model", "Recall", "Precision", "False-positive rate", "Alerts", "Caught", "Missed"]
    tested = result["arms"]["federated"]["rows"]["mean"]
    caption = f"Means over seeds, on everyone's test rows (about {tested:,.0f})."
    return [text, Table(header, rows, caption)]


def _clients(result: Result) -> list[Block]:
    clients = result["per_client"]
    if not clients:
        return []
    blocks: list[Block] = [mix_chart(clients, _class_names(result)), _gains(result, OWN)]
    if result["rehearsal"]:
        blocks.insert(0, "Each seed cuts the clients anew; sizes are the first seed's.")
    return [*blocks, _client_table(result, OWN), _client_table(result, ALL)]


def _client_table(result: Result, rows: str) -> Table:
    clients = result["per_client"]
    arm = _party_arm(result)
    means = {"local": "Alone", "federated": "Federated", arm: _arms(result)[arm]}
    gains = {
        "federated-local": "Gain, federated",
        f"{arm}-local": f"Gain, {_arms(result)[arm].lower()}",
    }
    whose = "their own" if rows == OWN else "everyone's"
    header = [f"On {whose} rows", *means.values(), *gains.values()]
    cells = [
        [
            client["name"],
            *(number(client[rows][arm]["mean"]) for arm in means),
            *(_marked(client[rows][pair], result["metric"]) for pair in gains),
        ]
        for client in clients
    ]
    caption = (
        f"{heading(LABELS[result['metric']])} by client. The 95% intervals are widened to hold "
        f"for {counted(len(clients), 'client')} at once."
    )
    return Table(header, cells, caption)


def _learning(histories: list[Result], metric: str) -> Chart:
    runs: dict[str, list[Any]] = {}
    for run in histories:
        curve = [row.get(f"validation_{metric}") for row in run["history"]]
        runs.setdefault(run["arm"], []).append(curve)
    caption = f"{_better(metric)} is better. Faint lines are further seeds."
    return learning_chart(metric, runs, caption)


def _better(metric: str) -> str:
    return "Lower" if metric in LOWER_IS_BETTER else "Higher"


def _arms(result: Result) -> dict[str, str]:
    return ARMS if result["classes"] else ARMS | {"majority": "The label's mean"}


def _class_names(result: Result) -> list[str]:
    """A class called 1 says little without its column."""
    column = result["label"]
    return [
        f"{column} = {name}" if column and len(name) == 1 else name for name in result["classes"]
    ]


def _marked(estimate: Result, metric: str) -> str:
    return _MARKS[advantage(estimate, metric)] + difference(estimate)


def method(result: Result) -> list[Block]:
    """Paragraphs on training, on the lone models and on intervals, then a table of the models."""
    return [_training(result), _alone(result), _intervals(result), _models(result)]


def _training(result: Result) -> str:
    training = result["training"]
    limit = f"for {counted(training['cap'], 'round')} at most"
    if training["patience"]:
        limit += f", or until {training['patience']} of them have brought no gain"
    text = (
        f"Within a seed, every model has the same split. The chosen model trains {limit}. It "
        f"keeps the round with the best validation {LABELS[training['select']]}, and is scored "
        "on test rows that no model trained on."
    )
    if result["privacy"]:
        text += (
            " The private federated model is the exception: it has a noisy schema and settings "
            "of its own, trains for a fixed number of rounds and keeps the last."
        )
    return text


def _alone(result: Result) -> str:
    text = (
        "The federation's settings may not suit one client, so a network that trains alone or "
        "on pooled data also tries Adam, and keeps whichever validates better."
    )
    if "best" in result["arms"]:  # which older comparisons lack
        text += (
            " A client alone has its own vocabulary and scaling, tries the task's default model "
            "beside the chosen one, and validates on its own rows only."
        )
    return text


def _intervals(result: Result) -> str:
    if result["training"]["by_time"]:
        source = "Every seed is tested on the same rows, so intervals come from resampling them."
    else:
        source = "Seeds split one data set anew, so intervals carry Nadeau and Bengio's correction."
    return (
        f"{source} A difference is clear if its interval excludes zero and it is at least "
        f"{NEGLIGIBLE}."
    )


def _models(result: Result) -> Table:
    rows = []
    for arm, trained in result["training"]["arms"].items():
        methods = "; ".join(f"{name} ({count})" for name, count in trained["methods"].items())
        cut_short = f"{trained['capped']} of {trained['models']}"
        rows.append([_arms(result)[arm], methods, number(trained["best_round"], ".0f"), cut_short])
    return Table(["Model", "Trained as (how often)", "Median round kept", "Cut short"], rows)
