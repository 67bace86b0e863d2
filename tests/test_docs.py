"""The `python` blocks of each page run in order, and print what its `text` blocks show."""

import pathlib
import re
import sys
import types

import jax
import pytest

ROOT = pathlib.Path(__file__).parents[1]
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.glob("*.md"))]
FIRST, SEQUEL = DOCS / "index.md", DOCS / "training.md"  # the second goes on from the first
LONG = {"decoding.md", "layers.md", "stacks.md", "summaries.md"}
COLUMNS = 100  # what docs/wide.css makes room for


def blocks(page, language):
    text = page.read_text(encoding="utf-8")
    return list(re.finditer(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE))


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, marks=[pytest.mark.slow] if page.name in LONG else [])
        for page in PAGES
        if blocks(page, "python") and page != SEQUEL
    ],
    ids=lambda page: page.name,
)
def test_the_examples_run(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    module = types.ModuleType(f"page_{page.stem}")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    for part in [FIRST, SEQUEL] if page == FIRST else [page]:
        with jax.numpy_rank_promotion("allow"):  # as it is for readers
            for block in blocks(part, "python"):
                in_place = "\n" * block.string.count("\n", 0, block.start(1)) + block[1]
                exec(compile(in_place, str(part), "exec"), vars(module))
        printed = capsys.readouterr().out
        if part.name != "architecture.md":  # its text blocks are diagrams
            assert [shown[1] for shown in blocks(part, "text") if shown[1] not in printed] == []


def test_no_code_block_is_too_wide_for_the_site():
    too_wide = [
        f"{page.name}: {line}"
        for page in DOCS.glob("*.md")
        for block in blocks(page, r"\w*")
        for line in block[1].splitlines()
        if len(line) > COLUMNS
    ]
    assert too_wide == []
