"""The tables of `stats=True`: one for the outputs of calls, and one for leaves and gradients."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from treemod.core.wording import listing, printable, shape_text
from treemod.summary.cells import Cells, Tightening, is_fault, marks_of
from treemod.summary.html import TreeRow, tree_page
from treemod.summary.layout import SummaryTables, note_lines, total_lines
from treemod.summary.rows import NO_GRADIENT, Leaf, Report, Row, RowCall, Shown, Stats
from treemod.summary.stats import pooled, worst
from treemod.summary.table import STEPS, TIMES, Cell, Line, Table, cell, first_fit, plain, wrap_line

_LONGEST_NAME = 48


class Measured(NamedTuple):
    """One line of a table: an array, or several as one."""

    name: str
    shape: str
    stats: Stats | None  # None for a call inside one of JAX's own transforms
    gradient: Stats | None = None


class ValueTables:
    """Lays out the statistics of a summary's outputs or leaves, in forms from wide to narrow."""

    def __init__(self, summary: SummaryTables, of_outputs: bool) -> None:
        self.summary, self.of_outputs = summary, of_outputs
        self.rows = summary.report.rows
        lines = [_outputs(r, summary.view.fold) if of_outputs else _leaves(r) for r in self.rows]
        # A module without leaves is shown only as the parent of one that has some.
        before = list(itertools.accumulate(map(len, lines), initial=0))
        self.shown = [
            each
            for each in summary.shown
            if of_outputs or not each.position or before[each.end] > before[each.position]
        ]
        self.lines = [lines[each.position] for each in self.shown]
        found = list(itertools.chain(*self.lines))
        self.figures = ["mean", "std", "min", "max", "zeros", "histogram"]
        self.figures += ["non-finite"] * any(line.stats and line.stats.non_finite for line in found)
        self.figures += ["gradient", "ratio"] * any(line.gradient for line in found)

    def tables(self) -> Iterator[Table]:
        """Give the whole table, then one with shorter cells, then ones with fewer columns."""
        yield self._table(Tightening.NO_BOX, [])
        spare = ["zeros"], ["min", "max"], ["module"], ["shape"]
        if not self.of_outputs:
            spare = ["module"], ["shape"], ["zeros"], ["min", "max"]
        if self.of_outputs and self.summary.report.flops is not None:
            spare = ["output bytes"], *spare
        for left_out in itertools.accumulate(spare, initial=[]):
            yield self._table(Tightening.ROUNDED_FLOPS, left_out)

    def _table(self, step: Tightening, left_out: list[str]) -> Table:
        summary = self.summary
        usual = summary.usual_dtype if step >= Tightening.USUAL_DTYPE_ONCE else ""
        cells = Cells(summary.view, step, usual)
        rows = [
            self._cells(shown, lines, cells, "module" in left_out)
            for shown, lines in zip(self.shown, self.lines, strict=True)
        ]
        headers = [header for header in rows[0] if header not in left_out]
        title = cell("Outputs", "strong") if self.of_outputs else ((), *cell("Leaves", "strong"))
        # The totals and findings are those of the whole summary, so they go under the last table.
        caption = [] if self.of_outputs else total_lines(summary.report, {})
        caption += note_lines(usual, left_out, is_bare=False)
        if not self.of_outputs:
            caption += _findings(summary.report)
        elif any(call.output_shapes and not call.stats for row in self.rows for call in row.calls):
            caption += cell("Values can't leave a JAX transform, so calls in one are blank.", "dim")
        return Table(
            header=tuple(cell(header, "strong") for header in headers),
            text_columns=headers.index("mean"),
            rows=[tuple(row[header] for header in headers) for row in rows],
            heading=title if summary.view.calls else (),
            caption=tuple(caption),
        )

    def _cells(
        self, shown: Shown, lines: list[Measured], cells: Cells, marks_in_path: bool
    ) -> dict[str, Cell]:
        row = self.rows[shown.position]
        if not self.of_outputs and self.summary.view.calls:  # the first table has the others
            row = row._replace(marks=tuple(mark for mark in row.marks if mark == "frozen"))
        path = cells.path(row, shown) + cells.indented(row, marks_of(row) if marks_in_path else ())
        found = {"path": path, "module": cells.module(row)}
        if not self.of_outputs:
            lines = [part for line in lines for part in _wrapped(line)]
            found["leaf"] = tuple(((line.name, ""),) for line in lines)
        found["shape"] = tuple(_shape(line, cells, self.of_outputs) for line in lines)
        found |= self._figures(lines, is_short=cells.step > Tightening.NO_BOX)
        if self.of_outputs and self.summary.report.flops is not None:
            found["FLOPs"] = cells.flops(row, shown.times)
            found["output bytes"] = cells.output_bytes(row, shown.times)
        return found

    def _figures(self, lines: list[Measured], is_short: bool) -> dict[str, Cell]:
        written = [_figures(line, is_short) for line in lines]
        return {name: tuple(each.get(name, ()) for each in written) for name in self.figures}

    def to_html(self, width: float) -> str:
        """Draw the table so that it folds. A closed block shows its trainable weights as one."""
        table, position, _ = first_fit(self.tables(), width)
        headers = [header[0][0][0] for header in table.header]
        tree = []
        for shown in self.shown:
            row, totals = self.rows[shown.position], {}
            if not self.of_outputs and shown.end > shown.position + 1:
                beneath = self.rows[shown.position : shown.end]
                weights = [leaf for each in beneath for leaf in each.leaves if leaf.is_parameter]
                weights.sort(key=lambda leaf: leaf.frozen)
                figures = self._figures(_by_kind(weights)[:1], is_short=position > 0)
                totals = {at: figures[name] for at, name in enumerate(headers) if name in figures}
            is_wrong = any(map(is_fault, row.marks)) if self.of_outputs else _is_wrong(row)
            tree.append(TreeRow(row.depth, 0 if position else row.depth, totals, None, is_wrong))
        return tree_page(table, tree, all_open=any(row.is_fault for row in tree))


