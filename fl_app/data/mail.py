"""Mail as a table with a row for each message."""

import mailbox
import re
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from email import errors, message_from_bytes, policy
from email.message import Message
from itertools import islice
from pathlib import Path

import pandas as pd

from fl_app.data.files import unpacked
from fl_app.data.mail_files import folder_name, is_mailbox, mail_root
from fl_app.data.values import whole_characters
from fl_app.data.visible_text import visible_text
from fl_app.errors import UserError
from fl_app.log import log

COLUMNS = "folder", "from", "subject", "body"
MAX_MESSAGE_BYTES = 2**26
MAX_DEPTH = 20  # of parts within parts
MAX_BODY = 1_000_000  # characters
MAX_HEADER = 10_000  # characters

_MESSAGES_AT_ONCE = 1000
_MOST_NAMED = 5
_ESCAPED_FROM = re.compile(rb"(?m)^>(>*From )")
# Mail programs write the larger character set under the name of the smaller.
_SUPERSETS = {
    "iso-8859-1": "cp1252",
    "gb2312": "gb18030",
    "gbk": "gb18030",
    "shift_jis": "cp932",
    "euc-kr": "cp949",
    "ks_c_5601-1987": "cp949",
    "windows-874": "cp874",
}
_DAMAGE = (
    errors.NoBoundaryInMultipartDefect,
    errors.StartBoundaryNotFoundDefect,
    errors.CloseBoundaryNotFoundDefect,
    errors.InvalidBase64CharactersDefect,
    errors.InvalidBase64LengthDefect,
)
_TOO_DEEP = f"its parts are nested deeper than the limit of {MAX_DEPTH}"


def read_mail(files: Sequence[Path]) -> Iterator[pd.DataFrame]:
    """The messages of these files. Those that are broken are counted and named in a warning."""
    left_out: list[str] = []
    damaged: list[str] = []
    rows = _rows(files, left_out, damaged)
    while batch := list(islice(rows, _MESSAGES_AT_ONCE)):
        yield pd.DataFrame(batch, columns=COLUMNS, dtype="str")
    for names, outcome in ((left_out, "left out"), (damaged, "read as far as they go")):
        if names:
            some = "; ".join(names[:_MOST_NAMED]) + ("; ..." if names[_MOST_NAMED:] else "")
            log.warning("Broken messages that are %s (%s): %s", outcome, f"{len(names):,}", some)


def _rows(
    files: Sequence[Path], left_out: list[str], damaged: list[str]
) -> Iterator[tuple[str, ...]]:
    root = mail_root(files)
    for file in files:
        folder, name = folder_name(file, root), file.absolute().relative_to(root).as_posix()
        for place, content in _contents(file, name, left_out):
            try:
                message = _parsed(content)
                cells = folder, _header(message, "from"), _header(message, "subject")
                body = _text(message, MAX_DEPTH)[:MAX_BODY]
            except Exception as error:  # the parser fails in many ways on malformed parameters
                cause = _TOO_DEEP if isinstance(error, RecursionError) else error
                left_out.append(f"{place} ({cause})")
                continue
            if any(isinstance(flaw, _DAMAGE) for part in message.walk() for flaw in part.defects):
                damaged.append(place)
            yield tuple(map(whole_characters, (*cells, body)))


def _contents(file: Path, name: str, left_out: list[str]) -> Iterator[tuple[str, bytes]]:
    """Each message's name and bytes, up to just beyond the limit."""
    try:
        with unpacked(file) as path:
            if not is_mailbox(path):
                with path.open("rb") as opened:
                    yield name, opened.read(min(path.stat().st_size, MAX_MESSAGE_BYTES + 1))
                return
            with closing(mailbox.mbox(path, create=False)) as box:
                for number, key in enumerate(box.iterkeys(), 1):
                    content = box.get_file(key).read(MAX_MESSAGE_BYTES + 1)
                    if len(content) <= MAX_MESSAGE_BYTES:
                        content = _ESCAPED_FROM.sub(rb"\1", content)
                    yield f"message {number} of {name}", content
    except Exception as error:  # each library fails on a damaged file with errors of its own
        left_out.append(f"{name} ({getattr(error, 'strerror', None) or error})")


def _parsed(content: bytes) -> Message:
    if len(content) > MAX_MESSAGE_BYTES:
        raise UserError(f"it is larger than the limit of {MAX_MESSAGE_BYTES // 2**20} MiB")
    message = message_from_bytes(content.removeprefix(b"\xef\xbb\xbf"))
    if not message.keys():
        raise UserError("it has no headers")
    return message


def _header(message: Message, name: str) -> str:
    """As free text, since the parser of addresses fails on many that spam has."""
    raw = next((value for key, value in message.raw_items() if key.lower() == name), "")
    text = _decoded(raw[:MAX_HEADER].encode(errors="surrogateescape"), None)
    return str(policy.default.header_fetch_parse("subject", text)).strip()


def _text(part: Message, depth: int) -> str:
    """What a reader sees of a part, within which `depth` further levels of parts may lie."""
    is_attachment = part.get_content_disposition() == "attachment" or part.get_filename()
    if is_attachment:
        return ""
    if part.is_multipart():
        if not depth:
            raise UserError(_TOO_DEEP)
        inner = [_text(one, depth - 1) for one in part.get_payload() if isinstance(one, Message)]
        texts = list(filter(None, inner))
        # Of alternatives the last is shown, and spam may put harmless words into the others.
        return "\n".join(texts[-1:] if part.get_content_subtype() == "alternative" else texts)
    kind = part.get_content_type()
    if kind not in ("text/plain", "text/html") and part.get_content_maintype() != "multipart":
        return ""
    content = part.get_payload(decode=True)
    assert isinstance(content, bytes)
    text = _decoded(content, part.get_content_charset())[:MAX_BODY].replace("\r\n", "\n")
    return visible_text(text) if kind == "text/html" else text.strip()


def _decoded(content: bytes, charset: str | None) -> str:
    """Without a known character set it is UTF-8 or Windows-1252, as a text file would be."""
    if charset and charset != "us-ascii":
        with suppress(LookupError, ValueError):
            return content.decode(_SUPERSETS.get(charset, charset), "replace")
    with suppress(UnicodeDecodeError):
        return content.decode()
    return content.decode("cp1252", "replace")
