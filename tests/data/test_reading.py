import bz2
import gzip
import lzma
import zipfile
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pytest

from fl_app.config.column_contract import Contract
from fl_app.config.data import Reading
from fl_app.data import decoding, files, grids
from fl_app.data.files import file_name, find_files
from fl_app.data.reading import read_chunks, read_table
from fl_app.data.typed import read_column
from fl_app.data.values import texts
from fl_app.errors import UserError

CLEAN = "id,text,y\n007,café £5,NA\n8,null,\n9,ok,1\n"
ROWS = [["id", "text", "y"], ["007", "café £5", "NA"], ["8", "null", None], ["9", "ok", "1"]]
FRAME = pd.DataFrame(ROWS[1:], columns=ROWS[0])


def rows(frame):
    cells = pd.DataFrame({name: texts(frame[name]) for name in frame}, dtype=object)
    return [list(frame), *cells.where(cells.notna(), None).to_numpy().tolist()]


@pytest.fixture
def read(tmp_path):
    def read(content, name="a.csv", **settings):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return rows(read_table(path, Reading(**settings)))

    return read


SPELLINGS = {
    "clean": CLEAN,
    **{f"separator {mark!r}": CLEAN.replace(",", mark) for mark in (";", "\t", "|", ", ")},
    **{code: CLEAN.encode(code) for code in ("utf-8-sig", "cp1252", "utf-16", "utf-16-le")},
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "empty rows": CLEAN.replace("\n", "\n\n,,\n  \n"),
    "title": "Claims\n\n" + CLEAN,
    "padded title": "Claims,,\n,,\n" + CLEAN,
    "export details": "# Exported today\n# By hand\n" + CLEAN,
    "sep line": "sep=;\n" + CLEAN.replace(",", ";"),
    "header spaces": CLEAN.replace("id,text", " id ,text "),
    "trailing separator": CLEAN.replace("\n", ",\n"),
    "short row": CLEAN.replace("null,", "null"),
    "repeated header": CLEAN.replace("9,", "id,text,y\n9,"),
    "totals": CLEAN + "Total,,1\n",
    "footer": CLEAN + "(3 rows)\n",
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_saved_file_reads_like_the_clean_one(read, spelling):
    assert read(SPELLINGS[spelling]) == ROWS


@pytest.mark.parametrize("spelling", ["title", "short row", "repeated header", "totals", "cp1252"])
def test_what_is_left_out_or_guessed_is_said(read, caplog, spelling):
    read(SPELLINGS[spelling])
    assert len(caplog.records) == 1


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ('y,t\na,"x, ""y""\nz"\nb, c\n', ['x, "y"\nz', " c"]),
        ('y,t\na,"x \\"y\\", z"\nb,c\n', ['x "y", z', "c"]),
        ('y\tt\na\t"Hi" she said\nb\t"open, and\n', ['"Hi" she said', '"open, and']),
        ('y\tt\na\t"two\nlines"\nb\tc\n', ["two\nlines", "c"]),
        ("y,t\n#a,'tis\nb,dogs'\n", ["'tis", "dogs'"]),
        ("y;t\n1,5;2,5\n3,5;4,5\n", ["2,5", "4,5"]),
        ('t\n"a, b"\nc; d\ne\n', ["a, b", "c; d", "e"]),
        (",t\n0,a\n1,b\n", ["a", "b"]),
        ("y,t\n" + "a,b\n" * 300 + 'a,"c, d"\n', ["b"] * 300 + ["c, d"]),
        ("y\tt\n" + 'a\t"b"\n' * 300 + 'a\t"c\n', ["b"] * 300 + ['"c']),
        ("y,t\na,今日は会議があります\n".encode("cp932"), ["今日は会議があります"]),
        ("y,t\n" + "a,A|B|C|D\n" * 30, ["A|B|C|D"] * 30),
        ("y;t\n" + "a;b,c,d,e\n" * 30, ["b,c,d,e"] * 30),
    ],
    ids=range(13),
)
def test_cells_come_back_verbatim(read, content, expected):
    assert [row[-1] for row in read(content)] == ["t", *expected]


