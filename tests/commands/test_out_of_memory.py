"""Each library reports a failed allocation in its own way, and the user gets one sentence."""

import duckdb
import numpy as np
import pyarrow as pa
import pytest
import torch

from fl_app.errors import UserError

TOO_MUCH = 2**60


def sort_in_duckdb():
    with duckdb.connect(config={"memory_limit": "1MB", "temp_directory": ""}) as database:
        database.execute("SELECT list(i) FROM range(10000000) t(i)").fetchall()


ALLOCATIONS = {
    "arrow": lambda: pa.allocate_buffer(TOO_MUCH),
    "duckdb": sort_in_duckdb,
    "numpy": lambda: np.empty(TOO_MUCH, np.uint8),
    "torch": lambda: torch.empty(TOO_MUCH, dtype=torch.uint8),
}


@pytest.mark.parametrize("library", ALLOCATIONS)
@pytest.mark.parametrize("during", ["data.reading.reader_for", "server.coordinator.train"])
def test_it_is_named_and_no_file_is_blamed(cli, samples, monkeypatch, tmp_path, library, during):
    monkeypatch.setattr(f"fl_app.{during}", lambda *_: ALLOCATIONS[library]())
    (tmp_path / "rows.csv").write_bytes((samples / "payments.csv").read_bytes())
    output = cli("train", "data.path=rows.csv", "data.label=fraud", fails=True)
    assert "Error: Out of memory" in output and "cannot read" not in output


def test_a_cell_that_speaks_of_memory_is_no_failed_allocation():
    with pytest.raises(UserError, match="is no number"):
        try:
            float("Out of Memory Error")
        except ValueError as error:
            raise UserError("The cell is no number.") from error
