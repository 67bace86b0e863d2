"""The columns that count leaves by kind, for one row or for a range of rows."""

from typing import NamedTuple

from treemod.summary.cells import repeated
from treemod.summary.rows import Report
from treemod.summary.steps import Step
from treemod.summary.table import Cell, bytes_text


class Sums(NamedTuple):
    leaves: int
    size: int  # their elements
    nbytes: int


class Amounts:
    def __init__(self, report: Report, is_long: bool) -> None:
        """A long table, once it is tightened, saves the line that gives each row's bytes."""
        self._is_long = is_long
        # For each kind, the leaves, elements and bytes that come before each row.
        self._before = {kind: [(0, 0, 0)] for kind in report.kinds}
        parameter_kinds = set()
        for row in report.rows:
            for sums in self._before.values():
                sums.append(sums[-1])
            for leaf in row.leaves:
                if leaf.shape is not None and (sums := self._before.get(leaf.kind)):
                    leaves, size, nbytes = sums[-1]
                    sums[-1] = leaves + 1, size + leaf.size, nbytes + leaf.nbytes
                    if leaf.is_parameter:
                        parameter_kinds.add(leaf.kind)
        self.parameter_kinds = [kind for kind in report.kinds if kind in parameter_kinds]
        self.other_kinds = [kind for kind in report.kinds if kind not in parameter_kinds]

    def columns(self, step: Step) -> list[tuple[str, list[str]]]:
        """Each column's header, and the kinds that it counts."""
        if step < Step.ONE_STATE_COLUMN:
            return [(kind, [kind]) for kind in self._before]
        groups = [("Parameter", self.parameter_kinds), ("other", self.other_kinds)]
        columns = [(name if kinds[1:] else kinds[0], kinds) for name, kinds in groups if kinds]
        return columns[:1] if step >= Step.NO_STATE_COLUMN else columns

    def shows_bytes(self, step: Step) -> bool:
        return step is Step.FULL or not self._is_long

    def left_out(self, step: Step) -> list[str]:
        shown = {kind for _, kinds in self.columns(step) for kind in kinds}
        kinds = [kind for kind in self._before if kind not in shown]
        return kinds if self.shows_bytes(step) or not shown else [*kinds, "bytes"]

    def sums(self, kinds: list[str], rows: range) -> Sums:
        leaves = size = nbytes = 0
        for kind in kinds:
            start, stop = self._before[kind][rows.start], self._before[kind][rows.stop]
            leaves += stop[0] - start[0]
            size += stop[1] - start[1]
            nbytes += stop[2] - start[2]
        return Sums(leaves, size, nbytes)

    def cell(self, kinds: list[str], rows: range, times: int, step: Step) -> Cell:
        leaves, size, nbytes = self.sums(kinds, rows)
        if not leaves:
            return ()
        count = repeated(f"{size:,}", times)
        if not self.shows_bytes(step):
            return (count,)
        return count, repeated(bytes_text(nbytes), times, "dim")
