import gc
import os
import zlib
from copy import deepcopy
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import pytest

os.environ.update(
    FLWR_TELEMETRY_ENABLED="0", FLWR_DISABLE_UPDATE_CHECK="1", RAY_USAGE_STATS_ENABLED="0"
)
os.environ["LOKY_MAX_CPU_COUNT"] = "1"  # a comparison's workers would each import PyTorch
if "PYTEST_XDIST_WORKER" in os.environ:  # the other cores have tests of their own
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
gc.set_threshold(100_000)  # as the command does
ROOT = Path(__file__).parents[1]


def pytest_collection_finish():
    """What the imports made stays for good, so no garbage collection need look at it."""
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def composed_once():
    """Hydra takes a tenth of a second to compose conf/, and many tests ask it for the same."""
    from fl_app.config import compose, loading

    remembered = cache(loading.load)

    def load(overrides, config_dir):
        if config_dir or "$" in "".join(overrides):  # a test's own files or variables may change
            return loading.load(overrides, config_dir)
        return deepcopy(remembered(tuple(overrides), None))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(compose, "load", load)
        yield


@pytest.fixture(scope="session", autouse=True)
def own_state_folder(tmp_path_factory):
    """No endpoint of a test leaves its history in the user's home."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield


def seed_noise(patch, name):
    from fl_app.privacy import noise

    stream = np.random.default_rng(zlib.crc32(name.encode()))
    patch.setattr(noise, "os", SimpleNamespace(urandom=stream.bytes))


@pytest.hookimpl(wrapper=True)
def pytest_fixture_setup(fixturedef):
    """A module's fixture is set up before `repeatable_noise`, so its noise follows its own name."""
    with pytest.MonkeyPatch.context() as patch:
        if fixturedef.scope == "module":
            seed_noise(patch, fixturedef.argname)
        return (yield)


@pytest.fixture(autouse=True)
def repeatable_noise(request, monkeypatch):
    """A test's noise follows its name, so that no test fails by chance. See `secret_noise`."""
    if not request.node.get_closest_marker("secret_noise"):
        seed_noise(monkeypatch, request.node.name)


@pytest.fixture(autouse=True)
def willing_owners(request, monkeypatch):
    """Sites in this process approve their contracts and their first roster at once.

    A test that plays the owners itself asks for `by_hand`.
    """
    if "by_hand" in request.fixturenames:
        return
    from fl_app.node.site import approvals

    require = approvals.require

    def approve_contract(site, plan, contract, *, begin):
        try:
            require(site, plan, contract, begin=begin)
        except approvals.AwaitsApproval:
            review = approvals.waiting(site.folder)
            if "contract" not in review.reason or review.settings:
                raise
            approvals.approve(site.folder, review.id)

    monkeypatch.setattr(approvals, "require", approve_contract)


@pytest.fixture
def by_hand():
    """Approves what waits at each of some sites, and returns what their owners were shown."""
    from fl_app.node.site import approvals

    def approve(configs):
        folders = [Path(config["folder"]) for config in configs]
        reviews = [approvals.waiting(folder) for folder in folders]
        for folder, review in zip(folders, reviews, strict=True):
            approvals.approve(folder, review.id)
        return reviews

    return approve


@pytest.fixture
def real_data(monkeypatch):
    """The folder of public data sets, which is not part of the repository."""
    folder = Path(os.environ.get("FL_APP_DATA_DIR", ROOT.parent / "shared" / "data")).resolve()
    if not (folder / "SMSSpamCollection").exists():
        pytest.skip("the public data sets are absent; set FL_APP_DATA_DIR to their folder")
    monkeypatch.setenv("FL_APP_DATA_DIR", str(folder))
    return folder


@pytest.fixture
def samples():
    """The generated sample files."""
    return ROOT / "data"


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """Runs `fl-app` in this process, in an empty folder, and checks whether it failed."""
    from fl_app.__main__ import main

    def run(*arguments, fails=False):
        code = main([str(argument) for argument in arguments])
        printed = "".join(capsys.readouterr())
        assert bool(code) == fails, printed
        return printed

    monkeypatch.chdir(tmp_path)
    return run


