"""Executes every cell of each notebook with the smoke preset."""

import nbformat
import pytest
from helpers import ENVIRONMENT, ROOT
from nbclient import NotebookClient

NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))


def count_images(notebook):
    return sum("image/png" in output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", []))


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_notebook_runs_and_outputs_committed_image_count(path, tmp_path):
    notebook = nbformat.read(path, as_version=4)
    committed_count, client = count_images(notebook), NotebookClient(notebook, timeout=300)
    client.execute(cwd=tmp_path, env=ENVIRONMENT | {"LIT_WM_PRESETS": "smoke"})
    assert count_images(notebook) == committed_count > 0
