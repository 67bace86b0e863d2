"""An executed notebook in real JupyterLab, on a laptop's screen.

Run with `--basetemp FOLDER`, and without `-n`, to get screenshots.
"""

import importlib.util
import os
import pathlib

import nbclient
import nbformat
import pytest

from tests.summary import jupyterlab
from tests.summary.real_models import MODELS, summary_of
from tests.tools.wiring.models import flow_of

ROOT = pathlib.Path(__file__).parents[2]
CELLS = {
    "imports": "from tests.summary.real_models import MODELS, summary_of",
    **{f"print {name}": f"print(summary_of({name!r}, flops=True))" for name in MODELS},
    **{name: f"summary_of({name!r}, flops=True)" for name in MODELS},
    "plan": "import optax, treemod as tm; model, x = MODELS['gpt2']\n"
    "tm.plan(model(), x.update(shape=(8, 1024)), optax.adamw(1e-3), memory='40GB')",
    "flow": "from tests.tools.wiring import models\n"
    "tm.flow(models.UNet(), models.MODELS['unet'][1], depth=1)",
    "flow scanned": "models.flow_of('scanned')",
    "flow names": "from tests.summary.models import hostile; import jax, jax.numpy as jnp\n"
    "x = jax.random.normal(jax.random.key(0), (64, 4)); tm.flow(hostile(), x)",
    "values": "root = tm.nn.Lambda(lambda x: jnp.where(x > 0, jnp.sqrt(x), 0))\n"
    "body = tm.nn.Sequential(dense=tm.nn.Linear(64), drop=tm.nn.Dropout(0.1))\n"
    "model = tm.nn.Sequential(body=body, root=root, head=tm.nn.MLP([64, 8])).init(0, x)\n"
    "model.tabulate(x, stats=True, loss=lambda model, x: model(x).var())",
    "metric": "tm.metrics.Accuracy().update(jnp.eye(4), jnp.array([0, 1, 2, 0]))",
    "traceback": "model(x)",
    **{f"bare {name}": f"MODELS[{name!r}][0]()" for name in MODELS},
}
PICTURED = ["print gpt2", "resnet50", "gpt2", "bare cnn", "plan"]
PICTURED += ["flow", "flow scanned", "values", "metric"]  # the traceback is below the metric


@pytest.fixture(scope="module")
def address_of(tmp_path_factory, request):
    if importlib.util.find_spec("jupyterlab") is None:
        reason = "JupyterLab is not installed (the `lab` extra), so no notebook was opened in it"
        (pytest.fail if os.environ.get("TREEMOD_REQUIRE_JUPYTERLAB") else pytest.skip)(reason)
    request.getfixturevalue("browser")  # with none, skip before the slow part
    home, folder = tmp_path_factory.mktemp("jupyter"), tmp_path_factory.mktemp("notebooks")
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, CELLS.values())))
    notebook.metadata.kernelspec = {"name": "python3", "display_name": "Python 3"}
    notebook.cells[list(CELLS).index("traceback")].metadata.tags = ["raises-exception"]
    client = nbclient.NotebookClient(notebook, timeout=600, startup_timeout=300)
    client.execute(cwd=str(ROOT), env=jupyterlab.environment(home))
    for name in ("trusted", "untrusted"):
        notebook.metadata.title = name  # trust goes by content
        nbformat.write(notebook, folder / f"{name}.ipynb")
    jupyterlab.trust(home, folder / "trusted.ipynb")
    with jupyterlab.serving(home, folder) as address_of:
        yield address_of


