"""A table as text, drawn by rich."""

import io
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from rich import box
from rich.console import Console, ConsoleOptions
from rich.segment import Segment
from rich.style import Style

from treemod.summary.encoding import encodable
from treemod.summary.fitting import GAP, column_widths, first_fit, width_of, wrapped
from treemod.summary.steps import DEFAULT_WIDTH
from treemod.summary.table import Cell, Line, Table, Tables, plain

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

_Paint = Callable[[Line], list[Segment]]


def to_text(tables: Tables, width: float, options: ConsoleOptions | None = None) -> str:
    """For the output that `options` describe; by default, for any that takes Unicode."""
    console = Console(file=io.StringIO(), legacy_windows=False, force_jupyter=False)
    lines = _lines(tables, width, console, options or console.options, _uncolored)
    return "\n".join("".join([segment.text for segment in line]) for line in lines)


class Colored:
    """A table for rich to print, no wider than its console."""

    def __init__(self, tables: Tables, width: float) -> None:
        self._tables, self._width = tables, width

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[Segment]:
        width = min(self._width, options.max_width)
        for line in _lines(self._tables, width, console, options, _colored):
            yield from (*line, Segment.line())


def _uncolored(line: Line) -> list[Segment]:
    return [Segment(plain(line))]


def _colored(line: Line) -> list[Segment]:
    return [Segment(text, _STYLES[style]) for text, style in line]


def _lines(
    tables: Tables, width: float, console: Console, options: ConsoleOptions, paint: _Paint
) -> Iterator[list[Segment]]:
    def prose(lines: Cell) -> Iterator[list[Segment]]:
        for line in lines:
            yield from map(paint, wrapped(line, DEFAULT_WIDTH if width == math.inf else int(width)))

    table, _, fits = first_fit((_for_output(table, options) for table in tables()), width)
    yield from prose(table.heading)
    if fits:
        yield from _drawn(table, console, options, paint)
    else:
        table = _for_output(next(tables()), options)
        yield from map(paint, _listed(table, int(width)))
    yield from prose(table.caption)


def _for_output(table: Table, options: ConsoleOptions) -> Table:
    def rewritten(lines: Cell, _column: int = 0) -> Cell:
        return tuple(tuple((encodable(t, options), style) for t, style in line) for line in lines)

    if not options.ascii_only:
        return table
    heading, caption = rewritten(table.heading), rewritten(table.caption)
    return table.map_cells(rewritten)._replace(heading=heading, caption=caption)


class _Cell(NamedTuple):
    """Lines that are already wrapped. Rich's `Text` would wrap them again, which is slow."""

    lines: Cell
    width: int
    paint: _Paint

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[Segment]:
        for line in self.lines:
            if options.justify == "right":
                line = ((" " * (self.width - width_of(plain(line))), ""), *line)
            yield from (*self.paint(line), Segment.line())


def _drawn(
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
        ends = _Cell(header, width, paint), _Cell(footer, width, paint)
        drawn.add_column(*ends, width=width + spare, justify=justify)
    for row in table.rows:
        drawn.add_row(*(_Cell(*pair, paint) for pair in zip(row, widths, strict=True)))
    room = options.update(width=sum(widths) + 3 * len(widths) + 1, height=None)
    for line in Segment.split_lines(console.render(drawn, room)):
        while line and not line[-1].text.strip():
            line.pop()
        yield line
    if not table.boxed:
        length = sum(widths) + GAP * (len(widths) - 1)
        yield paint(((ruled.head_row_horizontal * length, "dim"),))


def _listed(table: Table, width: int) -> Iterator[Line]:
    """Each row as a short list, where there is no room for columns side by side."""
    for row in table.all_rows()[1:]:
        yield from wrapped(_joined(row[0] + row[1], "  "), width)
        for at in range(2, len(row)):
            label = (f"  {plain(table.header[at][0])}: ", "dim")
            lines = row[at] if at < table.text_columns else [_joined(row[at], ", ")]
            for line in filter(None, lines):
                yield from wrapped((label, *line), width, "  ")
        yield ()


def _joined(lines: Cell, separator: str) -> Line:
    return tuple(span for line in lines for span in ((separator, "dim"), *line))[1:]
