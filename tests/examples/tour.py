"""Run the tour in a real kernel. `python -m tests.examples.tour` saves its outputs."""

import os
import pathlib
import tempfile

import nbclient
import nbformat

TOUR = pathlib.Path(__file__).parents[2] / "examples" / "tour.ipynb"


def executed():
    notebook = nbformat.read(TOUR, as_version=4)
    client = nbclient.NotebookClient(
        notebook, timeout=600, startup_timeout=300, record_timing=False, coalesce_streams=True
    )
    with tempfile.TemporaryDirectory() as folder:
        env = {name: value for name, value in os.environ.items() if name != "MPLBACKEND"}
        client.execute(cwd=folder, env=env | {"IPYTHONDIR": folder})
    notebook.metadata.language_info = {"name": "python"}
    for cell in notebook.cells:  # warnings are about the machine, not about the tour
        if cell.cell_type == "code":
            cell.outputs = [output for output in cell.outputs if output.get("name") != "stderr"]
    return notebook


if __name__ == "__main__":
    nbformat.write(executed(), TOUR)
