"""Lay a table out in lines of styled text, without cutting a name or a number."""

import functools
import re
from collections.abc import Iterator
from typing import Any

from treemod.summary.table import Cell, Line, Span, Table

_ROOMY = 64  # with no width to keep to, longer lines of a cell are wrapped all the same

# Where a line may break, in order of preference. Shapes and numbers never do.
_WHOLE = r"[\[(][\d, ]*[\])]|\d[\d,]*(?:\.\d+)? [kMGTP]?B\b|(?<![\w.])\d+\.\d+(?![\w.])"
_AT_DOTS = re.compile(rf"(?:{_WHOLE}|[^ .])+\.* *|\.+ *| +")
_AT_PARTS = re.compile(rf"(?:{_WHOLE})[^\w \[]* *|[^ ._\[(]+[._(]* *|. *")
_UNBREAKABLE = re.compile(r"[\d\s,.\[\](){}e+-]*")

_RICH_STYLES = {
    "": "",
    "strong": "bold",
    "type": "blue",
    "shape": "green",
    "dim": "dim",
    "mark": "magenta",
    "alert": "bold red",
}


def width_of(text: str) -> int:
    """In the cells of a terminal."""
    return len(text) if text.isascii() else _wide_width(text)


@functools.lru_cache(maxsize=1024)
def _wide_width(text: str) -> int:
    from rich.cells import cell_len

    return cell_len(text)


def plain(line: Line) -> str:
    return "".join([text for text, _ in line])


def to_text(table: Table, width: int | None) -> str:
    return "\n".join(map(plain, lines_of(table, width)))


class Colored:
    """A table for rich to print, at the console's width."""

    def __init__(self, table: Table, width: int | None) -> None:
        self._table, self._width = table, width

    def __rich_console__(self, console: Any, options: Any) -> Iterator[Any]:
        from rich.segment import Segment

        styles = {name: console.get_style(style or "none") for name, style in _RICH_STYLES.items()}
        width = min(self._width or options.max_width, options.max_width)
        for line in lines_of(self._table, width):
            yield from (Segment(text, styles[style]) for text, style in line)
            yield Segment.line()


def lines_of(table: Table, width: int | None) -> list[Line]:
    header = tuple((((name, "strong"),),) for name in table.headers)
    rows = [header, *table.rows, *([table.footer] if table.footer else [])]
    widths = _column_widths([set(column) for column in zip(*rows, strict=True)], width)
    if widths is not None:
        lines = _boxed(table, rows, widths)
    else:
        assert width is not None
        lines = _stacked(table, rows[1:], width)
    return lines + [part for line in table.caption for part in _wrapped(line, width or 100)]


def _column_widths(columns: list[set[Cell]], width: int | None) -> list[int] | None:
    """None if the columns cannot fit side by side."""
    texts = [{plain(line) for cell in column for line in cell} for column in columns]
    natural = [max(map(width_of, column)) for column in texts]
    room = None if width is None else width - 3 * len(columns) - 1
    if max(natural) <= _ROOMY and (room is None or sum(natural) <= room):
        return natural
    for breaks in (_AT_DOTS, _AT_PARTS):
        least = [
            max(width_of(word.rstrip()) for text in column for word in breaks.findall(text))
            for column in texts
        ]
        widths = [max(low, min(high, _ROOMY)) for low, high in zip(least, natural, strict=True)]
        if room is None:
            return widths
        if sum(least) <= room:
            for _ in range(sum(widths) - room):
                widths[max(range(len(widths)), key=lambda at: widths[at] - least[at])] -= 1
            return widths
    return None


def _wrapped(line: Line, width: int) -> list[Line]:
    text = plain(line)
    if width_of(text) <= width:
        return [line]
    lines, start, end = [], 0, 0
    for word in _words(text, width):
        if end > start and width_of((text[start:end] + word).rstrip()) > width:
            lines.append(_slice(line, start, start + len(text[start:end].rstrip())))
            start = end
        end += len(word)
    return [*lines, _slice(line, start, len(text.rstrip()))]


def _words(text: str, width: int) -> Iterator[str]:
    for word in _AT_DOTS.findall(text):
        for part in [word] if width_of(word.rstrip()) <= width else _AT_PARTS.findall(word):
            whole = width_of(part.rstrip()) <= width or _UNBREAKABLE.fullmatch(part)
            yield from [part] if whole or re.fullmatch(_WHOLE, part.rstrip()) else part


def _slice(line: Line, start: int, end: int) -> Line:
    spans: list[Span] = []
    for text, style in line:
        if piece := text[max(start, 0) : max(end, 0)]:
            spans.append((piece, style))
        start, end = start - len(text), end - len(text)
    return tuple(spans)


def _boxed(table: Table, rows: list[tuple[Cell, ...]], widths: list[int]) -> list[Line]:
    def rule(left: str, bar: str, cross: str, right: str) -> Line:
        return ((left + cross.join(bar * (width + 2) for width in widths) + right, "dim"),)

    @functools.cache
    def padded(cell: Cell, column: int) -> list[Line]:
        """A cell's lines, each with the border to its right."""
        width, lines = widths[column], []
        border = (" │" if column == len(widths) - 1 else " │ ", "dim")
        for line in [part for whole in cell or ((),) for part in _wrapped(whole, width)]:
            gap = (" " * (width - width_of(plain(line))), "")
            lines.append(
                (*line, gap, border) if column < table.text_columns else (gap, *line, border)
            )
        return lines

    light, heavy = rule("├", "─", "┼", "┤"), rule("╞", "═", "╪", "╡")
    blanks = [padded((), column)[0] for column in range(len(widths))]
    lines = [rule("┌", "─", "┬", "┐")]
    for number, row in enumerate(rows):
        if number:
            lines.append(heavy if number == 1 or row is table.footer else light)
        cells = list(map(padded, row, range(len(row))))
        for at in range(max(map(len, cells))):
            line: Line = (("│ ", "dim"),)
            for cell, blank in zip(cells, blanks, strict=True):
                line += cell[at] if at < len(cell) else blank
            lines.append(line)
    return [*lines, rule("└", "─", "┴", "┘")]


def _stacked(table: Table, rows: list[tuple[Cell, ...]], width: int) -> list[Line]:
    """Each row as a short list, for a table with more columns than there is room for."""
    margin = max(map(width_of, table.headers)) + 4
    margin = margin if width >= 2 * margin else 0
    rule: Line = (("─" * width, "dim"),)
    lines: list[Line] = [rule]
    for row in rows:
        lines += _wrapped(_joined((*row[0], *row[1]), "  "), width)
        for column in range(2, len(row)):
            cell = row[column]
            if cell and column >= table.text_columns:
                cell = (_joined(cell, ", "),)
            label = f"  {table.headers[column]}"
            if cell and not margin:
                lines += _wrapped(((label.strip(), "dim"),), width)
            for part in (p for line in cell if line for p in _wrapped(line, width - margin)):
                gap = " " * (margin - width_of(label))
                lines.append(((label + gap, "dim"), *part) if margin else part)
                label = ""
        lines.append(rule)
    return lines


def _joined(lines: Cell, separator: str) -> Line:
    return tuple(span for line in lines for span in ((separator, "dim"), *line))[1:]
