"""`flow`, and the `Flow` that it gives."""

import collections
import functools
import numbers
from collections.abc import Sequence
from typing import Any

from treemod.core.paths import Role, walk
from treemod.core.storage import is_initialized, is_module, leaves_of
from treemod.core.wording import brief
from treemod.module import Module
from treemod.placement.meta import is_traceable
from treemod.run.arguments import Method, as_inputs, resolve_method
from treemod.run.call import is_call
from treemod.summary.display import Displayed
from treemod.summary.recording import Forward, init_abstractly
from treemod.summary.table import Tables
from treemod.tools.wiring.display import FlowTables
from treemod.tools.wiring.rows import FlowRow, RowMaker
from treemod.tools.wiring.tracing import FlowPart, held_in, reached, trace
from treemod.tracebacks import entry_point

INPUT, OUTPUT = "(input)", "(output)"


class Flow(Displayed):
    """A model's wiring, as `tm.flow` returns it. It keeps no array alive, and can be pickled."""

    def __init__(self, rows: Sequence[FlowRow], unused: list[str]) -> None:
        self._rows, self.unused = tuple(rows), unused

    @functools.cached_property  # a residual stream of n blocks has about n * n / 2 edges
    def edges(self) -> set[tuple[str, str]]:
        """`(source, target)` for each innermost module shown, and each one that reads it."""
        rows, read = self._rows, collections.defaultdict(list)
        for row in rows:
            if row.part in (FlowPart.MODULE, FlowPart.OUTPUT):
                read[row.path or OUTPUT] += row.sources
        return {
            (rows[at].path or INPUT, target)
            for target, sources in read.items()
            for at in reached(sources, lambda at: () if rows[at].path else rows[at].sources)
            if rows[at].part in (FlowPart.MODULE, FlowPart.INPUT)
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
    it. Hollow dots are the inputs, the output, the operations between modules, and the state and
    logs that an open block writes. A dashed lane takes a loop's carry back up. Numbered blocks that
    are wired alike are shown once. If there are over 12 lanes, each row names its sources instead.

    The result has two attributes, which never depend on that folding:

    - `edges` is a set of `(source, target)` paths between the innermost modules shown, looking
      through the operations between them. The ends are `"(input)"` and `"(output)"`, and a model
      that is shown as one row is `"*"`.
    - `unused` lists the modules, blocks too, whose outputs reach no output, state or log in any of
      their calls. What a module writes to its own state does not count, so a BatchNorm whose output
      is dropped is unused. It does not depend on `depth`. Such calls, and inputs that reach
      nothing, are marked `never used`, and a row that hides one is `partly never used`.

    Only calls, and the arrays among the inputs, start a lane. So a Python number has none, nor have
    positions from `arange`, a NumPy array that a module returns, a weight that is read without
    calling its module, and the state that a module keeps for its own next call. Every branch of a
    `cond` counts, a loop may run for any number of steps, and a ref holds all that is ever written
    to it. The results of any other primitive depend on all its operands, even in `0 * x`. An array
    that a returned function closes over is no output.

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
    method, inputs = resolve_method(model, call_method), as_inputs(inputs)
    for leaf in leaves_of((inputs.args, inputs.kwargs), is_module):
        if not is_traceable(leaf) and any(map(is_traceable, held_in(leaf))):
            raise TypeError(
                f"`flow` can't follow the arrays in an input of type {type(leaf).__name__}, which "
                "is not a pytree. Register its class, as with `jax.tree_util.register_dataclass`, "
                "or pass the arrays and build it in `call_method=lambda model, x: ...`."
            )
    forward = Forward(method, inputs, is_call(model, call_method))
    sites = walk(model if is_initialized(model) else init_abstractly(model, forward))
    is_name = isinstance(call_method, str)
    bound = getattr(model, call_method) if is_name else functools.partial(method, model)
    classes = {site.path: type(site.value) for site in sites if site.role is Role.MODULE}
    maker = RowMaker(trace(sites, forward, bound), classes, depth)
    return Flow(maker.rows(), maker.unused())
