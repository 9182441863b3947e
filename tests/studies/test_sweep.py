"""`fl-app train -m`, as users run it."""

import gc
import json
import subprocess
import sys

import pandas as pd
import pytest
import torch

from fl_app.__main__ import main
from fl_app.config.compose import compose
from fl_app.reports.sweep_findings import main_columns, table, verdict
from fl_app.runtimes.launch import launch
from fl_app.server.state import State
from fl_app.server.summary import shown_metrics
from fl_app.studies.sweep.multirun import Sweep
from fl_app.studies.sweep.sweep_results import rankings

SMALL = ["task=fraud", "data.size=900", "rounds=2", "model.hidden=4"]


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def sweep(*overrides):
    return main(["train", "-m", *SMALL, *overrides])


def finished(values, validation, test=0.5):
    metrics = {"validation_auc": validation, "test_auc": test}
    common = {"error": None, "select": "auc", "shown": ["auc"], "overlap": 1 / 7}
    return common | {"values": values, "figures": metrics}


@pytest.mark.slow
def test_a_sweep_ends_with_a_table_csv_files_and_a_report(here, capsys):
    folder = here / "my sweep (1) ${x}"
    grid = "strategy=glob([fedavg,fedprox])", "strategy.mu=0.1,1", "seed=range(2)"
    assert sweep(*grid, f"output={folder.name}") == 0
    assert list(here.iterdir()) == [folder]

    runs, summary = (pd.read_csv(folder / name) for name in ("runs.csv", "summary.csv"))
    assert list(runs["strategy"]) == ["fedavg"] * 2 + ["fedprox"] * 4  # FedAvg ignores mu
    alone = launch(compose([*SMALL, "strategy=fedprox", "strategy.mu=1", "seed=1", "output=one"]))
    assert runs["test_auc"].iloc[-1] == pytest.approx(alone[1]["test"]["auc"], abs=1e-12)
    expected = runs.groupby(["strategy", "strategy.mu"], dropna=False)["validation_loss"]
    expected = expected.agg(["mean", "std"]).sort_values("mean")
    assert list(summary["validation_loss_mean"]) == pytest.approx(list(expected["mean"]))
    assert list(summary["validation_loss_std"]) == pytest.approx(list(expected["std"]))
    assert "{mean:.4f} ±{std:.4f}".format(**expected.iloc[0]) in capsys.readouterr().out

    report = (folder / "report.html").read_bytes()
    (folder / "report.html").unlink()
    assert main(["report", f"run={folder}"]) == 0
    assert (folder / "report.html").read_bytes() == report
    assert sweep(*grid, f"output={folder.name}") == 1
    assert "already exists" in capsys.readouterr().err


def test_paths_and_names_stay_literal(here):
    rows = pd.DataFrame(
        {
            "x": [1, 2, 3, 4] * 100,
            "z": [n % 37 for n in range(400)],
            "Höhe (a,b)": [">50K", "2008,9"] * 200,
        }
    )
    rows.to_csv("year=2024,v (1).csv", index=False)
    data = "data.path=year=2024,v (1).csv", "data.label=Höhe (a,b)", "data.positive=2008,9"
    assert main(["train", "-m", "task=fraud", "rounds=1", *data, "seed=0,1", "output=out"]) == 0
    assert json.loads((here / "out/1/result.json").read_bytes())["classes"] == [">50K", "2008,9"]
    assert len(pd.read_csv("out/runs.csv")) == 2


