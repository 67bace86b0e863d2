"""The result of `compare`, as data, text and HTML."""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import NoReturn

from treemod.comparing.rows import Row
from treemod.core.wording import printable
from treemod.summary.encoding import stdout_options
from treemod.summary.fitting import first_fit
from treemod.summary.markup import cell_html, page, row_html, table_html
from treemod.summary.steps import DEFAULT_WIDTH
from treemod.summary.table import ROOMY, Cell, Line, Table, cell
from treemod.summary.text import Colored, to_text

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

    rows: tuple[Row, ...]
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


def _row_cells(row: Row, is_repeated: bool) -> dict[str, Cell]:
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
