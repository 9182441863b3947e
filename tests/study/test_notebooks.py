from pathlib import Path

import nbclient
import nbformat
import pytest

NOTEBOOKS = Path(__file__).parents[2] / "notebooks"


def pictures(notebook):
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    return sum("image/png" in output.get("data", ()) for output in outputs)


@pytest.mark.parametrize("task", ["spam", "fraud", "journey"])
def test_a_notebook_runs_and_is_stored_with_its_pictures(task, tmp_path, monkeypatch):
    monkeypatch.setenv("LOKY_MAX_CPU_COUNT", "1")  # the other cores have tests of their own
    notebook = nbformat.read(NOTEBOOKS / f"{task}.ipynb", 4)
    stored = pictures(notebook)
    for cell in notebook.cells:  # a whole comparison would take half a minute
        cell.source = cell.source.replace(
            "compare(", 'compare("data.size=1500", "seeds=2", "rounds=3", '
        )
    assert pictures(nbclient.execute(notebook, cwd=str(tmp_path))) == stored > 0
