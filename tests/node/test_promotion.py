"""A site's current model changes only for one that has stood a comparison with it."""

import json

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

import fl_app
from fl_app.config.compose import compose
from fl_app.node.site import delivery, promotions
from fl_app.runtimes.local import LocalGrid
from fl_app.server.coordinator import coordinate

NAMES = "alder", "birch", "cedar"


def months(first, last, seed=0, rows=400, drift=0.0):
    """Each month's rows are the same in every export. With `drift`, the rule turns from a to b."""
    frames = []
    for month in range(first, last + 1):
        random = np.random.default_rng([seed, month])
        frame = pd.DataFrame(random.normal(size=(rows, 3)), columns=list("abc"))
        signal = np.cos(drift * month) * frame["a"] + np.sin(drift * month) * frame["b"]
        frame["y"] = (signal + 0.3 * random.normal(size=rows) > 0.8).astype(int)
        days = pd.to_timedelta(np.sort(random.uniform(0, 28, rows)), "D").round("s")
        frames.append(frame.assign(time=pd.Timestamp(2024, month, 1) + days))
    return pd.concat(frames, ignore_index=True)


class Alder:
    """One of three sites, whose file a test chooses for each run."""

    others = None  # the other sites' rows, if not the usual ones

    def __init__(self, folder):
        self.root, self.folder, self.config = folder, folder / "alder", {"data.time": "time"}

    def train(self, frame, *given):
        grid = LocalGrid(3)
        for seed, (name, context) in enumerate(zip(NAMES, grid.contexts.values(), strict=True)):
            own = frame
            if seed:
                own = months(1, 1, seed)[frame.columns] if self.others is None else self.others
            own.to_csv(self.root / f"{name}.csv", index=False)
            context.node_config = self.config | {
                "name": name,
                "folder": str(self.root / name),
                "data.path": str(self.root / f"{name}.csv"),
                "data.label": "y",
                "require-dp": False,
            }
        settings = "runtime=deployment", "num_nodes=3", "dp=none", "model=linear", *given
        coordinate(grid, compose(settings))
        return promotions.decisions(self.folder)[-1]

    @property
    def current(self):
        return (self.folder / "latest").resolve().name


@pytest.fixture
def alder(tmp_path, monkeypatch):
    make = delivery.make_site_model
    monkeypatch.setattr("fl_app.node.handler.print_log", lambda: None)
    monkeypatch.setattr("fl_app.inference.evaluation._BOOTSTRAP_DRAWS", 60)
    monkeypatch.setattr(
        delivery, "make_site_model", lambda site, *more: site.name == "alder" and make(site, *more)
    )
    return Alder(tmp_path)


@pytest.mark.slow
def test_a_further_month_is_promoted_on_its_own_rows_though_the_rule_drifts(alder):
    first = alder.train(months(1, 11, drift=0.15))
    assert first.promoted and first.comparison is None and alder.current == first.run
    export = months(1, 12, drift=0.15)
    second = alder.train(export)
    assert second.promoted and second.previous == first.run and alder.current == second.run
    # The test rows reach into October, which the first model has trained on. Only December counts.
    december, compared = export[-400:], second.comparison
    assert compared.rows == 400 and not compared.before_refit
    served = fl_app.load(alder.folder / "runs" / first.run).predict(december)["p_1"]
    assert compared.current == pytest.approx(roc_auc_score(december["y"], served), abs=1e-3)
    # As it was tested, before it learnt the autumn, the new model would have lost.
    tested = fl_app.load(alder.folder / "latest" / "tested").predict(december)["p_1"]
    assert roc_auc_score(december["y"], tested) < compared.current - 0.01


@pytest.mark.slow
@pytest.mark.parametrize("timed", [True, False])
def test_the_same_file_again_is_compared_on_rows_that_neither_had_trained_on(alder, timed):
    export = months(1, 3)
    if not timed:
        export, alder.config = export.drop(columns="time"), {}
    alder.train(export)
    again = alder.train(export)
    assert again.promoted and again.comparison.before_refit
    assert again.comparison.new == pytest.approx(again.comparison.current)


