"""The report of one training run."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fl_app.config.validation import read_config
from fl_app.protocol.metrics import Scores
from fl_app.reports.charts import COLOUR, learning_chart, mix_chart, score_charts
from fl_app.reports.curves import curves_of
from fl_app.reports.page import Chart, Page, Section, Table, chart, command
from fl_app.server.summary import LABELS, summary
from fl_app.studies.wording import MEANINGS, counted, heading, number

_MAX_CLASSES_SHOWN = 30


def page(folder: Path, result: dict[str, Any]) -> Page:
    config, history = read_config(folder), pd.read_csv(folder / "metrics.csv")
    classes, test = result["classes"], result["test"] or {}
    sparse = json.loads((folder / "scores.json").read_bytes())
    vector = np.zeros(Scores.size(len(classes)))
    vector[sparse["cells"]] = sparse["values"]
    scores = Scores(vector, len(classes))
    metric = "auc" if test.get("auc") is not None else "accuracy"
    guess = _trivial(scores)

    caption = "The trivial guess is that of the test rows."
    charts = [
        learning_chart(
            name,
            {"federated": [history[f"validation_{name}"].tolist()]}
            | ({"majority": [[guess[name]]]} if guess else {}),
            caption if guess else "",
        )
        for name in (metric, "loss")
        if f"validation_{name}" in history
    ]
    if "train_loss" in history:
        with chart("Training loss by round", "The mean over the clients' rows.") as loss:
            loss.axes.plot(history["round"], history["train_loss"], ".-", color=COLOUR["federated"])
            loss.axes.set(xlabel="Round", ylabel="Loss")
        charts.append(loss)
    if curves := curves_of(scores):
        charts += score_charts({"federated": curves}, classes[-1])
    sections = [
        Section("The run", [Table([], [[heading(k), v] for k, v in summary(result).items()])]),
        Section("Curves", charts),
        Section("The clients", _clients(result)),
        Section("The classes", _classes(scores, classes)),
    ]
    subtitle = f"Task {result['task']} on {result['data']}: {counted(result['clients'], 'client')}"
    verdict = _verdict(result, metric, guess)
    # A resumed run keeps its first command, but may have been given more rounds.
    arguments = config["overrides"] + [f"rounds={config['rounds']}"] * bool(config["resume"])
    return Page("A federated model", subtitle, verdict, sections, command("train", arguments))


def _verdict(result: dict[str, Any], metric: str, guess: dict[str, float]) -> list[str]:
    if test := result["test"]:
        sentences = [
            f"The model reaches {LABELS[metric]} {test[metric]:.3f} on "
            f"{counted(round(test['rows']), 'test row')}; the trivial guess gets "
            f"{guess[metric]:.3f}.",
            MEANINGS[metric],
        ]
    else:
        sentences = [
            f"The model trained for {counted(result['rounds'], 'round')}, and has no test figures."
        ]
    if not result["sites"]:
        sentences.append(
            "One run cannot say whether federating helps. For that, fl-app compare sets it against "
            "pooled data and each client alone."
        )
    return sentences + ["The data is generated."] * result["generated"]


def _clients(result: dict[str, Any]) -> list[str | Table | Chart]:
    if not (shown := result["per_client"]):
        return []
    some = f"The {len(shown)} largest of {result['clients']:,} clients."
    return [*[some] * (len(shown) < result["clients"]), mix_chart(shown, result["classes"])]


def _trivial(scores: Scores) -> dict[str, float]:
    if not scores.rows:
        return {}
    _, _, actual = scores.counts()
    shares = actual[actual > 0] / scores.rows
    return {"auc": 0.5, "accuracy": shares.max(), "loss": -shares @ np.log(shares)}


def _classes(scores: Scores, classes: list[str]) -> list[str | Table | Chart]:
    if scores.classes == 2 or not scores.rows:
        return []
    hits, guessed, actual = scores.counts()
    rows = [
        [classes[c], f"{actual[c]:,.0f}"]
        + [number(hits[c] / total[c] if total[c] else None) for total in (actual, guessed)]
        for c in np.argsort(-actual, kind="stable")[:_MAX_CLASSES_SHOWN]
    ]
    caption = f"The {len(rows)} most frequent of {len(classes)}." * (len(rows) < len(classes))
    return [Table(["Class", "Test rows", "Recall", "Precision"], rows, caption)]
