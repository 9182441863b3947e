import gzip
import os
import struct
import subprocess
import sys
import zipfile
from datetime import datetime

import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fl_app.config.compose import compose
from fl_app.config.data import Data, Layout, Reading, Settled
from fl_app.data import decoding, sources, xes
from fl_app.data.files import find_files
from fl_app.data.reading import read_chunks, read_table, tidy
from fl_app.data.values import texts
from fl_app.errors import UserError

XES = """<?xml version="1.0" encoding="UTF-8"?>
<log xmlns="http://www.xes-standard.org/">
<global scope="event"><string key="concept:name" value="name"/></global>
<trace><string key="concept:name" value="007"/><float key="sum" value="1.5"/>
 <event><string key="concept:name" value="open"/><string key="lifecycle:transition" value="start"/>
  <date key="time:timestamp" value="2024-03-01T09:00:00.000+01:00"/></event>
 <event><string key="concept:name" value="open"><int key="note" value="1"/></string>
  <string key="lifecycle:transition" value="COMPLETE"/><string key="org:resource" value="11180"/>
  <date key="time:timestamp" value="2024-03-01T09:00:00Z"/><int key="items" value="3"/></event>
</trace>
<trace><event><string key="concept:name" value="pay"/></event></trace>
</log>"""


def read(path, content=None, **settings):
    if content is not None:
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_table(path, Reading(**settings))


@pytest.fixture
def log(tmp_path):
    return read(tmp_path / "log.xes.gz", gzip.compress(XES.encode()))


def test_xes_keeps_its_declared_types(log):
    assert list(log["case:concept:name"]) == ["007", "007", "trace 2"]
    assert list(log["org:resource"].cat.categories) == ["11180"]
    assert list(log["time:timestamp"].dt.hour[:2]) == [8, 9]
    assert (log["items"][1], log["case:sum"][0]) == (3, 1.5)
    assert "note" not in log


@pytest.mark.parametrize(
    ("lifecycle", "expected"),
    [
        (None, ["", "open", "pay"]),
        ("all", ["open+start", "open+complete", "pay+complete"]),
    ],
)
@pytest.mark.parametrize("exported", [False, True])
def test_the_standard_columns_get_their_roles(log, tmp_path, caplog, exported, lifecycle, expected):
    if exported:
        log = read(tmp_path / "log.csv", log.to_csv(index=False))
    roles = xes.standard_roles(log, Data(lifecycle=lifecycle), "log")
    assert (roles.case, roles.order) == ("case:concept:name", "time:timestamp")
    assert list(pd.Series(xes.activities(log, roles, "log")).astype("str").fillna("")) == expected
    assert ("only complete events" in caplog.text) == (lifecycle is None)


def test_events_whose_case_is_missing_do_not_make_up_one_case():
    log = pd.DataFrame({"case": ["NA", "NULL", "\\N", "7", "#REF!"]})
    ids = xes.case_ids(log, Data(case="case"), "log")
    assert ids.isna().tolist() == [False, True, True, False, True]


def test_each_trace_is_a_case_even_if_its_name_recurs(tmp_path):
    twins = XES.replace("<trace><event>", '<trace><string key="concept:name" value="007"/><event>')
    assert list(read(tmp_path / "log.xes", twins)["case:concept:name"]) == ["007", "007", "007 (2)"]


@pytest.mark.parametrize("shared", [False, True])
def test_under_a_contract_no_trace_changes_anothers_id(tmp_path, shared):
    settled = Settled(layout=Layout(traces_share_names=shared))
    unnamed = '<trace><event><string key="concept:name" value="ask"/></event></trace>'
    further = unnamed + unnamed.replace(
        "<event>", '<string key="concept:name" value="007"/><event>'
    )
    logs = XES, XES.replace("<trace>", further + "<trace>", 1)
    few, more = (
        read(tmp_path / "a.xes", log, settled=settled)["case:concept:name"] for log in logs
    )
    assert list(more[2:]) == list(few)


def test_transitions_as_r_saves_them_or_under_an_unknown_name(caplog):
    log = pd.DataFrame({"lifecycle.transition": ["start", "complete", "NA"]})
    roles = xes.standard_roles(log, Data(), "log")
    assert xes.passed_over(log, roles).tolist() == [True, False, False]
    xes.standard_roles(log.set_axis(["state"], axis=1), roles, "log")
    assert "data.rename" in caplog.text


