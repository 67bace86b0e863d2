"""Show the rows of a flow as a table, with lanes or else with the names of each row's sources."""

import collections
import re
from collections.abc import Iterator, Sequence

from treemod.core.wording import printable
from treemod.summary.html import TreeRow, line_html, tree_page
from treemod.summary.layout import note_lines
from treemod.summary.table import DEFAULT_WIDTH, TIMES, Cell, Line, Table, cell, first_fit
from treemod.summary.text import to_text
from treemod.summary.values import count_dtypes, short_shapes
from treemod.tools.wiring.folding import folded
from treemod.tools.wiring.lanes import HEIGHT, PITCH, Lanes
from treemod.tools.wiring.rows import NEVER_USED, PARTLY_UNUSED, FlowRow
from treemod.tools.wiring.tracing import FlowPart

_LONGEST_OUTPUT = 40
_Column = list[Cell]  # with its header first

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
        dtypes = count_dtypes(row.output for row in self.rows)
        del dtypes[""]
        self.dtype = max(dtypes, key=dtypes.__getitem__, default="")  # the one that goes unsaid

    def tables(self) -> Iterator[Table]:
        """With lanes, then without the classes, and last with the names of the sources."""
        if self.lanes.are_legible:
            lanes = [cell(""), *((self.lanes.text(at),) for at in range(len(self.rows)))]
            paths, classes, *rest = self._columns(indent=2)
            yield self._table([lanes, paths, classes, *rest])
            yield self._table([lanes, paths, *rest])
        yield self._with_sources(indent=2)

    def _table(self, columns: list[_Column]) -> Table:
        header, *rows = zip(*columns, strict=True)
        caption = tuple(note_lines(self.dtype, [], is_bare=False))
        return Table(header, len(header), rows, caption=caption)

    def _columns(self, indent: int, numbers: Sequence[str] = ()) -> list[_Column]:
        """The paths, each with any number after it; the classes; the outputs; and any notes."""
        columns = [[cell(name, "strong")] for name in ("path", "module", "output", "")]
        paths, classes, outputs, notes = columns
        for at, row in enumerate(self.rows):
            style = "strong" if row.part is FlowPart.BLOCK else "" if row.path else "dim"
            label = row.label + (numbers[at] if numbers else "")
            name: Line = (" " * indent * row.depth, "indent"), (label, style)
            times: Line = ((f" {TIMES}{row.times}", "mark"),) if row.times != 1 else ()
            paths.append((name + times,))
            classes.append(cell(row.type, "type"))
            outputs.append(self._output(row))
            gap = "  " if row.warning and row.note else ""
            spans = (row.warning, "alert"), (gap + row.note, "dim")
            notes.append((tuple(span for span in spans if span[0]),))
        return columns if any(row.note or row.warning for row in self.rows) else columns[:3]

    def _output(self, row: FlowRow) -> Cell:
        text = short_shapes(row.output, self.dtype)
        cut = text.rfind(", ", 0, _LONGEST_OUTPUT - 3)
        text = f"{text[:cut]}, ..." if len(text) > _LONGEST_OUTPUT and cut > 0 else text
        return cell(text, "shape" if row.part is FlowPart.MODULE else "dim")

    def _with_sources(self, indent: int) -> Table:
        """The table that names each row's sources. Rows that share a name are numbered."""
        names = [printable(row.path) or row.label.rpartition(", ")[2] for row in self.rows]
        counts, seen, numbers = collections.Counter(names), collections.Counter(), []
        for name in names:
            seen[name] += 1
            numbers.append(f" #{seen[name]}" if counts[name] > 1 else "")
        reads = [_with_ranges([names[s] + numbers[s] for s in row.sources]) for row in self.rows]
        columns = self._columns(indent, numbers)
        columns.insert(3, [cell("reads", "strong"), *map(cell, reads)])
        return self._table(columns)._replace(wrap=16)

    def to_html(self) -> str:
        """The table with SVG lanes, and the text for a notebook that strips styles and SVG."""
        lanes = self.lanes
        if lanes.are_legible:
            table, width = self._table(self._columns(indent=0)), len(lanes.columns) * PITCH
        else:
            table, width = first_fit([self._with_sources(indent=0)], DEFAULT_WIDTH).table, 0
        tree = []
        for at, row in enumerate(self.rows):
            icon = lanes.svg(at, lanes.stretches[at], "tm-own") if lanes.are_legible else ""
            if lanes.are_legible and row.part is FlowPart.BLOCK:
                icon += lanes.svg(at, lanes.closed(at), "tm-all")
            hides = not row.warning and any(each.warning for each in self.rows[at : at + row.size])
            totals = {len(table.header) - 1: cell(PARTLY_UNUSED, "alert")} if hides else {}
            is_dead = row.warning == NEVER_USED
            tree.append(TreeRow(row.depth, 2 * row.depth, totals, is_fault=is_dead, icon=icon))
        text = line_html(((to_text(self.tables, DEFAULT_WIDTH), ""),))
        return (
            f'<div class="tm-flow" style="--lanes:{width}px"><style>{_STYLE}</style>'
            f'<pre style="font-size:12px;line-height:1.2;white-space:pre">{text}</pre>'
            f'<div hidden="hidden">{tree_page(table, tree)}</div></div>'
        )


def _with_ranges(names: list[str]) -> str:
    """List names, with `h.0.mlp to h.9.mlp` for three or more whose numbers go up by one."""
    runs: list[list[str]] = []
    for name in names:
        numbers = re.finditer("[0-9]+", name)
        before = (f"{name[: n.start()]}{int(n[0]) - 1}{name[n.end() :]}" for n in numbers)
        if runs and runs[-1][-1] in before:
            runs[-1].append(name)
        else:
            runs.append([name])
    return ", ".join(f"{run[0]} to {run[-1]}" if len(run) > 2 else ", ".join(run) for run in runs)
