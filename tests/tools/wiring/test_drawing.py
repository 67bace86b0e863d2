"""The flow as text and in a browser. The lanes are read back, as a person would follow them."""

import io
import random
import re

import jax.numpy as jnp
import pytest
from rich.console import Console

import treemod as tm
from tests.tools.wiring.models import MODELS, flow_of, golden_file
from tests.tools.wiring.test_flow import Wired, X, chain, linear

ROW = re.compile(r"(?P<lanes>[●○│─├┤┼┴╰╯╭┆┄> ]*)(?P<label>\S+)")


@pytest.mark.parametrize("name", MODELS)
def test_golden(name):
    text = str(flow_of(name))
    assert text + "\n" == golden_file(name).read_text(encoding="utf-8")
    assert max(map(len, text.splitlines())) <= 100
    assert flow_of(name).unused == (["mixture.norm"] if name == "scanned" else [])


def test_edges_are_those_of_every_block_however_they_fold():
    assert "h.0 \xd712" in str(flow_of("gpt2"))
    assert {("h.7.ln_1", "h.7.attn"), ("h.3.drop", "h.9.ln_2")} <= flow_of("gpt2").edges
    assert {("down.0.out", "up.2.conv"), ("down.2.out", "up.0.conv")} <= flow_of("unet").edges


def tangle(seed):
    """A model whose blocks each read a few earlier ones, and the names that each reads."""
    rng, reads = random.Random(seed), {}
    for name in "abcdeghij":
        reads[name] = set(rng.choices(["input", *reads], k=rng.randint(1, 3)))

    def f(self, x):
        values = {"input": x}
        for name, sources in reads.items():
            values[name] = getattr(self, name)(*(values[source] for source in sorted(sources)))
        return values["j"]

    def block():
        return Wired(lambda s, x, *rest: s.q(s.p(x) + sum(rest)) + x, "pq")

    return Wired(f, **{name: block() for name in reads}), reads | {"output": {"j"}, "input": set()}


@pytest.mark.parametrize("seed", range(4))
def test_the_lanes_of_the_text_lead_to_each_source(seed):
    model, reads = tangle(seed)
    found, lanes = {}, {}
    for row in map(ROW.match, str(tm.flow(model, X, depth=1)).splitlines()[2:-2]):
        marks = dict(enumerate(row["lanes"][::2]))
        found[row["label"]] = {lanes[c] for c in lanes if marks[c] in "●○├┼┤╰┴╯"}
        lanes = {c: lanes[c] for c in lanes if marks[c] in "│├┼┤"}
        dot = next(c for c in marks if marks[c] in "●○")
        if any(row["label"] in sources for sources in reads.values()):
            lanes[dot] = row["label"]
    assert found == reads


class Layers(tm.Module):
    def __init__(self, f, count, block):
        self.f, self.layers = f, [block(at) for at in range(count)]

    def __call__(self, x):
        values = [x]
        for at, layer in enumerate(self.layers):
            values.append(self.f(layer, values, at))
        return values[-1]


def runs(f, block=lambda at: linear(), depth=-1):
    text = str(tm.flow(Layers(f, 5, block), X, depth=depth))
    return re.findall(r"\xd7(\d) .*to layers\.(\d)", text)


def test_only_blocks_that_are_wired_alike_fold():
    assert runs(lambda layer, xs, at: layer(xs[-1])) == [("5", "4")]
    # The third skips the second.
    assert runs(lambda layer, xs, at: layer(xs[-2] if at == 2 else xs[-1])) == [("3", "4")]
    # The last reads the second too, so that one can't be inside a run.
    assert runs(lambda layer, xs, at: layer(xs[-1] + xs[2] if at == 4 else xs[-1])) == [
        ("2", "1"),
        ("2", "3"),
    ]
    # Folded with the first, which reads the input twice, these would seem to read one lane.
    both = lambda at: tm.nn.Lambda(jnp.add)  # noqa: E731
    assert runs(lambda layer, xs, at: layer(xs[-1], xs[0]), both) == [("4", "4")]
    # Side by side, only the last is read.
    assert runs(lambda layer, xs, at: layer(xs[0])) == [("4", "3")]


def test_loose_work_that_differs_behind_one_label_does_not_fold():
    def block(at):
        first = jnp.sin if at < 3 else jnp.cos
        return Wired(lambda s, x: jnp.exp(jnp.tanh(first(s.a(x)) + 1) * 2), "a")

    assert runs(lambda layer, xs, at: layer(xs[-1]), block) == [("3", "2"), ("2", "4")]


def test_many_outputs_side_by_side_fold():
    model = Wired(lambda s, x: [head(x) for head in s.heads], heads=[linear() for _ in range(20)])
    assert "heads.0 to heads.19, side by side" in str(tm.flow(model, X))