def test_transitions_of_a_logs_own_name_the_activity():
    log = pd.DataFrame({"concept:name": ["a", "a"], "lifecycle:transition": ["Wait", "Busy"]})
    assert xes.standard_roles(log, Data(), "log").lifecycle == "all"
    with pytest.raises(UserError, match=r"data\.lifecycle=all"):
        xes.standard_roles(log, Data(lifecycle="complete"), "log")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "count", "cases"),
    [
        ("Helpdesk*", 21_348, 4_580),
        ("bpi_challenge_2013*", 65_533, 7_554),
        ("BPI_Challenge_2012*", 164_506, 13_087),
        ("BPIC15_1*", 52_217, 1_199),
        ("municipalities/*", 148_240, None),
    ],
)
def test_published_logs(real_data, name, count, cases):
    logs = [read(file) for file in (real_data / "logs").glob(name)]
    used = [xes.activities(log, xes.standard_roles(log, Data(), ""), "") for log in logs]
    assert sum(activities.notna().sum() for activities in used) == count
    assert cases in (None, logs[0]["case:concept:name"].nunique())


def test_an_error_in_a_sheet_is_no_blank(tmp_path):
    book = openpyxl.Workbook()
    for row in [["amount", "n"], [1.5, 1], ["#DIV/0!", 2], [None, 3]]:
        book.active.append(row)
    assert book.active["A3"].data_type == "e"
    book.save(tmp_path / "a.xlsx")
    assert list(read(tmp_path / "a.xlsx")["amount"].fillna("")) == [1.5, "#DIV/0!", ""]


@pytest.mark.parametrize("odd", ["3.0", "UNKNOWN", "9" * 20])
def test_an_xes_value_that_is_not_as_declared_is_kept_as_text(tmp_path, odd):
    log = read(tmp_path / "log.xes", XES.replace('"items" value="3"', f'"items" value="{odd}"'))
    assert str(log["items"][1]) == odd


def test_titles_with_commas_do_not_hide_the_semicolons(tmp_path):
    content = "Name: Smith, Jo\nMay, 2024\n\namount;city;n;y\n" + "4,7;Rome;5;0\n" * 40
    for header_row in (None, 4):
        assert read(tmp_path / "a.csv", content, header_row=header_row).shape == (40, 4)


def test_a_line_of_dashes_is_no_second_header(tmp_path):
    assert len(read(tmp_path / "a.csv", "amount,n,y\n------,-,--\n" + "4.7,5,0\n" * 9)) == 9


def test_a_merged_cell_holds_for_all_its_rows(tmp_path):
    book = openpyxl.Workbook()
    rows = [["Report"], ["branch", "n", "m"], ["north", 1, 1], [None, 2, 1], [None, 3, 1]]
    for row in [[], *rows]:
        book.active.append([None, *row])
    book.active.merge_cells("B2:D2")
    book.active.merge_cells("B4:B5")
    book.save(tmp_path / "a.xlsx")
    for header_row in (None, 3):
        table = read(tmp_path / "a.xlsx", header_row=header_row)
        assert list(table["branch"].fillna("")) == ["north", "north", ""]


@pytest.mark.parametrize("spanned", [1, 2])
def test_an_ods_file_is_read_unless_it_has_merged_rows(tmp_path, spanned):
    cell = '<table:table-cell table:number-rows-spanned="{}" office:value-type="string">'
    cell += "<text:p>{}</text:p></table:table-cell>"
    rows = [cell.format(1, "a") + cell.format(1, "b"), cell.format(spanned, "x") * 2]
    table = "".join(f"<table:table-row>{row}</table:table-row>" for row in rows)
    with zipfile.ZipFile(tmp_path / "a.ods", "w") as book:
        book.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        book.writestr("META-INF/manifest.xml", "<manifest:manifest/>")
        book.writestr("content.xml", f'<table:table table:name="s">{table}</table:table>')
    if spanned == 1:
        assert read(tmp_path / "a.ods").to_dict("list") == {"a": ["x"], "b": ["x"]}
    else:
        with pytest.raises(UserError, match=r"merged.*\.xlsx"):
            read(tmp_path / "a.ods")


def test_a_second_header_asks_for_the_row(tmp_path):
    content = ",X1,Y\nID,limit,default\n" + "".join(f"{n},{n}00,{n % 2}\n" for n in range(9))
    with pytest.raises(UserError, match=r"data\.header_row"):
        read(tmp_path / "a.csv", content)
    for row, label in ((1, "Y"), (2, "default")):
        assert list(read(tmp_path / "a.csv", header_row=row)[label]) == list("010101010")


