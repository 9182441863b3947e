"""Every query of a private run keeps its declared sensitivity on neighbouring data sets."""

import numpy as np
import pandas as pd
import pytest

from fl_app.config.compose import compose
from fl_app.data import generated
from fl_app.data.splits import Split
from fl_app.errors import UserError
from fl_app.jobs.journeys.event_inputs import CLOCK
from fl_app.learners.network import private_rounds
from fl_app.privacy import accounting
from fl_app.protocol.shard import Shard
from fl_app.protocol.wire import pack
from fl_app.tasks.population import load_population

RUNS = [
    ("fraud", "mlp", "record"),
    ("fraud", "mlp", "client"),
    ("fraud", "trees", "record"),
    ("fraud", "linear", "record"),
    ("spam", "gru", "record"),
    ("spam", "linear", "record"),
    ("spam", "linear", "client"),
    ("journey", "mlp", "record"),
]


def answer(heard, population):
    shard = Shard("node 1", heard.plan, population, range(population.clients))
    return pack(heard.query.compute(shard), heard.query.shapes(heard.plan))


@pytest.mark.parametrize(("task", "model", "dp"), RUNS)
def test_one_unit_moves_no_answer_by_more(
    federate, recorder, tmp_path, monkeypatch, task, model, dp
):
    # With everyone in the sample and one batch each, only the unit that is gone differs.
    monkeypatch.setattr(private_rounds, "poisson_sample", lambda units, rate: np.arange(units))
    frame, roles = generated.demo(task, 400)
    unit = frame[roles["client"]] if dp == "client" else frame.get("case", frame.index)
    run = [f"data.{key}={name}" for key, name in roles.items() if key != "attributes"]
    run += [f"task={task}", f"model={model}", f"dp={dp}", "dp.epsilon=16", "rounds=2"]
    run += ["client.batch_size=1000"] if (model, dp) == ("mlp", "client") else []

    def written(name, rows):
        rows.to_csv(tmp_path / f"{name}.csv", index=False)
        return [*run, f"data.path={tmp_path / name}.csv"]

    grid = recorder(1)
    federate(*written("whole", frame), grid=grid)
    whole = load_population(grid.heard[0].plan.settings)
    noised = [heard for heard in grid.heard if heard.query and not heard.query.diagnostic]
    last_of_kind = {(type(h.query), getattr(h.query, "step", 0)): h for h in noised}.values()
    before = [answer(heard, whole) for heard in last_of_kind]
    units = pd.Series(np.asarray(unit))
    moved = 0
    for split in Split:
        gone = units[whole.rows.positions[whole.span(split)[0]]]
        less = load_population(compose(written(split.name, frame[(units != gone).to_numpy()])))
        for heard, full in zip(last_of_kind, before, strict=True):
            sensitivity = heard.query.sensitivity(heard.plan)
            change = np.linalg.norm(full - answer(heard, less)) / sensitivity.norm
            assert change <= 1 + 1e-3, type(heard.query)
            other_side = sensitivity.held_out != (split != Split.TRAIN)
            if dp == "record" and other_side and not heard.query.reads_all_splits:
                assert change < 1e-3, type(heard.query)
            moved = max(moved, change)
    assert moved > 0.5  # or the comparison above would show nothing


def site_with(frame, tmp_path, *overrides, classes=()):
    path = tmp_path / f"{len(frame)}.csv"
    frame.to_csv(path, index=False)
    settings = compose(["dp=record", f"data.path={path}", *overrides])
    return load_population(settings.but(runtime="deployment"), "site", classes)


def log_with(first_event, transition="complete"):
    events = [first_event] if first_event else []
    events += [(1 + n // 2, "ab"[n % 2], 1.7e9 + 60 * n, transition) for n in range(80)]
    columns = ["case:concept:name", "concept:name", "time:timestamp", "lifecycle:transition"]
    return pd.DataFrame(events, columns=columns)


def test_one_case_does_not_decide_how_an_activity_is_spelled(tmp_path):
    site = site_with(log_with((0, "A.", 1.7e9, "complete")), tmp_path, "task=journey")
    counts = site.task.names(site.rows).value_counts()
    assert counts[["a", "b", "A."]].tolist() == [40, 40, 1]


def test_one_case_does_not_decide_whether_the_others_have_times(tmp_path):
    site = site_with(log_with((0, "a", 0, "complete")), tmp_path, "task=journey")
    assert np.isfinite(site.rows[CLOCK]).all()


def test_one_row_does_not_decide_what_an_agreed_class_means(tmp_path):
    table = pd.DataFrame({"x": range(19), "y": [-1, 1] * 9 + [0]})
    run = "task=fraud", "data.label=y"
    assert len(site_with(table[:-1], tmp_path, *run, classes=("0", "1")).rows) == 18
    with pytest.raises(UserError, match=r"data\.relabel"):
        site_with(table, tmp_path, *run, classes=("0", "1"))


def test_runs_that_split_differently_cost_at_least_their_dearest_mix():
    train, held = accounting.Release(1.9, 0.1, 200), accounting.Release(1.1, held_out=True)
    both = accounting.total_epsilon([(train, held)] * 2, 1e-5)
    in_line = held._replace(held_out=False)
    mixes = [[train] * 2, [train, in_line], [in_line] * 2]
    dearest = max(accounting.epsilon(mix, 1e-5) for mix in mixes)
    assert dearest <= both < 1.03 * dearest
