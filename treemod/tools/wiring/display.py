"""Show the rows of a flow as a table, with lanes or else with the names of each row's sources."""

import collections
import re
from collections.abc import Iterator, Sequence

from treemod.core.wording import printable
from treemod.summary.html import TreeRow, line_html, tree_page
from treemod.summary.table import (
    DEFAULT_WIDTH,
    TIMES,
    Cell,
    Line,
    Table,
    cell,
    first_fit,
)
from treemod.summary.text import to_text
from treemod.summary.values import dtypes_in, with_arrays_as
from treemod.tools.wiring.folding import folded
from treemod.tools.wiring.lanes import HEIGHT, PITCH, Lanes
from treemod.tools.wiring.rows import NEVER_USED, FlowRow
from treemod.tools.wiring.tracing import FlowPart

_MOST_LANES = 12  # more can't be followed by eye
_LONGEST_OUTPUT = 40

_HUES = "#3d8bfd", "#f08c1a", "#12a77c", "#b569e0", "#1cb0c9", "#c9a50e"
_FLOW = ".tm-flow.tm-flow.tm-flow.tm-flow"  # more specific than the rules for every table
_STYLE = f"""
.tm-flow>pre{{display:none!important}}
.tm-flow>div{{display:block!important}}
{_FLOW} tbody td{{padding-block:0;height:{HEIGHT}px;line-height:{HEIGHT}px;border:0}}
{_FLOW} :is(th,td):first-child{{position:relative;padding-left:calc(var(--lanes) + 3ch)}}
{_FLOW} .tm-toggle::before{{top:.25em}}
{_FLOW} .tm-all::before{{content:none}}
{_FLOW} .tm-lanes{{position:absolute;left:4px;top:0;margin:0;max-width:none;height:{HEIGHT}px;
fill:none;stroke-width:1.75;stroke-linecap:round;overflow:visible}}
.tm-flow svg.tm-all{{display:none}}
.tm-lanes *{{stroke:var(--hue)}}
.tm-lanes .tm-solid{{fill:var(--hue)}}
.tm-lanes .tm-back{{--hue:color-mix(in srgb,currentColor 60%,transparent);stroke-width:1.25;
stroke-dasharray:2 3.5}}
.tm-lanes .tm-tip{{stroke-dasharray:none}}
.tm-lanes .tm-dead{{--hue:#f03e3e}}
""" + "".join(f".tm-lanes .tm-c{number}{{--hue:{hue}}}" for number, hue in enumerate(_HUES))