@pytest.mark.parametrize(
    ("overrides", "sentence"),
    [
        ("client.lr=0.1,-1", "At client.lr=-1:"),
        ("strategy=fedavg,fedprx", "There is no strategy=fedprx"),
        ("rond=1,2", "did you mean rounds"),
        ("strategy=fedavg,median strategy.mu=0.1,1", "No point of this sweep uses strategy.mu"),
        ("dp=none,record refit=true", "At dp=record:"),
        ("dp=true,false", "choose from client, none, record"),
        ("client.lr=interval(0.1,1)", "optimising sweeper"),
        ("seed=range(0", "Cannot read"),
        ("seed=range(0)", "has no values"),
        ("seed=0,1 hydra.sweep.dir=there", "output="),
    ],
)
def test_a_mistake_at_any_point_stops_the_sweep_before_it_starts(here, capsys, overrides, sentence):
    assert sweep(*overrides.split()) == 1
    assert sentence in capsys.readouterr().err
    assert not list(here.iterdir())


def test_a_failing_point_is_shown_at_once_and_the_others_finish(here, capsys):
    assert sweep("client.lr=1e9,0.1", "output=out") == 1
    shown = capsys.readouterr().err
    assert shown.index("FAILED: Training diverged") < shown.index("[2/2] client.lr=0.1: valid")
    assert list(pd.read_csv("out/summary.csv")["failed"]) == [0, 1]
    assert "Training diverged" in (here / "out/report.html").read_text()


def test_ctrl_c_keeps_the_runs_that_have_ended(here, monkeypatch, capsys):
    def interrupted(settings):
        if settings.seed == 1:
            raise KeyboardInterrupt
        return launch(settings)

    monkeypatch.setattr("fl_app.studies.sweep.sweep_job.launch", interrupted)
    assert sweep("seed=0,1,2", "output=out") == 130
    assert "stopped after 1 of 3 runs" in capsys.readouterr().out
    assert (here / "out/report.html").exists()


@pytest.mark.slow
def test_a_dp_sweep_says_what_it_spends(capsys):
    assert sweep("data.size=3000", "dp=none,record", "dp.epsilon=1,4", "output=out") == 0
    assert "spends its epsilon again: these 2 cost up to epsilon 5" in capsys.readouterr().out
    spent = pd.read_csv("out/runs.csv")["epsilon"].fillna(0)
    assert list(spent) == pytest.approx([0, 1, 4], rel=0.02)


@pytest.mark.slow
def test_joblib_workers_and_a_sweep_kept_in_a_file(here):
    (here / "conf/experiment").mkdir(parents=True)
    (here / "conf/experiment/mine.yaml").write_text(
        "# @package _global_\nselect: auc\nhydra: {sweeper: {params: {client.lr: '0.1,0.3'}}}\n"
    )
    launcher = "hydra/launcher=joblib", "hydra.launcher.n_jobs=2"
    assert sweep("--config-dir", "conf", "experiment=mine", *launcher, "output=out") == 0
    assert "fl-app train -m --config-dir conf " in (here / "out/report.html").read_text()
    runs = pd.read_csv("out/runs.csv")
    assert list(runs["client.lr"]) == [0.1, 0.3]
    alone = launch(compose([*SMALL, "select=auc", "client.lr=0.3", "output=one"]))[1]
    assert runs["validation_auc"][1] == pytest.approx(alone["validation"]["auc"], abs=1e-4)
    assert {path.name for path in here.iterdir()} == {"conf", "out", "one"}


@pytest.mark.slow
def test_jobs_return_their_validation_figure_and_leave_nothing_in_memory(here, monkeypatch):
    returned, alive = [], []

    def on_job_end(_, config, job_return):
        returned.append(job_return.return_value)
        gc.collect()
        alive.append(sum(issubclass(type(o), (torch.nn.Module, State)) for o in gc.get_objects()))

    monkeypatch.setattr("fl_app.studies.sweep.multirun.Callbacks.on_job_end", on_job_end)
    Sweep([*SMALL, "select=auc", "client.lr=0.1,0.2,0.3,1e9", "output=out"]).run()
    results = [json.loads((here / f"out/{job}/result.json").read_bytes()) for job in range(3)]
    assert returned == [*(result["validation"]["auc"] for result in results), 0.0]
    assert alive[2] <= alive[0]


