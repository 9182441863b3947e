import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from fl_app.__main__ import COMMANDS
from fl_app.config.compose import compose


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ("round=3", "did you mean rounds"),
        ("task=frod", "choose from fraud, journey, spam"),
        ("rounds=0 client.lr=fast", "client.lr=fast"),
        ("dp=true", "choose from client, none, record"),
        ("partition=0.5", "choose from dirichlet"),
        ("data.path=table.csv data.label=fraud data.drop=same data.drop=amount", "no column left"),
        ("model.hidden=1000000000", "less than or equal to 16384"),
        ("dp=record dp.epsilon=1 dp.sample_rate=1e-9", "greater than or equal to 0.0001"),
        ("rounds=1,2", "add -m"),
        ("task=spam dataset=eshop", "is for task=journey"),
        ("task=journey data.size=50 threshold.alert_rate=0.1", "alert budget needs two"),
        ("data.path=table.csv data.label=amount data.time=fraud data.amount=amount", "the label"),
        ("data.path=absent.csv", "no data file"),
        ("data.path=table.csv", "data.label="),
        ("data.path=table.csv data.label=frad", 'nearest are "fraud"'),
        ("data.path=table.csv data.label=same", "only the class"),
        ("data.path=table.csv data.label=amount task.predict=class", "continuous"),
        ("data.path=table.csv data.label=fraud num_clients=99", "more than the 40 rows"),
        ("data.path=empty.csv data.label=fraud", "no rows"),
        ("output=.", "already exists"),
    ],
)
def test_a_mistake_is_one_sentence(cli, arguments, reason):
    rows = "".join(f"{n % 2},a,{n}.5\n" for n in range(40))
    Path("table.csv").write_text("fraud,same,amount\n" + rows)
    Path("empty.csv").touch()
    errors = cli("train", *arguments.split(), fails=True).partition("Error: ")[2]
    assert reason in errors
    assert errors.count("\n") == 1
    assert not Path("outputs").exists()


def test_paths_names_and_labels_are_literal(cli):
    Path("year=2024").mkdir()
    rows = "".join(f"{n / 8},{n % 3},{('>50K', '${oops}')[n % 2]}\n" for n in range(80))
    Path("year=2024/claims (1).csv").write_text("2008,TRUE,Schadenhöhe (a)\n" + rows, "utf-8")
    roles = "data.label=Schadenhöhe (a)", "data.positive=>50K", "data.client=TRUE"
    cli("train", "data.path=year=2024/claims (1).csv", *roles, "rounds=1", "output=a, [b]")
    result = json.loads(Path("a, [b]/result.json").read_text())
    assert (result["classes"], result["clients"]) == (["${oops}", ">50K"], 3)


def test_defaults_yield_to_groups_and_groups_to_values():
    assert compose(["task=journey"]).strategy.name == "fedadam"
    assert compose(["strategy=fedavgm", "task=journey"]).strategy.lr == 1
    assert compose(["strategy.lr=0.5", "strategy=fedavgm", "task=journey"]).strategy.lr == 0.5


@pytest.mark.parametrize("command", [["inspect"], ["train", "rounds=1"]])
def test_ids_leaks_and_dropped_rows_are_pointed_out(cli, command):
    rng = np.random.default_rng(0)
    labels = rng.choice(["yes", "no"], 400)
    frame = pd.DataFrame({"claim": range(400), "x": rng.normal(size=400), "y": labels})
    frame["refund"] = (labels == "yes") * rng.random(400)
    frame.loc[:2, "y"] = None
    frame.to_csv("a.csv", index=False)
    printed = cli(*command, "data.path=a.csv", "data.label=y")
    assert '"claim" identifies a person or a row and is left out' in printed
    assert '"refund" alone gives the label away' in printed
    assert "3 of 400 rows have no label" in printed
    assert '"x"' not in printed


def test_a_table_of_nothing_but_text_is_sent_to_the_text_task(cli, samples):
    messages = pd.read_csv(samples / "messages.tsv", sep="\t").rename(columns={"text": "the text"})
    messages = messages.assign(id=range(len(messages)), source="sms", overflow=None)
    messages.loc[3, "overflow"] = "the rest of a message"
    messages.to_csv("a.csv", index=False)
    given = "train", "data.path=a.csv", "data.label=label", "rounds=1"
    remedy = "task=spam 'data.text=the text'"
    assert remedy in cli(*given, "data.client=site", fails=True).partition("Error: ")[2]
    assert remedy in cli(*given).partition("Warning: Column")[2]  # the site is now a feature


def test_inspect_shows_columns_classes_and_clients(cli, samples):
    printed = cli("inspect", f"data.path={samples / 'banks'}", "data.label=fraud", "data.drop=hour")
    lines = [" ".join(line.split()) for line in printed.splitlines()]
    for start in ["rows 2,000", "channel category feature", "hour number not used", "1 158 7.9%"]:
        assert any(line.startswith(start) for line in lines)
    assert 'fir 145 "0" 93.8%, "1" 6.2%' in lines


def test_inspect_says_which_roles_to_name(cli, samples):
    printed = cli("inspect", f"data.path={samples / 'journeys.csv'}")
    assert "activity" in printed and "data.case=COLUMN" in printed


def test_an_xes_file_implies_its_task():
    assert compose(["data.path=Log.XES.gz"]).task.name == "journey"
    assert compose(["data.path=log.xes", "task=fraud"]).task.name == "fraud"


@pytest.mark.slow
def test_help_and_mistyped_settings_need_no_torch():
    calls = [["--help"], *([name, "--help"] for name in COMMANDS)]
    calls += [[name, "round=3"] for name in COMMANDS]
    script = f"import sys, fl_app.__main__ as m; [m.main(call) for call in {calls}]"
    script += "; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)


@pytest.mark.parametrize("idle", ["strategy.mu=1", "partition.alpha=1", "data.order=a"])
def test_a_setting_without_effect_is_pointed_out(caplog, idle):
    compose(["task=fraud", idle])
    assert idle.partition("=")[0] in caplog.text