class FlowTables:
    """The forms in which the rows of a flow can be shown."""

    def __init__(self, rows: Sequence[FlowRow]) -> None:
        self.rows = folded(rows)
        self.lanes = Lanes(self.rows)
        self.has_lanes = len(self.lanes.columns) <= _MOST_LANES
        dtypes = collections.Counter(each for row in self.rows for each in dtypes_in(row.output))
        del dtypes[""]
        self.dtype = max(dtypes, key=dtypes.__getitem__, default="")  # the one that goes unsaid

    def tables(self) -> Iterator[Table]:
        if self.has_lanes:
            table = self._table([row.label for row in self.rows])
            lanes = [cell(""), *((self.lanes.text(at),) for at in range(len(self.rows)))]
            rows = [(first, *cells) for first, cells in zip(lanes, table.all_rows(), strict=True)]
            yield _holding(table, rows)
            yield _holding(table, [row[:2] + row[3:] for row in rows])  # without the classes
        yield self._with_sources()

    def _table(self, labels: list[str], indent: int = 2) -> Table:
        header = [cell(name, "strong") for name in ("path", "module", "output", "")]
        rows = []
        for row, label in zip(self.rows, labels, strict=True):
            style = "strong" if row.part is FlowPart.BLOCK else "" if row.path else "dim"
            name: Line = (" " * indent * row.depth, "indent"), (label, style)
            times: Line = ((f" {TIMES}{row.times}", "mark"),) if row.times != 1 else ()
            output = cell(self._output(row), "shape" if row.part is FlowPart.MODULE else "dim")
            gap = "  " if row.warning and row.note else ""
            notes = tuple(s for s in [(row.warning, "alert"), (gap + row.note, "dim")] if s[0])
            rows.append(((name + times,), cell(row.type, "type"), output, (notes,)))
        count = 4 if any(row.note or row.warning for row in self.rows) else 3
        caption = cell(f"Arrays are {self.dtype} unless marked.", "dim") if self.dtype else ()
        return Table(tuple(header[:count]), count, [row[:count] for row in rows], caption=caption)

    def _output(self, row: FlowRow) -> str:
        def short(dtype: str, sizes: str) -> str:
            return f"{'' if dtype == self.dtype else dtype}[{sizes.replace(' ', '')}]"

        text = with_arrays_as(short, row.output)
        cut = text.rfind(", ", 0, _LONGEST_OUTPUT - 3)
        return f"{text[:cut]}, ..." if len(text) > _LONGEST_OUTPUT and cut > 0 else text

    def _with_sources(self, indent: int = 2) -> Table:
        """The table that names each row's sources. Rows that share a name are numbered."""
        names = [printable(row.path) or row.label.rpartition(", ")[2] for row in self.rows]
        counts, seen, labels = collections.Counter(names), collections.Counter(), []
        for at, row in enumerate(self.rows):
            seen[names[at]] += 1
            number = f" #{seen[names[at]]}" if counts[names[at]] > 1 else ""
            labels.append(row.label + number)
            names[at] += number
        # Further down, a block's last row goes by the name of the block.
        blocks: dict[int, list[int]] = collections.defaultdict(list)
        for at, row in enumerate(self.rows):
            if row.part is FlowPart.BLOCK and row.path:
                blocks[at + row.size - 1].append(at)

        def sources(at: int) -> Cell:
            read = self.rows[at].sources
            named = (names[s if s > at else min(blocks[s], default=s)] for s in read)
            return cell(_with_ranges(list(named)))

        table = self._table(labels, indent)
        reads = [cell("reads", "strong"), *map(sources, range(len(self.rows)))]
        rows = [(*r[:3], new, *r[3:]) for r, new in zip(table.all_rows(), reads, strict=True)]
        return _holding(table, rows)._replace(wrap=16)

    def to_html(self) -> str:
        """The table with SVG lanes, and the text for a notebook that strips styles and SVG."""
        lanes, labels = self.lanes, [row.label for row in self.rows]
        table = self._table(labels, 0) if self.has_lanes else self._with_sources(0)
        tree = []
        for at, row in enumerate(self.rows):
            icon = lanes.svg(at, lanes.stretches[at], "tm-own") if self.has_lanes else ""
            if self.has_lanes and row.part is FlowPart.BLOCK:
                icon += lanes.svg(at, lanes.closed(at), "tm-all")
            hides = not row.warning and any(each.warning for each in self.rows[at : at + row.size])
            totals = {len(table.header) - 1: cell(f"partly {NEVER_USED}", "alert")} if hides else {}
            is_dead = row.warning == NEVER_USED
            tree.append(TreeRow(row.depth, 2 * row.depth, totals, is_fault=is_dead, icon=icon))
        width = len(lanes.columns) * PITCH if self.has_lanes else 0
        fitted = table if self.has_lanes else first_fit([table], DEFAULT_WIDTH).table
        text = line_html(((to_text(self.tables, DEFAULT_WIDTH), ""),))
        return (
            f'<div class="tm-flow" style="--lanes:{width}px"><style>{_STYLE}</style>'
            f'<pre style="font-size:12px;line-height:1.2;white-space:pre">{text}</pre>'
            f'<div hidden="hidden">{tree_page(fitted, tree) if tree else ""}</div></div>'
        )


def _holding(table: Table, rows: list[tuple[Cell, ...]]) -> Table:
    """The table with another header and other rows."""
    return table._replace(header=rows[0], text_columns=len(rows[0]), rows=rows[1:])


def _with_ranges(names: list[str]) -> str:
    """List names, with `layers.0 to layers.9` for three or more whose numbers go up by one."""
    runs: list[list[str]] = []
    for name in names:
        before = re.sub(r"[0-9]+\Z", lambda number: str(int(number[0]) - 1), name)
        if runs and runs[-1][-1] == before != name:
            runs[-1].append(name)
        else:
            runs.append([name])
    return ", ".join(f"{run[0]} to {run[-1]}" if len(run) > 2 else ", ".join(run) for run in runs)