@pytest.fixture
def federate():
    """Trains in this process and returns the outcome, without writing anything."""
    from fl_app.config.compose import compose
    from fl_app.runtimes.local import grid_for
    from fl_app.server.coordinator import coordinate

    def run(*overrides, grid=None):
        settings = compose(overrides)
        return coordinate(grid or grid_for(settings), settings)

    return run


class Heard(NamedTuple):
    """One message and its reply."""

    node: int
    ask: str
    plan: Any
    request: Any
    arrays: dict
    reply: Any

    @property
    def sent(self):
        return self.reply.content["arrays"]["sum"].numpy()

    @property
    def query(self):
        """The first query, whose answer starts `sent`."""
        from fl_app.protocol.wire import decode

        return decode(self.request.queries[0], self.arrays) if self.request.queries else None


@pytest.fixture
def recorder():
    """A grid that keeps every message. With `configs`, its nodes hold their own files."""
    from fl_app.protocol.wire import read
    from fl_app.runtimes.local import LocalGrid

    class Recorder(LocalGrid):
        def __init__(self, nodes, configs=()):
            super().__init__(nodes, self._keep)
            self.heard = []
            for context, config in zip(self.contexts.values(), configs, strict=False):
                context.node_config = config

        def of(self, kind):
            return [heard for heard in self.heard if isinstance(heard.query, kind)]

        def _keep(self, message, reply):
            about = message.metadata
            self.heard.append(Heard(about.dst_node_id, about.message_type, *read(message), reply))

    return Recorder


@pytest.fixture
def banks(tmp_path, samples, monkeypatch):
    """The node configs of three sites with their own files."""
    monkeypatch.setattr("fl_app.node.handler.print_log", lambda: None)
    monkeypatch.setattr("fl_app.node.site.delivery.make_site_model", lambda *_: None)
    return [
        {
            "name": name,
            "data.path": str(samples / "banks" / f"{name}.csv"),
            "data.label": "fraud",
            "folder": str(tmp_path / name),
            "require-dp": False,
        }
        for name in ("alder", "birch", "cedar")
    ]


@pytest.fixture(scope="session")
def claims():
    """A generated event log of 600 insurance claims over a year, in the order of time.

    A claim is filed and checked one to three times. The clerk of its last check decides whether it
    is paid, after about two days, or refused, after about ten. Then it is closed.
    """
    import numpy as np
    import pandas as pd

    rng, events = np.random.default_rng(0), []
    for case in range(600):
        clerk = rng.choice(["ann", "bo"])
        paid = (clerk == "ann") == (rng.random() < 0.9)
        steps = [("file", None, 365 * rng.random())]
        steps += [("check", clerk, rng.uniform(0.1, 1))] * rng.integers(1, 4)
        steps += [("pay" if paid else "refuse", None, rng.uniform(0.8, 1.2) * (2 if paid else 10))]
        day = 0.0
        for activity, who, wait in [*steps, ("close", None, 0.01)]:
            day += wait
            events.append((f"c{case}", activity, day, who, "paid" if paid else "refused"))
    log = pd.DataFrame(events, columns=["case", "activity", "time", "clerk", "result"])
    log["time"] = (pd.Timestamp("2024-01-01") + pd.to_timedelta(log["time"], "D")).dt.round("s")
    return log.sort_values("time", ignore_index=True)


@pytest.fixture(scope="session")
def train_claims(claims, tmp_path_factory):
    """Trains on `claims`, or on another such log, and returns the run."""
    import fl_app

    def run(*overrides, log=claims):
        folder = tmp_path_factory.mktemp("claims")
        log.to_parquet(folder / "log.parquet")
        roles = "data.case=case", "data.activity=activity", "data.order=time", "rounds=30"
        files = f"data.path={folder / 'log.parquet'}", f"output={folder / 'run'}"
        return fl_app.train(*roles, *files, *overrides)

    return run
