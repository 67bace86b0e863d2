"""A table of styled text, which text, Markdown and HTML then each draw."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

# A span is some text and its style: "", "strong", "type", "shape", "dim", "mark" or "alert";
# or "indent", for spaces that must be kept.
Span = tuple[str, str]
Line = tuple[Span, ...]
Cell = tuple[Line, ...]

ROOMY = 64  # a longer line of a cell is wrapped, however much room there is


class Table(NamedTuple):
    header: tuple[Cell, ...]
    text_columns: int  # those after them hold numbers
    rows: list[tuple[Cell, ...]]
    footer: tuple[Cell, ...] | None
    caption: tuple[Line, ...]
    boxed: bool  # with a line around every cell
    wrap: int  # how narrow a column of text may be made by wrapping it
    heading: tuple[Line, ...] = ()

    def all_rows(self) -> list[tuple[Cell, ...]]:
        return [self.header, *self.rows, *([self.footer] if self.footer else [])]

    def map_cells(self, f: Callable[[Cell, int], Cell]) -> "Table":
        """With `f(cell, column)` in place of each cell."""
        header, *rows = (tuple(map(f, row, range(len(row)))) for row in self.all_rows())
        footer = rows.pop() if self.footer else None
        return self._replace(header=header, rows=rows, footer=footer)


# Gives the forms of one table, from the roomiest to the tightest.
Tables = Callable[[], Iterator[Table]]


def cell(text: str, style: str = "") -> Cell:
    return (((text, style),),)


def plain(line: Line) -> str:
    return "".join([text for text, _ in line])


def bytes_text(count: int) -> str:
    """`96 B`, `4.9 kB`, `27.0 GB`."""
    if count < 1000:
        return f"{count} B"
    size, prefix = _scaled(count)
    return f"{size:,.1f} {prefix}B"


def rounded(count: int) -> str:
    """`96`, `1.9 G`, `654 M`."""
    if count < 1000:
        return str(count)
    size, prefix = _scaled(count, limit=999.5)
    return f"{size:,.{1 if size < 99.95 else 0}f} {prefix}"


def _scaled(count: int, limit: float = 999.95) -> tuple[float, str]:
    size, prefixes = count / 1000, "kMGTPE"
    while size >= limit and len(prefixes) > 1:
        size, prefixes = size / 1000, prefixes[1:]
    return size, prefixes[0]
