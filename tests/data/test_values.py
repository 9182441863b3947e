from datetime import date
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fl_app.config.column_contract import Contract
from fl_app.config.data import Data
from fl_app.data.cells import Kind
from fl_app.data.contracts import declared_settings, settle
from fl_app.data.conventions import Evidence
from fl_app.data.records import Cells
from fl_app.data.typed import read_column
from fl_app.data.values import texts
from fl_app.errors import UserError

WORD = "word"


def contract_and_cells(column, beside=None, **declared):
    """As training reads the column."""
    frame = pd.DataFrame({"x": column} | ({"other": beside} if beside else {}))
    data, evidence = Data(**{"raw": False} | declared), Evidence()
    contracts = settle(frame, frame.columns, data)
    with evidence.collected():
        cells = [read_column(frame[c.key], c) for c in contracts]
    evidence.check(declared_settings(data))
    return contracts[0], cells[0]


def read(*arguments, **options):
    shown = {
        Kind.BLANK: lambda value: None,
        Kind.NUMBER: float,
        Kind.DATE: lambda days: pd.Timestamp(round(days * 86_400_000), unit="ms"),
        Kind.TEXT: lambda value: WORD,
    }
    return [shown[kind](value) for kind, value in contract_and_cells(*arguments, **options)[1]]


@pytest.mark.parametrize(
    ("column", "expected"),
    [
        (["NA", " a ", "", "  ", None, "1.0"], ["NA", " a ", None, None, None, "1.0"]),
        ([1.0, 2.5, np.nan], ["1", "2.5", None]),
        ([Decimal("0E-10"), Decimal("700.00"), Decimal("9" * 38)], ["0", "700", "9" * 38]),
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
    assert [None if pd.isna(cell) else cell for cell in result] == expected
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
        ([" $(1,200.50)", "$   (3.00)", "$   4.00 "], [-1200.5, -3, 4]),
        (["0,1" + "0" * 30 + "5", "$2." + "5" * 40], [0.1, 23 / 9]),
        (["４１６７．６", "2"], [4167.6, 2]),
        (["1,234E+05", "0.5", "1.5e-03"], [123_400, 0.5, 0.0015]),
        (["12.5%", "50 %"], [0.125, 0.5]),
        (["1,5", "2.5"], [1.5, 2.5]),
        (["2", "NA", "null", "n/a", "?", None], [2] + [None] * 5),
        (["1"] * 30 + ["NA", "2,5"], [1] * 30 + [None, 2.5]),
        (["1.234,5", "ask Bo", "2,5"], [1234.5, WORD, 2.5]),
        (["2"] * 9 + ["no", "#DIV/0!", "1e999", "3 PLN", "--3"], [2] * 9 + [WORD] * 5),
        ([2.0, 3.0, np.inf], [2, 3, WORD]),
        ([Decimal("1.234"), None], [1.234, None]),
        ([None, None], [None, None]),
        (["WAHR", "FALSCH", "Oui", "non", True], [1, 0, 1, 0, 1]),
        (["14:30", "2:15:00 PM", "12:45 am", "NA"], [14.5, 14.25, 0.75, None]),
        (pd.to_timedelta(["90min", "50h", "-30min", None]), [1.5, 50, -0.5, None]),
    ],
)
def test_numbers(column, expected):
    assert read(column) == expected


@pytest.mark.parametrize(
    "column",
    [
        ["007", "7", "12"],
        ["12345678901234567891", "12345678901234567892", "1"],
        [2**62 + 1, 2**62 + 2, 1],
        ["NA", "EU"],
        ["NO", "SE", "DK", "0"],
        ["NO", "SE"],
        ["3.1", "3.10", "4.2"],
        ["3,1", "3,10", "4,2"],
        ["1.2.10", "3.4.11"],
        ["1-2-3", "4 5 10"],
        ["20-10-15", "30-11-22", "09-01-28", "40-47-84", "83-27-44"],
        ["10.0.0.1", "10.0.0.2"],
        ["26 to 30", "31 to 35"],
        pd.Categorical([11180, 10912]),
    ],
)
def test_codes_are_neither_numbers_nor_dates(column):
    contract, cells = contract_and_cells(column)
    assert contract.kind == "category"
    assert (cells["kind"] == Kind.TEXT).all()
    assert len(set(cells["value"])) == len(column)


