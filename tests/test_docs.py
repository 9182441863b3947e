"""The docs' commands and code, taken from the pages and run. tests/manual.py finds them."""

import gzip
import json
import os
import re
import runpy
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pandas as pd
import pytest

import fl_app
from fl_app.data import sources
from fl_app.jobs.text import sentences
from fl_app.runtimes.services import free_port
from fl_app.runtimes.simulation import own_superlink
from tests import manual
from tests.manual import ROOT, Check

# tests/test_extending.py runs that page's commands at full length, and checks what they learn.
GUIDES = [p for p in manual.PAGES if manual.commands(p, Check.HERE) and "extending" not in p]
# The smallest real run of each benchmark, by its first argument.
SMALL_BENCHMARKS = {
    (): "A local --rounds=3",
    ("parties",): "parties sms",
    ("payments",): "payments 3000",
    ("scale",): "scale rounds",
    ("serving",): "serving export",
    ("text",): "text",
    ("trees",): "trees bank",
    ("whole",): "whole 2",
    ("width",): "width stacked",
}


def each_command(check):
    return pytest.mark.parametrize("command", manual.all_commands(check), ids=" ".join)


@pytest.mark.parametrize("page", manual.PAGES)
def test_every_command_has_a_check(page):
    assert [command for command in manual.commands(page) if not manual.check_of(command)] == []


def test_no_reason_outlives_its_command():
    lines = [" ".join(command) for command in manual.all_commands(Check.NONE)]
    for start in manual.NOT_RUN:
        assert any(re.match(start, line) for line in lines), start


@pytest.mark.slow
@each_command(Check.CI)
def test_a_command_that_ci_runs_finds_its_work(command):
    """`make` fails on an unknown target, and pytest if it selects no test."""
    if command[0] == "make":
        subprocess.run([*command, "--dry-run"], cwd=ROOT, check=True)
    else:
        subprocess.run([sys.executable, "-m", *command, "--collect-only"], cwd=ROOT, check=True)


@pytest.fixture
def checkout(cli, tmp_path, monkeypatch):
    """An empty folder with the samples, and with the files that stand for the reader's own."""
    (tmp_path / "data").symlink_to(ROOT / "data")
    payments = pd.read_csv("data/transactions.csv")
    payments[:-50].to_csv("last_six_weeks.csv", index=False)
    payments[-50:].drop(columns="fraud").to_csv("today.csv", index=False)
    monkeypatch.setattr(sentences, "cache_folder", lambda: tmp_path / "vectors")
    monkeypatch.syspath_prepend(tmp_path)
    yield tmp_path
    for module in tmp_path.glob("*.py"):
        sys.modules.pop(module.stem, None)


@pytest.mark.slow
@pytest.mark.parametrize("page", GUIDES)
def test_a_page_s_commands_and_code_run_in_order(cli, checkout, page):
    scripts = manual.write_files(page, checkout)
    port, latest = str(free_port()), None
    with ExitStack() as servers:
        for command in manual.commands(page, Check.HERE):
            words = [re.sub(r"\b8000\b", port, word) for word in manual.shortened(command)]
            if words[0] == "curl":
                answer = subprocess.check_output([*words, "--fail", "--silent", "--noproxy", "*"])
                assert json.loads(answer)
            elif words[1] == "endpoint":
                start_endpoint(words, servers)
            else:
                words = [re.sub(r"=(DIR|FOLDER\S*)$", f"={latest}", word) for word in words]
                printed = cli(*words[1:])
                assert "does not use" not in printed
                latest = [latest, *re.findall(r"(?:Run|Sweep) folder: (.*)", printed)][-1]

    today = pd.read_csv("today.csv")
    names = {"fl_app": fl_app, "today": today, "payment": today.to_dict("records")[0]}
    names["last_six_weeks"] = pd.read_csv("last_six_weeks.csv")
    for script in scripts:
        exec(script, names)


