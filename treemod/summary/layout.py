"""Choose a summary's columns and caption, at each step of tightening."""

import collections
import functools
import itertools
from collections.abc import Iterator

from treemod.core.wording import listing, printable
from treemod.summary.cells import Amounts, Cells, Sums, Tightening
from treemod.summary.html import TreeRow, tree_page
from treemod.summary.rows import DONATED, NOT_BUILT, Leaf, Report, Shown, View, shown_rows
from treemod.summary.table import (
    ARROW,
    WIDEST_COLUMN,
    Cell,
    Line,
    Table,
    bytes_text,
    cell,
    first_fit,
)
from treemod.summary.values import count_dtypes

_LONG_LINE = 28  # columns
_LONG_TABLE = 60  # rows

_Columns = list[tuple[str, list[Cell]]]  # each with its header


class SummaryTables:
    """Lays one report out as a table, in a form for each step of tightening."""

    def __init__(self, report: Report, view: View) -> None:
        # Without inputs, layers that infer their shapes have no sizes yet. The table is then only a
        # sketch, which shows settings instead.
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
        self._show_devices = len({leaf.device for leaf in leaves}) > 1

    def tables(self) -> Iterator[Table]:
        return map(self.table, Tightening)

    def table(self, step: Tightening) -> Table:
        usual = self.usual_dtype if step >= Tightening.USUAL_DTYPE_ONCE else ""
        cells = Cells(self.view, step, usual, self._show_devices)
        texts = self._text_columns(cells, step)
        columns = [*texts, *self._number_columns(cells, step)]
        footer = None
        if step is Tightening.FULL and self.view.totals and self.report.kinds:
            everything = range(len(self.report.rows))
            footer = cell("total", "strong"), *[()] * (len(texts) - 1)
            footer += tuple(self.amounts.cell([k], everything, 1, step) for k in self.report.kinds)
            footer += ((),) * (len(columns) - len(footer))
        wrap = WIDEST_COLUMN if step < Tightening.WRAP_LONG_LINES else _LONG_LINE
        return Table(
            header=tuple(cell(printable(header), "strong") for header, _ in columns),
            text_columns=len(texts),
            rows=list(zip(*(column for _, column in columns), strict=True)),
            footer=footer,
            caption=tuple(self._caption(step, usual)),
            boxed=step is Tightening.FULL,
            wrap=wrap if step < Tightening.WRAP_ALL_LINES else 0,
        )

    def to_html(self, width: float) -> str:
        table, position, _ = first_fit(self.tables(), width)
        step = list(Tightening)[position]
        tree = [self._tree_row(shown, step, table.text_columns) for shown in self.shown]
        return tree_page(table, tree)

    def _tree_row(self, shown: Shown, step: Tightening, text_columns: int) -> TreeRow:
        """Give a row its share of the parameters, and the totals that it shows when closed."""
        row, amounts = self.report.rows[shown.position], self.amounts
        subtree, totals, share = range(shown.position, shown.end), {}, None
        if not self.is_sketch:
            for column, (_, kinds) in enumerate(amounts.columns(step), text_columns):
                totals[column] = amounts.cell(kinds, subtree, shown.times, step)
            if whole := amounts.sums(amounts.parameter_kinds, range(len(self.report.rows))).size:
                share = amounts.sums(amounts.parameter_kinds, subtree).size * shown.times / whole
        indent = 0 if step >= Tightening.TREE else row.depth  # as a tree, it is indented already
        return TreeRow(row.depth, indent, totals, share)

    def _text_columns(self, cells: Cells, step: Tightening) -> _Columns:
        paths = list(map(cells.path, self._rows, self.shown))
        modules = list(map(cells.module, self._rows))
        columns = [("path", paths), ("module", modules)]
        if step >= Tightening.MODULE_UNDER_PATH:
            columns = [("path, module", [a + b for a, b in zip(paths, modules, strict=True)])]
        if not self.is_sketch or any(row.leaves for row in self._rows):
            columns.append(("params", list(map(cells.leaves, self._rows))))
        if self.view.calls:
            headers = (
                ["in", "out"] if step >= Tightening.MODULE_UNDER_PATH else ["inputs", "outputs"]
            )
            if step >= Tightening.ONE_CALL_COLUMN:
                headers = [f" {ARROW} ".join(headers)]
            columns += _side_by_side(headers, list(map(cells.calls, self._rows)))
        return columns

    def _number_columns(self, cells: Cells, step: Tightening) -> _Columns:
        times = [each.times for each in self.shown]
        own = [(range(each.position, each.position + 1), each.times) for each in self.shown]
        columns = [
            (header, [self.amounts.cell(kinds, rows, n, step) for rows, n in own])
            for header, kinds in self.amounts.columns(step)
        ]
        if self.report.flops is not None:
            columns.append(("FLOPs", list(map(cells.flops, self._rows, times))))
            if step < Tightening.NO_OUTPUT_BYTES:
                columns.append(("output bytes", list(map(cells.output_bytes, self._rows, times))))
        return columns

    def _caption(self, step: Tightening, usual_dtype: str) -> list[Line]:
        report, amounts, lines = self.report, self.amounts, []
        if self.view.totals:
            others = [] if step is Tightening.FULL else amounts.other_kinds  # shown in the footer
            everything = range(len(report.rows))
            lines += total_lines(report, {k: amounts.sums([k], everything) for k in others})
        left_out = amounts.left_out(step)
        if report.flops is not None and step >= Tightening.NO_OUTPUT_BYTES:
            left_out.append("output bytes")
        lines += note_lines(usual_dtype, left_out, self.view.bare)
        return [*lines, _before_init(report.lazy)] if self.view.before_init else lines

    @functools.cached_property
    def usual_dtype(self) -> str:
        """The commonest dtype. It is `""` if a shape without one could be taken for a list."""
        counts = collections.Counter(
            leaf.dtype for row in self._rows for leaf in row.leaves if leaf.shape is not None
        )
        calls = (call for row in self._rows for call in row.calls)
        counts += count_dtypes(t for call in calls for t in (*call.inputs, call.output or ""))
        return "" if "" in counts else max(counts, key=counts.__getitem__, default="")


