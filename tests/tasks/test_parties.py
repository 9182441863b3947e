"""Sites whose files differ."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import fl_app
from fl_app.errors import UserError
from fl_app.inference.predictor import Predictor
from fl_app.tasks.encoders.column import columns_of

QUICK = "model=trees", "rounds=3"
DEPLOYED = "runtime=deployment", "num_nodes=3", "dp=none", *QUICK


def payments(seed, rows=300):
    rng = np.random.default_rng(seed)
    amount = rng.lognormal(3.5, 1.2, rows).round(2)
    channel = rng.choice(["web", "shop", "atm"], rows)
    return pd.DataFrame({"amount": amount, "channel": channel, "fraud": (amount > 80) * 1})


@pytest.fixture
def write(tmp_path, banks):
    """Writes the three sites' files, with birch's changed, and gives the settings to read them."""

    def write(change=lambda frame: frame, rows=300):
        (tmp_path / "files").mkdir(exist_ok=True)
        for seed, config in enumerate(banks):
            frame = change(payments(seed, rows)) if seed == 1 else payments(seed)
            path = tmp_path / "files" / f"{config['name']}.csv"
            frame.to_csv(path, index=False)
            config |= {"data.path": str(path), "require-dp": False}
        return f"data.path={tmp_path / 'files'}", "data.label=fraud", *QUICK

    return write


@pytest.fixture(params=["files", "sites"])
def train(request, write, banks, federate, recorder):
    """Trains on the files in one process or at sites. `own` are birch's settings."""

    def train(change, *settings, rows=300, **own):
        local = write(change, rows)
        if request.param == "files":
            return federate(*local, *settings, *(f"data.{k}={v}" for k, v in own.items()))
        banks[1] |= {f"data.{key}": value for key, value in own.items()}
        return federate(*DEPLOYED, *settings, grid=recorder(3, banks))

    return train


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    """The test metrics where no site differs."""
    folder = tmp_path_factory.mktemp("clean")
    for seed in range(3):
        payments(seed).to_csv(folder / f"{seed}.csv", index=False)
    run = fl_app.train(
        f"data.path={folder}", "data.label=fraud", *QUICK, f"output={folder / 'run'}"
    )
    return run.result["test"]


def labelled(no, yes):
    return lambda frame: frame.assign(fraud=np.where(frame["fraud"], yes, no))


@pytest.mark.parametrize("spelling", [("N", "Y"), ("f", "t"), ("-1", "1")])
def test_spellings_of_yes_and_no_are_two_classes(train, clean, spelling):
    assert train(labelled(*spelling)).result["test"] == pytest.approx(clean, abs=1e-5)


def test_a_site_that_shares_no_class_is_refused_until_it_maps_its_labels(train):
    with pytest.raises(UserError, match=r"birch shares no class.*data\.relabel"):
        train(labelled("gut", "Betrug"))
    assert train(labelled("gut", "Betrug"), relabel="gut:0,betrug:1").result["classes"] == [
        "0",
        "1",
    ]


@pytest.mark.parametrize("spelling", [("1", "2"), ("0", "fraud"), ("ok", "ok")])
def test_a_site_with_another_pair_of_classes_does_not_make_three(train, spelling):
    with pytest.raises(UserError, match=r"birch would add a third class.*data\.relabel"):
        train(labelled(*spelling))


def test_a_column_of_another_name_is_blamed_on_its_site_and_can_be_renamed(train, clean):
    def german(frame):
        return frame.rename(columns={"amount": "Betrag: EUR"})

    with pytest.raises(UserError, match=r'birch lacks the column "amount".*data.rename=Betrag'):
        train(german)
    assert train(german, rename="Betrag: EUR=amount").result["test"] == pytest.approx(
        clean, abs=1e-5
    )


def test_an_extra_column_is_blamed_on_its_site(train):
    with pytest.raises(UserError, match='birch has a column "age"'):
        train(lambda frame: frame.assign(age=1))


def test_a_site_may_declare_that_it_lacks_a_column(train):
    outcome = train(lambda frame: frame.drop(columns="channel"), lacks="channel")
    assert outcome.model.spec.agreed.columns == ("amount", "channel")


