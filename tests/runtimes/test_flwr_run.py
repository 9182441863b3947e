"""Plain `flwr run .` in this checkout, against a real SuperLink."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from fl_app.runtimes.simulation import own_superlink

ROOT = Path(__file__).parents[2]
# Flower asks for two CPUs per ClientApp unless told otherwise.
ONE_CORE = ["--federation-config", "client-resources-num-cpus=1"] * (os.cpu_count() == 1)


def flwr_run(*config):
    """The command's output, and the content of result.json if the run got that far."""
    with own_superlink() as link:
        command = ["flwr", "run", ".", "--stream", *config, *ONE_CORE]
        output = subprocess.check_output(
            command, cwd=ROOT, env=link.environment, stderr=subprocess.STDOUT, text=True
        )
        folder = Path(output.partition("run folder: ")[2].partition("\n")[0], "result.json")
        return output, json.loads(folder.read_text()) if "run folder: " in output else None


@pytest.fixture(autouse=True)
def private_ray(monkeypatch):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)


@pytest.mark.slow
def test_the_bare_command_trains():
    output, result = flwr_run()
    assert "5 clients run on 2 SuperNodes" in output
    assert result["generated"] and result["test"]["auc"] > 0.8


@pytest.mark.slow
def test_many_clients_run_on_the_default_two_supernodes(real_data):
    overrides = "task=journey dataset=eshop strategy=fedprox"
    output, result = flwr_run("-c", f'num-server-rounds=20 overrides="{overrides}"')
    assert "24,026 clients run on 2 SuperNodes" in output
    assert result["test"]["accuracy"] > 0.6


@pytest.mark.slow
def test_the_secure_sum_works_together_with_dp():
    output, result = flwr_run(
        "-c", 'task="fraud" overrides="secure_sum=true dp=record dp.epsilon=4"'
    )
    assert "secure sum: on" in output
    assert 3.9 < result["privacy"]["epsilon"] <= 4 and result["test"]["auc"] > 0.65


@pytest.mark.slow
def test_a_relative_path_is_refused():
    output, result = flwr_run("-c", 'overrides="data.path=data/messages.tsv"')
    assert "Error: data.path=data/messages.tsv is a relative path" in output
    assert "Traceback" not in output and "Exit Code: 700" in output  # Flower's for a failed run
    assert result is None