def test_a_row_of_units_is_left_out_of_training_only(tmp_path, caplog):
    table = read(tmp_path / "a.csv", "a,b,y\nEUR,kg,\n" + "1,2,no\n" * 6)
    assert len(table) == 6
    assert "units" in caplog.text
    assert len(next(read_chunks(tmp_path / "a.csv", Reading(), 100))) == 7


@pytest.mark.parametrize("ending", ["", "/**/*"])
@pytest.mark.parametrize("extension", [".parquet", ""])
def test_a_hive_table_is_one_table_with_its_partitions_as_columns(tmp_path, ending, extension):
    written = pd.DataFrame({"n": [1, 2, 3], "channel": ["a/b", "web", None], "year": [7, 8, 8]})
    written.to_parquet(tmp_path / "payments", partition_cols=["channel", "year"])
    for file in list(tmp_path.rglob("*.parquet")):
        file.rename(file.with_suffix(extension))
    [(name, frame, _)] = sources.tables(compose([f"data.path={tmp_path}/payments{ending}"]))
    frame = frame.sort_values("n").fillna("")
    assert name == "payments"
    assert (list(frame["channel"]), list(frame["year"])) == (["a/b", "web", ""], list("788"))


def test_parquet_keeps_far_dates_deep_structs_and_codes(tmp_path):
    codes = pa.array(["01", "2"]).dictionary_encode()
    columns = {"end": [datetime(9999, 12, 31)] * 2, "a": [{"b": {"c": {"d": 1}}}] * 2, "k": codes}
    path = tmp_path / "a.parquet"
    pq.write_table(pa.table(columns), path, use_deprecated_int96_timestamps=True, row_group_size=1)
    table = read(path)
    assert (table["end"][0].year, table["a.b.c.d"][0], table["k"].dtype) == (9999, 1, "category")


def test_stata_gives_its_value_labels(tmp_path):
    frame = pd.DataFrame({"amount": [1.5, 2.0], "channel": pd.Categorical(["web", "shop"])})
    frame.to_stata(tmp_path / "a.dta", write_index=False)
    assert read(tmp_path / "a.dta").to_dict("list") == frame.to_dict("list")


def test_a_stata_file_that_repeats_a_long_text_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("fl_app.data.size_limits.SMALL_TABLE_BYTES", 2**20)
    frame = pd.DataFrame({"note": ["x" * 20_000] * 3000}, dtype=object)
    frame.to_stata(tmp_path / "a.dta", write_index=False, version=118)
    with pytest.raises(UserError, match="mostly blanks or repeats"):
        read(tmp_path / "a.dta")
    frame[:30].to_stata(tmp_path / "b.dta", write_index=False, version=118)
    assert read(tmp_path / "b.dta")["note"].tolist() == frame["note"][:30].tolist()


def test_a_label_for_one_value_leaves_a_stata_column_its_numbers(tmp_path):
    frame = pd.DataFrame({"age": [31, 45, 99]})
    frame.to_stata(tmp_path / "a.dta", write_index=False, value_labels={"age": {99: "refused"}})
    ages = read(tmp_path / "a.dta")["age"]
    assert ages.tolist() == [31, 45, "refused"] and ages.dtype != "category"


@pytest.mark.parametrize(
    ("name", "content", "kind"),
    [
        ("a.arff", b"@relation a", "ARFF"),
        ("a.sav", b"", "SPSS"),
        ("a.xls", b"<html><table>", "no workbook"),
        ("a.csv", b"%PDF-1.4\n\xe2\0", "pdf"),
    ],
)
def test_other_formats_are_refused_by_name(tmp_path, name, content, kind):
    with pytest.raises(UserError, match=kind):
        read(tmp_path / name, content)


