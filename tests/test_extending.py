import json
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import safetensors.torch
import torch

import fl_app
from fl_app.inference.endpoint.service import Service
from fl_app.runtimes.simulation import own_superlink
from tests import manual

PAGE = "docs/extending.md"
TEXT_MODELS = """
import torch
from torch import nn

class Convolution(nn.Module):
    def __init__(self, features, classes):
        super().__init__()
        self.words, self.filters = nn.Embedding(features, 8), nn.Conv1d(8, 16, 3, padding=1)
        self.output = nn.Linear(16, classes)

    def forward(self, ids):
        return self.output(self.filters(self.words(ids).mT).amax(2))

class Transformer(nn.Module):
    def __init__(self, features, classes):
        super().__init__()
        self.words, self.output = nn.Embedding(features, 8), nn.Linear(8, classes)
        self.layer = nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True)
        self.register_buffer("mask", nn.Transformer.generate_square_subsequent_mask(48))

    def forward(self, ids):
        length = ids.shape[1]
        return self.output(self.layer(self.words(ids), self.mask[:length, :length]).amax(1))

class Scalar(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(1))

    def forward(self, rows):
        return self.weight.expand(len(rows), 2)

def signed(logits, labels):
    return (logits[:, 0] * (1 - 2 * labels)).mean()
"""


@pytest.fixture
def examples(cli, tmp_path, monkeypatch, samples):
    assert not manual.write_files(PAGE, tmp_path)
    (tmp_path / "my_text.py").write_text(TEXT_MODELS)
    (tmp_path / "data").symlink_to(samples)
    monkeypatch.syspath_prepend(tmp_path)
    yield
    for module in tmp_path.glob("*.py"):
        sys.modules.pop(module.stem, None)


def auc(folder):
    return json.loads(Path(folder, "result.json").read_text())["test"]["auc"]


@pytest.mark.slow
def test_the_documented_examples_run(cli, examples):
    for command in manual.commands(PAGE, manual.Check.HERE):
        cli(*command[1:])
    for run in "own", "characters", "nova", "yogi", "modded", "focal", "shards", "ridge":
        assert auc(run) > 0.7, run
    assert len(pd.read_csv("scored.csv")) == 500
    state = safetensors.torch.load_file("own/model/weights.safetensors")
    assert state["1.num_batches_tracked"].dtype == torch.int64
    assert state["1.num_batches_tracked"] > 0


@pytest.mark.parametrize("model", ["Convolution", "Transformer"])
def test_other_architectures_learn(cli, examples, model):
    own = f"model._target_=my_text.{model}"
    cli("train", "task=spam", own, "data.size=1500", "rounds=6", "output=run")
    assert auc("run") > 0.85


def test_a_cnn_gets_the_pixels_in_their_places_and_learns(examples):
    script = runpy.run_path("train_cnn.py")
    assert script["run"].result["test"]["accuracy"] > 0.95

    model = fl_app.load(script["run"].folder, trust=["my_cnn.SmallCNN"])
    seen = []
    model.model.module.filters.register_forward_pre_hook(lambda _, inputs: seen.extend(inputs))
    model.predict(script["table"][:20])
    torch.testing.assert_close(seen[0][:, 0], torch.tensor(script["images"][:20]) / 255)


@pytest.mark.slow
def test_a_client_alone_keeps_an_image_s_black_border(examples):
    script = runpy.run_path("train_cnn.py")
    short = "rounds=2", "seeds=1", "dp=none"
    comparison = fl_app.compare(*script["settings"], *short, data=script["table"])
    assert comparison.result["arms"]["local"]["auc"]["mean"] > 0.6


def test_a_run_folder_imports_nothing_unasked(cli, examples):
    cli("train", "model._target_=my_models.Normalised", "rounds=1", "output=run")
    del sys.modules["my_models"]
    printed = cli("predict", "run=run", "input=data/payments.csv", "output=out.csv", fails=True)
    assert "trust=my_models.Normalised" in printed
    cli("report", "run=run")
    assert "my_models.Normalised" in cli("train", "init=run", fails=True)
    assert "my_models.Normalised" in cli("train", "resume=run", "rounds=2", fails=True)
    assert "my_models" not in sys.modules


