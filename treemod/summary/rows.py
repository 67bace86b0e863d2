"""A summary as plain data, and which of its rows to show.

A pickled `Summary` holds these named tuples, so a new field goes last and needs a default.
"""

import re
from typing import NamedTuple

ROOT = "*"  # the path that is shown for the model itself
NOT_CALLED, NOT_BUILT, FAILED = "not called", "not built", "failed"
DONATED, NO_GRADIENT = "donated", "no gradient"


class Stats(NamedTuple):
    """The values of one array. A complex number counts as its magnitude.

    Attributes:
        mean: That of the finite elements, or None if there is none. So are `std`, `min` and `max`.
        non_finite: How many elements are NaN or infinite.
        norm: The Euclidean norm of all the elements, so it is finite only if they are.
        zeros: The share of the elements that are zero.
        histogram: How many finite elements are in each of nine equal bins from `min` to `max`.
    """

    mean: float | None
    std: float | None
    non_finite: int
    min: float | None = None
    max: float | None = None
    norm: float | None = None
    zeros: float | None = None
    histogram: tuple[int, ...] = ()

    @property
    def size(self) -> int:
        return sum(self.histogram) + self.non_finite


class Leaf(NamedTuple):
    """One array of a model.

    Attributes:
        name: Its path from the module whose row it is in.
        kind: The name of its kind, or `"Other"`.
        shape: None if there is no array here; `note` then says what there is.
        dtype: The name of its dtype.
        size: The number of elements. Under `Quantized`, that of the weights in `codes`, and 0
            for `scales`: both count as frozen parameters.
        nbytes: The number of bytes, for one whole copy.
        is_parameter: Whether its kind is `Parameter`, or beneath it.
        frozen: Whether it is a parameter that training leaves alone.
        device: A device's name, `"meta"`, or a sharding.
        note: What stands in place of an array: a tie, `Nothing`, or a field that is not built yet.
            Beside an array it is `"donated"`, or in a notebook the value of a scalar.
        stats: Its values, with `stats=True`.
        gradient: Those of its gradient, with `loss=`, if it is trainable.
    """

    name: str
    kind: str
    shape: tuple[int, ...] | None
    dtype: str = ""
    size: int = 0
    nbytes: int = 0
    is_parameter: bool = False
    frozen: bool = False
    device: str = ""
    note: str = ""
    stats: Stats | None = None
    gradient: Stats | None = None


class RowCall(NamedTuple):
    """One call of a module.

    Attributes:
        inputs: Each argument as text, with arrays as their shapes.
        output: The output as text; None if the call raised.
        output_shapes: The shape of each array in the output.
        output_bytes: Their size together.
        repeats: How many times this one traced call runs, as under `scan`.
        stats: One for each output array, with `stats=True`. Empty inside JAX's own transforms.
        output_types: The array that each of `stats` is for, such as `"float32[2, 3]"`.
    """

    inputs: tuple[str, ...]
    output: str | None
    output_shapes: tuple[tuple[int, ...], ...]
    output_bytes: int
    repeats: int = 1
    stats: tuple[Stats, ...] = ()
    output_types: tuple[str, ...] = ()


class Row(NamedTuple):
    """One module.

    Attributes:
        path: Its path; `"*"` for the model itself.
        module: The name of its class.
        name: The name it was given, if any.
        depth: How many modules are above it.
        arguments: Its constructor's arguments, as `name=value`.
        leaves: Its own leaves; at the depth limit, all those beneath it too.
        calls: Its calls, in order.
        flops: The work of its calls, with that of the modules they call. None if it was not asked
            for, if the module never ran, or if it is unknown.
        uncounted: The operations that make `flops` unknown.
        marks: Remarks such as `"frozen"`, `"not called"` and `"first NaN"`.
        is_closed: Whether the depth limit hides modules beneath it.
    """

    path: str
    module: str
    name: str | None
    depth: int
    arguments: tuple[str, ...]
    leaves: tuple[Leaf, ...]
    calls: tuple[RowCall, ...]
    flops: int | None
    uncounted: tuple[str, ...]
    marks: tuple[str, ...]
    is_closed: bool = False

    @property
    def parameters(self) -> int:
        """The number of elements in its `Parameter` leaves."""
        return sum(leaf.size for leaf in self.leaves if leaf.is_parameter)

    @property
    def trainable_parameters(self) -> int:
        """Those of `parameters` that are not frozen."""
        return sum(leaf.size for leaf in self.leaves if leaf.is_parameter and not leaf.frozen)

    @property
    def nbytes(self) -> int:
        """The size of its leaves, of every kind."""
        return sum(leaf.nbytes for leaf in self.leaves)

    @property
    def output_bytes(self) -> int:
        """The size of all that its calls return."""
        return sum(call.output_bytes * call.repeats for call in self.calls)