@pytest.fixture(
    scope="module",
    params=[(trust, theme) for trust in ("trusted", "untrusted") for theme in ("light", "dark")],
    ids="-".join,
)
def lab(request, address_of, browser, tmp_path_factory):
    """Whether the notebook is trusted, and each cell's output by name."""
    trust, theme = request.param
    screen = {"viewport": {"width": 1366, "height": 768}, "device_scale_factor": 2}
    with browser.new_page(color_scheme=theme, **screen) as page:
        page.set_default_timeout(120_000)
        page.goto(address_of(f"{trust}.ipynb"))
        cells = page.locator(".jp-Notebook .jp-CodeCell")
        outputs = {
            name: cells.nth(at).locator(".jp-OutputArea-output") for at, name in enumerate(CELLS)
        }
        outputs["bare llama2_7b"].locator("table").wait_for()
        page.locator(f"[data-jp-theme-name='JupyterLab {theme.title()}'] #main").wait_for()
        page.locator("#jupyterlab-splash").wait_for(state="detached")
        assert page.locator("#filebrowser").is_visible()  # it takes a fifth of the screen
        assert (outputs["cnn"].locator("style").count() > 0) == (trust == "trusted")
        pictures = tmp_path_factory.mktemp(f"{trust}-{theme}", numbered=False)
        is_kept = request.config.option.basetemp and "PYTEST_XDIST_WORKER" not in os.environ
        for name in PICTURED if is_kept else []:
            outputs[name].evaluate("output => output.scrollIntoView()")
            page.screenshot(path=pictures / f"{name}.png")
        yield trust == "trusted", outputs


def test_printed_lines_do_not_wrap(lab):
    _, outputs = lab
    for name in MODELS:
        text = outputs[f"print {name}"].locator("pre")
        assert text.inner_text().strip() == summary_of(name, True)
        heights = text.evaluate(
            """text => {
              const wrapped = text.offsetHeight;
              text.style.whiteSpace = 'pre';
              return [wrapped, text.offsetHeight, text.scrollWidth - text.clientWidth];
            }"""
        )
        assert heights == [heights[0], heights[0], 0], name


def test_counts_and_flops_show_without_scrolling(lab):
    _, outputs = lab
    for name in [*MODELS, *(f"bare {name}" for name in MODELS)]:
        output, table = outputs[name].bounding_box(), outputs[name].locator("table").bounding_box()
        assert table["x"] + table["width"] <= output["x"] + output["width"] <= 1366, name
    for name in MODELS:
        headers = outputs[name].locator("th:visible").all_inner_texts()
        assert {"Parameter", "FLOPs"} <= set(headers)


def counted(output):
    """The sum of the parameter counts that can be seen."""
    column = output.locator("th").all_inner_texts().index("Parameter") + 1
    total = 0
    for text in output.locator(f"tbody td:nth-child({column}):visible").all_inner_texts():
        times, _, count = text.strip().partition("\n")[0].replace(",", "").rpartition(" \xd7 ")
        total += int(times or 1) * int(count or 0)
    return total


def test_each_weight_is_seen_to_count_once(lab):
    _, outputs = lab
    for name in MODELS:
        assert counted(outputs[name]) == summary_of(name, True).total_parameters


# Where the text of each cell in a column starts and ends, leaving out any indentation.
EDGES = """cells => cells.filter(cell => cell.innerText.trim()).map(cell => {
  const walker = document.createTreeWalker(cell, NodeFilter.SHOW_TEXT);
  const boxes = [];
  while (walker.nextNode()) {
    const range = document.createRange();
    range.selectNode(walker.currentNode);
    range.setStart(walker.currentNode, Math.max(0, walker.currentNode.data.search(/\\S/)));
    if (walker.currentNode.data.trim()) boxes.push(...range.getClientRects());
  }
  return [boxes[0].left, Math.max(...boxes.map(box => box.right))].map(Math.round);
})"""


def test_the_hierarchy_and_the_alignment_hold(lab):
    _, outputs = lab

    def edges(column):
        return outputs["gpt2"].locator(f"tbody td:nth-child({column})").evaluate_all(EDGES)

    root, embed, _, _, block, norm, attention, query, *_ = (left for left, _ in edges(1))
    assert root < embed == block < norm == attention < query
    assert len({left for left, _ in edges(2)}) == 1
    assert len({right for _, right in edges(5)}) == 1


