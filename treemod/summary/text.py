"""Draw a table as text, for a terminal or in Markdown."""

import io
import math
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from rich import box
from rich.console import Console, ConsoleOptions
from rich.segment import Segment
from rich.style import Style

from treemod.summary.table import (
    ABOUT,
    ARROW,
    BLOCK,
    DEFAULT_WIDTH,
    GAP,
    STEPS,
    TIMES,
    Cell,
    Line,
    Table,
    Tables,
    column_widths,
    first_fit,
    plain,
    width_of,
    wrap_line,
)

_IN_ASCII = str.maketrans({TIMES: "x", ARROW: "->", ABOUT: "~", BLOCK: "#"})
_IN_ASCII |= str.maketrans(STEPS, "_.:-=+*#")
_IN_ASCII |= str.maketrans("●○│─├┤┼┴╰╯╭┆┄", "*o|-++++\\//:.")  # the lanes of a flow
_STYLES = {
    "": None,
    "indent": None,
    "strong": Style(bold=True),
    "type": Style(color="blue"),
    "shape": Style(color="green"),
    "dim": Style(dim=True),
    "mark": Style(color="magenta"),
    "alert": Style(color="red", bold=True),
}
_BOXED = box.Box("┌─┬┐\n│ ││\n╞═╪╡\n│ ││\n├─┼┤\n╞═╪╡\n│ ││\n└─┴┘\n")
_RULED = box.Box("    \n    \n ── \n" + "    \n" * 5)
_RULED_IN_ASCII = box.Box("    \n    \n -- \n" + "    \n" * 5, ascii=True)

_Paint = Callable[[Line], list[Segment]]  # gives a line to rich, with or without its colours


def to_text(tables: Tables, width: float, options: ConsoleOptions | None = None) -> str:
    """Draw a table for the output that `options` describe, by default any that takes Unicode."""
    console = Console(file=io.StringIO(), legacy_windows=False, force_jupyter=False)
    lines = _draw(tables, width, console, options or console.options, _uncolored)
    return "\n".join("".join([segment.text for segment in line]) for line in lines)


class Colored:
    """A table for rich to print, no wider than its console."""

    def __init__(self, tables: Tables, width: float) -> None:
        self._tables, self._width = tables, width

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[Segment]:
        width = min(self._width, options.max_width)
        for line in _draw(self._tables, width, console, options, _colored):
            yield from (*line, Segment.line())


def stdout_options() -> ConsoleOptions:
    """Ask rich about standard output, and in particular whether it takes Unicode."""
    return Console().options


def encodable(text: str, options: ConsoleOptions) -> str:
    """Rewrite text for an output that is not UTF-8.

    Our symbols become ASCII, and any other character that the output lacks is escaped.
    """
    if not options.ascii_only:
        return text
    encoded = text.translate(_IN_ASCII).encode(options.encoding, "backslashreplace")
    return encoded.decode(options.encoding)


def _uncolored(line: Line) -> list[Segment]:
    return [Segment(plain(line))]


def _colored(line: Line) -> list[Segment]:
    return [Segment(text, _STYLES[style]) for text, style in line]


def _draw(
    tables: Tables, width: float, console: Console, options: ConsoleOptions, paint: _Paint
) -> Iterator[list[Segment]]:
    """Draw the heading, the first form of the table that fits, and the caption."""

    def prose(lines: Cell) -> Iterator[list[Segment]]:
        for line in lines:
            yield from map(
                paint, wrap_line(line, DEFAULT_WIDTH if width == math.inf else int(width))
            )

    table, _, fits = first_fit((_for_output(table, options) for table in tables()), width)
    yield from prose(table.heading)
    if fits:
        yield from _draw_columns(table, console, options, paint)
    else:
        table = _for_output(next(tables()), options)
        yield from map(paint, _draw_lists(table, int(width)))
    yield from prose(table.caption)


def _for_output(table: Table, options: ConsoleOptions) -> Table:
    """Make a table encodable. That changes its widths, so it comes before fitting."""

    def rewritten(lines: Cell, _column: int = 0) -> Cell:
        return tuple(tuple((encodable(t, options), style) for t, style in line) for line in lines)

    if not options.ascii_only:
        return table
    heading, caption = rewritten(table.heading), rewritten(table.caption)
    return table.map_cells(rewritten)._replace(heading=heading, caption=caption)


