"""Users' files as tables."""

import glob
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd

from fl_app.data.formats import FORMATS, delimited
from fl_app.data.values import texts
from fl_app.errors import UserError
from fl_app.settings import Reading


def find_files(path: str) -> list[Path]:
    place = Path(path).expanduser()
    if place.is_file():
        return [place]
    found = place.iterdir() if place.is_dir() else map(Path, glob.glob(str(place)))  # noqa: PTH207
    files = sorted(f for f in found if f.is_file() and not f.name.startswith((".", "~$")))
    if not files:
        raise UserError(f"there is no data file at {path}")
    return files


def file_name(path: Path) -> str:
    return path.stem


def read_table(path: Path, reading: Reading) -> pd.DataFrame:
    with TemporaryDirectory() as scratch:
        read = FORMATS.get(path.suffix.lower(), delimited)
        frame = pd.concat(read(path, reading, Path(scratch)), ignore_index=True)
    columns = {}
    for place, (label, column) in enumerate(frame.items()):
        name = str(label).strip() or f"Unnamed: {place}"
        if len(column) and isinstance(column.iloc[0], list | np.ndarray):
            columns |= {f"{name}[{i}]": part for i, part in enumerate(np.stack(list(column)).T)}
        else:
            columns[name] = texts(column) if column.dtype == "str" else column
    return pd.DataFrame(columns).dropna(how="all").reset_index(drop=True)


def read_chunks(path: Path, reading: Reading, rows: int) -> Iterator[pd.DataFrame]:
    frame = read_table(path, reading)
    for start in range(0, len(frame), rows):
        yield frame[start : start + rows].reset_index(drop=True)