def test_an_identifier_at_one_site_is_left_out_at_all(write, banks, federate, recorder):
    local = write()
    for number, config in enumerate(banks):
        cards = np.arange(300) % (100 if number else 5)
        payments(number).assign(card=cards).to_csv(config["data.path"], index=False)
    for outcome in (federate(*local), federate(*DEPLOYED, grid=recorder(3, banks))):
        assert outcome.model.spec.roles.columns == ("amount", "channel")


@pytest.mark.parametrize(
    ("amount", "rows", "message"),
    [
        (lambda amount: (amount * 100).round(), 300, "far larger"),
        (lambda amount: (amount * 100).round(), 1200, "far larger"),
        (
            lambda amount: np.where(amount > 30, "high", "low"),
            300,
            "text where the others have numbers",
        ),
    ],
)
def test_a_gross_mismatch_stops_the_run_unless_it_is_accepted(train, amount, rows, message):
    def change(frame):
        return frame.assign(amount=amount(frame["amount"]))

    with pytest.raises(UserError, match=message) as error:
        train(change, rows=rows)
    assert "birch" in str(error.value) and '"amount"' in str(error.value)
    assert train(change, rows=rows, accept="amount").result["test"]


@pytest.mark.parametrize(("odd", "parties"), [(2, 4), (2, 5), (3, 10)])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (labelled("gut", "Betrug"), "shares no class"),
        (labelled("1", "2"), "would add a third class"),
        (lambda frame: frame.assign(amount=frame["amount"] * 100), "far larger"),
        (
            lambda frame: frame.assign(amount=frame["amount"].map("about {:.0f}".format)),
            "text where the others have numbers",
        ),
    ],
)
def test_parties_that_differ_alike_do_not_cover_for_each_other(
    tmp_path, odd, parties, change, message
):
    data = {f"usual {seed}": payments(seed, 600) for seed in range(odd, parties)}
    data |= {f"odd {seed}": change(payments(seed, 500)) for seed in range(odd)}
    with pytest.raises(UserError, match=rf"odd \d.*{message}"):
        fl_app.train("data.label=fraud", *QUICK, f"output={tmp_path / 'run'}", data=data)


