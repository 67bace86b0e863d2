"""Choose a summary's columns, at each step of tightening."""

import collections
import functools
from collections.abc import Iterator

from treemod.core.wording import printable
from treemod.summary import caption
from treemod.summary.amounts import Amounts
from treemod.summary.cells import ARROW, PLUS_MINUS, Cells
from treemod.summary.folding import shown_rows
from treemod.summary.rows import NOT_BUILT, Leaf, Report, View
from treemod.summary.steps import Step
from treemod.summary.table import ROOMY, Cell, Line, Table, cell
from treemod.summary.values import dtypes_in

_LONG_LINE = 28  # columns
_LONG_TABLE = 60  # rows

_Columns = list[tuple[str, list[Cell]]]  # each with its header


class Layout:
    """The tables of one report."""

    def __init__(self, report: Report, view: View) -> None:
        # Without inputs, lazy layers cannot know their shapes, so show settings instead of sizes.
        asked_for_totals = not view.before_init and any(row.parameters for row in report.rows)
        self.is_sketch = bool(report.lazy) and not view.calls and not asked_for_totals
        if self.is_sketch:
            report = _known_parameters(report)
            view = view._replace(signature=True, totals=False, before_init=True)
        self.report, self.view = report, view
        self.shown = shown_rows(report, view.fold)
        self.amounts = Amounts(report, len(self.shown) > _LONG_TABLE)
        self._rows = [report.rows[each.position] for each in self.shown]
        leaves = (leaf for row in report.rows for leaf in row.leaves if leaf.shape is not None)
        self._scattered = len({leaf.device for leaf in leaves}) > 1

    def tables(self) -> Iterator[Table]:
        return map(self.table, Step)

    def table(self, step: Step) -> Table:
        usual = self._usual_dtype if step >= Step.USUAL_DTYPE_ONCE else ""
        cells = Cells(self.view, step, usual, self._scattered)
        texts = self._text_columns(cells, step)
        columns = [*texts, *self._number_columns(cells, step)]
        footer = None
        if step is Step.FULL and self.view.totals and self.report.kinds:
            everything = range(len(self.report.rows))
            footer = cell("total", "strong"), *[()] * (len(texts) - 1)
            footer += tuple(self.amounts.cell([k], everything, 1, step) for k in self.report.kinds)
            footer += ((),) * (len(columns) - len(footer))
        wrap = ROOMY if step < Step.WRAP_LONG_LINES else _LONG_LINE
        return Table(
            header=tuple(cell(printable(header), "strong") for header, _ in columns),
            text_columns=len(texts),
            rows=list(zip(*(column for _, column in columns), strict=True)),
            footer=footer,
            caption=tuple(self._caption(step, usual)),
            boxed=step is Step.FULL,
            wrap=wrap if step < Step.WRAP_ALL_LINES else 0,
        )

    def _text_columns(self, cells: Cells, step: Step) -> _Columns:
        paths = list(map(cells.path, self._rows, self.shown))
        modules = list(map(cells.module, self._rows))
        columns = [("path", paths), ("module", modules)]
        if step >= Step.MODULE_UNDER_PATH:
            columns = [("path, module", [a + b for a, b in zip(paths, modules, strict=True)])]
        if not self.is_sketch or any(row.leaves for row in self._rows):
            columns.append(("params", list(map(cells.leaves, self._rows))))
        if self.view.calls:
            headers = ["in", "out"] if step >= Step.MODULE_UNDER_PATH else ["inputs", "outputs"]
            if step >= Step.ONE_CALL_COLUMN:
                headers = [f" {ARROW} ".join(headers)]
            columns += _side_by_side(headers, list(map(cells.calls, self._rows)))
        return columns

    def _number_columns(self, cells: Cells, step: Step) -> _Columns:
        times = [each.times for each in self.shown]
        own = [(range(each.position, each.position + 1), each.times) for each in self.shown]
        columns = [
            (header, [self.amounts.cell(kinds, rows, n, step) for rows, n in own])
            for header, kinds in self.amounts.columns(step)
        ]
        if self.report.flops is not None:
            columns.append(("FLOPs", list(map(cells.flops, self._rows, times))))
            if step < Step.NO_OUTPUT_BYTES:
                columns.append(("output bytes", list(map(cells.output_bytes, self._rows, times))))
        if self.view.stats:
            merged = step >= Step.ONE_STATS_COLUMN
            headers = [f"mean {PLUS_MINUS} std"] if merged else ["mean", "std", "non-finite"]
            columns += _side_by_side(headers, list(map(cells.stats, self._rows)))
        return columns

    def _caption(self, step: Step, usual_dtype: str) -> list[Line]:
        report, amounts, lines = self.report, self.amounts, []
        if self.view.totals:
            others = [] if step is Step.FULL else amounts.other_kinds  # shown in the footer
            everything = range(len(report.rows))
            lines += caption.totals(report, {k: amounts.sums([k], everything) for k in others})
        left_out = amounts.left_out(step)
        if report.flops is not None and step >= Step.NO_OUTPUT_BYTES:
            left_out.append("output bytes")
        lines += caption.notes(usual_dtype, left_out, self.view.bare)
        return [*lines, caption.before_init(report.lazy)] if self.view.before_init else lines

    @functools.cached_property
    def _usual_dtype(self) -> str:
        """The commonest in the table; `""` if a shape without it could be taken for a list."""
        counts = collections.Counter(
            leaf.dtype for row in self._rows for leaf in row.leaves if leaf.shape is not None
        )
        calls = (call for row in self._rows for call in row.calls)
        texts = collections.Counter(t for call in calls for t in (*call.inputs, call.output or ""))
        for text, times in texts.items():
            for dtype in dtypes_in(text):
                counts[dtype] += times
        return "" if "" in counts else max(counts, key=counts.__getitem__, default="")


def _side_by_side(headers: list[str], rows: list[tuple[Cell, ...]]) -> _Columns:
    return list(zip(headers, map(list, zip(*rows, strict=True)), strict=True))


def _known_parameters(report: Report) -> Report:
    """The report without its state, and with no mention of what is not built."""

    def is_kept(leaf: Leaf) -> bool:
        return leaf.note != NOT_BUILT if leaf.shape is None else leaf.is_parameter

    rows = tuple(
        row._replace(
            leaves=tuple(filter(is_kept, row.leaves)),
            marks=tuple(mark for mark in row.marks if mark != NOT_BUILT),
        )
        for row in report.rows
    )
    kinds = {leaf.kind for row in rows for leaf in row.leaves if leaf.is_parameter}
    return report._replace(rows=rows, kinds=tuple(k for k in report.kinds if k in kinds))
