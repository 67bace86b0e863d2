"""The tour notebook, in a real kernel."""

import re

import nbformat
import pytest

from tests.examples.tour import TOUR, executed

pytestmark = pytest.mark.slow

# These cells show computed values, whose last digits depend on the processor and on JAX.
MEASURING = {"define", "nan", "gradients", "train"}
MEASURED = re.compile(r"(-?\d+(?:\.\d+)?(?:e[-+]\d+)?)")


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
        if cell in MEASURING:
            old, new = (MEASURED.split(re.sub("[ ─▁-█]+", " ", text)) for text in (old, new))
            expected = pytest.approx(list(map(float, new[1::2])), rel=0.05, abs=0.011)
            assert list(map(float, old[1::2])) == expected, stale
            old, new = old[::2], new[::2]
        assert old == new, stale


def test_it_is_small():
    assert TOUR.stat().st_size < 100_000


def printed(outputs):
    return "".join(output.text for output in outputs if output.get("name") == "stdout")


def shown(outputs):
    (output,) = outputs
    assert "text/html" in output.data
    return output.data["text/plain"]


def test_the_first_model_does_not_learn(outputs):
    assert printed(outputs["define"]).split()[1:] == ["nan"] * 3


def test_the_unused_branch_is_found(outputs):
    unused = re.findall(r"(\w+) +\w+ +\S+ +never used", shown(outputs["unused"]))
    assert unused == ["pool", "middle", "grow"]
    assert "never used" not in shown(outputs["joined"])


def test_the_nan_and_the_vanishing_gradient_are_found(outputs):
    table = shown(outputs["nan"])
    assert table.endswith("First NaN in the backward pass: made by UnitLength at norm")
    assert "First NaN:" not in table
    norms = dict(re.findall(r"(\w+) +kernel .* (\S+) +\S+$", table, re.MULTILINE))
    assert 1e8 < float(norms["up"]) / float(norms["middle"]) < 1e9


def test_an_assigned_summary_shows_nothing(outputs):
    assert outputs["mend"] == []


def test_the_mended_model_learns(outputs):
    norms = printed(outputs["gradients"]).split()[1::2]
    assert len(norms) == 5 and all(0.01 < float(norm) < 1 for norm in norms)
    assert any("image/png" in output.get("data", {}) for output in outputs["train"])
    assert float(re.findall(r"Held-out loss: ([\d.]+),", printed(outputs["train"]))[0]) < 0.05
