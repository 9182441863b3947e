"""The rows that a model has trained on, so that a run with `init=` tests on none of them.

A run keeps a hash of each. That list stays with the rows, and is no part of the model.
"""

import io
from pathlib import Path

import numpy as np

from fl_app.config.settings import Settings
from fl_app.data.columns import column_key
from fl_app.errors import UserError
from fl_app.folder import write_atomically
from fl_app.randomness import mix
from fl_app.tasks.dataset import Dataset
from fl_app.tasks.encoders.column_cells import hash_rows


def keep_trained_rows(file: Path, dataset: Dataset, places: np.ndarray, settings: Settings) -> None:
    """List the dataset's rows at these places, with those of the earlier runs."""
    hashes = _row_hashes(dataset)[places]
    if settings.split.earlier_rows:
        earlier = _load(settings.split.earlier_rows)
        hashes = np.concatenate([hashes, earlier[~np.isin(earlier, hashes)]])
    content = io.BytesIO()
    np.save(content, hashes)
    file.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(file, content.getvalue())


def trained_before(dataset: Dataset, earlier_rows: str) -> np.ndarray:
    """(rows,): whether an earlier run has trained on each row, or on another of its group."""
    is_listed = np.isin(_row_hashes(dataset), _load(earlier_rows))
    keys = dataset.rows.keys
    return np.isin(keys, keys[is_listed]) if dataset.roles.group else is_listed


def _row_hashes(dataset: Dataset) -> np.ndarray:
    """(rows,) uint64 that stay the same in a later export."""
    rows = dataset.rows
    if dataset.times is None:
        return rows.keys
    # A table's keys may be a card's, or hold a column that was since found to be a trend.
    features = sorted(filter(rows.has_cells, map(column_key, rows.columns)))
    keys = rows.keys
    if features and rows.cases is None:
        keys = hash_rows({key: rows[key] for key in features}, len(rows))
    return mix(keys, dataset.times.view(np.uint64))


def _load(file: str) -> np.ndarray:
    try:
        return np.load(file)
    except (OSError, ValueError, EOFError):
        raise UserError(
            f"{file}, which lists the earlier run's training rows, cannot be read; restore it, or "
            "train without init."
        ) from None
