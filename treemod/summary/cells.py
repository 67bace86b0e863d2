"""What each cell of a summary says, at each step of tightening."""

import functools
import itertools
import re
from collections.abc import Iterable
from typing import NamedTuple

from treemod.core.wording import printable, shape_text
from treemod.summary.rows import FAILED, TIMES, Leaf, Report, Row, RowCall, Shown, Stats, View
from treemod.summary.table import Cell, Line, Span, Tightening, bytes_text, cell, rounded
from treemod.summary.values import with_arrays_as

ARROW = "\N{RIGHTWARDS ARROW}"
ABOUT = "\N{ALMOST EQUAL TO}"
BLOCK = "\N{FULL BLOCK}"
PLUS_MINUS = "\N{PLUS-MINUS SIGN}"

_MOST_LEAVES = 16
_UNSPLIT = re.compile(r"P\((None(, )?)*\)")
_LONG_DTYPE = re.compile(r"^(bf|f|u|i|c)(?:loat|int|nt|omplex)(?=\d)")
_SPACE: Span = (" ", "")


class Cells:
    """Writes the cells that hold text. `usual` is the dtype that the caption names, or empty."""

    def __init__(self, view: View, step: Tightening, usual: str, scattered: bool) -> None:
        self.view, self.step, self.usual, self.scattered = view, step, usual, scattered
        self._shapes = functools.cache(self._shortened)

    def path(self, row: Row, shown: Shown) -> Cell:
        as_tree = self.step >= Tightening.TREE
        prefix, indent = printable(shown.prefix), self._indent(row)
        line: Line = ((printable(row.path).removeprefix(prefix), "strong"),)
        if as_tree or prefix:
            line = ((indent, "indent") if as_tree else (prefix, "dim"), *line)
        if shown.run == 1:
            return (line,)
        line += _SPACE, (f"{TIMES}{shown.run}", "mark")
        if as_tree and shown.is_unbroken:
            return (line,)
        last = printable(shown.last).removeprefix(prefix if as_tree else "")
        return line, ((indent, "indent"), (f"to {last}", "dim"))

    def _indent(self, row: Row) -> str:
        if self.step < Tightening.TREE:
            return ""
        return (" " if self.step >= Tightening.NARROW_TREE else "  ") * row.depth

    def module(self, row: Row) -> Cell:
        first: Line = ((printable(row.module), "type"),)
        if self.view.signature and row.arguments:
            first += ((f"({', '.join(row.arguments)})", "dim"),)
        lines: list[Line] = [first] if row.name is None else [first, ((printable(row.name), ""),)]
        lines += [((mark, "alert" if is_fault(mark) else "mark"),) for mark in row.marks]
        if self.step >= Tightening.MODULE_UNDER_PATH:
            return tuple(((self._indent(row), "indent"), *line) for line in lines)
        return tuple(lines)

    def leaves(self, row: Row) -> Cell:
        listed = row.leaves if len(row.leaves) <= _MOST_LEAVES else row.leaves[: _MOST_LEAVES - 1]
        about = [(printable(leaf.name), self._leaf(leaf, "frozen" in row.marks)) for leaf in listed]
        if self.step is Tightening.FULL:
            lines = [((f"{name}: ", ""), *line) for name, line in about]
        else:
            alike: dict[Line, list[str]] = {}
            for name, line in about:
                alike.setdefault(line, []).append(name)
            lines = [
                ((", ".join(names) + (" " if line[0][1] == "shape" else ": "), ""), *line)
                for line, names in alike.items()
            ]
        if len(listed) < len(row.leaves):
            lines.append(((f"and {len(row.leaves) - len(listed):,} more", "dim"),))
        return tuple(lines)

    def _leaf(self, leaf: Leaf, all_frozen: bool) -> Line:
        if leaf.shape is None:
            return ((printable(leaf.note), "mark"),)
        line: Line = (self._shapes(shape_text(leaf.dtype, leaf.shape)),)
        if self.view.param_types and (self.step is Tightening.FULL or leaf.kind != "Parameter"):
            line += _SPACE, (printable(leaf.kind), "dim")
        if leaf.frozen and not all_frozen:
            line += _SPACE, ("frozen", "mark")
        if self.scattered:
            place = _UNSPLIT.sub("replicated", leaf.device.partition(" on mesh(")[0])
            line += _SPACE, (printable(place), "mark")
        return line

    def _shortened(self, text: str) -> Span:
        def array(dtype: str, sizes: str) -> str:
            if dtype == self.usual:
                dtype = ""
            elif self.step >= Tightening.SHORT_DTYPES:
                dtype = _LONG_DTYPE.sub(r"\1", dtype)
            return f"{dtype}[{sizes.replace(' ', '')}]"

        return text if self.step is Tightening.FULL else with_arrays_as(array, text), "shape"

    def calls(self, row: Row) -> tuple[Cell, ...]:
        """The inputs and the outputs: two cells, or one."""
        calls, one_column = (
            _grouped(row.calls, self.view.fold),
            self.step >= Tightening.ONE_CALL_COLUMN,
        )
        inputs: list[Line] = []
        outputs: list[Line] = []
        for number, (call, times) in enumerate(calls, 1):
            label: Line = ((f"#{number} ", "dim"),) if len(calls) > 1 else ()
            given: list[Line] = [(self._shapes(text),) for text in call.inputs]
            given = given or [(("()", "dim"),)]
            given[0] = label + given[0]
            result = ("raised", "alert") if call.output is None else self._shapes(call.output)
            count: Line = (_SPACE, (f"{TIMES}{times} calls", "mark")) if times > 1 else ()
            if not one_column:
                outputs += [*[()] * (len(inputs) - len(outputs)), (*label, result, *count)]
                inputs += given
            elif call.inputs == (call.output,):
                inputs.append(given[0] + count)
            else:
                inputs += *given, ((f"{ARROW} ", "dim"), result, *count)
        return (tuple(inputs),) if one_column else (tuple(inputs), tuple(outputs))

    def flops(self, row: Row, times: int) -> Cell:
        if row.flops is None:
            return cell("unknown", "mark") if row.uncounted else ()
        if self.step >= Tightening.ROUNDED_FLOPS:
            return (repeated(rounded(row.flops), times),) if row.flops else ()
        return (repeated(f"{row.flops:,}", times if row.flops else 1),)

    def output_bytes(self, row: Row, times: int) -> Cell:
        return (repeated(bytes_text(row.output_bytes), times),) if row.calls else ()

    def stats(self, row: Row) -> tuple[Cell, ...]:
        """Each output's mean, deviation and count of non-finite elements: three cells, or one."""
        stats = [each for call, _ in _grouped(row.calls, self.view.fold) for each in call.stats]
        if self.step >= Tightening.ONE_STATS_COLUMN:
            return (tuple(line for each in stats for line in _stats_lines(each)),)
        return (
            tuple(_number(each.mean) for each in stats),
            tuple(_number(each.std) for each in stats),
            tuple(((f"{s.non_finite:,}", "alert" if s.non_finite else "dim"),) for s in stats),
        )


