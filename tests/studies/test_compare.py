"""A comparison is fair, and its verdict follows the data."""

import json
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn import metrics as sklearn_metrics

import fl_app
from fl_app.__main__ import main
from fl_app.config.alone import MAX_ROUNDS_ALONE
from fl_app.data.splits import Split
from fl_app.errors import UserError
from fl_app.learners.network.trainer import Trainer
from fl_app.server.one_party import own_schema, train_alone
from fl_app.studies.compare import arms
from fl_app.studies.compare.comparison_run import train_arms
from fl_app.studies.compare.result import Statistics
from fl_app.studies.compare.setup import Setup
from fl_app.studies.compare.trial import Trial
from fl_app.studies.compare.verdict import headline
from fl_app.studies.intervals import interval
from fl_app.targets.significance import advantage
from fl_app.tasks.population import Population, load_population

SMALL = "task=fraud", "data.size=1500", "model.hidden=8", "patience=3", "dp=none"
THREE = "federated", "centralized", "local"


@pytest.fixture
def compare(tmp_path):
    """The result, without the time that drawing a report takes."""
    from fl_app.studies.compare.comparison_run import compare

    return lambda *given: compare(Setup.of([*given, f"output={tmp_path / 'out'}"]))[1]


def table(folder, rows, label, **columns):
    """Settings for a file of three numbers a row, whose label is `label(x, rng)`."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(rows, 3))
    frame = pd.DataFrame(x, columns=list("abc")).assign(y=label(x, rng).astype(int), **columns)
    frame.to_csv(folder / "rows.csv", index=False)
    return "task=fraud", f"data.path={folder / 'rows.csv'}", "data.label=y", "model.hidden=8"


def linear(x, rng):
    return x[:, 0] - x[:, 1] + rng.normal(size=len(x)) > 1


@pytest.fixture(scope="module")
def watched():
    """One seed: the rows of each call that trained a network, and every model that was tested."""
    trained, tested, positions = [], [], {}
    train, encode, federate = Trainer.train, Population.examples, arms.federate
    enter, enter_fit, models = Trial.enter, arms._enter, []

    def watch_encode(self, *arguments):
        examples = encode(self, *arguments)
        positions[id(examples)] = self.rows.positions
        return examples

    def watch_train(self, weights, examples, cohort, client, **more):
        spans = zip(cohort.starts, cohort.starts + cohort.sizes, strict=True)
        rows = np.concatenate([np.arange(*span) for span in spans])
        trained.append(tuple(positions[id(examples)][rows]))
        return train(self, weights, examples, cohort, client, **more)

    def watch_federate(*arguments):
        federated = federate(*arguments)
        models.append(federated[0].model)
        return federated

    def watch_fit(trial, arm, client, fit):
        models.append(fit.model)
        return enter_fit(trial, arm, client, fit)

    def watch_enter(self, *arguments, **more):
        entry = enter(self, *arguments, **more)
        if not models:  # an arm that no learner of ours has trained
            return entry
        model = models.pop()
        rows = self.population.rows
        margins = np.diff(model.logits(rows).astype(float))[:, 0]
        labels = self.population.task.targets(rows, model.spec.agreed)
        scored = {"margins": margins, "labels": labels, "threshold": model.spec.margin}
        tested.append(SimpleNamespace(entry=entry, trial=self, **scored))
        return entry

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Trainer, "train", watch_train)
        patch.setattr(Population, "examples", watch_encode)
        patch.setattr(arms, "federate", watch_federate)
        patch.setattr(arms, "_enter", watch_fit)
        patch.setattr(Trial, "enter", watch_enter)
        train_arms(Setup.of([*SMALL, "seeds=1", "seed=7", "threshold.alert_rate=0.1"]))
    return SimpleNamespace(trained=set(trained), tested=tested)


def test_the_arms_share_their_split(watched):
    assert {model.entry.arm for model in watched.tested} == {*THREE, "fine_tuned"}
    assert len({model.trial.population.fingerprint for model in watched.tested}) == 1


def test_networks_train_on_one_clients_training_rows_or_on_everyones(watched):
    trial = watched.tested[0].trial
    rows = trial.population.rows
    owners = [None, *trial.clients]
    assert watched.trained == {tuple(rows.positions[trial.span(Split.TRAIN, c)]) for c in owners}
    trained, test = (set(rows.keys[trial.span(split)]) for split in (Split.TRAIN, Split.TEST))
    assert not trained & test


def test_every_arm_is_scored_on_the_same_test_rows(watched):
    for model in watched.tested:
        for metrics in model.entry.metrics:
            holder = metrics["client"] if metrics["scored_on"] == "own" else None
            rows = model.trial.span(Split.TEST, holder)
            truth, margins = model.labels[rows], model.margins[rows]
            assert metrics["rows"] == len(rows)
            assert metrics["caught"] == truth[margins >= model.threshold].sum()
            if truth.any():
                expected = sklearn_metrics.roc_auc_score(truth, margins)
                assert metrics["auc"] == pytest.approx(expected, abs=0.01)


def test_round_and_threshold_come_from_the_owners_validation_rows(watched):
    for model in (model for model in watched.tested if model.entry.arm in THREE):
        entry, rows = model.entry, model.trial.span(Split.VALIDATION, model.entry.client)
        losses = [row["validation_loss"] for row in entry.history]
        assert entry.best_round == 1 + np.argmin(losses)

        truth, margins = model.labels[rows], model.margins[rows]
        kept = sklearn_metrics.log_loss(truth, 1 / (1 + np.exp(-margins)), labels=[0, 1])
        assert kept == pytest.approx(min(losses), rel=1e-4)
        assert (margins >= model.threshold).sum() == pytest.approx(0.1 * len(rows), abs=1.5)


def test_with_one_client_and_sgd_federated_and_pooled_agree(compare):
    result = compare(*SMALL, "num_clients=1", "client.optimizer=sgd", "seeds=1")
    for metric in ("loss", "auc", "macro_f1"):
        federated, pooled = (result["arms"][arm][metric]["mean"] for arm in THREE[:2])
        assert pooled == pytest.approx(federated, abs=1e-4)


def rivals(*overrides):
    setup = Setup.of([*SMALL, "rounds=3", *overrides])
    entries = [*arms.centralized(setup), *arms.federation(setup)]
    return [entry.metrics for entry in entries if entry.arm in ("centralized", "local")]


@pytest.mark.slow
def test_the_federations_burdens_do_not_touch_the_other_arms():
    unburdened = rivals()
    assert rivals("strategy=fedadam", "clients_per_round=2", "dropouts=0.5") == unburdened
    assert rivals("strategy=fedprox", "stragglers=0.5", "attack.share=0.4") == unburdened


def test_privacy_and_its_defaults_bind_only_the_federated_arm():
    plain = Setup.of(["task=fraud", "model=mlp"]).plain
    private = Setup.of(["task=fraud", "model=mlp", "dp=record", "dp.epsilon=1", "rounds=4"])
    assert private.plain.but(overrides=()) == plain.but(overrides=())
    assert (
        private.federated.dp.on
        and private.federated.rounds == 4
        and plain.rounds == MAX_ROUNDS_ALONE
    )


@pytest.mark.parametrize("timed", [False, True])
def test_a_private_run_trains_on_no_row_that_a_client_holds_out(tmp_path, monkeypatch, timed):
    for name, first in ("early", 0), ("late", 100):
        file = table(tmp_path, 400, linear, day=first + np.arange(400))
        (tmp_path / "sites").mkdir(exist_ok=True)
        frame = pd.read_csv(tmp_path / "rows.csv")
        frame.assign(a=frame["a"] + first / 1000).to_csv(
            tmp_path / f"sites/{name}.csv", index=False
        )
    roles = "data.time=day" if timed else "data.drop=day"
    setup = Setup.of([f"data.path={tmp_path / 'sites'}", file[2], roles, "rounds=2"])
    runs, coordinate = [], arms.coordinate
    monkeypatch.setattr(
        arms, "coordinate", lambda grid, run: runs.append(run) or coordinate(grid, run)
    )
    assert "deployed" in {entry.arm for entry in arms.federation(setup)}
    (private,) = (load_population(run) for run in runs if run.dp.on)
    trained = set(private.origins()[private.span(Split.TRAIN)])
    allowed = set(setup.population.origins()[setup.population.span(Split.TRAIN)])
    assert trained <= allowed and len(trained) > 0.8 * len(allowed)


def test_patience_is_longer_for_partial_rounds_and_shorter_for_large_clients(tmp_path):
    def patience(*overrides):
        setup = Setup.of(overrides)
        return setup.plain.patience, setup.federated.patience

    assert patience(*SMALL, "dropouts=0.5") == (3, 6)
    assert patience(*SMALL, "stragglers=0.9") == (3, 12)
    assert patience(*SMALL, "stragglers=0.9", "strategy=fedprox") == (3, 3)
    file = table(tmp_path, 30_000, linear)
    assert [patience(*file, f"num_clients={n}") for n in (2, 3)] == [(5, 5), (10, 10)]


@pytest.mark.parametrize("rate", [1e-6, 1e6])
def test_a_learning_rate_that_does_not_suit_them_does_not_sink_the_others(tmp_path, rate):
    setup = Setup.of([*table(tmp_path, 1500, linear), f"client.lr={rate}", "rounds=15"])
    (pooled,) = arms.centralized(setup)
    assert pooled.metrics[0]["auc"] > 0.8


def test_a_client_alone_has_a_schema_of_its_own_rows():
    setup = Setup.of(["task=spam", "model=gru", "data.size=600", "num_clients=4", "rounds=1"])
    pooled = own_schema(setup.plain, setup.population.only(range(4)), setup.classes)
    alone = train_alone([setup.plain], setup.population.only(range(1)), pooled.classes)
    own = alone.model.spec.agreed
    assert set(own.encoder["vocabulary"]) < set(pooled.encoder["vocabulary"])


@pytest.mark.slow
@pytest.mark.parametrize("classes", [2, 3])
def test_shuffled_labels_give_no_clear_gain(tmp_path, compare, classes):
    def shuffled(x, rng):
        return rng.permutation(np.digitize(x[:, 0], [0.5, 1.2][: classes - 1]))

    cut = "num_clients=3", "partition=dirichlet", "rounds=4"
    verdict = compare(*table(tmp_path, 900, shuffled), *cut)["verdict"]
    assert "no clear gain" in verdict[0]


@pytest.mark.slow
def test_plenty_of_data_gives_no_clear_gain_and_a_cut_is_called_a_rehearsal(tmp_path, compare):
    result = compare(*table(tmp_path, 4000, linear), "client.batch_size=128", "rounds=6")
    assert result["arms"]["local"]["auc"]["mean"] > 0.85
    assert "no clear gain" in result["verdict"][0]
    assert result["gap_closed"] is None
    assert any("rehearsal" in sentence for sentence in result["verdict"])


@pytest.mark.slow
def test_clients_that_each_see_half_the_pattern_gain(tmp_path, compare):
    half = np.arange(1500) % 2

    def label(x, rng):
        x[np.arange(len(x)), half] = 0
        return x[:, 0] + x[:, 1] > 0.5

    file = table(tmp_path, 1500, label)
    x = pd.read_csv(tmp_path / "rows.csv").assign(site=np.array(["east", "west"])[half])
    x.assign(a=x["a"] * half, b=x["b"] * (1 - half)).to_csv(tmp_path / "rows.csv", index=False)
    result = compare(*file, "data.client=site", "rounds=12", "threshold.false_positive_rate=0.05")
    verdict = " ".join(result["verdict"])
    assert "on everyone's rows all 2 gain" in verdict
    assert "rehearsal" not in verdict and "false-positive rate of 5%" in verdict
    assert result["gap_closed"] > 0.9
    # The clients' own test rows are all the test rows.
    caught = result["arms"]["federated"]["caught"]["mean"]
    assert result["own_alerts"]["arms"]["federated"]["caught"]["mean"] == caught
    assert f"catches {caught:.0f} of" in verdict
    assert result["arms"]["federated"]["false_positive_rate"]["mean"] < 0.1


@pytest.mark.slow
def test_tiny_and_one_class_clients_get_no_verdict_on_their_own_rows(tmp_path, compare):
    file = table(tmp_path, 600, linear)
    rows = pd.read_csv(tmp_path / "rows.csv").assign(site=["tiny"] * 20 + ["large"] * 580)
    rows.loc[(rows.index > 400) & (rows["y"] == 0), "site"] = "clean"
    rows.to_csv(tmp_path / "rows.csv", index=False)
    result = compare(*file, "data.client=site", "rounds=2", "seeds=2")
    judged = [c["name"] for c in result["per_client"] if c["own"]["federated-local"]["low"]]
    assert judged == ["large"]
    assert any(sentence.endswith("own rows: clean and tiny.") for sentence in result["verdict"])


CLEAR, NOISY, TINY = [0.1, 0.11, 0.09], [0.1, -0.1, 0.02], [0.002, 0.0021, 0.0019]


@pytest.mark.parametrize(
    ("deployed", "exact", "start"),
    [
        (CLEAR, CLEAR, "Federate: "),
        (NOISY, CLEAR, "Federate if the parties accept exact sums"),
        (TINY, NOISY, "It is too early to federate"),
        (TINY, TINY, "Training alone is enough"),
        ([-0.1, -0.11, -0.09], CLEAR, "Do not federate with these settings"),
        ([np.nan] * 3, CLEAR, "There is no verdict"),
    ],
)
def test_the_headline_claims_no_more_than_the_intervals_on_own_rows(deployed, exact, start):
    assert headline_for(deployed, exact, CLEAR).startswith(start)


def test_a_large_lead_that_few_seeds_leave_unclear_is_not_taken_for_none():
    assert headline_for(NOISY, NOISY, [0.42, 0.36]).startswith("It is too early")
    assert headline_for(NOISY, NOISY, NOISY).startswith("Do not federate on this data")


def headline_for(deployed, exact, over_majority):
    def estimates(values):
        return {name: {"auc": interval(found, 0.3)} for name, found in values.items()}

    gains = {"deployed-local": deployed, "best-local": exact}
    gains |= dict.fromkeys(["deployed-majority", "best-majority"], over_majority)
    levels = dict.fromkeys(["local", "deployed", "best"], CLEAR)
    own_rows = {"arms": estimates(levels), "differences": estimates(gains)}
    result = {"seeds": range(3), "metric": "auc", "privacy": None, "own_rows": own_rows}
    return headline(result)


@pytest.mark.slow
def test_a_client_with_swapped_labels_is_named(tmp_path, compare):
    site = np.arange(1200) % 4
    file = table(tmp_path, 1200, lambda x, rng: (x[:, 0] > 0) ^ (site == 3), site=site)[:-1]
    result = compare(*file, "data.client=site", "model=linear", "seeds=2", "dp=none")
    assert any("the rows of client 3 backwards" in sentence for sentence in result["decision"])


@pytest.mark.slow
def test_telling_sites_apart_is_not_taken_for_skill(tmp_path, compare):
    site = np.arange(1600) % 2

    def label(x, rng):
        return rng.random(len(x)) < np.where(site, 0.45, 0.04)

    file = table(tmp_path, 1600, label, site=site, level=site + np.arange(1600) / 1e4)[:-1]
    result = compare(*file, "data.client=site", "model=linear", "seeds=3")
    assert result["arms"]["federated"]["auc"]["mean"] > 0.7
    assert result["verdict"][0].startswith("Do not federate on this data")
    assert any("telling the clients apart" in sentence for sentence in result["decision"])


@pytest.mark.slow
def test_an_attacked_federation_leaves_no_client_worse_off(tmp_path, compare):
    attack = "num_clients=2", "attack.share=1", "attack.kind=flip", "rounds=3", "seeds=3"
    result = compare(*table(tmp_path, 1500, linear), *attack)
    auc = {arm: metrics["auc"]["mean"] for arm, metrics in result["own_rows"]["arms"].items()}
    assert auc["federated"] < 0.3 and auc["best"] > auc["local"] - 0.005
    said = " ".join(result["decision"])
    assert "no clear gain" in said and "attack.share=1" in said
    assert "deployed" not in auc and "A default deployment of these settings would stop" in said


@pytest.mark.slow
def test_of_many_clients_a_stated_sample_trains_alone(compare):
    result = compare(*SMALL, "num_clients=300", "partition=dirichlet", "rounds=1", "seeds=1")
    assert len(result["per_client"]) == 20
    assert any("sample of 20 of the 300" in sentence for sentence in result["verdict"])


def test_journeys_have_no_lone_arm_but_chance_and_the_most_frequent_successor(tmp_path, compare):
    # After b comes c in two cases of three; everything else is certain.
    events = [
        (case, step, name)
        for case in range(600)
        for step, name in enumerate("ab" + "ccd"[case % 3])
    ]
    pd.DataFrame(events, columns=["c", "o", "a"]).to_csv(file := tmp_path / "log.csv", index=False)
    roles = "data.case=c", "data.order=o", "data.activity=a"
    result = compare("task=journey", f"data.path={file}", *roles, "rounds=5", "seeds=2")
    accuracy = {arm: metrics["accuracy"]["mean"] for arm, metrics in result["arms"].items()}
    assert "local" not in accuracy and result["per_client"] == []
    assert accuracy["successor"] == pytest.approx(8 / 9, abs=0.03)
    assert accuracy["majority"] == pytest.approx(1 / 3)
    assert accuracy["chance"] == pytest.approx(1 / 5, abs=0.05)


def test_an_interval_is_students_widened_by_nadeau_and_bengio():
    values = np.array([0.02, 0.05, 0.01, 0.04, 0.03])
    students = stats.ttest_1samp(values, 0).confidence_interval(0.95)
    found = interval([*values, np.nan], overlap=0)
    assert (found["low"], found["high"]) == pytest.approx(tuple(students))
    assert found["std"] == pytest.approx(values.std(ddof=1))
    # The variance grows from 1/5 to 1/5 + 2/7, and ten tests leave each 0.5%.
    strict = stats.ttest_1samp(values, 0).confidence_interval(0.995).high - 0.03
    assert interval(values, 2 / 7, tests=10)["high"] - 0.03 == pytest.approx(
        strict * (17 / 7) ** 0.5
    )


def test_a_steady_but_tiny_difference_is_no_gain():
    steady = np.array([1.0, 1.1, 0.9])
    assert [advantage(interval(steady * size, 0.3), "auc") for size in (0.1, 0.001, -0.1)] == [
        1,
        0,
        -1,
    ]
    assert advantage(interval(steady * 0.1, 0.3), "loss") == -1
    assert advantage(interval([0.5], 0.3), "auc") == 0


def test_differences_are_paired_by_seed():
    luck = [0.6, 0.9, 0.7]
    rows = [
        {"seed": seed, "arm": arm, "client": client, "auc": level + edge}
        for seed, level in enumerate(luck)
        for arm, client, edge in [("federated", None, 0.03), ("local", 0, 0), ("local", 1, 0.02)]
    ]
    metrics = pd.DataFrame(rows).assign(scored_on="all", resampled=False)
    gain = Statistics(metrics, 2 / 7).overall("all")["differences"]["federated-local"]["auc"]
    assert [gain["low"], gain["high"]] == pytest.approx([0.02, 0.02])


def test_an_interval_ends_where_its_metric_does():
    rows = [
        {"seed": seed, "arm": arm, "client": client, "auc": value, "loss": 3 * value}
        for arm, client, values in [("federated", None, [0.98, 1.0]), ("local", 0, [0.9, 0.5])]
        for seed, value in enumerate(values)
    ]
    metrics = pd.DataFrame(rows).assign(scored_on="all", resampled=False)
    found = Statistics(metrics, overlap=0).overall("all")
    low, high = stats.ttest_1samp([0.98, 1.0], 0).confidence_interval()
    auc, loss = found["arms"]["federated"]["auc"], found["arms"]["federated"]["loss"]
    assert (auc["low"], auc["high"], loss["high"]) == pytest.approx((low, 1, 3 * high))
    assert found["arms"]["local"]["loss"]["low"] == 0
    gain = found["differences"]["federated-local"]
    assert (gain["auc"]["low"], gain["auc"]["high"]) == (-1, 1)
    assert gain["loss"]["low"] < -1


@pytest.mark.slow
def test_a_split_by_time_counts_the_luck_of_its_one_test_set(tmp_path, compare):
    file = table(tmp_path, 600, linear, day=np.arange(600))
    auc = compare(*file, "data.time=day", "rounds=2", "seeds=3")["arms"]["scikit_learn"]["auc"]
    assert auc["std"] < 0.002 and auc["high"] - auc["low"] > 0.02


@pytest.mark.slow
def test_the_command_on_all_cores_gives_what_one_core_gives(tmp_path, capsys, compare, monkeypatch):
    given = *SMALL, "seeds=2", "rounds=2"
    expected = compare(*given)
    monkeypatch.delenv("LOKY_MAX_CPU_COUNT")
    assert main(["compare", *given, f"output={tmp_path / 'cli'}"]) == 0
    printed = capsys.readouterr().out
    assert f"Verdict: {expected['verdict'][0]}" in printed
    assert f"Report: {tmp_path / 'cli' / 'report.html'}" in printed
    result = json.loads((tmp_path / "cli" / "result.json").read_text())
    for arm in THREE:
        assert result["arms"][arm]["auc"]["std"] > 0
        assert result["arms"][arm]["auc"] == pytest.approx(expected["arms"][arm]["auc"])


def test_every_seed_has_the_same_positive_class(tmp_path):
    file = table(tmp_path, 180, linear)
    rows = pd.read_csv(tmp_path / "rows.csv").assign(y=["cat"] * 80 + ["dog"] * 100)
    rows.to_csv(tmp_path / "rows.csv", index=False)
    setup = Setup.of([*file, "seeds=8"])
    assert len({setup.seeded(seed).federated.data.positive for seed in setup.seeds} - {None}) == 1


@pytest.mark.slow
def test_real_messages(real_data, compare):
    result = compare("dataset=sms", "seeds=1", "rounds=1")
    assert all(result["arms"][arm]["auc"]["mean"] > 0.95 for arm in (*THREE, "scikit_learn"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "metric", "published"), [("spam", "auc", 0.975), ("fraud", "macro_f1", 0.766)]
)
def test_a_reference_reaches_its_published_figure(real_data, tmp_path, task, metric, published):
    run = fl_app.train(f"experiment={task}_reference", f"output={tmp_path}")
    assert run.result["test"][metric] >= published


def test_the_journey_reference_swings_between_a_half_and_chance_as_published(tmp_path):
    run = fl_app.train("experiment=journey_reference", f"output={tmp_path}")
    assert run.metrics["validation_accuracy"].max() > 0.5
    assert run.metrics["validation_accuracy"].min() < 0.2


@pytest.mark.parametrize(
    ("override", "complaint"),
    [("runtime=deployment", "one machine"), ("data.size=2", "too small|only the class")],
)
def test_what_cannot_be_compared_is_refused(compare, override, complaint):
    with pytest.raises(UserError, match=complaint):
        compare("task=fraud", override)
