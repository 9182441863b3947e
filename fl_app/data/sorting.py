"""Sorting more rows than memory holds, with DuckDB."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd

from fl_app.data.values import texts

KeyOf = Callable[[pd.DataFrame], np.ndarray]


def sorted_by(frames: Iterable[pd.DataFrame], key_of: KeyOf, rows: int) -> Iterator[pd.DataFrame]:
    """The rows by integer key and then by index, about `rows` at a time.

    Rows with equal keys come in one frame.
    """
    frames = iter(frames)
    held: list[pd.DataFrame] = []
    for frame in frames:
        held.append(frame)
        if sum(map(len, held)) > rows:
            yield from _on_disk(chain(held, frames), key_of, rows)
            return
    if held:
        whole = pd.concat(held)
        yield whole.iloc[np.lexsort((whole.index, key_of(whole)))]


def _on_disk(frames: Iterable[pd.DataFrame], key_of: KeyOf, rows: int) -> Iterator[pd.DataFrame]:
    import duckdb  # slow to import

    aliases: dict[str, str] = {}  # DuckDB takes names that differ in case for one
    with TemporaryDirectory() as folder:
        files = []
        for number, frame in enumerate(frames):
            columns = {"key": key_of(frame), "place": frame.index}
            for name, cells in frame.items():
                alias = aliases.setdefault(name, f"column {len(aliases)}")
                columns[alias] = texts(cells) if cells.dtype == object else cells
            files.append(str(Path(folder, f"{number}.parquet")))
            pd.DataFrame(columns).to_parquet(files[-1], index=False)

        config = {"threads": "1", "memory_limit": "512MB", "temp_directory": folder}
        with duckdb.connect(config={**config}) as database:
            table = database.read_parquet(files, union_by_name=True).order("key, place")
            batches = (batch.to_pandas() for batch in table.to_arrow_reader(rows))
            for frame in _whole_keys(batches):
                frame = frame.set_index("place").rename_axis(None)
                yield frame[list(aliases.values())].set_axis(list(aliases), axis=1)


def _whole_keys(frames: Iterator[pd.DataFrame]) -> Iterator[pd.DataFrame]:
    """The rows of a frame's last key go with the next frame, which may hold more of them."""
    held = next(frames)
    for frame in frames:
        is_last = held["key"] == held["key"].iloc[-1]
        if not is_last.all():
            yield held[~is_last]
        held = pd.concat([held[is_last], frame])
    yield held