class Report(NamedTuple):
    """All that `survey` found out about a model."""

    rows: tuple[Row, ...]
    likeness: tuple[int, ...]  # a number for each row; rows whose subtrees are identical share one
    kinds: tuple[str, ...]  # the names of the kinds present, in the order of their columns
    unbuilt: tuple[str, ...]  # paths whose size is not known
    home: str  # the default device, which needs no mention
    held: tuple[tuple[str, int], ...]  # bytes by device
    flops: int | None  # the FLOPs that could be counted
    uncounted: tuple[str, ...]  # the operations that could not
    finding: str  # a line for each pass that made a NaN or an infinity, which says where
    lazy: tuple[str, ...] = ()  # the classes of the modules that the `unbuilt` paths belong to
    loss: float | None = None

    def leaves(self) -> dict[str, Leaf]:
        """Every leaf by its path from the model."""
        return {
            f"{row.path}.{leaf.name}" if row.depth else leaf.name: leaf
            for row in self.rows
            for leaf in row.leaves
        }


class View(NamedTuple):
    """What to show of a report."""

    signature: bool = False
    param_types: bool = True
    calls: bool = False
    stats: bool = False
    fold: bool = True
    totals: bool = True
    bare: bool = False  # the model itself is displayed, with no call of `tabulate`
    before_init: bool = False  # say what `init` has yet to do


# Folding: identical neighbours, such as `blocks.0` to `blocks.11`, are shown once.


_NUMBERED = re.compile(r"(.*?)([0-9]+)", re.DOTALL)


class Shown(NamedTuple):
    """A row that is shown."""

    position: int  # in the report
    end: int  # the position after its last descendant
    copies: int  # how many identical neighbours are folded into it, itself included
    last: str  # the path of the last of them
    times: int  # how many rows it stands for: its `copies` times those of the rows above it
    prefix: str  # the start of its path that it shares with its parent
    is_unbroken: bool  # whether the numbers of its copies go up by one


def shown_rows(report: Report, fold: bool) -> list[Shown]:
    """Choose the rows to show. With `fold`, the first of identical neighbours stands for all."""
    rows, likeness = report.rows, report.likeness
    ends = [len(rows)] * len(rows)
    above: list[int] = []
    for position, row in enumerate(rows):
        while len(above) > row.depth:
            ends[above.pop()] = position
        above.append(position)
    shown: list[Shown] = []
    within: list[tuple[Shown, int]] = []  # each row above, and the position after its last copy
    position = 0
    while position < len(rows) or within:
        if within and position >= within[-1][0].end:
            position = within.pop()[1]
            continue
        last, copies = position, 1
        while fold and (after := ends[last]) < len(rows) and likeness[after] == likeness[last]:
            if rows[after].depth != rows[last].depth:
                break
            if not follows(rows[last].path, rows[after].path):
                break
            last, copies = after, copies + 1
        parent = within[-1][0] if within else None
        times = copies * (parent.times if parent else 1)
        prefix = f"{rows[parent.position].path}." if parent and parent.position else ""
        is_unbroken = copies == 1 or _rise(rows[position].path, rows[last].path) == copies - 1
        about = copies, rows[last].path, times, prefix, is_unbroken
        shown.append(Shown(position, ends[position], *about))
        within.append((shown[-1], ends[last]))
        position += 1
    return shown


def follows(before: str, after: str) -> bool:
    """Whether two names differ only in a final number, which goes up.

    Only such names fold, since `query` and `key` may be alike but each deserves its row.
    """
    return _rise(before, after) > 0


def _rise(before: str, after: str) -> int:
    """Return how much the final number goes up, or 0 if the names differ in another way."""
    first, second = _NUMBERED.fullmatch(before), _NUMBERED.fullmatch(after)
    return int(second[2]) - int(first[2]) if first and second and first[1] == second[1] else 0
