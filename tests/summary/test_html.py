"""The notebook view, in a real browser."""

import math
import re

import pytest

import treemod as tm
from tests.summary.models import HOSTILE, Block, Tower, hostile, nested, shape

pytestmark = pytest.mark.slow

X = shape(2, 4)


@pytest.fixture(scope="module")
def html():
    return (
        tm.nn.Sequential(body=Tower([Block(4)]), head=tm.nn.Linear(3))
        .tabulate(X, width=math.inf)
        .to_html()
    )


def visible(page):
    return [
        path.strip() for path in page.locator("tbody tr:visible td:first-child").all_inner_texts()
    ]


def test_blocks_fold_and_unfold(page, html):
    page.set_content(html * 2)  # two outputs of one notebook must not move together
    inside = [f"body.blocks.0{end}" for end in ("", ".dense", ".norm", ".drop")]
    whole = ["*", "body", *inside, "head"]
    assert visible(page) == whole * 2
    body, block = page.locator("summary").nth(1), page.locator("summary").nth(2)
    parameters = page.locator("tbody tr").nth(1).locator("td").nth(5)
    assert not parameters.inner_text().strip()
    block.click()
    assert visible(page) == ["*", "body", inside[0], "head", *whole]
    body.click()
    assert visible(page) == ["*", "body", "head", *whole]
    assert parameters.inner_text().split() == ["28", "112", "B"]  # closed, it counts its subtree
    body.click()
    block.press("Enter")
    assert visible(page) == whole * 2


def test_bars_show_each_share(page, html):
    page.set_content(html)
    shares = page.locator("tbody td:last-child").all_inner_texts()
    assert shares == ["100.0%", "65.1%", "65.1%", "46.5%", "18.6%", "", "34.9%"]  # of 43


def test_hostile_names_stay_text(page):
    page.set_content(hostile().tabulate(X, signature=True, width=math.inf).to_html())
    cells = page.locator("tbody td:nth-child(2)").all_inner_texts()
    assert [cell.split("\n")[-1] for cell in cells[1:7]] == HOSTILE
    assert "<img src=x onerror=alert(1)>.layer" in visible(page)
    assert page.locator("script, img").count() == 0


def test_hostile_names_stay_text_in_a_tightened_table(page):
    page.set_content(hostile().tabulate(X, signature=True).to_html())
    assert all(name in page.inner_text("table") for name in HOSTILE)
    assert visible(page)[-2].split() == ["<img", "src=x", "onerror=alert(1)>"]
    assert page.locator("script, img").count() == 0


@pytest.mark.parametrize("width", [100, math.inf])
def test_with_no_styles_at_all_it_is_still_right(page, width):
    model = tm.nn.Sequential(body=Tower([Block(4)]), head=tm.nn.Linear(3))
    html = model.tabulate(X, width=width).to_html()
    html = re.sub(r'<style>.*</style>| (style|class)="[^"]*"', "", html, flags=re.DOTALL)

    def column(header):
        number = page.locator("th").all_inner_texts().index(header) + 1
        return page.locator(f"tbody td:nth-child({number})")

    page.set_content(html)
    counts = [text.split()[:1] for text in column("Parameter").all_inner_texts()]
    assert counts == [[], [], [], ["20"], ["8"], [], ["15"]]
    assert "%" not in page.inner_text("table")
    assert (
        column("Parameter").last.evaluate("cell => getComputedStyle(cell).textAlign")[-5:]
        == "right"
    )
    indents = [len(text) - len(text.lstrip()) for text in column("path").all_inner_texts()]
    assert indents[0] < indents[1] == indents[-1] < indents[2] < indents[3] == indents[4]
    page.set_content(html.replace(' hidden="hidden"', ""))
    assert column("Parameter").nth(1).inner_text().split() == ["28", "112", "B", "in", "all"]


def test_a_long_table_starts_partly_closed(page):
    page.set_content(nested(70)._repr_html_())
    assert len(visible(page)) == 60


def test_a_narrow_page_scrolls_the_table_alone(page, html):
    page.set_viewport_size({"width": 360, "height": 640})
    page.set_content(html)
    assert page.evaluate("document.documentElement.scrollWidth") == 360


# Paints each piece of text's colour over the page's, and gives the worst WCAG contrast ratio.
CONTRAST = """() => {
  const canvas = document.createElement('canvas').getContext('2d');
  const paper = getComputedStyle(document.body).backgroundColor;
  const luminance = (color, opacity) => {
    for (const [fill, alpha] of [[paper, 1], [color, opacity]]) {
      Object.assign(canvas, {fillStyle: fill, globalAlpha: alpha}).fillRect(0, 0, 1, 1);
    }
    const [r, g, b] = [...canvas.getImageData(0, 0, 1, 1).data].map(
      v => (v /= 255) <= 0.04045 ? v / 12.92 : ((v + 0.055) / 1.055) ** 2.4);
    return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
  };
  return Math.min(...[...document.querySelectorAll('td, span')].map(element => {
    const style = getComputedStyle(element);
    const ratio = luminance(style.color, +style.opacity) / luminance(paper, 1);
    return Math.max(ratio, 1 / ratio);
  }));
}"""


@pytest.mark.parametrize(("ink", "paper"), [("#212121", "#fff"), ("#ccc", "#1f1f1f")])
def test_text_is_legible_in_the_colours_of_the_page(page, html, ink, paper):
    marks = '<p class="treemod"><span class="tm-mark">a</span><span class="tm-alert">b</span></p>'
    page.set_content(f'<body style="color:{ink};background:{paper}">{html}{marks}</body>')
    assert page.evaluate(CONTRAST) >= 4.5
