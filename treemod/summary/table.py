"""A table of styled text, and how it is fitted to a width.

A table is rows of cells, a cell is some lines, and a line is some spans. `text.py` and `html.py`
draw it.
"""

import bisect
import collections
import functools
import re
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from rich.cells import cell_len

DEFAULT_WIDTH = 100
WIDEST_COLUMN = 64  # a longer line of a cell is wrapped, however much room there is
GAP = 2  # between the columns of a table that is not boxed

# The symbols that tables use. `text.py` has an ASCII form for each.
ABOUT = "\N{ALMOST EQUAL TO}"
ARROW = "\N{RIGHTWARDS ARROW}"
BLOCK = "\N{FULL BLOCK}"
STEPS = "▁▂▃▄▅▆▇█"  # the bars of a histogram
TIMES = "\N{MULTIPLICATION SIGN}"


# A span is some text and its style: "", "strong", "type", "shape", "dim", "mark" or "alert";
# or "indent", for spaces that must be kept.
Span = tuple[str, str]
Line = tuple[Span, ...]
Cell = tuple[Line, ...]


class Table(NamedTuple):
    header: tuple[Cell, ...]
    text_columns: int  # this many columns are aligned left; the rest hold numbers
    rows: list[tuple[Cell, ...]]
    footer: tuple[Cell, ...] | None = None
    heading: tuple[Line, ...] = ()  # the lines above the table
    caption: tuple[Line, ...] = ()  # the lines below it
    boxed: bool = False  # with a line around every cell
    wrap: int = WIDEST_COLUMN  # how narrow a column of text may be made by wrapping it

    def all_rows(self) -> list[tuple[Cell, ...]]:
        return [self.header, *self.rows, *([self.footer] if self.footer else [])]

    def map_cells(self, f: Callable[[Cell, int], Cell]) -> "Table":
        """Return the table with `f(cell, column)` in place of each cell."""
        header, *rows = (tuple(map(f, row, range(len(row)))) for row in self.all_rows())
        footer = rows.pop() if self.footer else None
        return self._replace(header=header, rows=rows, footer=footer)


# Gives the forms of one table, from the widest to the narrowest. The first that fits is drawn.
Tables = Callable[[], Iterator[Table]]


def cell(text: str, style: str = "") -> Cell:
    """Make a cell of one line, in one style."""
    return (((text, style),),)


def plain(line: Line) -> str:
    """Return a line's text without its styles."""
    return "".join([text for text, _ in line])


def bytes_text(count: int) -> str:
    """Write a size as `96 B`, `4.9 kB` or `27.0 GB`."""
    if count < 1000:
        return f"{count} B"
    size, prefix = _scaled(count)
    return f"{size:,.1f} {prefix}B"


def rounded(count: int) -> str:
    """Write a count as `96`, `1.9 G` or `654 M`."""
    if count < 1000:
        return str(count)
    size, prefix = _scaled(count, limit=999.5)
    return f"{size:,.{1 if size < 99.95 else 0}f} {prefix}"


def _scaled(count: int, limit: float = 999.95) -> tuple[float, str]:
    size, prefixes = count / 1000, "kMGTPE"
    while size >= limit and len(prefixes) > 1:
        size, prefixes = size / 1000, prefixes[1:]
    return size, prefixes[0]


# Fitting: share a width out among the columns, and wrap the cells between words.


_SHAPE = r"(?<=[\w>])\[[\d, ]{,60}\]|[\[(][\d,]{,60}(?: \d+,?){,3}[\])]"  # or a short tuple
_NUMBER = r"\d{1,20}(?:,\d{3}){,8}(?:\.\d{1,20})?(?: [kMGTPE]?B\b| calls\b)?"
_SHAPE_OR_NUMBER = f"{_SHAPE}|{_NUMBER}"
# A word also takes in the arrow before an output, and the count after a path.
_WORDS = re.compile(rf" *(?:{_SHAPE_OR_NUMBER}|(?:→|->) | [\xd7x]\d+$|[^ ])+ *")
# Where a word breaks if it is longer than a whole line: after a dot, or else between characters.
_DOTTED = re.compile(r"(?:\d\.\d|[^.])+\.*|\.+")
_CHARACTERS = re.compile(rf"(?:{_SHAPE_OR_NUMBER}|.) *")
_BROKEN = 24  # the width to which a quoted string, or a word too long to be a name, may be broken
_HANG = "  "  # the indent of the later lines of a wrapped cell


