"""What is implied, inherited and refused when settings are composed."""

import pytest

from fl_app.config.compose import compose
from fl_app.config.overrides import as_overrides
from fl_app.errors import UserError
from fl_app.folder import write_config


@pytest.mark.parametrize(
    ("given", "other"),
    [
        ("data.rename=amount:sum", "data.rename=amount:total"),
        ("data.relabel=1:bad", "data.relabel=0:bad"),
        ("data.windows=7d,1d", "data.windows=7d"),
        ("strategy.personal=output", "strategy.personal=hidden"),
        ("model.class_weight={1:3}", "model.class_weight={1:4}"),
    ],
)
def test_a_resumed_run_may_repeat_a_setting_but_not_change_it(tmp_path, given, other):
    first = compose([given])
    write_config(first, tmp_path)
    again = compose([given, f"resume={tmp_path}"]).but(resume=None, output=None)
    assert again.model_dump_json() == first.model_dump_json()
    with pytest.raises(UserError, match="cannot go on with"):
        compose([other, f"resume={tmp_path}"])


def test_a_setting_whose_value_is_a_mapping_may_be_given_as_a_dict():
    given = {
        "data": {"rename": {"sum: net, in €": "amount"}},
        "model": {"class_weight": {"not paid": 3}},
        "model.monotone_constraints": {"amount (net)": -1},
    }
    settings = compose(list(as_overrides(given)))
    assert settings.data.rename == (("sum: net, in €", "amount"),)
    assert settings.model.class_weight == {"not paid": 3}
    assert settings.model.monotone_constraints == {"amount (net)": -1}


def test_a_refused_value_is_quoted_as_it_was_typed():
    with pytest.raises(UserError, match=r'^data.windows=1d,7X: "7X" is no length of time'):
        compose(["data.windows=1d,7X"])


@pytest.mark.parametrize("given", ["device=cuda", "task.scale=false"])
def test_a_setting_that_trees_ignore_selects_the_network_or_is_pointed_out(given, caplog):
    assert compose([given]).model.name == "mlp"
    assert compose(["device=cpu"]).model.name == "trees"
    assert not caplog.text
    compose([given, "model=trees"])
    assert f"model=trees does not use {given.partition('=')[0]}." in caplog.text


@pytest.mark.parametrize("choice", ["strategy=fedadam", "dp=record", "model=linear"])
def test_an_option_cannot_be_named_without_its_defaults(choice):
    with pytest.raises(UserError, match=f"Write {choice} in place of"):
        compose([choice.replace("=", ".name=")])


def test_a_network_s_key_in_braces_selects_the_network():
    assert compose(["model={hidden:8}"]).model.hidden == 8
    assert compose(["model={max_depth:3}"]).model.name == "trees"


def test_a_deleted_setting_is_called_missing():
    with pytest.raises(UserError, match=r"^patience is missing"):
        compose(["~patience"])
