"""Text, colour and Markdown: aligned, whole, and never taken for markup."""

import contextlib
import html
import io
import math
import os
import re
import subprocess
import sys

import numpy as np
import pytest
import rich.cells
import rich.console
from markdown_it import MarkdownIt

import treemod as tm
from tests.summary.models import HOSTILE, Tower, cells_of, hostile, linear, shape
from treemod.summary.table import bytes_text, rounded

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


def test_names_stay_text_and_aligned():
    named = hostile().tabulate(X, width=math.inf)
    assert [row["module"][1] for row in cells_of(named)[1:7]] == HOSTILE
    assert len(widths(named.splitlines()[:-3])) == 1


def test_names_stay_text_and_aligned_in_a_tightened_table(named):
    lines = named.splitlines()
    start = lines[0].index("module")
    assert [line[start:].split("  ")[0] for line in lines[4:15:2]] == HOSTILE
    assert widths(line for line in lines if line.endswith(" 80 B")) == widths(lines[:2])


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
    summary = model.tabulate(X, width=math.inf)
    assert "\x1b" not in summary + repr(model)
    assert cells_of(summary)[1]["path"] == ["a\\nb"]


@pytest.mark.parametrize(
    ("count", "text"),
    [(0, "0 B"), (999, "999 B"), (1000, "1.0 kB"), (999_960, "1.0 MB"), (4 * 10**12, "4.0 TB")],
)
def test_sizes(count, text):
    assert bytes_text(count) == text


@pytest.mark.parametrize(
    ("count", "text"),
    [(999, "999"), (1000, "1.0 k"), (99_960, "100 k"), (999_600, "1.0 M"), (3 * 10**19, "30.0 E")],
)
def test_rounded_counts(count, text):
    assert rounded(count) == text


def written(encoding, *values):
    output = io.TextIOWrapper(io.BytesIO(), encoding)
    with contextlib.redirect_stdout(output):
        print(*values, sep="\n")
    output.seek(0)
    return output.read()


@pytest.mark.parametrize("encoding", ["cp1252", "ascii", "cp932"])
@pytest.mark.parametrize("width", [20, 60, 100, math.inf])
@pytest.mark.slow
def test_printing_where_the_output_is_not_utf8(encoding, width):
    model = Tower([linear(), linear(), tm.nn.Scan(linear(), 2), linear(4, 2)]).init(0)
    summary = model.tabulate(np.ones((2, 4)), flops=True, stats=True, width=width)
    text = written(encoding, summary)
    assert text.isascii()
    assert "x2" in text
    assert max(widths(text.splitlines())) <= width
    assert "2 x Linear" in written(encoding, model)
    assert written(encoding, [summary, model]).startswith(f"[{text.rstrip()}, Tower(")
    console = rich.console.Console(file=io.TextIOWrapper(io.BytesIO(), encoding), width=300)
    console.print(summary)
    console.file.seek(0)
    assert console.file.read() == text
    assert written("utf-8", summary) == summary + "\n"


def test_only_what_cannot_be_written_is_escaped():
    model = tm.nn.Sequential(linear(name="caf\xe9 \u5c42"))
    *table, _, _, _ = written("cp1252", model.tabulate()).splitlines()
    assert "| caf\xe9 \\u5c42 " in table[6]
    assert len(widths(table)) == 1
    assert "name='caf\\xe9 \\u5c42'" in written("ascii", model)


SCRIPT = """
import jax, treemod as tm

class Odd(tm.Module):
    options: object
    def __call__(self, x, hook):
        return x

model = Odd((frozenset("abcdef"), object(), lambda: 0))
print(model.tabulate((jax.ShapeDtypeStruct((2,), "float32"), object()), signature=True), model)
"""


@pytest.mark.slow
def test_another_process_pipes_the_same_plain_text(capsys):
    exec(SCRIPT, {})
    here = capsys.readouterr().out
    settings = {"PYTHONHASHSEED": "1", "COLUMNS": "40", "FORCE_COLOR": "1"}
    command = [sys.executable, "-Xutf8", "-c", SCRIPT]
    assert subprocess.check_output(command, env=os.environ | settings, encoding="utf-8") == here
    assert "{'a', 'b', 'c'" in here
    assert "\x1b" not in here
