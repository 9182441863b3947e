"""Each question about journeys, asked of sites that hold their own logs."""

import json

import pytest

from fl_app.config.compose import compose
from fl_app.runtimes.local import LocalGrid
from fl_app.server.coordinator import coordinate
from fl_app.server.summary import summary


@pytest.fixture
def deploy(claims, tmp_path, monkeypatch):
    monkeypatch.setattr("fl_app.node.handler.print_log", lambda: None)
    monkeypatch.setattr("fl_app.config.alone.MAX_ROUNDS_ALONE", 3)
    grid, site_of = LocalGrid(3), claims["case"].str[1:].astype(int) % 3
    for number, context in enumerate(grid.contexts.values()):
        claims[site_of == number].to_csv(tmp_path / f"{number}.csv", index=False)
        context.node_config = {
            "name": f"site {number}",
            "folder": str(tmp_path / str(number)),
            "require-dp": False,
            "data.path": str(tmp_path / f"{number}.csv"),
            "data.case": "case",
            "data.activity": "activity",
            "data.order": "time",
            "data.label": "result",
        }

    def run(*overrides):
        common = "task=journey", "runtime=deployment", "num_nodes=3", "rounds=2"
        result = coordinate(grid, compose([*common, *overrides])).result
        return result, json.loads(next(tmp_path.glob("0/**/scorecard.json")).read_text())

    return run


@pytest.mark.slow
def test_the_map_is_that_of_all_sites_under_dp_too(deploy, caplog):
    with caplog.at_level("DEBUG", "fl_app"):
        result, _ = deploy("dp.epsilon=16", "task.ends=close")
    assert caplog.messages.count("Training round 1 of 2.") == 3  # once a site, not once a step
    shown = "\n".join(
        record.getMessage() for record in caplog.records if record.levelname != "DEBUG"
    )
    assert "Training round" not in shown and "_target_" not in shown
    paths = {(path["from"], path["to"]) for path in result["journey"]["map"]["paths"]}
    assert {("<start>", "file"), ("file", "check"), ("close", "<end>")} <= paths
    assert result["journey"]["by_progress"] == []
    assert result["privacy"]["epsilon"] <= 16


@pytest.mark.slow
@pytest.mark.parametrize("dp", ["dp=none", "dp.epsilon=16"])
@pytest.mark.parametrize(
    ("question", "metric"),
    [
        ("task.predict=outcome", "auc"),
        ("task.outcome=pay", "auc"),
        ("task.predict=remaining_time", "mae"),
    ],
)
def test_each_site_learns_how_good_the_answers_are(deploy, question, metric, dp):
    result, scorecard = deploy(question, dp)
    assert f'"{metric}"' in json.dumps(scorecard)
    if metric == "mae":
        assert "test accuracy" not in summary(result)
    if dp == "dp=none":
        assert result["test"][metric] > 0
        assert (
            sum(stage["rows"] for stage in result["journey"]["by_progress"])
            == result["test"]["rows"]
        )