@pytest.mark.parametrize(
    ("column", "kind"),
    [
        (["4.50", "9.90", "19.90"] * 100 + ["4.5"], "number"),
        (["4.50", "9.90", "19.90", "4.5", "9.9", "19.9", "0.99"] * 30, "number"),
        ([f"3.{minor}" for minor in range(1, 31)] * 9, "category"),
        (["1.1", "1.10", "2.1", "2.10", "3.1", "3.10"] * 30, "category"),
        (["3.1"] * 100 + ["3.10"] * 5, "category"),
    ],
)
def test_prices_in_two_spellings_are_no_versions(column, kind):
    assert contract_and_cells(column)[0].kind == kind


def test_a_declared_amount_is_a_number_even_with_leading_zeros():
    assert read(["000950", "000012"], amount="x") == [950, 12]


def test_a_run_of_format_1_goes_on_reading_each_cell_as_it_looks():
    assert read(["1", "none", "2 to 4", "NO"], raw=True) == [1, WORD, WORD, 0]
    assert read(["10", "02", "n/a"], raw=True) == [10, WORD, None]


def test_a_country_is_no_zero_even_where_it_is_most_rows():
    assert read(["NO"] * 90 + ["SE"]) == [WORD] * 91


def test_the_decimal_mark_is_settled_by_the_setting_or_by_other_columns():
    assert read(["1,234"], decimal=",") == read(["1,234"], ["0,5"]) == [1.234]
    assert read(["1,234"], decimal=".") == read(["1,234"], ["0.5"]) == [1234]
    assert read(["1.234"], decimal=",") == read(["1.234"], ["0,5"]) == [1234]


def test_a_declared_setting_always_wins():
    assert read(["1.234", "12,5"], decimal=".") == [1.234, 12.5]
    days = read(["01/02/2024", "13/02/2024"], dayfirst=False)
    assert days == [pd.Timestamp("2024-01-02"), pd.Timestamp("2024-02-13")]


def test_native_numbers_ignore_the_decimal_mark():
    assert read([1.234, "2,5", "n/a"], decimal=",") == [1.234, 2.5, None]
    assert read([Decimal("1.234")], decimal=",") == [1.234]


@pytest.mark.parametrize(
    ("column", "message"),
    [
        (["7", "1,234"], r'"1,234" in column "x".*data\.decimal=,'),
        (["950 €", "1.200 €"], r'"1.200 €" in column "x".*data\.decimal=,'),
        (["950", "1.200"], r'"1.200" in column "x".*data\.decimal=,'),
        (["1.234", "0,5", "0.5"], r'"1.234" in column "x".*"0,5".*data\.decimal=,'),
        (["01/01/2024", "01/02/2024"], r'"01/02/2024" in column "x".*data\.dayfirst=true'),
        (["13/01/2024", "01/13/2024", "1/2/24"], r'"1/2/24" in column "x".*data\.dayfirst'),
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
                *("2024年1月31日", "2024년 1월 31일"),
                *("31 January 2024", "Wednesday, January 31, 2024", "2024-Jan-31", "31JAN2024"),
                date(2024, 1, 31),
            ]
        ),
        ("01.02.2024", "2024-02-01"),
        ("02JAN03", "2003-01-02"),
        ("31.01.70", "1970-01-31"),
        ("2024-01-31T14:05:09.250Z", "2024-01-31 14:05:09.25"),
        ("2024-01-31T14:05:09+02:00", "2024-01-31 12:05:09"),
        ("2024-01-31 14:05:09.5 -0500", "2024-01-31 19:05:09.5"),
        ("2024-01-31 14:05:09 +0000 UTC", "2024-01-31 14:05:09"),
        ("2024-01-31 14:05:09 +0100 CET", "2024-01-31 13:05:09"),
        ("2024-01-31 14:05:09 UTC", "2024-01-31 14:05:09"),
        ("2024-01-31 14:05:09 GMT+0200", "2024-01-31 12:05:09"),
        ("2024-06-01 14:05:09 BST", "2024-06-01 13:05:09"),
        ("9999-12-31", "9999-12-31"),
        *((month, "2024-02-01") for month in ["2024-02", "Feb 2024", "February 2024"]),
        *(
            (moment, "2024-01-31 14:05")
            for moment in [
                *("20240131T140500Z", "Jan 31 2024  2:05PM", "Wed Jan 31 15:05:00 +0100 2024"),
                *("1/31/2024 2:05 PM", "31.01.2024, 14:05", "1/31/2024 6:05 am PST"),
                *("31.1.2024 14.05", "31.1.2024 14.05.00", "2024-01-31-14.05.00.000000"),
                "31-JAN-24 02.05.00.000000000 PM",
                *(
                    "31JAN2024:14:05:00",
                    "31Jan24:14:05:00",
                    "31/Jan/2024:15:05:00 +0100",
                    "2024-01-31 14:05:00,000",
                ),
            ]
        ),
        ("Sept. 1st, 2024", "2024-09-01"),
        (pd.Timestamp("2024-01-31 14:00+02:00"), "2024-01-31 12:00"),
    ],
)
def test_dates(cell, expected):
    assert read([cell, None]) == [pd.Timestamp(expected), None]


