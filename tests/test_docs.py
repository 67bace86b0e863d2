"""The `python` blocks of each page run in order, as one program."""

import pathlib
import re
import sys
import types

import jax
import pytest

ROOT = pathlib.Path(__file__).parents[1]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
LONG = "decoding", "planning", "recipes"
PAGES = [
    pytest.param(page, id=page.name, marks=[pytest.mark.slow] if page.stem in LONG else [])
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
    if BLOCK.search(page.read_text(encoding="utf-8"))
]


def run(page, monkeypatch):
    module = types.ModuleType(f"page_{page.stem}")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    text = page.read_text(encoding="utf-8")
    with jax.numpy_rank_promotion("allow"):  # as it is for readers
        for block in BLOCK.finditer(text):
            in_place = "\n" * text.count("\n", 0, block.start(1)) + block[1]
            exec(compile(in_place, str(page), "exec"), vars(module))


@pytest.mark.parametrize("page", PAGES)
def test_the_examples_run(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    run(page, monkeypatch)
    if page.name in ("README.md", "summaries.md", "planning.md"):
        printed = capsys.readouterr().out
        tables = re.findall(r"```text\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)
        assert tables
        assert [table for table in tables if table not in printed] == []
