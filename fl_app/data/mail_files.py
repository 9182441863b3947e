"""Which files are mail, and which folder their messages are in."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

MAILBOXES = ".mbox", ".mbx"
MESSAGE = ".eml"
_PACKINGS = ".gz", ".bz2", ".xz", ".zst"
_MAILDIR = "cur", "new"
# Header lines up to that of the sender. In an mbox a line of its own comes first.
_HEADERS = re.compile(rb"(?i)(From \S.*\n)?([\w-]+:.*\n([ \t].*\n)*)*?From:.*\S")
_HEAD_BYTES = 2**15
# Corpora and mail programs give their files no extension, or a number or a hash for one.
_NO_FORMAT = re.compile(r"(\.txt|\.[0-9]+|\.[0-9a-f]{8,})?")


def is_mail(file: Path) -> bool:
    """By its extension, its place in a Maildir or, failing those, its first lines."""
    if not file.is_file():
        return False
    extension = _unpacked(file).suffix.lower()
    if extension in (*MAILBOXES, MESSAGE) or _is_in_maildir(file):
        return True
    if not _NO_FORMAT.fullmatch(file.suffix.lower()):
        return False
    head = b""
    with suppress(OSError), file.open("rb") as opened:  # its reader will say what is wrong
        head = opened.read(_HEAD_BYTES)
    found = _HEADERS.match(head)
    # A report's title can begin with "From:" too, but it has no second header of mail.
    return bool(found and re.search(rb"(?im)^(To|Subject|Received|Message-ID):", head))


def is_mailbox(file: Path) -> bool:
    """Whether an unpacked file of mail is an mbox, and not a single message."""
    if file.suffix.lower() == MESSAGE or _is_in_maildir(file):
        return False
    with file.open("rb") as opened:
        return opened.read(5) == b"From "


def mail_below(folder: Path) -> list[Path]:
    """The files of mail in a tree. Of hidden folders, only those of a Maildir are entered."""
    found: list[Path] = []
    for place, folders, names in os.walk(folder):
        is_maildir = set(_MAILDIR) <= set(folders)
        folders[:] = [f for f in folders if (f != "tmp" if is_maildir else f[0] != ".")]
        found += filter(is_mail, (Path(place, name) for name in names if name[0] != "."))
    return sorted(found)


def mail_root(files: Sequence[Path]) -> Path:
    """The folder that holds all these files."""
    return Path(os.path.commonpath([_directory(file.absolute()) for file in files]))


def folder_name(file: Path, root: Path) -> str:
    """The path from `root` to a message's folder or to an mbox, or else the root's own name."""
    folder = _directory(file.absolute())
    name = _unpacked(file)
    # Thunderbird's mailboxes have no extension, and an index beside them.
    if name.suffix.lower() in MAILBOXES or Path(f"{file}.msf").exists():
        folder /= name.stem
    parts = folder.relative_to(root).parts or (root.resolve().name,)
    return "/".join(part.removeprefix(".") for part in parts)  # a Maildir keeps Junk in .Junk


def _directory(file: Path) -> Path:
    return file.parents[1] if _is_in_maildir(file) else file.parent


def _is_in_maildir(file: Path) -> bool:
    folder = file.parent
    return folder.name in _MAILDIR and all(folder.with_name(name).is_dir() for name in _MAILDIR)


def _unpacked(file: Path) -> Path:
    return file.with_suffix("") if file.suffix.lower() in _PACKINGS else file