@pytest.mark.slow
def test_a_worse_model_is_withheld_and_the_owner_can_promote_it_and_go_back(alder, cli):
    first = alder.train(months(1, 3))
    blind = alder.train(months(1, 4), "data.drop=a")
    assert not blind.promoted and "clearly worse" in blind.reason and alder.current == first.run
    assert blind.comparison.current > 0.95 > 0.7 > blind.comparison.new

    (alder.folder / "site.toml").write_text('name = "alder"\nserver = "localhost:1"\nformat = 1\n')
    shown = cli("status", alder.folder)
    assert f"run {first.run})" in shown and "first model" in shown and "clearly worse" in shown
    for run in (blind.run, first.run):
        cli("promote", alder.folder, f"run={run}")
        assert alder.current == run
    status = json.loads(cli("status", alder.folder, "--json"))
    assert (status["model_run"], status["model_reason"]) == (first.run, "the owner chose it")
    assert [one["by"] for one in status["promotions"]] == ["site", "site", "owner", "owner"]

    assert first.run in cli("promote", alder.folder, "run=nothing", fails=True)
    (alder.folder / "runs" / blind.run / "model" / "weights.safetensors").write_bytes(b"")
    assert "damaged" in cli("promote", alder.folder, f"run={blind.run}", fails=True)
    assert alder.current == first.run


@pytest.mark.slow
def test_a_thin_month_is_withheld_although_its_few_rows_show_nothing(alder):
    first = alder.train(months(1, 4))
    thin = alder.train(months(5, 5, rows=90))
    assert not thin.promoted and alder.current == first.run
    assert "shrunk from 1,600 labelled rows in the last run to 90" in thin.notices[0]


@pytest.mark.slow
def test_swapped_labels_are_withheld_although_the_new_model_fits_them(alder):
    first = alder.train(months(1, 1))
    export = months(2, 2)
    swapped = alder.train(export.assign(y=1 - export["y"]))
    assert swapped.comparison.new > swapped.comparison.current
    assert not swapped.promoted and "backwards" in swapped.reason and alder.current == first.run
    assert "The shared model ranks this site's rows backwards" in swapped.notices[0]


@pytest.mark.slow
def test_swapped_labels_are_withheld_although_a_merchants_history_swaps_with_them(alder):
    def export(month):
        frame = months(1, month)
        random = np.random.default_rng(month)
        merchants = random.integers(20, size=len(frame))
        return frame.assign(merchant=merchants, y=1 * (merchants < 2))

    alder.others = export(1)
    alder.config["data.counterparty"] = "merchant"
    first = alder.train(export(2))
    swapped = alder.train(export(3).assign(y=lambda frame: 1 - frame["y"]))
    assert swapped.comparison.current > 0.5
    assert not swapped.promoted and "swapped" in swapped.reason and alder.current == first.run


@pytest.mark.slow
def test_a_model_of_another_positive_class_is_not_swapped_in(alder):
    first = alder.train(months(1, 2))
    other = alder.train(months(1, 3), "data.positive=0")
    assert "something else" in other.reason and alder.current == first.run


@pytest.mark.slow
def test_with_approve_models_only_the_owner_promotes(alder, cli):
    alder.config["approve-models"] = True
    first = alder.train(months(1, 2))
    assert not first.promoted and not (alder.folder / "latest").exists()
    assert promotions.current_run(alder.folder) is None
    cli("promote", alder.folder, f"run={first.run}")
    second = alder.train(months(1, 3))
    assert second.comparison and not second.promoted and alder.current == first.run


@pytest.mark.slow
def test_a_run_whose_own_part_fails_is_in_the_record(alder, monkeypatch):
    first = alder.train(months(1, 2))
    monkeypatch.setattr(delivery, "Party", lambda *_: {}["a cell of the file"])
    failed = alder.train(months(1, 3))
    assert failed.run != first.run == failed.previous == alder.current
    assert not failed.promoted and "could not make its own part" in failed.reason
    assert "a cell" not in (alder.folder / promotions.FILE).read_text()