@pytest.mark.parametrize("depth", [-1, 1])
def test_blocks_that_differ_inside_do_not_fold_even_when_closed(depth):
    def block(at):
        return Wired(lambda s, x: s.b(y := s.a(x)) + (x if at < 3 else y), "ab")

    assert runs(lambda layer, xs, at: layer(xs[-1]), block, depth) == [("3", "2"), ("2", "4")]


def test_a_dense_model_names_each_rows_sources():
    reads = "input, layers.0.dense to layers.28.dense"
    assert re.search(f"concat #29 .* {reads}\n", str(flow_of("dense30")))
    assert "<svg" not in flow_of("dense30").to_html()


def test_long_names_cost_the_classes_before_the_lanes():
    layer = type("Linear" * 9, (tm.nn.Lambda,), {})(jnp.sin)
    text = str(tm.flow(tm.nn.Sequential(**{"name" * 12: layer}), X))
    assert max(map(len, text.splitlines())) <= 100
    assert f"●  {'name' * 12}  [2,4]" in text


def test_ascii_and_colour(monkeypatch):
    wiring = flow_of("scanned")
    console = Console(file=io.StringIO(), force_terminal=True, width=120, no_color=False)
    console.print(wiring)
    colored = console.file.getvalue()
    assert "\x1b[" in colored
    lines = [line.rstrip() for line in re.sub(r"\x1b\[[\d;]*m", "", colored).splitlines()]
    assert lines == [line.rstrip() for line in str(wiring).splitlines()]
    monkeypatch.setattr("sys.stdout", io.TextIOWrapper(io.BytesIO(), "ascii"))
    assert str(wiring).isascii() and "\\u" not in str(wiring)
    assert ": +-*" in str(wiring)


@pytest.mark.parametrize("width", [30, 60])
def test_a_narrow_terminal(width):
    console = Console(file=io.StringIO(), width=width)
    console.print(flow_of("scanned"), crop=False)
    assert max(map(len, console.file.getvalue().splitlines())) <= width
    assert "never used" in console.file.getvalue()


def test_a_model_with_nothing_to_show():
    wiring = tm.flow(Wired(lambda self: None), ())
    assert wiring.edges == set() and str(wiring) and wiring.to_html()


@pytest.mark.slow
def test_names_stay_text(page):
    name = "<img src=x>&amp;$x$[red]"
    layer = type(name, (tm.nn.Lambda,), {})(lambda batch: batch[name])
    model = tm.nn.Sequential(**{name: layer, "new\nline": linear()})
    wiring = tm.flow(model, tm.Inputs({name: X, "other": X}))
    assert wiring.edges == chain(name, "new\nline")
    page.set_content(wiring.to_html())
    assert page.locator("img, script").count() == 0
    assert page.locator("table").inner_text().count(name) == 3
    assert page.locator("pre").text_content() == str(wiring)
    assert "new\\nline" in str(wiring)


@pytest.mark.slow
def test_without_styles_only_the_text_shows(page):
    page.set_content(flow_of("gpt2").to_html())
    assert page.locator("table").is_visible() and not page.locator("pre").is_visible()
    page.evaluate("document.querySelectorAll('style, svg').forEach(each => each.remove())")
    assert page.locator("body").inner_text().strip("\n") == str(flow_of("gpt2"))


# For each row on show, its name, the ends of its lines, any spare pictures, and its picture's box.
LINES = """rows => rows.map(row => {
  const [svg, ...more] = [...row.querySelectorAll('svg')].filter(svg => svg.checkVisibility());
  const ends = path => [0, path.getTotalLength()].map(at => path.getPointAtLength(at));
  const lines = [...svg.querySelectorAll('path')].map(p => ends(p).map(e => [e.x, e.y]));
  return [row.cells[0].innerText.trim(), lines, more.length, svg.getBoundingClientRect().toJSON()];
})"""


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_the_lanes_of_closed_blocks_lead_to_each_source(page, seed):
    model, reads = tangle(seed)
    page.set_content(tm.flow(model, X).to_html())
    for summary in page.locator("details[open] summary").all()[::-1]:
        summary.click()
    found, lanes, bottom = {}, {}, None
    for name, lines, more, box in page.locator("tbody tr:visible").evaluate_all(LINES):
        assert not more and abs(box["top"] - (bottom or box["top"])) < 1  # the pictures touch
        bottom, height = box["bottom"], box["height"]
        lines = [(round(x), round(start), round(end)) for (x, start), (_, end) in lines]
        assert {x for x, start, _ in lines if start == 0} == lanes.keys()
        found[name] = {lanes[x] for x, start, end in lines if start == 0 and end < height}
        passing = {x: lanes[x] for x, start, end in lines if (start, end) == (0, height)}
        lanes = passing | {x: name for x, start, _ in lines if start == height}
    assert found == reads


@pytest.mark.slow
def test_a_closed_block_says_that_it_hides_something_unused(page):
    page.set_content(flow_of("scanned").to_html())
    assert "partly" not in page.locator("table").inner_text()
    page.locator("summary", has_text="mixture").click()
    assert "partly never used" in page.locator("tr", has_text="Experts").first.inner_text()
