from datetime import date
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest

from fl_app.config.settings import Reading
from fl_app.data.values import texts, typed
from fl_app.errors import UserError


def cells(series):
    return [None if pd.isna(cell) else cell for cell in series]


def read(column, beside=None, **settings):
    frame = pd.DataFrame({"x": column} | ({"other": beside} if beside else {}))
    return cells(typed(frame, Reading(**settings))["x"])


@pytest.mark.parametrize(
    ("column", "expected"),
    [
        (["NA", " a ", "", "  ", None, "1.0"], ["NA", " a ", None, None, None, "1.0"]),
        ([1.0, 2.5, np.nan], ["1", "2.5", None]),
        ([True, False], ["true", "false"]),
        ([True, 1.0, "1.0", None, b"a"], ["true", "1", "1.0", None, "a"]),
        (pd.array([2**62 + 1, None], "Int64"), [str(2**62 + 1), None]),
        (pd.array([True, None], "boolean"), ["true", None]),
        (pd.Categorical([1.0, None]), ["1", None]),
        ([], []),
    ],
)
def test_texts(column, expected):
    result = texts(pd.Series(column, index=[7] * len(column)))
    assert result.dtype == "str"
    assert cells(result) == expected
    assert list(result.index) == [7] * len(column)


@pytest.mark.parametrize(
    ("column", "expected"),
    [
        ([" 1 ", "+2.5", "-1e3", ".5"], [1, 2.5, -1000, 0.5]),
        (["93.994", "94.465", "93.2"], [93.994, 94.465, 93.2]),
        (["93.994", "94.460"], [93.994, 94.46]),
        (["4.857", "5"], [4.857, 5]),
        (["1,5", "1.234,5", "0,125"], [1.5, 1234.5, 0.125]),
        (["1,234.5", "12,34,567", "7"], [1234.5, 1234567, 7]),
        (["1.234.567", "1.000"], [1234567, 1000]),
        (["1 234,5", "2\u202f000", "3'000"], [1234.5, 2000, 3000]),
        (["$1,200.50", "-$3", "(4.5)", "−2", "5 EUR"], [1200.5, -3, -4.5, -2, 5]),
        (["1.370,- €", "-5,–", "1370,94-", "2,5"], [1370, -5, -1370.94, 2.5]),
        (["CHF 1'200.–", "3.50-"], [1200, -3.5]),
        (["12.5%", "50 %"], [0.125, 0.5]),
        (["1", "NA", "null", "n/a", "?", "#DIV/0!", "inf", None], [1] + [None] * 7),
        (["1"] * 30 + ["NA", "2,5"], [1] * 30 + [None, 2.5]),
        ([1.0, np.inf], [1, None]),
        ([Decimal("1.234"), None], [1.234, None]),
        ([None, None], [None, None]),
        (["14:30", "2:15:00 PM", "12:45 am", "NA"], [14.5, 14.25, 0.75, None]),
        (pd.to_timedelta(["90min", "50h", None]), [1.5, 50, None]),
    ],
)
def test_numbers(column, expected):
    assert read(column) == expected


@pytest.mark.parametrize(
    "column",
    [
        ["007", "12"],
        ["007", "NA"],
        ["12345678901234567891", "1"],
        ["NA", "EU"],
        ["NA", "null"],
        ["1,5", "2.5"],
        ["1.2.10", "3.4.11"],
        ["1-2-3", "4 5 10"],
        ["10.0.0.1", "10.0.0.2"],
        ["26 to 30", "31 to 35"],
        ["2024-01-31", "soon"],
        ["31/31/2024", "01/02/2024"],
        ["1"] * 30 + ["many"],
    ],
)
def test_text_stays(column):
    assert read(column) == column


def test_long_native_integers_become_text():
    assert read([2**62 + 1, 1]) == [str(2**62 + 1), "1"]


def test_the_decimal_mark_is_settled_by_the_setting_or_by_other_columns():
    assert read(["1,234"], decimal=",") == read(["1,234"], ["0,5"]) == [1.234]
    assert read(["1,234"], decimal=".") == read(["1,234"], ["0.5"]) == [1234]
    assert read(["1.234"], decimal=",") == read(["1.234"], ["0,5"]) == [1234]


