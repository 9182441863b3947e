"""DataFrames as a run's data.

Nodes and workers are other processes, so the frames reach them as temporary Parquet files.
"""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeAlias

import pandas as pd
import pyarrow as pa

from fl_app.data.reading import tidy
from fl_app.data.values import texts
from fl_app.errors import UserError

Frames: TypeAlias = pd.DataFrame | Mapping[Any, pd.DataFrame]

# Characters that a file's name cannot hold, or that would hide the file from the reader.
_UNSAFE = re.compile(r'[/\\:*?"<>|\x00-\x1f]|^[._~]')


@contextmanager
def as_files(data: Frames) -> Iterator[Path]:
    """A `data.path` for one frame, or for a frame for each client, that lasts for the block."""
    with TemporaryDirectory(prefix="fl-app-") as temporary:
        if isinstance(data, Mapping):
            path = Path(temporary, "DataFrames")
            path.mkdir()
            _write_clients(data, path)
        else:
            path = Path(temporary, "DataFrame")
            path.mkdir()
            _write(data, path / "DataFrame.parquet", "data")
        yield path


def _write_clients(frames: Mapping[Any, pd.DataFrame], folder: Path) -> None:
    if not frames:
        raise UserError("data is an empty dict; give a DataFrame for each client.")
    for client, frame in frames.items():
        file = folder / f"{_UNSAFE.sub('-', str(client)) or '-'}.parquet"
        if file.exists():
            raise UserError(f'Two clients in data are called "{file.stem}"; rename one.')
        _write(frame, file, f'data["{client}"]')


def _write(frame: pd.DataFrame, file: Path, where: str) -> None:
    if not isinstance(frame, pd.DataFrame):
        raise UserError(
            f"{where} is a {type(frame).__name__}; give a pandas DataFrame, or a dict with one "
            "for each client."
        )
    frame = tidy(frame)
    for name in frame.columns[frame.dtypes == "object"]:
        try:
            pa.array(frame[name], from_pandas=True)
        except pa.ArrowException:  # a column of Parquet cannot mix numbers and text
            frame = frame.assign(**{name: texts(frame[name])})
    frame.to_parquet(file, index=False)