def _is_wrong(row: Row) -> bool:
    """Whether one of a row's leaves or gradients is not finite, or a gradient is all zeros."""
    gradients = [leaf.gradient for leaf in row.leaves if leaf.gradient]
    stats = [leaf.stats for leaf in row.leaves if leaf.stats]
    return bool(worst(stats + gradients)) or any(each.zeros == 1 for each in gradients)


def _outputs(row: Row, fold: bool) -> list[Measured]:
    """Give a line for each array that each call returned. With `fold`, like calls share theirs."""

    def likeness(call: RowCall) -> object:
        can_pool = fold and all(stats.histogram for stats in call.stats)  # not in an old pickle
        return (call.inputs, call.output, len(call.stats)) if can_pool else object()

    groups = [list(calls) for _, calls in itertools.groupby(row.calls, likeness)]
    lines = []
    for number, calls in enumerate(groups, 1):
        times = sum(call.repeats for call in calls)
        label = " ".join([f"#{number}"] * (len(groups) > 1) + [f"{TIMES}{times}"] * (times > 1))
        stats = map(pooled, zip(*(call.stats for call in calls), strict=True))
        arrays = itertools.zip_longest(calls[0].output_types or [calls[0].output], stats)
        lines += [Measured(label, shape or "", each) for shape, each in arrays]
    return lines


def _leaves(row: Row) -> list[Measured]:
    if row.is_closed:
        return _by_kind(list(row.leaves))
    return [
        Measured(leaf.name, shape_text(leaf.dtype, leaf.shape), leaf.stats, leaf.gradient)
        for leaf in row.leaves
        if leaf.stats and leaf.shape is not None
    ]


def _by_kind(leaves: list[Leaf]) -> list[Measured]:
    """Pool the leaves of each kind into one line. Frozen ones have no gradient, so go apart."""
    groups: dict[str, list[Leaf]] = {}
    for leaf in filter(lambda leaf: leaf.stats, leaves):
        groups.setdefault("frozen" if leaf.frozen else leaf.kind, []).append(leaf)
    lines = []
    for name, group in groups.items():
        stats = pooled([leaf.stats for leaf in group if leaf.stats])
        gradients = [leaf.gradient for leaf in group if leaf.gradient]
        gradient = pooled(gradients) if gradients else None
        lines.append(Measured(f"{len(group)} {name}", "", stats, gradient))
    return lines


