import base64
import csv
import json
import re
import shlex
import shutil
import subprocess
import sys
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from sklearn import calibration, metrics

import fl_app
from fl_app.__main__ import main
from fl_app.errors import UserError
from fl_app.reports.page import command, label
from fl_app.server import tracking
from fl_app.studies.curves import GRID, curves_of
from fl_app.targets.class_scores import ClassScores

CLIENTS = ["<script>alert(1)</script>", "=1+cmd|x", "$\\frac{a$ 银行", "_[red]x\x1b[31m"]
CLASSES = ["$a_$ & <b>", "@SUM(A1)"]


class Document(HTMLParser):
    def __init__(self, file):
        super().__init__()
        self.tags, self.addresses, self.text, self.pictures = set(), [], [], {}
        self.feed(file.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        found = dict(attributes)
        self.addresses += [found[name] for name in ("src", "href") if name in found]
        if tag == "img":
            picture = ElementTree.fromstring(base64.b64decode(found["src"].partition(",")[2]))
            self.pictures[found["alt"]] = [text.strip() for text in picture.itertext()]

    def handle_data(self, data):
        self.text += [data] if data.strip() else []


@pytest.fixture(scope="module")
def awkward(tmp_path_factory):
    """Settings for a file whose names are markup, formulas and control codes."""
    file, rng = tmp_path_factory.mktemp("data") / "it's <i>.csv", np.random.default_rng(0)
    x = rng.normal(size=800)
    labels = np.array(CLASSES)[(x + rng.normal(size=800) > 1).astype(int)]
    pd.DataFrame({"x": x, "<u>": labels, "who": CLIENTS * 200}).to_csv(file, index=False)
    return ["task=fraud", f"data.path={file}", "data.label=<u>", "data.client=who", "rounds=3"]


@pytest.fixture(scope="module")
def comparison(awkward, tmp_path_factory):
    folder = tmp_path_factory.mktemp("comparison")
    return fl_app.compare(*awkward, "seeds=2", "tracking=tensorboard", f"output={folder}")


def test_a_comparisons_report_has_the_verdict_first_and_every_chart(comparison, awkward):
    page = Document(comparison.folder / "report.html")
    assert page.text.index(comparison.result["verdict"][0]) < page.text.index("The models")
    assert {
        "AUC on everyone's test rows",
        "Each client's gain on its own test rows",
        "Each client's size and label mix",
        "ROC curve",
        "Precision and recall",
        "Calibration",
    } <= set(page.pictures)
    assert comparison.means["auc"]["majority"] == 0.5
    assert {"Federated", "Pooled data", "Majority class"} <= {
        *page.pictures["Validation AUC by round"]
    }
    repeated = ["fl-app", "compare", *awkward, "seeds=2", "tracking=tensorboard"]
    assert shlex.split(page.text[-1]) == repeated


def test_a_report_asks_nothing_of_the_network(comparison):
    file = comparison.folder / "report.html"
    assert all(address.startswith("data:") for address in Document(file).addresses)
    assert not re.search(r"url\(|@import|https?:", file.read_text("utf-8"))


def test_names_stay_text_in_the_page_the_charts_and_the_csv(comparison):
    page = Document(comparison.folder / "report.html")
    assert not {"script", "i", "u"} & page.tags
    assert set(CLIENTS[:3]) <= set(page.text)
    assert {*CLIENTS[1:3], *CLASSES} <= set(page.pictures["Each client's size and label mix"])
    with (comparison.folder / "figures.csv").open(encoding="utf-8") as file:
        names = {row["client"] for row in csv.DictReader(file)}
    assert "'=1+cmd|x" in names and "=1+cmd|x" not in names


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_a_report_fits_a_phone_and_its_pictures_load(comparison, tmp_path):
    probe = tmp_path / "probe.html"
    probe.write_text(
        f'<iframe width="360" src="{(comparison.folder / "report.html").as_uri()}" onload="'
        "const page = this.contentDocument;"
        "document.title = [page.documentElement.scrollWidth <= 360,"
        '[...page.images].every(image => image.naturalWidth > 0), page.images.length]"></iframe>'
    )
    flags = "--headless --disable-gpu --disable-background-networking --dump-dom"
    root = ["--no-sandbox"] * (probe.stat().st_uid == 0)
    local = ["--allow-file-access-from-files", f"--user-data-dir={tmp_path / 'profile'}"]
    browser = ["chromium", *flags.split(), *root, *local, probe.as_uri()]
    shown = subprocess.run(browser, capture_output=True, text=True, timeout=120).stdout
    assert "<title>true,true,9</title>" in shown


@pytest.mark.slow
def test_a_runs_report_needs_neither_its_model_nor_its_code(awkward, tmp_path):
    run = fl_app.train(*awkward, f"output={tmp_path}")
    assert not (tmp_path / "report.html").exists()
    shutil.rmtree(tmp_path / "model")
    config = tmp_path / "config.yaml"
    config.write_text(config.read_text().replace("fl_app.tasks.models.MLP", "this.Model"))
    script = (
        "import sys; from fl_app.__main__ import main; main(sys.argv[1:]);"
        "assert not {'this', 'torch'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, "report", f"run={tmp_path}"], check=True)
    page = Document(tmp_path / "report.html")
    assert any(f"AUC {run.result['test']['auc']:.3f}" in text for text in page.text)
    assert {"Validation loss by round", "ROC curve", "Calibration"} <= set(page.pictures)
    assert "Majority class" in page.pictures["Validation AUC by round"]
    assert {*CLIENTS[1:3], *CLASSES} <= set(page.pictures["Each client's size and label mix"])
    assert [client["rows"] for client in run.result["per_client"]] == [200] * 4


@pytest.mark.parametrize("hiding", ["secure_sum=true", "dp=record dp.epsilon=8"])
def test_a_private_run_says_nothing_of_its_clients(awkward, federate, hiding):
    assert federate(*awkward, "rounds=1", *hiding.split()).result["per_client"] == []


def test_the_shown_command_gives_the_shell_every_name_as_it_was():
    names = ["data.delimiter=\t", 'data.label=it\'s\n"Höhe" \\n $x', "data.client=a  b"]
    shown = command("train", names)
    assert shown.isprintable()
    echo = ["bash", "-c", shown.replace("fl-app train", "printf '%s|'")]
    assert subprocess.check_output(echo).decode().split("|")[:-1] == names


def test_long_names_that_differ_at_the_end_stay_apart_in_charts():
    north, south = (label(f"Savings bank of the coast, {end}") for end in ("north", "south"))
    assert north != south and len(north) == 24


def test_a_run_of_many_classes_is_reported_class_by_class(tmp_path):
    run = fl_app.train("task=journey", "data.size=200", "rounds=2", f"output={tmp_path}")
    assert {"<end>", "Recall"} <= set(Document(run.report()).text)


@pytest.mark.parametrize("content", [None, "[]", '{"kind": "os"}', '{"kind": "comparison"}'])
def test_a_folder_without_results_gets_a_sentence(tmp_path, capsys, content):
    if content:
        (tmp_path / "result.json").write_text(content)
    assert main(["report", f"run={tmp_path}"]) == 1
    assert str(tmp_path) in capsys.readouterr().err


def test_curves_are_those_of_scikit_learn():
    rng = np.random.default_rng(0)
    truth = (rng.random(4000) < 0.2).astype(int)
    margins = rng.normal(2 * truth - 2, 1.5)
    curves = curves_of(ClassScores.of(np.column_stack([0 * margins, margins]), truth))
    false, true, _ = metrics.roc_curve(truth, margins)
    assert curves["roc"] == pytest.approx(np.interp(GRID, false, true), abs=0.005)
    expected = metrics.average_precision_score(truth, margins)
    assert np.mean(curves["precision"][1:]) == pytest.approx(expected, abs=0.005)
    observed, predicted = calibration.calibration_curve(
        truth, 1 / (1 + np.exp(-margins)), n_bins=10
    )
    rows, *sums = np.array(curves["calibration"])
    assert np.array(sums) / rows == pytest.approx(np.array([predicted, observed]), abs=0.02)


def scalars(folder, tag):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    return {
        event.step: event.value for event in EventAccumulator(str(folder)).Reload().Scalars(tag)
    }


def test_tensorboard_reads_a_runs_history_once_even_after_a_resume(awkward, tmp_path):
    fl_app.train(*awkward, "tracking=tensorboard", f"output={tmp_path}")
    run = fl_app.train(f"resume={tmp_path}", "rounds=5")
    assert len(list((tmp_path / "tensorboard").iterdir())) == 1
    found = scalars(tmp_path / "tensorboard", "validation/loss")
    assert found == pytest.approx(run.metrics["validation_loss"].to_dict())
    assert Document(run.report()).text[-1].endswith(" rounds=5")


def test_tensorboard_reads_a_comparisons_arms(comparison):
    learning = json.loads((comparison.folder / "curves.json").read_text())["learning"]
    pooled = next(run for run in learning if run["arm"] == "centralized")["history"]
    found = scalars(comparison.folder / "tensorboard" / "centralized" / "seed 0", "validation/auc")
    assert list(found.values()) == pytest.approx([row["validation_auc"] for row in pooled])


def test_a_missing_tensorboard_is_reported_before_training(awkward, tmp_path, monkeypatch):
    monkeypatch.setattr(tracking, "find_spec", lambda name: None)
    with pytest.raises(UserError, match="pip install tensorboard"):
        fl_app.train(*awkward, "tracking=tensorboard", f"output={tmp_path}")
    assert not list(tmp_path.iterdir())
