import hashlib
import io
import threading
import zipfile
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest

from fl_app.data.sources import SOURCES, Source, fetch
from fl_app.errors import UserError

ROWS = b"a,b\n1,2\n"


def zipped(members):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("FL_APP_DATA_DIR", str(tmp_path / "data"))
    return tmp_path / "data"


@pytest.fixture
def publish(tmp_path, monkeypatch, folder):
    """Serve a file on loopback as the source of the data set `toy`; returns the server."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)

    def publish(name, content):
        (tmp_path / name).write_bytes(content)
        url = f"http://127.0.0.1:{server.server_port}/{name}"
        source = Source("toy rows.csv", url, hashlib.sha256(ROWS).hexdigest())
        monkeypatch.setitem(SOURCES, "toy", source)
        return server

    with HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield publish
        server.shutdown()


INNER = zipped({"inner/toy rows.csv": ROWS})
DOWNLOADS = {
    "plain.csv": ROWS,
    "flat.zip": zipped({"readme": b"", "toy rows.csv": ROWS}),
    "nested.zip": zipped({"__MACOSX/._b.zip": b"?", "a.zip": zipped({"x": b""}), "b.zip": INNER}),
}


@pytest.mark.parametrize("name", DOWNLOADS)
def test_the_file_is_downloaded_once(publish, folder, tmp_path, name):
    publish(name, DOWNLOADS[name])
    assert fetch("toy").read_bytes() == ROWS
    (tmp_path / name).unlink()
    assert list(folder.iterdir()) == [fetch("toy")] == [folder / "toy rows.csv"]


def test_the_default_folder_is_the_users_cache(publish, tmp_path, monkeypatch):
    publish("plain.csv", ROWS)
    monkeypatch.delenv("FL_APP_DATA_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    assert fetch("toy") == tmp_path / "cache" / "fl-app" / "toy rows.csv"


WRONG = {"changed.csv": b"other", "without.zip": zipped({"x": ROWS}), "page.zip": b"<html>"}


@pytest.mark.parametrize("name", WRONG)
def test_a_wrong_download_is_refused_and_leaves_nothing(publish, folder, name):
    publish(name, WRONG[name])
    with pytest.raises(UserError, match=r"toy rows\.csv"):
        fetch("toy")
    assert not list(folder.iterdir())


def test_offline_the_error_says_which_file_to_put_where(publish, folder):
    server = publish("plain.csv", ROWS)
    server.shutdown()
    server.server_close()
    with pytest.raises(UserError, match=rf"'toy rows\.csv' from http.* put it in {folder}"):
        fetch("toy")


def test_a_changed_file_is_refused_but_kept(publish):
    publish("plain.csv", ROWS)
    path = fetch("toy")
    path.write_text("edited")
    with pytest.raises(UserError, match="differs from the published file"):
        fetch("toy")
    assert path.read_text() == "edited"


def test_an_unknown_name_lists_the_known_ones():
    with pytest.raises(UserError, match="sms, bank_marketing, eshop, helpdesk"):
        fetch("mnist")


@pytest.mark.parametrize("name", SOURCES)
def test_the_hashes_are_those_of_the_public_files(real_data, name):
    path = real_data / SOURCES[name].file
    if not path.exists():
        pytest.skip(f"{path} is absent")
    assert fetch(name) == path
