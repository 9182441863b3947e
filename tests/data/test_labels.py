import numpy as np
import pandas as pd
import pytest

from fl_app.config.compose import compose
from fl_app.config.data import Data, Settled
from fl_app.data.labels import categories, class_indices, merge_classes, merge_parties, read_labels
from fl_app.errors import UserError
from fl_app.tasks.population import load_population


@pytest.mark.parametrize(
    ("parties", "classes"),
    [
        (["0 1", "N Y", "f t", "-1 1", "no yes"], ("0", "1")),
        (["0 1", "n"], ("0", "1")),
        (["-1 1", "-1 1"], ("-1", "1")),
        (["-1 0 1", "0 1"], ("0", "1", "-1")),
        (["F N"], ("F", "N")),
        (["1 1,000 1.0 1.00"], ("1", "1,000")),
    ],
)
def test_spellings_of_a_class_are_merged(parties, classes):
    assert merge_parties([party.split() for party in parties]) == classes


@pytest.mark.parametrize(
    ("labels", "classes", "places"),
    [
        ("Y n t F -1 maybe", "0 1", [1, 0, 1, 0, 0, -1]),
        ("-1 0 1", "0 1", [-1, 0, 1]),
        ("-1 0 1", "-1 1", [0, -1, 1]),
        ("N F", "N F", [0, 1]),
    ],
)
def test_labels_find_their_class(labels, classes, places):
    assert class_indices(pd.Categorical(labels.split()), classes.split()).tolist() == places


def test_a_class_keeps_the_same_name_in_any_order():
    assert merge_classes(["Y", "1", "N", "0"]) == merge_classes(["0", "N", "1", "Y"]) == ("0", "1")


def population(folder, *overrides, **files):
    for name, labels in files.items():
        frame = pd.DataFrame({"x": np.arange(len(labels)) / 7, "y": labels})
        frame.to_csv(folder / f"{name}.csv", index=False)
    return load_population(compose([f"data.path={folder}", "data.label=y", *overrides]))


def test_files_that_spell_their_labels_differently_share_two_classes(tmp_path):
    found = population(tmp_path, a=[0, 1] * 9, b=["N", "Y"] * 9, c=["f", "t"] * 9, d=[-1, 1] * 9)
    assert found.dataset.classes == ("0", "1")
    assert class_indices(found.dataset.rows.labels, ("0", "1")).tolist() == [0, 1] * 36


def test_a_stray_label_adds_no_class(tmp_path, caplog):
    labels = ["ham"] * 400 + ["spam"] * 50 + ["hm"]
    found = population(tmp_path, a=labels)
    assert (found.dataset.classes, len(found.rows)) == (("ham", "spam"), 450)
    assert len(population(tmp_path, "data.classes=ham,spam,hm").rows) == 451
    assert population(tmp_path, "dp=record", "dp.epsilon=1").dataset.classes == ("ham", "spam")
    assert len(population(tmp_path, a=labels + ["hm"] * 9).dataset.classes) == 3
    assert "rare labels" not in caplog.text
    assert len(population(tmp_path, a=labels + ["hm"] * 5).dataset.classes) == 3
    assert 'rare labels such as "hm" make 3 classes' in caplog.text


@pytest.mark.parametrize("privacy", ["dp=none", "dp=record"])
def test_the_clients_of_one_file_are_compared_as_files_are(tmp_path, privacy):
    def classes(*spelling):
        frame = pd.DataFrame({"bank": np.repeat(list("abc"), 60), "x": np.arange(180) / 7})
        frame.assign(y=["0", "1"] * 60 + [*spelling] * 30).to_csv(tmp_path / "a.csv", index=False)
        return population(tmp_path, "data.client=bank", privacy).dataset.classes

    assert classes("-1", "1") == ("0", "1")
    with pytest.raises(UserError, match="c shares no class"):
        classes("ok", "bad")


def test_under_dp_one_row_does_not_decide_what_minus_one_means(tmp_path):
    private = "dp=record", "data.classes=0,1"
    assert len(population(tmp_path, *private, a=[-1, 1] * 9).rows) == 18
    with pytest.raises(UserError, match=r"data\.relabel"):
        population(tmp_path, *private, a=[-1, 1] * 9 + [0])


def test_codes_in_one_file_are_codes_in_all(tmp_path):
    (tmp_path / "a.csv").write_text("zip,y\n10115,0\n20095,1\n")
    (tmp_path / "b.csv").write_text("zip,y\n10115,0\n01067,1\n")
    dataset = population(tmp_path).dataset
    assert dataset.roles.contracts[0].kind == "category"
    assert dataset.rows["zip"][0] == dataset.rows["zip"][2]


@pytest.mark.parametrize("further", ["yes", "maybe"])
def test_under_a_contract_no_label_decides_whether_another_is_a_blank(further):
    column = pd.Series(["yes", "no", "?", "NA", further])
    assert read_labels(column, Data(settled=Settled())).isna().tolist()[:4] == [
        False,
        False,
        True,
        True,
    ]
    listed = Data(settled=Settled(labels=("yes", "no", "?")))
    assert read_labels(column, listed).isna().tolist()[:4] == [False, False, False, True]


def test_an_id_is_the_same_with_an_exponent_unless_it_was_rounded():
    ids = categories(pd.Series(["1200", "1.2E+03", "1200.0", "1e+05", "12E3", "1.25E+01"]))
    assert list(ids) == ["1200", "1200", "1200", "100000", "12E3", "1.25E+01"]
    with pytest.raises(UserError, match=r"rounded the id \"4\.11111E\+15"):
        categories(pd.Series(["4.11111E+15"]))


@pytest.mark.parametrize("settled", [None, Settled()])
def test_a_dot_and_a_spreadsheets_error_are_no_labels(settled):
    labels = read_labels(pd.Series(["0", "1", ".", "#VALUE!"]), Data(settled=settled))
    assert labels.isna().tolist() == [False, False, True, True]
