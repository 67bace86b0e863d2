"""The tour notebook, in a real kernel."""

import re

import nbformat
import pytest

from tests.examples.tour import TOUR, executed

pytestmark = pytest.mark.slow

# These cells show computed values, whose last digits depend on the processor and on JAX.
TOLERANCE = {"nan": {"rel": 0.01, "abs": 1e-3}, "capture": {"abs": 3}}
MEASURED = re.compile(r"(-?\d+\.\d+(?:e[-+]\d+)?|\d+(?=%))")


def outputs_of(notebook):
    return {cell.id: cell.outputs for cell in notebook.cells if cell.cell_type == "code"}


@pytest.fixture(scope="module")
def outputs():
    """The outputs of each code cell, by its id."""
    return outputs_of(executed())


def text_of(outputs):
    """All that is shown, with only the presence of a picture."""
    parts = []
    for output in outputs:
        data = output.get("data", {output.get("name"): output.get("text")})
        parts += [kind if kind == "image/png" else text for kind, text in sorted(data.items())]
    return "\n".join(parts)


def test_the_saved_outputs_are_current(outputs):
    saved = outputs_of(nbformat.read(TOUR, as_version=4))
    for cell, fresh in outputs.items():
        stale = f"Cell {cell!r} is stale. Run `python -m tests.examples.tour`."
        old, new = text_of(saved[cell]), text_of(fresh)
        if cell in TOLERANCE:
            old, new = (MEASURED.split(re.sub("[ ─]+", " ", text)) for text in (old, new))
            expected = pytest.approx(list(map(float, new[1::2])), **TOLERANCE[cell])
            assert list(map(float, old[1::2])) == expected, stale
            old, new = old[::2], new[::2]
        assert old == new, stale


def test_it_is_small():
    assert TOUR.stat().st_size < 100_000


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


def test_the_plan_does_not_fit_until_it_is_advised(outputs):
    assert "of 24.0 GB: does not fit" in outputs["plan"][0].data["text/plain"]
    assert ": fits.\n" in outputs["advice"][0].data["text/plain"]
