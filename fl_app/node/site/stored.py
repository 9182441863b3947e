"""The small JSON files in a site's folder."""

from datetime import UTC, datetime
from pathlib import Path
from typing import TypeVar

from fl_app.config.fields import Frozen
from fl_app.errors import UserError
from fl_app.folder import write_atomically

T = TypeVar("T", bound=Frozen)


def read_stored(path: Path, kind: type[T]) -> T | None:
    """The file's content, or None if there is no such file."""
    try:
        return kind.model_validate_json(path.read_bytes())
    except FileNotFoundError:
        return None
    except (OSError, ValueError):
        raise UserError(f"Cannot read {path}; restore it from a backup.") from None


def write_stored(path: Path, content: Frozen) -> None:
    """Write it durably."""
    write_atomically(path, content.model_dump_json(indent=1).encode())


def now() -> datetime:
    """For a record."""
    return datetime.now(UTC).replace(microsecond=0)