def _wrapped(line: Measured) -> list[Measured]:
    """Break a long name here. If the table did it, later names would leave their figures behind."""
    first, *rest = map(plain, wrap_line(((printable(line.name), ""),), _LONGEST_NAME, "  "))
    return [line._replace(name=first), *(Measured(part, "", None) for part in rest)]


def _shape(line: Measured, cells: Cells, with_name: bool) -> Line:
    shape = cells.shapes(line.shape)
    return (shape, (f" {line.name}", "mark")) if with_name and line.name else (shape,)


def _figures(line: Measured, is_short: bool) -> dict[str, Line]:
    def number(value: float | None) -> Line:
        if value is None:
            return (("-", "dim"),)
        text = _short(value) if is_short else f"{value:.4g}"
        return ((text, "" if math.isfinite(value) else "alert"),)

    stats, gradient = line.stats, line.gradient
    if stats is None:
        return {}
    found = {name: number(getattr(stats, name)) for name in ("mean", "std", "min", "max")}
    found |= {"zeros": _percent(stats.zeros), "histogram": _histogram(stats)}
    found["non-finite"] = ((f"{stats.non_finite:,}", "alert" if stats.non_finite else "dim"),)
    if gradient is None:
        return found
    if gradient.zeros == 1:
        return found | {"gradient": ((NO_GRADIENT, "alert"),)}
    return found | {"gradient": number(gradient.norm), "ratio": number(_ratio(gradient, stats))}


def _percent(share: float | None) -> Line:
    """Write a share so that only none is `0%`, and only all is `100%`."""
    if not share:
        return (("0%", "dim"),) if share == 0 else ()
    return (("<1%" if share < 0.01 else ">99%" if 0.99 < share < 1 else f"{share:.0%}", ""),)


def _histogram(stats: Stats) -> Line:
    if stats.min == stats.max:
        return ()
    top = max(stats.histogram)
    return (("".join(STEPS[round(7 * count / top)] for count in stats.histogram), "type"),)


def _short(value: float) -> str:
    """Write a number in a few characters, as `0.0123`, `456` or `7.8e-9`."""
    if not value or not math.isfinite(value) or 0.01 <= abs(value) < 999.5:
        return f"{value:.3g}"
    digits, exponent = f"{value:.1e}".split("e")
    return f"{digits}e{int(exponent)}"


def _ratio(gradient: Stats, weight: Stats | None) -> float | None:
    return (gradient.norm or 0) / weight.norm if weight and weight.norm else None


def _findings(report: Report) -> list[Line]:
    """Write the end of the caption: the loss, and then what is wrong."""
    leaves = report.leaves()
    gradients = {path: leaf.gradient for path, leaf in leaves.items() if leaf.gradient}
    facts, faults = [], []
    if report.loss is not None:
        norm = pooled(list(gradients.values())).norm
        facts.append(f"Loss: {report.loss:.4g}, with a gradient of norm {norm:.4g}")
    ratios = {path: _ratio(each, leaves[path].stats) for path, each in gradients.items()}
    ranked = sorted((r, path) for path, r in ratios.items() if r and math.isfinite(r))
    if len(ranked) > 1:
        least, most = (f"{_short(ratio)} at {path}" for ratio, path in (ranked[0], ranked[-1]))
        facts.append(f"Ratio of gradient to weight: from {least} to {most}")
    if dead := [path for path, each in gradients.items() if each.zeros == 1]:
        faults.append(f"No gradient: {listing(dead, 3)}")
    if broken := [path for path, leaf in leaves.items() if leaf.stats and leaf.stats.non_finite]:
        faults.append(f"Not finite: {listing(broken, 3)}")
    faults += report.finding.splitlines()
    return [((printable(line), "alert" if line in faults else ""),) for line in facts + faults]
