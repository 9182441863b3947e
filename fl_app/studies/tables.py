"""A study's CSV files."""

import io
from pathlib import Path

import pandas as pd

from fl_app.data.writing import write_csv
from fl_app.folder import write_atomically


def write_table(path: Path, frame: pd.DataFrame) -> None:
    """Without the index. Cells that a spreadsheet would run stay text."""
    content = io.BytesIO()
    write_csv(frame, content)
    write_atomically(path, content.getvalue())
