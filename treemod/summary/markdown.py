"""A table as GitHub-flavoured Markdown."""

import re

from treemod.summary.fitting import width_of
from treemod.summary.table import Cell, Line, Table, plain

# An underscore within a word and the brackets of a shape mean nothing, so they stay readable.
_SPECIAL = re.compile(r"(\[[\d, ]*\](?![(\[]))|[\\`*|\[\]<>&$~]|(?<![^\W_])_|_(?![^\W_])")
_ENTITIES = {"<": "&lt;", ">": "&gt;", "&": "&amp;", "$": "&#36;", "~": "&#126;"}


def to_markdown(table: Table) -> str:
    rows = [list(map(_cell, row)) for row in table.all_rows()]
    widths = [max(3, *map(width_of, column)) for column in zip(*rows, strict=True)]
    left = table.text_columns
    rows.insert(1, ["-" * (w - 1) + (":" if at >= left else "-") for at, w in enumerate(widths)])
    lines = []
    for row in rows:
        gaps = [" " * (width - width_of(text)) for text, width in zip(row, widths, strict=True)]
        cells = (text + gaps[at] if at < left else gaps[at] + text for at, text in enumerate(row))
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join([*lines, "", *(f"- {_text(line)}" for line in table.caption), ""])


def _cell(cell: Cell) -> str:
    return "<br>".join(map(_text, cell))


def _text(line: Line) -> str:
    return _escaped(plain(line))


def _escaped(text: str) -> str:
    return _SPECIAL.sub(lambda found: found[1] or _ENTITIES.get(found[0], f"\\{found[0]}"), text)