@pytest.mark.parametrize(("mark", "told"), [("\t", None), (",", None), (" ", " ")])
def test_r_leaves_its_row_numbers_out_of_the_header(read, mark, told):
    content = '"a"|"y"\n"1"|2.5|"x z"\n"2"|3|"no"\n'.replace("|", mark)
    assert read(content, delimiter=told)[:2] == [["Unnamed: 0", "a", "y"], ["1", "2.5", "x z"]]


@pytest.mark.parametrize("below", ["950,10,Rome\n", "1,950.10,Rome\n", "950,10,Rome\n951,5,Pisa\n"])
def test_a_cell_too_many_is_not_taken_for_a_row_number(read, below):
    with pytest.raises(UserError, match="row 2 has 3 cells instead of 2"):
        read("amount,city\n" + below)


def test_a_json_key_may_be_spelled_in_several_ways(read):
    assert read('{"a": 1}\n{"A ": 2}\n{"a": 3}', "a.jsonl") == [["a"], ["1"], ["2"], ["3"]]


def test_a_tsv_of_one_column_keeps_its_commas(read):
    assert read("t\na, b\nc, d\n", "a.tsv") == [["t"], ["a, b"], ["c, d"]]


def test_a_json_array_may_be_one_long_line(read, monkeypatch):
    monkeypatch.setattr(decoding, "BLOCK", 5)
    monkeypatch.setattr(decoding, "MAX_LINE", 20)
    assert read(FRAME.to_json(orient="records"), "a.json") == ROWS


def test_without_a_header_columns_are_numbered(read):
    assert read("1,5;2,5\n3,5;4,5\n", header=False) == [["0", "1"], ["1,5", "2,5"], ["3,5", "4,5"]]


def test_the_sample_does_not_end_within_a_quoted_cell(read):
    assert len(read("a;b\n" + 'a;"b\nc"\n' * 150, header=False)) == 152


def test_plain_ascii_is_no_code_page(read, caplog):
    read("amount,channel\n" + "12.5,medium\n7,low\n" * 300)
    assert not caplog.records


def test_the_first_accent_may_come_late(read):
    content = "y,t\n" + f"a,{'b' * 1000}\n" * 300 + "a,café\n"
    assert read(content.encode("cp1252"))[-1] == read(content.encode("utf-16"))[-1] == ["a", "café"]


def test_valid_utf8_is_never_taken_for_a_code_page(read):
    for text in ("Muë Vônü-Viçnâté", "Win £200, now! 16+. £1.50/week", "7 ℃, 93 µm, № 43"):
        assert read(f"y\tt\na\t{text}\n") == [["y", "t"], ["a", text]]


def test_repeated_and_absent_names_lose_no_column(read):
    assert read("a,A,,a\n1,2,3,4\n")[0] == ["a", "A (2)", "Unnamed: 2", "a (3)"]


def test_a_class_may_be_called_like_its_column(read):
    assert len(read("text,spam\nhello,ham\nwin,spam\n")) == 3


@pytest.mark.parametrize(
    ("content", "message", "remedy", "first"),
    [
        ('y\tt\na\t"b\nc\td"\n', "lines 2 to 3.*data.quoted", {"quoted": False}, ["a", '"b']),
        ('y,t\na,"b\nc,d\n', "line 2.*data.quoted", {"quoted": False}, ["a", '"b']),
        ("1.5,2\n3.5,4\n", "data.header=false", {"header": False}, ["1.5", "2"]),
        ("a\tb c d e f g\na\th\n", "data.header=false", {"header": False}, ["a", "b c d e f g"]),
        ("By,me\na,b,c\nx,2,3\n", "data.header_row", {"header_row": 2}, ["x", "2", "3"]),
        ("a,b\n1,2\n3,4,5\n6,7\n", "row 3 has 3 cells.*data.delim", {"delimiter": "tab"}, ["1,2"]),
    ],
)
def test_a_doubtful_file_names_the_setting_that_reads_it(read, content, message, remedy, first):
    with pytest.raises(UserError, match=message):
        read(content)
    assert read(content, **remedy)[1] == first