class Fit(NamedTuple):
    table: Table
    position: int  # which of the table's forms this is
    fits: bool


def first_fit(tables: Iterable[Table], width: float) -> Fit:
    """Wrap each form of a table in turn, and return the first that fits, or else the last."""
    fit = None
    for position, table in enumerate(tables):
        table, fits = _fit(table, width)
        fit = Fit(table, position, fits)
        if fits:
            break
    assert fit is not None
    return fit


def _fit(table: Table, width: float) -> tuple[Table, bool]:
    """Wrap a table as little as `width` needs, and say whether it then fits.

    The column in which the fewest lines would have to wrap is narrowed first. No column gets
    narrower than the first line of its header.
    """
    count, hang = len(table.header), "" if table.boxed else _HANG
    room = width - (3 * count + 1 if table.boxed else GAP * (count - 1))
    least, widths, lengths = [], [], []
    for number, column in enumerate(zip(*table.all_rows(), strict=True)):
        texts = collections.Counter(plain(line) for cell in column for line in cell)
        lengths.append(sorted(map(width_of, texts.elements())))
        word = whole = lengths[-1][-1]
        if number < table.text_columns and whole > table.wrap:
            word = max(width_of(plain(column[0][0])), *(_narrowest(text, hang) for text in texts))
        least.append(max(word, min(whole, table.wrap)))
        widths.append(max(word, min(whole, WIDEST_COLUMN)))

    def lines_to_wrap(column: int) -> int:
        return len(lengths[column]) - bisect.bisect_left(lengths[column], widths[column])

    while sum(widths) > max(room, sum(least)):
        widths[min((at for at in range(count) if widths[at] > least[at]), key=lines_to_wrap)] -= 1

    @functools.cache
    def wrap_cell(cell: Cell, column: int) -> Cell:
        return tuple(part for line in cell for part in wrap_line(line, widths[column], hang))

    if widths != [each[-1] for each in lengths]:
        table = table.map_cells(wrap_cell)
        widths = column_widths(table)
    return table, sum(widths) <= room


def width_of(text: str) -> int:
    """Count the terminal columns that some text takes. A wide character takes two."""
    return len(text) if text.isascii() else cell_len(text)


def column_widths(table: Table) -> list[int]:
    columns = zip(*table.all_rows(), strict=True)
    return [max(width_of(plain(line)) for cell in set(each) for line in cell) for each in columns]


def _narrowest(text: str, hang: str) -> int:
    """Find the least width to which a line wraps with its names, shapes and numbers whole."""
    widest, indent = 0, 0
    for word in _WORDS.findall(text):
        width = width_of(word.rstrip())
        may_break = width > WIDEST_COLUMN or "'" in word or '"' in word
        widest = max(widest, indent + (min(width, _BROKEN) if may_break else width))
        indent = len(_indent(text) + hang)
    return widest


def _indent(text: str) -> str:
    return text[: len(text) - len(text.lstrip(" "))]


def wrap_line(line: Line, width: int, hang: str = "") -> list[Line]:
    """Break a line into several, and indent the later ones by `hang`.

    Shapes and numbers stay whole.
    """
    text = plain(line)
    if width_of(text) <= width:
        return [line]
    indent = _indent(text) + hang
    lines: list[Line] = []
    start = end = 0

    def add_line() -> None:
        margin: Line = ((indent, "indent"),) if lines and indent else ()
        lines.append(margin + _slice(line, start, start + len(text[start:end].rstrip())))

    for piece in _pieces(text, width, width - len(indent)):
        longer = (indent if lines else "") + text[start:end] + piece.rstrip()
        if text[start:end].strip() and width_of(longer) > width:
            add_line()
            start = end
        end += len(piece)
    add_line()
    return lines


def _pieces(text: str, first_room: int, later_room: int) -> Iterator[str]:
    """Split text at each place where a line may break."""
    for number, word in enumerate(_WORDS.findall(text)):
        if width_of(word.rstrip()) <= (later_room if number else first_room):
            yield word
            continue
        for part in _DOTTED.findall(word):
            fits = width_of(part.rstrip()) <= later_room
            yield from [part] if fits else _CHARACTERS.findall(part)


def _slice(line: Line, start: int, end: int) -> Line:
    """Take a range of a line's characters, with their styles."""
    spans: list[Span] = []
    for text, style in line:
        if piece := text[max(start, 0) : max(end, 0)]:
            spans.append((piece, style))
        start, end = start - len(text), end - len(text)
    return tuple(spans)
