"""Mail as a table. All messages are generated."""

import gzip
import mailbox
from email.message import EmailMessage

import numpy as np
import pandas as pd
import pytest

import fl_app
from fl_app.config.compose import compose
from fl_app.config.data import Reading
from fl_app.data import mail, sources
from fl_app.data.reading import read_table
from fl_app.data.visible_text import visible_text

LANGUAGES = {
    "utf-8": ("lunch meeting notes 🙂", "prize winner claim 💰"),
    "iso-8859-1": ("réunion déjeuner été", "gagné crédit félicitations"),
    "koi8-r": ("встреча обед отчёт", "приз выигрыш кредит"),
    "iso-2022-jp": ("会議 昼食 報告", "当選 賞金 無料"),
    "gb2312": ("会议 午饭 报告", "中奖 免费 贷款"),
    "utf-16": ("συνάντηση γεύμα", "βραβείο δωρεάν"),
}


def message(subject="Hello", body="See you", **content):
    made = EmailMessage()
    made["From"], made["To"], made["Subject"] = "Zoë <z@example.org>", "b@example.org", subject
    made.set_content(body, **content)
    return made


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(bytes(content))
    return path


def table(path):
    [(_, frame, _)] = sources.tables(compose([f"data.path={path}"]))
    return frame


def body_of(tmp_path, content):
    return read_table(write(tmp_path / "a.eml", content), Reading())["body"][0]


@pytest.mark.parametrize("kind", ["eml", "glob", "bare", "mbox", "packed", "maildir", "maildir++"])
def test_each_store_of_mail_gives_the_same_table(tmp_path, kind):
    root = tmp_path / "mail"
    root.mkdir()
    body = "Dear Bo,\nFrom here on it is free"
    for folder in ("ham", "spam"):
        one = message("Grüße", body)
        if kind in ("mbox", "packed"):
            box = mailbox.mbox(path := root / f"{folder}.mbox")
            box.add(one), box.add(one), box.close()
            if kind == "packed":
                write(root / f"{folder}.mbox.gz", gzip.compress(path.read_bytes()))
                path.unlink()
        elif kind == "maildir":
            box = mailbox.Maildir(root / folder)
            box.add(one), box.add(one)
            write(root / folder / "tmp" / "half", one)
        elif kind == "maildir++":
            box = mailbox.Maildir(root / "box").add_folder(folder)
            box.add(one), box.add(one)
            write(root / "box" / "dovecot-uidlist", b"3 V1 N1")
        else:
            for name in ("0001", "0002"):
                write(root / folder / (name if kind == "bare" else f"{name}.eml"), one)
    found = table(f"{root}/**/*.eml" if kind == "glob" else root)
    assert list(found) == ["folder", "from", "subject", "body"]
    assert list(found["folder"]) == ["ham", "ham", "spam", "spam"]
    assert set(found.iloc[:, 1:].itertuples(False)) == {("Zoë <z@example.org>", "Grüße", body)}


def test_mail_gives_the_model_that_its_texts_give_in_a_csv_file(tmp_path):
    random, rows = np.random.default_rng(0), []
    for number in range(120):
        charset, is_spam = list(LANGUAGES)[number % 6], number >= 80
        words = LANGUAGES[charset][is_spam].split()
        subject, body = (" ".join(random.choice(words, size)) for size in (2, 9))
        encodings = ["base64", "quoted-printable", "8bit"]
        content = {"charset": charset, "cte": encodings[number // 6 % 3]}
        if charset == "utf-16":
            made = message(subject, body.encode(charset), maintype="text", subtype="plain")
            made.set_param("charset", charset)
        elif number % 5:
            made = message(subject, body, **content)
        else:
            made = message(subject, f"<body><p>{body}</p></body>", subtype="html", **content)
        if number % 7 == 0:
            made.add_attachment("attached words", filename="notes.txt")
        rows.append(("spam" if is_spam else "ham", subject, body))
        write(tmp_path / "mail" / rows[-1][0] / f"{number:03}.eml", made)
    texts = pd.DataFrame(rows, columns=["folder", "subject", "body"])
    texts.to_csv(tmp_path / "a.csv", index=False)

    def weights(name, *settings):
        files = f"data.path={tmp_path / name}", f"output={tmp_path / f'run of {name}'}"
        run = fl_app.train("task=spam", "data.label=folder", "rounds=5", *files, *settings)
        return fl_app.load(run.folder).model.weights

    np.testing.assert_array_equal(weights("mail"), weights("a.csv", "data.text=subject,body"))


def test_the_alternative_that_is_shown_is_read(tmp_path):
    made = message(body="harmless words")
    made.add_alternative("<p>Cheap <b>pi</b>lls</p><img src='cid:logo'>", subtype="html")
    assert body_of(tmp_path, made) == "Cheap pills"


@pytest.mark.parametrize(
    ("html", "text"),
    [
        ("<title>T</title><style>p {}</style><script>x()</script>a&nbsp;&amp; b", "a & b"),
        ("vi<!-- x -->a<span style='display: none'>zz<b>z</b></span>gra", "viagra"),
        ("<div style='font-size:0px'>no<p style='font-size:0.9em'>yes</p></div>", "yes"),
        ("<p hidden>no<p>one<br>two\nthree<td>four", "one\ntwo three\nfour"),
        ("<![if !mso]>a<![endif]> <![x[ y ]]>b &c", "a b &c"),
        ("a</i>" + "<a " * 50_000, "a"),
    ],
    ids=range(6),
)
def test_html_becomes_what_a_reader_sees(html, text):
    assert visible_text(html) == text


@pytest.mark.parametrize("charset", ["", "; charset=no-such", "; charset=us-ascii"])
@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_letters_survive_a_missing_character_set(tmp_path, charset, encoding):
    content = f"Subject: café\nContent-Type: text/plain{charset}\n\ndéjà".encode(encoding)
    row = read_table(write(tmp_path / "a.eml", content), Reading()).iloc[0]
    assert (row["subject"], row["body"]) == ("café", "déjà")


def test_broken_messages_are_counted_and_named(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(mail, "MAX_MESSAGE_BYTES", 10**6)

    def nested(levels):
        part = "Content-Type: multipart/mixed; boundary={0}\n\n--{0}\n"
        return "".join(map(part.format, range(levels))).encode()

    broken = {
        "junk": b"\0\1 \xff",
        "deep": nested(30),
        "deeper": nested(1200),
        "huge": b"a" * 2**20,
    }
    cut = b"Subject: cut\nContent-Type: multipart/mixed; boundary=x\n\n--x\n\nthe start"
    for name, content in (broken | {"good": message(), "cut": cut}).items():
        write(tmp_path / "spam" / f"{name}.eml", content)
    assert list(table(tmp_path)["body"]) == ["the start", "See you"]
    assert "left out (4)" in caplog.text and "as far as they go (1): cut.eml" in caplog.text
    assert all(f"{name}.eml (" in caplog.text for name in broken)
    assert caplog.text.count("the limit of") == 3


def test_a_table_is_not_taken_for_mail(tmp_path):
    write(tmp_path / "a.txt", b"From: 2024-01-01\n\nn,m,y\n" + b"1,2,0\n" * 9)
    assert list(table(tmp_path)) == ["n", "m", "y"]