def test_a_stray_quote_among_tabs_changes_no_other_row(read):
    content = 'k\tc\n1\t"a ""b"""\n2\t"c\td"\n'
    assert read(content + '3\t"oops" he said\n') == [*read(content), ["3", '"oops" he said']]


def test_a_fraction_in_json_does_not_round_the_long_ids_of_other_rows(read):
    content = f'{{"a": {2**60 + 1}}}\n{{"a": 2.5}}'
    assert read(content, "a.jsonl") == [["a"], [str(2**60 + 1)], ["2.5"]]


def test_a_named_encoding_is_used(read):
    content = "y,t\na,Łódź\n".encode("cp1250")
    assert read(content, encoding="cp1250")[1] == ["a", "Łódź"]
    for wrong in ("utf-8", "nonsense"):
        with pytest.raises(UserError, match=r"data\.encoding"):
            read(content, encoding=wrong)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "", "no rows"),
        ("a.csv", "a,b\n\n", "no rows"),
        ("a.jsonl", '{"a": 1}\n[2]\n', "line 2 is not one JSON object"),
        ("a.csv", "a,b\n1," + "x" * 1_000_001, "limit of 1,000,000"),
        ("a.csv", "a," * 20_001 + "\n1", "limit is 20,000"),
        *(
            (f"a.{end}", "junk", "cannot read")
            for end in ("xlsx", "parquet", "feather", "zip", "gz")
        ),
    ],
    ids=range(10),
)
def test_an_unusable_file_gets_one_line(read, name, content, message):
    with pytest.raises(UserError, match=message) as error:
        read(content, name)
    assert name in str(error.value)
    assert "\n" not in str(error.value)


@pytest.mark.parametrize(
    ("ending", "pack"),
    [
        ("gz", gzip.compress),
        ("bz2", bz2.compress),
        ("XZ", lzma.compress),
        ("zst", lambda content: pa.compress(content, "zstd", asbytes=True)),
    ],
)
def test_compressed_files(read, monkeypatch, ending, pack):
    assert read(pack(CLEAN.encode()), f"a.csv.{ending}") == ROWS
    monkeypatch.setattr(files, "SMALL_BYTES", 1000)
    with pytest.raises(UserError, match="more than 200 times its size"):
        read(pack(b"a" * 10**6), f"a.csv.{ending}")


def test_a_zip_holds_one_data_file(tmp_path):
    path = tmp_path / "a.zip"
    with zipfile.ZipFile(path, "w") as archive:
        for name in ("./data/a.csv", "__MACOSX/._a.csv", "README.txt"):
            archive.writestr(name, CLEAN)
    assert rows(read_table(path, Reading())) == ROWS
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("b.csv", CLEAN)
    with pytest.raises(UserError, match="2 data files"):
        read_table(path, Reading())


WRITERS = {
    "csv": lambda frame, path: frame.to_csv(path, index=False),
    "xlsx": lambda frame, path: frame.to_excel(path, index=False),
    "jsonl": lambda frame, path: frame.to_json(
        path, orient="records", lines=True, date_format="iso"
    ),
    "parquet": lambda frame, path: frame.to_parquet(path),
    "feather": lambda frame, path: frame.to_feather(path),
}


@pytest.mark.parametrize("ending", WRITERS)
def test_every_format_gives_the_same_table_whole_or_in_chunks(tmp_path, monkeypatch, ending):
    monkeypatch.setattr(grids, "BATCH_ROWS", 1)
    days = pd.to_datetime(["2024-01-02", None, "2024-03-04"]).as_unit("us")
    frame = FRAME.assign(y=[1.5, None, 3], day=days, flag=["a", None, None])
    path = tmp_path / "year=2024" / f"claims [1].{ending}"
    path.parent.mkdir()
    WRITERS[ending](frame, path)
    assert find_files(str(path)) == [path]
    table = read_table(path, Reading())
    assert list(table) == list(frame)
    for name in frame:
        contract = Contract(kind={"y": "number", "day": "date"}.get(name, "category"))
        found, expected = (read_column(rows[name], contract) for rows in (table, frame))
        assert found.tolist() == expected.tolist()
    chunks = list(read_chunks(path, Reading(), 1))
    assert [list(chunk.index) for chunk in chunks] == [[0]] * 3
    assert [rows(chunk)[1] for chunk in chunks] == rows(table)[1:]
    assert [len(chunk) for chunk in read_chunks(path, Reading(), 2)] == [3]


