"""A site's own model blended with the shared one."""

import numpy as np
import pandas as pd
import pytest

import fl_app
from fl_app.export.exporting import Exported
from fl_app.inference.blend import Blend
from fl_app.runtimes.local import LocalGrid

JOBS = {
    "table": ("banks/{}.csv", {"data.label": "fraud"}),
    "text": ("messages.tsv", {"data.label": "label", "data.text": "text"}),
    "journey": (
        "journeys.csv",
        {"data.case": "case", "data.activity": "activity", "data.order": "step"},
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("job", JOBS)
def test_what_a_site_has_after_a_default_deployment(
    federate, agrees, samples, tmp_path, monkeypatch, job
):
    monkeypatch.setattr("fl_app.node.handler.print_log", lambda: None)
    file, roles = JOBS[job]
    grid = LocalGrid(2)
    for context, name in zip(grid.contexts.values(), ["birch", "alder"], strict=True):
        path = samples / file.format(name)
        context.node_config = roles | {
            "name": name,
            "data.path": str(path),
            "folder": str(tmp_path / name),
        }
    task = {"table": "fraud", "text": "spam"}.get(job, job)
    federate(f"task={task}", "runtime=deployment", "num_nodes=2", "rounds=3", grid=grid)

    graph = Exported.of(fl_app.load(tmp_path / "alder" / "latest"))
    assert len(graph.predictor.model.parts) == 2
    graph.checked_vectors()
    rows = pd.read_csv(path, sep="\t" if job == "text" else ",")
    _, feed = graph.feed(rows)
    assert not agrees(graph, feed, graph.predictor.predict(rows)).any()


@pytest.mark.slow
def test_a_shared_model_with_fewer_classes_and_another_column(agrees, tmp_path):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"x": rng.normal(size=900), "town": rng.choice(["Ulm", "Kiel"], 900)})
    frame["y"] = pd.cut(frame["x"] + (frame["town"] == "Ulm"), [-9, 0, 1, 9], labels=list("abc"))
    settings = "data.label=y", "rounds=10"
    own = fl_app.train(*settings, f"output={tmp_path / 'own'}", data=frame.drop(columns="town"))
    common = frame[frame["y"] != "b"].astype({"y": str})
    shared = fl_app.train(*settings, "model=linear", f"output={tmp_path / 'shared'}", data=common)
    blend = Blend(own=0.6, shared=0.5, bias=(0.1, 0.0, -0.2))
    fl_app.load(own).model.blended_with(fl_app.load(shared).model, blend).save(tmp_path / "model")

    graph = Exported.of(fl_app.load(tmp_path))
    graph.checked_vectors()
    feed = {"x": frame["x"].to_numpy(), "town": frame["town"].to_numpy(object)}
    assert not agrees(graph, feed, graph.predictor.predict(frame)).any()
