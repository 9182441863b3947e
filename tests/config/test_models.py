"""How `model=` is chosen, with a task and a model from a user's folder."""

import hydra
import pytest
import yaml

from fl_app.config.compose import compose, for_classes
from fl_app.errors import UserError
from fl_app.studies.sweep.multirun import Sweep

FILES = {
    "task/table": """
task: {name: table, _target_: fl_app.jobs.payments.payment_task.Fraud}
default_model: {plain: stumps, dp_record: stumps, network: mlp}
""",
    "task/own": """
task: {name: own, _target_: fl_app.jobs.payments.payment_task.Fraud}
model: {_target_: fl_app.tasks.models.MLP, hidden: 5}
rounds: 3
""",
    "model/stumps": """
about_model: {free_on_init: [rate]}
model: {name: stumps, _target_: fl_app.stumps.Stumps, learner: fl_app.stumps.Learner, rate: 0.5,
        bins: 8}
rounds: 7
patience: 2
""",
    "dp_defaults/model/record_stumps": "rounds: 9",
    "experiment/plain": "defaults: [override /task: table]",
    "experiment/stumpy": "defaults: [override /task: table, override /model: stumps]",
}


@pytest.fixture
def conf(tmp_path):
    for name, text in FILES.items():
        file = tmp_path / "conf" / f"{name}.yaml"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(f"# @package _global_\n{text}")
    return str(tmp_path / "conf")


def stored(settings, folder):
    folder.mkdir()
    (folder / "config.yaml").write_text(yaml.safe_dump(settings.model_dump(mode="json")))
    return folder


@pytest.mark.parametrize(
    ("given", "name", "by_default"),
    [
        ("rounds=2", "stumps", True),
        ("model.rate=0.1", "stumps", True),
        ("model=stumps", "stumps", False),
        ("dp=record dp.epsilon=1", "stumps", True),
        ("dp=client dp.epsilon=1", "mlp", True),
        ("strategy=fedprox", "mlp", False),
        ("client.lr=0.1", "mlp", False),
        ("model.layers=2", "mlp", False),
        ("model._target_=mine.Net", "mlp", False),
        ("stragglers=0.5", "mlp", False),
        ("experiment=plain", "mlp", False),
        ("experiment=stumpy", "stumps", False),
    ],
)
def test_a_setting_that_only_a_network_uses_selects_it(conf, given, name, by_default):
    settings = compose(["task=table", *given.split()], conf)
    assert (settings.model.name, settings.model_by_default) == (name, by_default)


def test_a_model_brings_its_own_defaults_also_under_dp(conf):
    plain = compose(["task=table"], conf)
    private = compose(["task=table", "dp=record", "dp.epsilon=1"], conf)
    assert (plain.rounds, plain.patience) == (7, 2)
    assert (private.rounds, private.patience) == (9, None)
    assert set(plain.model.model_dump()) == {"name", "_target_", "learner", "rate", "bins"}


def test_settings_of_networks_cannot_affect_another_model(conf, caplog):
    given = "strategy=median", "secure_sum=true", "model.layers=3", "dropouts=0.5"
    settings = compose(["task=table", "model=stumps", *given], conf)
    assert (settings.strategy.name, settings.dropouts) == ("fedavg", 0)
    for key in ("strategy", "model.layers", "dropouts"):
        assert f"model=stumps does not use {key}." in caplog.text


def test_a_task_file_may_define_its_model_itself(conf):
    settings = compose(["task=own", "model.dropout=0.3", "+model.layers=2"], conf)
    assert (settings.model.hidden, settings.model.dropout, settings.rounds) == (5, 0.3, 3)
    assert settings.model.is_network


@pytest.mark.slow
@pytest.mark.parametrize("key", ["resume", "init", "public_schema"])
def test_a_later_run_follows_the_stored_model(conf, tmp_path, key):
    for name in ("mlp", "stumps"):
        folder = stored(compose(["task=table", f"model={name}"], conf), tmp_path / name)
        assert compose([f"{key}={folder}"], conf).model.name == name
    with pytest.raises(UserError, match="has model=stumps"):
        compose([f"{key}={folder}", "model=mlp"], conf)


def test_init_may_change_only_the_keys_that_the_model_frees(conf, tmp_path):
    folder = stored(compose(["task=table", "model.bins=4"], conf), tmp_path / "run")
    model = compose([f"init={folder}", "model.rate=0.1"], conf).model
    assert (model.rate, model.bins) == (0.1, 4)
    with pytest.raises(UserError, match=r"model\.bins=4"):
        compose([f"init={folder}", "model.bins=5"], conf)


@pytest.mark.slow
def test_a_sweep_over_models_gives_each_its_own_keys(conf, tmp_path):
    axes = "model=stumps,mlp", "model.layers=1,2", "model.rate=0.1,0.2", "client.lr=0.3"
    sweep = Sweep(["task=table", *axes, f"output={tmp_path / 'out'}"], conf)
    assert [list(point.values.values())[1:] for point in sweep.points] == [
        ["stumps", "0.1"],
        ["stumps", "0.2"],
        ["mlp", "1", "0.3"],
        ["mlp", "2", "0.3"],
    ]


def test_many_classes_change_the_default_model_and_keep_the_rest_of_the_run():
    settings = for_classes(compose(["seed=3", "rounds=5"]), classes=21)
    assert (settings.model.name, settings.client.lr, settings.patience) == ("mlp", 0.25, None)
    assert (settings.seed, settings.rounds, settings.task.name) == (3, 5, "fraud")


@pytest.mark.parametrize(
    ("given", "sentence"),
    [
        ("model=mlp +model.layerz=3", "no setting model.layerz; did you mean model.layers"),
        ("model=mlp model.layerz=3", "no setting model.layerz; did you mean model.layers"),
        ("task=journey +task.histroy=3", "did you mean task.history"),
        ("task=fraud +task.history=3", "no setting task.history"),
        ("task=fraud model=gru", "model=gru does not suit task=fraud; choose from"),
        ("model=forest", "There is no model=forest; choose from"),
    ],
)
def test_a_mistyped_model_or_task_setting_is_refused(given, sentence):
    with pytest.raises(UserError, match=sentence):
        compose(given.split())


def test_a_caller_keeps_its_own_hydra(tmp_path):
    (tmp_path / "app.yaml").write_text("mine: 1")
    with hydra.initialize_config_dir(str(tmp_path), version_base="1.3"):
        assert compose(["rounds=3"]).rounds == 3
        assert hydra.compose("app") == {"mine": 1}