def is_fault(mark: str) -> bool:
    return mark == FAILED or mark.startswith("first")


def _grouped(calls: tuple[RowCall, ...], fold: bool) -> list[tuple[RowCall, int]]:
    """Calls, each with the number of times that it is made in a row."""
    if len(calls) == 1 or not fold:
        return [(call, call.repeats) for call in calls]
    return [(call, call.repeats * len(list(run))) for call, run in itertools.groupby(calls)]


def repeated(text: str, times: int, style: str = "") -> Line:
    """`12 × 590,592`."""  # noqa: RUF002
    return ((f"{times} {TIMES} ", "dim"), (text, style)) if times > 1 else ((text, style),)


def _number(value: float | None) -> Line:
    return (("-", "dim"),) if value is None else ((f"{value:.4g}", ""),)


def _stats_lines(stats: Stats) -> Iterable[Line]:
    if stats.mean is not None:
        yield from (_number(stats.mean), ((f"{PLUS_MINUS} ", "dim"), *_number(stats.std)))
    if stats.non_finite:
        yield from (((f"{stats.non_finite:,}", "alert"),), (("non-finite", "alert"),))


# The columns that count leaves by kind, for one row or for a range of rows.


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

    def columns(self, step: Tightening) -> list[tuple[str, list[str]]]:
        """Each column's header, and the kinds that it counts."""
        if step < Tightening.ONE_STATE_COLUMN:
            return [(kind, [kind]) for kind in self._before]
        groups = [("Parameter", self.parameter_kinds), ("other", self.other_kinds)]
        columns = [(name if kinds[1:] else kinds[0], kinds) for name, kinds in groups if kinds]
        return columns[:1] if step >= Tightening.NO_STATE_COLUMN else columns

    def shows_bytes(self, step: Tightening) -> bool:
        return step is Tightening.FULL or not self._is_long

    def left_out(self, step: Tightening) -> list[str]:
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

    def cell(self, kinds: list[str], rows: range, times: int, step: Tightening) -> Cell:
        leaves, size, nbytes = self.sums(kinds, rows)
        if not leaves:
            return ()
        count = repeated(f"{size:,}", times)
        if not self.shows_bytes(step):
            return (count,)
        return count, repeated(bytes_text(nbytes), times, "dim")
