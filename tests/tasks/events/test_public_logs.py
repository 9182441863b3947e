"""The default settings on public event logs."""

import lightgbm
import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

import fl_app
from fl_app.config.compose import compose
from fl_app.config.data import Data
from fl_app.data.reading import read_table
from fl_app.data.splits import Split
from fl_app.tasks.population import load_population

pytestmark = pytest.mark.slow
HELPDESK = "Helpdesk.xes.gz", "data.attributes=org:resource"
INCIDENTS = (
    "bpi_challenge_2013_incidents.xes.gz",
    "data.lifecycle=all data.attributes=org:group,org:resource,org:role,impact,product",
)
LOANS = "BPI_Challenge_2012_Complete.xes.gz", "data.attributes=org:resource,case:AMOUNT_REQ"


def settings_of(folder, log, *more):
    return "task=journey", f"data.path={folder / 'logs' / log[0]}", *log[1].split(), *more


def pooled_lightgbm(settings, model, objective):
    """The truth on the test rows, and what LightGBM makes of the same inputs."""
    population, schema = load_population(compose(settings)), model.spec.agreed
    examples = population.examples(schema, model.encoder)
    truth = population.rows["DURATION"] if objective == "l1" else examples.labels
    train, validation, test = map(population.span, Split)
    trees = lightgbm.train(
        {"objective": objective, "verbose": -1, "num_threads": 1},
        lightgbm.Dataset(examples.inputs[train], truth[train]),
        500,
        [lightgbm.Dataset(examples.inputs[validation], truth[validation])],
        callbacks=[lightgbm.early_stopping(30, verbose=False)],
    )
    return truth[test], trees.predict(examples.inputs[test])


@pytest.mark.parametrize(("log", "floor"), [(HELPDESK, 0.835), (INCIDENTS, 0.765)])
def test_the_next_step(federate, real_data, log, floor):
    assert federate(*settings_of(real_data, log)).result["test"]["accuracy"] >= floor


def test_the_remaining_time_is_close_to_pooled_lightgbms(federate, real_data):
    settings = settings_of(real_data, HELPDESK, "task.predict=remaining_time")
    outcome = federate(*settings)
    days, predicted = pooled_lightgbm(settings, outcome.model, "l1")
    test = outcome.result["test"]
    assert test["mae"] < min(test["trivial_mae"], 1.1 * np.abs(predicted - days).mean())
    assert 0.75 < test["coverage"] < 0.9


def test_an_approval_is_foreseen_as_well_as_by_pooled_lightgbm(federate, real_data):
    question = "task.outcome=A_APPROVED", "task.ends=A_DECLINED,A_CANCELLED,O_ACCEPTED"
    settings = settings_of(real_data, LOANS, *question)
    outcome = federate(*settings)
    pooled = roc_auc_score(*pooled_lightgbm(settings, outcome.model, "binary"))
    assert outcome.result["test"]["auc"] > pooled - 0.015


def test_the_open_cases_of_a_cut_log_have_not_ended(real_data, tmp_path):
    log = read_table(real_data / "logs" / LOANS[0], Data())
    before = log["time:timestamp"].astype("str") < "2011-11-15"
    cases = log["case:concept:name"]
    run = fl_app.train("task=journey", f"output={tmp_path}", data=log[before])
    running = log[before & cases.isin(cases[~before])]
    assert fl_app.load(run).predict(running, latest=True)["p_<end>"].mean() < 0.005
