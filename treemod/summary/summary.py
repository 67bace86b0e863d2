"""`Summary`: what `tabulate` gives, as text, as HTML and as data."""

from collections.abc import Sequence
from typing import Any, Self

from treemod.summary.display import Displayed
from treemod.summary.layout import SummaryTables
from treemod.summary.rows import Report, Row, Stats, View
from treemod.summary.table import DEFAULT_WIDTH, Tables
from treemod.summary.text import stdout_options, to_markdown, to_text
from treemod.summary.value_tables import ValueTables


class Summary(Displayed, str):
    """A model's table, as `Module.tabulate` returns it: plain text that also holds its data.

    `print` shows the text, `rich.print` shows it in colour, and a notebook shows a table that
    folds. It keeps no array alive, and can be pickled. `Total Parameters` counts the `Parameter`
    kind alone, and `Total size` counts every leaf. A kB is 1,000 bytes.

    **Marks.** The manual explains the common ones. These are the details, and the rest.

    | mark | meaning |
    |---|---|
    | `0 ×12` | Twelve neighbours with the same settings, leaves and calls. |
    | `to blocks.11` | The last of them. Indented paths omit it, unless the numbers have gaps. |
    | `×3 calls` | Repeats of one call, in Python or by `scan`, `tm.vmap` or a `Stack`. |
    | `not called` | No call, by `__call__` or by a `tm.forward` method, at or beneath it. |
    | `weights read` | No such call, but the result depends on its arrays, as with a tied head. |
    | `not built` | A layer that has yet to infer its shapes. The caption says `at least`. |
    | `tied to embed.embedding` | An alias made by `Tied`, which is counted at its source. |
    | `frozen` | A frozen module or parameter. |
    | `failed` | The layer that raised, in the table that is attached to the exception. |
    | `cuda:1`, `P('data')` | A leaf's device or sharding, if the leaves differ. |

    Only numbered names fold, such as `blocks.3` and `fc2`, so `query` and `key` keep their rows.
    Before `init`, a leaf's device is where it will be. The caption names any device but the default
    one, and gives the bytes on each.

    **Width.** A narrow table is drawn in a box. A wider one is tightened a step at a time until it
    fits. The box goes first. Then dtypes are shortened, paths become a tree, inputs stand above
    outputs (once, if they are equal), FLOPs are rounded, kinds share columns, and lines wrap.
    Output bytes, and the column for kinds other than parameters, may be left out, and the caption
    then says so. Without its box, a table of over 60 rows also omits each row's bytes. If there is
    still no room, each row becomes a short list. No shape, name or parameter count is ever cut, and
    `rows` and `to_records()` are the same at any width.

    **Terminals.** The text has no escape codes, and does not depend on the terminal. `rich.print`
    tightens it further in a narrow one. Where standard output is not UTF-8, as when Windows pipes
    it, `print` and `str` draw the table in ASCII, and escape any character of a name that the
    output lacks. Use `str(summary)` there if you join it to other text or `write` it.

    **FLOPs** come from one trace, with no compilation. Elementwise work, norms and softmax count as
    zero.

    | work | counted as |
    |---|---|
    | `scan`, `nn.Scan`, `fori_loop` with fixed bounds | the body, times the length |
    | `vmap`, `shard_map` | the whole batch, on all devices |
    | `cond`, `switch` | the dearest branch |
    | a primitive of `jax.experimental.hijax` | what its `expand` does |
    | a convolution | every tap at every output position, padding included |
    | a transposed convolution | every tap at every input position |
    | masked or causal attention | the whole product |
    | `while_loop`, Pallas and FFI kernels, cuDNN attention, callbacks | `unknown` |
    | your own primitives, FFTs, matrix decompositions and solvers | `unknown` |

    Where any work is unknown, so is each row above it. The caption names the operation, and gives
    what could be counted. The counts don't change under `jax.disable_jit`, or under JAX's upgrade
    flags such as `jax_remat3`. Output bytes are not what training needs: for that, see `tm.plan`.

    **Statistics.** A complex number counts as its magnitude, and the mean, deviation, range and
    histogram are those of the finite elements. The first module that returned a NaN is marked. If
    that module was handed one, its caller is marked instead, or the caption blames the inputs. With
    no NaN, the first infinity is marked. The backward pass is searched if the loss is finite and a
    gradient is not.

    One line covers all the steps of an `nn.Scan`, a series of like calls, or the leaves of one kind
    in a closed block. Its histogram is then approximate. A stacked weight is judged as a whole: for
    one copy's figures, tabulate `scan[i]` of the model or of its gradients. Blocks fold only if
    their values are equal too. Outputs inside JAX's own transforms are blank, since values cannot
    leave them.

    Examples:
        >>> summary = tm.nn.Linear(3).tabulate(np.ones((8, 4)), flops=True)
        >>> summary.total_parameters, summary.total_flops
        (15, 192)
        >>> "Total Parameters: 15" in summary
        True
    """  # noqa: RUF002

    _report: Report
    _view: View
    _width: float | None

    @classmethod
    def _of(cls, report: Report, view: View, width: float | None) -> Self:
        parts = _layouts(report, view)
        summary = cls("\n".join(to_text(part.tables, width or DEFAULT_WIDTH) for part in parts))
        summary._report, summary._view, summary._width = report, view, width
        return summary

    def _sections(self) -> list[Tables]:
        return [part.tables for part in _layouts(self._report, self._view)]

    @property
    def _max_width(self) -> float:
        return self._width or DEFAULT_WIDTH

    @property
    def rows(self) -> tuple[Row, ...]:
        """One named tuple for each module down to `depth`, in definition order, never folded.

        Each has `path`, `module`, `name`, `depth`, `arguments`, `leaves`, `calls`, `parameters`,
        `trainable_parameters`, `nbytes`, `flops`, `output_bytes` and `marks`. Their parameters and
        bytes add up to the totals. Each of `calls` has `inputs`, `output`, `output_shapes`,
        `output_bytes`, `repeats` and `stats`. A call's output arrays are those in its pytrees and
        plain dataclasses.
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

    @property
    def leaf_stats(self) -> dict[str, Stats]:
        """With `stats=True`, the figures of each leaf by its path, whatever the `depth`.

        Each has `mean`, `std`, `min`, `max`, `norm`, `zeros`, `non_finite` and `histogram`.
        Random keys have no entry, and a tied weight has one, at its source.
        """
        return {path: leaf.stats for path, leaf in self._report.leaves().items() if leaf.stats}

    @property
    def gradient_stats(self) -> dict[str, Stats]:
        """With `loss=`, the same figures for the gradient of each trainable weight."""
        leaves = self._report.leaves().items()
        return {path: leaf.gradient for path, leaf in leaves if leaf.gradient}

    def to_markdown(self) -> str:
        """The table and its caption in GitHub's Markdown, in full whatever the width."""
        return "\n".join(to_markdown(next(tables())) for tables in self._sections())

    def to_html(self) -> str:
        """What a notebook shows: one element with its own styles and no scripts."""
        pages = [part.to_html(self._max_width) for part in _layouts(self._report, self._view)]
        return f"<div>{''.join(pages)}</div>" if pages[1:] else pages[0]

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
        if self._view.stats and self._view.calls:
            stats = [each for call in row.calls for each in call.stats]
            record["mean"] = [each.mean for each in stats]
            record["std"] = [each.std for each in stats]
            record["non_finite"] = sum(each.non_finite for each in stats) if stats else None
        return record

    def __str__(self) -> str:
        # The string itself is the table as drawn in Unicode, so that need not be drawn again.
        return super().__str__() if stdout_options().ascii_only else str.__str__(self)


def _layouts(report: Report, view: View) -> Sequence[SummaryTables | ValueTables]:
    layout = SummaryTables(report, view)
    if not view.stats:
        return [layout]
    return [ValueTables(layout, of_outputs) for of_outputs in [True] * view.calls + [False]]
