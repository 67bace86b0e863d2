"""Turn a graph of operations into rows of plain data: one for each call, and few for the rest."""

import collections
import itertools
import os
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from treemod.core.jaxprs import nested_in
from treemod.core.wording import printable
from treemod.summary.recording import Recorded
from treemod.summary.rows import ROOT
from treemod.summary.values import value_text
from treemod.tools.wiring import pruning
from treemod.tools.wiring.tracing import FlowGraph, FlowPart, Op

NEVER_USED, PARTLY_UNUSED = "never used", "partly never used"

_Item = Op | Recorded  # what has a row: a call, or the last of some loose operations


class FlowRow(NamedTuple):
    """One row of a flow."""

    part: FlowPart
    label: str
    path: str = ""  # of a module or a block
    type: str = ""
    output: str = ""
    times: int = 1
    note: str = ""
    warning: str = ""  # that it is never used, or that a module hidden in it is
    depth: int = 0  # how many blocks it is in
    size: int = 1  # the number of rows that it spans, with those beneath it
    sources: tuple[int, ...] = ()  # the positions of the rows that it reads
    insides: int = 0  # a number that rows share if their operations are wired alike


class RowMaker:
    """Makes the rows of one graph."""

    def __init__(self, graph: FlowGraph, classes: Mapping[str, type], depth: int) -> None:
        self.graph, self.classes = graph, classes
        self.live = pruning.live_ops(graph)
        self.dead = pruning.dead_calls(graph, self.live)
        self.shown, self.closed = pruning.choose_calls(graph, classes, depth)
        self.hiding_dead = {self.shown[call] for call in self.dead}
        self.sources = pruning.choose_links(graph, self.live, self.shown, self.closed)
        self.item_of = self._items()
        self.order = {op: at for at, op in enumerate(self.sources)}

    def unused(self) -> list[str]:
        """The paths of the modules of which every call is dead, in the order of their calls."""
        used = {call.path for call in self.graph.results if call not in self.dead}
        paths = (call.path for call in self.graph.calls if call in self.dead)
        return list(dict.fromkeys(path or ROOT for path in paths if path not in used))

    def _items(self) -> dict[Op, _Item]:
        """For each operation, the item in whose row it is.

        Loose arithmetic joins the row that is its only reader, unless that would hold several
        lanes open past a module. The result of an open call is in the row of its source.
        """
        sources, readers, shown = self.sources, pruning.readers_in(self.sources), self.shown
        items: dict[Op, _Item] = {}
        stage: dict[Op, int] = {}  # equal for operations with no module between them
        for op in sources:
            if (call := shown[op.call]) and call in self.closed:
                items[op] = call
            stage[op] = len(items)
        for op in reversed([op for op in sources if op not in items]):
            items[op] = op
            row, *others = {items.get(reader) for reader in readers[op]} or [None]
            if not others and isinstance(row, Op) and op.part is row.part is FlowPart.WORK:
                is_near = len(sources[op]) == 1 or stage[op] == stage[row]
                if is_near and shown[op.call] is shown[row.call]:
                    items[op] = row
        for op in sources:
            if op.part is FlowPart.RESULT and items[op] is op:
                items[op] = items[sources[op][0]]
        return items

    def _trail(self, item: _Item) -> list[_Item]:
        """The blocks around an item, outermost first, and then itself. The model is no block."""
        if isinstance(item, Op) and item.part is FlowPart.STATE:  # it follows the row that made it
            return [*self._trail(self.item_of[self.sources[item][0]]), item]
        block = self.shown[item.call if isinstance(item, Op) else item.parent]
        return [*self._trail(block), item] if block and block.parent else [item]

    def _trails(self) -> dict[_Item, list[_Item]]:
        """Each item's trail, in the order in which they ran, with a block's items beneath it."""
        ranks: dict[_Item, int] = {}
        for op in self.sources:
            item = self.item_of[op]
            if item is op or item in self.closed:  # loose work is placed at its last operation
                for each in self._trail(item):
                    ranks.setdefault(each, len(ranks))
        trails = sorted(map(self._trail, ranks), key=lambda trail: [ranks[each] for each in trail])
        return {trail[-1]: trail for trail in trails}

    def rows(self) -> list[FlowRow]:
        members: dict[_Item, list[Op]] = collections.defaultdict(list)
        for op in self.sources:
            if op.part is not FlowPart.RESULT or self.shown[op.call] in self.closed:
                members[self.item_of[op]].append(op)
        trails, rows = self._trails(), []
        places = {item: at for at, item in enumerate(trails)}
        sizes = collections.Counter(itertools.chain(*trails.values()))
        for item, trail in trails.items():
            blocks = [b for b in trail[:-1] if isinstance(b, Recorded) and b not in self.closed]
            prefix, ops = f"{blocks[-1].path}." if blocks else "", members[item]
            if isinstance(item, Op):
                row = self._loose_row(item, ops, prefix)
            elif item in self.closed:
                row = self._call_row(item, prefix)
            else:
                row = self._call_row(item, prefix)._replace(part=FlowPart.BLOCK, size=sizes[item])
            read = {places[self.item_of[s]] for op in ops for s in self.sources[op]} - {len(rows)}
            row = row._replace(depth=len(blocks), sources=tuple(sorted(read)))
            rows.append(row._replace(insides=self._insides(ops)))
        return rows

    def _insides(self, ops: list[Op]) -> int:
        """Hash what each operation does, and what it reads, within the row or from outside."""
        outside = {source for op in ops for source in self.sources[op]}.difference(ops)
        in_order = [*ops, *sorted(outside, key=self.order.__getitem__)]
        positions = {op: at for at, op in enumerate(in_order)}
        names = tuple(op.equation and _primitive_name(op.equation) for op in ops)
        return hash((names, *(tuple(map(positions.get, self.sources[op])) for op in ops)))

    def _call_row(self, call: Recorded, prefix: str) -> FlowRow:
        path = call.path or ROOT
        method = "" if call.method in ("__call__", None) else f".{call.method}"
        label = printable(path.removeprefix(prefix) + method)
        type_name = printable(getattr(self.classes.get(call.path), "__name__", ""))
        row = FlowRow(FlowPart.MODULE, label, path, type_name, _output_of(call))
        if (outer := self.shown[call.parent]) and outer.repeats not in (0, call.repeats):
            how = "in turn" if call.side_by_side == outer.side_by_side else "side by side"
            row = row._replace(times=call.repeats // outer.repeats, note=how)
        if call in self.dead:
            return row._replace(warning=NEVER_USED)
        return row._replace(warning=PARTLY_UNUSED if call in self.hiding_dead else "")

    def _loose_row(self, op: Op, joined: list[Op], prefix: str) -> FlowRow:
        output = "" if op.value is None else value_text(op.value)
        if op.part is FlowPart.WORK:
            return FlowRow(op.part, _label(joined), output=output)
        if op.part is FlowPart.OUTPUT:
            return FlowRow(op.part, "output", output=_output_of(self.graph.calls[0]))
        if op.part is FlowPart.STATE:
            label = printable(op.name.removeprefix(prefix))
            return FlowRow(op.part, label, type=printable(op.detail), output=output)
        label = f"{op.part.name.lower()} {printable(op.name)}".rstrip()
        warning = NEVER_USED if op.part is FlowPart.INPUT and op not in self.live else ""
        return FlowRow(op.part, label, output=output, note=op.detail, warning=warning)


def _output_of(call: Recorded) -> str:
    return call.output.texts[0] if call.output else ""


# Naming loose operations as the user wrote them: `gelu`, and not its eight primitives.

_JAX = os.path.dirname(jax.__file__) + os.sep
_FUNCTIONS = {n for home in (jnp, jax.nn, jax.image, jax.random) for n in dir(home) if n[0] != "_"}
_SHORT = {"add": "+", "sub": "-", "mul": "*", "div": "/", "dot_general": "matmul"}
_SHORT |= {"concatenate": "concat", "convert_element_type": "astype", "power": "**"}
_SHORT |= dict.fromkeys(["slice", "dynamic_slice", "gather"], "index")
_MINOR = {"broadcast_in_dim", "astype", "asarray", "reshape", "squeeze", "copy", "stop_gradient"}


def _label(ops: list[Op]) -> str:
    names = list(dict.fromkeys(_SHORT.get(name, name) for name in map(_name, ops)))
    names = [name for name in names if name not in _MINOR] or names
    return ", ".join(names if len(names) <= 4 else ["...", *names[-3:]])


def _name(op: Op) -> str:
    """The function of JAX's that was called to make an operation, or else its primitive."""
    if op.equation is None:  # a ref that the model closes over
        return "ref"
    traceback = op.equation.source_info.traceback
    codes = traceback.raw_frames()[0] if traceback else []
    in_jax = itertools.takewhile(lambda code: code.co_filename.startswith(_JAX), codes)
    public = [code.co_name for code in in_jax if code.co_qualname in _FUNCTIONS]
    return public[-1] if public else printable(_primitive_name(op.equation))


def _primitive_name(equation: JaxprEqn) -> str:
    """The name of a primitive, or that of the function that it runs."""
    name, jaxprs, _ = nested_in(equation)
    if jaxprs and name in ("jit", "custom_jvp_call", "custom_vjp_call"):
        return (equation.params.get("name") or jaxprs[0].debug_info.func_name).lstrip("_")
    return name