def test_a_job_from_outside_brings_its_history_and_its_report_section(cli, examples):
    commands = manual.commands(PAGE, manual.Check.HERE)
    for command in commands:
        if {"output=visits", "output=visits.csv"} & set(command):
            cli(*command[1:])
    table = pd.read_csv("data/transactions.csv")
    whole = pd.read_csv("visits.csv")["p_1"].to_numpy()
    earlier, later = table[:-200], table[-200:]
    expected = pytest.approx(whole[-200:], abs=1e-6)

    model = fl_app.load("visits", trust=["my_jobs.Visits"])
    assert model.predict(later)["p_1"].tolist() != expected
    assert model.predict(later, history=earlier)["p_1"].tolist() == expected
    live = model.live(earlier)
    assert [live.predict(row)["p_1"].item() for row in later.to_dict("records")] == expected
    earlier.to_csv("earlier.csv", index=False)
    service = Service(Path("visits"), ["my_jobs.Visits"], {}, Path("earlier.csv"))
    assert [service.predict([row], 0)[0]["p_1"] for row in later.to_dict("records")] == expected

    result = json.loads(Path("visits/result.json").read_text())
    (_, first), (_, others) = result["sections"][0]["rows"]
    assert first + others == result["test"]["rows"]
    del sys.modules["my_jobs"]
    cli("report", "run=visits")
    assert "First visits" in Path("visits/report.html").read_text()
    assert "my_jobs" not in sys.modules


def test_a_missing_package_is_named(cli):
    assert "must be installed" in cli("train", "model._target_=absent.Net", fails=True)


NOVA = "task=fraud", "strategy._target_=my_strategies.FedNova"


def weights(folder):
    return safetensors.torch.load_file(Path(folder, "model", "weights.safetensors"))


@pytest.mark.parametrize(("momentum", "work"), [(0.0, 2.5), (0.5, 3.4375)])
def test_fednova_follows_its_paper(examples, momentum, work):
    """The gradient is 1 on a's one row and -1 on each of b's three, with a step for each row.

    Normalised, the two pull equally hard, so their mean is the rate times 3/4 - 1/4. Their mean
    work is (1 + 3 * 3) / 4 steps, or (1 + 3 * 4.25) / 4 with momentum.
    """
    a = pd.DataFrame({"x": [0, 1], "y": 0, "fold": ["train", "validation"]})
    b = pd.DataFrame({"x": [2, 3, 4, 5], "y": 1, "fold": ["train"] * 3 + ["test"]})
    settings = {
        "data": {"label": "y", "split": "fold"},
        "model._target_": "my_text.Scalar",
        "client": {"loss": "my_text.signed", "lr": 0.1, "batch_size": 1, "momentum": momentum},
    }
    run = fl_app.train(*NOVA, settings, "task.min_count=1", "rounds=1", data={"a": a, "b": b})
    assert weights(run.folder)["weight"].item() == pytest.approx(0.1 * 0.5 * work)


@pytest.mark.slow
@pytest.mark.parametrize("strategy", [NOVA[1], "strategy=fedper"])
def test_flwr_run_trains_as_the_local_runtime_does(examples, tmp_path, monkeypatch, strategy):
    settings = "task=fraud", strategy, "rounds=4", "secure_sum=true"
    local = fl_app.train(*settings)
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    overrides = shlex.join([*settings, f"output={tmp_path / 'ray'}"])
    with own_superlink() as link:
        command = ["flwr", "run", ".", "--stream", "-c", f'overrides="{overrides}"']
        command += ["--federation-config", "client-resources-num-cpus=1"]
        subprocess.run(command, cwd=Path(__file__).parents[1], env=link.environment, check=True)
    torch.testing.assert_close(weights("ray"), weights(local.folder), atol=1e-5, rtol=0)
    assert auc("ray") == pytest.approx(local.result["test"]["auc"], abs=1e-3)
