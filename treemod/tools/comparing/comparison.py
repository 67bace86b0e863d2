"""The result of `compare`, as data, text and HTML."""

import collections
import dataclasses
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import NoReturn

from treemod.core.wording import listing, printable
from treemod.summary.display import Displayed
from treemod.summary.rows import ROOT
from treemod.summary.table import Cell, Line, Table, Tables, cell
from treemod.tools.comparing.calls import Recording
from treemod.tools.comparing.pairing import Pairing
from treemod.tools.comparing.rows import LATER, REORDERED, CallMatching, ComparisonRow

_SPARSE = "Most layers have no partner. Give `rename=`, from the other model's names to ours."
_COARSE = 5e-3  # a tolerance that float32 never needs
_MOST_ROWS = 24  # a longer table shows only some
_NEIGHBOURS = 4  # the rows shown on each side of the first difference
_LEGEND = {
    LATER: "one model does inside the layer what the other does after it",
    REORDERED: "the same values are in another shape or order",
}


@dataclasses.dataclass(frozen=True, repr=False)
class Comparison(Displayed):
    """How two models differ, layer by layer. A long one prints only the rows that matter.

    Attributes:
        rows: A named tuple for each compared call, in the order in which they returned.
        unmatched: The paths of the layers that were called and not compared.
        other_unmatched: The same for the other model.
    """

    rows: tuple[ComparisonRow, ...]
    unmatched: tuple[str, ...]
    other_unmatched: tuple[str, ...]
    _doubts: tuple[str, ...]
    _heading: tuple[Line, ...]
    _caption: tuple[Line, ...]

    @property
    def first(self) -> str | None:
        """The path of the first layer that disagrees, `"*"` for the model itself, or None."""
        return next((row.path for row in self.rows if not row.agrees), None)

    def __bool__(self) -> NoReturn:
        raise TypeError("A comparison is neither true nor false. Test `comparison.first is None`.")

    def _sections(self) -> list[Tables]:
        return [self._tables]

    def _tables(self) -> Iterator[Table]:
        """Yield the table with all its columns, and then with fewer and fewer."""
        names = ["path", "other", "module", "output", "result", "difference"]
        if all(row.path == row.other for row in self.rows):
            names.remove("other")
        rows = list(self._cells())
        for dropped in (), ("other",), ("other", "output"), ("other", "output", "module"):
            kept = [name for name in names if name not in dropped]
            header = tuple(cell(name, "strong") for name in kept)
            body = [tuple(row.get(name, ()) for name in kept) for row in rows]
            yield Table(header, len(kept) - 1, body, heading=self._heading, caption=self._caption)

    def _cells(self) -> Iterator[dict[str, Cell]]:
        repeated = {row.path for row in self.rows if row.call}
        shown = self._shown()
        for is_shown, run in itertools.groupby(enumerate(self.rows), lambda pair: pair[0] in shown):
            rows = [row for _, row in run]
            if is_shown or len(rows) == 1:
                yield from (_row_cells(row, row.path in repeated) for row in rows)
            else:
                apart = sum(not row.agrees for row in rows)
                yield {
                    "path": cell(f"({len(rows):,} more)", "dim"),
                    "result": cell(f"{apart:,} differ" if apart else "agree", "dim"),
                }

    def _shown(self) -> set[int]:
        """Choose the rows to show: the start, the end, and those around the first difference."""
        count = len(self.rows)
        if count <= _MOST_ROWS:
            return set(range(count))
        first = next((at for at, row in enumerate(self.rows) if not row.agrees), _NEIGHBOURS)
        around = range(first - _NEIGHBOURS, first + _NEIGHBOURS + 1)
        return {0, *around, *range(count - _NEIGHBOURS + 1, count)}


def _row_cells(row: ComparisonRow, is_repeated: bool) -> dict[str, Cell]:
    style = "" if row.agrees else "alert"
    number = ((f" #{row.call + 1}", "dim"),) if is_repeated else ()
    note = ((f", {row.note}", "dim"),) if row.note else ()
    size = "" if row.difference is None else f"{row.difference:.1e}" if row.difference else "0"
    return {
        "path": (((printable(row.path), style), *number),),
        "other": cell(printable(row.other), "dim"),
        "module": cell(printable(row.module), "type"),
        "output": cell(row.output, "shape"),
        "result": ((("agrees" if row.agrees else "differs", style), *note),),
        "difference": cell(size, style),
    }


