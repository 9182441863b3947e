"""Features in combination: each works, or is refused at once in one sentence.

Any two of a job with its model, a protection and a use meet in some test.
"""

import json
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
import pytest

from fl_app.jobs.text import sentences

pytestmark = pytest.mark.slow

TABLE = "data.path=data/payments.csv data.label=fraud data.client=bank"
HISTORY = (
    "data.path=data/transactions.csv data.label=fraud data.client=bank "
    "data.time=time data.entity=card data.amount=amount"
)
TEXT = "data.path=data/messages.tsv data.label=label data.text=text data.client=site"
LOG = "data.path=claims.csv data.case=case data.activity=activity data.order=time"
JOBS = {
    "table-linear": f"{TABLE} model=linear",
    "table-mlp": f"{TABLE} model=mlp",
    "history-trees": f"{HISTORY} model=trees",
    "risk-trees": f"{HISTORY} data.counterparty=merchant share_risk=true model=trees",
    "text-linear": f"{TEXT} model=linear",
    "text-gru": f"{TEXT} model=gru",
    "text-pretrained": f"{TEXT} model=pretrained",
    "next-linear": f"{LOG} model=linear",
    "outcome-mlp": f"{LOG} task.outcome=pay task.ends=pay,refuse model=mlp",
    "wait-linear": f"{LOG} task.predict=time_to_next model=linear",
    "remaining-mlp": f"{LOG} task.predict=remaining_time model=mlp",
}
PROTECTIONS = ["secure_sum=false", "dp=record", "secure_sum=true", "dp=client"]


@dataclass
class Job:
    cli: object
    settings: list[str]

    @property
    def private(self):
        return self.settings[-1] in ("dp=record", "dp=client")

    @property
    def file(self):
        return self.settings[0].removeprefix("data.path=")

    def run(self, command, *more, output="run", fails=False):
        return self.cli(command, *self.settings, "rounds=2", *more, f"output={output}", fails=fails)

    def predictions(self, run, *options):
        self.cli("predict", f"run={run}", "input=few.csv", "output=scored.csv", *options)
        scored = pd.read_csv("scored.csv")
        assert len(scored) == 20 and scored["prediction"].notna().all()
        return scored


def result(run):
    return json.loads(Path(run, "result.json").read_text())


def explain(job):
    job.run("train")
    explained = job.predictions("run", "explain=2")
    plain = job.predictions("run")
    assert "reason_2" in explained
    pd.testing.assert_frame_equal(explained[plain.columns], plain)
    job.cli("report", "run=run")
    assert Path("run/report.html").exists()


def resume(job):
    job.run("train")
    if job.private:  # its budget is spent, so the model must stay as it is
        expected = job.predictions("run")
        job.cli("train", "resume=run")
    else:
        job.run("train", "rounds=4", output="whole")
        expected = job.predictions("whole")
        job.cli("train", "resume=run", "rounds=4")
    pd.testing.assert_frame_equal(job.predictions("run"), expected)


def init(job):
    job.run("train", output="first")
    public = ["public_schema=first"] if job.private else []
    job.run("train", "init=first", *public)
    assert list(job.predictions("run")) == list(job.predictions("first"))


def refit(job):
    job.run("train", "refit=true")
    job.run("train", output="tested")
    assert result("run")["test"] == pytest.approx(result("tested")["test"])
    assert not job.predictions("run").equals(job.predictions("tested"))


def sweep(job):
    job.run("train", "-m", "seed=0,1")
    assert [run["error"] for run in result("run")["runs"]] == [None, None]
    job.predictions("run/1")


def compare(job):
    assert "Verdict:" in job.run("compare", "seeds=1")
    assert {"federated", "centralized"} <= result("run")["arms"].keys()


def audit(job):
    assert "secure sum" in job.run("audit", "dp.epsilon=4").lower()
    assert Path("run/report.html").exists()


USES = [explain, resume, init, refit, sweep, compare, audit]
PAIRS = [
    (name, use, PROTECTIONS[(row + column) % len(PROTECTIONS)])
    for row, name in enumerate(JOBS)
    for column, use in enumerate(USES)
]


@pytest.fixture(autouse=True)
def files(tmp_path, tmp_path_factory, samples, claims, monkeypatch):
    (tmp_path / "data").symlink_to(samples)
    claims.head(1200).to_csv(tmp_path / "claims.csv", index=False)
    vectors = tmp_path_factory.getbasetemp() / "vectors"
    monkeypatch.setattr(sentences, "cache_folder", lambda: vectors)


@pytest.mark.parametrize(("name", "use", "protection"), PAIRS)
def test_a_combination_works_or_is_refused_at_once(cli, name, use, protection):
    job = Job(cli, [*JOBS[name].split(), protection])
    few = pd.read_csv(job.file, sep=None, engine="python", nrows=20)
    few.to_csv("few.csv", index=False)

    if not (use is refit and job.private):
        use(job)
        return
    printed = job.run("train", "refit=true", fails=True)
    assert printed.count("\n") == 1 and "which dp forbids" in printed
    assert not Path("run").exists()
