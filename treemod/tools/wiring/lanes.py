"""Give each row's output a lane that runs to its last reader, and draw lanes as text or as SVG."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from treemod.summary.table import Line
from treemod.tools.wiring.rows import NEVER_USED, FlowRow
from treemod.tools.wiring.tracing import FlowPart

PITCH, HEIGHT = 14, 22  # in pixels, between lanes and between rows
_RADIUS, _BEND = 4, 7  # those of a dot, and of a lane's turn
COLORS = 6
_MOST_LANES = 12  # more can't be followed by eye
_TEXT_COLORS = "type", "mark", "shape"


class Stretch(NamedTuple):
    """What the lanes do within one row. Lanes that go back up a loop have negative columns."""

    above: dict[int, int]  # by column, the row whose output the lane carries as it comes in
    below: dict[int, int]  # the same as it goes out
    read: frozenset[int] = frozenset()  # the columns that the row reads
    dot: int | None = None  # the row's own column; None for the heading of an open block


class Lanes:
    """The lanes of some rows, laid out as `git log --graph` does."""

    def __init__(self, rows: Sequence[FlowRow]) -> None:
        self.rows = rows
        last: dict[int, int] = {}  # for each row, its last reader further down
        back: dict[int, list[int]] = {}  # for each row, the later rows whose first reader it is
        for at, row in enumerate(rows):
            last |= {source: at for source in row.sources if source < at}
            back[at] = [source for source in row.sources if source > at]
        self.stretches: list[Stretch] = []
        above: dict[int, int] = {}
        for at, row in enumerate(rows):
            if row.part is FlowPart.BLOCK:
                self.stretches.append(Stretch(above, above))
                continue
            read = frozenset(c for c, source in above.items() if c >= 0 and source in row.sources)
            below = {c: s for c, s in above.items() if (last[s] > at if c >= 0 else s > at)}
            ended = read - below.keys()
            dot = min(ended) if ended else next(c for c in itertools.count() if c not in above)
            if at in last:
                below[dot] = at
            for source in back[at]:
                free = (c for c in itertools.count(-1, -1) if c not in above and c not in below)
                below[next(free)] = source
            self.stretches.append(Stretch(above, below, read, dot))
            above = below
            if len(below) > _MOST_LANES:
                break
        used = [c for each in self.stretches for c in (*each.below, each.dot or 0)]
        self.columns = range(min(used, default=0), max(used, default=0) + 1)
        self.are_legible = len(self.columns) <= _MOST_LANES  # if not, they are left unfinished

    def closed(self, start: int) -> Stretch:
        """The lanes of the block at `start`, as if it were one row."""
        span = range(start, start + self.rows[start].size)
        above, below = self.stretches[start].above, self.stretches[span[-1]].below
        sources = {source for at in span for source in self.rows[at].sources}
        read = frozenset(c for c, source in above.items() if c >= 0 and source in sources)
        made = [c for c, source in below.items() if c >= 0 and source in span]
        dot = min(made or read - below.keys() or [self.stretches[span[-1]].dot or 0])
        return Stretch(above, below, read, dot)

    def text(self, at: int) -> Line:
        """One row's lanes, with two characters for each. A lane that is only crossed stays `│`."""
        above, below, read, dot = self.stretches[at]
        reach = [*read, dot] if dot is not None else [0]
        left, right = min(reach), max(reach)
        turns = [c for c in above.keys() ^ below.keys() if c < 0]
        spans = []
        for c in self.columns:
            style = _TEXT_COLORS[c % len(_TEXT_COLORS)] if c >= 0 else "dim"
            across = "─" if left <= c < right else " "
            own = _TEXT_COLORS[(right if c >= (dot or 0) else dot or 0) % len(_TEXT_COLORS)]
            if turns and min(turns) <= c < left:
                across, own = "┄", "dim"
            if c + 1 == dot and below.keys() & turns:
                across = ">"
            if c == dot:
                mark = "●" if self.rows[at].path else "○"
                style = "alert" if self.rows[at].warning == NEVER_USED else style
            elif c in read:
                mark = ("├┼┤" if c in below else "╰┴╯")[(c > left) + (c == right)]
            elif c in turns:
                mark = "╭" if c in below else "╰"
            elif c in above:
                mark = "│" if c >= 0 else "┆"
            else:
                mark, style = across, own
            spans += (mark, style), (across, own)
        return tuple(spans[:-1])

    def svg(self, at: int, stretch: Stretch, classes: str = "") -> str:
        """One row's lanes, as a picture with no text in it."""
        above, below, read, dot = stretch
        middle, shapes = HEIGHT // 2, []

        def x_of(column: int) -> int:
            return (column - self.columns.start) * PITCH + PITCH // 2

        def draw(path: str, column: int, more: str = "") -> None:
            color = "tm-back" if column < 0 else f"tm-c{column % COLORS}"
            shapes.append(f'<path class="{color}{more}" d="{path}"/>')

        def turn(column: int, edge: int, color: int) -> None:
            """Draw from the top or the bottom of a column to the rim of the dot."""
            x, end, up = x_of(column), x_of(dot or 0), 1 if edge else -1
            side = (end > x) - (end < x)
            bend = f"{middle + up * _BEND}Q{x} {middle} {x + side * _BEND} {middle}"
            rest = f"{bend}H{end - side * _RADIUS}" if side else middle + up * _RADIUS
            draw(f"M{x} {edge}V{rest}", color)

        passing = {c for c in above if below.get(c) == above[c]}
        if dot is not None:
            for c in sorted(read, key=lambda c: -abs(c - dot)):
                turn(c, 0, dot if c in passing else c)
            for c in (c for c in above if c < 0 and c not in passing):
                turn(c, 0, c)
            for c in below.keys() - passing:
                turn(c, HEIGHT, c)
                if c < 0:
                    draw(f"M{x_of(dot) - 9} {middle - 3}l3 3l-3 3", c, " tm-tip")
        for c in sorted(passing):
            draw(f"M{x_of(c)} 0V{HEIGHT}", c)
        if dot is not None:
            row = self.rows[at]
            color = "tm-dead" if row.warning == NEVER_USED else f"tm-c{dot % COLORS}"
            size, corner = (10, 2.5) if row.part is FlowPart.BLOCK else (2 * _RADIUS, _RADIUS)
            solid = " tm-solid" if row.path or row.part is FlowPart.BLOCK else ""
            place = f'x="{x_of(dot) - size // 2}" y="{middle - size // 2}" rx="{corner}"'
            shapes.append(f'<rect class="{color}{solid}" {place} width="{size}" height="{size}"/>')
        size = f'width="{len(self.columns) * PITCH}" height="{HEIGHT}"'
        return f'<svg class="tm-lanes {classes}" {size} aria-hidden="true">{"".join(shapes)}</svg>'
