"""The result of `compare`, as data, text and HTML."""

import collections
import dataclasses
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import NoReturn

from treemod.core.wording import listing, printable
from treemod.summary.html import cell_html, page, row_html, table_html
from treemod.summary.rows import ROOT
from treemod.summary.table import DEFAULT_WIDTH, ROOMY, Cell, Line, Table, cell, first_fit
from treemod.summary.text import Colored, stdout_options, to_text
from treemod.tools.comparing.calls import Recording
from treemod.tools.comparing.matching import CallMatching
from treemod.tools.comparing.pairing import Pairing
from treemod.tools.comparing.rows import LATER, REORDERED, ComparisonRow

# The sentences above and below a comparison's table.


_SPARSE = "Most layers have no partner. Give `rename=`, from the other model's names to ours."
_COARSE = 5e-3  # a tolerance that float32 never needs
_LEGEND = {
    LATER: "one model does inside the layer what the other does after it",
    REORDERED: "the same values are in another shape or order",
}


def heading(
    rows: list[ComparisonRow], matchings: list[CallMatching], pairing: Pairing
) -> Iterator[Line]:
    at = next((at for at, row in enumerate(rows) if not row.agrees), None)
    if at is None:
        compared = len({row.path for row in rows}) - 1
        total = compared + len(pairing.ours_alone)
        layers = f" and {compared:,} of {total:,} layers" if total else ""
        yield line(f"Compared the output{layers}: no difference.", "strong")
    else:
        row, given = rows[at], matchings[at].input
        other = "" if row.other == row.path else f", against {row.other}"
        where = "the output" if row.path == ROOT else f"{row.path} ({row.module}){other}"
        yield line(f"First difference: {where}.", "alert")
        if row.note == REORDERED:
            yield line("Put the values in the same order, or have the next layer allow for it.")
        elif given is not None and given.gap.agrees:
            yield line("Its first input agrees: check its weights, its settings and its code.")
        elif given is not None:
            yield line("Its first input differs already: check the code that leads to it.")
    if pairing.is_sparse:
        yield line(_SPARSE, "mark")
    yield ()


def caption(
    ours: Recording,
    theirs: Recording,
    rows: list[ComparisonRow],
    matchings: list[CallMatching],
    pairing: Pairing,
) -> Iterator[Line]:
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
            yield line(f"Unmatched in {name} ({len(alone):,}): {_folded(alone)}.")
        if recording.hidden:
            yield line(f"Hidden by a JAX transform in {name}: {_folded(recording.hidden)}.")
        if training := [call.layer.path for call in recording.calls if call.layer.training]:
            where = "" if "" in training else f" at {_folded(training)}"
            yield line(f"{name.capitalize()} is in training mode{where}. Use `eval()`.", "mark")
    if uneven := [f"{path} ({mine} and {other})" for path, mine, other in pairing.uneven]:
        yield line(f"Not called equally often: {listing(uneven, 4)}.", "mark")
    if left_out := matchings[-1].ours_alone + matchings[-1].theirs_alone:
        yield line(f"Outputs that only one model has: {_folded(left_out)}.", "mark")


def doubts(matchings: list[CallMatching], pairing: Pairing) -> Iterator[str]:
    """Why the models may differ although every row agrees."""
    if pairing.is_sparse:
        yield f"The models' outputs agree, but little else was compared. {_SPARSE}"
    if (whole := matchings[-1]).ours_alone and whole.theirs_alone:
        yield (
            f"Some outputs were not compared: {_folded(whole.ours_alone)} in our model, and "
            f"{_folded(whole.theirs_alone)} in the other. Give partners the same name."
        )


def line(text: str, style: str = "dim") -> Line:
    return ((printable(text), style),)


def _folded(paths: Iterable[str]) -> str:
    """Those that differ only in their numbers are written once: `layers.*.mlp`."""
    groups = collections.defaultdict(list)
    for path in dict.fromkeys(paths):
        groups[re.sub(r"(?<=\.)\d+\b", "*", path)].append(path)
    return listing((glob if len(each) > 1 else each[0] for glob, each in groups.items()), 6)


_MOST_ROWS = 24
_NEIGHBOURS = 4


@dataclasses.dataclass(frozen=True, repr=False)
class Comparison:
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

    def __repr__(self) -> str:
        return to_text(self._tables, DEFAULT_WIDTH, stdout_options())

    def __rich__(self) -> Colored:
        return Colored(self._tables, DEFAULT_WIDTH)

    def _repr_html_(self) -> str:
        table = first_fit(self._tables(), DEFAULT_WIDTH).table
        header, *rows = (list(map(cell_html, row)) for row in table.all_rows())
        left = table.text_columns
        body = (row_html("td", row, left, None) for row in rows)
        return page(
            f'<div class="tm-caption" style="margin-bottom:7px">{cell_html(table.heading)}</div>'
            + table_html(row_html("th", header, left, None), body, "", table.caption)
        )

    def _tables(self) -> Iterator[Table]:
        names = ["path", "other", "module", "output", "result", "difference"]
        if all(row.path == row.other for row in self.rows):
            names.remove("other")
        rows = list(self._cells())
        for dropped in (), ("other",), ("other", "output"), ("other", "output", "module"):
            kept = [name for name in names if name not in dropped]
            header = tuple(cell(name, "strong") for name in kept)
            body = [tuple(row.get(name, ()) for name in kept) for row in rows]
            yield Table(
                header, len(kept) - 1, body, None, self._caption, False, ROOMY, self._heading
            )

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
        """The start, the end, and the neighbours of the first difference."""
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