def test_native_numbers_ignore_the_decimal_mark():
    assert read([1.234, "2,5", "n/a"], decimal=",") == [1.234, 2.5, None]
    assert read([Decimal("1.234")], decimal=",") == [1.234]


@pytest.mark.parametrize(
    ("column", "message"),
    [
        (["7", "1,234"], r'"1,234" in column "x".*data\.decimal=,'),
        (["950", "1.200"], r'"1.200" in column "x".*data\.decimal=,'),
        (["01/01/2024", "01/02/2024"], r'"01/02/2024" in column "x".*data\.dayfirst=true'),
        (["13/01/2024", "01/13/2024"], r'"01/13/2024" in column "x".*data\.dayfirst'),
    ],
)
def test_ambiguity_names_the_value_the_column_and_the_setting(column, message):
    with pytest.raises(UserError, match=message):
        read(column)


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        *(
            (day, "2024-01-31")
            for day in [
                *("2024-01-31", "2024/1/31", "31/01/2024", "1/31/2024", "31.01.24", "31-Jan-24"),
                *("31 January 2024", "Wednesday, January 31, 2024", "2024-Jan-31"),
                *("31JAN2024", "2024年1月31日"),
                date(2024, 1, 31),
            ]
        ),
        ("01.02.2024", "2024-02-01"),
        ("2024-01-31T14:05:09.250Z", "2024-01-31 14:05:09.25"),
        ("2024-01-31T14:05:09+02:00", "2024-01-31 12:05:09"),
        ("2024-01-31 14:05:09.5 -0500", "2024-01-31 19:05:09.5"),
        ("2024-01-31 14:05:09 UTC", "2024-01-31 14:05:09"),
        ("2024-01-31 14:05:09.1234567", "2024-01-31 14:05:09.123456"),
        ("9999-12-31", "9999-12-31"),
        *((month, "2024-02-01") for month in ["2024-02", "Feb 2024", "February 2024"]),
        *(
            (moment, "2024-01-31 14:05")
            for moment in [
                *("20240131T140500Z", "31JAN2024:14:05:00", "Jan 31 2024  2:05PM"),
                *("31-JAN-24 02.05.00.000000 PM", "Wed Jan 31 15:05:00 +0100 2024"),
            ]
        ),
        ("Sept. 1st, 2024", "2024-09-01"),
        ("1/31/2024 2:05 PM", "2024-01-31 14:05"),
        ("31.01.2024, 14:05", "2024-01-31 14:05"),
        (pd.Timestamp("2024-01-31 14:00+02:00"), "2024-01-31 12:00"),
    ],
)
def test_dates(cell, expected):
    assert read([cell, None]) == [pd.Timestamp(expected), None]


def test_day_and_month_are_settled_for_the_whole_column():
    february = pd.Timestamp("2024-02-01")
    assert read(["01/02/2024", "13/02/2024", "n/a"])[::2] == [february, None]
    assert read(["02/01/24", "02/13/24"])[0] == february
    assert read(["01/02/2024"], ["13/02/2024"]) == [february]
    assert read(["01/02/2024"], dayfirst=True) == read(["02/01/2024"], dayfirst=False) == [february]
    assert read(["2024-02-01"], dayfirst=True) == [february]


def test_an_impossible_date_spoils_only_its_cell():
    days = ["13/02/2024", "01/02/2024", "02/02/2024", "32/02/2024", "0000-00-00 00:00:00"]
    assert read(days)[1::2] == [pd.Timestamp("2024-02-01"), None]


def test_a_date_that_contradicts_the_setting_is_refused():
    with pytest.raises(UserError, match=r'"13/02/2024".*data\.dayfirst=false'):
        read(["13/02/2024"], dayfirst=False)


def test_any_frame_keeps_its_index_and_names():
    frame = pd.DataFrame({3: ["1", "2"], "b": [True, False], "c": [" a", "b"]}, index=[5, 5])
    expected = pd.DataFrame({3: [1.0, 2.0], "b": ["true", "false"], "c": ["a", "b"]}, index=[5, 5])
    pd.testing.assert_frame_equal(typed(frame, Reading()), expected)
    assert typed(frame[:0], Reading()).shape == (0, 3)
    assert typed(frame[[]], Reading()).shape == (2, 0)