@pytest.mark.parametrize("ending", ["", "/**/*"])
def test_a_file_for_each_message_is_refused_by_name(tmp_path, ending):
    for name in ("ham/1.txt", "ham/2.txt", "spam/1.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("Subject: hi\n\nhello, this is a note\nbye\n")
    with pytest.raises(UserError, match="a file for each message"):
        find_files(f"{tmp_path}{ending}")


def test_a_name_keeps_its_point_zero(tmp_path):
    assert list(read(tmp_path / "a.csv", "score v2.0,fraud_1.0\n1,0\n")) == [
        "score v2.0",
        "fraud_1.0",
    ]


@pytest.mark.parametrize("before", [0, 30_000])
def test_a_backslash_escapes_a_quote_wherever_it_comes_and_nothing_else(tmp_path, before):
    last = ['a,"say \\"yes\\", ok"', "b,CORP\\anna", 'c,"C:\\new\\"']
    table = read(tmp_path / "a.csv", "\n".join(["y,t", *['a,"b, c"'] * before, *last]))
    assert list(table["t"][-3:]) == ['say "yes", ok', "CORP\\anna", "C:\\new\\"]


@pytest.mark.parametrize("code_page", [None, "cp1251"])
@pytest.mark.parametrize("word", ["we’ll", "Müller", "Москва", "北京"])
def test_a_file_that_mixes_encodings_is_refused_with_its_line(tmp_path, word, code_page):
    content = f"y,t\na,{word}\n".encode() + "b,it’s\n".encode("cp1252")
    with pytest.raises(UserError, match=r"line 3 is not utf-8.*data\.encoding"):
        read(tmp_path / "a.csv", content, code_page=code_page)


@pytest.mark.parametrize(
    ("encoding", "word"), [("cp1251", "Москва"), ("koi8-r", "Казань"), ("cp1253", "Αθήνα")]
)
def test_another_script_is_not_read_as_western_letters(tmp_path, encoding, word):
    content = ("n,t\n" + f"1,{word}\n" * 50).encode(encoding)
    with pytest.raises(UserError, match=r"data\.encoding=cp1251"):
        read(tmp_path / "a.csv", content)
    assert read(tmp_path / "a.csv", content, encoding=encoding)["t"][0] == word


@pytest.mark.parametrize("word", ["déjà payé", "à côté", "été", "España", "Øre", "£5"])
def test_a_small_western_file_is_not_taken_for_another_script(tmp_path, word):
    assert read(tmp_path / "a.csv", f"n,t\n1,{word}\n".encode("cp1252"))["t"][0] == word


@pytest.mark.parametrize(
    ("encoding", "cities"),
    [("cp1252", ["Straße", "£5"]), ("gb18030", ["北京", "上海"]), ("cp1252", ["à côté", "è"])],
)
def test_a_few_words_among_many_numbers_show_their_code_page(tmp_path, caplog, encoding, cities):
    table = pd.DataFrame({f"v{n}": range(n, n + 400) for n in range(20)}).assign(city=cities * 200)
    content = table.to_csv(index=False).encode(encoding)
    assert list(read(tmp_path / "a.csv", content)["city"]) == cities * 200
    assert f"read as {encoding}" in caplog.text


@pytest.mark.parametrize("mark", ";\t|")
@pytest.mark.parametrize(
    ("title", "text"), [("", "Dear Bo,\nwell, yes\nso, no\nBest, Al"), ("Mail\n", "a,b,c,d")]
)
def test_commas_in_cells_are_not_taken_for_the_separator(tmp_path, mark, title, text):
    table = pd.DataFrame({"label": ["ham"] * 40, "text": text})
    assert read(tmp_path / "a.csv", title + table.to_csv(sep=mark, index=False)).equals(table)


@pytest.mark.parametrize(("mark", "line"), [(",", "\t<td>"), (",", "top: 0;"), (";", "Hi, Bo")])
def test_a_long_first_mail_does_not_choose_the_separator(tmp_path, mark, line):
    table = pd.DataFrame({"label": "ham", "text": ["\n".join([line] * 250), "ok", "fine"]})
    assert read(tmp_path / "a.csv", table.to_csv(sep=mark, index=False)).equals(table)


def test_a_mark_in_a_name_and_its_cells_is_no_separator(tmp_path):
    assert list(read(tmp_path / "a.csv", "id,a|b,y\n" + "1,c|d,0\n" * 9)) == ["id", "a|b", "y"]


def test_spaces_separate_the_cells_of_a_data_file(tmp_path):
    table = read(tmp_path / "t.data", "amount channel\n2.5  shop\n3 web\n4 web\n")
    assert list(table["channel"]) == ["shop", "web", "web"]


def test_a_closed_pipe_gives_no_traceback():
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "fl_app", "--help"]
    ended = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, check=False)
    os.close(writer)
    assert ended.stderr == b""


@pytest.mark.parametrize(
    ("odd", "expected"),
    [
        ('7,"a, ""b""",x', ['a, "b"']),
        ('7,"two\nlines",x', ["two\nlines"]),
        ('7,"ends in \\""\nand goes on",x', ['ends in \\"\nand goes on']),
        ('7,"say \\"hi\\"",x', ['say "hi"']),
        ('7,5" nail,x', ['5" nail']),
        ("7,short", ["short"]),
        *((line, []) for line in ("", ",,", "n,text,y")),
    ],
)
def test_an_odd_line_far_down_changes_no_other_row(tmp_path, monkeypatch, odd, expected):
    monkeypatch.setattr(decoding, "BLOCK", 2000)
    usual = [f'{number},"é, {number}",' for number in range(500)]
    texts = [f"é, {number}" for number in range(500)]
    table = read(tmp_path / "a.csv", "\n".join(["n,text,y", *usual, odd, *usual]))
    assert list(table["text"]) == [*texts, *expected, *texts]