class _RichCell(NamedTuple):
    """Lines that are already wrapped. Rich's `Text` would wrap them again, which is slow."""

    lines: Cell
    width: int
    paint: _Paint

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[Segment]:
        for line in self.lines:
            if options.justify == "right":
                line = ((" " * (self.width - width_of(plain(line))), ""), *line)
            yield from (*self.paint(line), Segment.line())


def _draw_columns(
    table: Table, console: Console, options: ConsoleOptions, paint: _Paint
) -> Iterator[list[Segment]]:
    import rich.table

    widths = column_widths(table)
    ruled = _RULED_IN_ASCII if options.ascii_only else _RULED
    drawn = rich.table.Table(
        box=_BOXED if table.boxed else ruled,
        show_edge=table.boxed,
        show_lines=table.boxed,
        show_footer=table.footer is not None,
        padding=(0, 1) if table.boxed else 0,
        header_style=None,
        footer_style=None,
        border_style="dim",
    )
    footers = table.footer or [()] * len(widths)
    for at, (header, footer, width) in enumerate(zip(table.header, footers, widths, strict=True)):
        spare = 0 if table.boxed or at == len(widths) - 1 else GAP - 1  # the box adds one more
        justify = "left" if at < table.text_columns else "right"
        ends = _RichCell(header, width, paint), _RichCell(footer, width, paint)
        drawn.add_column(*ends, width=width + spare, justify=justify)
    for row in table.rows:
        drawn.add_row(*(_RichCell(*pair, paint) for pair in zip(row, widths, strict=True)))
    room = options.update(width=sum(widths) + 3 * len(widths) + 1, height=None)
    for line in Segment.split_lines(console.render(drawn, room)):
        while line and not line[-1].text.strip():
            line.pop()
        yield line
    if not table.boxed:
        length = sum(widths) + GAP * (len(widths) - 1)
        yield paint(((ruled.head_row_horizontal * length, "dim"),))


def _draw_lists(table: Table, width: int) -> Iterator[Line]:
    """Draw each row as a short list, for when there is no room for columns side by side."""
    for row in table.all_rows()[1:]:
        yield from wrap_line(_join(row[0] + row[1], "  "), width)
        for at in range(2, len(row)):
            label = (f"  {plain(table.header[at][0])}: ", "dim")
            lines = row[at] if at < table.text_columns else [_join(row[at], ", ")]
            for line in filter(None, lines):
                yield from wrap_line((label, *line), width, "  ")
        yield ()


def _join(lines: Cell, separator: str) -> Line:
    return tuple(span for line in lines for span in ((separator, "dim"), *line))[1:]


# Markdown, as GitHub reads it.


# An underscore within a word and the brackets of a shape mean nothing, so they stay readable.
_SPECIAL = re.compile(r"(\[[\d, ]*\](?![(\[]))|[\\`*|\[\]<>&$~]|(?<![^\W_])_|_(?![^\W_])")
_ENTITIES = {"<": "&lt;", ">": "&gt;", "&": "&amp;", "$": "&#36;", "~": "&#126;"}


def to_markdown(table: Table) -> str:
    rows = [list(map(_markdown_cell, row)) for row in table.all_rows()]
    widths = [max(3, *map(width_of, column)) for column in zip(*rows, strict=True)]
    left = table.text_columns
    rows.insert(1, ["-" * (w - 1) + (":" if at >= left else "-") for at, w in enumerate(widths)])
    lines = []
    for row in rows:
        gaps = [" " * (width - width_of(text)) for text, width in zip(row, widths, strict=True)]
        cells = (text + gaps[at] if at < left else gaps[at] + text for at, text in enumerate(row))
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join([*lines, "", *(f"- {_markdown_line(line)}" for line in table.caption), ""])


def _markdown_cell(cell: Cell) -> str:
    return "<br>".join(map(_markdown_line, cell))


def _markdown_line(line: Line) -> str:
    return _escape(plain(line))


def _escape(text: str) -> str:
    return _SPECIAL.sub(lambda found: found[1] or _ENTITIES.get(found[0], f"\\{found[0]}"), text)