# The sentences above and below the table.


def heading(
    rows: list[ComparisonRow], matchings: list[CallMatching], pairing: Pairing
) -> Iterator[Line]:
    """Say where the first difference is, and what to check."""
    at = next((at for at, row in enumerate(rows) if not row.agrees), None)
    if at is None:
        compared = len({row.path for row in rows}) - 1
        total = compared + len(pairing.ours_alone)
        layers = f" and {compared:,} of {total:,} layers" if total else ""
        yield line(f"Compared the output{layers}: no difference.", "strong")
    else:
        row, given = rows[at], matchings[at].input
        yield line(f"First difference: {_where(row)}.", "alert")
        if row.note == REORDERED:
            yield line("Put the values in the same order, or have the next layer allow for it.")
            if later := next((r for r in rows if not r.agrees and r.note != REORDERED), None):
                yield line(f"If one does, this is harmless: look next at {_where(later)}.")
        elif given is not None and given.gap.agrees:
            yield line("Its first input agrees: check its weights, its settings and its code.")
        elif given is not None:
            yield line("Its first input differs already: check the code that leads to it.")
    if pairing.is_sparse:
        yield line(_SPARSE, "mark")
    yield ()


def _where(row: ComparisonRow) -> str:
    other = "" if row.other == row.path else f", against {row.other}"
    return "the output" if row.path == ROOT else f"{row.path} ({row.module}){other}"


def caption(
    ours: Recording,
    theirs: Recording,
    rows: list[ComparisonRow],
    matchings: list[CallMatching],
    pairing: Pairing,
) -> Iterator[Line]:
    """Give the tolerance, and say what was not compared."""
    rtols = [each.tolerance.rtol for each in matchings]
    span = " to ".join(dict.fromkeys(f"{rtol:.1e}" for rtol in (min(rtols), max(rtols))))
    if matchings[-1].tolerance.is_default and max(rtols) > _COARSE:
        yield line(f"rtol: {span}. Rounding hides small differences: compare in float32.", "mark")
    else:
        yield line(f"rtol: {span}.")
    notes = {row.note for row in rows}
    yield from (
        line(f"{note.capitalize()}: {text}.") for note, text in _LEGEND.items() if note in notes
    )
    for name, recording, alone in (
        ("our model", ours, pairing.ours_alone),
        ("the other model", theirs, pairing.theirs_alone),
    ):
        if alone:
            yield line(f"Unmatched in {name} ({len(alone):,}): {_list_paths(alone)}.")
        if recording.hidden:
            yield line(f"Hidden by a JAX transform in {name}: {_list_paths(recording.hidden)}.")
        if training := [call.layer.path for call in recording.calls if call.layer.training]:
            where = "" if "" in training else f" at {_list_paths(training)}"
            yield line(f"{name.capitalize()} is in training mode{where}. Use `eval()`.", "mark")
    if uneven := [f"{path} ({mine} and {other})" for path, mine, other in pairing.uneven]:
        yield line(f"Not called equally often: {listing(uneven, 4)}.", "mark")
    if left_out := matchings[-1].ours_alone + matchings[-1].theirs_alone:
        yield line(f"Outputs that only one model has: {_list_paths(left_out)}.", "mark")


def doubts(matchings: list[CallMatching], pairing: Pairing) -> Iterator[str]:
    """Why the models may differ although every row agrees."""
    if pairing.is_sparse:
        yield f"The models' outputs agree, but little else was compared. {_SPARSE}"
    if (whole := matchings[-1]).ours_alone and whole.theirs_alone:
        yield (
            f"Some outputs were not compared: {_list_paths(whole.ours_alone)} in our model, and "
            f"{_list_paths(whole.theirs_alone)} in the other. Give partners the same name."
        )


def line(text: str, style: str = "dim") -> Line:
    return ((printable(text), style),)


def _list_paths(paths: Iterable[str]) -> str:
    """List paths. Those that differ only in their numbers are written once: `layers.*.mlp`."""
    groups = collections.defaultdict(list)
    for path in dict.fromkeys(paths):
        groups[re.sub(r"(?<=\.)\d+\b", "*", path)].append(path)
    return listing((glob if len(each) > 1 else each[0] for glob, each in groups.items()), 6)