def test_a_sas_transport_file(tmp_path):
    """Generated by SAS's published layout (TS-140), with IBM floats of 8 bytes."""

    def section(name, count=0, content=b""):
        header = f"HEADER RECORD*******{name:8}HEADER RECORD!!!!!!!{count:030}  ".encode()
        return header + content + b" " * (-len(content) % 80)

    def described(name, kind):
        stamp = "01JAN24:00:00:00"
        return f"SAS     {name:8}{kind:8}9.4     LINUX   {stamp:>40}{stamp:80}".encode()

    variables = [(1, b"amount"), (2, b"code")]  # a number and a text
    names = b"".join(
        struct.pack(">4h8s68sl52x", kind, 0, 8, place + 1, name.ljust(8), b" " * 68, 8 * place)
        for place, (kind, name) in enumerate(variables)
    )
    rows = {b"\x41\x18": b"007", b"\xc2\x64": "café".encode("latin-1"), b".": b"", b"": b"b"}
    cells = b"".join(number.ljust(8, b"\0") + text.ljust(8) for number, text in rows.items())
    content = section("LIBRARY", 0, described("SAS", "SASLIB"))
    content += section("MEMBER", 1600000000140)
    content += section("DSCRPTR", 0, described("T", "SASDATA"))
    content += section("NAMESTR", 2 * 10**20, names) + section("OBS", 0, cells)
    table = read(tmp_path / "a.xpt", content).fillna({"amount": 9, "code": "blank"})
    assert table.to_dict("list") == {
        "amount": [1.5, -100, 9, 0],
        "code": ["007", "café", "blank", "b"],
    }


def test_inspect_needs_no_roles_for_a_log_in_the_standard_names(cli, tmp_path):
    (tmp_path / "log.xes").write_text(XES)
    assert "only complete events" in cli("inspect", "task=journey", "data.path=log.xes")


@pytest.mark.parametrize("last", ["Total,9", "(end)", "1,2,3", '1,"2'])
def test_a_large_file_ends_as_a_small_one_does(tmp_path, monkeypatch, last):
    def outcome():
        try:
            return len(read(tmp_path / "a.csv", "a,b\n" + "1,2\n" * 999 + last))
        except UserError as error:
            return str(error)

    whole = outcome()
    assert whole == 999 or "1001" in whole
    for size in (500, 999):  # with the second, the last line is a block by itself
        monkeypatch.setattr(decoding, "BLOCK", size)
        assert outcome() == whole


def test_a_hive_table_of_csv_files_keeps_its_partition_column(tmp_path):
    for channel in ("shop", "web"):
        (tmp_path / f"payments/channel={channel}").mkdir(parents=True)
        (tmp_path / f"payments/channel={channel}/part-0.csv").write_text("n,y\n1,0\n")
    for ending in ("", "/*/*.csv"):
        [(_, frame, _)] = sources.tables(compose([f"data.path={tmp_path}/payments{ending}"]))
        assert list(frame["channel"]) == ["shop", "web"]


@pytest.mark.parametrize("rows", [3, 300])
@pytest.mark.parametrize("last", ["Total,45.2,0", "TOTAL,99,1", "Total,{sum},{rows}", "Total,9,"])
def test_a_merchant_called_total_is_no_row_of_totals(tmp_path, rows, last):
    content = "merchant,amount,fraud\n" + "Shell,40.5,1\n" * rows
    table = read(tmp_path / "a.csv", content + last.format(sum=40.5 * rows, rows=rows))
    assert len(table) == rows + last.endswith((",0", ",1"))


def test_lists_read_alike_from_parquet_json_and_a_dataframe(tmp_path):
    frame = pd.DataFrame({"tags": [["a", "b"], [], ["c"]], "ids": [[1, 20], [3, None], [4]]})
    frame.to_parquet(tmp_path / "a.parquet")
    frame.to_json(tmp_path / "a.jsonl", orient="records", lines=True)
    tables = [read(tmp_path / "a.parquet"), read(tmp_path / "a.jsonl")]
    for table in (*tables, tidy(frame), tidy(frame.map(tuple))):
        assert list(texts(table["tags"])) == ["['a', 'b']", "[]", "['c']"]
        assert list(texts(table["ids"])) == ["[1, 20]", "[3, None]", "[4]"]