@pytest.mark.parametrize("form", ["%y-%m-%d %H:%M", "%y/%m/%d"])
def test_a_short_year_that_comes_first_is_not_taken_for_the_day(form):
    days = pd.date_range("2024-03-01", periods=10)
    with pytest.raises(UserError, match="begin with its year"):
        read(list(days.strftime(form)))
    assert read(list(days.strftime(form)), dayfirst=True)[0] == pd.Timestamp("2001-03-24")


def test_day_and_month_are_settled_for_the_whole_column():
    february = pd.Timestamp("2024-02-01")
    assert read(["01/02/2024", "13/02/2024", "n/a"])[::2] == [february, None]
    assert read(["02/01/24", "02/13/24"])[0] == february
    assert read(["01/02/2024"], ["13/02/2024"]) == [february]
    assert read(["01/02/2024"], dayfirst=True) == read(["02/01/2024"], dayfirst=False) == [february]
    assert read(["2024-02-01"], dayfirst=True) == [february]


def test_a_short_date_is_no_version_among_dates():
    days = pd.date_range("2023-09-01", periods=40)
    spelled = [f"{day.day}.{day.month}.23" for day in days]
    assert read(spelled) == list(days)


@pytest.mark.parametrize("odd", ["32/02/2024", "2024-02-01 10:00 IST", "01.01.24-05.01.24", "soon"])
def test_a_cell_that_is_no_date_is_no_blank_either(odd):
    days = ["13/02/2024", "01/02/2024", "0000-00-00 00:00:00", odd]
    assert read(days)[1:] == [pd.Timestamp("2024-02-01"), None, WORD]


SPELLINGS = st.one_of(
    st.from_regex(r"\A-?[0-9]{1,5}([.,][0-9]{1,4}){0,2}\Z"),
    st.from_regex(r"\A[0-3]?[0-9][./][01]?[0-9][./]20[0-9]{2}( [0-2]?[0-9]:[0-5][0-9]( PM)?)?\Z"),
    st.from_regex(
        r"\A20[0-9]{2}-0[1-9]-[12][0-9]T1[0-9](:[0-5][0-9]){2}(\.[0-9]{1,9})?(Z|-05:30)?\Z"
    ),
    st.from_regex(
        r"\A[-+(]?(\$|CHF )?[0-9]{1,4}([., '\xa0][0-9]{3}){0,2}([.,][0-9]{1,4})?( €|[-%)]|E-02)?\Z"
    ),
    st.from_regex(r"\A01-FEB-24 [01]?[0-9](\.[0-5][0-9]){1,2}( [AP]M| p\.m\.| PST)?\Z"),
    st.from_regex(
        r"\A(20240[12][0-3]1T[0-2][0-9]([0-6][0-9]){2}"
        r"|(31JAN|01/Feb/)2024:[0-2][0-9]:[0-5][0-9]:0[0-9](,[0-9]{3})?)(Z| \+0100| GMT\+2)?\Z"
    ),
    st.sampled_from(
        ["", " n/a", "NO", "yes", "02", "9" * 17, "01.250", "1.2e1", "1 days 02:10:00", "Ab  c."]
    ),
)
CONTRACTS = st.builds(
    Contract,
    kind=st.sampled_from([None, "number", "flag", "date", "category"]),
    decimal=st.sampled_from([None, ".", ","]),
    dayfirst=st.sampled_from([None, True, False]),
    width=st.just(0),
    known=st.none(),
)
seeded = settings(derandomize=True, deadline=None, database=None, max_examples=100)


@pytest.mark.slow
@seeded
@given(st.lists(SPELLINGS, min_size=1, max_size=12), CONTRACTS)
def test_a_long_column_is_read_as_its_cells_are_one_by_one(spelled, contract):
    together, apart = Evidence(), Evidence()
    spelled = spelled * 100
    with together.collected():
        cells = read_column(pd.Series(spelled, dtype="str", name="x"), contract)
    with apart.collected():
        assert cells.tolist() == read_column(Cells("x", spelled), contract).tolist()
    assert together.counts == apart.counts


def test_a_column_keeps_its_decimal_comma_beside_another_with_points():
    contract, _ = contract_and_cells(["1.234,50", "12,5"], ["3.1", "4.2"])
    assert contract.decimal == ","
    assert read(["1.234", "12,5"]) == [1234, 12.5]
