"""The rows of a profile, and its table."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from treemod.core.wording import printable
from treemod.summary.cells import Cells, Tightening
from treemod.summary.rows import Report, Row, Shown, View, shown_rows
from treemod.summary.table import BLOCK, WIDEST_COLUMN, Cell, Line, Table, cell, rounded
from treemod.tools.profiling.labels import PASSES

_MOST_ROWS = 24
_BAR = 12  # characters


class ProfileRow(NamedTuple):
    """The time of one module, without that of its children. See `tm.profile`."""

    path: str
    module: str
    depth: int
    forward: float
    backward: float
    recomputed: float
    share: float
    flops: int | None


class _Entry(NamedTuple):
    """One line of the table."""

    row: Row
    shown: Shown
    rows: list[ProfileRow]  # all that it stands for: its subtree, in every folded copy


def seconds_text(seconds: float) -> str:
    """Write a time as `1.25 s`, `48.0 ms` or `310 us`."""
    units = ("s", seconds), ("ms", seconds / 1e-3), ("us", seconds / 1e-6)
    unit, count = next((each for each in units if each[1] >= 0.9995), units[-1])
    return f"{count:,.{0 if count >= 99.95 else 1 if count >= 9.995 else 2}f} {unit}"


class ProfileTable:
    """The modules that take the most time, each with all that is beneath it."""

    def __init__(
        self, reports: Mapping[str, Report], rows: Sequence[ProfileRow], seconds: float, slow: float
    ) -> None:
        """`slow` is how many times as long the run took while it was traced."""
        self._seconds, self._slow, self._outside = seconds, slow, rows[-1]
        entries: list[_Entry] = []
        for report in reports.values():
            entries += _entries(report, rows)
            rows = rows[len(report.rows) :]
        # A row takes at least as long as any beneath it, so the largest include their parents.
        shares = {at: sum(row.share for row in each.rows) for at, each in enumerate(entries)}
        timed = [at for at, share in shares.items() if share or not entries[at].row.depth]
        largest = sorted(timed, key=lambda at: -shares[at])[:_MOST_ROWS]
        self._entries = [entries[at] for at in sorted(largest)]
        self._left_out = len(timed) - len(largest)

    def tables(self) -> Iterator[Table]:
        yield self._table(Tightening.TREE, with_bars=True)
        for step in (Tightening.TREE, Tightening.MODULE_UNDER_PATH, Tightening.NARROW_TREE):
            yield self._table(step, with_bars=False)

    def _table(self, step: Tightening, with_bars: bool) -> Table:
        cells, entries = Cells(View(), step), self._entries
        sums = [*(each.rows for each in entries), [self._outside]]
        paths = [cells.path(each.row, each.shown) for each in entries]
        paths.append(cell(printable(self._outside.path), "strong"))
        modules = [*(cells.module(each.row) for each in entries), ()]
        columns = {"path": paths, "module": modules}
        if step >= Tightening.MODULE_UNDER_PATH:
            columns = {"path": [a + b for a, b in zip(paths, modules, strict=True)]}
        shares = [sum(row.share for row in rows) for rows in sums]
        if with_bars:
            columns[""] = [cell(BLOCK * round(_BAR * share), "type") for share in shares]
        text_columns = len(columns)
        columns["share"] = [cell(f"{share:.1%}") for share in shares]
        for name in PASSES:
            times = [sum(getattr(row, name) for row in rows) for rows in sums]
            if any(times):
                columns[name] = [cell(seconds_text(time)) if time else () for time in times]
        if any(rates := list(map(self._rate, sums))):
            columns["FLOP/s"] = rates
        return Table(
            header=tuple(cell(name, "strong") for name in columns),
            text_columns=text_columns,
            rows=list(zip(*columns.values(), strict=True)),
            heading=(((f"One run takes {seconds_text(self._seconds)}", "strong"),), ()),
            caption=self._caption(),
            wrap=0 if step is Tightening.NARROW_TREE else WIDEST_COLUMN,
        )

    def _rate(self, rows: list[ProfileRow]) -> Cell:
        if any(row.flops is None for row in rows):
            return cell("unknown", "mark")
        flops, share = sum(row.flops or 0 for row in rows), sum(row.share for row in rows)
        return cell(rounded(round(flops / share / self._seconds))) if flops and share else ()

    def _caption(self) -> tuple[Line, ...]:
        note = "A row counts all its copies, and all that is beneath it."
        if self._left_out:
            note += f" `.rows` has {self._left_out:,} smaller ones."
        caution = (
            f"The shares are rough: they come from a traced run that took {self._slow:.1f} times "
            "as long."
        )
        return ((note, "dim"),), *([((caution, "mark"),)] if self._slow >= 1.5 else [])


def _entries(report: Report, rows: Sequence[ProfileRow]) -> Iterator[_Entry]:
    """The copies of a folded block follow it in `rows`, and all have the same number of rows."""
    above: list[tuple[Shown, list[int]]] = []  # each row above, and the offsets of its copies
    for shown in shown_rows(report, fold=True):
        while above and shown.position >= above[-1][0].end:
            above.pop()
        outer, length = above[-1][1] if above else [0], shown.end - shown.position
        offsets = [offset + copy * length for offset in outer for copy in range(shown.copies)]
        above.append((shown, offsets))
        row = report.rows[shown.position]
        summed = [each for at in offsets for each in rows[shown.position + at : shown.end + at]]
        yield _Entry(row if row.depth else row._replace(path=rows[0].path), shown, summed)
