import json
import re
import shlex
import sys
from pathlib import Path

import pandas as pd
import pytest
import safetensors.torch
import torch

PAGE = (Path(__file__).parents[1] / "docs" / "extending.md").read_text()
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
"""


@pytest.fixture
def examples(cli, tmp_path, monkeypatch, samples):
    for content in re.findall(r"```(?:python|yaml)\n(.*?)```", PAGE, re.DOTALL):
        name = re.search(r"^# (\S+)$", content, re.MULTILINE)[1]
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    (tmp_path / "my_text.py").write_text(TEXT_MODELS)
    (tmp_path / "data").symlink_to(samples)
    monkeypatch.syspath_prepend(tmp_path)
    yield
    for name in ("my_models", "my_tasks", "my_text"):
        sys.modules.pop(name, None)


def auc(folder):
    return json.loads(Path(folder, "result.json").read_text())["test"]["auc"]


def test_the_documented_examples_run(cli, examples):
    for command in re.findall(r"^fl-app (.*)", PAGE, re.MULTILINE):
        cli(*shlex.split(command))
    assert auc("own") > 0.7
    assert auc("characters") > 0.7
    assert len(pd.read_csv("scored.csv")) == 500
    state = safetensors.torch.load_file("own/model/weights.safetensors")
    assert state["1.num_batches_tracked"].dtype == torch.int64
    assert state["1.num_batches_tracked"] > 0


@pytest.mark.parametrize("model", ["Convolution", "Transformer"])
def test_other_architectures_learn(cli, examples, model):
    own = f"model._target_=my_text.{model}"
    cli("train", "task=spam", own, "data.size=1500", "rounds=6", "output=run")
    assert auc("run") > 0.85


def test_a_run_folder_imports_nothing_unasked(cli, examples):
    cli("train", "model._target_=my_models.Normalised", "rounds=1", "output=run")
    del sys.modules["my_models"]
    printed = cli("predict", "run=run", "input=data/payments.csv", "output=out.csv", fails=True)
    assert "trust=my_models.Normalised" in printed
    cli("report", "run=run")
    assert "my_models.Normalised" in cli("train", "init=run", fails=True)
    assert "my_models.Normalised" in cli("train", "resume=run", "rounds=2", fails=True)
    assert "my_models" not in sys.modules


def test_a_missing_package_is_named(cli):
    assert "must be installed" in cli("train", "model._target_=absent.Net", fails=True)
