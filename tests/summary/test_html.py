"""The notebook view, in a real browser."""

import os
import shutil

import pytest

import treemod as tm
from tests.summary.models import HOSTILE, Block, Tower, hostile, nested, shape

X = shape(2, 4)
QUIET = ["--disable-gpu", "--disable-background-networking", "--disable-component-update"]


@pytest.fixture(scope="module")
def page():
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    if path is None:
        reason = "Chromium is not on PATH, so the HTML was not opened in a browser"
        (pytest.fail if os.environ.get("TREEMOD_REQUIRE_BROWSER") else pytest.skip)(reason)
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, args=QUIET)
        yield browser.new_page()
        browser.close()


@pytest.fixture(scope="module")
def html():
    return tm.nn.Sequential(body=Tower([Block(4)]), head=tm.nn.Linear(3)).tabulate(X).to_html()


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
    page.set_content(hostile().tabulate(X, signature=True).to_html())
    cells = page.locator("tbody td:nth-child(2)").all_inner_texts()
    assert [cell.split("\n")[-1] for cell in cells[1:7]] == HOSTILE
    assert "<img src=x onerror=alert(1)>.layer" in visible(page)
    assert page.locator("script, img").count() == 0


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