@pytest.mark.parametrize("ending", ["jsonl", "parquet", "feather"])
def test_vectors_become_columns_and_long_ids_stay_exact(tmp_path, ending):
    ids = pd.Series([2**62 + 1, None], dtype=object)
    frame = pd.DataFrame({"id": ids, "x": [[1.5, 2], [3, 4]], "tags": [["1"], ["2"]]})
    WRITERS[ending](frame, path := tmp_path / f"a.{ending}")
    assert rows(read_table(path, Reading())) == [
        ["id", "x[0]", "x[1]", "tags"],
        [str(2**62 + 1), "1.5", "2", "['1']"],
        [None, "3", "4", "['2']"],
    ]


def test_json_records_may_differ_and_nest(read):
    content = '{"a": true}\n\n{"a": " "}\n{"b": {"c": 1}, "a": false}\n'
    assert read(content, "a.jsonl") == [["a", "b.c"], ["true", None], [None, None], ["false", "1"]]


def test_half_an_emoji_in_json_is_replaced(read):
    assert read('{"a": "hi \\ud83d"}', "a.jsonl") == [["a"], ["hi ?"]]


def test_the_sheet_with_the_table_is_found_or_asked_for(tmp_path):
    path = tmp_path / "a.xlsx"
    with pd.ExcelWriter(path) as book:
        pd.DataFrame({"Notes": ["see the next sheet"]}).to_excel(book, index=False)
        FRAME.to_excel(book, sheet_name="Claims", index=False, startrow=2, startcol=1)
        book.sheets["Claims"]["B1"] = "A title"
    assert rows(read_table(path, Reading())) == ROWS
    with pd.ExcelWriter(path, mode="a") as book:
        FRAME[:1].to_excel(book, sheet_name="More", index=False)
    with pytest.raises(UserError, match=r"data\.sheet.*Claims, More"):
        read_table(path, Reading())
    assert rows(read_table(path, Reading(sheet="more"))) == ROWS[:2]


def test_folders_and_globs_give_their_data_files(tmp_path):
    for name in ("b.CSV", "a.csv.gz", ".c.csv", "~$d.xlsx", "README.txt", "plot.png"):
        (tmp_path / name).touch()
    assert [file.name for file in find_files(str(tmp_path))] == ["a.csv.gz", "b.CSV"]
    assert find_files(f"{tmp_path}/a*") == [tmp_path / "a.csv.gz"]
    with pytest.raises(UserError, match="no data file"):
        find_files(f"{tmp_path}/z.csv")


def test_a_glob_may_name_any_extension(tmp_path):
    (tmp_path / "a.data").touch()
    assert find_files(f"{tmp_path}/*.data") == [tmp_path / "a.data"]


def test_file_names_lose_only_their_extensions():
    names = ["bank a.csv.gz", "st. mary.xlsx", "site.1"]
    assert [file_name(Path(name)) for name in names] == ["bank a", "st. mary", "site.1"]


@pytest.mark.parametrize(
    ("name", "label", "length", "value", "count"),
    [
        ("SMSSpamCollection", "0", 5574, "spam", 747),
        ("as-posted/spam.csv", "v1", 5572, "spam", 747),
        ("as-posted/fraud_oracle_dirty.csv", "FraudFound_P", 15423, "1", 925),
        ("as-posted/smishing_Dataset_5971.csv", "LABEL", 5971, "smishing", 638),
        ("bank-additional-full.csv", "y", 41188, "yes", 4640),
    ],
)
def test_published_files(real_data, name, label, length, value, count):
    frame = read_table(real_data / name, Reading(header=label != "0"))
    assert len(frame) == length
    assert (texts(frame[label]).str.lower() == value).sum() == count
