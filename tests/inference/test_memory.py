"""What the endpoint remembers. Every score is held against that of `predict` for one history."""

import stat

import numpy as np
import pytest

import fl_app
from fl_app.data.transactions import transactions
from fl_app.errors import UserError
from fl_app.inference.endpoint.service import Service

EXPORT = transactions(4000).astype(dict.fromkeys(["time", "card", "merchant"], "str"))
EARLIER, LATER = EXPORT[:3900], EXPORT[3900:].drop(columns="fraud")
ROLES = "label=fraud time=time entity=card amount=amount counterparty=merchant client=bank"


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """By their label delay. They are linear, so that any change of a feature shows in the score."""
    folder, roles = tmp_path_factory.mktemp("memory"), [f"data.{role}" for role in ROLES.split()]
    EARLIER.to_csv(folder / "earlier.csv", index=False)
    settings = f"data.path={folder / 'earlier.csv'}", *roles, "model=linear", "rounds=10"
    return {
        delay: fl_app.train(
            *settings, f"data.label_delay={delay}", f"output={folder / delay}"
        ).folder
        for delay in ("2d", "6d")
    }


@pytest.fixture
def start(models, tmp_path, monkeypatch):
    """Starts a service on the link `latest`, with or without the earlier payments."""
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    (tmp_path / "latest").symlink_to(models["2d"])
    history = models["2d"].parent / "earlier.csv"
    return lambda earlier=False: Service(tmp_path / "latest", (), {}, history if earlier else None)


def rows_of(frame):
    return frame.to_dict("records")


def assert_as_predict(service, run, history, later=LATER):
    found = [service.predict([row], 0)[0] for row in rows_of(later)]
    expected = fl_app.load(run).predict(later, history=history)
    assert "problem" not in expected and not any("problem" in row for row in found)
    np.testing.assert_allclose([row["p_1"] for row in found], expected["p_1"], rtol=1e-5)


@pytest.mark.parametrize("restarts", [False, True])
def test_it_outlasts_a_restart_and_a_model_with_another_delay(start, models, tmp_path, restarts):
    service = start()
    for first in range(0, len(EARLIER), 1000):
        service.predict(rows_of(EARLIER[first : first + 1000]), 0)
    (tmp_path / "latest").unlink()
    (tmp_path / "latest").symlink_to(models["6d"])
    service.swap_if_changed()
    assert_as_predict(start() if restarts else service, models["6d"], EARLIER)


def test_a_long_request_is_its_own_history(start, models):
    found = start().predict(rows_of(EXPORT), 0)
    expected = fl_app.load(models["2d"]).predict(EXPORT, history=[])
    np.testing.assert_allclose([row["p_1"] for row in found], expected["p_1"], rtol=1e-5)
    assert ["problem" in row and bool(row["problem"]) for row in found] == [
        *expected["problem"].notna()
    ]


def test_a_payment_that_is_sent_again_scores_the_same_and_counts_once(start, models):
    service = start(earlier=True)
    service.predict(rows_of(EARLIER[-200:].drop(columns="fraud")), 0)  # which the file has too
    first = service.predict(rows_of(LATER[:60]), 0)
    again = [service.predict([row], 0)[0]["p_1"] for row in rows_of(LATER[:60])]
    assert again == pytest.approx([row["p_1"] for row in first], rel=1e-5)
    assert_as_predict(start(earlier=True), models["2d"], EARLIER)


def test_payments_that_differ_only_in_their_id_both_count(start, models):
    twins = LATER.iloc[[0, 0]].assign(id=["a", "b"])
    service = start(earlier=True)
    for row in 2 * rows_of(twins):
        service.predict([row], 0)
    after = twins[:1].assign(time=LATER["time"].iloc[-1])
    history = [*rows_of(EARLIER), *rows_of(twins)]
    assert_as_predict(service, models["2d"], history, after)


def test_a_label_can_be_repeated_and_corrected(start, models, tmp_path):
    service, recent = start(earlier=True), EARLIER[-600:]
    flipped = recent.assign(fraud=1 - recent["fraud"])
    for labels in flipped, flipped, recent[:300]:
        service.label(rows_of(labels))
    (models["2d"].parent / "earlier.csv").touch()  # so that its old labels are loaded again
    history = EARLIER.assign(fraud=[*EARLIER["fraud"][:-300], *flipped["fraud"][-300:]])
    assert_as_predict(start(earlier=True), models["2d"], history)


@pytest.mark.parametrize("year", ["2131", "2025", "1999"])
def test_misdated_payments_erase_nothing(start, models, year):
    service = start(earlier=True)
    for row in rows_of(LATER[:3]):
        (result,) = service.predict([row | {"time": year + row["time"][4:]}], 0)
        assert "history" in result["problem"]
    assert_as_predict(service, models["2d"], EARLIER)


def test_a_short_history_gets_a_note(start):
    service, row = start(), rows_of(LATER)[0]
    service.predict([row | {"time": "1999-01-01 10:00"}, *rows_of(EARLIER[-100:])], 0)
    assert "does not reach back 30 days" in service.predict([row], 0)[0]["problem"]


def test_the_file_is_private_and_holds_neither_ids_nor_old_payments(start):
    service = start(earlier=True)
    files = list(service.memory.parent.iterdir())
    assert {stat.S_IMODE(file.stat().st_mode) for file in files} == {0o600}
    content = b"".join(file.read_bytes() for file in files)
    last = rows_of(EARLIER)[-1]
    assert not any(last[name].encode() in content for name in ("card", "merchant", "bank"))
    span = "SELECT (max(time) - min(time)) / 86400 FROM payments"
    assert 37 <= service.loaded.history.database.execute(span).fetchone()[0] < 38


def test_a_damaged_file_is_named(start):
    memory = start().memory.with_name("other.sqlite")
    memory.write_text("no database " * 100)
    with pytest.raises(UserError, match=r"other\.sqlite .*memory="):
        Service(memory.parents[3] / "latest", (), {}, None, memory)
