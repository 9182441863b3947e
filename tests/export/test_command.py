"""`fl-app export`, on stored models, from Node and on the public sets."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

import fl_app
from fl_app.config.data import Reading
from fl_app.data.reading import read_table
from fl_app.export import module_graphs
from tests import manual

STORED = Path(__file__).parents[1]
NODE_PACKAGE = "onnxruntime-node@1.31.1"


@pytest.mark.parametrize(
    "stored", ["format_1/fraud", "format_1/journey", "format_2/private_trees", "format_2/ngrams"]
)
def test_the_file_gives_the_scores_of_its_vectors_and_says_what_they_mean(cli, stored):
    run = STORED / stored / "run"
    assert "model.vectors.json" in cli("export", f"run={run}", "output=out/model.onnx")
    onnx.checker.check_model("out/model.onnx")
    session = onnxruntime.InferenceSession("out/model.onnx")
    vectors = json.loads(Path("out/model.vectors.json").read_text())
    feed = {
        given.name: np.array(
            vectors["inputs"][given.name], object if "string" in given.type else float
        )
        for given in session.get_inputs()
    }
    probabilities, unsure = session.run(None, feed)
    assert unsure.tolist() == vectors["expected"]["unsure"] and unsure.mean() < 0.3
    expected = np.array(vectors["expected"]["probabilities"])
    np.testing.assert_allclose(probabilities[~unsure], expected[~unsure], atol=1e-5)

    facts = session.get_modelmeta().custom_metadata_map
    facts = {name: json.loads(text) for name, text in facts.items()}
    model = fl_app.load(run)
    assert facts["classes"] == list(model.classes) and facts["inputs"].keys() == feed.keys()
    assert facts["checksum"] and "NFKC" in facts["caller_must"][-1]
    if len(model.classes) == 2:
        alerts = model.predict(vectors["rows"])["prediction"] == model.classes[1]
        assert ((probabilities[:, 1] >= facts["threshold"]) == alerts)[~unsure].all()


def test_a_graph_that_differs_from_predict_is_not_written(cli, monkeypatch, tmp_path):
    right = module_graphs.tree_margins
    monkeypatch.setattr(module_graphs, "tree_margins", lambda *given: right(*given) + 0.001)
    run = f"run={STORED / 'format_2/trees/run'}"
    assert "nothing is written" in cli("export", run, "output=model.onnx", fails=True)
    assert not list(tmp_path.iterdir())


def test_other_models_are_refused_by_name(cli, tmp_path):
    refusal = cli("export", f"run={STORED / 'format_2/gru/run'}", "output=model.onnx", fails=True)
    assert "model=gru cannot be exported" in refusal and ".model.module" in refusal
    shutil.copytree(STORED / "format_1/fraud/run", "run")
    spec = Path("run/model/schema.json")
    spec.write_text(spec.read_text().replace("fl_app.tasks.models.MLP", "my_models.Own"))
    assert "my_models.Own cannot be" in cli("export", "run=run", "output=model.onnx", fails=True)
    assert "must end in .onnx" in cli("export", "run=run", "output=rows.csv", fails=True)
    assert not list(tmp_path.glob("model*"))


@pytest.mark.slow
def test_node_scores_a_table_and_a_text_with_the_docs_code(cli, samples):
    if not shutil.which("npm"):
        pytest.skip("Node is not installed")
    Path("data").symlink_to(samples)
    for command in manual.commands("docs/export.md", manual.Check.HERE):
        cli(*command[1:])
    page = (manual.ROOT / "docs" / "export.md").read_text()
    Path("score.mjs").write_text(re.findall(r"```js\n(.*?)```", page, re.DOTALL)[0])
    subprocess.run(["npm", "install", "--prefix=.", "--ignore-scripts", NODE_PACKAGE], check=True)
    printed = subprocess.check_output(["node", "score.mjs"], text=True)
    shutil.rmtree("node_modules")

    payment = fl_app.load("fraud").predict({"amount": 912.5, "hour": 3, "channel": "online"})
    message = fl_app.load("spam").predict(["You have won £500, call now"])
    expected = [payment["p_1"].item(), message["p_spam"].item()]
    assert list(map(float, printed.split())) == pytest.approx(expected, abs=1e-5)


PUBLIC = {
    "bank-additional-full.csv": "data.label=y",
    "adult.csv.gz": "data.label=income model=mlp",
    "creditcard_10k.csv": "data.label=Class model=linear",
    "fraud_oracle.csv": "data.label=FraudFound_P",
    "SMSSpamCollection": "task=spam data.label=0 data.text=1",
    "banking77_train.csv": "task=spam data.label=category data.text=text",
    "film_reviews.parquet": "task=spam data.label=label data.text=text",
    "helpdesk.csv": "data.case=CaseID data.activity=ActivityID data.order=CompleteTimestamp",
}


@pytest.mark.slow
@pytest.mark.parametrize("file", PUBLIC)
def test_the_public_sets_agree(real_data, exported, agrees, file):
    rows = read_table(real_data / file, Reading(header=file != "SMSSpamCollection"))
    rows = rows[:: len(rows) // 6000 + 1] if "case" not in PUBLIC[file] else rows
    graph = exported(rows, *PUBLIC[file].split(), "rounds=20")
    rows = rows[: 200 if "film" in file else 2000]
    positions, feed = graph.feed(rows)
    assert len(positions) == len(rows)
    assert agrees(graph, feed, graph.predictor.predict(rows)).mean() < 0.002