def test_the_user_s_hydra_callbacks_are_called(here, caplog):
    callback = "hydra.experimental.callbacks.LogJobReturnCallback"
    with caplog.at_level("INFO", callback):
        Sweep([*SMALL, "seed=0,1", f"+hydra.callbacks.log._target_={callback}", "output=out"]).run()
    assert [record.name for record in caplog.records].count(callback) == 2


def test_journeys_with_other_classes_are_ranked_apart():
    runs = [finished({"task.max_activities": most}, 0.9) for most in ("5", "500")]
    assert len(rankings({"swept": ["task.max_activities"], "runs": runs})) == 2


def test_ranking_goes_by_validation_and_keeps_data_sets_apart():
    runs = [
        finished({"dataset": "a", "rounds": "1", "seed": "0"}, 0.7, test=0.99),
        finished({"dataset": "b", "rounds": "1", "seed": "0"}, 0.95),
        finished({"dataset": "a", "rounds": "2", "seed": "0"}, 0.8),
        finished({"dataset": "a", "rounds": "3", "seed": "0"}, 0.9),
        finished({"dataset": "a", "rounds": "3", "seed": "1"}, 0) | {"error": "diverged"},
    ]
    result = {"swept": ["dataset", "rounds", "seed"], "runs": runs}
    assert [ranking.name for ranking in rankings(result)] == ["dataset=a", "dataset=b"]
    assert table(result, ["validation_auc", "test_auc"])[1] == [
        ["a", "2", "1", "0.8000", "0.5000"],
        ["a", "1", "1", "0.7000", "0.9900"],
        ["a", "3", "1, 1 failed", "0.9000", "0.5000"],
        ["b", "1", "1", "0.9500", "0.5000"],
    ]


@pytest.mark.parametrize(
    ("leads", "sentence"),
    [([0.1, 0.11, 0.09], "is clear"), ([0.1, -0.05, 0.02], "no clear lead"), ([0.1], "One seed")],
)
def test_the_verdict_tells_a_lead_from_noise(leads, sentence):
    runs = [
        finished({"rounds": rounds, "seed": str(seed)}, 0.5 + seed / 10 + gain)
        for seed, lead in enumerate(leads)
        for rounds, gain in [("1", 0), ("2", lead)]
    ]
    best, certainty = verdict({"swept": ["rounds", "seed"], "runs": runs, "planned": None})
    assert "rounds=2" in best
    assert sentence in certainty


def test_seeds_that_share_their_validation_rows_show_no_clear_lead(here):
    days = pd.DataFrame({"x": range(300), "y": [0, 1, 0] * 100, "day": range(300)})
    days.to_csv("days.csv", index=False)
    Sweep(["data.path=days.csv", "data.label=y", "data.time=day", "rounds=1", "output=out"]).run()
    shared = {"overlap": json.loads((here / "out/0/point.json").read_bytes())["overlap"]}
    runs = [finished({"a": a, "seed": s}, int(a) / 4) | shared for s in "012" for a in "23"]
    assert "may be luck" in verdict({"swept": ["a", "seed"], "runs": runs, "planned": None})[1]


def test_a_run_that_collapses_after_its_best_round_shows_in_the_table():
    result = {"swept": [], "runs": [run := finished({}, 0.9)]}
    for late, shown in (0.89, False), (0.5, True):
        run["figures"]["late_auc"] = late
        assert ("late AUC" in table(result, main_columns(result, tests=1))[0]) == shown


def test_top3_accuracy_is_shown_for_journeys_only():
    assert "top3_accuracy" in shown_metrics({"task": "journey", "classes": list("abcde")})
    assert "top3_accuracy" not in shown_metrics({"task": "fraud", "classes": list("abcde")})


def test_help_and_mistakes_import_nothing_heavy():
    script = (
        "import sys; from fl_app.__main__ import main\n"
        "for rest in ['--help'], ['rond=1'], ['-m', 'rounds=1,0']: main(['train', *rest])\n"
        "assert not {'torch', 'flwr', 'pandas', 'matplotlib'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
