"""Word each cell of a summary, at each step of tightening."""

import collections
import enum
import functools
import itertools
import re
from collections.abc import Iterable
from typing import NamedTuple

from treemod.core.wording import printable, shape_text
from treemod.summary.rows import DONATED, FAILED, NOT_BUILT, Leaf, Report, Row, RowCall, Shown, View
from treemod.summary.table import (
    ARROW,
    TIMES,
    Cell,
    Line,
    Span,
    bytes_text,
    cell,
    rounded,
)
from treemod.summary.values import short_shapes

_MOST_LEAVES = 16
_UNSPLIT = re.compile(r"P\((None(, )?)*\)")
_LONG_DTYPE = re.compile(r"^(bf|f|u|i|c)(?:loat|int|nt|omplex)(?=\d)")
_SPACE: Span = (" ", "")


class Tightening(enum.IntEnum):
    """The steps by which a summary's table is made narrower until it fits.

    Each step keeps those before it. Columns are left out only when rewording is not enough.
    """

    FULL = enum.auto()  # nothing is shortened
    NO_BOX = enum.auto()  # also shapes without spaces, and leaves of one shape on one line
    SHORT_DTYPES = enum.auto()
    USUAL_DTYPE_ONCE = enum.auto()
    TREE = enum.auto()  # a path is indented, and leaves out its parent's
    ONE_CALL_COLUMN = enum.auto()
    ROUNDED_FLOPS = enum.auto()
    ONE_STATE_COLUMN = enum.auto()  # for all the kinds that are not parameters
    WRAP_LONG_LINES = enum.auto()
    NO_OUTPUT_BYTES = enum.auto()
    NO_STATE_COLUMN = enum.auto()
    WRAP_ALL_LINES = enum.auto()
    MODULE_UNDER_PATH = enum.auto()
    NARROW_TREE = enum.auto()


class Cells:
    """Writes a row's cells at one step of tightening, but for those that count leaves.

    Shapes are written without `usual_dtype`, which the caption names once. `show_devices` adds each
    leaf's device.
    """

    def __init__(
        self, view: View, step: Tightening, usual_dtype: str = "", show_devices: bool = False
    ) -> None:
        self.view, self.step = view, step
        self.usual_dtype, self.show_devices = usual_dtype, show_devices
        self.shapes = functools.cache(self._shorten_shapes)

    def path(self, row: Row, shown: Shown) -> Cell:
        as_tree = self.step >= Tightening.TREE
        prefix, indent = printable(shown.prefix), self._indent(row)
        line: Line = ((printable(row.path).removeprefix(prefix), "strong"),)
        if as_tree or prefix:
            line = ((indent, "indent") if as_tree else (prefix, "dim"), *line)
        if shown.copies == 1:
            return (line,)
        line += _SPACE, (f"{TIMES}{shown.copies}", "mark")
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
        lines += marks_of(row)
        return self.indented(row, lines) if self.step >= Tightening.MODULE_UNDER_PATH else (*lines,)

    def indented(self, row: Row, lines: Iterable[Line]) -> Cell:
        """Indent lines to stand under a row's path."""
        return tuple(((self._indent(row), "indent"), *line) for line in lines)

    def leaves(self, row: Row) -> Cell:
        if row.is_closed:
            return self._leaf_totals(row)
        listed = row.leaves
        if len(listed) > _MOST_LEAVES:  # scalars come first, such as an optimizer's step count
            listed = sorted(listed, key=lambda leaf: leaf.shape != ())[: _MOST_LEAVES - 1]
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

    def _leaf_totals(self, row: Row) -> Cell:
        """Count a closed block's arrays, and those of them that a list would remark on."""
        arrays = [leaf for leaf in row.leaves if leaf.shape is not None]
        remarks = [NOT_BUILT for leaf in row.leaves if leaf.note == NOT_BUILT]
        remarks += [DONATED for leaf in arrays if leaf.note == DONATED]
        remarks += ["frozen" for leaf in arrays if leaf.frozen and "frozen" not in row.marks]
        remarks += [_place(leaf) for leaf in arrays if self.show_devices]
        total = cell(f"{len(arrays):,} array{'s' * (len(arrays) > 1)}", "dim") if arrays else ()
        counts = collections.Counter(remarks).items()
        return *total, *(((f"{count:,} {remark}", "mark"),) for remark, count in counts)

    def _leaf(self, leaf: Leaf, all_frozen: bool) -> Line:
        if leaf.shape is None:
            return ((printable(leaf.note), "mark"),)
        line: Line = (self.shapes(shape_text(leaf.dtype, leaf.shape)),)
        if leaf.note == DONATED:
            line += _SPACE, (DONATED, "alert")
        elif leaf.note:
            line += _SPACE, (f"= {leaf.note}", "strong")
        if self.view.param_types and (self.step is Tightening.FULL or leaf.kind != "Parameter"):
            line += _SPACE, (printable(leaf.kind), "dim")
        if leaf.frozen and not all_frozen:
            line += _SPACE, ("frozen", "mark")
        if self.show_devices:
            line += _SPACE, (_place(leaf), "mark")
        return line

    def _shorten_shapes(self, text: str) -> Span:
        def name(dtype: str) -> str:
            return _LONG_DTYPE.sub(r"\1", dtype) if self.step >= Tightening.SHORT_DTYPES else dtype

        is_full = self.step is Tightening.FULL
        return text if is_full else short_shapes(text, self.usual_dtype, name), "shape"

    def calls(self, row: Row) -> tuple[Cell, ...]:
        """Write the inputs and the outputs, in two cells or in one."""
        calls = _group_calls(row.calls, self.view.fold)
        one_column = self.step >= Tightening.ONE_CALL_COLUMN
        inputs: list[Line] = []
        outputs: list[Line] = []
        for number, (call, times) in enumerate(calls, 1):
            label: Line = ((f"#{number} ", "dim"),) if len(calls) > 1 else ()
            given: list[Line] = [(self.shapes(text),) for text in call.inputs]
            given = given or [(("()", "dim"),)]
            given[0] = label + given[0]
            result = ("raised", "alert") if call.output is None else self.shapes(call.output)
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


def marks_of(row: Row) -> list[Line]:
    return [((mark, "alert" if is_fault(mark) else "mark"),) for mark in row.marks]


def _place(leaf: Leaf) -> str:
    return printable(_UNSPLIT.sub("replicated", leaf.device.partition(" on mesh(")[0]))


def is_fault(mark: str) -> bool:
    """Whether a row's mark says that it failed, or made the first NaN or infinity."""
    return mark == FAILED or mark.startswith("first")


def _group_calls(calls: tuple[RowCall, ...], fold: bool) -> list[tuple[RowCall, int]]:
    """Merge equal calls that follow each other, and give each with its count."""
    if len(calls) == 1 or not fold:
        return [(call, call.repeats) for call in calls]
    return [(call, call.repeats * len(list(run))) for call, run in itertools.groupby(calls)]


def repeated(text: str, times: int, style: str = "") -> Line:
    """Write a figure that stands for several rows, as in `12 × 590,592`."""  # noqa: RUF002
    return ((f"{times} {TIMES} ", "dim"), (text, style)) if times > 1 else ((text, style),)


# The columns that count leaves by kind.


class Sums(NamedTuple):
    leaves: int
    size: int  # their elements
    nbytes: int


class Amounts:
    """Counts the leaves of some kinds, for one row or for a range of rows."""

    def __init__(self, report: Report, is_long: bool) -> None:
        """To save lines, a long table leaves out each row's bytes once it is tightened."""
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
        """Name what has no column at this step, for the caption to say."""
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
