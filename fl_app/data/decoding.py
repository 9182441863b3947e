"""A file's bytes as text."""

import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from io import StringIO
from pathlib import Path

import chardet

from fl_app.config.data import Reading
from fl_app.errors import UserError
from fl_app.log import log

BLOCK = 2**19  # characters
MAX_LINE = 20_000_000
UNICODE = ("ascii", "utf-8", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
# With Cyrillic among them, chardet would take many Western tables for it.
CODE_PAGES = ("cp1252", "cp932", "gb18030", "cp949")

_REMEDY = "save it in one encoding, and name that with data.encoding, such as cp1252"
_MAX_BYTES = 2**22  # that chardet examines
_FIRST_LETTERS_IN_UTF8 = re.compile(
    rb"[\0-\x7f]*+(?:[\xc2-\xdf][\x80-\xbf]|[\xe0-\xf4][\x80-\xbf]{2,3})++[\0-\x7f]"
)
# Five accented letters in a row are no Western word, but Cyrillic, Greek or Hebrew letters.
_OTHER_SCRIPT = re.compile(rb"[\xc0-\xff]{5}")
# Python's "surrogateescape" turns a byte that it cannot decode into one of these characters.
_STRAY_BYTE = re.compile("[\udc80-\udcff]")


def encoding_of(path: Path, reading: Reading) -> str:
    """`data.encoding`, a contract's, or else chardet's choice. A chosen code page is named."""
    if reading.encoding:
        return reading.encoding
    with path.open("rb") as file:
        start = file.read(_MAX_BYTES + 1)
    if reading.settled and reading.settled.layout.encoding:
        agreed = reading.settled.layout.encoding
        if agreed not in UNICODE and _FIRST_LETTERS_IN_UTF8.match(start):
            _warn_once(f"{path.name} is read as {agreed}, but looks like UTF-8; {_REMEDY}")
        return agreed
    code_pages = (reading.code_page,) if reading.code_page else CODE_PAGES
    # One stray byte must not make all the letters of a UTF-8 file wrong.
    candidates = UNICODE if _FIRST_LETTERS_IN_UTF8.match(start) else (*UNICODE, *code_pages)
    guess = chardet.detect(
        start,
        max_bytes=_MAX_BYTES,
        include_encodings=candidates,
        no_match_encoding="utf-8",
        compat_names=False,
    )
    encoding, kind = guess["encoding"], guess["mime_type"]
    if encoding is None and kind != "application/octet-stream":
        raise UserError(f"it is not text but {kind}; give it its own extension, or save it as CSV")
    if encoding == "cp1252" and not reading.code_page and _OTHER_SCRIPT.search(start):
        raise UserError(
            "its letters are in an unknown code page; name that, as with data.encoding=cp1251 for "
            "Cyrillic, or save it as UTF-8"
        )
    if encoding in code_pages:
        log.warning("%s: read as %s; if letters look wrong, set data.encoding", path.name, encoding)
    return "utf-8" if encoding in (None, "ascii") else str(encoding)


def read_blocks(path: Path, encoding: str, reading: Reading) -> Iterator[str]:
    """The text without byte-order marks, many lines at a time. Only a huge line is cut.

    A byte that does not fit stops the file. Under a contract it spoils only its own cell.
    """
    line = 1
    try:
        with path.open(encoding=encoding, errors="surrogateescape") as file:
            while block := file.read(BLOCK) + file.readline(MAX_LINE):
                stray = not block.isascii() and _STRAY_BYTE.search(block)
                if stray:
                    number = line + block.count("\n", 0, stray.start())
                    problem = f"line {number} is not {encoding} text"
                    if not reading.settled:
                        raise UserError(f"{problem}; {_REMEDY}")
                    _warn_once(f"{path.name}: {problem}, so some letters are lost; {_REMEDY}")
                    block = _STRAY_BYTE.sub("\ufffd", block)
                line += block.count("\n")
                yield block.removeprefix("\ufeff").replace("\n\ufeff", "\n")
    except (UnicodeError, LookupError):
        raise UserError(f"it is not {encoding} text; {_REMEDY}") from None


def lines_of(blocks: Iterable[str]) -> Iterator[str]:
    """The lines of these blocks, none of which may have been cut."""
    for block in blocks:
        if len(block) >= BLOCK + MAX_LINE:
            raise UserError(f"a line is longer than the limit of {MAX_LINE:,} characters")
        yield from StringIO(block)


@lru_cache
def _warn_once(warning: str) -> None:
    """A file is read in several passes."""
    log.warning("%s", warning)