def _side_by_side(headers: list[str], rows: list[tuple[Cell, ...]]) -> _Columns:
    return list(zip(headers, map(list, zip(*rows, strict=True)), strict=True))


def _known_parameters(report: Report) -> Report:
    """Drop the report's state, and every mention of what is not built."""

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


# The caption.


def total_lines(report: Report, others: dict[str, Sums]) -> list[Line]:
    """Write the totals, devices and warnings. `others` are kinds to give beside the total size."""
    leaves = [leaf for row in report.rows for leaf in row.leaves]
    parameters = [leaf for leaf in leaves if leaf.is_parameter]
    total = sum(leaf.size for leaf in parameters)
    frozen = sum(leaf.size for leaf in parameters if leaf.frozen)
    least = "at least " if report.unbuilt else ""
    size = bytes_text(sum(leaf.nbytes for leaf in parameters))
    whole = f"Total size: {least}{bytes_text(sum(leaf.nbytes for leaf in leaves))}"
    counts = ", ".join(
        f"{printable(kind)}: {sums.size:,} ({bytes_text(sums.nbytes)})"
        for kind, sums in others.items()
    )
    lines: list[Line] = [
        (("Total Parameters: ", ""), (f"{least}{total:,}", "strong"), (f" ({size})", "dim")),
        ((f"Trainable: {total - frozen:,}, frozen: {frozen:,}", ""),),
        ((whole, ""), (f", with {counts}", "dim")) if others else ((whole, ""),),
    ]
    devices = {leaf.device for leaf in leaves if leaf.shape is not None}
    lines += [((printable(text), ""),) for text in _placement(report, devices)]
    if report.uncounted:
        known = f"{report.flops:,} and the work of {', '.join(report.uncounted)}"
        lines.append((("Forward FLOPs: ", ""), ("unknown", "mark"), (f" ({known})", "dim")))
    elif report.flops is not None:
        lines.append((("Forward FLOPs: ", ""), (f"{report.flops:,}", "strong")))
    if report.unbuilt:
        text = (
            f"Incomplete: {printable(listing(report.unbuilt, 3))} {NOT_BUILT} yet. Give `tabulate` "
            "inputs that reach every layer."
        )
        lines.append(((text, "mark"),))
    if any(leaf.note == DONATED for leaf in leaves):
        text = "Donated arrays have no values any more. Use the model that the step returned."
        lines.append(((text, "alert"),))
    return lines


def _before_init(lazy: tuple[str, ...]) -> Line:
    """Say what `init` has to do, given the class of each layer that infers its shapes."""
    work = "init will create the weights, in the shapes shown"
    if lazy:
        classes = printable(listing(lazy, 3))
        work = f"init(key, inputs) will infer the input sizes of {classes}"
    return ((f"Not initialized yet: {work}.", ""),)


def note_lines(usual_dtype: str, left_out: list[str], is_bare: bool) -> list[Line]:
    """Say what a tightened table has left out of its rows."""
    sentences = [f"Arrays are {usual_dtype} unless marked."] if usual_dtype else []
    if left_out:
        fix = ".tabulate(width=math.inf)" if is_bare else "width=math.inf"
        sentences.append(f"No column for {printable(', '.join(left_out))} (try {fix}).")
    return [((" ".join(sentences), "dim"),)] if sentences else []


def _placement(report: Report, devices: set[str]) -> list[str]:
    """Say where the leaves are, unless all are on the default device."""
    if devices <= {report.home}:
        return []
    meshes = sorted({f"mesh({d.partition(' on mesh(')[2]}" for d in devices if " on mesh(" in d})
    lines = [f"Device: {device}" for device in devices] if len(devices) == 1 else []
    if len(devices) > 1 and meshes:
        lines.append(f"Sharded over: {', '.join(meshes)}")
    if len(report.held) > 1:
        parts = []
        for nbytes, run in itertools.groupby(report.held, key=lambda pair: pair[1]):
            names = [name for name, _ in run]
            where = names[0] if len(names) == 1 else f"each of {names[0]} to {names[-1]}"
            parts.append(f"{bytes_text(nbytes)} on {where}")
        lines.append(f"Per device: {', '.join(parts)}")
    return lines
