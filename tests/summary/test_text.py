"""Text, colour and Markdown: aligned, whole, and never taken for markup."""

import html
import io
import os
import re
import subprocess
import sys

import pytest
import rich.cells
import rich.console
from markdown_it import MarkdownIt

import treemod as tm
from tests.summary.models import HOSTILE, cells_of, hostile, linear, shape
from treemod.summary.table import bytes_text

X = shape(2, 4)


def printed(summary, **options):
    console = rich.console.Console(file=io.StringIO(), force_jupyter=False, **options)
    console.print(summary)
    return console.file.getvalue()


def widths(lines):
    return set(map(rich.cells.cell_len, lines))


@pytest.fixture(scope="module")
def named():
    return hostile().tabulate(X)


def test_names_stay_text_and_aligned(named):
    assert [row["module"][1] for row in cells_of(named)[1:7]] == HOSTILE
    assert len(widths(named.splitlines()[:-3])) == 1


def test_rich_prints_the_same_text_in_colour(named):
    assert printed(named, width=200) == named + "\n"
    colored = printed(named, width=200, force_terminal=True, color_system="standard")
    assert "\x1b[34mLinear" in colored
    assert re.sub(r"\x1b\[[\d;]*m", "", colored) == named + "\n"
    assert max(widths(printed(named, width=90).splitlines())) <= 90


def test_markdown_renders_names_as_typed(named):
    markdown = named.to_markdown()
    assert len(widths(line for line in markdown.splitlines() if line.startswith("|"))) == 1
    page = MarkdownIt("commonmark").enable("table").render(markdown)
    rows = [re.findall(r"<td[^>]*>(.*)</td>", row) for row in page.split("<tr>")[2:]]
    assert [html.unescape(row[1].partition("<br>")[2]) for row in rows[1:7]] == HOSTILE
    assert rows[0][0] == "*"
    tags = {"table", "thead", "tbody", "tr", "th", "td", "br", "ul", "li"}
    assert set(re.findall(r"<(\w+)", page)) == tags


def test_control_characters_are_spelt_out():
    model = tm.nn.Sequential(**{"a\nb": linear(name="\x1b[31mred")})
    summary = model.tabulate(X)
    assert "\x1b" not in summary + repr(model)
    assert cells_of(summary)[1]["path"] == ["a\\nb"]


@pytest.mark.parametrize("width", [24, 40, 80, 100, 120])
def test_a_narrow_table_wraps_and_cuts_nothing(width):
    names = ["a_rather_long_encoder_name", "multi_head_attention_block", "output_projection_layer"]
    model = linear(12288, 49152)
    for name in reversed(names):
        model = tm.nn.Sequential(**{name: model})
    summary = model.tabulate(shape(32, 2048, 12288), width=width)
    assert max(widths(summary.splitlines())) <= width
    for whole in ["[12288, 49152]", "[32, 2048, 49152]", "604,028,928", "2.4 GB"]:
        assert whole in summary
    if summary.startswith("┌"):
        assert "".join(cells_of(summary)[3]["path"]) == ".".join(names)
    else:
        assert ".".join(names) in "".join(summary.splitlines())


def test_at_any_width_numbers_and_shapes_are_whole():
    summary = linear(12288, 49152).tabulate(width=1)
    assert {"[12288, 49152]", "604,028,928"} <= {line.strip(",") for line in summary.splitlines()}


@pytest.mark.parametrize(
    ("count", "text"),
    [(0, "0 B"), (999, "999 B"), (1000, "1.0 kB"), (999_960, "1.0 MB"), (4 * 10**12, "4.0 TB")],
)
def test_sizes(count, text):
    assert bytes_text(count) == text


SCRIPT = """
import jax, treemod as tm

class Odd(tm.Module):
    options: object
    def __call__(self, x, hook):
        return x

model = Odd((frozenset("abcdef"), object(), lambda: 0))
print(model.tabulate((jax.ShapeDtypeStruct((2,), "float32"), object()), signature=True), model)
"""


def test_another_process_pipes_the_same_plain_text(capsys):
    exec(SCRIPT, {})
    here = capsys.readouterr().out
    settings = {"PYTHONHASHSEED": "1", "COLUMNS": "40", "FORCE_COLOR": "1"}
    command = [sys.executable, "-Xutf8", "-c", SCRIPT]
    assert subprocess.check_output(command, env=os.environ | settings, encoding="utf-8") == here
    assert "{'a', 'b', 'c'" in here
    assert "\x1b" not in here
