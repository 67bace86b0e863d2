"""A plan as text, and in a browser."""

import contextlib
import io
import re

import pytest
import rich.console

import treemod as tm
from tests.summary.models import HOSTILE, hostile, shape
from tests.tools.planning.models import ADAM, Block, linear, tower
from treemod import nn

X = shape(4096, 64)


@pytest.fixture(scope="module")
def plan():
    return tm.plan(tower(), X, ADAM, memory="100MB")


def words_by_name(plan):
    return {line.split()[0]: line.split()[1:] for line in str(plan).splitlines() if line.strip()}


@pytest.mark.parametrize(
    ("memory", "ending"),
    [
        (None, ""),
        ("1GB", " of 1.0 GB: fits"),
        (4e7, " of 40.0 MB: may not fit"),
        (9e6, " of 9.0 MB: does not fit"),
    ],
)
def test_it_leads_with_the_answer(memory, ending):
    plan = tm.plan(tower(), X, ADAM, memory=memory)
    assert repr(plan).splitlines()[0] == f"Peak ≈ {plan.peak / 1e6:.1f} MB{ending}"


def test_folded_blocks_are_summed_and_only_estimates_are_marked(plan):
    """Six blocks of two 64 x 256 matrices, each saving 4096 x (64 + 256) floats."""
    assert (
        " ".join(words_by_name(plan)["0"])
        == "\xd76 Block 786.4 kB 786.4 kB 1.6 MB ≈ 31.5 MB 1.6 G 3.1 G"
    )
    parts = str(plan).partition("≈ marks")[0].splitlines()[5:-1]
    marked = {line.split()[0] for line in parts if "≈" in line}
    assert {"activations", "temporaries"} <= marked <= {"activations", "temporaries", "gradients"}


def test_runs_within_runs_are_summed():
    model = nn.Sequential(*(nn.Sequential(*(linear(64) for _ in range(3))) for _ in range(2)))
    assert "\xd73 Linear 98.3 kB 201 M" in " ".join(str(tm.plan(model, X)).split())


def test_only_the_largest_layers_are_listed():
    model = nn.Sequential(*(linear(100 + number) for number in range(30)))
    text = str(tm.plan(model, shape(2, 99)))
    assert re.findall(r"^  (\d+) ", text, re.MULTILINE) == list(map(str, range(15, 30)))
    assert "`.rows` has 15 smaller ones" in text


@pytest.mark.parametrize("length", [1, 12, 30, 120])
def test_it_fits_100_columns(length):
    model = nn.Sequential(**{"a" * length: nn.Sequential(**{"b" * length: nn.Remat(Block())})})
    text = str(tm.plan(model, X, ADAM, memory="1GB"))
    assert max(map(len, text.splitlines())) <= 100
    assert "recomputed 134 M" in text
    assert length > 30 or "b" * length in text


def test_it_prints_in_ascii_and_in_colour(plan):
    with contextlib.redirect_stdout(io.TextIOWrapper(io.BytesIO(), encoding="ascii")) as out:
        print(plan, plan.advice())
    out.seek(0)
    text = out.read()
    assert text.startswith("Peak ~ ") and "####" in text and "saves ~ " in text
    console = rich.console.Console(file=io.StringIO(), width=100, force_terminal=True, record=True)
    console.print(plan)
    assert "\x1b[" in console.file.getvalue()
    assert console.export_text().split() == str(plan).split()


@pytest.mark.parametrize("memory", [1e8, 1e7])
@pytest.mark.slow
def test_the_bar_is_to_scale(page, memory):
    plan = tm.plan(tower(), X, ADAM, memory=memory)
    page.set_content(plan._repr_html_())
    limit = page.locator(".tm-limit").bounding_box()["width"]
    boxes = [block.bounding_box() for block in page.locator(".tm-track span").all()]
    assert sum(box["width"] for box in boxes) == pytest.approx(limit * plan.peak / memory, abs=2)
    assert boxes[0]["width"] == pytest.approx(limit * plan.weights / memory, abs=1)
    hatched = page.locator(".tm-track .tm-estimated").all()
    assert hatched and all("about" in block.get_attribute("title") for block in hatched)


def test_each_part_stands_out_from_a_light_page_and_a_dark_one(plan):
    def luminance(colour):
        channels = (channel / 255 for channel in bytes.fromhex(colour))
        red, green, blue = (((channel + 0.055) / 1.055) ** 2.4 for channel in channels)
        return 0.2126 * red + 0.7152 * green + 0.0722 * blue + 0.05

    colours = set(re.findall(r"background-color:#(\w{6})", plan.to_html()))
    assert len(colours) == 6
    assert all(luminance("111111") * 3 <= luminance(each) <= 1.05 / 3 for each in colours)


@pytest.mark.slow
def test_names_stay_text(page):
    plan = tm.plan(hostile(), shape(2, 4), ADAM, memory="1GB")
    page.set_content(plan.to_html())
    assert page.locator("script, img, a").count() == 0
    assert HOSTILE[0] in page.inner_text("body")
