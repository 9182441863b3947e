import pytest

from fl_app.data.columns import column_key, find_column
from fl_app.errors import UserError


@pytest.mark.parametrize("spelling", ["CAFÉ  price", " café price ", "cafe\u0301\u00a0Price"])
def test_spellings_of_a_name_share_a_key(spelling):
    assert column_key(spelling) == "café price"


def test_the_real_name_is_returned_and_an_exact_match_wins():
    assert find_column(["Is Fraud"], "is fraud", "data.label", "a.csv") == "Is Fraud"
    assert find_column(["X", "x"], "x", "data.label", "a.csv") == "x"


def test_a_wrong_name_gets_the_nearest():
    message = 'data.label: bank.csv has no column "Frad"; nearest are "Fraud", '
    with pytest.raises(UserError, match=message):
        find_column(["age", "Fraud", "job", "zip"], "Frad", "data.label", "bank.csv")


def test_a_position_points_to_the_header_setting():
    with pytest.raises(UserError, match=r"data\.header=false"):
        find_column(["ham", "hello"], "0", "data.label", "sms.txt")
