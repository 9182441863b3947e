"""The report of one training run."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fl_app.config.own_classes import is_own_class
from fl_app.config.settings import read_config, resolve
from fl_app.reports.card_report import card_sections
from fl_app.reports.charts import COLOUR, learning_chart, mix_chart, score_charts
from fl_app.reports.page import Block, Chart, Page, Section, Table, chart, command
from fl_app.server.summary import facts, intervals_of, remarks, with_interval
from fl_app.server.trivial import telling_metric
from fl_app.studies.curves import curves_of
from fl_app.studies.wording import MEANINGS, counted, heading, number
from fl_app.targets.class_scores import ClassScores
from fl_app.targets.metrics import LABELS, Metrics

_MAX_CLASSES_SHOWN = 30


def page(folder: Path, result: dict[str, Any]) -> Page:
    """The result beside the trivial guess, then curves, clients and classes."""
    config = read_config(folder)
    classes = result["classes"]
    scores = _test_scores(folder, len(classes)) if classes else None
    guess = scores.trivial_guess() if scores else result["trivial_guess"] or {}
    metric = telling_metric(positives=guess.get("average_precision")) if classes else "rmse"
    # A journey's classes may be only a means to predict a time.
    timed = bool(classes) and "mae" in (result["test"] or {})
    curve_metrics = ["loss"] if timed else [metric, "loss"]
    history = pd.read_csv(folder / "metrics.csv").dropna(axis="columns", how="all")
    charts = _training_charts(history, curve_metrics, guess)
    curves = curves_of(scores) if scores else None
    is_noised = bool(intervals_of(result))  # curves and classes would then show mostly noise
    if curves and not is_noised:
        charts += score_charts({"federated": curves}, classes[-1])
    lines = [[heading(name), value] for name, value in facts(result).items()]
    sections = [
        Section("The run", [Table([], lines)]),
        *_task_sections(config, result),
        Section("Curves", charts),
        Section("The clients", _clients(result)),
        Section(
            "The classes", [] if timed or is_noised or not scores else _classes(scores, classes)
        ),
        *card_sections(folder),
    ]
    clients = counted(result["clients"], "client")
    is_one_partys = "origin" in result
    return Page(
        title="A party's model" if is_one_partys else "A federated model",
        subtitle=f"Task {result['task']} on {result['data']}: {clients}",
        verdict=_verdict(result, metric, guess),
        sections=sections,
        command="" if is_one_partys else _command(config),
    )


def _task_sections(config: dict[str, Any], result: dict[str, Any]) -> list[Section]:
    """A built-in job draws its own. A user's class is never imported, so its run stores them."""
    target = config["task"]["_target_"]
    function = resolve(target).report_function if is_own_class(target) else None
    sections = resolve(function)(result) if function else []
    for stored in result.get("sections", ()):
        blocks: list[Block] = [str(stored["text"])] if "text" in stored else []
        if "rows" in stored:
            blocks.append(Table(stored.get("header", []), stored["rows"]))
        sections.append(Section(stored["title"], blocks))
    return sections


def _test_scores(folder: Path, classes: int) -> ClassScores:
    stored = json.loads((folder / "scores.json").read_bytes())
    vector = np.zeros(ClassScores.size(classes))
    vector[stored["cells"]] = stored["values"]
    return ClassScores(vector, classes)


def _command(config: dict[str, Any]) -> str:
    arguments = list(config["overrides"])
    if config["resume"]:  # the run keeps its first command, but may have been given more rounds
        arguments.append(f"rounds={config['rounds']}")
    return command("train", arguments)


def _verdict(result: dict[str, Any], metric: str, guess: Metrics) -> list[str]:
    test = result["test"]
    if test and "mae" in test and result["classes"]:
        metric, guess = "mae", {"mae": test.get("trivial_mae")}
    intervals = intervals_of(result)
    if metric in intervals:
        estimate = with_interval(test[metric], intervals[metric])
        sentences = [f"On the test rows the model's {LABELS[metric]} is {estimate}."]
        sentences.append(MEANINGS[metric])
    elif test and guess:
        sentences = [
            f"The model reaches {LABELS[metric]} {number(test[metric])} on "
            f"{counted(round(test['rows']), 'test row')}; the trivial guess gets "
            f"{number(guess[metric])}.",
            MEANINGS[metric],
        ]
    else:
        rounds = counted(result["rounds"], "round")
        sentences = [f"The model trained for {rounds}, and has no test metrics."]
    sentences += remarks(result)
    if not result["sites"] and "origin" not in result:
        sentences.append(
            "One run cannot say whether federating helps. For that, fl-app compare sets it against "
            "pooled data and each client alone."
        )
    if result["generated"]:
        sentences.append("The data is generated.")
    return sentences


def _training_charts(history: pd.DataFrame, metrics: list[str], guess: Metrics) -> list[Chart]:
    charts = []
    for name in metrics:
        if f"validation_{name}" in history:
            runs = {"federated": [history[f"validation_{name}"].tolist()]}
            shows_guess = guess and "rmse" not in guess
            if shows_guess:
                runs["majority"] = [[guess[name]]]
            caption = "The trivial guess is that of the test rows." if shows_guess else ""
            charts.append(learning_chart(name, runs, caption))
    if "train_loss" in history:
        colour = COLOUR["federated"]
        with chart("Training loss by round", "The mean over the clients' rows.") as drawn:
            drawn.axes.plot(history["round"], history["train_loss"], ".-", color=colour)
            drawn.axes.set(xlabel="Round", ylabel="Loss")
        charts.append(drawn)
    return charts


def _clients(result: dict[str, Any]) -> list[Block]:
    shown = result["per_client"]
    if not shown:
        return []
    mix = mix_chart(shown, result["classes"])
    if len(shown) < result["clients"]:
        return [f"The {len(shown)} largest of {result['clients']:,} clients.", mix]
    return [mix]


def _classes(scores: ClassScores, classes: list[str]) -> list[Block]:
    if scores.classes == 2 or not scores.rows:
        return []
    hits, guessed, actual = scores.counts()
    rows = []
    for index in np.argsort(-actual, kind="stable")[:_MAX_CLASSES_SHOWN]:
        recall = hits[index] / actual[index] if actual[index] else None
        precision = hits[index] / guessed[index] if guessed[index] else None
        rows.append([classes[index], f"{actual[index]:,.0f}", number(recall), number(precision)])
    caption = ""
    if len(rows) < len(classes):
        caption = f"The {len(rows)} most frequent of {len(classes)}."
    return [Table(["Class", "Test rows", "Recall", "Precision"], rows, caption)]