def start_endpoint(words, servers):
    command = [sys.executable, "-m", "fl_app", *words[1:]]
    server = servers.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
    servers.callback(server.terminate)
    assert "Listening on" in server.stdout.readline()


@pytest.fixture
def small_public_data(real_data, tmp_path, monkeypatch):
    """A thousand rows of each named set, and the first cases of each event log."""

    def fetch(name):
        small = tmp_path / sources.SOURCES[name].file
        if not small.exists():
            header, *rows = (real_data / small.name).read_bytes().splitlines(keepends=True)
            rows = rows[:: len(rows) // 1000] if name == "bank_marketing" else rows[:1000]
            small.write_bytes(b"".join([header, *rows]))
        return small

    def copy_log(source, target, cases):
        with gzip.open(source) as log:
            traces = log.read(3_000_000).split(b"</trace>")[:-1]
        target.write_bytes(gzip.compress(b"</trace>".join([*traces[:cases], b"</log>"]), 1))

    monkeypatch.setattr(sources, "fetch", fetch)
    logs = real_data / "logs"
    copy_log(logs / "Helpdesk.xes.gz", tmp_path / "Helpdesk.xes.gz", 200)
    (tmp_path / "municipalities").mkdir()
    for log in (logs / "municipalities").iterdir():
        copy_log(log, tmp_path / "municipalities" / log.name, 15)


@pytest.mark.slow
@each_command(Check.PUBLIC_DATA)
def test_a_command_on_public_data_runs(cli, small_public_data, command):
    assert "Report: " in cli(*manual.shortened(command)[1:])


@pytest.fixture(scope="module")
def superlink():
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("RAY_ADDRESS", raising=False)
        with own_superlink() as link:
            yield link


@pytest.mark.slow
@each_command(Check.FLOWER)
def test_a_command_on_flower_s_runtime_trains(cli, request, monkeypatch, command):
    words = manual.shortened(command)
    if words[0] == "flwr":
        if os.cpu_count() == 1:  # Flower asks for two CPUs per ClientApp unless told otherwise
            words += ["--federation-config", "client-resources-num-cpus=1"]
        environment = request.getfixturevalue("superlink").environment
        printed = subprocess.check_output(
            words, cwd=ROOT, env=environment, stderr=subprocess.STDOUT, text=True
        )
    else:
        monkeypatch.delenv("RAY_ADDRESS", raising=False)
        printed = cli(*words[1:])
    folder = re.search(r"[Rr]un folder: (.*)", printed)
    assert folder, printed
    assert json.loads(Path(folder[1], "result.json").read_text())["test"]["rows"] > 0


def documented_benchmarks():
    commands = manual.all_commands(Check.BENCHMARK)
    return sorted({command[3:4] for command in commands})  # `make bench` has no argument


@pytest.mark.slow
@pytest.mark.parametrize("benchmark", documented_benchmarks(), ids=" ".join)
def test_a_benchmark_prints_its_figures(real_data, benchmark):
    arguments = *SMALL_BENCHMARKS[benchmark].split(), "--repeats=1"
    command = [sys.executable, "-m", "benchmarks", *arguments]
    printed = subprocess.check_output(command, cwd=ROOT, text=True)
    assert re.search(r"\| --- \|\n\|.*\| [\d.,]+ \|", printed), printed


@each_command(Check.SAMPLES)
def test_the_samples_are_what_their_script_writes(tmp_path, command):
    (tmp_path / "banks").mkdir()
    runpy.run_path(shutil.copy(ROOT / command[1], tmp_path))
    written = [file.relative_to(tmp_path) for file in tmp_path.rglob("*.?sv")]
    assert len(written) > 5
    for name in written:
        assert (tmp_path / name).read_text() == (ROOT / "data" / name).read_text(), name


@pytest.mark.parametrize("page", manual.PAGES)
def test_a_page_s_links_lead_somewhere(page):
    page = ROOT / page
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)$", target.read_text(), re.MULTILINE)
            slugs = [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
            assert anchor in slugs, f"{path}#{anchor}"