def test_a_block_closes_only_where_its_total_can_take_its_place(lab):
    is_trusted, outputs = lab
    output = outputs["gpt2"]
    rows, block = output.locator("tbody tr:visible"), output.locator("summary").nth(1)
    assert rows.count() == 18
    block.click()
    assert rows.count() == (6 if is_trusted else 18)
    assert counted(output) == 124_439_808
    block.click()


def test_a_plan_shows_its_bar_and_all_its_columns(lab):
    _, outputs = lab
    output = outputs["plan"]
    blocks = output.locator("span[title][style*='22px']").all()
    widths = [block.bounding_box()["width"] for block in blocks]
    limit = output.get_by_text("limit 40.0 GB").bounding_box()["width"]
    assert widths[0] / limit == pytest.approx(0.498 / 40, rel=0.1)
    assert all(block.bounding_box()["height"] == 22 for block in blocks)
    colours = {block.evaluate("b => getComputedStyle(b).backgroundColor") for block in blocks}
    assert len(colours) == len(blocks) >= 5
    box, table = output.bounding_box(), output.locator("table").last.bounding_box()
    assert table["x"] + table["width"] <= box["x"] + box["width"]


def assert_within(output, inner):
    outer, box = output.bounding_box(), inner.bounding_box()
    assert box["x"] + box["width"] <= outer["x"] + outer["width"]


def test_a_flow_is_drawn_if_it_is_trusted_and_else_is_text(lab):
    is_trusted, outputs = lab
    output = outputs["flow scanned"]
    table, text = output.locator("table"), output.locator("pre")
    assert (table.is_visible(), text.is_visible()) == (is_trusted, not is_trusted)
    assert output.inner_text().count("never used") == 2
    assert_within(output, table if is_trusted else text)
    if not is_trusted:
        assert text.inner_text().strip("\n") == str(flow_of("scanned"))
        return
    rows, lanes = output.locator("tbody tr:visible"), output.locator("svg:visible")
    assert rows.count() == lanes.count() == 30
    edges = [(box["y"], box["height"]) for box in (each.bounding_box() for each in lanes.all())]
    tops, bottoms = [y for y, _ in edges[1:]], [y + height for y, height in edges[:-1]]
    assert tops == pytest.approx(bottoms, abs=0.5)  # the lanes have no gaps
    output.locator("summary").first.click()
    assert rows.count() == lanes.count() == 17
    output.locator("summary").first.click()


def test_a_name_in_a_flow_stays_text(lab):
    output = lab[1]["flow names"]
    assert "<img src=x onerror=alert(1)>" in output.inner_text()
    assert output.locator("img, script").count() == 0


def test_values_show_without_scrolling_and_a_closed_block_shows_its_own(lab):
    is_trusted, outputs = lab
    output = outputs["values"]
    for table in output.locator("table").all():
        assert_within(output, table)
    leaves = output.locator("table").last
    assert {"histogram", "gradient", "ratio"} <= set(leaves.locator("th").all_inner_texts())
    assert "First NaN in the backward pass: made by Lambda at root" in output.inner_text()
    head = leaves.locator("tr", has=leaves.page.locator("summary", has_text="head"))
    assert head.inner_text().split() == ["head"]
    head.locator("summary").click()
    assert ("█" in head.inner_text()) == is_trusted
    head.locator("summary").click()


def test_a_metric_shows_its_result(lab):
    assert "compute()=0.75" in lab[1]["metric"].inner_text()


def test_a_traceback_fits_on_the_screen_and_ends_with_the_fix(lab):
    output = lab[1]["traceback"]
    text = output.inner_text()
    assert text.count("File ") == 1 and output.bounding_box()["height"] < 400
    assert "model.apply(x)" in text.strip().splitlines()[-2]
