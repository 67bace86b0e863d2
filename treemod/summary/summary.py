"""`Summary`: the result of `tabulate`, as text, HTML, Markdown and data."""

from typing import Any, Self

from treemod.summary.encoding import stdout_options
from treemod.summary.html import to_html
from treemod.summary.layout import Layout
from treemod.summary.markdown import to_markdown
from treemod.summary.outline import lines_for_treescope
from treemod.summary.rows import Report, Row, View
from treemod.summary.steps import DEFAULT_WIDTH, Step
from treemod.summary.text import Colored, to_text


class Summary(str):
    """A model's table, as `Module.tabulate` returns it: plain text that also holds its data.

    `print` shows the text, `rich.print` shows it in colour, and a notebook shows a table that
    folds. It keeps no array alive, and can be pickled. Where standard output is not UTF-8, `print`
    and `str` draw it in ASCII.

    Examples:
        >>> summary = tm.nn.Linear(3).tabulate(np.ones((8, 4)), flops=True)
        >>> summary.total_parameters, summary.total_flops
        (15, 192)
        >>> "Total Parameters: 15" in summary
        True
    """

    _report: Report
    _view: View
    _width: float | None

    @classmethod
    def _of(cls, report: Report, view: View, width: float | None) -> Self:
        summary = cls(to_text(Layout(report, view).tables, width or DEFAULT_WIDTH))
        summary._report, summary._view, summary._width = report, view, width
        return summary

    @property
    def _layout(self) -> Layout:
        return Layout(self._report, self._view)

    @property
    def _limit(self) -> float:
        return self._width or DEFAULT_WIDTH

    @property
    def rows(self) -> tuple[Row, ...]:
        """One named tuple for each module down to `depth`, in definition order, never folded.

        Each has `path`, `module`, `name`, `depth`, `arguments`, `leaves`, `calls`, `parameters`,
        `trainable_parameters`, `nbytes`, `flops`, `output_bytes` and `marks`.
        """
        return self._report.rows

    @property
    def total_parameters(self) -> int:
        """The number of elements in `Parameter` leaves, frozen or not."""
        return sum(row.parameters for row in self.rows)

    @property
    def trainable_parameters(self) -> int:
        """Those of `total_parameters` that are not frozen."""
        return sum(row.trainable_parameters for row in self.rows)

    @property
    def total_bytes(self) -> int:
        """The size of every leaf, of any kind. A replicated leaf counts once."""
        return sum(row.nbytes for row in self.rows)

    @property
    def total_flops(self) -> int | None:
        """Forward FLOPs. None without `flops=True`, or if some work could not be counted."""
        return None if self._report.uncounted else self._report.flops

    @property
    def bytes_per_device(self) -> dict[str, int]:
        """The bytes that each device holds, or will hold after `init`, by the device's name."""
        return dict(self._report.held)

    @property
    def complete(self) -> bool:
        """False if some layer has yet to see inputs, so that the totals are only lower bounds."""
        return not self._report.unbuilt

    def to_markdown(self) -> str:
        """The table and its caption in GitHub's Markdown, in full whatever the width."""
        return to_markdown(self._layout.table(Step.FULL))

    def to_html(self) -> str:
        """What a notebook shows: one element with its own styles and no scripts."""
        return to_html(self._layout, self._limit)

    def to_records(self) -> list[dict[str, Any]]:
        """A dict for each of `rows`, with the same keys, fit for `pandas.DataFrame` or JSON."""
        return [self._record(row) for row in self.rows]

    def _record(self, row: Row) -> dict[str, Any]:
        record: dict[str, Any] = {
            "path": row.path,
            "module": row.module,
            "name": row.name,
            "depth": row.depth,
            "parameters": row.parameters,
            "trainable_parameters": row.trainable_parameters,
            "bytes": row.nbytes,
            "marks": list(row.marks),
        }
        if self._view.calls:
            record["calls"] = sum(call.repeats for call in row.calls)
            record["inputs"] = [", ".join(call.inputs) for call in row.calls]
            record["outputs"] = [call.output for call in row.calls]
        if self._report.flops is not None:
            record |= {"flops": row.flops, "output_bytes": row.output_bytes}
        if self._view.stats:
            stats = [each for call in row.calls for each in call.stats]
            record["mean"] = [each.mean for each in stats]
            record["std"] = [each.std for each in stats]
            record["non_finite"] = sum(each.non_finite for each in stats) if stats else None
        return record

    def __str__(self) -> str:
        options = stdout_options()
        if options.ascii_only:
            return to_text(self._layout.tables, self._limit, options)
        return super().__str__()

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        return self.to_html()

    def __treescope_repr__(self, path: Any, subtree_renderer: Any) -> Any:
        return lines_for_treescope(self, path)

    def __rich__(self) -> Colored:
        # Not `__rich_console__`: rich would see a `str` first, and read names as markup.
        return Colored(self._layout.tables, self._limit)
