"""The rest of a plan: the modules that hold the most, each with all that is beneath it."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from treemod.core.wording import printable
from treemod.summary.cells import Cells
from treemod.summary.flops import FREE
from treemod.summary.folding import Shown, shown_rows
from treemod.summary.rows import Report, View
from treemod.summary.steps import Step as Tightening
from treemod.summary.table import ROOMY, Cell, Line, Table, cell, rounded
from treemod.train.planning.answer import bytes_cell
from treemod.train.planning.estimate import Estimate
from treemod.train.planning.rows import Row

_MOST_ROWS = 16
_BYTES = ("weights", "gradients", "optimizer_state", "activations")
_FLOPS = ("forward_flops", "backward_flops", "recomputed_flops")


class _Sum(NamedTuple):
    """The rows that one line of the table stands for."""

    rows: list[Row]

    def of(self, *fields: str) -> int | None:
        figures = [getattr(row, field) for row in self.rows for field in fields]
        return None if None in figures else sum(figures)

    def cell(self, *fields: str) -> Cell:
        figure = self.of(*fields)
        if figure is None:
            return cell("unknown", "mark")
        if fields[0] in _BYTES:
            return bytes_cell(figure, is_exact=fields[0] != "activations")
        return cell(rounded(figure)) if figure else ()


class Layers:
    def __init__(self, report: Report, rows: Sequence[Row], estimate: Estimate) -> None:
        self._report, self._whole, self._estimate = report, _Sum(list(rows)), estimate
        sums = dict(_sums(shown_rows(report, fold=True), rows))
        held = {shown: each.of(*_BYTES) or 0 for shown, each in sums.items()}
        # A row holds at least as much as any beneath it, so these make a tree.
        largest = sorted(held, key=lambda shown: -held[shown])[:_MOST_ROWS]
        self._shown = [s for s in sums if s in largest and (held[s] or not s.position)]
        self._left_out = sum(1 for shown in sums if held[shown] and shown not in largest)
        others = [_Sum([row]) for row in rows[len(report.rows) :]]
        others = [each for each in others if each.of("activations", *_FLOPS) != 0]
        self._sums = [*(sums[shown] for shown in self._shown), *others]

    def tables(self) -> Iterator[Table]:
        yield self._table(Tightening.TREE, splits_flops=True)
        for step in (Tightening.TREE, Tightening.MODULE_UNDER_PATH, Tightening.NARROW_TREE):
            yield self._table(step, splits_flops=False)

    def _table(self, step: Tightening, splits_flops: bool) -> Table:
        cells, rows = Cells(View(), step, "", False), self._report.rows
        paths = [cells.path(rows[shown.position], shown) for shown in self._shown]
        modules = [cells.module(rows[shown.position]) for shown in self._shown]
        for other in self._sums[len(paths) :]:
            paths.append(cell(other.rows[0].path, "strong"))
            modules.append(())
        columns = {"path": paths, "module": modules}
        if step >= Tightening.MODULE_UNDER_PATH:
            columns = {"path": [a + b for a, b in zip(paths, modules, strict=True)]}
        text_columns = len(columns)
        figures: dict[str, tuple[str, ...]] = {name.replace("_", " "): (name,) for name in _BYTES}
        by_pass = {name.replace("_flops", " FLOPs"): (name,) for name in _FLOPS}
        for header, fields in (figures | (by_pass if splits_flops else {"FLOPs": _FLOPS})).items():
            if any(column := [each.cell(*fields) for each in self._sums]):
                columns[header] = column
        return Table(
            header=tuple(tuple(((word, "strong"),) for word in name.split()) for name in columns),
            text_columns=text_columns,
            rows=list(zip(*columns.values(), strict=True)),
            footer=None,
            caption=self._caption(),
            boxed=False,
            wrap=0 if step is Tightening.NARROW_TREE else ROOMY,
            heading=((),),
        )

    def _caption(self) -> tuple[Line, ...]:
        whole = self._estimate.costs.get(None, FREE)
        if whole.uncounted:
            known = f"{whole.flops:,} and the work of {', '.join(sorted(whole.uncounted))}"
            total, detail = ("unknown", "mark"), printable(known)
        else:
            passes = {name.removesuffix("_flops"): self._whole.of(name) for name in _FLOPS}
            total = f"{whole.flops:,}", "strong"
            detail = ", ".join(f"{name} {rounded(n)}" for name, n in passes.items() if n)
        note = "A row counts all its copies, and all that is beneath it."
        if self._left_out:
            note += f" `.rows` has {self._left_out:,} smaller ones."
        flops: Line = ("FLOPs of the step: ", ""), total, (detail and f" ({detail})", "dim")
        return flops, ((note, "dim"),)


def _sums(shown: list[Shown], rows: Sequence[Row]) -> Iterator[tuple[Shown, _Sum]]:
    """The copies of a folded block follow it, and each has as many rows."""
    above: list[tuple[Shown, list[int]]] = []  # each open row, and how far on its copies are
    for each in shown:
        while above and each.position >= above[-1][0].end:
            above.pop()
        outer, length = above[-1][1] if above else [0], each.end - each.position
        offsets = [offset + copy * length for offset in outer for copy in range(each.run)]
        above.append((each, offsets))
        yield (
            each,
            _Sum([row for at in offsets for row in rows[each.position + at : each.end + at]]),
        )
