"""`flow`, and the `Flow` that it gives."""

import functools
import numbers
from collections.abc import Sequence
from typing import Any

from treemod.core.paths import Role, walk
from treemod.core.storage import is_unfinished
from treemod.core.wording import brief
from treemod.module import Module
from treemod.run.arguments import Method, as_inputs, resolve_method
from treemod.run.call import is_call
from treemod.summary.display import Displayed
from treemod.summary.recording import Forward, init_abstractly
from treemod.summary.table import Tables
from treemod.tools.wiring.display import FlowTables
from treemod.tools.wiring.rows import FlowRow, RowMaker
from treemod.tools.wiring.tracing import FlowPart, trace
from treemod.tracebacks import entry_point

INPUT, OUTPUT = "(input)", "(output)"


class Flow(Displayed):
    """A model's wiring, as `tm.flow` returns it. It keeps no array alive, and can be pickled.

    Attributes:
        unused: The paths of the modules whose outputs reach no output, state or log, in the order
            of their calls.
    """

    def __init__(self, rows: Sequence[FlowRow], unused: list[str]) -> None:
        self._rows, self.unused = tuple(rows), unused

    @functools.cached_property  # a residual stream of n blocks has about n * n / 2 edges
    def edges(self) -> set[tuple[str, str]]:
        """`(source, target)` for each innermost module shown, and each one that reads it."""
        rows = self._rows
        origins = [{INPUT} if row.part is FlowPart.INPUT else {row.path} - {""} for row in rows]
        count = -1
        while count < (count := sum(map(len, origins))):  # again, for what goes back up a loop
            for found, row in zip(origins, rows, strict=True):
                found.update(*(origins[source] for source in row.sources if not row.path))
        return {
            (origin, row.path or OUTPUT)
            for row in rows
            if row.part in (FlowPart.MODULE, FlowPart.OUTPUT)
            for source in row.sources
            for origin in origins[source]
        }

    def _sections(self) -> list[Tables]:
        return [FlowTables(self._rows).tables]

    def to_html(self) -> str:
        """What a notebook shows: one element with its own styles and no scripts."""
        return FlowTables(self._rows).to_html()


@entry_point
def flow(model: Module, inputs: Any, *, depth: int = -1, call_method: Method = "__call__") -> Flow:
    """Show which module feeds which, in the order of their calls, without computing anything.

    Each call has a row with a solid dot, and a lane carries its output down to the rows that read
    it. Hollow dots are the inputs and outputs, the operations between modules, and the state and
    logs that an open block writes. A dashed lane takes a loop's carry back up. Numbered blocks that
    are wired alike are shown once. If there are over 12 lanes, each row names its sources instead.

    The result has two attributes, which never depend on that folding:

    - `edges` is a set of `(source, target)` paths between the innermost modules shown, looking
      through the operations between them. The ends are `"(input)"` and `"(output)"`, and a model
      that is shown as one row is `"*"`.
    - `unused` lists the modules, blocks too, whose outputs reach no output, state or log in any of
      their calls. What a module writes to its own state does not count, so a BatchNorm whose output
      is dropped is unused. A closed module that is unused stands for all that is in it. Such calls,
      and inputs that reach nothing, are marked `never used`.

    Only calls, and the arrays in the inputs' pytrees, start a lane. So a Python number has none,
    nor have positions from `arange`, a weight that is read without calling its module, and the
    state that a module keeps for its own next call. Every branch of a `cond` counts, and a loop may
    run for any number of steps. The results of any other primitive depend on all its operands, even
    in `0 * x`.

    A class with `closed_in_flow = True`, as `MultiHeadAttention` has, is one row whatever the
    `depth`. To look inside such a layer, give it to `flow` as the model.

    Args:
        model: The model, which may be uninitialized or on the meta device, and is left as it is.
        inputs: As in `init`. Shapes will do.
        depth: How many levels of calls to open; -1 for all, and 0 for the model as one row.
        call_method: A method's name, or a function of the module and the inputs.

    Examples:
        >>> class Block(tm.Module):
        ...     def __init__(self):
        ...         self.norm, self.dense = tm.nn.LayerNorm(), tm.nn.Linear(4)
        ...     def __call__(self, x):
        ...         normalized = self.norm(x)
        ...         return x + self.dense(x)  # it should be `self.dense(normalized)`
        >>> wiring = tm.flow(Block(), np.ones((2, 4)))
        >>> wiring
             path    module     output
        ──────────────────────────────────────────
        ○    input              [2,4]
        ├─●  norm    LayerNorm  [2,4]   never used
        ├─●  dense   Linear     [2,4]
        ○─╯  +                  [2,4]
        ○    output             [2,4]
        ──────────────────────────────────────────
        Arrays are float32 unless marked.
        >>> wiring.unused, ("dense", "(output)") in wiring.edges
        (['norm'], True)
    """
    if not isinstance(model, Module):
        raise TypeError(
            f"`flow` takes a module, not {brief(model)}. For a method or a function, give its "
            "module, and `call_method='encode'` or `call_method=lambda model, x: ...`."
        )
    if isinstance(depth, bool) or not isinstance(depth, numbers.Integral) or depth < -1:
        raise (ValueError if type(depth) is int else TypeError)(
            f"`depth` is a number of levels, not {brief(depth)}: -1 opens every level, and 0 shows "
            "the model as one row."
        )
    method = resolve_method(model, call_method)
    forward = Forward(method, as_inputs(inputs), is_call(model, call_method))
    sites = walk(model)
    if any(site.role is Role.MODULE and is_unfinished(site.value) for site in sites):
        sites = walk(init_abstractly(model, forward))
    written = getattr(type(model), call_method, method) if isinstance(call_method, str) else method
    classes = {site.path: type(site.value) for site in sites if site.role is Role.MODULE}
    maker = RowMaker(trace(sites, forward, written), classes, depth)
    return Flow(maker.rows(), maker.unused())