@pytest.mark.parametrize("parties", [2, 4])
def test_under_dp_half_of_the_parties_in_cents_are_noticed(tmp_path, parties):
    data = {seed: payments(seed, 2000) for seed in range(parties)}
    settings = "data.label=fraud", "dp=record", *QUICK
    assert fl_app.train(*settings, f"output={tmp_path}/euros", data=data).result
    for seed in range(parties // 2):
        data[seed]["amount"] *= 100
    with pytest.raises(UserError, match="another unit"):
        fl_app.train(*settings, f"output={tmp_path}/cents", data=data)


def test_declared_classes_do_not_hide_a_file_with_another_pair(write, federate):
    settings = *write(labelled("1", "2")), "data.classes=0,1"
    with pytest.raises(UserError, match="birch would add a third class"):
        federate(*settings)
    assert federate(*settings, "data.accept=fraud").result["classes"] == ["0", "1"]


def test_init_stops_at_a_column_in_another_unit(tmp_path):
    first = fl_app.train("data.label=fraud", *QUICK, f"output={tmp_path}/a", data=payments(0))
    settings = f"init={first.folder}", "rounds=1"
    for factor, side in (100, "larger"), (0.01, "smaller"):
        later = payments(1).assign(amount=payments(1)["amount"] * factor)
        with pytest.raises(UserError, match=f'"amount" of the new data holds far {side}'):
            fl_app.train(*settings, f"output={tmp_path}/{factor}", data=later)
    assert fl_app.train(*settings, "data.accept=amount", f"output={tmp_path}/b", data=later).result


def test_a_column_of_small_and_large_numbers_everywhere_is_no_mismatch(tmp_path):
    def with_fees(seed, large):
        rng = np.random.default_rng(seed)
        fees = rng.uniform(1, 2, 300) * np.where(rng.random(300) < large, 1000, 1)
        return payments(seed).assign(fee=fees.round(2))

    data = {seed: with_fees(seed, large) for seed, large in enumerate([0.7, 0.6, 0.2, 0.3, 0.2])}
    assert fl_app.train("data.label=fraud", *QUICK, f"output={tmp_path}/run", data=data).result


def test_of_two_parties_that_differ_the_smaller_is_blamed(tmp_path):
    small = payments(1, 200)
    data = {"alder": payments(0, 600), "birch": small.assign(amount=small["amount"] * 100)}
    with pytest.raises(UserError, match="of birch holds far larger"):
        fl_app.train("data.label=fraud", *QUICK, f"output={tmp_path / 'run'}", data=data)


@pytest.mark.parametrize("dp", ["none", "record"])
@pytest.mark.parametrize("rows", [400, 1200])
def test_a_norwegian_site_has_no_numbers_for_its_country(tmp_path, dp, rows):
    sizes = {"NO": rows, "SE": 400, "DK": 400}
    data = {land: payments(0, size).assign(country=land) for land, size in sizes.items()}
    run = fl_app.train("data.label=fraud", *QUICK, f"dp={dp}", f"output={tmp_path}/run", data=data)
    scored = fl_app.load(run).predict(pd.concat(data.values()))
    assert "problem" not in scored


def test_richer_customers_are_no_mismatch(train):
    assert train(lambda frame: frame.assign(amount=frame["amount"] * 8)).result["test"]


@pytest.mark.parametrize(
    ("spelling", "message"),
    [(("gut", "1"), 'its class "gut"'), (("0", "Betrug"), 'its class "Betrug"')],
)
def test_a_site_that_would_lose_its_rows_refuses_before_any_sum(
    write, banks, federate, recorder, spelling, message
):
    write(labelled(*spelling))
    grid = recorder(3, banks)
    with pytest.raises(UserError, match=f"birch refuses.*{message}"):
        federate(*DEPLOYED[:2], "dp=record", "dp.epsilon=4", "data.classes=0,1", grid=grid)
    assert not any(heard.query for heard in grid.heard)


def test_new_rows_may_be_renamed_and_init_reports_changed_categories(write, cli, caplog):
    fl_app.train(*write(), "output=run")
    run = fl_app.load("run")
    new = payments(5)
    swapped = new.rename(columns={"amount": "channel", "channel": "amount"})
    swapped.to_csv("new.csv", index=False)
    cli(
        "predict",
        "run=run",
        "input=new.csv",
        "output=o.csv",
        "data.rename=amount:channel,channel:amount",
    )
    expected = run.predict(new)["p_1"]
    assert np.allclose(pd.read_csv("o.csv")["p_1"], expected)
    row = {"Betrag": new["amount"][0], "channel": new["channel"][0]}
    assert run.predict(row, rename={"Betrag": "amount"})["p_1"][0] == expected[0]

    new.replace("atm", "Wallet").to_csv("later.csv", index=False)
    fl_app.train("data.path=later.csv", "init=run", "rounds=1")
    assert 'New categories in "channel": "Wallet"' in caplog.text
    assert '1 of the 3 categories that the earlier run had in "channel" are gone' in caplog.text


def coded(seed, values, rows=1000, weights=None):
    """Payments that are frauds where `code` has its second value, or its fourth."""
    places = np.random.default_rng(seed).choice(len(values), rows, p=weights)
    return payments(seed, rows).assign(code=np.array(values)[places], fraud=places % 2)


@pytest.fixture(params=["files", "sites"])
def train_on(request, tmp_path, banks, federate, recorder):
    """Trains on three tables, in one process or at sites."""

    def train(frames, *settings, roles=()):
        (tmp_path / "files").mkdir(exist_ok=True)
        for frame, config in zip(frames, banks, strict=True):
            config["data.path"] = str(tmp_path / "files" / f"{config['name']}.csv")
            frame.to_csv(config["data.path"], index=False)
            Path(config["folder"], "contract.json").unlink(missing_ok=True)
            if roles:
                config.pop("data.label", None)
                config |= dict(role.split("=") for role in roles)
        if request.param == "files":
            return federate(
                f"data.path={tmp_path / 'files'}", *(roles or ["data.label=fraud"]), *settings
            )
        return federate("runtime=deployment", "num_nodes=3", *settings, grid=recorder(3, banks))

    train.at_sites = request.param == "sites"
    return train


def scores(outcome, values):
    rows = pd.DataFrame({"amount": 30.0, "channel": "web", "code": list(values)})
    scored = Predictor(outcome.model).predict(rows)
    assert "problem" not in scored
    return scored["p_1"].tolist()


@pytest.mark.parametrize(
    ("spellings", "settings"),
    [
        (["no yes", "N Y", "0 1"], ["dp=none", *QUICK]),
        (["no yes", "N Y", "f t"], ["dp=record", *QUICK]),
        (["N Y", "f t", "N Y"], ["dp=none", "model=linear"]),
        (["no yes unknown", "N Y unknown", "no yes unknown"], ["dp=none", *QUICK]),
        (["no yes", "0 1", "FALSE TRUE"], ["dp=none", "data.categories=code", *QUICK]),
    ],
)
def test_spellings_of_yes_and_no_in_a_column_are_one(train_on, spellings, settings):
    frames = [coded(seed, words.split()) for seed, words in enumerate(spellings)]
    outcome = train_on(frames, *settings)
    (no,), (yes,) = (set(scores(outcome, words.split())) for words in ("no N f 0", "yes Y t 1"))
    assert no < yes and outcome.result["test"]["auc"] > 0.95


def test_under_dp_a_rare_yes_is_no_mismatch(train_on):
    frames = [coded(0, ["no", "yes"]), coded(1, ["N", "Y"], weights=[0.995, 0.005])]
    outcome = train_on([*frames, coded(2, ["no", "yes"])], "dp=record", *QUICK)
    assert scores(outcome, "NY") == scores(outcome, ["no", "yes"])


@pytest.mark.parametrize("dp", ["none", "record"])
@pytest.mark.parametrize("letters", ["NF", "NFY", "NFYTAC", "0F1M"])
def test_letters_that_are_no_answers_stay_apart(train_on, dp, letters):
    outcome = train_on([coded(seed, list(letters)) for seed in range(3)], f"dp={dp}", *QUICK)
    assert not columns_of(outcome.model.spec.agreed)["code"].answers


PADDED = ["0742", "0780", "0763", "5411"]
UNPADDED = [code.lstrip("0") for code in PADDED]


@pytest.mark.parametrize("dp", ["none", "record"])
def test_codes_that_lost_their_zeros_are_no_new_categories(train_on, dp):
    frames = [coded(seed, codes) for seed, codes in enumerate([PADDED, UNPADDED, PADDED])]
    settings = f"dp={dp}", "data.categories=code", *QUICK
    with pytest.raises(UserError, match="lacks the leading zeros") as error:
        train_on(frames, *settings)
    assert "birch" in str(error.value) and '"code"' in str(error.value)


def test_lost_zeros_stop_an_undeclared_column_until_it_is_accepted(train_on, banks):
    frames = [coded(seed, codes) for seed, codes in enumerate([PADDED, UNPADDED, PADDED])]
    with pytest.raises(UserError, match=r'birch.*"code"|"code" of birch'):
        train_on(frames, "dp=none", *QUICK)
    banks[1]["data.accept"] = "code"
    assert train_on(frames, "dp=none", *QUICK, *["data.accept=code"] * (not train_on.at_sites))


@pytest.mark.parametrize(
    "codes",
    [
        [["01", "02", "1", "2"]] * 3,
        [["0742", "0780"], ["3110", "4120"], ["Rome", "Pisa"]],
    ],
)
def test_codes_of_a_sites_own_are_no_mismatch(train_on, codes):
    frames = [coded(seed, own) for seed, own in enumerate(codes)]
    assert train_on(frames, "dp=none", "data.categories=code", *QUICK)


def test_a_site_whose_codes_all_look_like_numbers_is_told_of_data_categories(train):
    with pytest.raises(UserError, match=r"data\.categories=channel"):
        train(lambda frame: frame.assign(channel=np.arange(300) % 3 + 10))


def with_classes(*parties):
    return [
        coded(seed, names).assign(fraud=lambda frame: frame["code"], code="a")
        for seed, names in enumerate(parties)
    ]


def test_classes_that_lost_their_zeros_are_no_new_classes(train_on):
    with pytest.raises(UserError, match=r'birch has "7\d\d" where alder has "07.*data\.relabel'):
        train_on(with_classes(PADDED, UNPADDED, PADDED), "dp=none", *QUICK)
    outcome = train_on(with_classes(PADDED, UNPADDED, PADDED + UNPADDED), "dp=none", *QUICK)
    assert len(outcome.result["classes"]) == 7


def test_one_of_several_classes_under_another_name_is_pointed_out(train_on, caplog):
    usual = ["low", "medium", "high"]
    train_on(with_classes(usual, [*usual, "extreme"], usual[:2]), "dp=none", *QUICK)
    assert "data.relabel" not in caplog.text
    train_on(with_classes(usual, ["low", "mid", "high"], usual), "dp=none", *QUICK)
    assert 'Only birch has "mid", and only it lacks "medium"' in caplog.text


@pytest.mark.parametrize("column", ["activity", "result"])
def test_a_log_that_shares_no_class_is_refused(train_on, claims, column):
    roles = "data.case=case", "data.activity=activity", "data.order=time"
    settings = "task=journey", "dp=none", "model=linear", "rounds=1"
    if column == "result":
        roles, settings = (*roles, "data.label=result"), (*settings, "task.predict=outcome")
    other = claims.assign(**{column: "de " + claims[column]})
    with pytest.raises(UserError, match=r"birch shares no class.*data\.relabel"):
        train_on([claims, other, claims], *settings, roles=roles)
    assert train_on([claims] * 3, *settings, roles=roles)


def test_under_dp_the_noised_counts_stop_sites_with_only_free_text(train_on):
    notes = [f"note {number}" for number in range(300)]
    frames = [payments(seed)[["fraud"]].assign(note=notes) for seed in range(3)]
    with pytest.raises(UserError, match="task=spam"):
        train_on(frames, "dp=record", *QUICK)


@pytest.mark.parametrize("dp", ["none", "record"])
def test_a_site_in_cents_is_named_even_if_it_has_most_rows(train_on, dp):
    large = payments(1, 20_000)
    frames = [payments(0, 1000), large.assign(amount=large["amount"] * 100), payments(2, 1000)]
    with pytest.raises(UserError, match=r"birch.* far larger"):
        train_on(frames, f"dp={dp}", *QUICK)


def test_a_sites_setting_on_the_server_is_pointed_out(write, banks, federate, recorder, caplog):
    write()
    federate(*DEPLOYED, "data.accept=amount", grid=recorder(3, banks))
    assert "data.accept does nothing here" in caplog.text


@pytest.mark.parametrize("dp", ["none", "record"])
def test_a_site_of_many_clients_is_compared_as_a_whole(train_on, dp):
    frames = [
        payments(seed, 1000).assign(person=np.arange(1000) % 100 + 100 * seed) for seed in range(3)
    ]
    roles = "data.label=fraud", "data.client=person"
    assert train_on(frames, f"dp={dp}", *QUICK, roles=roles)
    frames[1]["amount"] *= 100
    with pytest.raises(UserError, match=r"birch.*another unit"):
        train_on(frames, f"dp={dp}", *QUICK, roles=roles)


@pytest.mark.parametrize(("factor", "message"), [(100, "far larger"), (-1, "negative")])
def test_a_quantity_in_another_unit_or_sign_stops_the_run(train, banks, factor, message):
    def change(frame):
        return frame.assign(amount=factor * frame["amount"])

    for config in banks:
        config["data.label"] = "amount"
    with pytest.raises(UserError, match=rf'"amount" of \S*birch\S* holds {message}'):
        train(change, "data.label=amount")
    assert train(change, "data.label=amount", accept="amount").result["test"]


def test_a_bank_whose_amounts_are_negative_stops_the_run():
    times = pd.date_range("2024-01-01", periods=300, freq="h")
    data = {name: payments(seed).assign(time=times) for seed, name in enumerate("abc")}
    data["b"]["amount"] *= -1
    with pytest.raises(UserError, match=r'"amount" of b\S* holds negative'):
        fl_app.train("data.label=fraud", "data.time=time", "data.amount=amount", data=data)
