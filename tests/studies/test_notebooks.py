from pathlib import Path

import nbclient
import nbformat
import pytest

NOTEBOOKS = Path(__file__).parents[2] / "notebooks"
SMALLER = 'compare("data.size=1500", "seeds=2", "rounds=3", '  # a whole one takes half a minute


def pictures(cells):
    outputs = [output for cell in cells for output in cell.get("outputs", ())]
    return sum("image/png" in output.get("data", ()) for output in outputs)


@pytest.mark.slow
def test_the_notebooks_run_and_are_stored_with_their_pictures(tmp_path):
    # One kernel imports PyTorch once, and forgets every name between the notebooks.
    joined, stored = nbformat.v4.new_notebook(), []
    for task in ("spam", "fraud", "journey"):
        cells = nbformat.read(NOTEBOOKS / f"{task}.ipynb", 4).cells
        stored.append(pictures(cells))
        joined.cells += [*cells, nbformat.v4.new_code_cell("%reset -f")]
    for number, cell in enumerate(joined.cells):
        cell.id, cell.source = str(number), cell.source.replace("compare(", SMALLER)
    assert all(stored)
    assert pictures(nbclient.execute(joined, cwd=str(tmp_path)).cells) == sum(stored)
