"""The tour notebook, in a real kernel."""

import pathlib
import re

import nbclient
import nbformat
import pytest

TOUR = pathlib.Path(__file__).parents[2] / "examples" / "tour.ipynb"


@pytest.fixture(scope="module")
def outputs(tmp_path_factory):
    """The outputs of each code cell, by its id."""
    notebook = nbformat.read(TOUR, as_version=4)
    folder = str(tmp_path_factory.mktemp("tour"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JUPYTER_PLATFORM_DIRS", "1")
        patch.setenv("IPYTHONDIR", folder)
        patch.delenv("MPLBACKEND", raising=False)
        nbclient.NotebookClient(notebook, timeout=600, startup_timeout=300).execute(cwd=folder)
    return {cell.id: cell.outputs for cell in notebook.cells if cell.cell_type == "code"}


def printed(outputs):
    return "".join(output.text for output in outputs if output.get("name") == "stdout")


@pytest.mark.parametrize("cell", ["define", "bare", "nan"])
def test_a_summary_or_a_model_shows_exactly_one_table(outputs, cell):
    (output,) = outputs[cell]
    assert output.data["text/html"].count("<table") == 1
    assert "13,514" in output.data["text/html"]  # 3 * (64 * 64 + 3 * 64) + 64 * 10 + 10


def test_an_assigned_summary_shows_nothing(outputs):
    assert outputs["assign"] == []


def test_the_broken_shape_and_the_nan_are_located(outputs):
    assert "Linear at 'head' expected 32 input features, but got 64" in printed(outputs["break"])
    assert "The table so far" in printed(outputs["break"])
    assert "First NaN: made by BatchNorm at blocks.1.norm" in outputs["nan"][0].data["text/html"]


def test_a_class_can_be_redefined(outputs):
    assert "Dropout(rate=0.2" in printed(outputs["redefine"])
    assert "The earlier model has 13514 parameters" in printed(outputs["redefine"])


def test_it_trains_and_plots(outputs):
    assert any("image/png" in output.get("data", {}) for output in outputs["train"])
    assert float(re.findall(r"accuracy: ([\d.]+)%", printed(outputs["capture"]))[0]) > 88
